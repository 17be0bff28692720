"""Weight gradients on tensor cores, for layers with several channels or many taps in a group."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import (
    SplitSizes,
    even_tiles,
    side_planes,
)
from kgen.generator.conv.weight_grad.tensor.boxes import choose_box
from kgen.generator.conv.weight_grad.tensor.cost import choose_splits, tensor_cost
from kgen.generator.conv.weight_grad.tensor.tiling import TensorKnobs, Tiling
from kgen.generator.conv.weight_grad.tensor_cores import product_sides
from kgen.generator.formula import least
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

BULK_UNITS = 20  # the shortest line that is likely to be worth a bulk copy


@dataclass(frozen=True)
class TensorSizes(SplitSizes):
    row_pieces: Divisor


class Tensor(Tiling):
    name = "wgrad_tensor"
    template = "conv/weight_grad/tensor/tensor.cu.jinja"
    knobs_type = TensorKnobs
    sizes_type = TensorSizes

    @classmethod
    def posed_space(cls, problem: Problem, target: Target) -> Space:
        if problem.is_conv2d and not _serves_planes(problem):
            return {}
        if not (sides := product_sides(problem)):
            return {}
        rows, columns = sides
        return {
            "warpgroups": (1, 2, 3)[: ceil_div(rows, 64)],
            "repeats": (1, 2, 3)[: ceil_div(rows, 64)],
            "columns": even_tiles(columns, (32, 64, 80, 96, 112, 128, 160, 192, 256), 8),
            "units": (8, 16, 32),
            "pieces": (1, 2, 4, 8, 16, 32),
            "helpers": (64, 128),
            "blocks": (1, 2),
            "paired": (0, 1) if problem.item_size == 2 else (0,),
            "bulk": (0, 1) if target.capability >= 90 else (0,),
            "wgmma": (0, 1) if target.hopper else (0,),
        }

    @classmethod
    def posed_guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[TensorKnobs]:
        space, layer = cls.posed_space(problem, target), row_conv(problem)
        rows, (plain, _) = layer.weight_shape[1] * layer.kernel_area, side_planes(layer, shape)
        teams = itertools.product(space["warpgroups"], space["repeats"])
        padded = {team: round_up(rows, 64 * math.prod(team)) for team in teams}
        fitting = [team for team in padded if padded[team] <= 1.34 * min(padded.values())]
        for units, (warpgroups, repeats) in itertools.product(space["units"], fitting):
            depth = units * 16 // problem.item_size
            pieces = _best_pieces(space["pieces"], units, depth, shape[0] * plain.height, plain.width)
            boxes = [choose_box(problem, 64 * warpgroups * repeats, depth // pieces, on > 0) for on in space["paired"]]
            # Where gathering costs the same, pairs still spare the stores a shuffle.
            paired = len(boxes) > 1 and sum(boxes[1].gather_clocks) < sum(boxes[0].gather_clocks) + (rows % 2 == 0) / 4
            bulk = target.capability >= 90 and boxes[paired].units >= BULK_UNITS
            for columns in space["columns"]:
                tile = (warpgroups, repeats, columns, units, pieces)
                for helpers, blocks in _helpers_and_blocks(warpgroups, repeats * columns // 2, target):
                    yield TensorKnobs(*tile, helpers, blocks, paired, bulk, target.hopper)

    def schedule(self, call: Call) -> Schedule:
        splits, _ = choose_splits(self, call)
        blocks = least(self.tiles * splits, self.target.sms * self.knobs.blocks)
        launch = Launch("correlate", blocks, self.threads, self.shared_bytes)
        plain, _ = side_planes(self.layer, call.shape)
        row_pieces = ceil_div(plain.width, self.piece)
        return self.split_schedule(call, plain.height * row_pieces, splits, launch, row_pieces=row_pieces)

    def cost(self, call: Call) -> Cost:
        return tensor_cost(self, call)


def _serves_planes(problem: Problem) -> bool:
    """Whether it is a 2D problem whose rows can be copied as they lie. wgrad_patches serves the others too."""
    layer = row_conv(problem)
    is_contiguous = problem.layout == problem.output_layout == problem.weight_layout == "contiguous"
    sums_gaps = layer.transposed and layer.bias and not layer.is_pointwise
    return is_contiguous and layer.padding_mode == "zeros" and not sums_gaps


def _best_pieces(counts: tuple[int, ...], units: int, depth: int, rows: int, length: int) -> int:
    """More pieces waste less of a chunk on short rows, but each costs about as much as another unit."""
    return min(counts, key=lambda count: ceil_div(rows * ceil_div(length, depth // count), count) * (units + count))


def _helpers_and_blocks(warpgroups: int, sums: int, target: Target) -> Iterator[tuple[int, int]]:
    """Helpers and blocks for consumers with `sums` accumulators each. Fewer helpers leave room for more of either."""
    if sums <= 144:
        yield 128, 1
    if warpgroups * sums <= 64:
        yield 64, 2
    elif sums <= 160 and (warpgroups * sums > 192 or not target.hopper):
        yield 64, 1
