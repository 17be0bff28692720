"""`kgen show` and `kgen report`. Neither imports torch."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kgen import cache
from kgen.cli.layer_flags import LayerFlags, takes_layer
from kgen.cli.options import Backward, File, Gpu, target_for
from kgen.cli.output import UsageError, check_output, note, plural, print_code, write_output
from kgen.generator import PYTORCH, Target, plan, readable
from kgen.ops import one_of
from kgen.problems import PASSES, Call
from kgen.problems.files import Entry
from kgen.runtime import CompileError, compile_cubin, compile_ptx, disassemble, visible_targets
from kgen.selection.choice import choose


@takes_layer
def show(
    layer: LayerFlags,
    file: File = None,
    ptx: Annotated[bool, Option("--ptx", help="Print PTX.")] = False,
    sass: Annotated[bool, Option("--sass", help="Print the machine code.")] = False,
    backward: Backward = False,
    pass_: Annotated[str | None, Option("--pass", metavar="NAME", help=f"One pass: {', '.join(PASSES)}.")] = None,
    gpu: Gpu = None,
) -> None:
    """Print the source of the kernel that would run.

    Piped, it is plain CUDA with its headers pasted in, which nvcc compiles as it is.

    \b
    Examples:
      kgen show max_pool2d --input 32x64x512x512 --kernel-size 4 --stride 1 --padding 1
      kgen show conv1d --input 8x64x4096 --out-channels 64 --kernel-size 7 --pass grad_weight --ptx
      kgen show --file layers.json
    """
    for flags, given in (("--ptx and --sass", ptx and sass), ("--backward and --pass", backward and pass_)):
        if given:
            raise UsageError(f"{flags} cannot be combined")
    entries = [entry for entry in layer.entries(file) if entry.shape[0]]
    if pass_ is not None:
        entries = [_other_pass(entry, one_of("pass", pass_, PASSES)) for entry in entries]
    if backward:
        entries = [each for entry in entries for each in entry.training_passes()]
    target = target_for(gpu)
    for each in entries:
        source = _source(each, target)
        try:
            if ptx:
                print_code(compile_ptx(source, target), "ptx")
            elif sass:
                print_code(disassemble(compile_cubin(source, target).cubin), "text")
            else:
                print_code(readable(source, target), "cuda")
        except CompileError as error:
            raise CompileError(each.problem.layer.explain_error(str(error))) from None


def _other_pass(entry: Entry, pass_: str) -> Entry:
    if entry.problem.pass_ not in ("forward", pass_):
        raise UsageError(f"--pass: {entry} is already a {entry.problem.pass_} entry")
    return Entry(*entry.problem.for_pass(pass_, entry.shape), entry.name)


def _source(entry: Entry, target: Target) -> str:
    choice = choose(entry.problem, entry.shape, target, allow_pytorch=False)
    if choice.config == PYTORCH:
        raise UsageError(f"{entry}: {choice.provenance}")
    note(f"{entry.problem} on {target.name}: {choice.config} ({choice.provenance})")
    if choose(entry.problem, entry.shape, target).config == PYTORCH:
        note("PyTorch's op would run. This kernel runs under KGEN_STRICT=1 and in deterministic mode.")
    return plan(entry.problem, choice.config, target, Call(entry.shape)).source


def report(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write one HTML page on your winners and how they were found.

    \b
    Example:
      kgen report -o report.html
    """
    from kgen.report.page import render_report

    check_output(output)
    winners = cache.all_winners()
    write_output(output, render_report(winners, cache.all_trials(), visible_targets()))
    note(f"Wrote {output}, on {plural(len(winners), 'winner')}.")
