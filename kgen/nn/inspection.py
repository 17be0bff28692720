"""What a model calls, which kernel serves each call, and that kernel's source."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from kgen.generator import H100, PYTORCH, Config, Target, named_target, plan, readable
from kgen.nn.observers import ObservedCall
from kgen.nn.probe import Probe
from kgen.nn.profiled import ProfiledStep, profiled_step
from kgen.nn.settings import Settings
from kgen.ops import Shape
from kgen.problems import Call
from kgen.problems.files import Entry, input_text, one_line, shape_text
from kgen.runtime import backend_for, visible_targets
from kgen.selection.choice import choose


@dataclass(frozen=True)
class Row:
    """One pass of one layer at one size."""

    name: str  # of the module
    what: str  # the layer, its dtype and layout, and the pass
    shape: Shape
    config: Config  # PYTORCH if its op ran
    why: str  # where the kernel came from, or why PyTorch ran
    advice: str = ""  # the one thing to do about it
    count: int = 1
    time_us: float | None = None  # on the GPU, of all its calls together
    share: float | None = None  # of the step's time on the GPU
    inputs: str = ""  # their shapes as text, since `shape` runs those of a kgen.Kernel together

    def __str__(self) -> str:
        head = f"{self.name}{': ' * bool(self.name)}{self.what} on {self.inputs}"
        head += f", {self.count} times" * (self.count > 1)
        time = "" if self.time_us is None else f"{self.time_us:,.1f} us, {self.share:.1%}: "
        ran = "PyTorch" if self.config == PYTORCH else f"kernel {self.config}"
        details = [f"{time}{ran} ({self.why})", *[f"to do: {self.advice}"] * bool(self.advice)]
        return "\n".join([_wrapped(head, ""), *(_wrapped(line, "    ") for line in details)])


def _wrapped(line: str, indent: str) -> str:
    width = max(shutil.get_terminal_size((120, 24)).columns, 40)
    return textwrap.fill(one_line(line), width, initial_indent=indent, subsequent_indent=indent + "  ")


class Explanation(str):
    """The text to print, with the same facts in `rows`."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def explain(model: Any, *inputs: Any, backward: bool = False, **keywords: Any) -> Explanation:
    """Runs a step of the model, and lists each convolution and pool: what ran it, why, and for how long."""
    step = profiled_step(Probe(model, inputs, keywords, backward))
    rows = _rows(step)
    explanation = Explanation("\n".join([*map(str, rows), *(_wrapped(line, "") for line in _summary(step, rows))]))
    explanation.rows = rows
    return explanation


def _rows(step: ProfiledStep) -> list[Row]:
    times: dict[Row, list[float | None]] = {}
    for call, time_us in step.calls:
        times.setdefault(_row(call, timed=step.gpu_us is not None), []).append(time_us)
    rows = []
    for row, each in times.items():
        measured = [time_us for time_us in each if time_us is not None]
        if measured and step.gpu_us:
            row = replace(row, time_us=sum(measured), share=sum(measured) / step.gpu_us)
        rows.append(replace(row, count=len(each)))
    return rows


def _row(call: ObservedCall, timed: bool) -> Row:
    name, reason = call.name or "", call.fallback_reason
    if reason or call.choice is None:
        config, why, advice = PYTORCH, str(reason), getattr(reason, "advice", "") or "nothing"
    else:
        config = call.choice.config
        why = call.choice.provenance + "; emulated" * (not timed and Settings.current().emulate)
        advice = "" if call.choice.origin in ("tuned", "shipped") else "run kgen.tune at this size"
    inputs = input_text(call.problem.layer, call.shape) if call.problem else shape_text(call.shape)
    return Row(name, call.what, call.shape, config, why, advice, inputs=inputs)


def _summary(step: ProfiledStep, rows: list[Row]) -> Iterable[str]:
    if not step.complete:
        yield "Another profiler is running, so there are no times, and ops that kgen has no kernels for are not listed."
    if step.gpu_us:
        ours, others = (sum(row.share or 0 for row in rows if (row.config != PYTORCH) == on) for on in (True, False))
        yield (
            f"The step takes {step.gpu_us:,.0f} us on the GPU: {ours:.0%} in kgen's kernels, "
            f"and {others:.0%} in PyTorch's convolutions and pools."
        )
    on_kernels = sum(row.config != PYTORCH for row in rows)
    yield (
        f"{on_kernels} of {len(rows)} on generated kernels"
        if rows
        else "No convolution, pool or kgen.Kernel was called."
    )


def layer_calls(model: Any, *inputs: Any, backward: bool = False, **keywords: Any) -> list[Entry]:
    """Each distinct pass and size that a step runs with kgen enabled, with its count. It compiles no kernel."""
    return entries_of(Probe(model, inputs, keywords, backward).run(dry_run=True))


def entries_of(calls: Iterable[ObservedCall]) -> list[Entry]:
    counts: Counter[Entry] = Counter()
    names: dict[Entry, str] = {}
    for call in calls:
        if call.problem is not None:
            entry = Entry(call.problem, call.shape)
            counts[entry] += 1
            names.setdefault(entry, one_line(call.name or ""))
    return [replace(entry, name=names[entry], count=count) for entry, count in counts.items()]


def source(layer: Any, x: Any, *others: Any, pass_: str = "forward", gpu: str | None = None, **keywords: Any) -> str:
    """The CUDA that `layer(x, *others, **keywords)` runs. It is for `gpu`, or the GPU at hand, or else an H100.

    After a single input, `pass_` and `gpu` may also be given by position.
    """
    if others and isinstance(others[0], str):
        others, pass_, gpu = others[2:], others[0], others[1] if others[1:] else gpu
    probe = Probe(layer, (x, *others), keywords, backward=False)
    found = probe.run(dry_run=True)
    if len(found) != 1:
        raise ValueError(f"kgen.source takes one convolution, pool or kgen.Kernel, and this calls {len(found)}")
    (observed,) = found
    if observed.problem is None or observed.call is None:
        raise ValueError(f"this call has no kernel: {observed.fallback_reason}")
    problem, shape = observed.problem.for_pass(pass_, observed.shape)
    x_strides = None if pass_ == "grad_input" else observed.call.x_strides
    call = Call(shape, x_strides, None if pass_ == "grad_weight" else observed.call.weight_stride)
    target = _target(probe.devices) if gpu is None else named_target(gpu, visible_targets())
    choice = choose(problem, shape, target, allow_pytorch=False).for_call(call)
    if choice.config == PYTORCH:
        raise ValueError(f"{problem}: {choice.provenance}")
    return readable(plan(problem, choice.config, target, call).source, target)


def _target(devices: set[torch.device]) -> Target:
    gpu = next((device for device in devices if device.type == "cuda"), None)
    if gpu is None and (Settings.current().emulate or not torch.cuda.is_available()):
        return H100
    return backend_for(gpu or torch.device("cuda")).target
