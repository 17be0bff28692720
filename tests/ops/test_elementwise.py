"""Each elementwise op's device code against float64, by the error that `kgen.check.intervals` allows it."""

import math
from dataclasses import dataclass

import pytest
import torch

from kgen.check import intervals
from kgen.check.reference import limits_of
from kgen.generator import Launch, Plan, Schedule
from kgen.generator.sizes import Sizes
from kgen.ops.elementwise import ELEMENTWISE
from kgen.ops.pytorch_elementwise import FUNCTIONS
from kgen.runtime import backend_for

THREADS, RUN = 64, 4
SPECIAL = [0.0, 1e-45, 1e-39, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 65520.0, 2.0**18, 2.0**127, 3.4e38, math.inf, math.nan]
# The float32 numbers that lie nearest to a multiple of pi / 2, small and large.
NEAR_ZEROS = [float.fromhex(text) for text in ("0x1.f9cbe2p+7", "0x1.f9cbe2p+8", "0x1.f37c8ap+95", "0x1.47d0fep+34")]


@dataclass(frozen=True)
class Unused(Sizes):
    unused: int = 0


def arguments(count):
    """Three rows: every pair of special values, then numbers of every size, usual ones, and multiples of pi / 2."""
    special = torch.tensor([sign * value for value in SPECIAL + NEAR_ZEROS for sign in (1, -1)])
    pairs = torch.cartesian_prod(special, special).T
    any_bits = torch.randint(-(2**31), 2**31, (3, count // 4), dtype=torch.int32).view(torch.float32)
    usual = torch.randn(3, count) * 2 ** torch.randint(-3, 6, (3, count))
    turns = (torch.randint(-(2**18), 2**18, (3, count // 8)) >> torch.randint(18, (count // 8,))).double() * math.pi / 2
    return torch.cat([pairs[[0, 1, 0]], any_bits, turns.float(), usual], 1)[:, :count].contiguous()


def run_on_rows(device, statements, args):
    """Each statement sets `r`, a run of results, from the runs `a`, `b` and `c`."""
    count = args.shape[1]
    source = f"""#include "lib/math.cuh"
        struct alignas(8) Sizes {{ int unused; }};
        #define EACH for (int i = 0; i < {RUN}; ++i)
        extern "C" __global__ void apply(const float* x, float* y, const Sizes) {{
          const int first = (blockIdx.x * {THREADS} + threadIdx.x) * {RUN};
          const float *a = x + first, *b = a + {count}, *c = b + {count};
          float r[{RUN}];
          {"".join(f"{text}; EACH y[{row * count} + first + i] = r[i];" for row, text in enumerate(statements))}
        }}"""
    results = torch.empty((len(statements), count), device=device)
    launch = Launch("apply", count // (THREADS * RUN), THREADS)
    backend_for(results.device).bind(Plan(source, Schedule(Unused(), (launch,))))(args.to(device), results)
    return results.cpu()


def scalar_statement(op):
    return f"EACH r[i] = {ELEMENTWISE[op].cuda.format('a[i]', 'b[i]', 'c[i]')}"


def test_every_op_is_within_its_error_for_arguments_of_any_size(device):
    args = arguments(2**14 if device == "cpu" else 2**18)
    results, wrong = run_on_rows(device, [scalar_statement(op) for op in ELEMENTWISE], args), {}
    for (op, row), got in zip(ELEMENTWISE.items(), results, strict=True):
        allowed = intervals.apply(op, *map(intervals.exactly, args[: row.arity]))
        right = limits_of(op, (), allowed, torch.float32).admits(got)
        if not right.all():
            wrong[op] = int((~right).sum()), args[: row.arity, ~right][:, :3].T.tolist(), got[~right][:3].tolist()
    assert not wrong


def test_the_quick_snake_keeps_far_more_bits_than_float16_for_arguments_of_any_size(device):
    args = arguments(2**14 if device == "cpu" else 2**18)
    (got,), x = run_on_rows(device, ["EACH r[i] = a[i] + quick_sine_squared(a[i])"], args), args[0].double()
    finite = x.isfinite()
    assert got[~finite].isnan().all()
    assert ((got - (x + x.sin().square())).abs() <= x.abs() * 2.0**-17)[finite].all()


def test_the_quick_sine_of_a_small_angle_keeps_more_bits_than_float16(device):
    args = (torch.rand(3, 2**12) * 40 - 40).exp2()
    (got,), exact = run_on_rows(device, [scalar_statement("quick_sin")], args), args[0].double().sin()
    assert ((got - exact).abs() <= exact * 2.0**-14).all()


def test_a_power_is_accurate_for_results_of_any_size(device):
    bases = torch.cat([torch.rand(2**14) * 2, (1 + torch.randn(2**14) * 0.01), torch.randn(2**15).mul(20).exp()])
    exponents = (torch.rand(len(bases)) * 290 - 155) / bases.log2()
    args = torch.stack([bases, exponents, bases])
    allowed = limits_of("pow", (), intervals.apply("pow", *map(intervals.exactly, args[:2])), torch.float32)
    assert allowed.admits(run_on_rows(device, [scalar_statement("pow")], args)[0]).all()


def test_the_form_for_arrays_gives_the_same_bits(device):
    ops = [op for op, row in ELEMENTWISE.items() if row.cuda_array]
    on_arrays = [f"EACH r[i] = a[i]; {ELEMENTWISE[op].cuda_array}(r)" for op in ops]
    results = run_on_rows(device, [*on_arrays, *map(scalar_statement, ops)], arguments(2**13))
    torch.testing.assert_close(*results.chunk(2), rtol=0, atol=0, equal_nan=True)


def test_a_sine_reaches_one_and_never_exceeds_it(device):
    middle = torch.tensor(math.pi / 2).view(torch.int32)
    angles = (middle + torch.arange(-(2**13), 2**13, dtype=torch.int32)).view(torch.float32)
    args = torch.stack([angles, angles - math.pi / 2, angles])
    sines, cosines = run_on_rows(device, ["EACH r[i] = wave<SINE>(a[i])", "EACH r[i] = wave<COSINE>(b[i])"], args)
    assert sines.max() == sines[2**13] == cosines.max() == cosines[2**13] == 1


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_an_interval_holds_the_value_of_every_point_in_it(op):
    arity = ELEMENTWISE[op].arity
    drawn = torch.stack([arguments(2**12)[:arity, torch.randperm(2**12)] for _ in range(3)])
    drawn[:, :, ::2] = (drawn[0] + torch.randn(drawn.shape).round(decimals=1))[:, :, ::2]  # narrow ones too
    low, inside, high = drawn.nan_to_num(1, math.inf, -math.inf).sort(0).values
    may_be_nan = torch.rand(low.shape) < 0.1
    inside = inside.masked_fill(may_be_nan & (torch.rand(low.shape) < 0.5), math.nan)
    allowed = intervals.apply(op, *map(intervals.Interval, low, high, may_be_nan))
    assert limits_of(op, (), allowed, torch.float32).admits(FUNCTIONS[op](*inside.double()).float()).all()


@pytest.mark.parametrize("op", [op for op, row in ELEMENTWISE.items() if row.arity > 1])
def test_an_interval_that_is_given_for_every_argument_holds_every_points_value(op):
    low, inside, high = (torch.randn(3, 2**12) * 2 ** torch.randint(-3, 3, (2**12,))).sort(0).values
    arity, interval = ELEMENTWISE[op].arity, intervals.Interval(low, high, low.isnan())
    allowed = limits_of(op, (), intervals.apply(op, *[interval] * arity), torch.float32)
    assert allowed.admits(FUNCTIONS[op](*[inside.double()] * arity).float()).all()


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_the_interval_of_a_point_is_narrow(op):
    args = torch.rand(ELEMENTWISE[op].arity, 1000) * 3 + 0.1
    allowed = intervals.apply(op, *map(intervals.exactly, args))
    assert not allowed.may_be_nan.any()
    absolute = 6e-6 if op in intervals.QUICK_WAVES else 0  # their error is not relative
    torch.testing.assert_close(allowed.low, allowed.high, rtol=2e-6, atol=absolute)


def test_the_quick_sine_of_a_huge_angle_may_be_anything_from_zero_to_one():
    angles = torch.tensor([2.0**19, -1e20, 1.7e38, -3.4e38])
    allowed = limits_of("sine", (), intervals.apply("quick_sin_squared", intervals.exactly(angles)), torch.float32)
    for value, is_right in ((0.0, True), (1.0, True), (1.01, False), (-0.01, False), (math.nan, False)):
        assert allowed.admits(torch.full_like(angles, value)).tolist() == [is_right] * 4


def test_the_quick_sine_may_be_zero_only_near_a_multiple_of_pi():
    """An H100 gives zero for the first three."""
    angles = torch.tensor([122786.015625, 216226.421875, -math.pi, 3.14, 122786.5])
    allowed = limits_of("sine", (), intervals.apply("quick_sin_squared", intervals.exactly(angles)), torch.float32)
    assert allowed.admits(torch.zeros(5)).tolist() == [True, True, True, False, False]
