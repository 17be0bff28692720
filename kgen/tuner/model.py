"""Tunes every layer that a model calls."""

import shutil
import warnings
from typing import Any

import torch

from kgen.generator import PYTORCH
from kgen.nn.inspection import entries_of
from kgen.nn.probe import Probe
from kgen.problems.files import input_text, one_line
from kgen.report.tables import table_text
from kgen.tuner.jobs import Outcome, Result
from kgen.tuner.session import start_launcher, tune

_COLUMNS = ("module", "layer", "input", "result", "us", "PyTorch's us")


class Results(list[Result]):
    """One result for each pass and size. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "Nothing to tune: the call ran no convolution or pool that kgen has kernels for. See kgen.explain."
        width = shutil.get_terminal_size((120, 24)).columns
        return table_text(_COLUMNS, [_cells(result) for result in self], _COLUMNS[-2:], width=width)


def _cells(result: Result) -> list[str]:
    entry, winner = result.entry, result.winner
    outcome = "PyTorch is faster" if winner and winner.config == PYTORCH else result.note or str(result.outcome)
    times = (winner.time_us, winner.torch_us) if winner else (None, None)
    cells = [entry.name, str(entry.problem), input_text(entry.problem.layer, entry.shape), outcome]
    return cells + ["" if time_us is None else f"{time_us:,.1f}" for time_us in times]


def tune_model(
    model: Any, *inputs: Any, backward: bool = False, budget: float | None = None, **keywords: Any
) -> Results:
    """Tunes each distinct convolution and pool of `model(*inputs, **keywords)`. Live modules use the winners at once.

    With `backward`, it tunes the passes of a training step. `budget` is the total of seconds. The model is left as it
    was. With no GPU it stores estimates for an H100. Ctrl-C is raised once the best so far is stored.
    """
    with start_launcher() as launcher:
        probe = Probe(model, inputs, keywords, backward)
        entries = entries_of(probe.run(dry_run=True))
        gpus = sorted(device.index for device in probe.devices if device.type == "cuda")
        del probe  # and its copy of the weights
        if not entries:
            return Results()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the worker is another process, and needs the room
        results = Results(tune(entries, budget, devices=gpus or None, launcher=launcher))
    if any(result.outcome == Outcome.INTERRUPTED for result in results):
        raise KeyboardInterrupt
    for result in results:
        if result.outcome == Outcome.FAILED:
            note = "\n".join(map(one_line, result.note.splitlines()))
            warnings.warn(f"kgen could not tune {one_line(str(result.entry))}: {note}", stacklevel=2)
    if any(result.outcome == Outcome.ESTIMATED for result in results):
        warnings.warn("kgen found no GPU, so it measured nothing and stored estimates for an H100", stacklevel=2)
    return results
