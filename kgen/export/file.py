"""Renders the exported file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from kgen.export.errors import ExportError
from kgen.export.planner import planner_body
from kgen.generator import PYTORCH, Config, Target, plan, standalone
from kgen.generator.plans import instantiate
from kgen.problems import Call, Conv, Problem, Shape
from kgen.problems.files import shape_text
from kgen.runtime import compile_ptx
from kgen.selection.choice import choose

FORMAT = 1  # of exported files: raise it when their public names or behaviour change

_SIZES = re.compile(r"// The sizes of [^\n]*\nstruct alignas\(8\) Sizes \{.*?\n\};\n", re.DOTALL)


def export_layer(problem: Problem, shape: Shape, target: Target, config: Config | None = None) -> str:
    """The file's text. Its `ModelNew` is a torch.nn layer, whose arguments default to this layer's."""
    return render(problem, shape, target, config, problem.layer.args(), None)


def torch_class(problem: Problem) -> str:
    return "".join(word.capitalize() for word in problem.layer.op.split("_"))


def render(
    problem: Problem, shape: Shape, target: Target, config: Config | None, args: Mapping[str, Any], model: str | None
) -> str:
    """`args` are as the torch.nn layer holds them, and `model` is source that defines `ModelNew`."""
    if problem.pass_ != "forward":
        raise ExportError(f"only a forward pass can be exported, not {problem.pass_}")
    if not shape[0]:
        raise ExportError("an export needs an input with a batch of at least 1")
    provenance = "given"
    if config is None:
        choice = choose(problem, shape, target, allow_pytorch=False)
        config, provenance = choice.config, choice.provenance
    strategy = None if config == PYTORCH else instantiate(problem, config, target)
    if strategy is None:
        raise ExportError(f"there is no such kernel for {problem} on {target.name}")
    source, tuned = (plan(problem, replace(config, exact=each), target, Call(shape)).source for each in (False, True))
    before, after = _SIZES.split(standalone(source).replace('extern "C" ', ""))
    return _template().render(
        format=FORMAT,
        problem=problem,
        is_conv=isinstance(problem.layer, Conv),
        torch_class=torch_class(problem),
        args=args,
        shape=shape,
        shape_text=shape_text(shape),
        target=target,
        config=config,
        provenance=provenance,
        model=model,
        before=before,
        sizes=_SIZES.findall(source)[0],
        exact_sizes=_SIZES.findall(tuned)[0],
        after=after,
        kernels=re.findall(r"\.entry (\w+)", compile_ptx(source, target)),
        planner=planner_body(strategy),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["repr"] = repr
    return environment.from_string(Path(__file__).with_name("model_new.py.jinja").read_text("utf-8"))
