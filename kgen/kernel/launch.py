"""What a template's launch function returns, and how that becomes the runtime's schedule."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from kgen import generator
from kgen.generator import Schedule, Target
from kgen.generator.sizes import Sizes
from kgen.ops.fusion import constant
from kgen.ops.template import KernelError

MOST_BLOCKS, MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)  # along x, y and z
MOST_ARGS = 64


@dataclass(frozen=True)
class Launch:
    """How one call launches the template's kernel.

    `grid` and `block` are a number, or up to three. The kernel takes `args` after its pointers: an int as `long long`,
    and a float as `float`. `shared_bytes` is the dynamic shared memory. With `scratch_bytes`, the kernel takes one more
    pointer after the outputs', to that much uninitialised memory.
    """

    grid: int | Sequence[int]
    block: int | Sequence[int]
    args: Sequence[int | float] = ()
    shared_bytes: int = 0
    scratch_bytes: int | None = None


@dataclass(frozen=True)
class Scalars(Sizes):
    """A launch's `args`. Each is a parameter of its own, which the runtime reads from a word of 8 bytes."""

    values: tuple[int | float, ...]

    def pack(self) -> bytes:
        return b"".join(struct.pack("q" if isinstance(value, int) else "f4x", value) for value in self.values)


def to_schedule(launch: object, target: Target) -> Schedule:
    """Raises KernelError unless the GPU can run this launch."""
    if not isinstance(launch, Launch):
        raise KernelError(f"`launch` must return a kgen.Launch, not {launch!r:.40}")
    blocks, threads = _axes("grid", launch.grid, MOST_BLOCKS), _axes("block", launch.block, MOST_THREADS)
    if math.prod(threads) > MOST_THREADS[0]:
        raise KernelError(f"illegal launch: a block has at most {MOST_THREADS[0]} threads, not {math.prod(threads)}")
    shared_bytes = _whole("shared_bytes", launch.shared_bytes, 0, target.shared_bytes)
    scratch_bytes = None if launch.scratch_bytes is None else _whole("scratch_bytes", launch.scratch_bytes, 0, 2**48)
    if not isinstance(launch.args, Sequence) or len(launch.args) > MOST_ARGS:
        raise KernelError(f"illegal launch: args must be a list of at most {MOST_ARGS} numbers")
    only = generator.Launch("kernel", blocks[0], threads[0], shared_bytes, False, blocks[1:], threads[1:])
    return Schedule(Scalars(tuple(map(_scalar, launch.args))), (only,), scratch_bytes)


def _axes(name: str, given: object, limits: tuple[int, int, int]) -> tuple[int, int, int]:
    sizes = list(given) if isinstance(given, Sequence) else [given]
    if not 1 <= len(sizes) <= 3:
        raise KernelError(f"illegal launch: {name} has 1 to 3 sizes, not {len(sizes)}")
    names = [name] if len(sizes) == 1 else [f"{name}.{axis}" for axis in "xyz"]
    x, y, z = [*(_whole(axis, size, 1, most) for axis, size, most in zip(names, sizes, limits, strict=False)), 1, 1][:3]
    return x, y, z


def _whole(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise KernelError(f"illegal launch: {name} must be a whole number from {least} to {most}, not {value!r:.40}")
    return int(value)


def _scalar(value: object) -> int | float:
    if isinstance(value, Integral):
        return _whole("an int in args", value, -(2**63), 2**63 - 1)
    if isinstance(value, Real):
        return float(constant(float(value)))
    raise KernelError(f"illegal launch: args holds ints and floats, not {type(value).__name__}")
