#pragma once
// Brings the epilogue's full-size operands, such as a residual, into the staging area while the tile is multiplied.

// Starts copies of the aligned vectors that cover the rows. `from` is position `t` of the first row.
template <class E> DEVICE void copy_rows(E* staged, const E* from, const Sizes& n, int t, int channels) {
  constexpr int VECTOR = PER_VECTOR<E>, LANES = PIECE_CHANNELS < 8 ? 32 / PIECE_CHANNELS : 8;  // for each row
#pragma unroll
  for (int first = 0; first < PIECE_CHANNELS; first += 32 / LANES) {
    const int channel = first + threadIdx.x % 32 / LANES, lane_start = threadIdx.x % LANES * VECTOR;
    const E* row = from + (i64)channel * n.out_length;
    const int i = lane_start - misalignment<16>(row), end = channel < channels ? min(PIECE_OUTPUTS, n.out_length - t) : -VECTOR;
    const E* source = opaque(row + i);
    E* target = opaque_shared(staged + channel * ROW_PITCH<E> + lane_start);
#pragma unroll
    for (int on = 0; on <= PIECE_OUTPUTS; on += LANES * VECTOR)
      if (i + on < end && (CROP <= on || i + on + VECTOR > -t))
        copy_async<16>(target + on, source + on, min(end - i - on, VECTOR) * sizeof(E));
  }
}

DEVICE void fetch_piece(u8* staging, const Tensors& io, const Sizes& n, const WarpStart& start, const Piece& piece) {
  Epilogue::for_each_operand(io, [&](auto operand) {
    using S = decltype(operand);
    using E = ElementOf<S>;
    if constexpr (IS_STAGED<S>) {
      E* staged = staged_piece(operand, staging, piece.index);
      const E* rows = piece.rows(operand, n);
      if (start.in_vectors) return copy_rows(staged, rows + start.offset, n, start.t, piece.channels);
#pragma unroll 2
      for (int i = threadIdx.x % 32; i < PIECE_OUTPUTS; i += 32) {
        const i64 offset = scattered_offset(n, start, piece, i);
        u32 bits[PIECE_CHANNELS];
#pragma unroll
        for (int c = 0; c < PIECE_CHANNELS; ++c)
          bits[c] = offset >= 0 && c < piece.channels ? load_bits(rows + offset + (i64)c * n.out_length) : 0;
#pragma unroll
        for (int c = 0; c < PIECE_CHANNELS; ++c) write_bits(staged + c * ROW_PITCH<E> + i, bits[c]);
      }
    }
  });
  copy_commit();
}

// Waits until the warp's earlier stores have read the staging area.
DEVICE void await_staging() {
  if constexpr (BULK_STORES) bulk_wait<0>();
  __syncwarp();
}

// Fetches as many pieces as the staging area holds. `store_tile` fetches the others.
DEVICE void prepare_tile(u8* staging, const Tensors& io, const Sizes& n, const Tile& tile, int warp) {
  if constexpr (HELD_PIECES > 0) {
    const WarpStart start(io, n, tile, warp);
    if (start.item >= n.batch) return;
    await_staging();
#pragma unroll 1
    for (int index = 0; index < HELD_PIECES; ++index) {
      const Piece piece(tile, warp, index);
      if (piece.channels > 0) fetch_piece(staging, io, n, start, piece);
    }
  }
}
