"""The GPU time of a call: the median over replays of a CUDA graph.

The graph rotates through enough copies of the inputs and outputs to overflow L2, so a call finds neither there.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import sleep

import torch

Run = Callable[[], object]

MOST_CALLS = 128  # in one graph
REPLAY_US = 250  # in a replay this long, the cost of starting it does not show
NO_GRAPH_US = 500  # a call this long hides its own launch, and a graph would hold its outputs twice
LEAST_SAMPLES, MOST_SAMPLES = 3, 15
SETTLE_S_PER_BYTE = 1e-11

_settled_bytes: dict[int, int] = {}


@dataclass(frozen=True)
class Replay:
    run: Run
    calls: int
    holds: object = None  # the kernels and tensors that a graph points at


def copies_to_rotate(rotated_bytes: int, total_bytes: int, device: torch.device) -> int:
    """How many copies of a call's inputs and outputs it takes, so that each has left L2 before its next turn."""
    overflow = 2 * torch.cuda.get_device_properties(device).L2_cache_size
    return 1 if total_bytes > 2 * overflow else min(math.ceil(overflow / rotated_bytes), MOST_CALLS)


def _settle() -> None:
    """For a while after gigabytes go back to the driver, memory-bound kernels run some 15% slower."""
    device = torch.cuda.current_device()
    freed = torch.cuda.memory_stats(device).get("reserved_bytes.all.freed", 0)
    sleep(max(freed - _settled_bytes.get(device, 0), 0) * SETTLE_S_PER_BYTE)
    _settled_bytes[device] = freed


class Stopwatch:
    """Times calls on the current GPU. Its graphs share their memory, so their outputs are not to be read."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._first_graph: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as a graph that uses it

    def record(self, runs: Sequence[Run], floor_us: float, most_calls: int = MOST_CALLS) -> Replay:
        """`runs` are one call on each copy of the operands. A run that allocates its results must return them."""
        _settle()
        if floor_us >= NO_GRAPH_US and len(runs) == 1:
            return Replay(runs[0], 1)
        calls = min(len(runs) * math.ceil(REPLAY_US / floor_us / len(runs)), most_calls, MOST_CALLS)
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            runs[0]()  # libraries choose their plans outside the capture
            # Not torch.cuda.graph: that collects garbage and empties the allocator's cache each time.
            pool = self._first_graph.pool() if self._first_graph else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                # The allocator would give each call the memory of the one before, so results are held for a full turn.
                held: deque[object] = deque(maxlen=len(runs) - 1)
                for call in range(calls):
                    held.append(runs[call % len(runs)]())
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._first_graph = self._first_graph or graph
        return Replay(graph.replay, calls, runs)


def once_us(run: Run) -> float:
    """A rough time, from the second of two calls."""
    return _samples([Replay(run, 1)], lead_in=True)[0]


def median_us(replay: Replay, budget_us: float = 5000) -> float:
    """The time of one call."""
    (first,) = _samples([replay], lead_in=False)
    count = min(max(int(budget_us / (first * replay.calls)), LEAST_SAMPLES), MOST_SAMPLES)
    return statistics.median(_samples([replay] * count, lead_in=False))


def interleaved_us(replays: Sequence[Replay], budget_us: float = 12_000) -> list[float]:
    """The time of each call, taken in turns so that a drifting clock favours none."""
    first = _samples(replays, lead_in=False)
    # A short replay runs twice in its turn, and only the second counts: the first meets what its rival left in L2.
    replay_us = [time * replay.calls for time, replay in zip(first, replays, strict=True)]
    order = [turn for turn, time in enumerate(replay_us) for _ in range(2 if time < 4 * REPLAY_US else 1)]
    rounds = min(max(int(budget_us / sum(replay_us[turn] for turn in order)), LEAST_SAMPLES), MOST_SAMPLES)
    samples = _samples([replays[turn] for turn in order] * rounds, lead_in=False)
    counted = {turn: place for place, turn in enumerate(order)}
    return [statistics.median(samples[place :: len(order)]) for place in counted.values()]


def _samples(replays: Sequence[Replay], lead_in: bool) -> list[float]:
    """With `lead_in`, the GPU is kept busy while the first timed replay is queued."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(replays) + 1)]
    stream = torch.cuda.current_stream()
    if lead_in:
        replays[0].run()
    events[0].record(stream)
    for replay, event in zip(replays, events[1:], strict=True):
        replay.run()
        event.record(stream)
    events[-1].synchronize()
    spans = zip(pairwise(events), replays, strict=True)
    return [start.elapsed_time(end) * 1000 / replay.calls for (start, end), replay in spans]
