"""A layer's output shape and a config's launch geometry as printed Python: quick to run, and needing no kgen."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kgen.generator.formula import Formula
from kgen.generator.printing import compile_function, print_body, print_checked
from kgen.generator.strategy import Geometry, Launch, Strategy
from kgen.problems import Call, Layer, Shape

CallFields = tuple[tuple[str, int | None], ...]  # optional fields of a `Call`: each one's name, and a tuple's length

AXIS_NAMES = {1: ("x_length",), 2: ("x_height", "x_width"), 3: ("x_depth", "x_height", "x_width")}


@dataclass(frozen=True)
class PrintedSchedule:
    """`source` defines `schedule(shape, ...)`, with a parameter for each field that the call gives.

    That returns the numbers that `sizes_format` packs, each launch's (blocks, threads, shared bytes), and the scratch.
    """

    source: str
    sizes_format: str
    launches: tuple[Launch, ...]  # every launch that a size may need; only their names and flags are known


def print_schedule(strategy: Strategy[Any], fields: CallFields = ()) -> PrintedSchedule:
    """For calls that give a shape and these fields."""
    arguments = {"shape": _shape_symbols(strategy.problem.layer)}
    for name, length in fields:
        arguments[name] = Formula(name) if length is None else tuple(Formula(f"{name}_{i}") for i in range(length))
    schedule = strategy.schedule(Call(**arguments))
    grids = tuple(launch.grid for launch in schedule.launches)
    names = vars(schedule.sizes) | {f"{launch.kernel}_blocks": launch.blocks for launch in schedule.launches}
    tuples = {name: value for name, value in arguments.items() if isinstance(value, tuple)}
    symbols = [symbol for name, value in arguments.items() for symbol in tuples.get(name, (value,))]
    lines = [_unpacking(name, value) for name, value in tuples.items()]
    result = (schedule.sizes.numbers(), grids, schedule.scratch_bytes)
    lines += print_body(result, symbols, names | {"sizes": result[0], "grids": grids})
    source = _definition(f"schedule({', '.join(arguments)})", lines)
    return PrintedSchedule(source, schedule.sizes.struct_format(), schedule.launches)


def compiled_schedule(strategy: Strategy[Any], example: Call) -> tuple[Callable[[Call], Geometry], tuple[Launch, ...]]:
    """`print_schedule` as a function of a call, and its launches."""
    return _compiled_schedule(strategy, _given_fields(example))


@lru_cache(maxsize=4096)
def _compiled_schedule(
    strategy: Strategy[Any], fields: CallFields
) -> tuple[Callable[[Call], Geometry], tuple[Launch, ...]]:
    printed = print_schedule(strategy, fields)
    schedule, pack = compile_function(printed.source), struct.Struct(printed.sizes_format).pack

    def of_dense_call(call: Call) -> Geometry:
        numbers, grids, scratch_bytes = schedule(call.shape)
        return pack(*numbers), grids, scratch_bytes

    def of_any_call(call: Call) -> Geometry:
        numbers, grids, scratch_bytes = schedule(call.shape, *[getattr(call, name) for name, _ in fields])
        return pack(*numbers), grids, scratch_bytes

    return of_any_call if fields else of_dense_call, printed.launches


def print_output_shape(layer: Layer) -> str:
    """Defines `output_shape(shape)`, which raises ValueError where the layer's own method raises LayerError."""
    shape = _shape_symbols(layer)
    lines = [_unpacking("shape", shape), *print_checked(lambda: layer.output_shape(shape))]
    return _definition("output_shape(shape)", lines)


@lru_cache(maxsize=4096)
def compiled_output_shape(layer: Layer) -> Callable[[Shape], Shape]:
    """The same as `layer.output_shape`, in a fraction of the time."""
    printed = compile_function(print_output_shape(layer))

    def output_shape(shape: Shape) -> Shape:
        try:
            return printed(shape)
        except ValueError:
            pass
        return layer.output_shape(shape)

    return output_shape


def _shape_symbols(layer: Layer) -> Any:
    return tuple(map(Formula, ("batch", "channels", *AXIS_NAMES[layer.rank])))


def _given_fields(call: Call) -> CallFields:
    given = {name: value for name, value in vars(call).items() if name != "shape" and value is not None}
    return tuple((name, len(value) if isinstance(value, tuple) else None) for name, value in given.items())


def _unpacking(name: str, symbols: tuple[Formula, ...]) -> str:
    return f"{', '.join(symbol.text for symbol in symbols)}{',' * (len(symbols) == 1)} = {name}"


def _definition(signature: str, lines: list[str]) -> str:
    return f"def {signature}:\n" + "".join(f"    {line}\n" for line in lines)
