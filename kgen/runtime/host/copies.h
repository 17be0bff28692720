#pragma once
// Asynchronous copies and mbarriers. A load poisons its destination at once, and lands as late as it may.
#include "memory.h"

namespace emulator {
static void land(const Copy& copy) {
  if (copy.valid_bytes) memcpy(copy.to, copy.from, copy.valid_bytes);
  memset((char*)copy.to + copy.valid_bytes, 0, copy.bytes - copy.valid_bytes);
}

static void land(Queue<Copy>& queue, size_t end) {
  for (; queue.done < end; ++queue.done) land(queue.issued[queue.done]);
}

// A thread's copy_async calls write through the generic proxy, as they land.
static void land_loads(Thread& thread, size_t end) {
  for (size_t i = thread.copies.done; i < end; ++i)
    note_generic_access(thread.copies.issued[i].to, thread.copies.issued[i].bytes, true, (&thread - threads) / 32);
  land(thread.copies, end);
}

static Copy start_load(void* to, const void* from, int bytes, int valid_bytes, int alignment) {
  check_shared(to, bytes, alignment, true);
  check_global(from, valid_bytes, alignment, false);
  memset(to, POISON, bytes);
  return {to, from, bytes, valid_bytes};
}

void copy_async(void* to, const void* from, int bytes, int valid_bytes) {
  if (valid_bytes < 0 || valid_bytes > bytes) fault("copy_async of %d bytes with %d valid", bytes, valid_bytes);
  self->copies.issued.push_back(start_load(to, from, bytes, valid_bytes, bytes));
}
void copy_commit() { self->copies.commit(); }
void copy_wait(int pending) { land_loads(*self, self->copies.end_leaving(pending)); }

static void end_phase(MemoryBarrier& barrier) {
  for (const Copy& copy : barrier.bulk_loads) land(copy);
  for (auto [thread, end] : barrier.tracked) {
    land_loads(*thread, end);
    barrier.arriving.ordered[(thread - threads) / 32] = now++;
  }
  barrier.passed = barrier.arriving;
  barrier.bulk_loads.clear();
  barrier.tracked.clear();
  barrier.pending = barrier.arrivals;
  barrier.phase ^= 1;
}

static MemoryBarrier& find_barrier(void* address) {
  auto found = memory_barriers.find(address);
  if (found == memory_barriers.end()) fault("uses a barrier before barrier_init");
  if (*(Wide*)address != (Wide)address) fault("uses a barrier that has been overwritten");
  return found->second;
}

// The barrier, in the phase that an arrival or a copy joins.
static MemoryBarrier& open_barrier(void* address) {
  MemoryBarrier& barrier = find_barrier(address);
  if (!barrier.pending) end_phase(barrier);
  return barrier;
}

void barrier_init(void* address, int arrivals) {
  check_shared(address, 8, 8, true);
  if (arrivals < 1 || arrivals >= 1 << 20) fault("a barrier cannot expect %d arrivals", arrivals);
  *(Wide*)address = (Wide)address;
  memory_barriers[address] = {arrivals, arrivals};
}

void barrier_arrive(void* address) {
  MemoryBarrier& barrier = open_barrier(address);
  join(barrier.arriving, clock_of(thread_index / 32));
  if (--barrier.pending) return;
  if (barrier.bulk_loads.empty() && barrier.tracked.empty()) end_phase(barrier);
  wake(barrier.waiting);
}

void barrier_track_copies(void* address) {
  open_barrier(address).tracked.push_back({self, self->copies.issued.size()});
}

void barrier_wait(void* address, int parity) {
  if (parity & ~1) fault("a parity is 0 or 1, not %d", parity);
  MemoryBarrier& barrier = find_barrier(address);
  while (barrier.phase == parity) {
    if (barrier.pending) {
      barrier.waiting.push_back(thread_index);
      sleep_at("barrier_wait");
    } else {
      end_phase(barrier);
    }
  }
  join(clocks[thread_index / 32], barrier.passed);
}

static void check_bulk_size(int bytes) {
  if (bytes < 0 || bytes % 16) fault("a bulk copy of %d bytes: it must be a multiple of 16", bytes);
}

void bulk_load(void* to, const void* from, int bytes, void* address) {
  check_bulk_size(bytes);
  MemoryBarrier& barrier = open_barrier(address);
  barrier.bulk_loads.push_back(start_load(to, from, bytes, bytes, 16));
  check_async_access("bulk_load", to, bytes, true, clocks[thread_index / 32].fenced);
}

void bulk_store(void* to, const void* from, int bytes) {
  check_bulk_size(bytes);
  check_shared(from, bytes, 16, false);
  check_global(to, bytes, 16, true);
  check_async_access("bulk_store", from, bytes, false, clocks[thread_index / 32].fenced);
  self->bulk_stores.issued.push_back({to, from, bytes, bytes});
}
void bulk_commit() { self->bulk_stores.commit(); }
void bulk_wait(int pending) { land(self->bulk_stores, self->bulk_stores.end_leaving(pending)); }
}  // namespace emulator
