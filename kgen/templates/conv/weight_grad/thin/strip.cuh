#pragma once
// What one thread of wgrad_rolling reads: a strip, which is RUN plain columns of a band, and the shifted columns that they meet.
// Needs band.cuh, window_prologue.cuh and the constants of rolling.cu.jinja.

constexpr int WINDOW = (RUN - 1) * STRIDE + (KERNEL_SIZE - 1) * DILATION + 1;  // the shifted columns of a run
// Where lanes lie along a row, each loads the columns up to the next lane's, and takes the rest of its window by shuffles.
constexpr int LOADED = ACROSS ? WINDOW : RUN * STRIDE, LOADED_OFFSET = ACROSS ? -PADDING : 0;

constexpr DEVICE bool meets_a_tap(int window_column) {
  for (int i = 0; i < RUN; ++i) {
    const int distance = window_column - i * STRIDE;
    if (distance >= 0 && distance % DILATION == 0 && distance / DILATION < KERNEL_SIZE) return true;
  }
  return false;
}

// COUNT columns of one row, as they were loaded. In a REGULAR call they load as vectors, or at constant offsets.
template <class Source, int COUNT, bool REGULAR> struct Columns {
  using E = typename Source::Element;
  static constexpr int DENSE_PITCH = GROUPS * (Source::IS_SHIFTED ? SHIFTED_CHANNELS : PLAIN_CHANNELS), EVEN = COUNT & -COUNT;
  static constexpr int GRAIN = !REGULAR || ACROSS || Source::INTERLEAVED ? 1 : EVEN < PER_VECTOR<E> ? EVEN : PER_VECTOR<E>;
  Run<E, GRAIN> parts[COUNT / GRAIN];

  DEVICE static bool suits(const Source& side) {
    if (Source::INTERLEAVED) return side.position_step() == DENSE_PITCH;
    return (misalignment<16>(side.data) | side.low_offset(1, 0, 0) | side.low_offset(0, 1, 0) | side.width()) % GRAIN == 0;
  }

  DEVICE static i64 step(const Source& side) { return REGULAR && Source::INTERLEAVED ? DENSE_PITCH : side.position_step(); }
  DEVICE static i64 row_pitch(const Source& side) { return side.width() * step(side); }

  // A column is zero unless its bit of `real` is set.
  template <class Mask> DEVICE void fetch(const Source& side, const E* from, Mask real) {
#pragma unroll
    for (int i = 0; i < COUNT; i += GRAIN) {
      if (ACROSS && Source::IS_SHIFTED && !meets_a_tap(i)) parts[i / GRAIN] = {};
      else load_or_zero(bit_of(real, i), parts[i / GRAIN].words, (const typename Run<E, GRAIN>::Access*)(from + i * step(side)));
    }
  }

  // The values to multiply. `place` gives the item and the channel, and `column` is the first column.
  DEVICE void unpack(float (&values)[COUNT], const Source& side, const Tensors& io, Place place, bool real_row, int row, int column) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = parts[i / GRAIN].value(i % GRAIN);
    place.t = real_row ? row * side.width() : 0;
    apply_prologue<1>(values, side, io, place, real_row ? column : side.width());
    if constexpr (Source::TAKES_PROLOGUE && !Source::IS_SHIFTED) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] = real_row && column + i < side.width() ? values[i] : 0.0f;
    }
  }
};

// The channels and the taps whose sums a team of threads shares.
struct Team {
  int first_channel, channels;  // of the plain side
  int shifted_channel, member, first_tap_row;
  bool real, has_bias;

  // Teams count through the members of a group, then its plain channels, then the groups.
  DEVICE Team(u32 index, int first_tap_row) : first_tap_row(first_tap_row) {
    const int tile = index / SHIFTED_CHANNELS % CHANNEL_TILES, group = index / SHIFTED_CHANNELS / CHANNEL_TILES;
    real = group < GROUPS;
    member = index % SHIFTED_CHANNELS;
    first_channel = min(group, GROUPS - 1) * PLAIN_CHANNELS + tile * CHANNELS;
    channels = PLAIN_CHANNELS % CHANNELS ? min(PLAIN_CHANNELS - tile * CHANNELS, CHANNELS) : CHANNELS;
    shifted_channel = min(group, GROUPS - 1) * SHIFTED_CHANNELS + member;
    has_bias = HAS_BIAS && real && first_tap_row == 0 && (TRANSPOSED ? tile : member) == 0;
  }
  DEVICE int clamped(int channel) const { return PLAIN_CHANNELS % CHANNELS ? min(channel, channels - 1) : channel; }
};

struct Strip {
  Band band;
  int item, column;
  const typename Plain::Element* plain_at;  // the first column of the next rows to load
  const typename Shifted::Element* shifted_at;
  decltype(inside_mask<RUN>(0, 0)) plain_columns;  // each mask has a bit for each column that is real
  decltype(inside_mask<LOADED>(0, 0)) loaded_columns;
  decltype(inside_mask<WINDOW>(0, 0)) window_columns;

  // A thread that `loads` but is not one that `multiplies` only supplies its neighbours' windows.
  DEVICE Strip(const Plain& plain, const Shifted& shifted, const Team& team, Cursor at, bool loads, bool multiplies) {
    const Sizes& n = plain.n;
    const int index = at.piece / n.row_strips;
    band = Band::numbered(n, index, team.first_tap_row, loads && team.real && at.item < n.batch);
    item = min(at.item, n.batch - 1);
    column = (at.piece - index * n.row_strips) * RUN;
    plain_columns = inside_mask<RUN>(column, multiplies ? n.plain_width : 0);
    loaded_columns = inside_mask<LOADED>(first_loaded(), n.shifted_width);
    window_columns = inside_mask<WINDOW>(column * STRIDE - PADDING, n.shifted_width);
    if (!plain_columns) band.rows = 0;
    plain_at = plain.at(item, team.first_channel, 0) + ((i64)band.first_row * n.plain_width + column) * plain.position_step();
    shifted_at = shifted.at(item, team.shifted_channel, 0) + ((i64)band.top * n.shifted_width + first_loaded()) * shifted.position_step();
  }
  DEVICE int first_loaded() const { return column * STRIDE + LOADED_OFFSET; }

  // A thread's window, from the columns that it and its neighbours have loaded. The whole warp calls this.
  DEVICE void widen(float (&window)[WINDOW], const float (&loaded)[LOADED]) const {
    auto own = [](int i) { return ((i - PADDING - LOADED_OFFSET) % LOADED + LOADED) % LOADED; };
    auto lanes = [&](int i) { return meets_a_tap(i) ? (i - PADDING - LOADED_OFFSET - own(i)) / LOADED : 0; };
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) {
      const float value = loaded[own(i)];
      window[i] = lanes(i) < 0 ? __shfl_up_sync(~0u, value, -lanes(i)) : lanes(i) > 0 ? __shfl_down_sync(~0u, value, lanes(i)) : value;
    }
#pragma unroll
    for (int i = 0; i < WINDOW; ++i)
      if (lanes(i) != 0 && !bit_of(window_columns, i)) window[i] = 0.0f;
  }
};
