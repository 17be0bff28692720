"""Cuts a layer's reduction into chunks along both axes, and lays a batch item's outputs out as columns."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache

from kgen.generator.conv.forward import ConvSizes, forward_layer, row_conv
from kgen.generator.conv.tensor.taps import Taps, cut_filter
from kgen.generator.formula import where
from kgen.generator.sizes import ceil_div, even_size, round_up
from kgen.ops import FLAT, RowConv
from kgen.problems import Problem


class Fold(IntEnum):
    """The taps that count as further input channels."""

    NONE = 0
    ALONG_ROWS = 1
    ALL = 2


@dataclass(frozen=True)
class Lines:
    """How a batch item's columns lie: see `Spot` in conv/tensor/tiles.cuh."""

    strips: int
    strip_columns: int
    strip_lines: int
    pitch: int

    @property
    def columns(self) -> int:
        return self.strips * self.strip_lines * self.pitch


@dataclass(frozen=True)
class Cut:
    along: Taps  # a row
    down: Taps  # a plane, within one vertical phase
    tap_step_h: int  # between the vertical taps of one phase
    in_lines: bool  # false where a whole plane can pass for one row
    runs: int  # of the reduction's channels: see conv/tensor/weight_layout.cuh
    run: int

    def lines(self, sizes: ConvSizes, strip: int) -> Lines:
        """With strips of at most `strip` columns, or whole rows if that is 0."""
        along, down = self.along, self.down
        if not self.in_lines:
            return Lines(1, 1, 1, along.item_columns(sizes.length, sizes.out_length))
        columns, pitch = along.columns(sizes.out_width), along.item_columns(sizes.width, sizes.out_width)
        # Where phases start on different lines, neighbouring items cannot share their padding.
        is_shifted = down.phases > 1 and along.layer.vertical.dilation > 1
        height = sizes.out_height
        lines = down.columns(height) + down.halo if is_shifted else down.item_columns(sizes.height, height)
        if not strip:
            return Lines(1, round_up(columns, 2), lines, pitch)
        even = round_up(even_size(columns, strip), 2)
        return Lines(ceil_div(columns, even), even, lines, where(columns > strip, even + along.halo, pitch))


def upright(layer: RowConv) -> RowConv:
    """The layer with its vertical axis as its only one."""
    return replace(layer, **vars(layer.vertical), vertical=FLAT)


def vertical_phases(layer: RowConv) -> tuple[int, int, int]:
    """The phases that are rows of one product, those that are separate tiles, and the step between a phase's taps."""
    axis = layer.vertical
    if not layer.transposed:
        return 1, 1, 1
    in_rows = math.gcd(axis.kernel_size, axis.stride) if axis.dilation == 1 else 1
    tiles = axis.stride // in_rows
    return in_rows, tiles, tiles // math.gcd(tiles, axis.dilation)


def vertical_tap_count(layer: RowConv) -> int:
    """The most that one phase has."""
    in_rows, _, tap_step = vertical_phases(layer)
    return ceil_div(layer.vertical.kernel_size // in_rows, tap_step)


def _cut_down(layer: RowConv, count: int) -> Taps | None:
    """One vertical phase of a transposed layer is a transposed layer of stride 1."""
    axis = upright(layer)
    if not layer.transposed:
        return cut_filter(axis, count)
    in_rows, tiles, tap_step = vertical_phases(layer)
    lines, crop = divmod(axis.padding[0], axis.stride)
    dilation, size = tap_step * axis.dilation // tiles, vertical_tap_count(layer)
    taps = cut_filter(replace(axis, kernel_size=size, stride=1, padding=(lines, 0), dilation=dilation), count)
    return taps and replace(taps, row_phases=in_rows, phases=tiles, crop=crop)


@lru_cache(maxsize=4096)
def cut_layer(problem: Problem, taps: int, taps_h: int, fold: int) -> Cut | None:
    """Chunks of `taps` by `taps_h` taps, or None if the filter cannot be cut so. A folded axis has one tap left."""
    layer = rest = forward_layer(problem)
    runs, run = 1, layer.group_in
    if fold:
        rest, run = replace(rest, kernel_size=1), run * layer.kernel_size
    if fold == Fold.ALL:
        rest, run = replace(rest, vertical=replace(layer.vertical, kernel_size=1)), run * layer.vertical.kernel_size
    elif fold and problem.weight_layout == "contiguous":
        runs, run = layer.group_in, layer.kernel_size
    along, down = cut_filter(rest, taps), _cut_down(rest, taps_h)
    if not along or not down or taps > rest.kernel_size or taps_h > vertical_tap_count(rest):
        return None
    in_lines = problem.is_conv2d and not row_conv(problem).is_pointwise
    return Cut(along, down, vertical_phases(layer)[2], in_lines, runs, run)
