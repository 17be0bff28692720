"""`--kernel FILE.py:NAME`, and the flags that describe a call of that kernel."""

import json
import math
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgen.ops import ITEM_SIZE, LayerError
from kgen.problems.files import MAX_ELEMENTS, Entry, parse_sizes, spelled


def load_kernel(spec: str) -> Any:
    """Runs the file, as an import would, and returns the `Kernel` that it names."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise LayerError("kernel", f"must be FILE.py:NAME, not {spec!r:.80}")
    if not Path(file).is_file():
        raise LayerError("kernel", f"there is no file {file}")
    from kgen.kernel.kernel import Kernel

    sys.path.insert(0, str(Path(file).resolve().parent))  # for its own imports, here and in the workers
    try:
        names = runpy.run_path(file)
    except Exception as error:
        raise LayerError("kernel", f"{file} raised {type(error).__name__}: {error}") from None
    if not isinstance(names.get(name), Kernel):
        kernels = [each for each, value in names.items() if isinstance(value, Kernel)]
        raise LayerError("kernel", f"{file} has no kgen.Kernel named {name}; it has {', '.join(kernels) or 'none'}")
    return names[name]


def kernel_entry(kernel: Any, input: str | None, dtype: str | None, args: Sequence[str]) -> Entry:
    """Commas separate the tensors in `input` and in `dtype`. Each of `args` is NAME=VALUE."""
    import torch

    if input is None:
        raise LayerError("input", "is missing: give each tensor's sizes, as 64x32 or 64x32,32x16")
    shapes = [() if part.strip() == "scalar" else parse_sizes(part) for part in input.split(",")]
    dtypes = [spelled("dtype", part, list(ITEM_SIZE)) for part in (dtype or "float32").split(",")]
    if len(dtypes) not in (1, len(shapes)):
        raise LayerError("dtype", f"takes one name, or one for each of the {len(shapes)} tensors")
    if any(0 in shape or math.prod(shape) > MAX_ELEMENTS for shape in shapes):
        raise LayerError("input", "a tensor needs from 1 to 2^48 elements")
    pairs = zip(shapes, dtypes * len(shapes), strict=False)
    inputs = [torch.empty(shape, dtype=getattr(torch, name), device="meta") for shape, name in pairs]
    entry = kernel.entry(*inputs, **dict(map(_keyword, args)))
    entry.problem.operands(entry.shape)  # so that a reference that cannot take this call fails now
    return entry


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise LayerError("arg", f"must be NAME=VALUE, not {text!r:.40}")
    try:
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except (ValueError, RecursionError):
        return name, value
