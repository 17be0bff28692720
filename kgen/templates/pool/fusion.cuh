#pragma once
#include "pool/planes.cuh"
// Runs a pool's prologue and epilogue. It needs `Tensors`, `Prologue`, `Epilogue` and the constants of pool/fusion.jinja.
//
// Both work on runs: N neighbouring channels if the pool is channels-last, and otherwise N neighbours in a row. N is a
// power of two. A run lies wholly inside its tensor, and if N > 1 it starts a multiple of N past an aligned pointer.

// Whether a tensor has every axis, in the order of the side's own input or result. One index then serves both.
template <class Side, class S>
constexpr bool LIES_ALIKE = S::IS_FULL && S::IS_CHANNELS_LAST == (is_same<Side, Prologue> ? CHANNELS_LAST : OUT_CHANNELS_LAST);
// Whether a run's elements follow one another in a tensor.
template <class S> constexpr bool RUNS_ARE_DENSE = S::IS_CHANNELS_LAST == CHANNELS_LAST;

template <class S> DEVICE i64 step_in_run(const Tensors& io, int volume) {
  return CHANNELS_LAST ? S::channel_step(volume) : S::position_step(io.channel_count);
}

// Whether the tensors that a side adds to the kernel can be moved in runs.
template <class Side> DEVICE bool fused_tensors_aligned(const Tensors& io) {
  u64 addresses = 0;
  const auto add = [&](auto tensor) { addresses |= RUNS_ARE_DENSE<decltype(tensor)> ? (u64)tensor.data : 0; };
  Side::for_each_operand(io, add);
  if constexpr (is_same<Side, Epilogue>) for_each_result(io, add);
  return addresses % 16 == 0;
}

// The prologue or the epilogue of one plane or, if channels-last, of V neighbouring channels of one item.
template <class Side, int V> struct Fused {
  const Tensors& io;
  int item, channel;  // of the layer
  int volume;         // positions in a plane
  Side rows[CHANNELS_LAST ? V : 1];

  // `outer` numbers the items of a channels-last tensor, and the planes of a contiguous one.
  DEVICE Fused(const Tensors& io, const Sizes& n, i64 outer, int first_channel, int volume)
      : io(io),
        item(CHANNELS_LAST ? (int)outer : (int)outer / channel_count(n)),
        channel(CHANNELS_LAST ? first_channel : (int)outer % channel_count(n)),
        volume(volume) {
#pragma unroll
    for (int i = 0; i < (CHANNELS_LAST ? V : 1); ++i) rows[i] = Side::for_row(io, item, channel + i);
  }
};

// A run of each operand that varies with the position, still packed as it was loaded.
template <int OPERANDS, int N> struct OperandRuns {
  u32 words[OPERANDS ? OPERANDS : 1][N];
};
template <int N> using EpilogueOperands = OperandRuns<Epilogue::OPERANDS, N>;

// For the run at element `at` of the side's input or result, which is position `t` of its plane.
template <int N, class Side, int V, class Index>
DEVICE OperandRuns<Side::OPERANDS, N> load_operands(const Fused<Side, V>& fused, Index at, int t) {
  OperandRuns<Side::OPERANDS, N> runs = {};
  Side::for_each_operand(fused.io, [&](auto operand) {
    using S = decltype(operand);
    using Loaded = Run<ElementOf<S>, N>;
    const auto* from = LIES_ALIKE<Side, S> ? operand.data + at
                                           : operand.at({fused.item, fused.channel, t}, fused.io.channel_count, fused.volume);
    const Loaded run = STAGED && LIES_ALIKE<Side, S> ? Loaded::read(from)
                       : RUNS_ARE_DENSE<S>           ? Loaded::load_aligned(from)
                                                     : Loaded::load_each(from, step_in_run<S>(fused.io, fused.volume), 0, N);
#pragma unroll
    for (int i = 0; i < (Loaded::BYTES + 3) / 4; ++i) runs.words[S::INDEX][i] = run.words[i];
  });
  return runs;
}

template <int N, class Side, int V>
DEVICE Results<Side::RESULTS, N> evaluate(const Fused<Side, V>& fused, const float* x, const OperandRuns<Side::OPERANDS, N>& runs) {
  Words<Side::OPERANDS> operands[N];
  Side::for_each_operand(fused.io, [&](auto operand) {
    using S = decltype(operand);
#pragma unroll
    for (int i = 0; i < N; ++i) operands[i].at[S::INDEX] = packed_bits<ElementOf<S>>(runs.words[S::INDEX], i);
  });
  return Side::template apply<N, CHANNELS_LAST>(fused.rows, x, operands);
}

// Runs the epilogue on a run of values, and stores each result from its element `at` on.
template <int N, int V, class Index>
DEVICE void store_fused(const Fused<Epilogue, V>& fused, Index at, const float* values, const EpilogueOperands<N>& operands) {
  const auto results = evaluate(fused, values, operands);
  for_each_result(fused.io, [&](auto result) {
    using S = decltype(result);
    const auto run = Run<ElementOf<S>, N>::rounded(results.at[S::INDEX].at);
    if constexpr (RUNS_ARE_DENSE<S>) run.write(result.data + at);
    else run.store_inside(result.data + at, step_in_run<S>(fused.io, fused.volume), 0, N);
  });
}
