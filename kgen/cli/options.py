"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from kgen.generator import H100, Target, named_target
from kgen.problems import LayerError
from kgen.problems.files import Entry
from kgen.runtime import UnsupportedGpu, supported_targets, visible_targets


def _seconds(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise LayerError("budget", f"must be a positive number of seconds, not {value:g}")
    return value


File = Annotated[Path | None, Option("--file", "-f", metavar="FILE", help="A JSON list of layers, in place of OP.")]
Backward = Annotated[bool, Option("--backward", help="Also the passes that compute gradients.")]
Budget = Annotated[
    float | None, Option(metavar="SECONDS", callback=_seconds, help="The time to spend on tuning, in all.")
]
Gpu = Annotated[
    str | None, Option(metavar="NAME", help="The GPU to work for, such as A100. Default: the one here, or else H100.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def with_gradients(entries: list[Entry], backward: bool) -> list[Entry]:
    if not backward:
        return entries
    return [each for entry in entries for each in dict.fromkeys([entry, *entry.training_passes()])]


def target_for(gpu: str | None) -> Target:
    """The GPU that --gpu names, or else the first one present that kgen supports, or else an H100."""
    if gpu is None:
        return next(iter(supported_targets()), H100)
    target = named_target(gpu, visible_targets())
    if target.unsupported:
        raise UnsupportedGpu(target.unsupported)
    return target
