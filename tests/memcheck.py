"""Runs random calls of every strategy under compute-sanitizer, on a GPU, and checks their results too.

    python -m tests.memcheck [--cases N] [--tool memcheck] [--only REGEX] [--planar]

Every operand is an allocation of its own, of its exact size. Each call runs again with NaNs and infinities, which
reach the kernels' slow paths. The kernels compile outside the sanitizer.
"""

import argparse
import os
import pickle
import random
import re
import subprocess
import sys
from contextlib import closing
from functools import partial

from kgen.generator import STRATEGIES, plan
from kgen.runtime import visible_targets
from kgen.tuner.compilers import Compilers
from tests.support import ROOT, random_case


def send_cases(count, tool, only, planar):
    names = [name for name, kind in STRATEGIES.items() if re.search(only, name) and (kind.planar or not planar)]
    target, rng = visible_targets()[0], random.Random(0)
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    command += [sys.executable, "-m", "tests.memcheck", "--inside"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT, env=environment) as inside:
        with closing(Compilers()) as compilers:
            drawn = filter(None, (random_case(rng, name, target, planar=planar) for name in names * count))
            compiling = [(case, compilers.submit(case[0], case[1], target, case[2])) for case in drawn]
            cases = [(*case, future.result().binary.data) for case, future in compiling]
        inside.communicate(pickle.dumps(cases))
    return inside.returncode


def on_gpu(kernel, operands, *tensors):
    """Launches on copies, so that nothing but `kernel` runs under the sanitizer."""
    import torch

    copies = []
    for described, tensor in zip(operands.described, tensors, strict=True):
        if tensor is not None:
            shift = tensor.data_ptr() % 16 // tensor.element_size()
            extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            flat = tensor.as_strided((extent,), (1,))
            copy = torch.empty(shift + extent, dtype=tensor.dtype, device="cuda")[shift:].copy_(flat)
        copies.append(described and (described.written, flat, copy))
    kernel(*(each and each[2] for each in copies))
    for written, flat, copy in filter(None, copies):
        if written:
            flat.copy_(copy)


def run_cases():
    import torch

    from kgen.check.checker import Checker
    from kgen.check.operands import Operands
    from kgen.runtime import backend_for

    torch.set_num_threads(1)
    backend, rng = backend_for(torch.device("cuda")), random.Random(0)
    cases = pickle.load(sys.stdin.buffer)
    for number, (problem, config, shape, cubin) in enumerate(cases, 1):
        print(f"{number} of {len(cases)}: {problem} on {shape}, {config}", flush=True)
        for misalign in (0, [rng.randrange(8) for _ in range(4)]):
            sliced = bool(misalign) and not config.exact and rng.random() < 0.3
            operands = Operands(problem, shape, torch.device("cpu"), misalign=misalign, sliced=sliced)
            kernel = backend.bind(plan(problem, config, backend.plan_target, operands.call), lambda data=cubin: data)
            Checker(operands, keep=False).check(partial(on_gpu, kernel, operands), ["normal", "special"])
    print(f"All {len(cases)} are right, aligned and misaligned.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=10, help="for each strategy")
    parser.add_argument("--tool", default="memcheck", choices=["memcheck", "racecheck", "synccheck"])
    parser.add_argument("--only", default="", help="strategies whose name has a match")
    parser.add_argument("--planar", action="store_true", default=None, help="only 2D convolutions")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.exit(run_cases() if args.inside else send_cases(args.cases, args.tool, args.only, args.planar))
