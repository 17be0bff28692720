"""One call, prepared once, on which any number of kernels and PyTorch's op are checked and timed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from kgen.check.checker import USUAL_FILLS, Checker, Kernel, default_backend
from kgen.check.operands import Operands
from kgen.check.reference_pool import plane_blocks
from kgen.generator import Ceilings, Config, plan
from kgen.ops.pytorch import indices_from_offsets, pytorch_call, tf32_allowed
from kgen.problems import Pool, Problem, Shape
from kgen.runtime import Backend
from kgen.tuner.timing import MOST_CALLS, Replay, Run, Stopwatch, input_copies, median_us, once_us

ROTATED = ("x", "dy", "offsets")  # weights stay where they are, as they do in a module
ROUGH_US = 200  # below this, a single call's time is too much its launch to judge it by
LONGEST_REPLAY_US = 3000


def peer_may_use_tf32(problem: Problem) -> bool:
    """PyTorch's flag stays at its default where kgen's kernels would not use TF32 either way."""
    return problem.tf32 or not replace(problem, tf32=True).tf32


class Workbench:
    """With `keep`, the reference is held between checks, in up to four times the memory of the outputs."""

    def __init__(self, problem: Problem, shape: Shape, backend: Backend | None = None, keep: bool = True) -> None:
        self.problem, self.shape, self.backend = problem, shape, backend or default_backend()
        self.operands = Operands(problem, shape, self.backend.device)
        self._checker = Checker(self.operands, keep)
        self._fill: str | None = None

    def bind(self, config: Config, cubin: bytes | None = None) -> Kernel:
        """The kernel for this call, compiled here unless `cubin` is given."""
        planned = plan(self.problem, config, self.backend.plan_target, self.operands.call)
        return self.backend.bind(planned, None if cubin is None else lambda: cubin)

    def check(self, kernel: Kernel, fills: Sequence[str] = USUAL_FILLS) -> None:
        """Raises WrongResult unless the kernel is right."""
        self._fill = None
        self._checker.check(kernel, fills)

    def time(self, kernel: Kernel, hopeless_us: float = math.inf) -> float:
        """Microseconds a call. A kernel that is far slower than `hopeless_us` is run only twice."""
        self._normal_inputs()
        rough = once_us(partial(kernel, *self.operands.arguments))
        if rough > max(hopeless_us, ROUGH_US):
            return rough
        return median_us(self.record(kernel, most_calls=math.ceil(LONGEST_REPLAY_US / rough)))

    def time_pytorch(self) -> float:
        return median_us(self.record_pytorch())

    def record(self, kernel: Kernel, most_calls: int = MOST_CALLS) -> Replay:
        described = self.operands.described
        return self._record(
            [partial(kernel, *(item and copy[item.name] for item in described)) for copy in self._copies], most_calls
        )

    def record_pytorch(self) -> Replay:
        calls = [pytorch_call(self.problem, self.shape, self._for_pytorch(copy)) for copy in self._copies]
        runs = [partial(self._at_precision, call) for call in calls]
        return self._record(runs, most_calls=math.ceil(LONGEST_REPLAY_US / once_us(runs[0])))

    def _at_precision(self, run: Run) -> None:
        with tf32_allowed(peer_may_use_tf32(self.problem)):
            run()

    def _for_pytorch(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """PyTorch's gradients take the input and the weight for their shapes, and indices in place of offsets."""
        extra = {name[1:]: tensors[name] for name in ("dx", "dw") if name in tensors}
        layer = self.problem.layer
        if isinstance(layer, Pool) and "dx" in tensors and "offsets" in tensors:
            extra["indices"] = torch.empty_like(tensors["offsets"], dtype=torch.int64)
            for index in plane_blocks(layer, self.shape, 2**25):
                extra["indices"][index] = indices_from_offsets(layer, self.shape, tensors["offsets"][index])
        return tensors | extra

    def _record(self, runs: Sequence[Run], most_calls: int = MOST_CALLS) -> Replay:
        self._normal_inputs()
        return self._stopwatch.record(runs, Ceilings().floor_us(self.problem, self.shape), most_calls)

    def _normal_inputs(self) -> None:
        """Small integers would draw less power, and so run faster."""
        if self._fill != "normal":
            self.operands.fill("normal")
            self._fill = "normal"

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch()

    @cached_property
    def _copies(self) -> list[dict[str, Tensor]]:
        self._normal_inputs()
        tensors = self.operands.tensors
        rotated = [item for item in self.operands.described if item and item.name in ROTATED and not item.written]
        count = input_copies(sum(item.nbytes for item in rotated), self.problem.nbytes(self.shape), self.backend.device)
        return [tensors] + [
            tensors | {item.name: tensors[item.name].clone() for item in rotated} for _ in range(1, count)
        ]
