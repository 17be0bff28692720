#pragma once
// The state of the one block that is running.
#include <setjmp.h>
#include <string.h>

#include <array>
#include <map>
#include <vector>

#include "interface.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
constexpr int MAX_THREADS = 1024, MAX_REGIONS = 512, MAX_SIZES_WORDS = 512, TRACE_LENGTH = 16;
constexpr long STACK_BYTES = 1 << 20, MAX_SHARED_BYTES = 256 << 10;
constexpr int SHARED_START = 1024;  // the shared address of dynamic shared memory, as on a GPU
constexpr int POISON = 0xFF;

// The memory behind one pointer argument.
struct Region {
  char* start;
  long bytes;
  long written;  // bit 0: by this launch; bit 1: by the one before
};

// Some blocks of a launch, from emulator.py. After a fault, `trace` has the call stack, as offsets into the library.
struct Request {
  const Entry* entry;
  Region* regions;
  const char* sizes;
  const Word* order;
  long order_length, region_count, sizes_bytes, grid[3], block[3], shared_bytes, overlaps, seed;
  long trace_length, trace[TRACE_LENGTH];
};

// For each warp, the time of its latest access to shared memory that is ordered before some point, and of its latest one
// that a proxy fence also separates from that point. See proxies.h.
using Times = std::array<Word, MAX_THREADS / 32>;
struct Clock {
  Times ordered, fenced;
};

// Asynchronous operations, which take effect only when something waits for them.
template <class Operation> struct Queue {
  std::vector<Operation> issued;
  std::vector<size_t> group_ends;
  size_t done = 0;

  void commit() { group_ends.push_back(issued.size()); }
  size_t end_leaving(size_t groups) const { return group_ends.size() > groups ? group_ends.end()[-1 - groups] : 0; }
  bool idle() const { return done == issued.size(); }
  void clear() { issued.clear(), group_ends.clear(), done = 0; }
};

struct Copy {
  void* to;
  const void* from;
  int bytes, valid_bytes;
};

struct Product {
  Type type;
  int columns;
  bool accumulate, a_in_registers, b_transposed;
  float* d;
  Word a_words[4];
  Wide a, b;
  Times fenced;  // when it was started
};

// What a warp does once its lanes have met. It gets each lane's argument, or null for a lane that takes no part.
using Collective = void (*)(void** arguments);

struct Thread {
  jmp_buf start, resume;
  char* stack;
  bool started, whole_warp;
  const char* waits_at;
  Collective collective;
  Word mask;
  void* argument;
  Queue<Copy> copies, bulk_stores;
  Queue<Product> products;
};

// Sets of lanes.
struct Warp {
  Word live, ready, meeting;
};

struct NamedBarrier {
  std::vector<int> waiting;
  int threads, arrivals, votes, result;
};

struct MemoryBarrier {
  int arrivals, pending, phase;
  std::vector<int> waiting;
  std::vector<Copy> bulk_loads;
  std::vector<std::pair<Thread*, size_t>> tracked;  // each thread's copies up to there
  Clock arriving, passed;  // of the current phase, and of those that have ended
};

static Request* request;
static Word thread_index, block_index, block_threads;  // counted along x, then y, then z
static Thread threads[MAX_THREADS], *self;
static Warp warps[MAX_THREADS / 32];
static NamedBarrier named_barriers[16];
static std::map<void*, MemoryBarrier> memory_barriers;
static int live_threads;
static bool awaited_previous_launch;
// The block's dynamic shared memory. A kernel's `extern __shared__` array links to it by this name.
alignas(1024) unsigned char shared[MAX_SHARED_BYTES] asm("emulator_shared");

static uint3 position(Word index, uint3 sizes) {
  return {index % sizes.x, index / sizes.x % sizes.y, index / sizes.x / sizes.y};
}

template <class To, class From> To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
}  // namespace emulator
