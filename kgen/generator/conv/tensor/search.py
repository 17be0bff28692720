"""The tensor-core kernel's search space, and the points of it that are worth a look."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from kgen.generator.conv.forward import conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.conv.tensor.taps import Taps, cut_filter, phases, row_phases, tap_count
from kgen.generator.conv.tensor.tiling import UNIT_BYTES, WGMMA_SPARE_REGISTERS, Knobs, Tiling, Weights, parts
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Space
from kgen.generator.targets import Target
from kgen.ops import RowConv
from kgen.problems import Call, Problem, Shape

MAX_TAPS = 48  # in one chunk
L1_BYTES = 32 * 1024  # that a guess would rather leave to the cache
WINDOW_UNITS = 2200  # the most that a guess gathers for one chunk
# Row warps, row repeats, column warps, producer groups, and blocks on a multiprocessor.
WGMMA_SHAPES = (
    *((8, 1, 1, producers, 1) for producers in (1, 2)),
    *((8, 2, 1, producers, 1) for producers in (1, 2)),
    *((4, 1, 2, producers, 1) for producers in (1, 2)),
    (4, 1, 1, 1, 2),
    (4, 1, 1, 3, 1),
    (12, 1, 1, 1, 1),
)
MMA_SHAPES = (
    (4, 2, 2, 1, 1),
    (4, 2, 2, 2, 1),
    (2, 2, 4, 2, 1),
    (2, 2, 2, 1, 2),
    (1, 2, 4, 1, 2),
    (1, 1, 4, 1, 2),
    (1, 1, 4, 3, 1),
)


@lru_cache(maxsize=1024)
def space(problem: Problem, wgmma: bool) -> Space:
    if not is_forward_like(problem):
        return {}
    layer = forward_layer(problem)
    most_columns = min(384 // (phases(layer) * parts(problem)), 256)
    fits_32_bits = max(layer.window, *layer.padding) <= 2**24 and layer.stride <= 2**12
    fits_32_bits &= max(layer.group_in, layer.group_out) * layer.kernel_size <= 2**23
    if layer.group_in < 4 or most_columns < 16 or not fits_32_bits or not _tap_counts(layer):
        return {}
    steps = ceil_div(layer.group_in * problem.item_size, 2 * UNIT_BYTES)
    return {
        "row_warps": (4, 8, 12) if wgmma else (1, 2, 4, 8),
        "row_repeats": (1, 2),
        "column_warps": (1, 2, 3) if wgmma else (1, 2, 4, 8),
        "columns": tuple(range(16, most_columns + 1, 16)),
        "overlap": (0, 8, 16, 32),
        "depth": tuple(depth for depth in (1, 2, 4, 8) if depth < 2 * steps),
        "taps": _tap_counts(layer),
        "stages": (2, 3, 4),
        "weights": tuple(map(int, Weights)),
        "producers": (1, 2, 3),
        "bulk": (0, 1) if wgmma else (0,),
        "splits": (1, 2, 4, 32),
        "blocks": (1, 2),
        "waves": (1, 8),
        "turns": (0, 1) if wgmma else (0,),
    }


def _tap_counts(layer: RowConv) -> tuple[int, ...]:
    total = tap_count(layer)
    counts = {ceil_div(total, chunks) for chunks in (1, 2, 3, 4, 8, 16)} | {1, phases(layer), 8 * phases(layer)}
    return tuple(count for count in sorted(counts) if count <= min(total, MAX_TAPS) and cut_filter(layer, count))


def guesses(problem: Problem, target: Target, shape: Shape, wgmma: bool) -> Iterator[Knobs]:
    layer, sizes = forward_layer(problem), conv_sizes(problem, Call(shape))
    options, rows = space(problem, wgmma), layer.group_out * row_phases(layer)
    is_long = sizes.batch * sizes.out_length * layer.out_channels > 2**24
    for row_warps, row_repeats, column_warps, producers, blocks in WGMMA_SHAPES if wgmma else MMA_SHAPES:
        tile_rows = 16 * row_warps * row_repeats
        too_tall = tile_rows >= 2 * rows and tile_rows > (64 if wgmma else 16)
        too_short = not wgmma and rows > (32 if target.hopper else 4 * tile_rows) and tile_rows < 128
        if too_tall or too_short or (row_warps == 12 and rows % tile_rows):
            continue
        base = replace(
            Knobs(**{name: values[0] for name, values in options.items()}),
            row_warps=row_warps,
            row_repeats=row_repeats,
            column_warps=column_warps,
            producers=producers,
            blocks=blocks,
        )
        for taps, count in _cuts(layer, options["taps"]):
            columns = sizes.batch * taps.item_columns(sizes.length, sizes.out_length)
            has_seams = (
                problem.output_layout == "contiguous"
                and is_long
                and (sizes.out_length | taps.crop) * problem.item_size % 32 > 0
            )
            overlap = round_up(ceil_div(32, problem.item_size * taps.up), 8)
            for tiled in _widths(problem, target, taps, columns, replace(base, taps=count), wgmma):
                for knobs in _pipelines(problem, target, taps, tiled, options):
                    yield knobs
                    if has_seams and knobs.splits == 1:
                        yield replace(knobs, overlap=overlap, bulk=int(wgmma))


@lru_cache(maxsize=1024)
def _cuts(layer: RowConv, counts: tuple[int, ...]) -> list[tuple[Taps, int]]:
    """The two ways to cut the filter that gather least, of those whose weights make a chunk of moderate size."""
    cuts = [(taps, count) for count in counts if (taps := cut_filter(layer, count))]
    moderate = [cut for cut in cuts if cut[1] <= 24] or cuts[:1]
    # A position gathered with a stride costs about as much as the sector's other positions would.
    moderate.sort(key=lambda cut: cut[0].chunks * min(cut[0].column_stride, 8 * cut[0].planes) * (128 + cut[0].halo))
    return moderate[: 2 if moderate[0][1] * moderate[0][0].planes > 7 else 1]


def _widths(problem: Problem, target: Target, taps: Taps, columns: int, knobs: Knobs, wgmma: bool) -> Iterator[Knobs]:
    """The width that fills the last round of blocks best, a narrower one, and the widest with a split reduction."""
    layer = taps.layer
    per_column = knobs.row_repeats * taps.phases * parts(problem)
    registers = 65536 // (knobs.blocks * (32 * knobs.row_warps * knobs.column_warps + 128 * knobs.producers))
    most = (
        min(256 // per_column, 2 * (registers - WGMMA_SPARE_REGISTERS))
        if wgmma
        else 2 * min(registers - 64, 96) // per_column
    )
    if knobs.row_warps == 12:  # three consumer groups must leave the producers their registers
        most = min(most, 160 // per_column)
    window_columns = WINDOW_UNITS // (2 * parts(problem) * taps.planes * knobs.blocks) - taps.halo
    most = max(min(most, window_columns // knobs.column_warps), 16)
    widths = [width for width in space(problem, wgmma)["columns"] if width <= most]
    row_tiles = layer.groups * ceil_div(layer.group_out * taps.row_phases, 16 * knobs.row_warps * knobs.row_repeats)
    slots = target.sms * knobs.blocks

    def tiles(width: int) -> int:
        return row_tiles * ceil_div(columns, width * knobs.column_warps)

    fitting = min(widths, key=lambda width: ceil_div(tiles(width), slots) * (width + 32))
    yield replace(knobs, columns=fitting)
    takes_room = taps.planes > 1 or bool(conv_io(problem).epilogue.streams) or len(conv_io(problem).results) > 1
    if tiles(fitting) > slots and takes_room and len(widths) > 2:
        yield replace(knobs, columns=widths[len(widths) * 2 // 3 - 1])
    if problem.fusion.epilogue and takes_room and len(widths) > 3:
        yield replace(knobs, columns=widths[len(widths) // 2 - 1])
    widest = min(widths, key=lambda width: (tiles(width), width))
    if 2 * tiles(widest) <= slots:
        yield replace(knobs, columns=widest, splits=32)


def _pipelines(problem: Problem, target: Target, taps: Taps, knobs: Knobs, options: Space) -> Iterator[Knobs]:
    """For each way to bring the weights, the two deepest chunks that fit."""
    for weights in list(Weights)[knobs.splits > 1 :]:
        found = 0
        for depth in reversed(options["depth"]):
            start = replace(knobs, depth=depth, weights=int(weights))
            tiling = Tiling(problem, taps, start, target)
            stage_bytes = (tiling.x_stage + tiling.w_stage * (weights != Weights.RESIDENT)) * UNIT_BYTES
            # Producers hold a chunk each in registers, so more stages only take room from L1, where loads wait.
            has_room = tiling.shared_bytes + stage_bytes <= tiling.room - L1_BYTES // knobs.blocks
            if tiling.shared_bytes <= tiling.room and (depth == 1 or tiling.window * tiling.units <= WINDOW_UNITS):
                yield replace(start, stages=3 if has_room or knobs.producers == 3 else 2)
                found += not tiling.late_pieces
                if found == 2:
                    break
