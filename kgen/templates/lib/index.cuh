#pragma once
#include "lib/common.cuh"
// Splits a flat index into coordinates.

DEVICE u32 quotient(u32 i, const Divisor& base) { return (int)i / base; }
DEVICE u32 quotient(u32 i, int base) { return i / base; }
template <class Index> DEVICE void split_index(int* digits, Index index) { *digits = (int)index; }
template <class Index, class Base, class... Bases> DEVICE void split_index(int* digits, Index index, Base base, Bases... bases) {
  Index rest;
  if constexpr (sizeof(Index) == 4) rest = quotient(index, base);
  else rest = index / (int)base;
  *digits = (int)((u32)index - (u32)rest * (int)base);
  split_index(digits + 1, rest, bases...);
}

// The digits of an index below `count` in these bases, lowest first, then what is left of it.
template <int COUNT> struct Digits { int at[COUNT]; };
template <class... Bases> DEVICE Digits<sizeof...(Bases) + 1> digits_of(i64 index, i64 count, Bases... bases) {
  Digits<sizeof...(Bases) + 1> digits;
  if (count < (1ll << 31)) split_index(digits.at, (u32)index, bases...);
  else split_index(digits.at, (u64)index, bases...);
  return digits;
}
