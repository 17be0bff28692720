"""The tensor-core kernel's search space, and the points of it that are worth a look."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from kgen.generator.conv.forward import ConvSizes, conv_sizes, forward_layer, is_forward_like
from kgen.generator.conv.io import conv_io
from kgen.generator.conv.tensor.cut import Cut, Fold, cut_layer, vertical_tap_count
from kgen.generator.conv.tensor.raw import can_stay_raw
from kgen.generator.conv.tensor.taps import cut_filter, phases, tap_count
from kgen.generator.conv.tensor.tiling import (
    UNIT_BYTES,
    WGMMA_SPARE_REGISTERS,
    Knobs,
    Tiling,
    Weights,
    group_rows,
    parts,
)
from kgen.generator.sizes import ceil_div, round_up
from kgen.generator.strategy import Space
from kgen.generator.targets import Target
from kgen.ops import RowConv
from kgen.problems import Call, Problem, Shape

MAX_TAPS = 48  # in one chunk
L1_BYTES = 32 * 1024  # that a guess would rather leave to the cache
FOLDED_CHANNELS = 16  # layers with fewer in a group may fold their taps
PAIRED_BYTES = 4 * 2**20  # of weights, from which a guess may share them between two blocks
STRIPS = (8, 16, 32, 64, 128)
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
    fits_32_bits &= max(layer.vertical.window, layer.vertical.stride, *layer.vertical.padding) <= 2**12
    fits_32_bits &= layer.stride * layer.vertical.stride <= 2**20
    fits_32_bits &= max(layer.group_in, layer.group_out) * layer.kernel_area <= 2**23
    folds = _folds(problem)
    has_few_inputs = layer.group_in < 4 and (layer.group_out < 8 or not (folds or problem.is_conv2d))
    if has_few_inputs or most_columns < 16 or not fits_32_bits or not _tap_counts(layer):
        return {}
    channels = layer.group_in * (layer.kernel_area if folds else 1)
    steps, lines = ceil_div(channels * problem.item_size, 2 * UNIT_BYTES), vertical_tap_count(layer)
    may_stay_raw = wgmma and parts(problem) == 1 and can_stay_raw(problem)
    can_copy = problem.item_size == 2 and not conv_io(problem).has_prologue and (problem.channels_last or bool(folds))
    return {
        "row_warps": (4, 8, 12) if wgmma else (1, 2, 4, 8),
        "row_repeats": (1, 2),
        "column_warps": (1, 2, 3) if wgmma else (1, 2, 4, 8),
        "columns": tuple(range(16, most_columns + 1, 16)),
        "overlap": (0, 8, 16, 32),
        "depth": tuple(depth for depth in (1, 2, 4, 8) if depth < 2 * steps),
        "taps": _tap_counts(layer),
        "stages": (2, 3, 4, 6) if can_copy else (2, 3, 4),
        "weights": tuple(int(each) for each in Weights if each != Weights.RAW or may_stay_raw),
        "producers": (1, 2, 3),
        "bulk": (0, 1) if wgmma else (0,),
        "splits": (1, 2, 4, 32),
        "blocks": (1, 2),
        "waves": (1, 8),
        "turns": (0, 1) if wgmma else (0,),
        "taps_h": tuple(sorted({1, *(count for chunks in (1, 2, 4) if (count := ceil_div(lines, chunks)) <= 16)})),
        "strip": (0, *STRIPS) if lines > 1 else (0,),
        "fold": (0, *folds),
        "copies": (0, 1) if can_copy else (0,),
        "paired": (0, 1) if wgmma else (0,),
        "across": (0,) if problem.channels_last or problem.is_conv2d else (0, 1),
        "ahead": (0, 1),
    }


def _folds(problem: Problem) -> tuple[int, ...]:
    layer = forward_layer(problem)
    if layer.transposed or layer.kernel_area == 1 or layer.group_in >= FOLDED_CHANNELS or layer.group_out < 8:
        return ()
    has_both_axes = layer.kernel_size > 1 and layer.vertical.kernel_size > 1
    return (int(Fold.ALONG_ROWS), int(Fold.ALL)) if has_both_axes else (int(Fold.ALL),)


def _tap_counts(layer: RowConv) -> tuple[int, ...]:
    total = tap_count(layer)
    counts = {ceil_div(total, chunks) for chunks in (1, 2, 3, 4, 8, 16)} | {1, phases(layer), 8 * phases(layer)}
    return tuple(count for count in sorted(counts) if count <= min(total, MAX_TAPS) and cut_filter(layer, count))


def guesses(problem: Problem, target: Target, shape: Shape, wgmma: bool) -> Iterator[Knobs]:
    layer, sizes = forward_layer(problem), conv_sizes(problem, Call(shape))
    options, rows = space(problem, wgmma), group_rows(problem)
    is_long = sizes.batch * sizes.out_length * layer.out_channels > 2**24
    least = Knobs(**{name: values[0] for name, values in options.items()})
    is_heavy = wgmma and math.prod(layer.weight_shape) * problem.item_size >= PAIRED_BYTES
    has_short_rows = options["across"][-1] and 1 < sizes.length <= 4
    cuts = [(cut, knobs.but(strip=_strip(cut, sizes))) for cut, knobs in _cuts(problem, least, wgmma)]
    for row_warps, row_repeats, column_warps, producers, blocks in WGMMA_SHAPES if wgmma else MMA_SHAPES:
        tile_rows = 16 * row_warps * row_repeats
        too_tall = tile_rows >= 2 * rows and tile_rows > (64 if wgmma else 16)
        too_short = not wgmma and rows > (32 if target.hopper else 4 * tile_rows) and tile_rows < 128
        if too_tall or too_short or (row_warps == 12 and rows % tile_rows):
            continue
        for cut, start in cuts:
            base = start.but(
                row_warps=row_warps,
                row_repeats=row_repeats,
                column_warps=column_warps,
                producers=producers,
                blocks=blocks,
            )
            columns, taps = sizes.batch * cut.lines(sizes, base.strip).columns, cut.along
            has_seams = (
                problem.output_layout == "contiguous"
                and is_long
                and not cut.down.halo
                and (sizes.out_length | taps.crop) * problem.item_size % 32 > 0
            )
            overlap = round_up(ceil_div(32, problem.item_size * taps.up), 8)
            for tiled in _widths(problem, target, cut, columns, base, wgmma):
                for knobs in _pipelines(problem, target, tiled, wgmma):
                    yield knobs
                    if is_heavy and knobs.splits == 1 and knobs.weights in (Weights.PACKED, Weights.RAW):
                        yield knobs.but(paired=1)
                    if has_short_rows:
                        yield knobs.but(across=1)
                    if has_seams and knobs.splits == 1:
                        yield knobs.but(overlap=overlap, bulk=int(wgmma))


@lru_cache(maxsize=1024)
def _cuts(problem: Problem, knobs: Knobs, wgmma: bool) -> list[tuple[Cut, Knobs]]:
    """The ways to cut the filter that gather least, of those whose weights make a chunk of moderate size."""
    options, layer = space(problem, wgmma), forward_layer(problem)
    ways = (
        knobs.but(taps=taps, taps_h=taps_h, fold=fold)
        for fold, taps_h, taps in product(options["fold"], options["taps_h"], options["taps"])
    )
    cuts = [(cut, way) for way in ways if (cut := cut_layer(problem, way.taps, way.taps_h, way.fold))]
    cuts = [(cut, way) for cut, way in cuts if not cut.down.halo or cut.along.halo <= STRIPS[-1]]

    def gathered(entry: tuple[Cut, Knobs]) -> int:
        """A position gathered with a stride costs about as much as the sector's other positions would."""
        along, down = entry[0].along, entry[0].down
        positions = min(along.column_stride, 8 * along.planes) * (128 + along.halo + 16 * down.halo)
        return along.chunks * down.chunks * down.planes * positions

    unfolded = [entry for entry in cuts if not entry[1].fold]
    moderate = sorted(
        [entry for entry in unfolded if entry[1].taps * entry[1].taps_h <= 24] or unfolded[:1], key=gathered
    )
    cut, way = moderate[0]
    is_large = way.taps * way.taps_h * cut.along.planes * cut.down.planes > (9 if cut.down.halo else 7)
    chosen = moderate[: 1 + is_large] if layer.group_in >= 4 or cut.in_lines else []
    if cut.down.halo and (is_large or parts(problem) == 2):  # a line at a time fits where the others may not
        chosen += [entry for entry in moderate if entry[1].taps_h == 1 and entry not in chosen][:1]
    for fold in options["fold"][1:]:
        chosen.append(max((entry for entry in cuts if entry[1].fold == fold), key=lambda entry: entry[1].taps_h))
    return chosen


def _strip(cut: Cut, sizes: ConvSizes) -> int:
    """Narrow strips spend products on their halos, and wide ones gather more lines around a tile."""

    def waste(strip: int) -> float:
        return cut.lines(sizes, strip).columns * (1 + cut.down.halo * (strip + cut.along.halo) / 1024)

    return min((strip for strip in STRIPS if strip >= cut.along.halo), key=waste) if cut.down.halo else 0


def _widths(problem: Problem, target: Target, cut: Cut, columns: int, knobs: Knobs, wgmma: bool) -> Iterator[Knobs]:
    """The width that fills the last round of blocks best, a narrower one, and the widest with a split reduction."""
    taps, down = cut.along, cut.down
    per_column = knobs.row_repeats * taps.phases * parts(problem)
    registers = 65536 // (knobs.blocks * (32 * knobs.row_warps * knobs.column_warps + 128 * knobs.producers))
    most = (
        min(256 // per_column, 2 * (registers - WGMMA_SPARE_REGISTERS))
        if wgmma
        else 2 * min(registers - 64, 96) // per_column
    )
    if knobs.row_warps == 12:  # three consumer groups must leave the producers their registers
        most = min(most, 160 // per_column)
    planes, halo = taps.planes * down.planes, taps.halo + down.halo * (knobs.strip + taps.halo)
    window_columns = _window_units(cut) // (2 * parts(problem) * planes * knobs.blocks) - halo
    most = max(min(most, window_columns // knobs.column_warps), 16)
    widths = [width for width in space(problem, wgmma)["columns"] if width <= most]
    row_tiles = ceil_div(group_rows(problem), 16 * knobs.row_warps * knobs.row_repeats)
    row_tiles *= taps.layer.groups * down.phases
    slots = target.sms * knobs.blocks

    def tiles(width: int) -> int:
        return row_tiles * ceil_div(columns, width * knobs.column_warps)

    def sized(width: int) -> Knobs:
        """With more accumulators than these, working ahead makes the consumers spill."""
        room = 112 if knobs.producers == 1 and knobs.blocks == 1 and knobs.row_warps < 12 else 96
        return knobs.but(columns=width, ahead=int(wgmma and width * per_column // 2 <= room))

    fitting = min(widths, key=lambda width: ceil_div(tiles(width), slots) * (width + 32))
    yield sized(fitting)
    io = conv_io(problem)
    if io.has_prologue and tiles(fitting) > slots and fitting - 32 in widths:  # a shorter window is less to convert
        yield sized(fitting - 32)
    takes_room = planes > 1 or knobs.fold or bool(io.epilogue.streams) or len(io.results) > 1
    if tiles(fitting) > slots and takes_room and len(widths) > 2:
        yield sized(widths[len(widths) * 2 // 3 - 1])
    if problem.fusion.epilogue and takes_room and len(widths) > 3:
        yield sized(widths[len(widths) // 2 - 1])
    widest = min(widths, key=lambda width: (tiles(width), width))
    if 2 * tiles(widest) <= slots:
        yield sized(widest).but(splits=32)


def _window_units(cut: Cut) -> int:
    """The most that a guess gathers for one chunk."""
    return 3000 if cut.down.halo else 2200


@lru_cache(maxsize=256)  # the same tiles come up at several sizes
def _pipelines(problem: Problem, target: Target, knobs: Knobs, wgmma: bool) -> list[Knobs]:
    """For each way to bring the weights, the two deepest chunks that fit."""
    options, cut = space(problem, wgmma), cut_layer(problem, knobs.taps, knobs.taps_h, knobs.fold)
    assert cut is not None
    pipelines = []
    raw = knobs.but(weights=int(Weights.RAW))
    stays_raw = raw.weights in options["weights"] and Tiling(problem, cut, raw, target, wgmma).raw is not None
    unpacked = Weights.RAW if stays_raw else Weights.DIRECT
    for weights in map(int, (Weights.RESIDENT, Weights.PACKED, unpacked)[knobs.splits > 1 :]):
        found = 0
        for depth in reversed(options["depth"]):
            if depth > 1 and depth * UNIT_BYTES >= cut.runs * round_up(cut.run * problem.item_size, UNIT_BYTES):
                continue
            start = knobs.but(depth=depth, weights=weights)
            tiling = Tiling(problem, cut, start, target, wgmma)
            if weights == Weights.RAW and not tiling.raw:
                continue
            is_long = depth > 1 and tiling.positions * tiling.units > _window_units(cut)
            if tiling.shared_bytes > tiling.room or is_long:
                continue
            stage_bytes = (tiling.x_stage + tiling.w_stage * (weights != Weights.RESIDENT)) * UNIT_BYTES
            # Producers hold a chunk each in registers, so more stages only take room from L1, where loads wait.
            has_room = tiling.shared_bytes + stage_bytes <= tiling.room - L1_BYTES // knobs.blocks
            pipelines.append(start.but(stages=3 if has_room or knobs.producers == 3 else 2))
            can_copy = options["copies"][-1] and tiling.loads_vectors and weights != Weights.DIRECT
            if can_copy and knobs.producers == 1:  # copies wait in their stages
                most = 2 + max(tiling.room - tiling.shared_bytes - 2048, 0) // stage_bytes
                pipelines.append(start.but(copies=1, stages=max(count for count in options["stages"] if count <= most)))
            found += not tiling.late_pieces
            if found == 2:
                break
    return pipelines
