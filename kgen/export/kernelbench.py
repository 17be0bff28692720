"""Problem files in KernelBench's form: `Model`, `get_inputs()` and `get_init_inputs()`."""

import ast
import re
import tokenize
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kgen.export.errors import ExportError
from kgen.export.file import IMPORTS, render
from kgen.generator import Config, Target
from kgen.generator.printing import GLOBALS
from kgen.problems import OPS, make_layer
from kgen.problems.files import Entry

MAX_FILE_BYTES = 2**20

_OPS = ", ".join(OPS)


@dataclass(frozen=True)
class KernelBench:
    entry: Entry  # its layer, named by the attribute of `Model` that holds it
    args: dict[str, Any]  # as that layer holds them
    model: str  # the file's source, with `Model` turned into `ModelNew`


def read_kernelbench(path: Path | str, tf32: bool = True) -> KernelBench:
    """Runs the file, with its tensors on the meta device, to find its one layer and that layer's input."""
    import torch

    from kgen.nn.inspection import layer_calls

    source = _read(Path(path))
    scope: dict[str, Any] = {"__name__": "kernelbench_problem"}
    try:
        with torch.device("meta"), torch.no_grad():
            exec(compile(source, path, "exec", dont_inherit=True), scope)
            for name in ("Model", "get_inputs", "get_init_inputs"):
                if name not in scope:
                    raise ExportError(f"it does not define {name}")
            model, inputs = scope["Model"](*scope["get_init_inputs"]()), scope["get_inputs"]()
            entries = layer_calls(model, *inputs)
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, ExportError) else f"running it raised {type(error).__name__}: {error}"
        raise ExportError(f"{path}: {cause}") from error
    if (calls := sum(entry.count for entry in entries)) != 1:
        raise ExportError(f"{path}: Model makes {calls} calls that kgen has kernels for, and must make one ({_OPS})")
    entry = replace(entries[0], problem=replace(entries[0].problem, tf32=tf32))
    layer, kind = dict(model.named_modules()).get(entry.name), OPS[entry.problem.layer.op].module
    if not entry.name or type(layer) is not getattr(torch.nn, kind):
        raise ExportError(f"{path}: Model must hold its layer as a plain torch.nn.{kind}")
    args = {name: getattr(layer, name) for name in entry.problem.layer.args()}
    if "bias" in args:
        args["bias"] = args["bias"] is not None
    if "output_size" in args:  # a call shows neither which sizes are None, nor which only equal the input's
        entry = replace(entry, problem=replace(entry.problem, layer=make_layer(entry.problem.layer.op, args)))
    return KernelBench(entry, args, _model_new(source, entry.name, path))


def export_kernelbench(bench: KernelBench, target: Target, config: Config | None = None) -> str:
    """The file's text. Its `ModelNew` is built by the code that builds `Model`, so their seeded weights agree."""
    text = render(bench.entry.problem, bench.entry.shape, target, config, bench.args, bench.model)
    everything, theirs = _globals(text), _globals(bench.model)
    for name in theirs:
        if everything.count(name) > theirs.count(name) or name in (*IMPORTS, *GLOBALS):
            raise ExportError(f"the problem defines {name}, which the exported file needs for itself: rename it")
    return text


def _read(path: Path) -> str:
    try:
        if not path.is_file():
            raise ExportError(f"{path} is not a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ExportError(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes")
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise ExportError(f"{path}: {error}") from error


def _globals(source: str) -> list[str]:
    return [name for node in ast.parse(source).body for name in _defined_names(node)]


def _defined_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


def _model_new(source: str, layer: str, path: Path | str) -> str:
    """`Model` renamed, with one more statement at the end of its constructor."""
    tree, lines = ast.parse(source), source.split("\n")
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    members = classes[-1].body if classes else []
    init = next((node for node in members if isinstance(node, ast.FunctionDef) and node.name == "__init__"), None)
    if init is None or not init.args.args or any(isinstance(node, ast.Return) for node in ast.walk(init)):
        raise ExportError(f"{path}: Model needs an __init__ of its own, with no return statement")
    indent = lines[init.body[0].lineno - 1][: init.body[0].col_offset]
    if not indent.isspace():
        raise ExportError(f"{path}: the body of Model.__init__ must start on a line of its own")

    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "Model"]
    for use in sorted(uses, key=lambda node: -node.col_offset):
        line = lines[use.lineno - 1].encode()  # columns count bytes
        lines[use.lineno - 1] = (line[: use.end_col_offset] + b"New" + line[use.end_col_offset :]).decode()
    lines[classes[-1].lineno - 1] = re.sub(r"\bModel\b", "ModelNew", lines[classes[-1].lineno - 1], count=1)
    member = f".{layer}" if layer.isidentifier() else f".get_submodule({layer!r})"
    lines.insert(init.end_lineno or 0, f"{indent}use_generated_kernel({init.args.args[0].arg}{member})")
    # A __future__ import is allowed only at the top of a file.
    return "\n".join(line for line in lines if not line.startswith("from __future__ import ")).strip()
