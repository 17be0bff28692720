"""`kgen tune`, `kgen compile` and `kgen export`."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from kgen import cache
from kgen.cli.layer_flags import LayerFlags, takes_layer
from kgen.cli.options import Backward, Budget, File, Gpu, target_for, with_gradients
from kgen.cli.output import check_output, note, plural, print_table, progress_bar, say, write_output
from kgen.export import export_kernel, export_kernelbench, export_layer, read_kernelbench
from kgen.generator import Target
from kgen.problems.files import Entry
from kgen.report.wording import FIGURES, MISSING, figures
from kgen.runtime import supported_targets
from kgen.tuner.errors import TuneError
from kgen.tuner.jobs import Outcome, Result


@takes_layer
def tune(
    layer: LayerFlags,
    file: File = None,
    backward: Backward = False,
    budget: Budget = None,
    force: Annotated[bool, Option("--force", help="Search on, even where a layer is already tuned.")] = False,
    gpu: Gpu = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on the GPUs of this Ray cluster.")] = None,
) -> None:
    """Find the fastest kernel for a layer, and store it in the cache.

    Ctrl-C keeps the best so far, and the next run resumes. With no GPU, it stores a checked estimate.

    \b
    Examples:
      kgen tune conv1d --input 32x64x131072 --out-channels 128 --kernel-size 3 --no-bias
      kgen tune max_pool2d --input 32x64x512x512 --kernel-size 4 --stride 1 --padding 1
      kgen tune --file layers.json --backward --budget 300
      kgen tune --kernel examples/softmax.py:softmax --input 4096x1024
    """
    from kgen.tuner.session import start_launcher

    with start_launcher() if ray is None and sys.platform == "linux" else nullcontext() as launcher:
        entries = with_gradients(layer.entries(file), backward)
        target = None if gpu is None else target_for(gpu)
        if gpu is None and ray is None:
            supported_targets()  # on a GPU that kgen cannot use, fail rather than store estimates for another
        with _saving():
            _tune(entries, budget, target, force=force, ray=ray, launcher=launcher)


@takes_layer
def compile_(layer: LayerFlags, file: File = None, backward: Backward = False, gpu: Gpu = None) -> None:
    """Put the kernels that layers would run in the cache. Needs no GPU.

    \b
    Example:
      kgen compile --file layers.json --gpu H100
    """
    from kgen.tuner.session import precompile

    entries, target = with_gradients(layer.entries(file), backward), target_for(gpu)
    with _saving(), progress_bar() as show:
        count = precompile(entries, target, show)
    say(f"{plural(count, 'kernel')} for {target.name} in {cache.path()}")


@takes_layer
def export(
    layer: LayerFlags,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path("model_new.py"),
    kernelbench: Annotated[
        Path | None,
        Option(metavar="FILE", help="A KernelBench problem, in place of OP: it is run, then tuned."),
    ] = None,
    budget: Budget = None,
    gpu: Gpu = None,
) -> None:
    """Write a layer's kernel as one Python file that runs without kgen.

    \b
    Examples:
      kgen export avg_pool1d --input 64x128x65536 --kernel-size 8 --stride 1 --padding 4 -o model_new.py
      kgen export --kernelbench problem.py -o model_new.py
    """
    check_output(output, kernelbench)
    target = target_for(gpu)
    if kernelbench is None:
        entry = layer.entry()
        if budget is not None:
            _tune([entry], budget, target)
        text = (export_kernel if layer.names_kernel else export_layer)(entry.problem, entry.shape, target)
    else:
        layer.refuse_beside("--kernelbench")
        problem = read_kernelbench(kernelbench, tf32=layer.tf32)
        _tune([problem.entry], budget, target)
        text = export_kernelbench(problem, target)
    write_output(output, text)
    note(f"Wrote {output}, for {target.name}.")


def _tune(entries: list[Entry], budget: float | None, target: Target | None, **options: Any) -> None:
    """Shows progress and then the results, and exits unless every job ended well."""
    if sys.platform != "linux":
        raise TuneError("tuning needs Linux")
    from kgen.tuner import session

    with progress_bar() as show:
        results = session.tune(entries, budget, target, on_progress=show, **options)
    _print_results(results)
    outcomes = {result.outcome for result in results}
    if Outcome.INTERRUPTED in outcomes:
        note("Stopped early. The best so far is stored, and the same command resumes.")
        raise Exit(130)
    if Outcome.FAILED in outcomes:
        raise Exit(1)


def _print_results(results: list[Result]) -> None:
    if not results:
        note("The file lists no layers.")
    gpus = list(dict.fromkeys(result.job.target.name for result in results))
    if shown := [result for result in results if result.winner or result.outcome == Outcome.SKIPPED]:
        rows = [_row(result, name_gpu=len(gpus) > 1) for result in shown]
        numbers = [*FIGURES, "Trials"]
        if len(rows) > 1:
            print_table(["Layer", "Winner", *numbers, "Note"], rows, numbers)
        else:  # there is room for more
            label, *cells, remarks = rows[0]
            say(label)
            print_table(["Winner", *numbers], [cells], numbers)
            for heading, text in (("Config", shown[0].winner and shown[0].winner.config), ("Note", remarks)):
                if text:
                    say(f"{heading}: {text}")
        counts = Counter(result.outcome for result in results)
        if counts[Outcome.ESTIMATED]:
            say("No such GPU is here, so nothing was timed: an estimate is only compiled and checked.")
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        say(f"{summary} for {', '.join(gpus)}. Cache: {cache.path()}")
    for result in results:
        if result.outcome == Outcome.FAILED:
            for line in f"kgen: error: {_label(result.entry)}: {result.note}".splitlines():  # a compiler's has several
                note(line)


def _row(result: Result, name_gpu: bool) -> list[str]:
    job, winner = result.job, result.winner
    label = _label(job.entry) + f" and {job.sizes - 1} similar" * (job.sizes > 1) + f", {job.target.name}" * name_gpu
    found = [winner.config.strategy, *figures(winner)] if winner else [MISSING] * (1 + len(FIGURES))
    remarks = [result.note, "interrupted" * (result.outcome == Outcome.INTERRUPTED)]
    remarks.append(f"{plural(result.rejected, 'candidate')} rejected" * bool(result.rejected))
    return [label, *found, str(result.trials or MISSING), "; ".join(filter(None, remarks))]


def _label(entry: Entry) -> str:
    pass_ = entry.problem.pass_
    return f"{entry.name}, {pass_}" if entry.name and pass_ != "forward" else str(entry)


@contextmanager
def _saving() -> Iterator[None]:
    """Fails before the work if the cache cannot be written, and after it if anything was not."""
    cache.check_writable()
    with cache.patiently():
        yield
    if error := cache.failure():
        raise error
