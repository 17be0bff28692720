"""Lays out weights that reach shared memory as they lie in the tensor: see conv/tensor/raw_weights.cuh."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from kgen.generator.conv.forward import forward_layer
from kgen.generator.conv.tensor.cut import Cut, vertical_phases
from kgen.generator.conv.tensor.staging import UNIT_BYTES
from kgen.generator.conv.tensor.taps import row_phases
from kgen.problems import Problem

BULK_UNITS = 24  # from this length on, the copy engine moves a line sooner than threads do


@dataclass(frozen=True)
class RawWeights:
    """A stage has a line for each index of the weight's first axis. Lengths and pitches count units."""

    lines: int
    line_units: int
    vector: int  # the elements that a lane loads at once, or 0 if ldmatrix transposes them
    pitch: int = 0
    skew: int = 0  # added to the pitch after every `skew_lines` lines
    skew_lines: int = 8
    wavefronts: float = 0  # of shared memory, for one warp's operand of one step
    in_bulk: bool = False  # whether the copy engine moves the lines

    @property
    def units(self) -> int:
        return self.lines * self.pitch + self.lines // self.skew_lines * self.skew


def _taps_innermost(problem: Problem) -> bool:
    return problem.weight_layout == "contiguous" or forward_layer(problem).kernel_area == 1


def can_stay_raw(problem: Problem) -> bool:
    """Whether a tile's part of a dense weight is runs of whole units, and its rows are evenly spaced in them."""
    layer, unit = forward_layer(problem), UNIT_BYTES // problem.item_size
    inner = layer.group_out if layer.transposed else layer.group_in
    phases, innermost = row_phases(layer), _taps_innermost(problem)
    rows_in_order = phases == 1 or (8 % phases == 0 and innermost and problem.output_layout == "contiguous")
    in_units = inner * (layer.kernel_area if innermost else 1) % unit == 0
    return in_units and rows_in_order and vertical_phases(layer)[:2] == (1, 1)


def lay_out_raw(problem: Problem, cut: Cut, rows: int, units: int, taps: int, taps_h: int) -> RawWeights | None:
    """For tiles of so many rows, and chunks of so many units and taps. None if such a chunk is not whole runs."""
    layer = forward_layer(problem)
    whole_lines = cut.down.chunks == 1 or (not _taps_innermost(problem) and cut.down.last_count == taps_h)
    if cut.along.chunks > 1 or not whole_lines:
        return None
    unit, count = UNIT_BYTES // problem.item_size, taps * taps_h
    lines, line_units = (units * unit, rows * count // unit) if layer.transposed else (rows, units * count)
    return _spaced(problem, lines, line_units)


@lru_cache(maxsize=4096)
def _spaced(problem: Problem, lines: int, line_units: int) -> RawWeights:
    """With the least padding among those that have the fewest bank conflicts."""
    layer, size = forward_layer(problem), problem.item_size
    per_word, phases = 4 // size, row_phases(layer)
    step = layer.kernel_area if _taps_innermost(problem) else 1  # between neighbours on the weight's second axis
    row_step = 2 if problem.output_layout == "channels_last" else 1  # between neighbouring lanes' rows
    in_bulk = _taps_innermost(problem) and line_units >= BULK_UNITS
    if layer.transposed and size == 2 and row_step == 1 and (phases == 8 or step == 1):
        return RawWeights(lines, line_units, 0, line_units | 1, wavefronts=4, in_bulk=in_bulk)
    if not layer.transposed:
        plain = RawWeights(lines, line_units, math.gcd(per_word * step, 4))
        lanes = [(lane // 4 * row_step, lane % 4 * per_word * step) for lane in range(32)]
    else:
        plain = RawWeights(
            lines, line_units, math.gcd(row_step * step, 4) if phases == 1 else 1, skew_lines=2 * per_word
        )
        rows = [divmod(lane // 4 * row_step, phases) for lane in range(32)]
        lanes = [(lane % 4 * per_word, channel * step + phase) for lane, (channel, phase) in enumerate(rows)]
    pads = _least_conflicts(tuple(lanes), size, plain.vector * size, line_units % 8, plain.skew_lines)
    wavefronts = pads[0] * UNIT_BYTES / (plain.vector * size)
    return replace(plain, pitch=line_units + pads[1], skew=pads[2], wavefronts=wavefronts, in_bulk=in_bulk)


@lru_cache(maxsize=1024)
def _least_conflicts(
    lanes: tuple[tuple[int, int], ...], size: int, load_bytes: int, line_units: int, skew_lines: int
) -> tuple[int, int, int]:
    """The wavefronts of one load, the padding of a line and the skew. `lanes` has each lane's line and element."""
    together, words = min(128 // load_bytes, 32), max(load_bytes // 4, 1)

    def wavefronts(pad: int, skew: int) -> int:
        starts = [
            4 * (line * (line_units + 64 + pad) + line // skew_lines * skew) + at * size // 4 for line, at in lanes
        ]
        banks = Counter(start // words % (32 // words) for start in set(starts[:together]))
        return max(banks.values()) * 32 // together

    choices = sorted(product(range(8), range(8)), key=lambda each: each[0] * skew_lines + each[1])
    return min(((wavefronts(*each), *each) for each in choices), key=lambda each: each[0])
