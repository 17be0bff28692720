#pragma once
// Halves, ldmatrix, mma and wgmma. Each product is computed once for its whole warp.
#include "memory.h"
#include "sync.h"

namespace emulator {
static inline float widen_f16(Word bits) {
  Word magnitude = (bits & 0x7FFF) << 13;
  Word finite = bit_cast<Word>(bit_cast<float>(magnitude) * 0x1p112f);
  if (magnitude < 0x400 << 13) finite = bit_cast<Word>((bits & 0x3FF) * 0x1p-24f);
  return bit_cast<float>((magnitude >= 0x7C00 << 13 ? magnitude | 0x7F800000 : finite) | (bits & 0x8000) << 16);
}
float from_f16(unsigned short bits) { return widen_f16(bits); }

unsigned short to_f16(float value) {
  Word bits = bit_cast<Word>(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
  if (value != value) return 0x7FFF;
  if (magnitude >= bit_cast<Word>(65520.f)) return sign | 0x7C00;
  // Adding a half rounds to the spacing of subnormals.
  if (magnitude < bit_cast<Word>(0x1p-14f)) return sign | (bit_cast<Word>(bit_cast<float>(magnitude) + .5f) & 0x7FF);
  return sign | (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}

unsigned short to_bf16(float value) {
  Word bits = bit_cast<Word>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

void load_matrices(Word* words, const void* row, int count, bool transpose) {
  if (thread_index % 32 < 8u * count) check_shared(row, 16, 16, false), note_generic_access(row, 16, false);
  struct Lane { Word* words; const unsigned short* row; int count; bool transpose; };
  Lane mine = {words, (const unsigned short*)row, count, transpose};
  meet_whole_warp("load_matrices", [](void** arguments) {
    Lane** lanes = (Lane**)arguments;
    for (int i = 0; i < 32; ++i)
      for (int matrix = 0; matrix < lanes[0]->count; ++matrix) {
        Lane** rows = lanes + 8 * matrix;
        auto at = [&](int r, int c) -> Word { return lanes[0]->transpose ? rows[c]->row[r] : rows[r]->row[c]; };
        lanes[i]->words[matrix] = at(i / 4, i % 4 * 2) | at(i / 4, i % 4 * 2 + 1) << 16;
      }
  }, &mine);
}

// 16 rows times 8 columns, over 8 words of the reduction.
struct Tile {
  Type type;
  float a[16][16], b[16][8];

  // Spreads a word over one or two steps of the reduction.
  void unpack(Word word, float* to, int step) const {
    if (type == Type::TF32) to[0] = bit_cast<float>(word & 0xFFFFE000);
    else if (type == Type::BF16) to[0] = bit_cast<float>(word << 16), to[step] = bit_cast<float>(word & 0xFFFF0000);
    else to[0] = widen_f16(word & 0xFFFF), to[step] = widen_f16(word >> 16);
  }
  int per_word() const { return type == Type::TF32 ? 1 : 2; }
  void set_a(int row, int word, Word value) { unpack(value, &a[row][word * per_word()], 1); }
  void set_b(int column, int word, Word value) { unpack(value, &b[word * per_word()][column], 8); }
  void set_a_fragment(int lane, const Word* words) {
    for (int i = 0; i < 4; ++i) set_a(lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4, words[i]);
  }

  // Into four accumulators of each lane, from `first` on.
  void multiply(float* const* d, int first, bool accumulate) const {
    using Row = float __attribute__((vector_size(16), aligned(4)));
    for (int row = 0; row < 8; ++row) {
      Row sums[2][2] = {};
      for (int k = 0; k < 8 * per_word(); ++k)
        for (int i = 0; i < 4; ++i) sums[i / 2][i % 2] += a[row + i / 2 * 8][k] * ((const Row*)b[k])[i % 2];
      for (int pair = 0; pair < 4; ++pair)
        for (int i = 0; i < 4; ++i) {
          float& to = d[4 * row + pair][first + i];
          to = (accumulate ? to : 0) + sums[i / 2][pair / 2][pair % 2 * 2 + i % 2];
        }
    }
  }
};

void mma(Type type, float* d, const Word* a, Word b0, Word b1) {
  struct Lane { Type type; float* d; const Word* a; Word b[2]; } mine = {type, d, a, {b0, b1}};
  meet_whole_warp("mma", [](void** arguments) {
    Lane** lanes = (Lane**)arguments;
    Tile tile;
    tile.type = lanes[0]->type;
    float* d[32];
    for (int i = 0; i < 32; ++i) {
      d[i] = lanes[i]->d;
      tile.set_a_fragment(i, lanes[i]->a);
      for (int half = 0; half < 2; ++half) tile.set_b(i / 4, i % 4 + 4 * half, lanes[i]->b[half]);
    }
    tile.multiply(d, 0, true);
  }, &mine);
}

struct Descriptor {
  long start, leading_bytes, stride_bytes;
  int swizzled;  // the bytes of a swizzled row, or 0

  explicit Descriptor(Wide bits)
      : start((bits & 0x3FFF) * 16), leading_bytes((bits >> 16 & 0x3FFF) * 16), stride_bytes((bits >> 32 & 0x3FFF) * 16), swizzled(bits >> 62 ? 256 >> (bits >> 62) : 0) {
    if (bits >> 46 & 0xFFFF) fault("the emulator has no wgmma operands with a base offset");
  }
  const Word* unit_at(long offset, const Times& fenced) const {
    long address = start + offset;
    if (swizzled) address ^= address >> 3 & (swizzled - 16);
    const void* p = shared + (address - SHARED_START);
    check_shared(p, 16, 16, false);
    check_async_access("wgmma", p, 16, false, fenced);
    return (const Word*)p;
  }
  // Words 0-3 (half 0) or 4-7 of one row.
  const Word* words(int row, int half, const Times& fenced) const {
    return unit_at(row / 8 * stride_bytes + (swizzled ? half * 16 + row % 8 * swizzled : half * leading_bytes + row % 8 * 16), fenced);
  }
  // Eight neighbouring columns of a transposed operand, at one step of the reduction.
  const Word* columns(int first, int step, const Times& fenced) const {
    if (swizzled != 128) fault("the emulator has only 128-byte swizzled transposed wgmma operands");
    return unit_at(first / 64 * leading_bytes + first % 64 * 2 + step / 8 * stride_bytes + step % 8 * 128, fenced);
  }
};

static void run_product(Thread* lanes, size_t index) {
  const Product& first = lanes[0].products.issued[index];
  Tile tile;
  tile.type = first.type;
  Times fenced = first.fenced;  // as the earliest lane saw it: one lane may reach a later fence before another starts
  for (int i = 0; i < 32; ++i)
    for (size_t warp = 0; warp < fenced.size(); ++warp)
      fenced[warp] = std::min(fenced[warp], lanes[i].products.issued[index].fenced[warp]);
  float* d[32];
  for (int i = 0; i < 32; ++i) {
    const Product& mine = lanes[i].products.issued[index];
    if (mine.a != first.a || mine.b != first.b || mine.accumulate != first.accumulate)
      fault("the lanes of a warp give wgmma different descriptors");
    d[i] = mine.d;
    if (first.a_in_registers) {
      tile.set_a_fragment(i, mine.a_words);
    } else {
      const Word* words = Descriptor(first.a).words(thread_index / 32 % 4 * 16 + i / 2, i % 2, fenced);
      for (int word = 0; word < 4; ++word) tile.set_a(i / 2, i % 2 * 4 + word, words[word]);
    }
  }
  const Descriptor b(first.b);
  for (int column = 0; column < first.columns; column += 8) {
    for (int i = 0; i < 16; ++i) {
      const Word* words = first.b_transposed ? b.columns(column, i, fenced) : b.words(column + i / 2, i % 2, fenced);
      for (int word = 0; word < 4; ++word) {
        if (first.b_transposed) tile.unpack(words[word], &tile.b[i][2 * word], 1);
        else tile.set_b(i / 2, i % 2 * 4 + word, words[word]);
      }
    }
    tile.multiply(d, column / 2, first.accumulate);
  }
}

void wgmma(Type type, int columns, float* d, const Word* a_words, Wide a, Wide b, bool b_transposed, bool accumulate) {
  if ((thread_index | 127) >= block_threads) fault("wgmma needs four whole warps");
  Product product = {type, columns, accumulate, a_words != nullptr, b_transposed, d, {}, a, b, clocks[thread_index / 32].fenced};
  if (a_words) memcpy(product.a_words, a_words, sizeof product.a_words);
  self->products.issued.push_back(product);
}

void wgmma_commit() { self->products.commit(); }

// Only now is shared memory read, and do results appear.
void wgmma_wait(int pending) {
  size_t end = self->products.end_leaving(pending);
  meet_whole_warp("wgmma_wait", [](void** arguments) {
    size_t **ends = (size_t**)arguments, end = *ends[0];
    Thread* lanes = &threads[thread_index / 32 * 32];
    for (int i = 0; i < 32; ++i)
      if (*ends[i] != end) fault("the lanes of a warp have started different numbers of wgmmas");
    for (size_t index = lanes[0].products.done; index < end; ++index) run_product(lanes, index);
    for (int i = 0; i < 32; ++i) {
      Queue<Product>& products = lanes[i].products;
      if (products.done < end) products.done = end;
      if (products.idle()) products.clear();
    }
  }, &end);
}
}  // namespace emulator
