#pragma once
// Loads the shifted side from its boxes into the tensor cores' A fragments. For each unit of plain positions, a thread loads
// one 32-bit word for each of two rows in each repeat. Stride, dilation and alignment only change the load's offset.
// Needs chunks.cuh and lib/tf32.cuh.

constexpr int WORD = UNIT / 4;  // elements in 32 bits
constexpr int PIECE_PITCH = BOX_LINES * LINE_PITCH * UNIT;

// Where the thread's word starts in a unit.
DEVICE u32 lane_position() { return threadIdx.x % 4 * WORD; }

// Whether the addresses let all of a tile's chunks be gathered in PAIRS.
DEVICE bool pairs_are_aligned(const Job& job, const Tile& tile) {
  const u32 steps = job.shifted.low_offset(1, 0, 0) | box_skew(job.shifted, 1, 1) | (ONE_ROW ? 0 : job.n.shifted_width);
  return PAIRS != Pairs::none && (line_shift(job.shifted, 0, tile.shifted_channel, -PADDING) | steps) % 2 == 0;
}

// The row of the tile that this thread holds in one half of a fragment.
DEVICE int fragment_row(int warp, int repeat, int half) {
  const int quad = threadIdx.x % 32 / 4;
  return (warp * REPEATS + repeat) * 16 + (PAIRED ? 2 * quad + half : quad + 8 * half);
}

struct Gatherer {
  // The box_offset and box_skew of each element that this thread loads for a chunk's first unit.
  int offsets[REPEATS][2][WORD];
  u32 skews[REPEATS][2][WORD];

  DEVICE Gatherer(const Job& job, const Tile& tile, int warp) {
#pragma unroll
    for (int i = 0; i < REPEATS * 2 * WORD; ++i) {
      const int repeat = i / (2 * WORD), half = i / WORD % 2, e = i % WORD;
      const int wanted = tile.first_row + fragment_row(warp, repeat, half);
      const u32 row = wanted < FILTER ? wanted : tile.first_row;
      const int channel = row / KERNEL_AREA - tile.first_member, tap_row = row % KERNEL_AREA / KERNEL_SIZE, tap = row % KERNEL_SIZE;
      const int column_box = COLUMN_BOXES > 1 ? tap : 0, tap_box = tap_row * COLUMN_BOXES + column_box;
      const int position = (lane_position() % PIECE + e) * STRIDE + (tap - column_box) * DILATION;
      offsets[repeat][half][e] = lane_position() / PIECE * PIECE_PITCH + tap_box * (BOX_PITCH * UNIT) + box_offset(channel, position);
      const u32 box_position = (u32)(tap_row * DILATION_H) * job.n.shifted_width + column_box * DILATION;  // from the first box's
      skews[repeat][half][e] = job.shifted.low_offset(0, 0, box_position) + box_skew(job.shifted, channel, position);
    }
  }

  // Fills words `word` and `word + 1` of each repeat's fragment from one unit of the chunk.
  template <bool IN_PAIRS>
  DEVICE void gather(Fragments& a, int word, const Stage& stage, const Job& job, const Tile& tile, Cursor chunk, int unit) const {
    const int index = unit * UNIT / PIECE, t = unit * UNIT % PIECE;
    const Piece piece(job.n, chunk, index + lane_position() / PIECE);
    const int shift = line_shift(job.shifted, piece.item, tile.shifted_channel, piece.box_position(job.n, 0));
    const int onward = index * PIECE_PITCH + box_offset(0, t * STRIDE);
    const u32 mask = word_mask(piece.count - (int)(lane_position() % PIECE) - t);  // the plain side's zeros are not enough: 0 * NaN is NaN
    const T* boxes = (const T*)stage.boxes;
#pragma unroll
    for (int repeat = 0; repeat < REPEATS; ++repeat) {
      auto first = [&](int half, int e) -> int {
        if (e > 0 && !Shifted::INTERLEAVED) return offsets[repeat][half][0] + (shift + skews[repeat][half][0]) % UNIT + STRIDE;
        return offsets[repeat][half][e] + (shift + skews[repeat][half][e]) % UNIT;
      };
      auto element = [&](int half, int e) { return ((const u16*)boxes)[first(half, e) + onward]; };
      auto whole_word = [&](int half, int e) { return *(const u32*)(boxes + first(half, e) + onward); };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 terms[TERMS];
        if constexpr (!HALF || (IN_PAIRS && PAIRS == Pairs::positions)) terms[0] = whole_word(half, 0);
        else if constexpr (IN_PAIRS) terms[0] = __byte_perm(whole_word(0, 0), whole_word(0, 1), half ? 0x7632 : 0x5410);
        else terms[0] = __byte_perm(element(half, 0), element(half, 1), 0x5410);
        terms[0] &= mask;
        if constexpr (!HALF) split_tf32(terms, __uint_as_float(terms[0]));
#pragma unroll
        for (int term = 0; term < TERMS; ++term) a[repeat][term][word + half] = terms[term];
      }
    }
  }
};
