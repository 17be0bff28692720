#pragma once
#include "conv/tensor/staging.cuh"
#include "conv/tensor/fetch_operands.cuh"
#include "conv/tensor/store_rows.cuh"
#include "conv/tensor/scatter.cuh"
// Runs the epilogue on a warp's accumulators, and stores the results through the staging area, a piece at a time.

// A lane's outputs in one piece. They lie in one row, and come in pairs that are neighbours if ROW_PHASES is 1.
struct LaneOutputs {
  static constexpr int COUNT = COLUMNS / 4 * PHASES;
  static constexpr int BATCH = HAS_EPILOGUE && COUNT % 8 == 0 ? 8 : 4;  // that go through the epilogue together

  u8* staging;
  const WarpStart& start;
  const Piece& piece;

  DEVICE static int channel() { return threadIdx.x % 32 / 4 / ROW_PHASES; }
  DEVICE static int first_position() { return threadIdx.x % 4 * 2 * UP + threadIdx.x % 32 / 4 % ROW_PHASES; }
  DEVICE static int position(int i) { return i / (2 * PHASES) * 8 * UP + i % (2 * PHASES) * ROW_PHASES; }  // from the first
  DEVICE Place row_start() const { return {start.item, piece.channel + channel(), 0}; }

  template <class S> DEVICE ElementOf<S>* staged(const S& stream, const Sizes& n) const {
    const int shift = start.in_vectors ? misalignment<16>(piece.rows(stream, n) + start.offset + (i64)channel() * n.out_length) : 0;
    return opaque_shared(staged_piece(stream, staging, piece.index) + channel() * ROW_PITCH<ElementOf<S>> + shift + first_position());
  }

  template <bool PAIRS> DEVICE void read_operands(EpilogueOperands (&operands)[BATCH], const Tensors& io, const Sizes& n, int first) const {
    Epilogue::for_each_operand(io, [&](auto operand) {
      using S = decltype(operand);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        u32& bits = operands[i].at[S::INDEX];
        if constexpr (!IS_STAGED<S>) {  // a mask, or a channels-last operand
          const int on = first_position() + position(first + i);
          const int t = IN_LINES ? output_place(n, start.item, start.column + on / UP, on % UP, piece.phase_h).t : start.t + on;
          const bool real = (u32)t < (u32)n.out_length && channel() < piece.channels;
          bits = real ? load_bits(address_in(operand, n, row_start()) + (i64)t * S::position_step(OUT_CHANNELS)) : 0;
        } else if constexpr (PAIRS) {
          bits = Run<ElementOf<S>, 2>::read(staged(operand, n) + position(first + i / 2 * 2)).bits(i % 2);
        } else {
          bits = read_bits(staged(operand, n) + position(first + i));
        }
      }
    });
  }

  template <bool PAIRS>
  DEVICE void stage(const Tensors& io, const Sizes& n, const float (&acc)[PHASES][COLUMNS / 2], const LaneRows& rows) const {
    const int half = piece.index % 2;
#pragma unroll
    for (int first = 0; first < COUNT; first += BATCH) {
      EpilogueOperands operands[BATCH];
      read_operands<PAIRS>(operands, io, n, first);
      const auto sums = each<BATCH>([&](int i) {
        const int eighth = (first + i) / (2 * PHASES), output = (first + i) % (2 * PHASES);
        const float sum = acc[output % PHASES][eighth * 4 + half * 2 + output / PHASES];
        return HAS_BIAS ? sum + rows.biases[half] : sum;
      });
      const auto results = Epilogue::apply<BATCH, 0>(rows.epilogues + half, sums.at, operands);
      for_each_result(io, [&](auto result) {
        using S = decltype(result);
        constexpr int WIDTH = PAIRS ? 2 : 1;
#pragma unroll
        for (int i = 0; i < BATCH; i += WIDTH)
          Run<ElementOf<S>, WIDTH>::rounded(results.at[S::INDEX].at + i).write(staged(result, n) + position(first + i));
      });
    }
  }

  DEVICE bool has_aligned_pairs(const Tensors& io, const Sizes& n) const {
    bool aligned = true;
    for_each_result(io, [&](auto result) { aligned &= Run<ElementOf<decltype(result)>, 2>::is_aligned(staged(result, n)); });
    return ROW_PHASES == 1 && __all_sync(~0u, aligned);
  }
};

DEVICE void store_tile(u8* staging, const Tensors& io, const Accumulators& acc, const LaneRows (&rows)[ROW_REPEATS], const Sizes& n,
                       const Tile& tile, int warp) {
  const WarpStart start(io, n, tile, warp);
  if (start.item >= n.batch) return;
  bool aligned = false;
  if constexpr (!BULK_STORES && ADVANCE == COLUMNS) {
    aligned = start.t >= 0 && start.t + PIECE_OUTPUTS <= n.out_length && ((HELD_PIECES == 0 && !IN_LINES) || start.in_vectors);
    for_each_result(io, [&](auto result) {
      aligned = aligned && (misalignment<16>(result.data) | n.out_length | start.t) % PER_VECTOR<ElementOf<decltype(result)>> == 0;
    });
  }
  Scatter scatter;
#pragma unroll
  for (int index = 0; index < PIECES; ++index) {
    const Piece piece(tile, warp, index);
    if (piece.channels <= 0) return;
    const LaneOutputs outputs = {staging, start, piece};
    if (!RESULTS_IN_PLACE || index >= HELD_PIECES) await_staging();
    if constexpr (HELD_PIECES > 0) {
      if (index >= HELD_PIECES) fetch_piece(staging, io, n, start, piece);
      copy_wait<0>();
      __syncwarp();
    }
    if (outputs.has_aligned_pairs(io, n)) outputs.stage<true>(io, n, acc[index / 2], rows[index / 2]);
    else outputs.stage<false>(io, n, acc[index / 2], rows[index / 2]);
    if constexpr (BULK_STORES) fence_async_proxy();
    __syncwarp();
    if (aligned || start.in_vectors) {
      for_each_result(io, [&](auto result) {
        const auto* staged = staged_piece(result, staging, index);
        auto* out = piece.rows(result, n) + start.offset;
        if (!BULK_STORES && aligned) store_aligned_rows(out, staged, n, piece.channels);
        else store_rows(out, staged, n, start.t, piece.channels);
      });
    } else {
      scatter.store(staging, io, n, start, piece);
    }
    if constexpr (BULK_STORES) bulk_commit();
  }
}
