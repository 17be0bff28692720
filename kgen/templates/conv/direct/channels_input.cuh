#pragma once
#include "conv/direct/walk.cuh"
// How a thread of direct_channels loads its window in one row. With WHOLE, all its vectors are whole and aligned, and a
// 2D input has no gaps between positions, so that each load is a constant offset from one pointer.

constexpr int IN_CHANNELS = GROUPS * GROUP_IN;
constexpr int PIECE = CHANNELS_LAST ? power_of_two_in(IN_WIDTH) : 1, PIECES = IN_WIDTH / PIECE;  // channels in one vector

// Whether x and the prologue's operands that have its strides can be loaded WHOLE.
DEVICE bool inputs_are_whole(const Tensors& io, const Sizes& n) {
  bool aligned = IN_CHANNELS % PIECE == 0 && Run<X, PIECE>::is_aligned(io.x) && n.x_batch_stride % PIECE == 0;
  Prologue::for_each_operand(io, [&](auto operand) {
    using S = decltype(operand);
    if (S::IS_FULL) aligned &= Run<ElementOf<S>, PIECE>::is_aligned(operand.data);
  });
  return aligned && (PLANAR && CHANNELS_LAST ? n.x_pitch == IN_CHANNELS : n.x_pitch % PIECE == 0);
}

// What is the same for all of a thread's rows.
struct StripInput {
  int item, channel;
  Strip strip;
  RealColumns columns;
  i64 corner;  // the offset of the window's start in row 0
  Prologue prologues[IN_WIDTH];

  DEVICE StripInput(const Tensors& io, const Sizes& n, int item, int channel, const Strip& strip)
      : item(item), channel(channel), strip(strip), columns(n, strip), corner(input_offset(n, item, channel, strip.input_column(0))) {
#pragma unroll
    for (int c = 0; c < IN_WIDTH; ++c) prologues[c] = Prologue::for_row(io, item, real_channel(c));
  }
  DEVICE int real_channel(int c) const { return IN_CHANNELS % IN_WIDTH ? min(channel + c, IN_CHANNELS - 1) : channel + c; }
  DEVICE bool is_real_column(const Sizes& n, int i) const { return PLANAR ? columns.has(i) : is_real(n, strip.input_column(i)); }
};

// A window as it was loaded.
template <bool WHOLE> struct LoadedWindow {
  template <class E> using Pieces = Run<E, PIECE>[PIECES];
  Pieces<X> x[WINDOW];
  Words<PIECE> operands[Prologue::OPERANDS + 1][WINDOW][PIECES];  // packed like x if full-size, else one to a word
  bool real_row;

  // Calls keep(position, piece, vector), for x or for a tensor with its strides.
  template <class E, class Keep> DEVICE static void load_row(const E* tensor, const Sizes& n, const StripInput& from, int row, Keep keep) {
    const i64 pitch = WHOLE && PLANAR && CHANNELS_LAST ? IN_CHANNELS : position_pitch(n);
    const E* at = opaque(tensor + from.corner + row * n.width * pitch);
    const RealColumns columns = from.columns.in_row(row >= 0);
#pragma unroll
    for (int i = 0; i < WINDOW; ++i, at = WHOLE && PLANAR ? at + SPACING * pitch : opaque(at + SPACING * pitch)) {
      const u32 real = PLANAR ? columns.has(i) : row >= 0 && from.is_real_column(n, i);
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        const E* own = padded_address(at, n, from.strip.input_column(i), 0) + piece * PIECE * channel_pitch(n);
        if constexpr (WHOLE) keep(i, piece, Run<E, PIECE>::load_aligned_or_zero(real, own));
        else keep(i, piece, Run<E, PIECE>::load_inside(own, 1, from.channel + piece * PIECE, real ? IN_CHANNELS : 0));
      }
    }
  }

  // Starts the loads. `row` is -1 for a row of zeros.
  DEVICE void fetch(const Tensors& io, const Sizes& n, const StripInput& from, int row) {
    real_row = row >= 0;
    load_row(io.x, n, from, row, [&](int i, int piece, const auto& vector) { x[i][piece] = vector; });
    Prologue::for_each_operand(io, [&](auto operand) {
      using S = decltype(operand);
      if constexpr (S::IS_FULL) {
        load_row(operand.data, n, from, row, [&](int i, int piece, const auto& vector) {
#pragma unroll
          for (int word = 0; word < sizeof(vector.words) / 4; ++word) operands[S::INDEX][i][piece].at[word] = vector.words[word];
        });
      } else {
#pragma unroll
        for (int i = 0; i < WINDOW; ++i)
#pragma unroll
          for (int c = 0; c < IN_WIDTH; ++c) {
            const int t = max(row, 0) * n.width + max(source_position(from.strip.input_column(i), in_width(n)), 0);
            operands[S::INDEX][i][c / PIECE].at[c % PIECE] = load_bits(operand.at({from.item, from.real_channel(c), t}, IN_CHANNELS, n.length));
          }
      }
    });
  }

  // Waits for the loads, and runs the prologue.
  DEVICE void convert(const Tensors& io, const Sizes& n, const StripInput& from, WindowValues& values) const {
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) {
#pragma unroll
      for (int c = 0; c < IN_WIDTH; ++c) values[i][c] = x[i][c / PIECE].value(c % PIECE);
      if constexpr (HAS_PROLOGUE) {
        Words<Prologue::OPERANDS> own[IN_WIDTH];
        Prologue::for_each_operand(io, [&](auto operand) {
          using S = decltype(operand);
#pragma unroll
          for (int c = 0; c < IN_WIDTH; ++c) {
            const u32* words = operands[S::INDEX][i][c / PIECE].at;
            own[c].at[S::INDEX] = S::IS_FULL ? packed_bits<ElementOf<S>>(words, c % PIECE) : words[c % PIECE];
          }
        });
        const auto results = Prologue::apply<IN_WIDTH, 1>(from.prologues, values[i], own);
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
          const auto rounded = real_row && from.is_real_column(n, i) ? Run<T, PIECE>::rounded(results.at[0].at + piece * PIECE) : Run<T, PIECE>{};
#pragma unroll
          for (int c = 0; c < PIECE; ++c) values[i][piece * PIECE + c] = rounded.value(c);
        }
      }
#pragma unroll
      for (float& value : values[i])
        if (PLANAR) pin_register(value);  // converted here, once, and not in each branch that uses it
    }
  }
};
