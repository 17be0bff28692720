#pragma once
// Checks every access that a kernel makes, to the byte.
#include <stdlib.h>

#include "proxies.h"

namespace emulator {
static bool inside(const void* p, long bytes, const void* start, long limit) {
  return bytes <= limit && (Wide)p - (Wide)start <= Wide(limit - bytes);
}

[[noreturn]] static void out_of_bounds(const void* p, long bytes, bool write, const char* space) {
  const char* access = write ? "write" : "read";
  long offset = (Wide)p - (Wide)shared, limit = request->shared_bytes;
  int nearest = -1;
  auto distance = [](long offset, long limit) { return offset < 0 ? -offset : offset - limit; };
  for (int i = 0; i < request->region_count; ++i) {
    const Region& region = request->regions[i];
    long from_start = (Wide)p - (Wide)region.start;
    if (distance(from_start, region.bytes) < distance(offset, limit))
      nearest = i, offset = from_start, limit = region.bytes;
  }
  char name[32] = "shared memory";
  if (nearest >= 0) snprintf(name, sizeof name, "argument %d", nearest + 1);
  fault("out-of-bounds %s%s of %ld bytes at byte %ld of %s, which has %ld", space, access, bytes, offset, name, limit);
}

static void check_alignment(const void* p, int alignment) {
  if ((Wide)p % alignment)
    fault("misaligned access: %d bytes past a multiple of %d", int((Wide)p % alignment), alignment);
}

static bool touch_global(const void* p, long bytes, bool write) {
  for (int i = 0; i < request->region_count; ++i) {
    Region& region = request->regions[i];
    if (!inside(p, bytes, region.start, region.bytes)) continue;
    if (region.written & 2 && !awaited_previous_launch)
      fault("touches argument %d, which the launch before writes, without await_previous_launch()", i + 1);
    if (write && !awaited_previous_launch) fault("writes argument %d, which the launch before may use, without await_previous_launch()", i + 1);
    region.written |= write;
    return true;
  }
  return false;
}

void check_global(const void* p, long bytes, int alignment, bool write) {
  check_alignment(p, alignment);
  if (bytes && !touch_global(p, bytes, write)) out_of_bounds(p, bytes, write, "global ");
}

static void check_shared(const void* p, long bytes, int alignment, bool write) {
  check_alignment(p, alignment);
  if (!inside(p, bytes, shared, request->shared_bytes)) out_of_bounds(p, bytes, write, "shared ");
}

static bool is_constant(const void* p, long bytes) {
  const Entry& entry = *request->entry;
  for (const uint3* index : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    if (inside(p, bytes, index, sizeof *index)) return true;
  return inside(p, bytes, entry.library_start, entry.library_end - entry.library_start);
}

static inline void check_access(const void* p, long bytes, bool write) {
  if (inside(p, bytes, self->stack, STACK_BYTES)) return;
  if (inside(p, bytes, shared, request->shared_bytes)) return note_generic_access(p, bytes, write);
  const Entry& entry = *request->entry;
  if (inside(p, bytes, entry.statics_start, entry.library_end - entry.statics_start)) return;
  if (!touch_global(p, bytes, write) && (write || !is_constant(p, bytes))) out_of_bounds(p, bytes, write, "");
}

unsigned char* shared_memory() { return shared; }
Word shared_address(const void* p) { return (Wide)p - (Wide)shared + SHARED_START; }
}  // namespace emulator

// The calls that g++ inserts for its sanitizers.
extern "C" {
#define KGEN_CHECKS(BYTES)                                                     \
  void __asan_load##BYTES(void* p) { emulator::check_access(p, BYTES, false); } \
  void __asan_store##BYTES(void* p) { emulator::check_access(p, BYTES, true); }
KGEN_CHECKS(1) KGEN_CHECKS(2) KGEN_CHECKS(4) KGEN_CHECKS(8) KGEN_CHECKS(16)
void __asan_loadN(void* p, long bytes) { emulator::check_access(p, bytes, false); }
void __asan_storeN(void* p, long bytes) { emulator::check_access(p, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const void*) {}
void __asan_after_dynamic_init() {}

void __ubsan_handle_type_mismatch_v1_abort(void* data, void* p) {
  struct Mismatch { const char* file; unsigned line, column; void* type; unsigned char log_alignment; };
  emulator::check_alignment(p, 1 << ((Mismatch*)data)->log_alignment);
  emulator::fault("invalid pointer");
}
void __ubsan_handle_out_of_bounds_abort(void*, void* index) {
  emulator::fault("out-of-bounds array index %d", (int)(long)index);
}
void __ubsan_handle_divrem_overflow_abort(void*, void*, void*) { emulator::fault("integer division by zero"); }
}
