"""How `explain`, `tune` and `source` see the passes that a model runs, in its thread and in autograd's."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from kgen.problems import Call, Problem, Shape
from kgen.selection.choice import Choice


class Reason(str):
    """Why PyTorch runs a pass, with the one thing that a user can do about it."""

    advice: str

    def __new__(cls, text: str, advice: str = "") -> "Reason":
        reason = super().__new__(cls, text)
        reason.advice = advice
        return reason


@dataclass(frozen=True)
class ObservedCall:
    """One pass of a convolution or pool, about to run."""

    what: str  # the layer and the pass, in words
    shape: Shape
    fallback_reason: str  # why PyTorch runs it, or "" if a kernel does
    # These are None if kgen cannot describe it.
    problem: Problem | None = None
    call: Call | None = None
    choice: Choice | None = None
    name: str | None = None  # of the module, where the caller knows it, as a compiled graph does


class Observer(Protocol):
    dry_run: bool  # if true, PyTorch computes everything and nothing is compiled

    def sees_this_thread(self) -> bool: ...

    def watch(self, call: ObservedCall) -> AbstractContextManager[object]:
        """The context in which the pass runs."""


observers: list[Observer] = []  # of all threads. While it is empty, a call looks no further.


def current_observer() -> Observer | None:
    return next((observer for observer in observers if observer.sees_this_thread()), None)


def is_dry_run() -> bool:
    observer = current_observer()
    return observer is not None and observer.dry_run


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    if current_observer() is not None:
        raise RuntimeError("kgen.explain, kgen.tune and kgen.source cannot run inside one another")
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
