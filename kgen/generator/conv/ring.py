"""The shared memory of the barriers between producer and consumer warps: see lib/ring.cuh."""

from kgen.generator.sizes import round_up

BARRIER_BYTES = 8


def ring_bytes(stages: int, turns: int = 1) -> int:
    return round_up(BARRIER_BYTES * (2 * stages + turns), 128)
