#pragma once
#include "conv/tensor/planes.cuh"
// Stores channels-last results. A team of TEAM warps that share their columns also shares its staging areas, so that a
// position's channels leave as one long run. A piece is all of the team's rows in one block, by PIECE_ROWS columns.

constexpr int TEAM = ROW_WARPS < 4 ? ROW_WARPS : 4, TEAM_CHANNELS = 16 * TEAM;
constexpr int BLOCK_PIECES = (COLUMNS + PIECE_ROWS - 1) / PIECE_ROWS, PIECES = ROW_REPEATS * PHASES * BLOCK_PIECES;

DEVICE u8* team_staging(u8* own, int warp) { return own - warp % TEAM * (STAGING_UNITS * 16); }
DEVICE void sync_team(int warp) {
  if constexpr (TEAM > 1) sync_threads(2 + warp / TEAM, 32 * TEAM);
  else __syncwarp();
}

struct Piece {
  int index;
  DEVICE int repeat() const { return index / (PHASES * BLOCK_PIECES); }
  DEVICE int phase() const { return index / BLOCK_PIECES % PHASES; }
  DEVICE int first_column() const { return index % BLOCK_PIECES * PIECE_ROWS; }
  DEVICE int columns() const { return min(PIECE_ROWS, COLUMNS - first_column()); }
};

// COUNT channels of one column, which a thread moves at once.
template <int COUNT> struct ChannelRun {
  template <class E> using Of = Run<E, COUNT>;
  int column, channel;  // within the piece
  i64 first;  // the offset of its channels at the start of the tile's first batch item
  int position;  // counted from there, through later items too, or -1 if there is no such output

  template <class S> DEVICE auto* in_memory(const S& stream) const { return opaque(stream.data + first) + (i64)position * OUT_CHANNELS; }
  template <class S> DEVICE ElementOf<S>* staged(const S& stream, u8* staging, const Piece& piece) const {
    return staged_piece(stream, staging, piece.index) + column * ROW_PITCH<ElementOf<S>> + channel;
  }
};

// Calls `move(run)` for this thread's share of a piece. If the lanes that share a column also share their phase, each
// works out the position of another step, and they pass them round.
template <int COUNT, class Move> DEVICE void for_each_run(const Sizes& n, const Tile& tile, int warp, const Piece& piece, Move move) {
  constexpr int LANES = TEAM_CHANNELS / COUNT, STEP = 32 * TEAM / LANES;
  constexpr bool SHARE_PHASE = ROW_PHASES * ROW_PHASES_H == 1 || GROUP_OUT % TEAM_CHANNELS == 0;
  constexpr int SHARERS = !SHARE_PHASE || COUNT == 1 ? 1 : LANES < 4 ? LANES : 4, UNROLL = COUNT == RUN_CHANNELS ? 4 / SHARERS : 1;
  const int thread = threadIdx.x % (32 * TEAM), channel = thread % LANES * COUNT;
  ProductRow row = weight_layout().product_row(tile.first_row() + warp_row(warp - warp % TEAM, piece.repeat()) + channel);
  const bool has_channels = row.real;
  const i64 offset = (i64)tile.item * n.out_length * OUT_CHANNELS + tile.group() * GROUP_OUT + row.channel;
  row.real = true;
#pragma unroll UNROLL
  for (int first = 0; first < piece.columns(); first += SHARERS * STEP) {
    const int column = first + thread / LANES;
    const Place own = output_place(n, tile, row, warp_column(warp) + piece.first_column() + column + thread % SHARERS * STEP, piece.phase());
    const int position = own.t < 0 ? -1 : (own.item - tile.item) * n.out_length + own.t;
#pragma unroll
    for (int i = 0; i < SHARERS; ++i) {
      const int shared = SHARERS > 1 ? __shfl_sync(~0u, position, i, SHARERS) : position;
      if (first + i * STEP < piece.columns()) move(ChannelRun<COUNT>{column + i * STEP, channel, offset, has_channels ? shared : -1});
    }
  }
}
template <class Move> DEVICE void for_each_run(const Tensors& io, const Sizes& n, const Tile& tile, int warp, const Piece& piece, Move move) {
  if (RUN_CHANNELS > 1 && streams_are_aligned<RUN_CHANNELS>(io)) for_each_run<RUN_CHANNELS>(n, tile, warp, piece, move);
  else for_each_run<1>(n, tile, warp, piece, move);
}

DEVICE void fetch_piece(u8* staging, const Tensors& io, const Sizes& n, const Tile& tile, int warp, const Piece& piece) {
  for_each_run(io, n, tile, warp, piece, [&](auto run) {
    Epilogue::for_each_operand(io, [&](auto operand) {
      using Moved = typename decltype(run)::template Of<ElementOf<decltype(operand)>>;
      if constexpr (IS_STAGED<decltype(operand)>) {
        const auto* from = run.in_memory(operand);
        if (run.position < 0) return;
        if constexpr (Moved::BYTES >= 4) copy_async<Moved::BYTES>(run.staged(operand, staging, piece), from);
        else Moved::load_aligned(from).write(run.staged(operand, staging, piece));
      }
    });
  });
  copy_commit();
}

// Fetches as many pieces of the epilogue's operands as the staging area holds. `store_tile` fetches the others.
DEVICE void prepare_tile(u8* own_staging, const Tensors& io, const Sizes& n, const Tile& tile, int warp) {
  if constexpr (HELD_PIECES > 0) {
    sync_team(warp);
#pragma unroll 1
    for (int index = 0; index < HELD_PIECES; ++index) fetch_piece(team_staging(own_staging, warp), io, n, tile, warp, {index});
  }
}

// Runs the epilogue on a lane's accumulators in one piece, four columns by two channels at a time.
DEVICE void stage_piece(u8* staging, const Tensors& io, const float (&acc)[COLUMNS / 2], const LaneRows& rows, const Sizes& n,
                        const Tile& tile, int warp, const Piece& piece) {
  const int lane_column = threadIdx.x % 4 * 2, lane_channel = warp % TEAM * 16 + threadIdx.x % 32 / 4 * 2;
#pragma unroll
  for (int first = 0; first < piece.columns(); first += 16) {
    const auto column = [&](int i) { return first + i / 2 * 8 + i % 2; };
    const auto staged = [&](auto stream, int i) {
      constexpr int PITCH = ROW_PITCH<ElementOf<decltype(stream)>>;
      return opaque_shared(staged_piece(stream, staging, 0) + lane_column * PITCH + lane_channel) +
             (staged_piece(stream, staging, piece.index) - staged_piece(stream, staging, 0) + column(i) * PITCH);
    };
    EpilogueOperands operands[2][4];
    Epilogue::for_each_operand(io, [&](auto operand) {
      using S = decltype(operand);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        u32& bits = operands[i % 2][i / 2].at[S::INDEX];
        if constexpr (IS_STAGED<S>) {
          bits = Run<ElementOf<S>, 2>::read(staged(operand, i / 2)).bits(i % 2);
        } else {  // a mask, or a contiguous operand
          const int in_tile = warp_column(warp) + piece.first_column() + lane_column + column(i / 2);
          const Place place = output_place(n, tile, lane_row(tile, warp, piece.repeat(), i % 2), in_tile, piece.phase());
          bits = place.t >= 0 ? load_bits(address_in(operand, n, place)) : 0;
        }
      }
    });
    const auto results_of = [&](int half) {
      const auto sums = each<4>([&](int i) {
        const float sum = acc[(piece.first_column() + first) / 2 + i / 2 * 4 + half * 2 + i % 2];
        return HAS_BIAS ? sum + rows.biases[half] : sum;
      });
      return Epilogue::apply<4, 0>(rows.epilogues + half, sums.at, operands[half]);
    };
    const auto even = results_of(0), odd = results_of(1);
    for_each_result(io, [&](auto result) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float pair[2] = {even.at[result.INDEX].at[i], odd.at[result.INDEX].at[i]};
        Run<ElementOf<decltype(result)>, 2>::rounded(pair).write(staged(result, i));
      }
    });
  }
}

DEVICE void store_piece(u8* staging, const Tensors& io, const Sizes& n, const Tile& tile, int warp, const Piece& piece) {
  for_each_run(io, n, tile, warp, piece, [&](auto run) {
    for_each_result(io, [&](auto result) {
      const auto values = decltype(run)::template Of<ElementOf<decltype(result)>>::read(run.staged(result, staging, piece));
      auto* to = run.in_memory(result);
      if (run.position >= 0) values.write(to);
    });
  });
}

DEVICE void store_tile(u8* own_staging, const Tensors& io, const Accumulators& acc, const LaneRows (&rows)[ROW_REPEATS], const Sizes& n,
                       const Tile& tile, int warp) {
  u8* staging = team_staging(own_staging, warp);
#pragma unroll
  for (int index = 0; index < PIECES; ++index) {
    const Piece piece = {index};
    const bool is_late = HELD_PIECES > 0 && index >= HELD_PIECES;
    if (tile.first_row() + warp_row(warp - warp % TEAM, piece.repeat()) >= weight_layout().group_rows()) return;
    if (is_late) {
      sync_team(warp);
      fetch_piece(staging, io, n, tile, warp, piece);
    }
    if (HELD_PIECES > 0 && (is_late || index == 0)) copy_wait<0>();
    if (!RESULTS_IN_PLACE || is_late || index == 0) sync_team(warp);
    stage_piece(staging, io, acc[piece.repeat()][piece.phase()], rows[piece.repeat()], n, tile, warp, piece);
    sync_team(warp);
    store_piece(staging, io, n, tile, warp, piece);
  }
}
