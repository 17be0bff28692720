"""Exports the problems in kernelbench/, builds them in parallel, checks them, and times them beside kgen.

    kgen tune --file benchmarks/workloads/headline.json
    python benchmarks/exported.py

Each uses the kernel that the cache holds for it. Exits with 1 if one is over 3% slower than kgen.
"""

import argparse
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from kgen.export import KernelBench, export_kernelbench, read_kernelbench
from kgen.runtime import backend_for
from kgen.selection.choice import choose
from kgen.tuner.worker.harness import KernelHarness
from kgen.tuner.worker.timing import Replay, interleaved_us

PROBLEMS = Path(__file__).with_name("kernelbench")
MOST_SLOWDOWN = 1.03
# With kgen hidden, to show that the file does not need it.
BUILD = "import runpy, sys; sys.modules['kgen'] = None; runpy.run_path(sys.argv[1])['build_extension']()"


def build(path: Path) -> None:
    subprocess.run([sys.executable, "-c", BUILD, path], check=True)


@torch.no_grad()
def measure(bench: KernelBench, path: Path) -> list[float]:
    """Microseconds for the exported model and for kgen's kernel, once the first has passed the check."""
    problem, shape = bench.entry.problem, bench.entry.shape
    exported = runpy.run_path(str(path))
    model = exported["ModelNew"](*exported["get_init_inputs"]()).cuda()
    workbench = KernelHarness(problem, shape, keep=False)
    tensors = workbench.operands.tensors
    for name, parameter in model.get_submodule(bench.entry.name).named_parameters():
        parameter.data = tensors["w" if name == "weight" else name]
    workbench.check(lambda *_: tensors["y"].copy_(model(tensors["x"])))
    config = choose(problem, shape, workbench.backend.target, allow_pytorch=False).config
    own = workbench.record(workbench.bind(config))
    return interleaved_us([Replay(lambda: model(tensors["x"]), 1), own], budget_us=200_000)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build-only", action="store_true", help="stop after the builds, which PyTorch keeps")
    build_only = parser.parse_args().build_only
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    target = backend_for(torch.device("cuda")).target
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        benches = {Path(folder, path.name): read_kernelbench(path) for path in sorted(PROBLEMS.glob("*.py"))}
        for path, bench in benches.items():
            path.write_text(export_kernelbench(bench, target), "utf-8")
        list(pool.map(build, benches))
        if build_only:
            return 0
        print(f"On {target.name}\n\n| Problem | Exported, ms | kgen, ms | Ratio |\n|---|---|---|---|")
        ratios = []
        for path, bench in benches.items():
            exported, own = measure(bench, path)
            ratios.append(exported / own)
            print(f"| {path.stem} | {exported / 1000:.3f} | {own / 1000:.3f} | {ratios[-1]:.3f} |", flush=True)
            torch.cuda.empty_cache()
    return int(max(ratios) > MOST_SLOWDOWN)


if __name__ == "__main__":
    sys.exit(main())
