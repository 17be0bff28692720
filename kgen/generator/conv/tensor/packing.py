"""Packs the weights of many tensor-core convolutions in one launch, where each would otherwise launch its own packing.

A compiled graph runs it first. A layer then takes its packed copy in place of `w`, with `Call.packed` set.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import ClassVar

from kgen.generator.conv.tensor.kernel import TensorKernel
from kgen.generator.plans import instantiate
from kgen.generator.render import render
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Config, Geometry, Launch
from kgen.generator.targets import Target
from kgen.problems import Problem

MOST_LAYERS = 64  # of one launch, whose arguments may take 4 KiB
MOST_BYTES = 16 * 2**20  # of one layer: a larger one gains little, and all the copies of a graph are alive at once


@dataclass(frozen=True)
class PackedWeights:
    """How one layer's config wants its dense weight packed."""

    dtype: str
    parts: int
    nbytes: int
    layout: bytes  # the `WeightLayout` of conv/tensor/weight_layout.cuh
    row_tiles: int
    tile_blocks: int  # of the packing kernel, for each row tile


@lru_cache(maxsize=4096)
def packed_weights(problem: Problem, config: Config, target: Target) -> PackedWeights | None:
    """None if this config packs nothing, or should do its own packing."""
    s = instantiate(problem, config, target)
    if not isinstance(s, TensorKernel) or not 0 < s.tiling.packed_bytes <= MOST_BYTES:
        return None
    layer, tiling, knobs, down = s.layer, s.tiling, s.knobs, s.tiling.cut.down
    layout = struct.pack(
        "4i9HB3?",
        *(layer.group_in, layer.group_out, layer.kernel_size, tiling.taps.row_phases),
        *(tiling.rows, tiling.w_pitch, tiling.units, knobs.taps, knobs.taps_h),
        *(layer.vertical.kernel_size, down.row_phases, down.phases, tiling.cut.tap_step_h),
        *(knobs.fold, layer.transposed, problem.weight_layout == "channels_last", s.io.out_channels_last),
    )
    columns = tiling.chunks * s.chunk_units // tiling.rows
    blocks = ceil_div(tiling.rows, PackLayers.SIDE) * ceil_div(columns, PackLayers.SIDE)
    return PackedWeights(problem.dtype, tiling.parts, tiling.packed_bytes, layout, tiling.row_tiles, blocks)


@dataclass(frozen=True)
class PackLayers:
    """The kernel for `count` layers of one dtype and number of parts. It takes each one's weight, then its copy."""

    dtype: str
    parts: int
    count: int

    template: ClassVar = "conv/tensor/pack_layers.cu.jinja"
    THREADS: ClassVar = 256
    SIDE: ClassVar = 64  # a block moves a square of this many rows and columns of units
    SHARED_BYTES: ClassVar = 16 * 2 * SIDE
    launches: ClassVar = (Launch("pack_layers", 1, THREADS, SHARED_BYTES),)

    def __post_init__(self) -> None:
        if not 0 < self.count <= MOST_LAYERS:
            raise ValueError(f"one launch packs 1 to {MOST_LAYERS} layers, not {self.count}")

    @property
    def first_step(self) -> int:
        """Of a binary search among the layers."""
        return 2 ** (self.count - 1).bit_length() // 2

    @property
    def source(self) -> str:
        return render(self)

    def geometry(self, layers: Sequence[PackedWeights | None]) -> Geometry:
        """It skips a layer that is None, and any after the last. The pointers of those may be null."""
        layers = [*layers, *[None] * (self.count - len(layers))]
        blocks = [each.tile_blocks if each else 0 for each in layers]
        ends = list(
            accumulate(each.row_tiles * count if each else 0 for each, count in zip(layers, blocks, strict=True))
        )
        rows = zip(layers, blocks, ends, strict=True)
        table = b"".join(struct.pack("40s2i", each.layout if each else b"", count, end) for each, count, end in rows)
        return table.ljust(round_up(len(table), 8), b"\0"), ((ends[-1], self.THREADS, self.SHARED_BYTES),), None
