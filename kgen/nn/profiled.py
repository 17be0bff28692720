"""Profiles a probe's run, for each pass's GPU time and for the convolutions and pools that never reach kgen."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kgen import private
from kgen.nn.live import op_of
from kgen.nn.observers import ObservedCall, Reason
from kgen.nn.probe import CALL_RANGE, Probe

_MODULE_RANGE = "kgen.module#"
_LAYER_OP = re.compile(r"(aten|quantized|onednn|mkldnn)::(?!.*(convert|pack))\w*(conv|pool)")
_NO_KERNELS = Reason(
    "kgen has kernels only for 1D and 2D convolutions, and for average and max pools that are not fractional"
)


@dataclass(frozen=True)
class ProfiledStep:
    calls: list[tuple[ObservedCall, float | None]]  # in order, each with its microseconds on the GPU
    gpu_us: float | None  # of the whole step
    complete: bool  # false if another profiler was running, so that only kgen's own ops were seen


def profiled_step(probe: Probe) -> ProfiledStep:
    on_gpu = any(device.type == "cuda" for device in probe.devices)
    if private.profiler_enabled():
        return ProfiledStep([(call, None) for call in probe.run(dry_run=False)], None, complete=False)
    if on_gpu or private.dynamo_imported():
        probe.run(dry_run=False)  # so that neither cuDNN's trials nor the compiler's tracing are in the profile
    modules = [module for module in probe.eager_modules() if op_of(module) is None]
    profile = torch.autograd.profiler.profile(
        use_kineto=True, use_device="cuda" if on_gpu else None, record_shapes=True
    )
    calls = probe.run(dry_run=False, around=_with_module_ranges(profile, modules))
    events = [event for event in profile.function_events if event.device_type == torch.autograd.DeviceType.CPU]
    gpu_us = gpu_us_by_op(profile.kineto_results.events() if profile.kineto_results else ())
    reader = _Reader(calls, modules, probe.names, gpu_us)
    for event in sorted(events, key=lambda event: event.time_range.start):
        if event.cpu_parent is None:
            reader.read(event, None)
    if not on_gpu:
        return ProfiledStep([(call, None) for call, _ in reader.found], None, complete=True)
    return ProfiledStep(reader.found, sum(gpu_us.values()), complete=True)


def gpu_us_by_op(kineto_events: Iterable[Any]) -> dict[int, float]:
    """The GPU's time for each op, by the id of the op's event."""
    times: dict[int, float] = defaultdict(float)
    for work, time_us in gpu_work(kineto_events):
        times[work.linked_correlation_id()] += time_us
    return times


def gpu_work(kineto_events: Iterable[Any]) -> Iterator[tuple[Any, float]]:
    """Each kernel or copy on the GPU, with its microseconds.

    A kernel may start while the one before it runs, and wait. The profiler counts that time twice. Here it counts for
    the earlier kernel only.
    """
    on_gpu = (event for event in kineto_events if event.device_type() == torch.autograd.DeviceType.CUDA)
    busy_until: dict[tuple[int, int], int] = defaultdict(int)  # for each stream
    for work in sorted((each for each in on_gpu if not each.is_user_annotation()), key=lambda each: each.start_ns()):
        stream = work.device_index(), work.device_resource_id()
        start = max(work.start_ns(), busy_until[stream])
        busy_until[stream] = max(work.end_ns(), start)
        yield work, (busy_until[stream] - start) / 1000


@contextlib.contextmanager
def _with_module_ranges(profile: Any, modules: list[nn.Module]) -> Iterator[None]:
    open_ranges: list[Any] = []

    def enter(index: int) -> None:
        if not torch.compiler.is_compiling():
            open_ranges.append(private.profiler_range(f"{_MODULE_RANGE}{index}"))
            open_ranges[-1].__enter__()

    def leave(*_: Any) -> None:
        if not torch.compiler.is_compiling() and open_ranges:
            open_ranges.pop().__exit__(None, None, None)

    with contextlib.ExitStack() as stack:
        for index, module in enumerate(modules):
            stack.enter_context(module.register_forward_pre_hook(lambda *_, index=index: enter(index), prepend=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        stack.enter_context(profile)
        yield


class _Reader:
    """Walks down a profile's events."""

    def __init__(
        self, calls: list[ObservedCall], modules: list[nn.Module], names: dict[int, str], gpu_us: dict[int, float]
    ) -> None:
        self._calls, self._modules, self._names, self._gpu_us = calls, modules, names, gpu_us
        self._makers: dict[tuple[int, int], nn.Module | None] = {}  # of autograd's nodes, by thread and number
        self.found: list[tuple[ObservedCall, float | None]] = []

    def read(self, event: Any, module: nn.Module | None) -> None:
        if event.name.startswith(CALL_RANGE):
            # Where one call of PyTorch's gives two gradients, the first has the time of both.
            ranges = [each for each in _within(event) if each.name.startswith(CALL_RANGE)]
            for each in ranges:
                call = self._calls[int(each.name.removeprefix(CALL_RANGE))]
                self.found.append((call, self._time_us(event) if each is event else None))
            return
        if event.name.startswith(_MODULE_RANGE):
            module = self._modules[int(event.name.removeprefix(_MODULE_RANGE))]
        elif event.name.startswith("autograd::engine::evaluate_function"):
            module = self._makers.get((event.fwd_thread, event.sequence_nr))
        elif _LAYER_OP.match(event.name) and not any(each.name.startswith(CALL_RANGE) for each in _within(event)):
            self._read_other_op(event, module)
            return
        for child in event.cpu_children:
            self.read(child, module)

    def _read_other_op(self, event: Any, module: nn.Module | None) -> None:
        op, is_gradient = event.name.partition("::")[2].lstrip("_"), "backward" in event.name
        shape = tuple(event.input_shapes[is_gradient]) if len(event.input_shapes) > is_gradient else ()
        if op == "convolution_backward" and len(shape) == 3:  # only the bias's gradient, which is a sum
            return
        if not is_gradient:
            self._makers.update({(each.thread, each.sequence_nr): module for each in _within(event)})
        is_the_op = module is not None and type(module).__module__.endswith((".conv", ".pooling"))
        what = (
            f"{type(module).__name__}({module.extra_repr()}){', backward' * is_gradient}"
            if module and is_the_op
            else op
        )
        call = ObservedCall(what, shape, _NO_KERNELS, name=self._names.get(id(module), ""))
        self.found.append((call, self._time_us(event)))

    def _time_us(self, event: Any) -> float:
        """CUDA's own calls are events too, with ids from another series. They have no kernels."""
        return sum(self._gpu_us.get(each.id, 0) for each in _within(event) if each.kernels)


def _within(event: Any) -> Iterator[Any]:
    yield event
    for child in event.cpu_children:
        yield from _within(child)
