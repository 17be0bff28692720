"""Layer files: JSON lists of layers with their input sizes, as `kgen tune --file` reads and KGEN_RECORD writes."""

import json
import math
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from kgen.ops import ALL_OPS, DTYPES, LAYOUTS, Fusion, Layer, LayerError, Shape, make_layer, one_of, stated_args
from kgen.ops.template import TEMPLATE_OP, TemplateLayer
from kgen.problems.problem import PASSES, Problem

MAX_FILE_BYTES = 64 * 2**20
MAX_ENTRIES = 100_000
MAX_NAME = 200
MAX_ELEMENTS = 2**48

PROBLEM_FIELDS = ("op", "input", "args", "dtype", "layout", "output_layout", "weight_layout", "tf32", "pass", "fusion")
_FIELDS = ("name", *PROBLEM_FIELDS, "count", "fill", "note")
_ALIASES = {
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "contiguousformat": "contiguous",
    "channelslast3d": "channels_last",
}

T = TypeVar("T")


class FileError(ValueError):
    """A file that cannot be read or written. The message names it, and the entry and field at fault."""


@dataclass(frozen=True)
class Entry:
    """One pass of a layer at one batched input shape, and how often a program ran it."""

    problem: Problem
    shape: Shape
    name: str = ""  # kept as one short line, so that it is safe to print
    count: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", one_line(self.name[:MAX_NAME]).strip())

    def __str__(self) -> str:
        return self.name or f"{self.problem} on {input_text(self.problem.layer, self.shape)}"

    def training_passes(self) -> list["Entry"]:
        """The passes of a training step through a forward entry. Any other pass stands for itself."""
        if self.problem.pass_ != "forward":
            return [self]
        problem, (layer, shape) = self.problem, self.problem.layer.in_training(self.shape)
        if layer != problem.layer and problem.is_conv2d and not problem.fusion:
            pads_by_mode = problem.layer.args()["padding_mode"] != "zeros"  # whose copy is contiguous
            problem = replace(problem, layer=layer, layout="contiguous" if pads_by_mode else problem.layout)
        elif layer != problem.layer and problem == problem.plain:  # else a compiled graph pads in the kernel
            problem = replace(problem, layer=layer, layout="contiguous")
        passes = problem.training_passes(shape if problem.layer == layer else self.shape)
        return [replace(self, problem=problem, shape=shape) for problem, shape in passes]


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def input_text(layer: Layer, shape: Shape) -> str:
    """As `--input` takes it. A user's kernel may have several tensors."""
    shapes = [each.shape for each in layer.inputs(shape)] if isinstance(layer, TemplateLayer) else [shape]
    return ",".join(shape_text(each) or "scalar" for each in shapes)


def one_line(text: str) -> str:
    """With a space for each control character, so that a terminal only shows it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def read_layers(path: str | Path, tf32: bool = True) -> list[Entry]:
    """Every entry of a layer file, checked. `tf32` applies to those that do not say."""
    return parse_list(path, read_json(path), lambda item: parse_entry(item, tf32), MAX_ENTRIES)


def write_layers(path: str | Path, entries: Iterable[Entry]) -> None:
    write_text(path, json_list(map(entry_json, entries)) + "\n")


def parse_entry(item: Mapping[str, Any], tf32: bool = True, fields: Sequence[str] = _FIELDS) -> Entry:
    """One entry as people write it. Raises LayerError with the field at fault."""
    for field in item:
        if field not in fields:
            raise LayerError(field, f"is not one of the fields {', '.join(fields)}")
    given = {field: value for field, value in item.items() if value is not None}
    name, count = given.get("name", ""), given.get("count", 1)
    if not isinstance(name, str):
        raise LayerError("name", f"must be text, not {name!r:.40}")
    if type(count) is not int or not 1 <= count < 2**63:
        raise LayerError("count", f"must be a positive whole number, not {count!r:.40}")
    return Entry(*_problem_and_shape({"tf32": tf32} | given), name, count)


def _problem_and_shape(given: Mapping[str, Any]) -> tuple[Problem, Shape]:
    for field in ("op", "input"):
        if field not in given:
            raise LayerError(field, "is missing")
    op, args, tf32 = ALL_OPS[spelled("op", given["op"], list(ALL_OPS))], given.get("args", {}), given["tf32"]
    # A template's input is the sizes of several tensors, which its layer checks.
    shape = parse_sizes(given["input"]) if op is TEMPLATE_OP else _shape(given["input"], op.rank)
    if not isinstance(args, dict):
        raise LayerError("args", "must be an object of the layer's arguments")
    if not isinstance(tf32, bool):
        raise LayerError("tf32", f"must be true or false, not {tf32!r:.40}")
    layer = make_layer(op.name, {"in_channels": shape[1], **args} if "in_channels" in op.arguments else args)
    layer.output_shape(shape)
    dtype = spelled("dtype", given.get("dtype", "float32"), DTYPES)
    layout = spelled("layout", given.get("layout", "contiguous"), LAYOUTS)
    pass_ = spelled("pass", given.get("pass", "forward"), PASSES)
    problem, shape = Problem(layer, dtype, layout, tf32).for_pass(pass_, shape)
    if "output_layout" in given:
        wanted = spelled("output_layout", given["output_layout"], LAYOUTS)
        problem = replace(problem, output_layout=wanted)
        if problem.output_layout != wanted:
            raise LayerError("output_layout", f"this {op.name}'s {pass_} can only write {problem.output_layout}")
    if "weight_layout" in given:
        if not problem.is_conv2d:
            raise LayerError("weight_layout", "only a 2D convolution has one")
        problem = replace(problem, weight_layout=spelled("weight_layout", given["weight_layout"], LAYOUTS))
    if "fusion" in given:
        problem = replace(problem, fusion=Fusion.from_json(given["fusion"]))
    return problem, shape


def layer_json(layer: Layer) -> dict[str, Any]:
    """The op and the arguments that differ from PyTorch's defaults, which no new argument will change."""
    return {"op": layer.op, "args": stated_args(layer)}


def problem_json(problem: Problem, shape: Shape) -> dict[str, Any]:
    """The fields that `parse_entry` turns back into this problem and shape."""
    return problem.to_json() | layer_json(problem.layer) | {"input": list(shape)}


def entry_json(entry: Entry) -> dict[str, Any]:
    name = {"name": entry.name} if entry.name else {}
    return name | problem_json(entry.problem, entry.shape) | {"count": entry.count}


def read_json(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return json.loads(data, object_pairs_hook=_object, parse_float=_number)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise FileError(f"{path}: not JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise FileError(f"{path}: its lists or objects are nested too deeply") from None
    except ValueError as error:
        raise FileError(f"{path}: {error}") from None


def parse_list(path: str | Path, items: Any, parse: Callable[[dict[str, Any]], T], limit: int) -> list[T]:
    """`parse` of each object in a list from `path`. The first bad one is named by its position, from 1."""
    if not isinstance(items, list):
        raise FileError(f"{path}: expected a JSON list of entries")
    if len(items) > limit:
        raise FileError(f"{path}: has {len(items)} entries, and the limit is {limit}")
    parsed = []
    for position, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise FileError(f"{path}: entry {position}: must be an object, not {item!r:.40}")
        try:
            parsed.append(parse(item))
        except LayerError as error:
            name = f" ({item['name']!r:.60})" if isinstance(item.get("name"), str) else ""
            raise FileError(f"{path}: entry {position}{name}: field {error.field!r:.40}: {error.reason}") from None
    return parsed


def json_list(items: Iterable[Any]) -> str:
    """One item a line, so that it diffs well."""
    return "[" + ",".join(f"\n {json.dumps(item)}" for item in items) + "\n]"


def write_text(path: str | Path, text: str) -> None:
    """Replaces a file all at once, so that a reader or a crash never meets half of it."""
    try:
        mode = os.stat(path).st_mode if os.path.exists(path) else None
        if mode is not None and not stat.S_ISREG(mode):  # such as /dev/stdout
            Path(path).write_text(text, "utf-8")
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}")
        try:
            draft.write_text(text, "utf-8")
            if mode is not None:
                draft.chmod(stat.S_IMODE(mode))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None


def spelled(field: str, value: Any, choices: Sequence[str]) -> str:
    """One of `choices` in any case, with or without underscores or its module: MaxPool2d, fp16, torch.float16."""
    if isinstance(value, str) and value not in choices:
        word = re.sub(r"^(torch\.)?(nn\.)?(functional\.)?|[_-]", "", value.strip().lower())
        spellings = _ALIASES | {choice.replace("_", ""): choice for choice in choices}
        if spellings.get(word) in choices:
            return spellings[word]
    return one_of(field, value, choices)


def parse_sizes(value: Any) -> Shape:
    """From a list, or from text such as 32x64x1024."""
    sizes = value
    if isinstance(value, str):
        parts = re.split(r"\s*[xX,\u00d7]\s*|\s+", value.strip("()[] "))
        sizes = [int(part) if re.fullmatch(r"[0-9]{1,18}", part) else part for part in parts]
    if not isinstance(sizes, list) or not all(type(size) is int and size >= 0 for size in sizes):
        raise LayerError("input", f"must be sizes such as 32x64x1024 or [32, 64, 1024], not {value!r:.40}")
    return tuple(sizes)


def _shape(value: Any, rank: int) -> Shape:
    """The batched shape."""
    sizes = parse_sizes(value)
    if len(sizes) not in (rank + 1, rank + 2):
        raise LayerError("input", f"takes {rank + 2} sizes, or {rank + 1} without the batch, not {len(sizes)}")
    shape = (1, *sizes)[-rank - 2 :]
    if 0 in shape[1:]:
        raise LayerError("input", "every size but the batch must be at least 1")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise LayerError("input", "has more than 2^48 elements")
    return shape


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object gives the field {name!r:.40} twice")
    return fields


def _number(text: str) -> float:
    """Tools that hold every number as a float write 3 as 3.0."""
    number = float(text)
    return int(number) if number.is_integer() else number
