#pragma once
// The copier warps. They copy the aligned units that cover a chunk from global to shared memory, asynchronously.
// Needs chunks.cuh.

// Lines [first_line, end_line) of a tensor, and elements [first, end) of each, counted from `origin`.
// Unit 0 of a line is the one that holds its element 0.
template <class Source> struct Region {
  const Source& side;
  const typename Source::Element* origin;
  int first, end, first_line, end_line;

  DEVICE i64 pitch() const { return Source::INTERLEAVED ? side.position_step() : side.channel_step(); }
  // Whether whole units can be copied without reading outside the tensor, which may start or end inside one.
  DEVICE bool has_whole_units() const {
    return side.has_whole_units() || (origin + (first_line * pitch() + first - UNIT) >= side.data &&
                                      origin + ((end_line - 1) * pitch() + end + UNIT) <= side.end());
  }
};

// Calls visit(the box's index, its real elements) for each of a piece's boxes that is not all padding.
template <class Visit> DEVICE void for_each_box(const Job& job, const Tile& tile, const Piece& piece, Visit visit) {
#pragma unroll 1
  for (int tap_box = 0; tap_box < TAP_BOXES; ++tap_box) {
    const int start = piece.box_start(tap_box), first = max(-start, 0), end = min(piece.real_width(job.n, tap_box) - start, SPAN);
    if (first >= end) continue;
    const auto* origin = job.shifted.at(piece.item, tile.shifted_channel, piece.box_position(job.n, tap_box));
    visit(tap_box, Shifted::INTERLEAVED ? Region<Shifted>{job.shifted, origin, 0, tile.channels, first, end}
                                        : Region<Shifted>{job.shifted, origin, first, end, 0, tile.channels});
  }
}

// How many lines a piece's threads copy side by side. That is all of them or a multiple of `grain`, so that all of one
// thread's lines have the same alignment and swizzle. Of those, it picks the fewest instructions, with a penalty for
// instructions that cover less than 128 bytes of a line.
DEVICE constexpr int lines_at_once(int units, int lines, int grain) {
  int best = 0, least = 0;
  for (int step = 1; step <= PIECE_THREADS; step *= 2) {
    const int lanes = PIECE_THREADS / step, copies = (units + lanes - 1) / lanes * ((lines + step - 1) / step);
    const int cost = copies * (lanes >= 8 || lanes >= units ? 4 : 32 / lanes);
    if ((step >= grain || step >= lines) && (best == 0 || cost < least)) best = step, least = cost;
  }
  return best;
}

// Copies units [FIRST_UNIT, FIRST_UNIT + COUNT) of each line, except those outside the region. The nth goes to slot(line, nth).
template <int FIRST_UNIT, int COUNT, int LINES, int TO_PITCH, class Source, class Slot>
DEVICE void copy_units(const Region<Source>& region, u32 thread, Slot slot) {
  constexpr int LINE_STEP = lines_at_once(COUNT, LINES, Source::IS_SHIFTED ? UNIT : 8), LANES = PIECE_THREADS / LINE_STEP;
  const int line = thread / LANES, lane = thread % LANES;
  const auto* from = region.origin + line * region.pitch();
  const int element = (FIRST_UNIT + lane) * UNIT - misalignment<16>(from);
  from += element;
  uint4* first_slot = opaque_shared(slot(line, lane));
  auto to = [&](int lines_on, int units_on) { return first_slot + (int)(slot(line, lane + units_on) - slot(line, lane)) + lines_on * TO_PITCH; };
  auto wanted = [&](int lines_on, int units_on) {
    return (!Source::INTERLEAVED || lines_on >= region.first_line - line) && lines_on < region.end_line - line &&
           (units_on + LANES <= COUNT || units_on + lane < COUNT) &&
           (u32)(element + UNIT - 1 - region.first + units_on * UNIT) < (u32)(region.end - region.first + UNIT - 1);
  };
  if (region.has_whole_units()) {
#pragma unroll
    for (int i = 0; i < LINES; i += LINE_STEP, from = opaque(from + LINE_STEP * region.pitch()))
#pragma unroll
      for (int j = 0; j < COUNT; j += LANES)
        if (wanted(i, j)) copy_async<16>(to(i, j), from + j * UNIT);
    return;
  }
  const auto *start = region.side.data, *end = region.side.end();
#pragma unroll 1
  for (int i = 0; i < LINES; i += LINE_STEP, from += LINE_STEP * region.pitch())
#pragma unroll 1
    for (int j = 0; j < COUNT; j += LANES) {
      if (!wanted(i, j)) continue;
      const auto* unit = from + j * UNIT;
      if (unit >= start && unit + UNIT <= end) {
        copy_async<16>(to(i, j), unit);
        continue;
      }
#pragma unroll 1
      for (int e = 0; e < UNIT; ++e)
        if (unit + e >= start && unit + e < end) ((typename Source::Element*)to(i, j))[e] = load(unit + e);
    }
}

// One bulk copy for each line. A warp issues its lanes' copies one after another, so the lines are spread over all warps.
DEVICE void copy_in_bulk(uint4* box, const Region<Shifted>& region, u32 thread, Barrier* landed) {
  constexpr int WARPS = (PIECE_THREADS + 31) / 32;
#pragma unroll 1
  for (int line = region.first_line + thread % 32 * WARPS + thread / 32; line < region.end_line; line += PIECE_THREADS) {
    const auto* from = region.origin + line * region.pitch();
    const u32 shift = misalignment<16>(from), first = (region.first + shift) / UNIT, last = (region.end - 1 + shift) / UNIT;
    if constexpr (BULK) bulk_load(box + line * LINE_PITCH + first, from - shift + first * UNIT, 16 * (last - first + 1), landed);
  }
}

DEVICE void copy_piece(Stage& stage, const Job& job, const Tile& tile, Cursor chunk, int index, u32 thread, Barrier* landed) {
  const Piece piece(job.n, chunk, index);
  if (piece.count == 0) return;
  if constexpr (COPIES_PLAIN) {
    constexpr int PIECE_UNITS = (PIECE + UNIT - 1) / UNIT;
    const Region<Plain> rows = {job.plain, job.plain.at(piece.item, tile.plain_channel, piece.t), 0, piece.count, 0, tile.columns};
    copy_units<0, PIECE_UNITS, COLUMNS, 8>(rows, thread, [&](int column, int nth) { return stage.plain_unit(column, index * PIECE_UNITS + nth); });
    if (!job.plain.has_aligned_rows())
      copy_units<PIECE_UNITS, 1, COLUMNS, 1>(rows, thread, [&](int column, int) { return stage.spare[index] + column; });
  }
  if constexpr (COPIES_SHIFTED) {
    for_each_box(job, tile, piece, [&](int tap_box, const Region<Shifted>& region) {
      uint4* box = stage.box(index, tap_box);
      if (BULK && region.has_whole_units()) copy_in_bulk(box, region, thread, landed);
      else copy_units<0, BOX_UNITS, BOX_LINES, LINE_PITCH>(region, thread, [&](int line, int nth) { return box + line * LINE_PITCH + nth; });
    });
  }
}

DEVICE void copy_chunks(Shared& shared, const Job& job, u32 thread) {
  u32 step = 0;
  for_each_tile<Tile>(job.n, [&](const Tile& tile) {
    for_each_chunk(job.n, tile, step, [&](Cursor chunk) {
      Barrier* landed = shared.landed + step % STAGES;
      shared.ring.await_empty(step);
      for_each_own_piece(thread, [&](int index, u32 place) { copy_piece(shared.stages[step % STAGES], job, tile, chunk, index, place, landed); });
      barrier_track_copies(landed);
      __syncwarp();
      if (thread % 32 == 0) barrier_arrive(landed);
    });
  });
  copy_commit();
  copy_wait<0>();
}
