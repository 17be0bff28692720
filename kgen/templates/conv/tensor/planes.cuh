#pragma once
// A staging area has a plane for each result, and for each of the epilogue's operands that is full-size and laid out as
// the results are. A plane holds one or more pieces, of PIECE_ROWS rows each. A result may take the place of an operand.

template <class E> constexpr int ROW_PITCH = ROW_PITCHES[sizeof(E) / 2];

template <class S> constexpr bool IS_RESULT = is_same<typename S::Element, ElementOf<S>>;
template <class S> constexpr Plane PLANE_OF = PLANES_OF_STREAMS[IS_RESULT<S> ? S::INDEX : Epilogue::RESULTS + S::INDEX];
template <class S> constexpr bool IS_STAGED = PLANE_OF<S>.pieces > 0;

template <class S> DEVICE ElementOf<S>* staged_piece(const S&, u8* staging, int index) {
  constexpr int START = PLANE_OF<S>.start, PLANE_PIECES = IS_STAGED<S> ? PLANE_OF<S>.pieces : 1;
  return (ElementOf<S>*)(staging + START) + index % PLANE_PIECES * (PIECE_ROWS * ROW_PITCH<ElementOf<S>>);
}

// Whether every staged tensor starts at a multiple of COUNT elements, or of 16 bytes.
template <int COUNT> DEVICE bool streams_are_aligned(const Tensors& io) {
  bool aligned = results_are_aligned<COUNT>(io);
  Epilogue::for_each_operand(io, [&](auto operand) {
    aligned &= !IS_STAGED<decltype(operand)> || Run<ElementOf<decltype(operand)>, COUNT>::is_aligned(operand.data);
  });
  return aligned;
}
