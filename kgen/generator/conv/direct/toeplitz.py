"""Long 1D filters of thin layers on tensor cores, as banded Toeplitz matrices: see conv/direct/window_toeplitz.cuh."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from kgen.generator.conv.direct.base import RATES, Work, depths, in_step, out_step, points, span
from kgen.generator.conv.direct.toeplitz_layout import conflicts, plan_table, sums_pitch_residue
from kgen.generator.conv.direct.window import MOST_WINDOW, WindowSizes, WindowStrategy
from kgen.generator.conv.forward import forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Cost, Space
from kgen.generator.targets import Target
from kgen.ops import RowConv
from kgen.problems import Call, Problem, Shape

LEAST_TAPS = 6  # that one output meets in each input channel. With fewer, the float32 units keep up with memory.
MOST_STRIDE = 16
MOST_DILATION = 4  # the gaps between taps are multiplied too
MOST_THIN_CHANNELS = 16  # on the narrower side of a group. Wider layers fill a reduction over channels.
MOST_ROW_TILES = 5
MOST_STORES = 64  # of one lane in one channel
MOST_UNROLLED_PRODUCTS = 256
MOST_FLOAT32_WORDS = 64  # of a chunk. It bounds the error of the tensor cores' truncated additions.


@dataclass(frozen=True)
class ToeplitzKnobs:
    warps: int
    shares: int  # whether a block's warps work as one team, on one copy of the filters
    channels: int  # output channels of a team
    columns: int  # of a frame
    repeats: int  # a warp has 8 times as many frames
    depth: int  # input channels in one step
    spread: int  # sums are split until each multiprocessor has about this many warps; 0 never splits
    copies: int  # whether inputs come by asynchronous copies of aligned vectors
    vectors: int  # whether outputs are stored in vectors


@cache
def _chunks(grains: int, most: int) -> int:
    """Into how many equal chunks of at most `most` grains to cut a reduction. Each costs about half a grain more."""
    least = ceil_div(grains, most)
    return min(range(least, 2 * least + 1), key=lambda count: count * (ceil_div(grains, count) + 0.5))


@cache
def _tap_lanes(taps: int, channels: int, threads: int) -> tuple[int, int]:
    """The threads along a filter that load a step's weights in the fewest turns, and those turns."""
    counts = (count for count in (256, 128, 64, 32, 16, 8) if count <= threads)
    turns = {count: ceil_div(taps, count) * ceil_div(channels, threads // count) for count in counts}
    return min(turns.items(), key=lambda item: item[1])


def _first_run(repeats: int, frame_words: int) -> int:
    """Runs of frames spread over the banks if they are an odd number of 16 bytes long. An even number is cut in two."""
    unit = 4 // math.gcd(frame_words, 4)
    return repeats if repeats % (2 * unit) else (repeats // unit // 2 | 1) * unit


def _row_tiles(layer: RowConv, channels: int, columns: int) -> int:
    return ceil_div(channels * columns * out_step(layer), 16)


class Toeplitz(WindowStrategy[ToeplitzKnobs]):
    name = "direct_toeplitz"
    template = "conv/direct/window_toeplitz.cu.jinja"
    products_header = "window_toeplitz.cuh"
    knobs_type = ToeplitzKnobs

    def __init__(self, problem: Problem, target: Target, knobs: ToeplitzKnobs) -> None:
        super().__init__(problem, target, knobs)
        layer, per_word = self.layer, 4 // problem.item_size
        self.team_warps = knobs.warps if knobs.shares else 1
        self.team_columns = self.team_warps * 8 * knobs.repeats * knobs.columns
        self.copies, self.stores_vectors = bool(knobs.copies), bool(knobs.vectors)
        self.terms = 2 if problem.item_size == 4 and not problem.tf32 else 1
        self.row_tiles = _row_tiles(layer, knobs.channels, knobs.columns)
        self.sums = 4 * self.row_tiles * knobs.repeats
        self.frame_step = knobs.columns * in_step(layer)
        self.frame_words = ceil_div(self.frame_step, per_word)
        # Lanes that read neighbouring frames then cover all banks.
        self.input_vector = max(math.gcd(self.frame_words, 16) // 4, 1)
        self.first_run = _first_run(knobs.repeats, self.frame_words)

        skew = (16 // problem.item_size - 1) * knobs.copies  # the most
        grain = max(4 * self.input_vector, 8)  # words
        reach = span(layer, layer.transposed) + 1 + self.frame_step - in_step(layer) + skew
        grains = ceil_div(reach, grain * per_word)
        grain_products = grain // 8 * self.row_tiles * knobs.repeats * (2 * self.terms - 1)
        most_grains = max(MOST_UNROLLED_PRODUCTS // grain_products, 1)
        self.chunks = _chunks(grains, min(most_grains, MOST_FLOAT32_WORDS // grain) if self.terms > 1 else most_grains)
        self.chunk_words = ceil_div(grains, self.chunks) * grain
        self.chunk_products = self.chunk_words // grain * grain_products
        self.unrolled_channels = 2 if knobs.depth % 2 == 0 and self.chunks * self.chunk_products <= 32 else 1

        length, lines = self.chunks * self.chunk_words * per_word, 16 * self.row_tiles // knobs.columns
        self.table = plan_table(lines, length, knobs.columns, in_step(layer), skew, per_word, self.input_vector)
        self.tap_lanes, filter_loads = _tap_lanes(layer.kernel_size, knobs.channels, 32 * self.team_warps)
        residue, self.sums_conflicts = sums_pitch_residue(
            knobs.columns, out_step(layer), self.first_run, 4 if knobs.vectors else 1
        )
        least_pitch = self.team_columns * out_step(layer) + 3 * knobs.vectors
        self.plan_buffers(
            window=self.team_columns * in_step(layer) - self.frame_step + length,
            filter_size=self.table.size,
            weight_loads=knobs.depth * filter_loads,
            staged_size=problem.item_size,
            sums_pitch=least_pitch + (residue - least_pitch) % (32 if knobs.channels > 1 else 1),
        )
        operands = self.terms * (4 + min(2 * knobs.repeats, 16)) * problem.item_size // 2
        operands -= 8 * (self.steps == 1 and problem.item_size == 2)  # nothing of the fetch outlives its one step
        self.plan_registers(max(self.sums * self.terms + operands, self.stores), self.stores)

    @property
    def stores(self) -> int:
        """Of one lane in one channel."""
        return ceil_div(self.team_columns * out_step(self.layer), 32)

    @classmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        if not is_forward_like(problem):
            return {}
        layer = forward_layer(problem)
        fits = layer.stride <= MOST_STRIDE and layer.dilation <= MOST_DILATION and layer.window <= MOST_WINDOW
        is_thin = min(layer.group_in, layer.group_out) <= MOST_THIN_CHANNELS
        if not (fits and is_thin and layer.kernel_size >= LEAST_TAPS * out_step(layer)):
            return {}
        io = conv_io(problem)
        can_copy = not (problem.channels_last or io.has_prologue) and layer.padding_mode == "zeros"
        channels = {1, 2, 4, 8, 16, 32, 48, 64, layer.group_out}
        return {
            "warps": (1, 2, 4, 8, 16) if layer.group_in > 1 else (1, 2, 4, 8),
            "shares": (0, 1) if layer.group_out > 1 else (0,),
            "channels": tuple(sorted(count for count in channels if count <= min(layer.group_out, 80))),
            "columns": (1, 2, 4, 8, 16),
            "repeats": (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16),
            "depth": depths(layer.group_in, 16 if problem.channels_last else 4),
            "spread": (0, 8, 16, 32) if layer.group_in > 1 else (0,),
            "copies": (0, 1) if can_copy else (0,),
            "vectors": (0, 1) if len(io.results) == 1 and not io.out_channels_last else (0,),
        }

    @classmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[ToeplitzKnobs]:
        space, layer = cls.space(problem, target), forward_layer(problem)
        depth = space["depth"][-1:] if problem.channels_last else space["depth"][:2]
        copies = (
            (0, 1) if problem.item_size == 4 else (0,)
        )  # those of halves have no trials yet, so tuning must find them
        for channels, columns in cls._full_tiles(problem, space["channels"], space["columns"]):
            teams: list[Space] = [{"shares": (int(channels >= 8),), "warps": (4,), "spread": (0,)}]
            if layer.group_in >= 32:
                teams.append({"shares": (0,), "warps": (8, 16), "spread": (16,)})
            tile = {
                "channels": (channels,),
                "columns": (columns,),
                "repeats": (3, 4, 6, 8, 9) if columns * in_step(layer) % 4 == 0 else (2, 4, 8, 12),
                "vectors": (int(columns * out_step(layer) >= 4),),  # with shorter frames, aligned sums share banks
            }
            for team in teams:
                yield from (
                    ToeplitzKnobs(**point) for point in points(space, depth=depth, copies=copies, **tile, **team)
                )

    @staticmethod
    def _full_tiles(problem: Problem, channels: tuple[int, ...], columns: tuple[int, ...]) -> list[tuple[int, int]]:
        """The few pairs of `channels` and `columns` whose products hold the fewest zeros, and read the least."""
        layer, per_word = forward_layer(problem), 4 // problem.item_size

        def time(count: int, width: int) -> float:
            row_tiles = _row_tiles(layer, count, width)
            depth = round_up(span(layer, layer.transposed) + 1 + (width - 1) * in_step(layer), 8 * per_word)
            return ceil_div(layer.group_out, count) * ((row_tiles + 0.25) * depth / width + 8 * in_step(layer))

        pairs = (
            (count, width)
            for count in channels
            for width in columns
            if _row_tiles(layer, count, width) <= MOST_ROW_TILES and width * in_step(layer) % per_word == 0
        )
        return sorted(pairs, key=lambda pair: time(*pair))[:4]

    def legal(self) -> bool:
        knobs = self.knobs
        return (
            self.frame_step * self.problem.item_size % 4 == 0
            and self.row_tiles <= MOST_ROW_TILES
            and self.stores <= MOST_STORES
            and not (knobs.shares and (knobs.spread or not 1 < knobs.warps <= knobs.channels))
            and super().legal()
        )

    def cost(self, call: Call) -> Cost:
        knobs, size, schedule = self.knobs, self.problem.item_size, self.schedule(call)
        sizes = schedule.sizes
        assert isinstance(sizes, WindowSizes)
        turns = ceil_div(self.steps, sizes.slices)
        chunks = knobs.depth * self.chunks * (self.reached_share(sizes) if self.chunks > 2 else 1)
        # Words of one lane in a chunk. Frames share inputs where they lie a multiple of four vectors apart.
        vector, words = self.input_vector, self.chunk_words // 4
        common = math.gcd(self.frame_words, 4 * vector)
        apart, classes = self.frame_words // common * vector, 4 * vector // common
        runs = (self.first_run, knobs.repeats - self.first_run)
        inputs = sum(min(run, classes) * words + max(run - classes, 0) * min(apart, words) for run in runs)
        weights = 2 * self.row_tiles * words
        starts = tuple(column * self.first_run * self.frame_words for column in range(8))
        conversions = (inputs + weights) * self.terms * (size == 4) + self.sums * (self.terms > 1)
        chunk = self.chunk_products + inputs / vector + weights + conversions + 8
        reads = inputs * conflicts(starts, vector, vector) + weights * self.table.conflicts
        input_moves = 2 * (self.input_loads + knobs.depth) if knobs.copies else self.input_loads
        moves = input_moves + self.weight_loads * (1.5 if self.table.odd_copy else 1)
        step = chunks * chunk + moves * (3.5 if size == 2 else 1.7) + 30
        rows = ceil_div(knobs.channels, self.team_warps)
        stores = rows * (self.stores + 1)
        storing = 3 * self.sums + (2 if knobs.vectors else 4) * stores + 20 * rows
        shared = turns * chunks * reads + self.sums_conflicts * self.sums + stores
        work = Work(
            instructions=120 + turns * step + storing,
            accesses=RATES.fragment_accesses * shared
            + turns * (self.input_loads * self.load_accesses + 4 * self.weight_loads)
            + 2 * stores,
            round_trips=turns + (sizes.slices > 1) / 2,
            flight_bytes=size * max(knobs.depth * self.window / self.team_warps, 32 * self.sums / turns),
            registers=self.registers,
            inputs=turns * self.input_loads,
            outputs=self.sums / sizes.slices,
            tensor_products=turns * chunks * self.chunk_products,
        )
        return self.launch_cost(call, schedule.launches[0], work)
