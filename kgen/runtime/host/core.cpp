// The emulated GPU: runs blocks one after another.
#include "copies.h"
#include "tensor_cores.h"

namespace emulator {
static void run_thread() {
  const Entry& entry = *request->entry;
  // After the pointers comes one struct, or one scalar in each word.
  long words = request->sizes_bytes / sizeof(Wide), scalars = entry.parameters - request->region_count;
  if (scalars != 1 && scalars != words)
    fault("takes %d arguments, but got %ld", entry.parameters, request->region_count + 1);
  if (entry.sizes_bytes > 8 && entry.sizes_bytes != request->sizes_bytes)  // an exact kernel's Sizes is empty
    fault("takes sizes of %d bytes, but got %ld", entry.sizes_bytes, request->sizes_bytes);
  // Kernels may read only their own stack, so the arguments go there.
  void *pointers[MAX_REGIONS], *arguments[MAX_REGIONS + MAX_SIZES_WORDS];
  for (int i = 0; i < request->region_count; ++i) pointers[i] = request->regions[i].start, arguments[i] = &pointers[i];
  Wide sizes[MAX_SIZES_WORDS];
  memcpy(sizes, request->sizes, request->sizes_bytes);
  for (int i = 0; i < scalars; ++i) arguments[request->region_count + i] = sizes + i;
  entry.call(arguments);
  if (!self->bulk_stores.idle()) fault("exits without bulk_wait for its bulk stores");
  if (!self->products.idle()) fault("exits without wgmma_wait for its products");
}

static void fiber() {
  if (!_setjmp(self->start)) _longjmp(host, 1);
  run_thread();
  exit_thread();
}

static void run_block(Word index) {
  block_index = index, blockIdx = position(index, gridDim);
  live_threads = block_threads;
  for (int i = 0; i < live_threads; ++i) {
    Thread& thread = threads[i];
    thread.started = thread.whole_warp = false;
    thread.copies.clear(), thread.bulk_stores.clear(), thread.products.clear();
  }
  for (int i = 0; i < warp_count(); ++i) {
    Word lanes = live_threads - 32 * i >= 32 ? ~0u : (1u << live_threads % 32) - 1;
    warps[i] = {lanes, lanes, 0};
  }
  for (NamedBarrier& barrier : named_barriers) barrier = {};
  memory_barriers.clear();
  reset_proxies();
  memset(shared, POISON, request->shared_bytes);
  const Entry& entry = *request->entry;
  memset((char*)entry.statics_start, POISON, entry.library_end - entry.statics_start);
  awaited_previous_launch = !request->overlaps;
  running_warp = -1, deadlocked = false;
  if (!_setjmp(host)) run_next();
  for (const auto& [address, barrier] : memory_barriers)
    if (!*message && !barrier.bulk_loads.empty())
      snprintf(message, sizeof message, "block %u exits without barrier_wait for its bulk loads", index);
}

// Returns what went wrong, or null.
extern "C" const char* emulator_run(Request* launch) {
  request = launch;
  if (launch->region_count > MAX_REGIONS || launch->sizes_bytes > 8 * MAX_SIZES_WORDS) return "too many arguments";
  if (launch->shared_bytes > MAX_SHARED_BYTES) return "too much shared memory";
  gridDim = {Word(launch->grid[0]), Word(launch->grid[1]), Word(launch->grid[2])};
  blockDim = {Word(launch->block[0]), Word(launch->block[1]), Word(launch->block[2])};
  block_threads = blockDim.x * blockDim.y * blockDim.z;
  if (!create_fibers(block_threads, fiber)) return "no memory for the threads' stacks";
  random_state = launch->seed * 0x9E3779B97F4A7C15;
  *message = 0;
  for (long i = 0; i < launch->order_length && !*message; ++i) run_block(launch->order[i]);
  return *message ? message : nullptr;
}
}  // namespace emulator
