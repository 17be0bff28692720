#pragma once
#include "conv/direct/taps.cuh"
// How direct_banded fills shared memory: each channel has a padded tile of its input, and a table of its filter.

// The corner of a block's outputs.
struct Corner { int item, channel, row, column; };

// A thread's share of a tile: VECTOR channels, at every TEAM-th place from `member` on. Neighbouring lanes are
// neighbours in memory.
template <int VECTOR, bool CHANNELS_INNERMOST> struct Share {
  static constexpr int VECTORS = CHANNELS / VECTOR, TEAM = THREADS / VECTORS;
  const int channel = (CHANNELS_INNERMOST ? threadIdx.x % VECTORS : threadIdx.x / TEAM) * VECTOR;  // in the block
  const int member = CHANNELS_INNERMOST ? threadIdx.x / VECTORS : threadIdx.x % TEAM;
};

// The second eight channels are half the banks away from the first, since neighbouring lanes take one of each.
DEVICE u8* room_of(int channel) { return shared_memory() + channel * ROOM_BYTES + (CHANNELS > 8 ? channel / 8 * 64 : 0); }
DEVICE u32* table_of(int channel) { return (u32*)(room_of(channel) + TILE_BYTES); }

// Rows that are REPEATS apart lie next to each other, since one matrix load takes them. The result counts words.
DEVICE int input_row_at(int row) { return (row % REPEATS * ((IN_ROWS + REPEATS - 1) / REPEATS) + row / REPEATS) * (IN_PITCH / 2); }

// The rows of the tile that are loaded. The others hold zeros.
struct LoadedRows {
  int top, first, end;  // `top` is the plane's row at the top of the tile

  DEVICE LoadedRows(const Sizes& n, const Corner& corner) : top(corner.row + VerticalTaps::least_offset()) {
    first = PADDING_MODE == Pad::zeros ? min(max(-top, 0), IN_ROWS) : 0;
    end = PADDING_MODE == Pad::zeros ? min(n.height - top, IN_ROWS) : IN_ROWS;
  }
};

// A warp clears them in its own channel.
DEVICE void clear_other_rows(const LoadedRows& rows) {
  u32* tile = (u32*)room_of(threadIdx.x / 32);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < (IN_ROWS - max(rows.end - rows.first, 0)) * IN_BLOCKS; i += 32) {
    const int counted = i / IN_BLOCKS, row = counted < rows.first ? counted : counted + max(rows.end - rows.first, 0);
    *(uint4*)(tile + input_row_at(row) + i % IN_BLOCKS * 4) = uint4{};
  }
}

// A thread takes pairs of neighbouring positions, and writes one word for each channel. A VECTOR above 1 is for aligned
// channels-last input without a prologue.
template <int VECTOR> DEVICE void load_tiles(const Tensors& io, const Sizes& n, const Corner& corner, const LoadedRows& rows) {
  using Own = Share<VECTOR, CHANNELS_LAST>;
  constexpr int PAIRS = 4 * IN_BLOCKS, TURNS = (IN_ROWS * PAIRS + Own::TEAM - 1) / Own::TEAM;
  constexpr int MOST = VECTOR > 1 || HAS_PROLOGUE ? 5 : 16, BATCHES = (TURNS + MOST - 1) / MOST, BATCH = (TURNS + BATCHES - 1) / BATCHES;
  const Own own;
  const int channel = min(corner.channel + own.channel, GROUPS - VECTOR), left = corner.column + RowTaps::least_offset();
  const X* plane = opaque(io.x + input_offset(n, corner.item, channel, 0));
  const Prologue prologue = Prologue::for_row(io, corner.item, channel);
  const int end = rows.end * PAIRS;
#pragma unroll 1
  for (int first = rows.first * PAIRS + own.member; first < end; first += BATCH * Own::TEAM) {
    Run<T, VECTOR> loaded[BATCH][2];
    RawInput raw[BATCH][2];
    bool real[BATCH][2];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 pair = first + i * Own::TEAM;
      const int counted = rows.top + pair / PAIRS, row = PADDING_MODE == Pad::zeros ? counted : source_row(counted, n.height);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int padded = left + pair % PAIRS * 2 + half, column = PADDING_MODE == Pad::zeros ? padded : source_position(padded, n.width);
        real[i][half] = pair < (u32)end && (PADDING_MODE == Pad::zeros || row >= 0) && (u32)column < (u32)n.width;
        const int t = (u32)row * n.width + column;
        const X* from = plane + t * position_pitch(n);
        if constexpr (HAS_PROLOGUE) raw[i][half] = RawInput::load_if(real[i][half], io, n, from, {corner.item, channel, t});
        else loaded[i][half] = Run<T, VECTOR>::load_aligned_or_zero(real[i][half], (const T*)from);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 pair = first + i * Own::TEAM;
      if (pair >= (u32)end) break;
      if constexpr (HAS_PROLOGUE) {
#pragma unroll
        for (int half = 0; half < 2; ++half) loaded[i][half].words[0] = after_prologue(prologue, raw[i][half], real[i][half]).bits;
      }
      u32* to = (u32*)room_of(own.channel) + input_row_at(pair / PAIRS) + pair % PAIRS;
#pragma unroll
      for (int c = 0; c < VECTOR; ++c)
        to[c * (ROOM_BYTES / 4)] = __byte_perm(loaded[i][0].words[c / 2], loaded[i][1].words[c / 2], c % 2 ? 0x7632 : 0x5410);
    }
  }
}

// A filter's table has a row of TABLE_PITCH entries for each of its rows, after MARGIN zeros. Entry j of a row holds
// the weights at distances j and j + 1 from the start of the window, or zeros where there is no tap.
constexpr int MARGIN = 7, TABLE_PITCH = 8 * BAND, TABLE_ENTRIES = KERNEL_HEIGHT * TABLE_PITCH + MARGIN;

// A warp loads its own channel's table into registers, and writes it later, so that its loads overlap those of the tile.
struct FilterTable {
  static constexpr int TURNS = (TABLE_ENTRIES + 31) / 32;
  u32 weights[TURNS + 1];

  DEVICE FilterTable(const T* w, const Sizes& n, int channel) {
    const T* filter = filter_of(w, n, channel, 0, 0);
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const u32 entry = 32 * i + threadIdx.x % 32 - MARGIN, row = entry / TABLE_PITCH, distance = entry % TABLE_PITCH;
      const int tap = row * KERNEL_SIZE + distance / DILATION;
      const bool is_tap = row < KERNEL_HEIGHT && distance % DILATION == 0 && distance / DILATION < KERNEL_SIZE;
      load_or_zero(is_tap, weights + i, (const u16*)filter + (TRANSPOSED ? KERNEL_AREA - 1 - tap : tap));
    }
    weights[TURNS] = 0;
  }

  DEVICE void write() const {
    const int lane = threadIdx.x % 32;
    u32* table = table_of(threadIdx.x / 32) + lane;
#pragma unroll
    for (int i = 0; i < TURNS; ++i) {
      const u32 next = __shfl_sync(~0u, lane == 0 ? weights[i + 1] : weights[i], (lane + 1) % 32);
      if (32 * i + lane < TABLE_ENTRIES) table[32 * i] = weights[i] | next << 16;
    }
  }
};
