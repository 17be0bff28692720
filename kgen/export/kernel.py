"""Renders the exported file of a user's own `Kernel`."""

import struct
from typing import Any

from kgen.export.file import FORMAT, template
from kgen.generator import Target, plan, standalone
from kgen.problems import Call, Problem, Shape
from kgen.selection.choice import choose


def export_kernel(problem: Problem, shape: Shape, target: Target) -> str:
    """The file's text. The launch function is the author's Python, so the file holds its result for these sizes."""
    layer: Any = problem.layer
    choice = choose(problem, shape, target, allow_pytorch=False)
    planned = plan(problem, choice.config, target, Call(shape))
    (launch,), arguments = planned.schedule.launches, planned.schedule.sizes.pack()
    return template("kernel.py.jinja").render(
        format=FORMAT,
        problem=problem,
        target=target,
        choice=choice,
        inputs=layer.inputs(shape),
        outputs=layer.definition.outputs(layer, shape),
        launch=launch,
        words=[word for (word,) in struct.iter_unpack("Q", arguments)],
        schedule=planned.schedule,
        source=_string_literal(standalone(planned.source)),
    )


def _string_literal(text: str) -> str:
    """On many lines, and whatever quotes the text holds."""
    return '"""\\\n' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"').replace("\r", "\\r") + '\n"""'
