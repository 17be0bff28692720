#pragma once
#include "lib/common.cuh"
// Elements of 2 or 4 bytes, packed into an array of 32-bit registers as vector loads leave them.

template <class E> DEVICE E word_element(const u32* words, int i) {
  if constexpr (sizeof(E) == 4) return __uint_as_float(words[i]);
  else return E{(u16)(words[i / 2] >> i % 2 * 16)};
}

// The same as to_float(word_element<E>(words, i)), in one instruction.
template <class E> DEVICE float word_float(const u32* words, int i) {
  if constexpr (is_same<E, bf16>) return i % 2 ? high_bf16(words[i / 2]) : low_bf16(words[i / 2]);
  else return to_float(word_element<E>(words, i));
}

// Shifts the array down by `bits`, which is 0 or 16 modulo 32. Zeros come in at the top.
template <int COUNT> DEVICE void shift_words(u32 (&words)[COUNT], int bits) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) words[i] = __funnelshift_r(words[i], i + 1 < COUNT ? words[i + 1] : 0, bits);
}

// Moves element `shift`, which lies in the first 16 bytes, to the front. This turns aligned loads into an unaligned one.
// Registers cannot be indexed at run time, so it moves by two words, by one and by a half, as the bits of `shift` say.
template <class E, int COUNT> DEVICE void realign(u32 (&words)[COUNT], int shift) {
  const int bytes = shift * sizeof(E);
#pragma unroll
  for (int step = 2; step > 0; --step)
#pragma unroll
    for (int i = 0; i + step < COUNT; ++i) words[i] = bytes & 4 * step ? words[i + step] : words[i];
  if constexpr (sizeof(E) == 2) shift_words(words, bytes * 8);
}
