#pragma once
#include "pool/forward/stores.cuh"
#include "pool/adaptive/team.cuh"
// From a team's merged taps to what is stored. An item is a plane of a contiguous tensor, which then has one channel.

DEVICE int channels(const Sizes& n) { return CHANNELS_LAST ? n.channels : 1; }

// V neighbouring channels of one output.
struct Output {
  i64 item;
  int channel;
  int number;  // within its plane
  int taps;    // of its window
  i64 element;  // where it lies in a tensor that has the input's layout

  DEVICE Output(i64 item, int channel, const Position& o, const Window& window, const Sizes& n)
      : item(item), channel(channel), number(output_number(o, n)), taps(window.taps()), element((item * output_volume(n) + number) * channels(n) + channel) {}

  // The same output of a later plane in the same tile.
  DEVICE Output planes_on(int planes, const Sizes& n) const {
    Output later = *this;
    later.item += planes;
    later.element += (i64)planes * output_volume(n);
    return later;
  }
};

template <int V> DEVICE void store_output(const Tensors& io, const Output& o, Several<Single, V> p, const Sizes& n) {
  if constexpr (!IS_MAX) {
    const float inverse = __fdividef(1.0f, (float)o.taps);
#pragma unroll
    for (Single& sum : p.at) sum.value = divided(sum.value, (float)o.taps, inverse);
  }
  const i64 at = CHANNELS_APART ? (o.item * n.channels + o.channel) * output_volume(n) + o.number : o.element;
  if constexpr (HAS_EPILOGUE) {
    const Writer<V> to(io, n, o.item, o.channel);
    store_fused(to, at, each<V>([&](int i) { return p.at[i].value; }).at, load_operands<V>(to, at, o.number));
  } else {
    store_plain(io, at, p, n);
  }
  if constexpr (RETURNS_INDICES || SAVES_OFFSETS) {
    i64* winners = (RETURNS_INDICES ? io.indices : io.offsets) + at;
    if constexpr (CHANNELS_APART) {
#pragma unroll
      for (int i = 0; i < V; ++i) winners[i * channel_pitch(n)] = p.at[i].tap;
    } else {
      store_each<V>(winners, [&](int i) { return p.at[i].tap; });
    }
  }
}

// Where other blocks share its window, a team's result goes to scratch, which is [element][split].
template <int V> DEVICE void store_split(Single* scratch, int split, const Output& o, const Several<Single, V>& p, const Sizes& n) {
#pragma unroll
  for (int i = 0; i < V; ++i) scratch[((int)o.element + i) * n.splits + split] = p.at[i];
}

// Each warp merges the splits of one element. There are few elements, or their windows would not have been split.
DEVICE void merge_splits(const Tensors& io, const Single* scratch, const Sizes& n) {
  const int element = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  int item = element;
  const int channel = take_digit(item, channels(n));
  const Position o = take_position(item, n.out_depth, n.out_height, n.out_width);
  const Window window = window_of(o, n);
  take_turn();
  if (item >= n.items) return;
  Several<Single, 1> whole = empty_share<1>(window.corner);
#pragma unroll 4
  for (int split = lane; split < n.splits; split += 32) whole.at[0] = merge_any(whole.at[0], scratch[element * n.splits + split]);
  merge_lanes(whole, 0, LANE_BITS);
  if (lane == 0) store_output(io, Output(item, channel, o, window, n), whole, n);
}
