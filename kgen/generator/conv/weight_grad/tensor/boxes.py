"""How the tensor-core kernel keeps the shifted side in shared memory: see conv/weight_grad/tensor/gather.cuh."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.tensor_cores import channels_touched
from kgen.generator.sizes import ceil_div
from kgen.problems import Problem


@dataclass(frozen=True)
class Box:
    """What one piece of a chunk needs of the shifted side."""

    channels: int
    column_boxes: int  # for each row of the filter: 1, or one for each of its columns
    tap_boxes: int  # in all
    span: int  # positions
    lines: int  # channels, or positions if channels-last
    units: int  # of 16 bytes, in a line
    pitch: int  # the same, padded
    pairs: str  # "positions" or "rows" if two halves along that axis can be one load, else "none"
    gather_clocks: tuple[float, float]  # of shared memory for one register of a warp: with aligned lines, and without

    @property
    def nbytes(self) -> int:
        return 16 * self.tap_boxes * self.lines * self.pitch


@lru_cache(maxsize=1024)
def choose_box(problem: Problem, tile_rows: int, piece: int, paired: bool) -> Box:
    layer, unit = row_conv(problem), 16 // problem.item_size
    taps, interleaved = layer.kernel_size, problem.channels_last and not layer.transposed
    channels = min(channels_touched(tile_rows, layer.kernel_area), layer.weight_shape[1])
    least = layer.stride if layer.transposed and layer.bias else 1  # the bias also sums what lies between the windows
    whole, single = ((piece - 1) * layer.stride + max(window, least) for window in (layer.window, 1))
    column_boxes, span = (taps, single) if taps * (single + unit) < whole else (1, whole)
    apart, tap_boxes = column_boxes > 1, layer.vertical.kernel_size * column_boxes
    lines, width = (span, channels) if interleaved else (channels, span)
    units = ceil_div(width + unit - 1, unit)
    # Banks repeat every eight units. Each unit of padding has to earn its room.
    clocks = {pitch: _gather_clocks(problem, apart, paired, 64 + pitch % 8) for pitch in range(units, units + 8)}
    pitch = min(clocks, key=lambda pitch: sum(clocks[pitch]) * (1 + 0.5 * (pitch - units) / units))
    pairs = _pairs(problem, apart, paired)
    return Box(channels, column_boxes, tap_boxes, span, lines, units, pitch, pairs, clocks[pitch])


def _pairs(problem: Problem, apart: bool, paired: bool) -> str:
    layer = row_conv(problem)
    taps, stride, dilation = layer.kernel_size, layer.stride, layer.dilation
    if problem.item_size != 2:
        return "none"
    if problem.channels_last and not layer.transposed:
        return "rows" if paired and taps == 1 and layer.group_in % 2 == 0 else "none"
    if stride == 1 and (taps == 1 or dilation % 2 == 0):
        return "positions"
    return "rows" if paired and taps % 2 == stride % 2 == 0 and dilation == 1 and not apart else "none"


@lru_cache(maxsize=1024)
def _gather_clocks(problem: Problem, apart: bool, paired: bool, pitch: int) -> tuple[float, float]:
    """Bank conflicts included, averaged over some warps' rows."""
    layer, unit, half = row_conv(problem), 16 // problem.item_size, problem.item_size == 2
    taps, interleaved = layer.kernel_size, problem.channels_last and not layer.transposed
    height = layer.vertical.kernel_size

    def element(row: int, t: int, skew: int) -> int:
        filter_row, tap = divmod(row, taps)
        channel, tap_row = divmod(filter_row, height)
        position = t * layer.stride + (0 if apart else tap * layer.dilation)
        line, within = (position, channel) if interleaved else (channel, position)
        source = line * height + tap_row
        shift = (source * skew - layer.padding[0]) % unit
        return (source * taps + tap if apart else source) * pitch * unit + within + shift

    def clocks(elements: list[int]) -> int:
        return max(Counter(word % 32 for word in {at >> half for at in elements}).values(), default=0)

    in_pairs = _pairs(problem, apart, paired) != "none"

    def average(skew: int) -> float:
        warps = [range(first, first + 16, 2) if paired else range(first, first + 8) for first in (0, 16, 32)]
        total = sum(clocks([element(row, t << half, skew) for row in rows for t in range(4)]) for rows in warps)
        return total / len(warps) * (2 if half and (skew % 2 or not in_pairs) else 1)

    return (average(layer.in_channels),) * 2 if interleaved else (average(0), average(3))
