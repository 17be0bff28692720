"""Which input positions the columns of the matrix product read, and which outputs they give."""

import math
from dataclasses import dataclass
from functools import lru_cache

from kgen.generator.formula import least, most
from kgen.generator.sizes import ceil_div
from kgen.ops import RowConv


def row_phases(layer: RowConv) -> int:
    """How many neighbouring outputs of a transposed layer have the same taps, and so can be rows of one product.

    Divisors of 8 store faster, so they are preferred while the rest of the stride leaves room for a wide tile.
    """
    if not layer.transposed or layer.dilation > 1:
        return 1
    most = math.gcd(layer.kernel_size, layer.stride)
    return math.gcd(most, 8) if layer.stride <= 8 * math.gcd(most, 8) else most


def phases(layer: RowConv) -> int:
    """The rest of a transposed layer's stride: each has accumulators of its own."""
    return layer.stride // row_phases(layer) if layer.transposed else 1


def tap_count(layer: RowConv) -> int:
    return layer.kernel_size // row_phases(layer)


@dataclass(frozen=True)
class Taps:
    """A filter, cut into chunks of taps that share one window of the input."""

    layer: RowConv
    row_phases: int
    phases: int
    chunks: int
    last_count: int
    crop: int  # outputs of a batch item's first column that are padding
    column_stride: int  # input positions from one column to the next
    position_step: int  # between the positions that the window holds
    halo: int  # columns that the window has beyond the tile
    first_position: int  # where the window of column 0 starts, in the first chunk
    chunk_shift: int  # and how far it moves with each chunk

    @property
    def planes(self) -> int:
        return self.column_stride // self.position_step

    @property
    def staged(self) -> bool:
        """Whether eight rows are whole channels, which can leave through shared memory."""
        return 8 % self.row_phases == 0

    @property
    def up(self) -> int:
        return self.row_phases * self.phases

    def columns(self, out_length: int) -> int:
        """Those that give a row's outputs."""
        return ceil_div(out_length + self.crop, self.up)

    def item_columns(self, length: int, out_length: int) -> int:
        """The fewest columns that a row takes, so that no window reaches the next row's data."""
        columns, before = self.columns(out_length), -self.first_position
        if self.chunks > 1 or self.layer.padding_mode != "zeros" or before < 0:
            return columns + self.halo
        # The zeros before one row can also be the zeros after the row before it.
        shared = most(columns + self.halo - before // self.column_stride, ceil_div(length + before, self.column_stride))
        return least(columns + self.halo, most(columns, shared))


@lru_cache(maxsize=1024)
def cut_filter(layer: RowConv, count: int) -> Taps | None:
    """Chunks of `count` taps, or None if they would not all feed the phases in the same order."""
    stride, padding, reach = layer.stride, layer.padding[0], (count - 1) * layer.dilation
    chunks = ceil_div(tap_count(layer), count)
    common = (layer, row_phases(layer), phases(layer), chunks, tap_count(layer) - (chunks - 1) * count)
    if not layer.transposed:
        step = math.gcd(stride, layer.dilation) if count > 1 else stride
        return Taps(*common, 0, stride, step, reach // stride, -padding, count * layer.dilation)
    shift, rest = divmod(count * layer.dilation, phases(layer))
    halo = reach // phases(layer)
    if chunks > 1 and rest:
        return None
    return Taps(*common, padding % stride, 1, 1, halo, padding // stride - halo, -shift)
