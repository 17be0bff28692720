"""What runs kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from kgen.generator import Geometry, Launch, Plan, Target

if TYPE_CHECKING:
    import torch


class Kernel(Protocol):
    def __call__(self, *operands: torch.Tensor | None) -> None:
        """Launches on the current stream of the backend's device. The operands are in `Problem.operands` order."""


class Program(Protocol):
    def __call__(self, geometry: Geometry, /, *operands: torch.Tensor | None) -> None:
        """A `Kernel` for any size. It skips the launches that have no blocks."""


class Backend(ABC):
    target: Target  # for looking up winners and choosing configs
    plan_target: Target  # for `generator.plan`

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def load(self, source: str, launches: Sequence[Launch], cubin: Callable[[], bytes] | None = None) -> Program:
        """The source's kernels, for any size. The grids in `launches` are not read: each call brings its own.

        `cubin` is called only if the source is not loaded yet. None compiles it here.
        """

    def bind(self, plan: Plan, cubin: Callable[[], bytes] | None = None) -> Kernel:
        """The plan, ready to launch."""
        return partial(self.load(plan.source, plan.schedule.launches, cubin), plan.schedule.geometry)
