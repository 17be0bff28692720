#pragma once
#include "lib/common.cuh"
// Splits a flat index into coordinates.

// A base is an int or a Divisor. A Divisor's multiplication serves only indices below 2^31.
template <class Index, class Base> DEVICE Index quotient(Index index, const Base& base) {
  if constexpr (sizeof(Index) == 4 && sizeof(Base) == sizeof(Divisor)) return (int)index / base;
  else return index / (int)base;
}

// Removes and returns the lowest digit of `index`.
template <class Index, class Base> DEVICE int take_digit(Index& index, const Base& base) {
  const Index whole = index;
  index = quotient(whole, base);
  return (int)((u32)whole - (u32)index * (int)base);  // a digit fits in 32 bits
}

template <class Index> DEVICE void split_index(int* digits, Index index) { *digits = (int)index; }
template <class Index, class Base, class... Bases> DEVICE void split_index(int* digits, Index index, Base base, Bases... bases) {
  *digits = take_digit(index, base);
  split_index(digits + 1, index, bases...);
}

// The digits of an index below `count` in these bases, lowest first, then what is left of it.
template <int COUNT> struct Digits { int at[COUNT]; };
template <class... Bases> DEVICE Digits<sizeof...(Bases) + 1> digits_of(i64 index, i64 count, Bases... bases) {
  Digits<sizeof...(Bases) + 1> digits;
  if (count < (1ll << 31)) split_index(digits.at, (u32)index, bases...);
  else split_index(digits.at, (u64)index, bases...);
  return digits;
}
