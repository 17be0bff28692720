#pragma once
#include "pool/forward/window.cuh"
// Finding an output from its number, and the input under it.

struct Position {
  int d, h, w;
};

// Removes and returns the lowest digit of `index`.
template <class Base> DEVICE int take_digit(int& index, const Base& base) {
  const int whole = index;
  index = whole / base;
  return whole - index * base;
}
DEVICE int take_digit(i64& index, int base) {
  const i64 whole = index;
  index = whole / base;
  return (int)(whole - index * base);
}

// Whether position p after the start of output `o` is in the input. Most of a real output's own window always is.
template <class A> DEVICE bool inside(int o, int p, int size) {
  constexpr int SURE = A::window - A::padding - (CEIL_MODE ? A::stride - 1 : 0);
  return (p >= A::padding || p >= -A::start(o)) & (p < SURE || p < size - A::start(o));
}
