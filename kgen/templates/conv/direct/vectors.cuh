#pragma once
// Rows as aligned vectors of 16 bytes.

[[maybe_unused]] constexpr int VECTOR = 16 / sizeof(T), SECTOR = 32 / sizeof(T), PER_WORD = 4 / sizeof(T);  // elements in each

template <class E = T> DEVICE E word_element(const u32* words, int i) {
  if constexpr (sizeof(E) == 4) return __uint_as_float(words[i]);
  else return E{(u16)(words[i / 2] >> (i % 2 * 16))};
}

// As to_float(word_element()), in one instruction.
DEVICE float word_float(const u32* words, int i) {
  if constexpr (is_same<T, bf16>) return i % 2 ? high_bf16(words[i / 2]) : low_bf16(words[i / 2]);
  else return to_float(word_element(words, i));
}

// Drops the first half of `words` if `odd`. The last word is then spare.
template <int COUNT> DEVICE void drop_half(u32 (&words)[COUNT], int odd) {
#pragma unroll
  for (int i = 0; i + 1 < COUNT; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 16 * odd);
  words[COUNT - 1] >>= 16 * odd;
}
