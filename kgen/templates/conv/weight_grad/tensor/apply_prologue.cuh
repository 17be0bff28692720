#pragma once
// How the preparer warps run the prologue on x. They work on what the copiers brought, unless x is not of type T or an
// operand varies along a row. Then they load x and the operands themselves.
// Needs chunks.cuh, copy.cuh and input_run.cuh.

// If x is the plain side: a slice that has been copied and aligned. It starts at `start`.
DEVICE void apply_to_slice(Unaligned<SLICE>& slice, const Job& job, const Place& start) {
  auto run = InputRun<UNIT, true>::of({}, job.io, start);
#pragma unroll
  for (int i = 0; i < SLICE_UNITS; ++i) {
#pragma unroll
    for (int w = 0; w < 4; ++w) run.x.words[w] = slice.words[4 * i + w];
    slice.set_unit(i, bit_cast<uint4>(run.finish()));
  }
}

// The same for a slice that has not been copied. It starts at position `t` of piece `index`, and may span several pieces.
// Elements that are not real stay as they are.
DEVICE void load_and_apply(Vec<T, UNIT> (&units)[SLICE_UNITS], const Job& job, Cursor chunk, int index, int channel, int t) {
  constexpr int COUNT = PIECE < UNIT ? PIECE : UNIT;
  InputRun<COUNT, true> runs[SLICE / COUNT];
  int counts[SLICE / COUNT];
#pragma unroll
  for (int i = 0; i < SLICE; i += COUNT) {
    const Piece piece(job.n, chunk, index + i / PIECE);
    counts[i / COUNT] = piece.count - t - i % PIECE;
    runs[i / COUNT] = InputRun<COUNT, true>::at(job.io, job.n, {min(piece.item, job.n.batch - 1), channel, piece.t + t + i % PIECE});
  }
#pragma unroll
  for (int i = 0; i < SLICE; i += COUNT) {
    const auto results = runs[i / COUNT].finish();
#pragma unroll
    for (int e = 0; e < COUNT; ++e)
      if (e < counts[i / COUNT]) units[i / UNIT].at[i % UNIT + e] = word_element<T>(results.words, e);
  }
}

// If x is the shifted side: every unit of a piece's boxes that has a real element. A thread takes BOX_BATCH units at
// once, so that their loads are in flight together. Padding must be written afterwards, as it shares units with these.
DEVICE void apply_to_boxes(Stage& stage, const Job& job, const Tile& tile, Cursor chunk, int index, u32 thread) {
  using Input = InputRun<UNIT, !Shifted::INTERLEAVED>;
  const Piece piece(job.n, chunk, index);
  if (piece.count == 0) return;
  for_each_box(job, tile, piece, [&](int tap_box, const Region<Shifted>& region) {
    const int t = piece.box_position(job.n, tap_box), shift = line_shift(job.shifted, piece.item, tile.shifted_channel, t);
#pragma unroll 1
    for (u32 first = region.first_line * BOX_UNITS + thread; first < region.end_line * BOX_UNITS; first += BOX_BATCH * PIECE_THREADS) {
      Input inputs[BOX_BATCH];
      uint4* slots[BOX_BATCH];
      bool wanted[BOX_BATCH];
#pragma unroll
      for (int i = 0; i < BOX_BATCH; ++i) {
        const u32 task = first + i * PIECE_THREADS;
        const int line = min((int)(task / BOX_UNITS), region.end_line - 1), nth = task % BOX_UNITS;
        const int element = nth * UNIT - (int)((shift + box_skew(job.shifted, line, line)) % UNIT);
        const Place start = {piece.item, tile.shifted_channel + (Shifted::INTERLEAVED ? element : line), t + (Shifted::INTERLEAVED ? line : element)};
        wanted[i] = task < region.end_line * BOX_UNITS && element > region.first - UNIT && element < region.end;
        slots[i] = stage.box(index, tap_box) + line * LINE_PITCH + nth;
        if constexpr (COPIES_SHIFTED) inputs[i] = Input::of(wanted[i] ? Run<X, UNIT>::read((const X*)slots[i]) : Run<X, UNIT>{}, job.io, start);
        else inputs[i] = wanted[i] ? Input::at(job.io, job.n, start) : Input{};
      }
#pragma unroll
      for (int i = 0; i < BOX_BATCH; ++i)
        if (wanted[i]) *slots[i] = bit_cast<uint4>(inputs[i].finish());
    }
  });
}
