#pragma once
// Barriers and the operations that a warp does together.
#include "proxies.h"

namespace emulator {
static void share_clocks(const std::vector<int>& members) {
  Word met = 0;
  for (int index : members) met |= 1u << index / 32;
  Clock all = {};
  for (Word rest = met; rest; rest &= rest - 1) join(all, clock_of(__builtin_ctz(rest)));
  for (Word rest = met; rest; rest &= rest - 1) clocks[__builtin_ctz(rest)] = all;
}

static bool release_if_complete(NamedBarrier& barrier) {
  if (!barrier.arrivals || barrier.arrivals < (barrier.threads ? barrier.threads : live_threads)) return false;
  barrier.result = barrier.votes;
  barrier.arrivals = barrier.votes = 0;
  share_clocks(barrier.waiting);
  wake(barrier.waiting);
  running_warp = -1;  // or the last warp to arrive would always be the first to leave
  return true;
}

void sync_block(int id, int count) {
  if (id < 0 || id > 15 || count % 32 || count > 32 * warp_count()) fault("no barrier %d of %d threads", id, count);
  NamedBarrier& barrier = named_barriers[id];
  if (barrier.arrivals && barrier.threads != count) fault("barrier %d is in use by %d threads", id, barrier.threads);
  barrier.threads = count;
  ++barrier.arrivals;
  barrier.waiting.push_back(thread_index);
  if (release_if_complete(barrier)) yield();
  else sleep_at(id ? "a named barrier" : "__syncthreads");
}

int count_block(bool predicate) {
  named_barriers[0].votes += predicate;
  sync_block(0, 0);
  return named_barriers[0].result;
}

// Runs the collective that this thread waits for, if all the live lanes of its mask wait for it too.
static bool run_if_met(int index) {
  Warp& warp = warps[index / 32];
  const Thread &first = threads[index], *lanes = &threads[index / 32 * 32];
  Word members = first.mask & warp.live;
  if (members & ~warp.meeting) return false;
  void* arguments[32] = {};
  for (int lane = 0; lane < 32; ++lane) {
    if (!(members >> lane & 1)) continue;
    if (lanes[lane].collective != first.collective || lanes[lane].mask != first.mask) return false;
    arguments[lane] = lanes[lane].argument;
  }
  first.collective(arguments);
  warp.meeting &= ~members;
  warp.ready |= members;
  return true;
}

static void meet(const char* name, Word mask, Collective collective, void* argument) {
  Word lane = 1u << thread_index % 32;
  if (!(mask & lane)) fault("the mask %#x of %s leaves out the lane that calls it", mask, name);
  self->collective = collective, self->mask = mask, self->argument = argument;
  warps[thread_index / 32].meeting |= lane;
  if (!run_if_met(thread_index)) sleep_at(name);
}

static void meet_whole_warp(const char* name, Collective collective, void* argument) {
  if (~warps[thread_index / 32].live) fault("%s needs all 32 lanes", name);
  self->whole_warp = true;
  meet(name, ~0u, collective, argument);
  self->whole_warp = false;
}

// Barriers and collectives no longer wait for a thread that has exited.
[[noreturn]] static void exit_thread() {
  Warp& warp = warps[thread_index / 32];
  warp.live &= ~(1u << thread_index % 32);
  warp.ready &= warp.live;
  --live_threads;
  release_if_complete(named_barriers[0]);
  for (int lane = 0; lane < 32 && warp.meeting; ++lane) {
    int index = thread_index / 32 * 32 + lane;
    if (!(warp.meeting >> lane & 1)) continue;
    if (threads[index].whole_warp) fault("exits while its warp is at %s", threads[index].waits_at);
    run_if_met(index);
  }
  run_next();
}

int lane() { return thread_index % 32; }

void sync_warp(Word mask) {
  meet("__syncwarp", mask, [](void**) {}, nullptr);
}

Wide shuffle(Word mask, Wide value, int source_lane) {
  struct Lane { Wide value, result; int source; } mine = {value, 0, source_lane};
  meet("a shuffle", mask, [](void** arguments) {
    Lane** lanes = (Lane**)arguments;
    for (int i = 0; i < 32; ++i)
      if (lanes[i]) lanes[i]->result = lanes[lanes[i]->source] ? lanes[lanes[i]->source]->value : ~0ull;
  }, &mine);
  return mine.result;
}

Word ballot(Word mask, bool predicate) {
  Word mine = predicate;
  meet("a vote", mask, [](void** arguments) {
    Word **lanes = (Word**)arguments, votes = 0;
    for (int i = 0; i < 32; ++i)
      if (lanes[i]) votes |= *lanes[i] << i;
    for (int i = 0; i < 32; ++i)
      if (lanes[i]) *lanes[i] = votes;
  }, &mine);
  return mine;
}

void await_previous_launch() { awaited_previous_launch = true; }
}  // namespace emulator
