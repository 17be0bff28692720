"""Turns a count of what one block of a pooling kernel does into a time."""

from dataclasses import dataclass

from kgen.generator.fitted import fitted
from kgen.generator.sizes import ceil_div
from kgen.generator.strategy import Cost, Launch, overlapped
from kgen.generator.targets import Ceilings, Target
from kgen.problems import Problem, Shape


@dataclass(frozen=True)
class PoolRates:
    """Fitted to trials on an H100, so each also makes up for how roughly `BlockWork` is counted."""

    launch_us: float = 1.4
    overlapping_launch_us: float = 1.0
    barrier_us: float = 0.6
    block_us: float = 0.05  # between the starts of two blocks on one multiprocessor
    trip_us: float = 0.2  # to memory and back
    issue_us: float = 4.3e-4  # for a multiprocessor to issue the instructions of 128 threads
    chain_us: float = 1.8e-3  # for a thread's instruction, where no other warp hides it
    access_us: float = 3.3e-4
    l2_bytes_per_us: float = 2e7
    bytes_in_flight: float = 4500  # that each multiprocessor needs to keep the memory busy
    sector_accesses: float = 1.5  # to store to one sector of 32 bytes, however little of it is written


RATES = fitted(PoolRates)


@dataclass(frozen=True)
class BlockWork:
    instructions: float  # of one thread
    accesses: float  # to the L1 cache or shared memory, of 128 bytes each
    cached_bytes: float  # read from or written to the L2 cache
    in_flight: float  # bytes of new input that it waits for at one time
    trips: float  # to memory, one after another
    registers: int
    scatter: float = 1  # how much slower device memory is for the order in which it is read


def launch_cost(problem: Problem, target: Target, shape: Shape, launch: Launch, work: BlockWork) -> Cost:
    per_sm = ceil_div(launch.blocks, target.sms)
    resident = max(1, min(per_sm, target.blocks_per_sm(launch.threads, launch.shared_bytes, work.registers)))
    waves = per_sm / resident
    dram = problem.nbytes(shape) / Ceilings.bytes_per_s * 1e6
    cached = per_sm * target.sms * work.cached_bytes / RATES.l2_bytes_per_us
    starved = dram * RATES.bytes_in_flight / (resident * work.in_flight) * (1 - 1 / (waves * work.trips))
    lifetime = work.trips * RATES.trip_us + work.instructions * RATES.chain_us
    issue = work.instructions * launch.threads / 128 * RATES.issue_us
    busy = overlapped(issue, work.accesses * RATES.access_us, RATES.block_us)
    compute = overlapped(per_sm * busy, (waves - 1) * lifetime)
    launch_us = RATES.overlapping_launch_us if launch.overlaps else RATES.launch_us
    latency = launch_us + lifetime / 2 + RATES.barrier_us * (launch.shared_bytes > 0)
    return Cost(overlapped(dram * work.scatter, cached, starved), compute, latency)
