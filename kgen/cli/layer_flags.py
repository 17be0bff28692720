"""The flags that describe a layer. There is one for each argument in the op table."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kgen.cli.kernel_flags import kernel_entry, load_kernel
from kgen.cli.output import UsageError
from kgen.problems import OPS, LayerError
from kgen.problems.files import Entry, parse_entry, read_layers

_SIZE = "-?[0-9]{1,18}|None"


def _text(metavar: str, help: str) -> Any:
    return Annotated[str | None, Option(metavar=metavar, help=help)]


def _switch(help: str) -> Any:
    return Annotated[bool | None, Option(help=help)]


# The fields of a layer file's entry that are flags. The layer's own arguments follow them.
_FIELDS = {
    "op": Annotated[str | None, Argument(metavar="OP", help=f"One of {', '.join(OPS)}.")],
    "input": _text("SIZES", "Batch, channels and the rest, as 32x64x1024."),
    "dtype": _text("NAME", "float32 (default), float16 or bfloat16."),
    "layout": _text("NAME", "The input's: contiguous (default) or channels_last."),
    "output_layout": _text("NAME", "A convolution's output. Default: contiguous in 1D, and --layout in 2D."),
    "weight_layout": _text("NAME", "A 2D convolution's weight. Default: --layout."),
    "tf32": _switch("Let float32 convolutions use TF32, as PyTorch does by default."),
}
# What --help adds to the ops that take an argument. An argument that is not listed still gets its flag.
_SWITCH_DEFAULTS = {"bias": "on", "ceil_mode": "off", "count_include_pad": "on", "return_indices": "off"}
_HINTS = {
    "in_channels": "Default: those of --input.",
    "kernel_size": "One number, or one for each axis, as 3x5.",
    "output_size": "One number, or one for each axis, as 7x5. None keeps an axis's size, as in None,1.",
    "stride": "Default: 1 for convolutions, the kernel size for pools.",
    "padding": "Default: 0. A convolution also takes same and valid.",
    "padding_mode": "zeros (default), reflect, replicate or circular.",
}


def _argument_flag(name: str) -> Any:
    takers = f"For {_op_names(op.name for op in OPS.values() if name in op.arguments)}."
    if name in _SWITCH_DEFAULTS:
        return _switch(f"{takers} Default: {_SWITCH_DEFAULTS[name]}.")
    return _text("VALUE", f"{takers} {_HINTS.get(name, '')}".strip())


def _op_names(names: Iterable[str]) -> str:
    """Ops of one kind go by the kind's name, if all of them are there."""
    chosen = list(names)
    left_out = {op.kind for op in OPS.values() if op.name not in chosen}
    return ", ".join(dict.fromkeys(name if OPS[name].kind in left_out else OPS[name].kind for name in chosen))


_KERNEL_FLAGS = {
    "kernel": _text("FILE.py:NAME", "A kgen.Kernel, in place of OP. Commas separate its tensors in --input."),
    "arg": Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A keyword argument of --kernel.")],
}
FLAGS = (
    _FIELDS
    | _KERNEL_FLAGS
    | {name: _argument_flag(name) for op in OPS.values() for name in op.arguments if name not in _FIELDS}
)


class LayerFlags:
    """The flags that were given, by their names in FLAGS. The others keep PyTorch's defaults."""

    def __init__(self, op: str | None = None, input: str | None = None, **others: Any) -> None:
        flags = {"op": op, "input": input, **others}
        self._given: dict[str, Any] = {name: value for name, value in flags.items() if value not in (None, [], ())}

    @property
    def tf32(self) -> bool:
        return self._given.get("tf32") is not False

    @property
    def names_kernel(self) -> bool:
        return "kernel" in self._given

    def entry(self) -> Entry:
        if self.names_kernel:
            self.refuse_beside("--kernel", allowed=("kernel", "arg", "input", "dtype"))
            kernel, given = load_kernel(self._given["kernel"]), self._given.get
            return kernel_entry(kernel, given("input"), given("dtype"), given("arg", ()))
        if "arg" in self._given:
            raise LayerError("arg", "needs --kernel")
        if "op" not in self._given:
            raise UsageError(f"name the layer's op: one of {', '.join(OPS)}")
        args = {name: _value(value) for name, value in self._given.items() if name not in _FIELDS}
        entry = parse_entry({name: self._given.get(name) for name in _FIELDS} | {"args": args})
        if not entry.shape[0]:
            raise LayerError("input", "an empty batch runs no kernel")
        return entry

    def entries(self, file: Path | None) -> list[Entry]:
        """This layer, or those of `file`."""
        if file is None:
            if "op" not in self._given and not self.names_kernel:
                raise UsageError(f"give --file, or the layer's op: one of {', '.join(OPS)}")
            return [self.entry()]
        self.refuse_beside("--file", allowed=("tf32", "kernel"))
        if self.names_kernel:  # a layer file holds calls of kernels, but never their code
            load_kernel(self._given["kernel"])
        return read_layers(file, self.tf32)

    def refuse_beside(self, flag: str, allowed: tuple[str, ...] = ("tf32",)) -> None:
        for name in self._given:
            if name not in allowed:
                raise LayerError(name, f"cannot be combined with {flag}, which describes the layers itself")


def takes_layer(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a command's first parameter, a LayerFlags, into one parameter for each flag."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(LayerFlags(**{name: values.pop(name) for name in FLAGS}), **values)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in FLAGS.items()]
    parameters += [own.replace(kind=keyword) for own in list(inspect.signature(command).parameters.values())[1:]]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _value(text: str | bool) -> Any:
    """3 as a number, 3x5 or 3,5 as a list, and [[2, 0]] as JSON. Other text is for the layer to accept or refuse."""
    if isinstance(text, bool):
        return text
    if text.lstrip().startswith(("[[", "[{", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text
    if re.fullmatch(f"({_SIZE})([xX,] ?({_SIZE}))*", sizes := text.strip("()[], ")):
        numbers = [None if number == "None" else int(number) for number in re.findall(_SIZE, sizes)]
        return numbers if len(numbers) > 1 or None in numbers else numbers[0]
    return text
