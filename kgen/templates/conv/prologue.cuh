#pragma once
#include "conv/input.cuh"
// How every strategy reads an input element. It needs `Prologue`, `Tensors` and `X` from conv/forward.jinja.

// The prologue's operands for the input element at `from`. A full-size operand has the input's strides.
DEVICE Words<Prologue::OPERANDS> load_prologue_operands(const Tensors& io, const Sizes& n, const X* from, const Place& place) {
  Words<Prologue::OPERANDS> operands = {};
  Prologue::for_each_operand(io, [&](auto operand) {
    using Operand = decltype(operand);
    const auto* at = Operand::IS_FULL ? operand.data + (from - io.x) : operand.at(place, GROUPS * GROUP_IN, n.length);
    operands.at[Operand::INDEX] = load_bits(at);
  });
  return operands;
}

// One input element as it was loaded, before the prologue.
struct RawInput {
  u32 x;
  Words<Prologue::OPERANDS> operands;

  DEVICE static RawInput load_if(bool real, const Tensors& io, const Sizes& n, const X* from, const Place& place) {
    return real ? RawInput{load_bits(from), load_prologue_operands(io, n, from, place)} : RawInput{};
  }
};

// What the convolution multiplies: the prologue's result rounded to T, or zero for an element that is not real.
DEVICE T after_prologue(const Prologue& prologue, float x, const Words<Prologue::OPERANDS>& operands, bool real) {
  const float value = Prologue::apply<1, 0>(&prologue, &x, &operands).at[0].at[0];
  return from_float<T>(real ? value : 0.0f);
}
DEVICE T after_prologue(const Prologue& prologue, const RawInput& raw, bool real) {
  return after_prologue(prologue, bits_to_float<X>(raw.x), raw.operands, real);
}
