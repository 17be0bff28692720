"""What a model calls, which kernel serves each call, and that kernel's source."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kgen.generator import H100, PYTORCH, Config, named_target, plan, standalone
from kgen.nn.probe import Sighting, sightings
from kgen.nn.routes import Route
from kgen.nn.steps import Step
from kgen.problems import Conv, Shape
from kgen.problems.files import MAX_NAME, Entry, shape_text
from kgen.runtime import backend_for
from kgen.selection.choice import choose


@dataclass(frozen=True)
class Row:
    """One pass of one layer at one size."""

    name: str  # of the module
    what: str  # the layer, its dtype and layout, and the pass
    shape: Shape
    config: Config  # PYTORCH if its op ran
    why: str  # where the kernel came from, or why PyTorch ran

    def __str__(self) -> str:
        ran = "PyTorch" if self.config == PYTORCH else f"kernel {self.config}"
        return f"{self.name}{': ' * bool(self.name)}{self.what} on {shape_text(self.shape)}\n    {ran} ({self.why})"


class Explanation(str):
    """The text to print, with the same facts in `rows`."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def explain(model: Any, *inputs: Any, backward: bool = False, **keywords: Any) -> Explanation:
    """Runs the model once, and says for each layer which kernel ran and where it came from, or why PyTorch ran."""
    found = sightings(model, inputs, keywords, as_is=True)
    rows = list(dict.fromkeys(row for sighting in found for row in _rows(sighting, backward)))
    on_kernels = sum(row.config != PYTORCH for row in rows)
    summary = f"{on_kernels} of {len(rows)} on generated kernels" if rows else "No 1D convolution or pool was called."
    explanation = Explanation("\n".join([*map(str, rows), summary]))
    explanation.rows = rows
    return explanation


def layer_calls(model: Any, *inputs: Any, backward: bool = False, **keywords: Any) -> list[Entry]:
    """Each distinct pass and size that the model runs if converted and enabled, with its count. Compiles nothing."""
    counts: Counter[Entry] = Counter()
    names: dict[Entry, str] = {}
    for sighting in sightings(model, inputs, keywords, as_is=False):
        route = sighting.route
        if isinstance(route, Route) and route.problem is not None:
            for pass_ in _passes(route, backward):
                entry = Entry(*route.problem.for_pass(pass_, route.shape))
                counts[entry] += 1
                names.setdefault(entry, sighting.name[-MAX_NAME:])
    return [replace(entry, name=names[entry], count=count) for entry, count in counts.items()]


def source(layer: Any, x: Tensor, pass_: str = "forward", gpu: str | None = None) -> str:
    """The CUDA that `layer(x)` runs, headers included. It is for `gpu`, or x's GPU, or the current one, or an H100."""
    found = sightings(layer, (x,), {}, as_is=False)
    if len(found) != 1:
        raise ValueError(f"kgen.source takes one convolution or pool, and this calls {len(found)}")
    route = found[0].route
    if not isinstance(route, Route) or route.problem is None:
        raise ValueError(f"this call has no kernel: {route if isinstance(route, str) else route.reason}")
    if gpu is not None:
        target = named_target(gpu)
    elif (route.settings.emulate and x.is_cpu) or not torch.cuda.is_available():
        target = H100
    else:
        target = backend_for(x.device if x.is_cuda else torch.device("cuda")).target
    problem, call = route.describe_pass(pass_)
    choice = choose(problem, call.shape, target, allow_pytorch=False).for_call(call)
    if choice.config == PYTORCH:
        raise ValueError(f"{problem}: {choice.provenance}")
    return standalone(plan(problem, choice.config, target, call).source)


def _passes(route: Route, backward: bool) -> list[str]:
    assert route.problem is not None
    training = [route.training_pass, "grad_input", *["grad_weight"] * isinstance(route.problem.layer, Conv)]
    return list(dict.fromkeys(["forward", *training * backward]))


def _rows(sighting: Sighting, backward: bool) -> list[Row]:
    route = sighting.route
    if isinstance(route, str) or route.problem is None:
        why = route if isinstance(route, str) else route.reason
        return [Row(sighting.name, sighting.op, sighting.shape, PYTORCH, why)]
    return [_row(sighting.name, route.step(pass_)) for pass_ in _passes(route, backward)]


def _row(name: str, step: Step) -> Row:
    step.prepare()  # a kernel that fails shows only now
    if step.reason or step.choice is None:
        return Row(name, str(step.problem), step.call.shape, PYTORCH, step.reason)
    why = step.choice.provenance + "; emulated" * (step.device.type == "cpu")
    return Row(name, str(step.problem), step.call.shape, step.choice.config, why)
