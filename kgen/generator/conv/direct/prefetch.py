"""Each block asks L2 for the input of the block that will take its place: see conv/direct/prefetch.cuh."""

from dataclasses import dataclass

from kgen.generator.conv.forward import ConvSizes, forward_layer, input_pitches
from kgen.generator.formula import least, where
from kgen.generator.sizes import Long, ceil_div, round_up
from kgen.generator.targets import Target
from kgen.problems import ITEM_SIZE, Problem


@dataclass(frozen=True)
class PrefetchSizes(ConvSizes):
    x_bytes: Long
    slice_bytes: int  # of one block; 0 prefetches nothing
    wave_blocks: int  # that run at once

    def is_prefetched(self, blocks: int) -> bool:
        """Whether most of so many blocks can find their input in L2."""
        return self.slice_bytes > 0 and blocks > 2 * self.wave_blocks


def prefetch_values(problem: Problem, target: Target) -> tuple[int, ...]:
    """Of the knob `prefetch`."""
    return (0, 1) if target.capability >= 90 and problem.layer.rank == 2 else (0,)


def with_prefetch(problem: Problem, sizes: ConvSizes, blocks: int, wave_blocks: int, most_bytes: int) -> PrefetchSizes:
    """Nothing is prefetched if a wave of blocks reads more than `most_bytes`, which would leave L2 before their use."""
    channels = forward_layer(problem).in_channels
    batch_stride, pitch = input_pitches(problem, channels, sizes.length, None)
    x_bytes = sizes.batch * batch_stride * ITEM_SIZE[problem.fusion.input_dtype or problem.dtype]
    slice_bytes = round_up(ceil_div(x_bytes, blocks), 16)
    is_dense = (sizes.x_batch_stride == batch_stride) & (sizes.x_pitch == pitch)
    fits = slice_bytes * least(blocks, wave_blocks) <= most_bytes
    return PrefetchSizes(
        **vars(sizes), x_bytes=x_bytes, slice_bytes=where(is_dense & fits, slice_bytes, 0), wave_blocks=wave_blocks
    )
