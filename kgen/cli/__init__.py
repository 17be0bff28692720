"""The `kgen` command. Commands import torch only when they need it, so that --help is quick."""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer

from kgen.cache import CacheError
from kgen.cli import cache, inspecting, timing, tuning
from kgen.cli.output import UsageError, note
from kgen.export import ExportError
from kgen.ops.template import KernelError
from kgen.problems import LayerError
from kgen.problems.files import FileError
from kgen.runtime import CompileError, LaunchError
from kgen.tuner.errors import TuneError

_STYLE: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,  # so that examples stay on one line, and can be copied
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 120},
}
app = typer.Typer(
    help="""Generated, tuned CUDA kernels for PyTorch's convolutions and pooling layers.

    \b
    Example:
      kgen tune conv1d --input 32x64x131072 --out-channels 128 --kernel-size 3 --no-bias
    """,
    pretty_exceptions_enable=False,
    **_STYLE,
)
cache_app = typer.Typer(
    help="""List, share and prune winners.

    \b
    Example:
      kgen cache list
    """,
    **_STYLE,
)
for command in (tuning.tune, inspecting.show, timing.bench, tuning.compile_, tuning.export, inspecting.report):
    app.command(command.__name__.rstrip("_"))(command)
app.add_typer(cache_app, name="cache")
for command in (cache.list_, cache.path, cache.export, cache.import_, cache.prune):
    cache_app.command(command.__name__.rstrip("_"))(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kgen {version('torch-kgen')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    pass


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0, with 2 for bad input, with 1 for any other failure, or with 130 after Ctrl-C."""
    args = list(sys.argv[1:] if args is None else args)
    if args in ([], ["cache"]):
        args.append("--help")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            sys.exit(app(args, prog_name="kgen", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except LayerError as error:
        _fail(f"{'OP' if error.field == 'op' else '--' + error.field.replace('_', '-')}: {error.reason}", 2)
    except (ExportError, FileError, KernelError, UsageError) as error:
        _fail(str(error), 2)
    except (CacheError, CompileError, LaunchError, TuneError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    note(f"kgen: error: {message}")
    sys.exit(status)
