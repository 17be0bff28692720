"""`kgen cache`: look at the cache, share it and prune it."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kgen import cache
from kgen.cache.shipped import SHIPPED
from kgen.cli.kernel_flags import load_kernel
from kgen.cli.options import Json
from kgen.cli.output import UsageError, note, plural, print_table, say, write_output
from kgen.problems.files import Entry, json_list
from kgen.report.wording import FIGURES, figures

Kernel = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="Load this kgen.Kernel, so that its earlier versions count as stale."),
]


def list_(as_json: Json = False, kernel: Kernel = None) -> None:
    """List your own winners. --json adds their knobs.

    \b
    Example:
      kgen cache list --json
    """
    if kernel:
        load_kernel(kernel)
    winners = sorted(cache.all_winners(), key=lambda winner: (str(winner.problem), winner.gpu, winner.shape))
    if as_json:
        print(json_list(map(cache.winner_json, winners)))
    elif not winners:
        note(f"No winners in {cache.path()} yet. `kgen tune --help` shows how to find one.")
    else:
        for gpu in sorted({winner.gpu for winner in winners}):
            say(f"On {gpu}:")
            rows = (
                [str(Entry(w.problem, w.shape)), w.config.strategy + " (stale)" * cache.is_stale(w), *figures(w)]
                for w in winners
                if w.gpu == gpu
            )
            print_table(["Layer", "Winner", *FIGURES], rows, numbers=FIGURES)


def path() -> None:
    """Print the path of the cache's SQLite file. KGEN_CACHE_DIR sets its folder.

    \b
    Example:
      kgen cache path
    """
    (say if sys.stdout.isatty() else print)(str(cache.path()))  # a script needs it to the byte


def export(
    file: Annotated[Path | None, Argument(metavar="FILE", help="Where to write them, or - for stdout.")] = None,
    shipped: Annotated[
        bool, Option("--shipped", help="For maintainers: make the measured ones the package's shipped winners.")
    ] = False,
) -> None:
    """Write your winners as JSON, one a line.

    \b
    Example:
      kgen cache export winners.json
    """
    if (file is None) != shipped:
        raise UsageError("give either FILE or --shipped")
    winners = cache.all_winners()
    if shipped:
        winners = [
            winner
            for winner in winners
            if winner.measured and winner.problem.layer.is_defined and not cache.is_stale(winner)
        ]
        if not winners:
            raise UsageError(f"--shipped: {cache.path()} holds no measured winner")
    if str(file) == "-":
        print(cache.winners_text(winners), end="")
        return
    write_output(file or SHIPPED, cache.winners_text(winners))
    note(f"Wrote {plural(len(winners), 'winner')} to {file or SHIPPED}.")


def import_(file: Annotated[Path, Argument(metavar="FILE", help="From `kgen cache export`.")]) -> None:
    """Merge exported winners, all or none. The better measured one stays.

    \b
    Example:
      kgen cache import winners.json
    """
    merged = cache.merge(cache.read_winners(file))
    print(f"{merged.added} added, {merged.replaced} replaced by a better one, {merged.kept} no better than your own.")


def prune(
    trials: Annotated[bool, Option("--trials", help="Also delete every trial.")] = False,
    binaries: Annotated[bool, Option("--binaries", help="Also delete every compiled kernel.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    kernel: Kernel = None,
) -> None:
    """Delete what this version cannot use.

    That is winners whose config is no longer legal, and the trials and binaries of other templates.

    \b
    Example:
      kgen cache prune --dry-run
    """
    if kernel:
        load_kernel(kernel)
    gone = cache.prune(trials, binaries, dry_run)
    counts = f"{plural(gone.winners, 'winner')}, {plural(gone.trials, 'trial')} and {plural(gone.binaries, 'binary')}"
    print(f"{'Would delete' if dry_run else 'Deleted'} {counts}.")
