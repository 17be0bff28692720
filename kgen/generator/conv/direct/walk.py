"""A thread's walk down a strip of a plane, as conv/direct/walk.cuh takes it."""

from kgen.generator.conv.direct.base import span
from kgen.generator.conv.forward import ConvSizes
from kgen.generator.formula import least
from kgen.generator.sizes import ceil_div, round_up
from kgen.ops import RowConv

MOST_WEIGHTS = 150  # of one thread, all in registers
MOST_STRIDE = 4
MOST_DILATION = 4096  # at a stride of 1. It keeps a strip's corner inside 32 bits.
ALIGNED_ROWS = 8  # as in conv/direct/filters.cuh


def can_walk(layer: RowConv) -> bool:
    """Whether a 2D layer is thin enough."""
    axes = (layer, layer.vertical)
    fits = all(axis.stride <= MOST_STRIDE and axis.dilation <= MOST_DILATION for axis in axes)
    return fits and layer.group_in * layer.kernel_area <= MOST_WEIGHTS


class Walk:
    """`width` output channels of `run` columns. If `interleaves`, a dilated layer's columns are a dilation apart."""

    def __init__(self, layer: RowConv, width: int, run: int, interleaves: bool = True) -> None:
        self.layer, self.width, self.run = layer, width, run
        vertical, transposed = layer.vertical, layer.transposed
        self.in_width = ceil_div(width, layer.group_out) * layer.group_in
        self.spacing, self.row_spacing = (
            axis.dilation if interleaves and axis.stride == 1 and axis.kernel_size > 1 else 1
            for axis in (layer, vertical)
        )
        self.in_step, self.out_step = (1, layer.stride) if transposed else (layer.stride, 1)
        self.step_inputs, self.step_outputs = (1, vertical.stride) if transposed else (vertical.stride, 1)  # rows
        self.column_span, self.row_span = span(layer, transposed), span(vertical, transposed)
        self.window = (run - 1) * self.in_step + self.column_span // self.spacing + 1
        self.pending = self.row_span // (self.step_inputs * self.row_spacing)
        self.weights = width * layer.group_in * layer.kernel_area
        # Of one step.
        self.products = run * self.weights
        self.inputs = self.step_inputs * self.window * self.in_width
        self.outputs = self.step_outputs * run * self.out_step * width

    @property
    def registers(self) -> int:
        """For the filters, the sums and one converted row."""
        filters = self.weights + self.width * self.layer.bias
        return filters + self.pending * self.outputs + min(self.outputs, 8) + self.window * self.in_width

    def strips(self, sizes: ConvSizes) -> int:
        """Across a plane."""
        return ceil_div(ceil_div(sizes.out_width, self.out_step), self.run * self.spacing) * self.spacing

    def steps(self, sizes: ConvSizes) -> int:
        """That finish the outputs of one strip, from the top of a plane to its bottom."""
        return ceil_div(sizes.out_height, self.step_outputs * self.row_spacing)

    def weight_rows(self, channels: int) -> int:
        """The most rows of the weight's first axis that so many neighbouring output channels need."""
        layer = self.layer
        return (ceil_div(channels - 1, layer.group_out) + 1) * layer.group_in if layer.transposed else channels

    def staged_weight_bytes(self, rows: int, item_size: int) -> int:
        all_rows, second_axis = self.layer.weight_channels
        staged = least(rows + ALIGNED_ROWS - 1, all_rows)
        return round_up(staged * second_axis * self.layer.kernel_area * item_size, 16)
