#pragma once
#include "lib/elements.cuh"
// The types that a generated prologue or epilogue is written in.

// An element of a layer's input or output. The channel counts through all groups, and `t` through all spatial axes.
struct Place { int item, channel, t; };

template <int COUNT> struct Words { u32 at[COUNT ? COUNT : 1]; };
template <int COUNT> struct Floats { float at[COUNT]; };
template <int RESULTS, int COUNT> struct Results { Floats<COUNT> at[RESULTS]; };

// One step of an expression, for COUNT elements.
template <int COUNT, class Step> DEVICE Floats<COUNT> each(Step step) {
  Floats<COUNT> values;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values.at[i] = step(i);
  return values;
}

// A dense tensor that varies with the position, and perhaps with the batch item and the channel. I numbers an
// expression's operands, and also its results. E is const for an operand.
template <int I, class E, bool BY_ITEM, bool BY_CHANNEL, bool CHANNELS_INNERMOST> struct Stream {
  using Element = E;
  static constexpr int INDEX = I;
  static constexpr bool IS_FULL = BY_ITEM && BY_CHANNEL, IS_CHANNELS_LAST = CHANNELS_INNERMOST;
  E* data;

  DEVICE static i64 position_step(int channels) { return CHANNELS_INNERMOST ? channels : 1; }
  DEVICE static i64 channel_step(int length) { return !BY_CHANNEL ? 0 : CHANNELS_INNERMOST ? 1 : length; }
  DEVICE E* at(const Place& place, int channels, int length) const {
    const i64 item = BY_ITEM ? place.item : 0;
    if (CHANNELS_INNERMOST) return data + (item * length + place.t) * channels + place.channel;
    return data + (BY_CHANNEL ? item * channels + place.channel : item) * length + place.t;
  }
};

template <class E> struct WithoutConst { using type = E; };
template <class E> struct WithoutConst<const E> { using type = E; };
template <class S> using ElementOf = typename WithoutConst<typename S::Element>::type;
