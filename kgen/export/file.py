"""Renders the exported file."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from kgen.export.errors import ExportError
from kgen.generator import PYTORCH, Config, Target
from kgen.generator.geometry import print_output_shape, print_schedule
from kgen.generator.listing import compact
from kgen.generator.listing.layout import squeezed
from kgen.generator.listing.tokens import parse
from kgen.generator.plans import instantiate
from kgen.generator.printing import GLOBALS
from kgen.problems import OPS, Call, Problem, Shape
from kgen.problems.files import shape_text
from kgen.selection.choice import choose

FORMAT = 1  # of exported files: raise it when their public names or behaviour change
IMPORTS = ("functools", "hashlib", "os", "pathlib", "re", "struct", "threading")  # of an exported file, beside torch
WIDTH = 120

_SIZES = re.compile(r"struct alignas\(8\) Sizes \{.*?\};", re.DOTALL)


def export_layer(problem: Problem, shape: Shape, target: Target, config: Config | None = None) -> str:
    """The file's text. Its `ModelNew` is a torch.nn layer, whose arguments default to this layer's."""
    return render(problem, shape, target, config, problem.layer.args(), None)


def render(
    problem: Problem, shape: Shape, target: Target, config: Config | None, args: Mapping[str, Any], model: str | None
) -> str:
    """`args` are as the torch.nn layer holds them, and `model` is source that defines `ModelNew`."""
    _check(problem, shape)
    provenance = "given"
    if config is None:
        choice = choose(problem, shape, target, allow_pytorch=False)
        config, provenance = choice.config, choice.provenance
    strategy = None if config == PYTORCH else instantiate(problem, config, target)
    if strategy is None:
        raise ExportError(f"there is no such kernel for {problem} on {target.name}")
    op, operands, schedule = OPS[problem.layer.op], problem.operands(shape), print_schedule(strategy)
    # The exact sizes are not pruned: both variants share the general code, which may name any of them.
    general, exact = compact(strategy.source(Call(shape), False), target), strategy.source(Call(shape), config.exact)
    before, after = _SIZES.split(general.replace('extern "C" ', ""))
    defaults = {name: repr(value) for name, value in args.items()}
    defaults |= {"device": "None", "dtype": "LAYER_DTYPE"} if op.has_weights else {}
    return template("model_new.py.jinja").render(
        format=FORMAT,
        imports=IMPORTS,
        from_math=[name for name in GLOBALS if re.search(rf"\b{name}\b", schedule.source)],
        problem=problem,
        op=op,
        args=dict(args),
        defaults=[f"{name}={value}" for name, value in defaults.items()],
        passed=[f"{name}={name}" for name in defaults],
        model=model,
        shape=shape,
        shape_text=shape_text(shape),
        target=target,
        config=config,
        provenance=provenance,
        operands=[operand and operand.name for operand in operands],
        results=[operand for operand in operands if operand and operand.written],
        output_shape=print_output_shape(problem.layer),
        schedule=schedule,
        variants=["any_size", "exact_size"] if config.exact else ["any_size"],
        before=before,
        sizes=_SIZES.findall(general)[0],
        exact_sizes=squeezed(parse(_SIZES.findall(exact)[0])),
        after=after,
    )


def _check(problem: Problem, shape: Shape) -> None:
    if problem.pass_ != "forward":
        raise ExportError(f"only a forward pass can be exported, not {problem.pass_}")
    if problem.layer.op not in OPS or problem.fusion:
        raise ExportError(f"only a torch.nn layer with nothing fused can be exported, not {problem}")
    if not problem.layer.output_shape(shape)[0]:
        raise ExportError("an export needs an input with a batch of at least 1")


def _arguments(items: Iterable[str], indent: int) -> str:
    """Separated by commas, on as few lines as they fit."""
    lines: list[str] = []
    for item in items:
        if lines and indent + len(f"{lines[-1]}, {item},") <= WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return f",\n{' ' * indent}".join(lines)


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"repr": repr, "arguments": _arguments}
    environment.filters["prefixed"] = lambda names, prefix: [prefix + name for name in names]
    return environment.get_template(name)
