#pragma once
// Finds missing proxy fences.
//
// Ordinary loads and stores, ldmatrix and copy_async reach shared memory through the generic proxy. Bulk copies and
// wgmma go through the async proxy. If one of the first kind is followed by one of the second, and either writes, a
// barrier alone does not order them: a fence.proxy.async must lie between. This tracks that with a vector clock for each
// warp. It takes a warp's lanes as one, and shared memory in the units of 16 bytes that the async proxy moves.
#include <algorithm>

#include "fibers.h"

namespace emulator {
// The latest generic reads, or writes, of one unit.
struct Accesses {
  Word warps;  // the set of those that have made any
  Times at;
};

static Accesses generic_reads[MAX_SHARED_BYTES / 16], generic_writes[MAX_SHARED_BYTES / 16];
static Clock clocks[MAX_THREADS / 32];
static Word now;

static void reset_proxies() {
  for (long unit = 0; unit * 16 < request->shared_bytes; ++unit) generic_reads[unit].warps = generic_writes[unit].warps = 0;
  for (int warp = 0; warp < warp_count(); ++warp) clocks[warp] = {};
  now = 1;
}

static long unit_of(const void* p) { return ((const unsigned char*)p - shared) / 16; }

static inline void note_generic_access(const void* p, long bytes, bool write, int warp = thread_index / 32) {
  for (long unit = unit_of(p), last = unit_of((const char*)p + bytes - 1); unit <= last; ++unit) {
    Accesses& accesses = (write ? generic_writes : generic_reads)[unit];
    accesses.warps |= 1u << warp;
    accesses.at[warp] = now;
  }
}

static void keep_latest(Times& into, const Times& from) {
  for (size_t warp = 0; warp < into.size(); ++warp) into[warp] = std::max(into[warp], from[warp]);
}

static void join(Clock& into, const Clock& from) { keep_latest(into.ordered, from.ordered), keep_latest(into.fenced, from.fenced); }

// A warp's clock, with all that it has done so far.
static Clock& clock_of(int warp) {
  clocks[warp].ordered[warp] = now++;
  return clocks[warp];
}

void fence_async_proxy() {
  Clock& clock = clock_of(thread_index / 32);
  keep_latest(clock.fenced, clock.ordered);
}

// `fenced` is from the clock of the warp that starts the access, at the time that it does.
static void check_async_access(const char* name, const void* p, long bytes, bool write, const Times& fenced) {
  auto check = [&](const Accesses& accesses, long unit, const char* verb) {
    for (Word rest = accesses.warps; rest; rest &= rest - 1)
      if (int warp = __builtin_ctz(rest); accesses.at[warp] > fenced[warp])
        fault("missing proxy fence: %s %s byte %ld of shared memory, which warp %d %s, with no fence_async_proxy() between",
              name, write ? "writes" : "reads", 16 * unit, warp, verb);
  };
  for (long unit = unit_of(p), end = unit + bytes / 16; unit < end; ++unit) {
    check(generic_writes[unit], unit, "wrote");
    if (write) check(generic_reads[unit], unit, "read");
  }
}
}  // namespace emulator
