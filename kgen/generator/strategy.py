"""What every strategy provides: its knobs, which are legal, and how its kernels are launched."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from kgen.generator.formula import equals
from kgen.generator.render import render
from kgen.generator.sizes import Sizes
from kgen.generator.targets import Target
from kgen.problems import Call, Problem, Shape

Knobs = TypeVar("Knobs")
Space = dict[str, tuple[int, ...]]
Grid = tuple[int, int, int]  # blocks, threads and shared bytes
# All that a call's sizes decide: the packed `Sizes`, each launch's grid, and the scratch bytes.
Geometry = tuple[bytes, tuple[Grid, ...], int | None]

SCRATCH_BYTES = 64 * 2**20  # what a convolution may use beyond its packed weights
CLOCKS_PER_US = 1750  # of an H100 under load


@dataclass(frozen=True)
class Config:
    """A point of the search: a strategy and its knobs."""

    strategy: str
    knobs: tuple[tuple[str, int], ...] = ()
    exact: bool = False  # the run-time sizes are built in, so the kernel serves one call only

    @classmethod
    def of(cls, strategy: str, knobs: Mapping[str, int], exact: bool = False) -> "Config":
        return cls(strategy, tuple(sorted((name, int(value)) for name, value in knobs.items())), exact)

    def __str__(self) -> str:
        return " ".join([self.strategy, *(f"{name}={value}" for name, value in self.knobs), *["exact"] * self.exact])


PYTORCH = Config("pytorch")  # the winner where PyTorch's own op was faster; it has no source


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int  # 0 at the sizes that do not need this launch
    threads: int
    shared_bytes: int = 0
    # It may start once the launch before it calls release_next_launch(), and must call await_previous_launch() before
    # it touches what that one reads or writes. Only for capability 90 and later.
    overlaps: bool = False
    blocks_yz: tuple[int, int] = (1, 1)  # the grid's and the block's other axes, which no size may change
    threads_yz: tuple[int, int] = (1, 1)

    @property
    def grid(self) -> Grid:
        return self.blocks, self.threads, self.shared_bytes


@dataclass(frozen=True)
class Schedule:
    """One call's launches. Each kernel takes the problem's operands, then the scratch pointer, then `Sizes`."""

    sizes: Sizes
    launches: tuple[Launch, ...]
    scratch_bytes: int | None = None  # None: the kernels have no scratch parameter

    def __post_init__(self) -> None:
        if len(self.launches) > 1:
            object.__setattr__(self, "launches", tuple(each for each in self.launches if not equals(each.blocks, 0)))

    @property
    def geometry(self) -> Geometry:
        return self.sizes.pack(), tuple(launch.grid for launch in self.launches), self.scratch_bytes


@dataclass(frozen=True)
class Cost:
    """A rough account of one call on an H100, in microseconds. The cost model weighs the terms by measured trials."""

    memory: float  # moving its real traffic, on the multiprocessors that it keeps busy
    compute: float  # issuing its instructions, padding and idle multiprocessors included
    latency: float  # what nothing overlaps: launches and chains of dependent loads


def overlapped(*times: float) -> float:
    """The time of things that overlap: the longest, and a little more where others come close."""
    return sum([time**4 for time in times]) ** 0.25


@dataclass(frozen=True)
class AddedKnob:
    """`value` makes the kernel do what it did before it had this knob. Every space must offer it."""

    name: str
    value: int

    def apply(self, knobs: dict[str, int]) -> dict[str, int]:
        return {self.name: self.value} | knobs


@dataclass(frozen=True)
class RenamedKnob:
    """No later knob may take the old name."""

    old: str
    new: str

    def apply(self, knobs: dict[str, int]) -> dict[str, int]:
        if self.old not in knobs:
            return knobs
        renamed = {name: value for name, value in knobs.items() if name != self.old}
        return {self.new: knobs[self.old]} | renamed


@dataclass(frozen=True)
class RemovedKnob:
    """No later knob may take its name."""

    name: str

    def apply(self, knobs: dict[str, int]) -> dict[str, int]:
        return {name: value for name, value in knobs.items() if name != self.name}


class Strategy(ABC, Generic[Knobs]):
    """One way to compute a problem, with its knobs set. A legal one is right for every call that has any output."""

    name: ClassVar[str]
    template: ClassVar[str]  # rendered with the instance as `s`
    knobs_type: ClassVar[type[Any]]  # a frozen dataclass of ints
    sizes_type: ClassVar[type[Sizes]]
    fuses: ClassVar[bool] = False  # whether it serves problems with a fusion, or with another output layout
    planar: ClassVar[bool] = False  # whether a convolution's strategy also serves 2D layers
    has_exact_variant: ClassVar[bool] = True  # whether its template can build a call's sizes in
    # How its knobs have changed, oldest first, so that stored configs stay in use. Only ever append to it.
    knob_changes: ClassVar[tuple[AddedKnob | RenamedKnob | RemovedKnob, ...]] = ()

    def __init__(self, problem: Problem, target: Target, knobs: Knobs) -> None:
        self.problem, self.target, self.knobs = problem, target, knobs

    @classmethod
    @abstractmethod
    def space(cls, problem: Problem, target: Target) -> Space:
        """Each knob's values, in ascending order. Empty if the strategy does not serve this problem."""

    @classmethod
    @abstractmethod
    def guesses(cls, problem: Problem, target: Target, shape: Shape) -> Iterable[Knobs]:
        """Up to a few hundred promising points of the space. The caller drops illegal ones and ranks the rest."""

    @classmethod
    def default(cls, problem: Problem, target: Target) -> Knobs | None:
        """The knobs to run untuned at every size. With None, the cost model picks among the guesses."""
        return None

    @abstractmethod
    def legal(self) -> bool:
        """Whether these knobs compile and fit on the target."""

    @abstractmethod
    def schedule(self, call: Call) -> Schedule:
        """It also runs on symbols, so it must not branch on the call's sizes: see formula.py."""

    @abstractmethod
    def cost(self, call: Call) -> Cost: ...

    @property
    def sizes_fields(self) -> dict[str, str]:
        """The members of its kernels' `Sizes`, with their C types."""
        return self.sizes_type.c_types()

    def source(self, call: Call, exact: bool) -> str:
        """CUDA that includes kgen's headers by name. It depends on the call only if `exact`."""
        return render(self, self.schedule(call).sizes if exact else None)

    @property
    def config(self) -> Config:
        return Config.of(self.name, vars(self.knobs))
