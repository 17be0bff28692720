"""kgen's descriptions against PyTorch itself."""

import random
import warnings

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from kgen.ops import PADDING_MODES
from kgen.problems import LAYOUTS, OPS, LayerError, Problem, dense_strides, make_layer
from tests.support import CONV_OPS, examples, random_call, random_planar_call


def mostly(low, high):
    """Now and then just below the range."""
    return st.sampled_from([*range(low, high + 1)] * 6 + [low - 1])


@st.composite
def cases(draw, op):
    rank = int(op[-2])

    def axes(low, high):
        return mostly(low, high) | st.tuples(*[mostly(low, high)] * rank)

    values = {
        "in_channels": st.sampled_from([2, 4]),
        "out_channels": st.sampled_from([2, 3, 4, 6]),
        "kernel_size": axes(1, 4),
        "stride": axes(1, 3),
        "padding": axes(0, 3) | st.sampled_from(["same", "valid"]) if OPS[op].kind == "conv" else axes(0, 2),
        "dilation": axes(1, 3),
        "groups": st.sampled_from([1, 2]),
        "padding_mode": st.sampled_from(PADDING_MODES if OPS[op].kind == "conv" else ["zeros"] * 9 + ["reflect"]),
        "output_padding": axes(0, 2),
        "output_size": axes(1, 9) | st.tuples(*[st.sampled_from([2, 3, None] if rank > 1 else [2])] * rank),
        "divisor_override": st.sampled_from([None, 3, -2, 0]),
    }
    names = {name: values.get(name, st.booleans()) for name in OPS[op].arguments}
    required = {name: names.pop(name) for name in OPS[op].required}
    args = draw(st.fixed_dictionaries(required, optional=names))
    return args, (draw(st.integers(1, 2)), args.get("in_channels", 2), *draw(st.tuples(*[mostly(1, 8)] * rank)))


def torch_module(op, args):
    name = op.title().replace("_", "")
    return getattr(torch.nn, name[:-1] + "d")(**args)


def torch_shape(op, args, shape):
    try:
        with warnings.catch_warnings(action="ignore"):
            result = torch_module(op, args)(torch.zeros(shape))
    except (RuntimeError, ValueError, IndexError, ZeroDivisionError):
        return None
    result = result[0] if isinstance(result, tuple) else result
    return tuple(result.shape) if result.numel() else None


def per_axis(value):
    return value if isinstance(value, tuple) else (value,)


def kgen_shape(op, args, shape):
    try:
        return make_layer(op, args).output_shape(shape)
    except LayerError:
        return None


@pytest.mark.parametrize("op", OPS)
@examples(60)
@given(data=st.data())
def test_gives_pytorchs_output_shape_and_rejects_what_it_rejects(op, data):
    args, shape = data.draw(cases(op))
    # PyTorch lets these through by accident, and kgen leaves them to it.
    assume(args.get("padding_mode", "zeros") == "zeros" or -1 not in per_axis(args.get("padding")))
    assume(OPS[op].kind != "conv_transpose" or 0 not in per_axis(args.get("dilation")))
    assume(not OPS[op].kind.startswith("adaptive") or 0 not in shape)  # the mean of nothing is NaN
    assert kgen_shape(op, args, shape) == torch_shape(op, args, shape)


@pytest.mark.parametrize("op", OPS)
@examples(15)
@given(data=st.data())
def test_arguments_and_json_round_trip(op, data):
    args, shape = data.draw(cases(op).filter(lambda case: kgen_shape(op, *case)))
    layer = make_layer(op, args)
    assert make_layer(op, layer.args()) == layer
    if op in CONV_OPS:
        assert layer.weight_shape == torch_module(op, args).weight.shape
    for problem, _ in Problem(layer, "float32", "channels_last", tf32=True).training_passes(shape):
        assert Problem.from_json(problem.to_json()) == problem


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5), (2, 3, 4, 5, 6)])
def test_dense_strides(shape, layout):
    x = torch.empty(shape)
    if layout == "channels_last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert dense_strides(shape, layout) == x.stride()


@pytest.mark.parametrize("op", CONV_OPS)
def test_work_is_what_pytorch_counts(op):
    from torch.utils.flop_counter import FlopCounterMode

    args = {"in_channels": 4, "out_channels": 6, "kernel_size": 3, "stride": 2, "groups": 2}
    module, x = torch_module(op, args), torch.zeros(2, 4, *(11, 8)[: OPS[op].rank])
    with FlopCounterMode(display=False) as counter:
        y = module(x)
    problem = Problem(make_layer(op, args))
    assert problem.flops(x.shape) == counter.get_total_flops()
    assert problem.nbytes(x.shape) == sum(tensor.nbytes for tensor in (x, y, *module.parameters()))


@pytest.mark.parametrize(
    ("dtype", "groups", "expected"), [("float32", 1, True), ("float32", 4, False), ("float16", 1, False)]
)
def test_tf32_is_kept_only_where_it_applies(dtype, groups, expected):
    layer = make_layer("conv1d", {"in_channels": 4, "out_channels": 4, "kernel_size": 3, "groups": groups})
    assert Problem(layer, dtype, tf32=True).tf32 is expected


def test_a_layer_takes_its_least_typical_and_reduced_sizes():
    rng = random.Random(0)
    for draw in [random_call, random_call, random_planar_call] * 150:
        problem, shape = draw(rng)
        layer = problem.layer
        for each in [(*shape[:2], *layer.least_sizes), layer.reduced_shape(shape, True, 1e8), *layer.typical_shapes()]:
            assert min(layer.output_shape(each)) > 0
        if layer.op in CONV_OPS:
            with pytest.raises(LayerError):
                layer.output_shape((*shape[:2], layer.least_sizes[0] - 1, *layer.least_sizes[1:]))
