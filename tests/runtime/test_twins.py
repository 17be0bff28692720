"""Each helper against PyTorch. The same tests run on a GPU, so they show that the emulator's twins match it."""

import re

import pytest
import torch

from kgen.generator import headers
from kgen.generator.render import C_TYPES, _environment
from kgen.runtime import backend_for
from kgen.runtime.host_compiler import HOST


@pytest.fixture
def run(small_plan, device):
    def launch(body, x, outputs, **options):
        y = torch.full((outputs,), torch.nan, device=device)
        plan = small_plan(body, dtype=C_TYPES[str(x.dtype).removeprefix("torch.")], **options)
        backend_for(y.device).bind(plan)(x.to(device), y)
        return y.cpu()

    return launch


@pytest.fixture
def wgmma_wrapper(device):
    if not backend_for(torch.device(device)).target.hopper:
        pytest.skip("wgmma is Hopper's")
    return _environment().get_template("lib/wgmma.jinja").module.wrapper


def assert_same(got, expected):
    torch.testing.assert_close(got, expected.float(), rtol=0, atol=0, equal_nan=True)


def test_every_ptx_helper_has_a_twin():
    def names(text):
        return set(re.findall(r"DEVICE \S+ (\w+)\(", text))

    assert names(headers()["lib/ptx.cuh"]) == names((HOST / "lib/ptx.cuh").read_text()) - {"emulated_wgmma"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_and_comparisons_of_every_half(run, dtype):
    x = torch.arange(2**16).to(torch.int16).view(dtype)
    x = x[torch.cat([torch.randperm(2**16), torch.tensor([0, 2**15, 2**15, 0])])].repeat(2)[: 2**16 + 256]
    body = """
        const int i = blockIdx.x * 256 + t;
        const u32 a = ((const u32*)x)[i / 2], b = __byte_perm(a, 0, 0x1032), shift = i % 2 * 16;
        y[5 * i] = to_float(x[i]);
        y[5 * i + 1] = to_float(from_float<T>(to_float(x[i]) * 0.75f));
        y[5 * i + 2] = to_float(T{u16(pair_max_nan<T>(a, b) >> shift)});
        y[5 * i + 3] = u16(pair_equal<T>(a, b) >> shift);
        y[5 * i + 4] = u16(pair_greater<T>(a, b) >> shift);"""
    a, b = x.float(), x.float().view(-1, 2).flip(1).flatten()
    expected = [a, (a * 0.75).to(dtype), a.maximum(b), (a == b) * 0xFFFF, (a > b) * 0xFFFF]
    got = run(body, x, 5 * len(x), blocks=257, threads=256)
    assert_same(got.view(-1, 5).T, torch.stack([row.float() for row in expected]))


def test_shuffles_and_votes(run):
    body = """
        y[t] = __shfl_sync(~0u, x[t], 11, 8);
        y[64 + t] = __shfl_up_sync(~0u, x[t], 3, 16);
        y[128 + t] = __shfl_down_sync(~0u, x[t], 3);
        y[192 + t] = __shfl_xor_sync(~0u, x[t], 5);
        y[256 + t] = __ballot_sync(~0u, t % 32 < 3 + t / 32) + 100 * __syncthreads_count(t % 2);"""
    t = torch.arange(64)
    expected = [t // 8 * 8 + 3, t - 3 * (t % 16 >= 3), t + 3 * (t % 32 < 29), t ^ 5, 3207 + t // 32 * 8]
    assert_same(run(body, t.float(), 320, threads=64), torch.cat(expected))


def integers(rows, dtype):
    """Rows of 32 bytes."""
    return torch.randint(-8, 9, (rows, 32 // dtype.itemsize)).to(dtype)


STORE_ACCUMULATORS = """
    for (int i = 0; i < 8; ++i)
      y[(t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8) * 16 + i / 4 * 8 + t % 4 * 2 + i % 2] = d[i];"""


@pytest.mark.parametrize(
    ("dtype", "transposed"), [(torch.float32, False), (torch.float16, False), (torch.bfloat16, True)]
)
def test_mma(run, dtype, transposed):
    a, b = integers(16, dtype), integers(16, dtype)
    row, half = ("t % 16", "t / 16") if transposed else ("t / 16 * 8 + t % 8", "t / 8 % 2")
    body = f"""
        for (int i = t; i < 256; i += 32) s[i] = ((const float*)x)[i];
        __syncwarp();
        u32 a[4], b[4];
        load_matrices(a, s + t % 16 * 8 + t / 16 * 4);
        load_matrices<{int(transposed)}>(b, s + 128 + ({row}) * 8 + {half} * 4);
        float d[8] = {{1, 1, 1, 1, 1, 1, 1, 1}};
        mma<T>(d, a, b[0], b[1]), mma<T>(d + 4, a, b[2], b[3]);"""
    got = run(body + STORE_ACCUMULATORS, torch.cat([a, b.T if transposed else b]), 256, threads=32, shared=1024)
    assert_same(got.view(16, 16), a.float() @ b.float().T + 1)


@pytest.mark.parametrize(("dtype", "a_in_registers"), [("float32", False), ("float16", True), ("bfloat16", False)])
def test_wgmma(run, device, wgmma_wrapper, dtype, a_in_registers):
    a, b = integers(64, getattr(torch, dtype)), integers(16, getattr(torch, dtype))
    wrapper = wgmma_wrapper(dtype, 16, a_in_registers)
    from_registers = "u32 a[4]; load_matrices(a, s + (t / 32 * 16 + t % 16 + t % 32 / 16 * 80) * 4);"
    body = f"""
        for (int i = t; i < 160; i += 128) ((uint4*)s)[i / 2 + i % 2 * 80] = ((const uint4*)x)[i];
        fence_async_proxy(), __syncthreads();
        {from_registers if a_in_registers else "u64 a = matrix_descriptor(s, 1280, 128);"}
        const u64 b = matrix_descriptor(s, 1280, 128) + 64;
        float d[8] = {{5}};
        wgmma_fence(), wgmma(d, a, b, false), wgmma(d, a, b, true), wgmma_commit();
        if (n.count) wgmma_wait<0>();
        for (float& v : d) pin_register(v);
        {STORE_ACCUMULATORS}
        wgmma_wait<0>();"""
    x = torch.cat([a, b]) * (1 + 3 * 2**-13 if dtype == "float32" else 1)  # tensor cores drop these low bits
    expected = 2 * a.float() @ b.float().T
    assert_same(run(body, x, 1024, shared=2560, prelude=wrapper, count=1).view(64, 16), expected)
    if device == "cpu":
        assert run(body, x, 1024, shared=2560, prelude=wrapper, count=0).max() == 5


def test_swizzled_wgmma_with_all_the_shared_memory(run, wgmma_wrapper):
    x = torch.randint(-8, 9, (80, 64)).half()
    body = f"""
        uint4* units = (uint4*)s + 200 * 64;
        for (int i = t; i < 640; i += 128) units[i ^ i / 8 % 8] = ((const uint4*)x)[i];
        fence_async_proxy(), __syncthreads();
        float d[8] = {{}};
        wgmma_fence();
        for (int k = 0; k < 8; k += 2)
          wgmma(d, swizzled_descriptor(units) + k, swizzled_descriptor(units + 512) + k, true);
        wgmma_commit(), wgmma_wait<0>();
        for (float& v : d) pin_register(v);
        {STORE_ACCUMULATORS}"""
    got = run(body, x, 1024, shared=227 * 1024, prelude=wgmma_wrapper("float16", 16))
    assert_same(got.view(64, 16), x[:64].float() @ x[64:].float().T)


def test_wgmma_with_a_transposed_operand(run, wgmma_wrapper):
    """It is 80 columns wide, so it ends inside the second block of 64."""
    a, b = torch.randint(-8, 9, (64, 64)).half(), torch.randint(-8, 9, (2, 64, 64)).half()
    body = """
        uint4* units = (uint4*)s;
        for (int i = t; i < 1536; i += 128) units[i ^ i / 8 % 8] = ((const uint4*)x)[i];
        fence_async_proxy(), __syncthreads();
        float d[40] = {};
        wgmma_fence();
        for (int k = 0; k < 4; ++k)
          wgmma(d, swizzled_descriptor(units) + 2 * k, transposed_descriptor(units + 512, 8192) + 128 * k, true);
        wgmma_commit(), wgmma_wait<0>();
        for (float& v : d) pin_register(v);
        for (int i = 0; i < 40; ++i)
          y[(t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8) * 80 + i / 4 * 8 + t % 4 * 2 + i % 2] = d[i];"""
    wrapper = wgmma_wrapper("float16", 80, b_transposed=True)
    got = run(body, torch.cat([a, *b]), 64 * 80, shared=24 * 1024, prelude=wrapper)
    assert_same(got.view(64, 80), a.float() @ torch.cat([*b], 1)[:, :80].float())
