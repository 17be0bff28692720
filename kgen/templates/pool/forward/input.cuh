#pragma once
#include "pool/fusion.cuh"
#include "pool/forward/partial.cuh"
// Reads the input as the pool sees it: after the prologue, rounded to T, and with padding that the prologue leaves alone.

template <int V> struct Reader : Fused<Prologue, V> {
  DEVICE Reader(const Tensors& io, const Sizes& n, i64 item, int channel) : Fused<Prologue, V>(io, n, item, channel, input_volume(n)) {}
};

// Zero if the input and the prologue's operands can be loaded in runs of V elements.
template <int V> DEVICE int input_misalignment(const Tensors& io) {
  if (HAS_PROLOGUE && !fused_tensors_aligned<Prologue>(io)) return 1;
  return misalignment<Run<X, V>::ACCESS>(io.x);
}

// A run of the input and of the prologue's operands, as they were loaded.
template <int N> struct RawInput {
  Run<X, N> x;
  OperandRuns<Prologue::OPERANDS, N> operands;
};

// `p` is position `t` of its plane.
template <int N, int V> DEVICE RawInput<N> load_raw(const Reader<V>& reader, const X* p, i64 t, bool inside) {
  RawInput<N> raw = {};
  if (inside) raw.x = Run<X, N>::load_aligned(p);
  if (inside) raw.operands = load_operands<N>(reader, p - reader.io.x, (int)t);
  return raw;
}

// N elements as whole registers, where they fill one.
template <int N> using InputWord = typename BitsOf<(sizeof(T) * N < 4 ? 2 : 4)>::type;
template <int N> constexpr int INPUT_WORDS = sizeof(T) * N / sizeof(InputWord<N>);
constexpr u32 PADDING_BITS = sizeof(T) == 4 ? NOTHING : NOTHING_PAIR;

template <int N, int V> DEVICE Vec<T, N> after_prologue(const Reader<V>& reader, const RawInput<N>& raw, bool inside) {
  const Floats<N> x = each<N>([&](int i) { return raw.x.value(i); });
  const Run<T, N> run = Run<T, N>::rounded(evaluate(reader, x.at, raw.operands).at[0].at);
  Vec<InputWord<N>, INPUT_WORDS<N>> words;
#pragma unroll
  for (int i = 0; i < INPUT_WORDS<N>; ++i) words.at[i] = inside ? run.words[i] : PADDING_BITS;
  return bit_cast<Vec<T, N>>(words);
}

// N elements from global memory, or padding.
template <int N, int V> DEVICE Vec<T, N> load_or_pad(const Reader<V>& reader, const X* p, i64 t, bool inside) {
  if constexpr (HAS_PROLOGUE) {
    return after_prologue(reader, load_raw<N>(reader, p, t, inside), inside);
  } else {
    using Words = Vec<InputWord<N>, INPUT_WORDS<N>>;
    Words words;
#pragma unroll
    for (auto& word : words.at) word = (InputWord<N>)PADDING_BITS;
    if (inside) words = load((const Words*)p);
    return bit_cast<Vec<T, N>>(words);
  }
}
