"""Many input channels into a few outputs on tensor cores: the taps along a row are further columns of the product."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.generator.conv.direct.base import (
    PLANAR_RATES,
    DirectStrategy,
    TiledSizes,
    Work,
    offset_range,
    out_step,
    points,
    span,
)
from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.formula import most
from kgen.generator.sizes import Divisor, Long, ceil_div
from kgen.generator.strategy import Cost, RemovedKnob, Schedule, Space
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

LEAST_INPUTS, MOST_OUTPUTS = 8, 8  # channels
MOST_PHASES = 16  # outputs of a transposed layer for each input
MOST_PRODUCTS = 512  # in a warp's loop


@dataclass(frozen=True)
class FunnelKnobs:
    warps: int
    tiles: int  # a warp takes 16 times as many inputs of a row
    waves: int  # planes are cut into bands until their warps fill the GPU so many times


@dataclass(frozen=True)
class FunnelSizes(TiledSizes):
    units: Long  # warps in all
    bands: Divisor  # down a plane
    steps: int  # of a band


class Funnel(DirectStrategy[FunnelKnobs]):
    name = "direct_funnel"
    template = "conv/direct/funnel.cu.jinja"
    knobs_type = FunnelKnobs
    sizes_type = FunnelSizes
    knob_changes = (RemovedKnob("overlap"),)
    planar = True

    def __init__(self, problem: Problem, target: Target, knobs: FunnelKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, positions = self.layer, 2 * knobs.tiles
        self.alignment = 1 if problem.channels_last else min(positions & -positions, 16 // problem.item_size)
        self.columns = (16 * knobs.tiles - span(layer, layer.transposed)) // self.alignment * self.alignment
        self.first_column = -(offset_range(layer)[0] % self.alignment)
        self.pending, self.step_outputs = span(layer.vertical, layer.transposed), layer.vertical.stride
        self.chunks = ceil_div(layer.group_in * problem.item_size, 64)
        self.blocks = ceil_div(layer.group_out * layer.kernel_size, 8)
        self.weight_units = self.chunks * layer.vertical.kernel_size * self.blocks  # of one lane
        self.products = 2 * knobs.tiles * self.weight_units  # in a step
        staged_bytes = 32 * self.step_outputs * self.blocks * (16 * knobs.tiles + 4)
        self.shared_bytes = 512 * self.weight_units + knobs.warps * staged_bytes
        live_rows = max(self.pending * self.step_outputs, layer.vertical.kernel_size)
        self.registers = (
            36 + knobs.tiles * (4 * self.blocks * live_rows + 8 * self.chunks + 8) + self.fused_registers(1)
        )
        self.least_blocks = self.resident_blocks(32 * knobs.warps, self.shared_bytes, self.registers + 32)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem) or not (problem.item_size == 2 or problem.tf32):
            return {}
        layer = forward_layer(problem)
        narrows = layer.groups == 1 and layer.in_channels >= LEAST_INPUTS and layer.out_channels <= MOST_OUTPUTS
        # A strided convolution would use only some of the products.
        uses_all = layer.stride * layer.vertical.stride <= (MOST_PHASES if layer.transposed else 1)
        is_plain = layer.padding_mode == "zeros" and not conv_io(problem).has_prologue
        # Where windows do not overlap, the layer is a plain matrix product, which `mma` and `wgmma` store faster.
        is_patchwise = layer.transposed and all(axis.window == axis.stride > 2 for axis in (layer, layer.vertical))
        if not (narrows and uses_all and is_plain) or is_patchwise or layer.in_channels * problem.item_size % 16:
            return {}
        return {
            "warps": (2, 4, 8),
            "tiles": (1, 2, 3, 4),
            "waves": (1, 2, 4) if problem.layer.rank == 2 else (1,),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[FunnelKnobs]:
        # With one tile, a lane would load contiguous halves at most two at a time.
        tiles = (2, 3, 4) if problem.item_size == 2 and not problem.channels_last else (1, 2, 3, 4)
        chosen = points(cls.space(problem, target), warps=(4, 8), tiles=tiles, waves=(1,))
        return (FunnelKnobs(**point) for point in chosen)

    def legal(self) -> bool:
        return (
            self.columns >= 4
            and self.products <= MOST_PRODUCTS
            and self.registers <= 255
            and self.shared_bytes <= self.target.shared_bytes
        )

    def schedule(self, call: Call) -> Schedule:
        knobs, sizes = self.knobs, conv_sizes(self.problem, call)
        tiles = ceil_div(ceil_div(sizes.out_width, out_step(self.layer)) - self.first_column, self.columns)
        all_steps = ceil_div(sizes.out_height, self.step_outputs)
        wanted_warps = knobs.waves * self.target.sms * self.least_blocks * knobs.warps
        steps = ceil_div(all_steps, most(wanted_warps // (sizes.batch * tiles), 1))
        bands = ceil_div(all_steps, steps)
        units = sizes.batch * bands * tiles
        launch = self.launch(ceil_div(units, knobs.warps), 32 * knobs.warps, self.shared_bytes)
        return Schedule(FunnelSizes(**vars(sizes), tiles=tiles, units=units, bands=bands, steps=steps), (launch,))

    def cost(self, call: Call) -> Cost:
        layer, knobs, size, schedule = self.layer, self.knobs, self.problem.item_size, self.schedule(call)
        sizes, launch = schedule.sizes, schedule.launches[0]
        assert isinstance(sizes, FunnelSizes)
        steps, words = sizes.steps + self.pending, 8 * knobs.tiles * self.chunks
        vector = (
            16 // size if self.problem.channels_last else self.alignment if sizes.width % self.alignment == 0 else 1
        )
        loads = words * 4 // size // vector
        turns = ceil_div(self.columns, 32) * self.step_outputs * layer.group_out
        outputs, gathered = turns * out_step(layer), turns * layer.kernel_size
        staged_weights = self.weight_units / knobs.warps * 16 / size
        lane_bytes = size * out_step(layer) * (layer.group_out if self.io.out_channels_last else 1)
        stores = PLANAR_RATES.sector_accesses * min(lane_bytes, 32) * min(self.columns / 32, 1) * 2
        step = self.products + self.weight_units + 2 * words + 4 * loads + 2 * gathered + 6 * outputs + 30
        work = Work(
            instructions=100 + 6 * staged_weights + steps * step,
            accesses=2 * steps * (4 * self.weight_units + 6 * loads + 2 * gathered) + sizes.steps * outputs * stores,
            round_trips=1 + staged_weights / 48 + steps * 0.7,
            flight_bytes=128 * words * min(sizes.width / (16 * knobs.tiles * sizes.tiles), 1),
            registers=self.registers,
            inputs=0,
            outputs=sizes.steps * outputs,
            stores_along_rows=False,
            tensor_products=steps * self.products,
        )
        overlap = steps / sizes.steps * 16 * knobs.tiles / self.columns - 1  # read again, mostly from L2
        return self.launch_cost(call, launch, work, traffic=1.05 + 0.3 * overlap)
