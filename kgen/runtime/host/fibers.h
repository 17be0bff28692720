#pragma once
// Each CUDA thread is a fiber. One random warp runs as far as it can, which is what exposes a missing barrier.
#include <execinfo.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "machine.h"

namespace emulator {
static jmp_buf host;
static char message[512];
static Wide random_state;
static int running_warp, first_lane;
static bool deadlocked;

static Word random_below(Word limit) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * limit >> 32;
}

static int warp_count() { return (block_threads + 31) / 32; }

void fault(const char* format, ...) {
  int length = snprintf(message, sizeof message, "block %u, thread %u: ", block_index, thread_index);
  va_list values;
  va_start(values, format);
  vsnprintf(message + length, sizeof message - length, format, values);
  va_end(values);
  void* frames[TRACE_LENGTH];
  const Entry& entry = *request->entry;
  for (int i = 0, count = backtrace(frames, TRACE_LENGTH); i < count; ++i)
    if (frames[i] > entry.library_start && frames[i] < entry.library_end)
      request->trace[request->trace_length++] = (char*)frames[i] - entry.library_start - 1;
  _longjmp(host, 1);
}

[[noreturn]] static void enter(int index) {
  self = &threads[index];
  thread_index = index, threadIdx = position(index, blockDim);
  bool started = self->started;
  self->started = true;
  _longjmp(started ? self->resume : self->start, 1);
}

// Leaves for the next thread that can run, or for the host once all have exited.
[[noreturn]] static void run_next() {
  if (!live_threads) _longjmp(host, 1);
  if (running_warp < 0 || !warps[running_warp].ready) {
    int candidates[MAX_THREADS / 32], count = 0;
    for (int i = 0; i < warp_count(); ++i)
      if (warps[i].ready) candidates[count++] = i;
    deadlocked = !count;
    for (int i = 0; deadlocked; ++i)  // a waiting thread reports it, so that the trace shows where
      if (warps[i].live) enter(32 * i + __builtin_ctz(warps[i].live));
    running_warp = candidates[random_below(count)];
    first_lane = random_below(32);
  }
  Word ready = warps[running_warp].ready, later = ready >> first_lane << first_lane;
  enter(32 * running_warp + __builtin_ctz(later ? later : ready));
}

[[noreturn]] static void report_deadlock() {
  char others[300] = "";
  int length = 0;
  const char* last = nullptr;
  for (Word i = 0; i < block_threads && length < 240; ++i) {
    const char* state = warps[i / 32].live >> i % 32 & 1 ? threads[i].waits_at : "the end";
    if (state != last) length += snprintf(others + length, sizeof others - length, "; from %u at %s", i, state);
    last = state;
  }
  fault("deadlock: no thread can go on (threads%s)", others + 1);
}

static void yield() {
  if (!_setjmp(self->resume)) run_next();
  if (deadlocked) report_deadlock();
}

static void sleep_at(const char* place) {
  self->waits_at = place;
  warps[thread_index / 32].ready &= ~(1u << thread_index % 32);
  yield();
}

static void wake(std::vector<int>& waiting) {
  for (int index : waiting) warps[index / 32].ready |= 1u << index % 32;
  waiting.clear();
}

// Gives the first `count` threads a stack, on which `body` sets `start` and jumps to `host`.
// Contexts serve only for this: unlike jumps, each switch of context costs a system call.
static bool create_fibers(int count, void (*body)()) {
  static int created;
  for (; created < count; ++created) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (stack == MAP_FAILED) return false;
    self = &threads[created];
    self->stack = (char*)stack;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, size_t(STACK_BYTES - created % 64 * 320)};  // staggered, to spread over cache sets
    makecontext(&context, body, 0);
    if (!_setjmp(host)) setcontext(&context);
  }
  return true;
}
}  // namespace emulator
