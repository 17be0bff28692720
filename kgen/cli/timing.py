"""`kgen bench`."""

import statistics
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from kgen.cli.layer_flags import LayerFlags, takes_layer
from kgen.cli.options import File, Json
from kgen.cli.output import note, plural, print_table, progress_bar, say
from kgen.problems.files import json_list, problem_json
from kgen.report.wording import duration, share, speedup
from kgen.runtime import supported_targets

if TYPE_CHECKING:
    from kgen.tuner.bench import Row

_FIELDS = (
    *("kgen_us", "eager_us", "cudnn_benchmark_us", "compile_us", "matmul_us", "best_peer_us", "floor_us"),
    *("kgen_peak_bytes", "eager_peak_bytes", "ran_pytorch", "error"),
)


@takes_layer
def bench(
    layer: LayerFlags,
    file: File = None,
    backward: Annotated[bool, Option("--backward", help="Time the forward and backward passes together.")] = False,
    compile_: Annotated[
        bool, Option("--compile", help="Also time torch.compile, which takes seconds a layer.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Time what kgen would run, beside PyTorch and the floor. Needs a GPU.

    It does not tune. The speedup is over the fastest of PyTorch's times.

    \b
    Examples:
      kgen bench conv1d --input 32x64x131072 --out-channels 128 --kernel-size 3 --no-bias --compile
      kgen bench --file layers.json --backward --json
    """
    entries = layer.entries(file)
    supported_targets()  # raises on a GPU that kgen cannot use
    from kgen.tuner import bench as timer

    with progress_bar() as show:
        rows = timer.bench(entries, backward, compile_, show)
    if as_json:
        print(json_list(map(row_json, rows)))
    else:
        _print_rows([row for row in rows if row.error is None])
    if failed := [row for row in rows if row.error]:
        for row in failed:
            note(f"kgen: error: {row.name}: {row.error}")
        raise Exit(1)


def row_json(row: "Row") -> dict[str, Any]:
    data = {"name": row.name, "family": row.family} | problem_json(row.entry.problem, row.entry.shape)
    data |= {"pass": row.pass_, "gpu": row.gpu, "torch": version("torch")}
    kernels = [{"pass": kernel.pass_, "config": kernel.config, "origin": kernel.origin} for kernel in row.kernels]
    return data | {name: getattr(row, name) for name in _FIELDS} | {"kernels": kernels}


def _print_rows(rows: list["Row"]) -> None:
    if not rows:
        return
    numbers = ["kgen", "Eager", "cudnn.benchmark", "torch.compile", "matmul", "Floor", "Speedup", "Of floor"]
    cells = (
        [
            row.name,
            *map(duration, (row.kgen_us, row.eager_us, row.cudnn_benchmark_us, row.compile_us)),
            *map(duration, (row.matmul_us, row.floor_us)),
            speedup(row.best_peer_us, row.kgen_us),
            share(row.floor_us, row.kgen_us),
            "; ".join(dict.fromkeys(f"{kernel.config.split()[0]} ({kernel.origin})" for kernel in row.kernels)),
        ]
        for row in rows
    )
    print_table(["Layer", *numbers, "Ran"], cells, numbers)
    ratios = [row.best_peer_us / row.kgen_us for row in rows if row.best_peer_us and row.kgen_us]
    mean = f" Geometric mean: {speedup(statistics.geometric_mean(ratios), 1)}." if len(ratios) > 1 else ""
    say(f"{rows[0].pass_.capitalize()} on {rows[0].gpu}.{mean}")
    if count := sum(row.ran_pytorch for row in rows):
        say(f"kgen ran PyTorch's own op in {plural(count, 'layer')}.")
