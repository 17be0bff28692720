"""The data of one call, on which any number of kernels and their peers are checked and timed."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from torch import Tensor

from kgen.check.checker import USUAL_FILLS, Checker, Kernel, default_backend
from kgen.check.operands import Operands
from kgen.generator import Ceilings, Config, plan
from kgen.problems import Problem, Shape
from kgen.problems.pytorch import pytorch_call
from kgen.runtime import Backend
from kgen.tuner.worker.peers import matmul_call, matmul_precision, peer_precision
from kgen.tuner.worker.timing import MOST_CALLS, REPLAY_US, Replay, Run, Stopwatch, copies_to_rotate, median_us, once_us

STATIONARY = ("w", "bias")  # these stay where they are, as they do in a module. Every other operand is rotated.
ROUGH_US = 200  # below this, too much of a single call's time is its launch to judge a kernel by it
HOPELESS, BEHIND = 2.0, 1.3  # times the best so far: such a kernel is timed by one call, or by a few replays
LONGEST_REPLAY_US = 3000
LAUNCH_US = 20  # the most that its launch adds to the time of a single call


def usual_fills(problem: Problem) -> Sequence[str]:
    """Small integers prove nothing of a user's template, whose arithmetic is unknown."""
    return USUAL_FILLS if problem.layer.has_known_arithmetic else ("normal",)


class KernelHarness:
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

    def prepare_checks(self) -> None:
        """Computes the references now, so that no candidate is blamed for their time or their faults."""
        self._fill = None
        self._checker.prepare(usual_fills(self.problem))

    def check(self, kernel: Kernel) -> None:
        """Raises WrongResult unless the kernel is right."""
        self._fill = None
        self._checker.check(kernel, usual_fills(self.problem))

    def check_pytorch(self) -> None:
        """Raises WrongResult unless PyTorch's op is right."""
        self._fill = None
        self._checker.check_pytorch()

    def time(self, kernel: Kernel, best_us: float = math.inf) -> float:
        """Microseconds a call. The further a kernel is behind `best_us`, the less time goes into measuring it."""
        self._normal_inputs()
        rough = once_us(partial(kernel, *self.operands.arguments))
        if rough > max(HOPELESS * best_us, ROUGH_US):
            return rough
        # A kernel far above its floor needs fewer calls to fill a replay, but still one on each copy.
        enough = max(len(self._copies), math.ceil(2 * REPLAY_US / max(rough - LAUNCH_US, 1)))
        replay = self.record(kernel, most_calls=min(enough, math.ceil(LONGEST_REPLAY_US / rough)))
        return median_us(replay, budget_us=0) if rough - LAUNCH_US > BEHIND * best_us else median_us(replay)

    def record(self, kernel: Kernel, most_calls: int = MOST_CALLS) -> Replay:
        described = self.operands.described
        return self._record(
            [partial(kernel, *(item and copy[item.name] for item in described)) for copy in self._copies], most_calls
        )

    def record_pytorch(self, wrapper: Callable[[Run], object] | None = None) -> Replay:
        """`wrapper` makes each call in its own way, as torch.compile does."""
        calls = [pytorch_call(self.problem, self.shape, copy) for copy in self._copies]
        wrapped = [partial(wrapper, call) if wrapper else call for call in calls]
        return self._record_peer([peer_precision(self.problem)(call) for call in wrapped])

    def record_matmul(self) -> Replay:
        calls = [matmul_call(self.problem, copy) for copy in self._copies]
        return self._record_peer([matmul_precision(self.problem.tf32)(call) for call in calls])

    def _record_peer(self, runs: Sequence[Run]) -> Replay:
        return self._record(runs, most_calls=math.ceil(LONGEST_REPLAY_US / once_us(runs[0])))

    def _record(self, runs: Sequence[Run], most_calls: int = MOST_CALLS) -> Replay:
        self._normal_inputs()
        return self._stopwatch.record(runs, Ceilings().floor_us(self.problem, self.shape), most_calls)

    def _normal_inputs(self) -> None:
        """Timing uses random normal data. The check's small integers draw less power, so they would run faster."""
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
        rotated = [item for item in self.operands.described if item and item.name not in STATIONARY]
        total_bytes = self.problem.nbytes(self.shape)
        count = copies_to_rotate(sum(item.nbytes for item in rotated), total_bytes, self.backend.device)
        return [tensors] + [
            tensors | {item.name: tensors[item.name].clone() for item in rotated} for _ in range(1, count)
        ]
