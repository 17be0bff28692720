#pragma once
#include "conv/direct/taps.cuh"
// How the kernels for large filters fill shared memory: each channel has a padded tile of its input, and a table of its filter.

constexpr int PER_WORD = 4 / sizeof(T), ROW_WORDS = 8 * IN_BLOCKS / PER_WORD;
constexpr int CHANNEL_VECTOR = CHANNELS < PER_VECTOR<T> ? CHANNELS : PER_VECTOR<T>;  // the most channels in one access

// The corner of a block's outputs.
struct Corner {
  int item, channel, row, column;

  DEVICE int left() const { return column + RowTaps::least_offset() - SKEW; }  // the plane's column at the left of the tile
  // A block's last channels may lie past the end. They repeat the last one.
  DEVICE int real_channel(int own) const { return min(channel + own, GROUPS - 1); }
};

// A thread's share of the tiles: VECTOR channels, at every TEAM-th place from `member` on. Neighbouring lanes are
// neighbours in memory.
template <int VECTOR, bool CHANNELS_INNERMOST> struct Share {
  static constexpr int VECTORS = CHANNELS / VECTOR, TEAM = THREADS / VECTORS;
  const int channel = (CHANNELS_INNERMOST ? threadIdx.x % VECTORS : threadIdx.x / TEAM) * VECTOR;  // in the block
  const int member = CHANNELS_INNERMOST ? threadIdx.x / VECTORS : threadIdx.x % TEAM;
};

// Each vector of channels starts in other banks, since neighbouring lanes take one of each.
DEVICE u8* room_of(int channel) { return shared_memory() + channel * ROOM_BYTES + (CHANNELS > 8 && PER_WORD == 2 ? channel / 8 * (1024 / CHANNELS) : 0); }
DEVICE u32* table_of(int channel) { return (u32*)(room_of(channel) + TILE_BYTES); }

// Rows that are REPEATS apart lie next to each other, since neighbouring lanes read them. The result counts words.
DEVICE int input_row_at(int row) { return (row % REPEATS * ((IN_ROWS + REPEATS - 1) / REPEATS) + row / REPEATS) * IN_PITCH; }

// The rows of the tile that are loaded. The others hold zeros.
struct LoadedRows {
  int top, first, end;  // `top` is the plane's row at the top of the tile

  DEVICE LoadedRows(const Sizes& n, const Corner& corner) : top(corner.row + VerticalTaps::least_offset()) {
    first = PADDING_MODE == Pad::zeros ? min(max(-top, 0), IN_ROWS) : 0;
    end = PADDING_MODE == Pad::zeros ? min(n.height - top, IN_ROWS) : IN_ROWS;
  }
};

// A warp clears them in one channel.
DEVICE void clear_other_rows(const LoadedRows& rows, int own) {
  u32* tile = (u32*)room_of(own);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < (IN_ROWS - max(rows.end - rows.first, 0)) * (ROW_WORDS / 4); i += 32) {
    const int counted = i / (ROW_WORDS / 4), row = counted < rows.first ? counted : counted + max(rows.end - rows.first, 0);
    *(uint4*)(tile + input_row_at(row) + i % (ROW_WORDS / 4) * 4) = uint4{};
  }
}

// A thread takes a word's worth of positions at a time, and writes that word in each channel. A VECTOR above 1 is for aligned
// channels-last input without a prologue.
template <int VECTOR> DEVICE void load_tiles(const Tensors& io, const Sizes& n, const Corner& corner, const LoadedRows& rows) {
  using Own = Share<VECTOR, CHANNELS_LAST>;
  constexpr int TURNS = (IN_ROWS * ROW_WORDS + Own::TEAM - 1) / Own::TEAM;
  constexpr int MOST = VECTOR > 1 || HAS_PROLOGUE ? 5 : 16, BATCHES = (TURNS + MOST - 1) / MOST, BATCH = (TURNS + BATCHES - 1) / BATCHES;
  const Own own;
  const int channel = min(corner.channel + own.channel, GROUPS - VECTOR), left = corner.left();
  const X* plane = opaque(io.x + input_offset(n, corner.item, channel, 0));
  u32* tile = opaque_shared((u32*)room_of(own.channel));
  const Prologue prologue = Prologue::for_row(io, corner.item, channel);
  const int end = rows.end * ROW_WORDS;
#pragma unroll 1
  for (int first = rows.first * ROW_WORDS + own.member; first < end; first += BATCH * Own::TEAM) {
    Run<T, VECTOR> loaded[BATCH][PER_WORD];
    RawInput raw[BATCH][PER_WORD];
    bool real[BATCH][PER_WORD];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 word = first + i * Own::TEAM;
      const int counted = rows.top + word / ROW_WORDS, row = PADDING_MODE == Pad::zeros ? counted : source_row(counted, n.height);
#pragma unroll
      for (int part = 0; part < PER_WORD; ++part) {
        const int padded = left + word % ROW_WORDS * PER_WORD + part, column = PADDING_MODE == Pad::zeros ? padded : source_position(padded, n.width);
        real[i][part] = word < (u32)end && (PADDING_MODE == Pad::zeros || row >= 0) && (u32)column < (u32)n.width;
        const int t = (u32)row * n.width + column;
        const X* from = plane + t * position_pitch(n);
        if constexpr (HAS_PROLOGUE) raw[i][part] = RawInput::load_if(real[i][part], io, n, from, {corner.item, channel, t});
        else loaded[i][part] = Run<T, VECTOR>::load_aligned_or_zero(real[i][part], (const T*)from);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 word = first + i * Own::TEAM;
      if (word >= (u32)end) break;
      if constexpr (HAS_PROLOGUE) {
#pragma unroll
        for (int part = 0; part < PER_WORD; ++part)
          loaded[i][part].words[0] = bit_cast<BitsOf<sizeof(T)>::type>(after_prologue(prologue, raw[i][part], real[i][part]));
      }
      u32* to = tile + input_row_at(word / ROW_WORDS) + word % ROW_WORDS;
#pragma unroll
      for (int c = 0; c < VECTOR; ++c) {
        const u32 low = loaded[i][0].words[c / PER_WORD], high = loaded[i][PER_WORD - 1].words[c / PER_WORD];
        to[c * (ROOM_BYTES / 4)] = PER_WORD == 1 ? low : __byte_perm(low, high, c % 2 ? 0x7632 : 0x5410);
      }
    }
  }
}

// The most neighbouring elements of a row, up to MOST, that are an aligned vector wherever they start on a multiple of
// their number. `bits` has those of every offset and pitch, in elements.
template <int MOST> DEVICE int widest_vector(u32 bits) { return (bits | MOST) & -(bits | MOST); }

// A warp starts to copy one channel's contiguous tile, with its zeros, in aligned vectors of BYTES.
template <int BYTES> DEVICE void copy_tile(const Tensors& io, const Sizes& n, const Corner& corner, const LoadedRows& rows, int own) {
  constexpr int PER_ROW = 4 * ROW_WORDS / BYTES;
  const X* plane = opaque(io.x + input_offset(n, corner.item, corner.real_channel(own), 0));
#pragma unroll 2
  for (u32 i = rows.first * PER_ROW + threadIdx.x % 32; (int)i < rows.end * PER_ROW; i += 32) {
    const int column = corner.left() + i % PER_ROW * (BYTES / sizeof(X));
    const bool real = (u32)column < (u32)n.width;
    u32* to = (u32*)room_of(own) + input_row_at(i / PER_ROW) + i % PER_ROW * (BYTES / 4);
    copy_async<BYTES>(to, plane + (real ? (rows.top + (int)(i / PER_ROW)) * n.width + column : 0), real ? BYTES : 0);
  }
}

// Fills the block's tiles in the quickest way that the input allows. They may be read after copy_wait and a barrier.
DEVICE void fill_tiles(const Tensors& io, const Sizes& n, const Corner& corner) {
  const LoadedRows rows(n, corner);
#pragma unroll 1
  for (int own = threadIdx.x / 32; own < CHANNELS; own += WARPS) clear_other_rows(rows, own);
  const u32 pitches = misalignment<16>(io.x) | (u32)(n.x_pitch | n.x_batch_stride);
  if constexpr (COPIES) {
    const int bytes = widest_vector<PER_VECTOR<X>>(pitches | n.width) * sizeof(X);
    if (bytes >= 4) {
#pragma unroll 1
      for (int own = threadIdx.x / 32; own < CHANNELS; own += WARPS) {
        if (bytes == 16) copy_tile<16>(io, n, corner, rows, own);
        else if (bytes == 8) copy_tile<8>(io, n, corner, rows, own);
        else copy_tile<4>(io, n, corner, rows, own);
      }
      return;
    }
  }
  constexpr int VECTOR = CHANNELS_LAST && !HAS_PROLOGUE && GROUPS % CHANNEL_VECTOR == 0 ? CHANNEL_VECTOR : 1;
  if (VECTOR > 1 && pitches % VECTOR == 0) load_tiles<VECTOR>(io, n, corner, rows);
  else load_tiles<1>(io, n, corner, rows);
}
