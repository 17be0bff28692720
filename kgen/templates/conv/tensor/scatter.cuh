#pragma once
// Stores staged rows that span lines or batch items. A lane takes every 32nd run of 4, 2 or 1 outputs. Where those go is
// costly to work out, so AHEAD keeps it from one piece to the next if that takes few registers.

constexpr int MOST_KEPT = 8;
constexpr bool IN_RUNS = (PLANAR || (AHEAD && UP > 1)) && CROP % 2 == 0;  // of more than one output

struct Scatter {
  i64 offsets[MOST_KEPT];
  int phase_h;  // that they are for

  // The longest run that no edge cuts.
  DEVICE static int run_length(const Tensors& io, const Sizes& n) {
    const int in_lines = outputs_are_in_order(n) ? n.out_length : n.out_width | (n.pitch | n.strip_columns) * UP;
    const int edges = in_lines | n.item_columns * UP | CROP;
    if ((HALO == 0 || UP % 4 == 0) && edges % 4 == 0 && results_are_aligned<4>(io)) return 4;
    return edges % 2 == 0 && results_are_aligned<2>(io) ? 2 : 1;
  }

  template <int COUNT> DEVICE void store_runs(u8* staging, const Tensors& io, const Sizes& n, const WarpStart& start, const Piece& piece) {
    constexpr int STEPS = (PIECE_OUTPUTS + 32 * COUNT - 1) / (32 * COUNT);
    constexpr bool KEEPS = AHEAD && STEPS <= MOST_KEPT;
    const auto output = [](int step) { return (int)(step * 32 + threadIdx.x % 32) * COUNT; };
    if (KEEPS && (piece.index == 0 || (ROW_PHASES_H > 1 && piece.phase_h != phase_h))) {
      phase_h = piece.phase_h;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) offsets[KEEPS ? step : 0] = scattered_offset(n, start, piece, output(step));
    }
#pragma unroll(KEEPS ? STEPS : 2)
    for (int step = 0; step < STEPS; ++step) {
      const i64 offset = KEEPS ? offsets[step] : scattered_offset(n, start, piece, output(step));
      const int i = PIECE_OUTPUTS % (32 * COUNT) ? min(output(step), PIECE_OUTPUTS - COUNT) : output(step);
      for_each_result(io, [&](auto result) {
        using E = ElementOf<decltype(result)>;
        const E* staged = staged_piece(result, staging, piece.index) + i;
        E* to = opaque(piece.rows(result, n) + offset);
        Run<E, COUNT> runs[PIECE_CHANNELS];
#pragma unroll
        for (int c = 0; c < PIECE_CHANNELS; ++c) runs[c] = Run<E, COUNT>::read(staged + c * ROW_PITCH<E>);
#pragma unroll
        for (int c = 0; c < PIECE_CHANNELS; ++c)
          if (offset >= 0 && c < piece.channels) runs[c].write(to + (i64)c * n.out_length);
      });
    }
  }

  DEVICE void store(u8* staging, const Tensors& io, const Sizes& n, const WarpStart& start, const Piece& piece) {
    if constexpr (IN_RUNS) {
      const int length = run_length(io, n);
      if (length == 4) return store_runs<4>(staging, io, n, start, piece);
      if (length == 2) return store_runs<2>(staging, io, n, start, piece);
    }
    store_runs<1>(staging, io, n, start, piece);
  }
};
