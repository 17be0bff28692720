"""Times fused pools against their unfused kernels and against torch.compile, and checks them against float64.

    python benchmarks/fused_pools.py

It needs a GPU. Each case compiles in a process of its own, and they take turns to measure. Times are in µs.
"""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kgen.check.checker import Checker, default_backend
from kgen.check.operands import Operands
from kgen.generator import default_config, plan, ranked_guesses
from kgen.ops import LAYOUTS, Expression, FusedOperand, Fusion
from kgen.problems import Problem, make_layer
from kgen.problems.pytorch import indices_from_offsets, pytorch_call

DTYPE, GUESSES = "bfloat16", 3  # of each strategy
STEM = make_layer("max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1})
HALVING = make_layer("avg_pool2d", {"kernel_size": 2})
TOWER = make_layer("max_pool1d", {"kernel_size": 2})
IMAGES, SEQUENCES = (64, 64, 112, 112), (16, 256, 16384)


def expression(steps, *operands):
    parsed = tuple(tuple(step.split()) for step in steps.split(";"))
    return Expression(operands, parsed, ((f"v{len(parsed) - 1}", DTYPE),))


def cases():
    by_channel = FusedOperand("c", "float32")
    norm = expression("mul x a0; add v0 a1; relu v1", by_channel, by_channel)
    yield Problem(TOWER, DTYPE, fusion=Fusion(norm, expression("gelu x"))), SEQUENCES
    for layout in LAYOUTS:
        residual = expression("add x a0; relu v0", FusedOperand("ncl", DTYPE, layout))
        mask = expression("where a0 0.0 x", FusedOperand("ncl", "bool", layout))
        yield Problem(STEM, DTYPE, layout, fusion=Fusion(norm)), IMAGES
        yield Problem(HALVING, DTYPE, layout, fusion=Fusion(norm, residual)), IMAGES
        yield Problem(STEM, DTYPE, layout, pass_="grad_input", fusion=Fusion(None, mask)), IMAGES


def kernel_of(operands, config):
    backend = default_backend()
    return backend.bind(plan(operands.problem, config, backend.plan_target, operands.call))


def compiled_by_inductor(operands):
    """A max pool's gradient is given PyTorch's indices, and its input only for the shape."""
    problem, shape, tensors = operands.problem, operands.shape, operands.tensors
    inputs = {name: tensors[name].clone() for name in operands.reference.names(written=False)}
    if "offsets" in inputs:
        inputs["indices"] = indices_from_offsets(problem.layer, shape, inputs.pop("offsets"))
    graph = make_fx(lambda *given: pytorch_call(problem, shape, dict(zip(inputs, given, strict=True)))())
    return partial(torch.compile(graph(*inputs.values())), *inputs.values())


def prepare(problem, shape):
    """The calls to time by name, and the fused kernels among them with their operands."""
    backend = default_backend()
    fused, plain = (Operands(each, shape, backend.device) for each in (problem, replace(problem, fusion=Fusion())))
    fused.fill("normal"), plain.fill("normal")
    ranked, target = ranked_guesses(problem, backend.target, shape), backend.target
    guesses = [each for i, each in enumerate(ranked) if sum(e.strategy == each.strategy for e in ranked[:i]) < GUESSES]
    kernels = {"fused": kernel_of(fused, default_config(problem, target, shape))}
    kernels |= {str(config): kernel_of(fused, config) for config in guesses}
    calls = {name: partial(kernel, *fused.arguments) for name, kernel in kernels.items()}
    calls["unfused"] = partial(kernel_of(plain, default_config(plain.problem, target, shape)), *plain.arguments)
    calls["torch.compile"] = compiled_by_inductor(fused)
    calls["torch.compile"]()
    return calls, kernels, fused


def measure(case, ready, turn):
    from triton.testing import do_bench

    try:
        calls, kernels, operands = prepare(*case)
        checker = Checker(operands)
        for kernel in kernels.values():
            checker.check(kernel, ["normal"])
    finally:
        ready.wait()
    with turn:
        times = {name: round(1000 * do_bench(call, 2, 10, return_mode="median"), 1) for name, call in calls.items()}
    print(json.dumps({"problem": str(case[0]), "megabytes": case[0].nbytes(case[1]) // 10**6} | times), flush=True)


if __name__ == "__main__":
    every, context = list(cases()), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(every), context) as workers:
        list(workers.map(partial(measure, ready=manager.Barrier(len(every)), turn=manager.Lock()), every))
