"""The emulator finds a missing proxy fence, and passes the same kernel with it."""

import pytest
import torch

from kgen.check.checker import check
from kgen.generator import H100, TARGETS, Config, default_config, headers, plan
from kgen.problems import Call, Problem, make_layer
from kgen.runtime import Emulator, LaunchError, compile_cubin, disassemble

PRELUDE = """
#define FENCE if (n.count) fence_async_proxy()
#define START Barrier* b = (Barrier*)(s + 1024); if (t == 0) barrier_init(b, 1); __syncthreads()
#define LOAD if (t == 0) bulk_load(s, x, 512, b), barrier_arrive(b)
#define STORE if (t == 0) bulk_store(y, s, 512), bulk_commit(), bulk_wait<0>()
#define MATRIX matrix_descriptor(s, 0, 0)
#define PRODUCT float d[4]; wgmma_fence(), emulated_wgmma<float, 8, false>(d, MATRIX, MATRIX, false)
#define COPY copy_async<4>(s + t, x + t), copy_commit()
#define FINISH wgmma_commit(), wgmma_wait<0>()
"""
# Each has its FENCE only if n.count is set.
HAZARDS = {
    "START; y[t] = s[t]; FENCE; __syncthreads(); LOAD; barrier_wait(b, 0);": "bulk_load writes .* read",
    "START; s[t] = 0; FENCE; __syncthreads(); LOAD; barrier_wait(b, 0);": "bulk_load writes .* wrote",
    "START; u32 r[4]; load_matrices(r, s); FENCE; __syncthreads(); LOAD; barrier_wait(b, 0);": "bulk_load .* read",
    "s[t] = x[t]; FENCE; __syncthreads(); STORE;": "bulk_store reads .* wrote",
    "s[t] = x[t]; FENCE; __syncthreads(); PRODUCT; FINISH;": "wgmma reads .* wrote",
    # The fence may also follow the barrier, in the thread that starts the copy.
    "s[t] = x[t]; __syncthreads(); if (t == 0) FENCE; STORE;": "bulk_store",
    # These have another fence, which comes too early, too late, or in a warp that has not seen the access.
    "fence_async_proxy(); s[t] = x[t]; FENCE; __syncthreads(); STORE;": "bulk_store",
    "COPY; fence_async_proxy(); copy_wait<0>(); FENCE; __syncthreads(); STORE;": "bulk_store",
    "s[t] = x[t]; FENCE; __syncthreads(); PRODUCT; fence_async_proxy(); FINISH;": "wgmma",
    "s[t] = x[t]; if (t < 96) fence_async_proxy(); FENCE; __syncthreads(); STORE;": "warp 3 wrote",
}
SAFE = [
    "START; LOAD; barrier_wait(b, 0); y[t] = s[t]; __syncthreads(); STORE;",  # two reads
    "START; s[128 + t] = 0; __syncthreads(); LOAD; barrier_wait(b, 0);",  # other bytes
    "START; PRODUCT; FINISH; __syncthreads(); LOAD; barrier_wait(b, 0);",  # one proxy
]


def test_each_kind_of_missing_fence_is_an_error(small_plan):
    bodies = [*HAZARDS, *SAFE]
    cases = "\n".join(f"if (gridDim.x == {index + 1}) {{ {body} }}" for index, body in enumerate(bodies))

    def run(body, fenced):
        planned = small_plan(cases, blocks=bodies.index(body) + 1, shared=4104, count=fenced, prelude=PRELUDE)
        Emulator().bind(planned)(torch.arange(128.0), torch.zeros(128))

    for body, cause in HAZARDS.items():
        run(body, fenced=1)
        with pytest.raises(LaunchError, match=f"missing proxy fence: .*{cause}"):
            run(body, fenced=0)
    for body in SAFE:
        run(body, fenced=0)


def test_the_weight_gradient_needs_its_fence_before_a_stage_is_filled_again(monkeypatch):
    layer = make_layer("conv1d", {"in_channels": 32, "out_channels": 32, "kernel_size": 3})
    problem, shape = Problem(layer, "float16", pass_="grad_weight"), (4, 32, 8192)
    default = default_config(problem, H100, shape)
    config = Config.of("wgrad_tensor", dict(default.knobs) | {"bulk": 1})
    check(problem, config, shape, Emulator())
    ring = headers()["lib/ring.cuh"]
    monkeypatch.setitem(headers(), "lib/ring.cuh", ring.replace("fence_async_proxy();\n    release", "release"))
    with pytest.raises(LaunchError, match=r"missing proxy fence: bulk_load writes .* read"):
        check(problem, config, shape, Emulator())


def test_bulk_loads_call_no_driver_function_on_sm_120():
    problem = Problem(make_layer("avg_pool1d", {"kernel_size": 8, "stride": 1, "padding": 4}))
    target, shape = TARGETS["RTX5090"], (64, 128, 65536)
    cubin = compile_cubin(
        plan(problem, default_config(problem, target, shape), target, Call(shape)).source, target
    ).cubin
    assert "UBLKCP.S.G" in disassemble(cubin) and b"__cuda_syscall" not in cubin
