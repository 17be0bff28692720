#pragma once
// A transposed layer's bias gradient is the sum of the shifted side, whose windows may overlap or leave gaps. Needs sides.cuh.

// One thread's share of a channel's sum over all batch items, from position `first` of each plane on. `threads` threads take
// turns, and each has BATCH loads in flight.
template <int BATCH> DEVICE float shifted_sum(const Shifted& shifted, int channel, int first, int thread, int threads) {
  const int count = shifted.length() - first;
  float sum = 0.0f;
  if (count <= 0) return sum;
  for (int item = thread / count, t = thread % count; item < shifted.n.batch;) {
    typename Shifted::Element loaded[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i == 0 || item < shifted.n.batch) loaded[i] = load(shifted.at(item, channel, first + t));
      t += threads % count;
      if (t >= count) t -= count, ++item;
      item += threads / count;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) sum += to_float(loaded[i]);
  }
  return sum;
}
