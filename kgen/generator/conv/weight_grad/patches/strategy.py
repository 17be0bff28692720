"""Weight gradients on tensor cores, for 2D layers and for channels-last 1D ones."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.generator.conv.forward import row_conv
from kgen.generator.conv.weight_grad.base import (
    Plane,
    SplitSizes,
    even_tiles,
    interleaved_sides,
    side_channels,
    side_planes,
)
from kgen.generator.conv.weight_grad.patches.cost import patch_for, patches_cost, splitter_for
from kgen.generator.conv.weight_grad.patches.shapes import WIDTHS, unfolded_features
from kgen.generator.conv.weight_grad.patches.tiling import UNFOLDED_CHANNELS, PatchKnobs, PatchTiling
from kgen.generator.conv.weight_grad.tensor_cores import product_sides, tf32_terms
from kgen.generator.formula import least
from kgen.generator.sizes import Divisor, ceil_div, round_up
from kgen.generator.strategy import Cost, Launch, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape


@dataclass(frozen=True)
class PatchSizes(SplitSizes):
    patch_items: int
    patch_rows: Divisor
    patch_columns: Divisor
    row_patches: Divisor  # side by side in a plane
    box_rows: Divisor  # of one phase
    box_columns: Divisor
    bias_share: int  # the positions of the shifted side that each patch sums, if that is dy


class Patches(PatchTiling):
    name = "wgrad_patches"
    template = "conv/weight_grad/patches/patches.cu.jinja"
    knobs_type = PatchKnobs
    sizes_type = PatchSizes

    @classmethod
    def posed_space(cls, problem: Problem, target: Target) -> Space:
        layer = row_conv(problem)
        columns, channels = side_channels(layer)
        rows = round_up(channels, 8) * layer.kernel_area
        if not product_sides(problem) or rows >= 2**30:
            return {}
        return {
            "warpgroups": (1, 2, 3)[: ceil_div(rows, 64)],
            "repeats": (1, 2, 3)[: ceil_div(rows, 64)],
            "columns": _column_counts(problem, columns),
            "depth": (64, 128, 256) if problem.item_size == 2 else (32, 64, 128, 256),
            "width": WIDTHS,
            "stages": (2, 3, 4, 6),
            "helpers": (128, 256, 384),
            "blocks": (1, 2),
            "unfold": (0, 1) if channels < UNFOLDED_CHANNELS and layer.kernel_size > 1 else (0,),
            "wgmma": (0, 1) if target.hopper else (0,),
        }

    @classmethod
    def posed_guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterator[PatchKnobs]:
        space, layer = cls.posed_space(problem, target), row_conv(problem)
        channels, plane = layer.weight_shape[1], side_planes(layer, shape)[0]
        unfold = len(space["unfold"]) > 1 and channels % 8 > 0
        features = unfolded_features(layer, interleaved_sides(problem)[1], 16 // problem.item_size).total
        bands = ceil_div(features, 8) if unfold else ceil_div(channels, 8) * layer.kernel_size
        for warpgroups, repeats, columns in _tiles(space, bands * layer.vertical.kernel_size, tf32_terms(problem)):
            for helpers, blocks in _helpers_and_blocks(warpgroups, repeats * columns // 2 * tf32_terms(problem)):
                tile = PatchKnobs(warpgroups, repeats, columns, 0, 0, 2, helpers, blocks, unfold, target.hopper)
                yield from cls._deepest(problem, target, tile, space["depth"], plane)

    @classmethod
    def _deepest(
        cls, problem: Problem, target: Target, tile: PatchKnobs, depths: tuple[int, ...], plane: Plane
    ) -> Iterator[PatchKnobs]:
        """`tile` with the deepest patch that fits and, if that leaves only two stages, with the next one too."""
        for depth in reversed(depths):
            knobs = replace(tile, depth=depth, width=_width(plane, depth))
            if not (probe := cls(problem, target, knobs)).has_registers():
                return
            if probe.most_stages >= 2:
                # Narrow copies of float32 pass through the L1 cache, which a large fourth stage would crowd out.
                stages = min(probe.most_stages, 4 if probe.half or probe.most_stages > 4 else 3)
                yield replace(knobs, stages=stages)
                if stages > 2:
                    return

    def schedule(self, call: Call) -> Schedule:
        plane, shifted = side_planes(self.layer, call.shape)
        patch = patch_for(self, call.shape[0], plane)
        splitter = splitter_for(self, call.shape[0], plane, patch)
        splits, patches = splitter.best(), patch.in_plane(plane)
        launch = Launch("correlate", least(self.tiles * splits, splitter.slots), self.threads, self.shared_bytes)
        sizes = {
            "patch_items": patch.items,
            "patch_rows": patch.rows,
            "patch_columns": patch.columns,
            "row_patches": patch.across(plane),
            "box_rows": patch.rows + self.box.vertical.halo,
            "box_columns": patch.columns + self.box.horizontal.halo,
            "bias_share": round_up(ceil_div(shifted.length, patches), self.unit),
        }
        return self.split_schedule(call, patches, splits, launch, **sizes)

    def cost(self, call: Call) -> Cost:
        return patches_cost(self, call)


def _column_counts(problem: Problem, channels: int) -> tuple[int, ...]:
    """A channels-last tile that starts inside a 32-byte sector is copied at half the speed, so none does."""
    counts = even_tiles(channels, (32, 64, 80, 96, 112, 128, 160, 192, 256), 8)
    sector = 32 // problem.item_size if interleaved_sides(problem)[0] else 8
    return tuple(sorted({count if count >= channels else round_up(count, sector) for count in counts}))


def _tiles(space: Space, bands: int, terms: int) -> Iterator[tuple[int, int, int]]:
    """Warpgroups, repeats and columns that pad the rows little, and keep a fair share of the registers busy."""
    teams = itertools.product(space["warpgroups"], space["repeats"])
    padded = {team: round_up(bands, 8 * math.prod(team)) for team in teams}
    for (warpgroups, repeats), rows in padded.items():
        if rows <= 1.25 * min(padded.values()) and (warpgroups > 1 or repeats == 1):
            fitting = [columns for columns in space["columns"] if terms * warpgroups * repeats * columns <= 768]
            yield from ((warpgroups, repeats, columns) for columns in fitting[-4:])


def _helpers_and_blocks(warpgroups: int, sums: int) -> Iterator[tuple[int, int]]:
    """For consumers with `sums` accumulators each."""
    yield 128, 1
    yield 256, 1
    if warpgroups * sums <= 96:
        yield 384, 1
        yield 128, 2


def _width(plane: Plane, depth: int) -> int:
    """A squarish patch has the smallest box, but long rows are quicker to copy."""
    if plane.height == 1:
        return depth
    return 8 if plane.width <= 6 else 16 if depth < 64 or (plane.width <= 32 and depth < 128) else 32
