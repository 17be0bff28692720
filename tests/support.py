"""What the tests of kernels share: random layers, inputs and configs, and the lists of real layers."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path

from hypothesis import HealthCheck, assume, settings
from hypothesis import strategies as st

from kgen.generator import STRATEGIES, Config, is_legal
from kgen.ops import DTYPES, OPS, PADDING_MODES, AdaptivePool, Pool
from kgen.problems import LAYOUTS, LayerError, Problem, make_layer
from tests.chains import random_chain_call
from tests.expressions import random_fusion

CONV_OPS = tuple(name for name, op in OPS.items() if op.has_weights)
POOL_OPS = tuple(name for name, op in OPS.items() if op.layer_type is Pool)
ADAPTIVE_OPS = tuple(name for name, op in OPS.items() if op.layer_type is AdaptivePool)
SCALE = float(os.environ.get("KGEN_TEST_SCALE", 1))
MOST_FLOPS, MOST_OUTPUTS = 10**8, 300_000  # of a random 2D convolution
ROOT = Path(__file__).parent.parent
EDGE_CASES = json.loads((ROOT / "tests/edge_cases.json").read_bytes())
LISTS = [ROOT / f"benchmarks/workloads/{name}.json" for name in ("headline", "kernelbench", "models", "reported_slow")]
WORKLOADS = [entry for path in LISTS for entry in json.loads(path.read_bytes())]


def examples(count):
    """Seeded settings for `count` examples, times KGEN_TEST_SCALE."""
    return settings(
        max_examples=math.ceil(count * SCALE),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def passes_of(entry, tf32=True):
    """Each distinct (problem, shape) of a listed layer: inference, then training."""
    layer = make_layer(entry["op"], entry["args"])
    problem = Problem(layer, entry["dtype"], entry.get("layout", "contiguous"), tf32)
    shape = (1,) * (layer.rank + 2 - len(entry["input"])) + tuple(entry["input"])
    return list(dict.fromkeys([(problem, shape), *problem.training_passes(shape)]))


def random_conv(random):
    op = random.choice(("conv1d", "conv_transpose1d"))
    kind = random.choice(["dense", "dense", "thin", "depthwise", "ends"])
    groups, group_in, group_out = {
        "dense": (random.choice([1, 1, 1, 2]), random.randint(16, 72), random.randint(16, 72)),
        "thin": (random.randint(1, 4), random.randint(1, 9), random.randint(1, 9)),
        "depthwise": (random.choice([1, 3, 8, 24, 37, 64]), 1, random.choice([1, 1, 1, 2, 3])),
        "ends": (1, *random.sample([random.choice([1, 1, 2, 6]), random.randint(16, 80)], 2)),
    }[kind]
    kernel_size = random.choice([1, 2, 3, 3, 4, 5, 7, 11, 16 if kind == "dense" else 41])
    stride, dilation = random.choice([1, 1, 1, 2, 3, 4, 8]), random.choice([1, 1, 1, 2, 3, 9])
    reach = dilation * (kernel_size - 1)
    args = {
        "in_channels": groups * group_in,
        "out_channels": groups * group_out,
        "kernel_size": kernel_size,
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "bias": random.random() < 0.5,
        "padding": random.choice([0, reach // 2, random.randint(0, reach + 3)]),
    }
    if random.random() < 0.25:  # causal, or any other uneven padding or crop
        args["padding"] = [
            random.choice([(reach, 0), (0, reach), (random.randint(0, reach + 3), random.randint(0, 5))])
        ]
    if op == "conv_transpose1d":
        args["output_padding"] = random.randrange(max(stride, dilation))
    else:
        args["padding_mode"] = random.choice(("zeros", "zeros", *PADDING_MODES))
        if stride == 1 and random.random() < 0.2:
            args["padding"] = "same"
    length = random.choice([random.randint(1, 12), random.randint(13, 300), 8 * random.randint(1, 40)])
    if op == "conv1d" and random.random() < 0.7:
        length += reach
    return make_layer(op, args), (random.randint(1, 3), args["in_channels"], length)


def random_conv2d(random):
    """Half of the layers have a geometry that models use, and the others have any, different on each axis."""
    op = random.choice(("conv2d", "conv2d", "conv_transpose2d"))
    kind = random.choice(["dense", "dense", "thin", "depthwise", "depthwise", "ends"])

    def many():
        return random.choice([random.randint(16, 72), 8 * random.randint(2, 9), 64])

    groups, group_in, group_out = {
        "dense": (random.choice([1, 1, 1, 2]), many(), many()),
        "thin": (random.choice([1, 2, 3, 8]), *random.choice([random.choices(range(1, 10), k=2), (4, 4), (8, 8)])),
        "depthwise": (random.choice([1, 3, 8, 24, 37, 64]), 1, random.choice([1, 1, 1, 2, 3])),
        "ends": (1, *random.sample([random.choice([1, 1, 2, 3, 3, 6]), many()], 2)),
    }[kind]
    if random.random() < 0.5:
        large = [(5, 1), (7, 1), (7, 2), (13, 1), (31, 1)] if kind == "depthwise" else [(7, 2), (16, 16)]
        size, stride = random.choice([(1, 1), (1, 2), (3, 1), (3, 1), (3, 1), (3, 2), (2, 2), (4, 2), (4, 4), *large])
        axes = [(size, stride, 1, (size - stride + 1) // 2)] * 2
    else:
        axes = [_random_axis(random) for _ in range(2)]
    args = dict(zip(("kernel_size", "stride", "dilation", "padding"), zip(*axes, strict=True), strict=True))
    args |= {"in_channels": groups * group_in, "out_channels": groups * group_out, "groups": groups}
    args["bias"] = random.random() < 0.5
    if op == "conv_transpose2d":
        args["output_padding"] = [random.randrange(max(stride, dilation)) for _, stride, dilation, _ in axes]
    else:
        args["padding_mode"] = random.choice(("zeros",) * 4 + PADDING_MODES)
    layer = make_layer(op, args)
    sizes = [
        random.choice([random.randint(1, 7), random.randint(8, most), 8 * random.randint(1, 4)]) for most in (40, 75)
    ]
    if op == "conv2d":
        sizes = [size + (least - 1) * (size < least) for size, least in zip(sizes, layer.least_sizes, strict=True)]
    return layer, (random.randint(1, 3), args["in_channels"], *sizes)


def _random_axis(random):
    """Its kernel size, stride, dilation and padding."""
    size, stride = random.choice([1, 1, 2, 3, 3, 4, 5, 9]), random.choice([1, 1, 1, 2, 2, 3, 5])
    dilation = random.choice([1, 1, 1, 2, 3])
    reach = dilation * (size - 1)
    uneven = (random.randint(0, reach + 2), random.randint(0, reach + 2))
    return size, stride, dilation, random.choice([0, reach // 2, reach // 2, random.randint(0, reach + 2), uneven])


def random_pool(random):
    op = random.choice(POOL_OPS)
    rank = OPS[op].rank
    sizes = [random.choice([random.randint(1, 9), random.randint(1, (700, 45, 14)[rank - 1])]) for _ in range(rank)]
    kernel_size = [random.choice([1, 2, 2, 3, 3, 4, random.randint(1, (40, 11, 5)[rank - 1])]) for _ in range(rank)]
    if random.random() < 0.15:
        sizes = [kernel + random.choice([0, 0, 1]) for kernel in kernel_size]
    args = {
        "kernel_size": kernel_size,
        "stride": [random.choice([1, 1, 2, 3, kernel]) for kernel in kernel_size],
        "padding": [random.choice([0, random.randint(0, kernel // 2)]) for kernel in kernel_size],
        "ceil_mode": random.random() < 0.3,
    }
    if OPS[op].kind == "max_pool":
        args["dilation"] = [random.choice([1, 1, 1, 2, 3]) for _ in range(rank)]
        args["return_indices"] = random.random() < 0.3
    else:
        args["count_include_pad"] = random.random() < 0.5
        if rank > 1 and random.random() < 0.2:
            args["divisor_override"] = random.choice([1, 3, -2])
    return make_layer(op, args), (random.randint(1, 3), random.choice([1, 2, 3, 8, 13, 16]), *sizes)


def random_overlapping_gradient(random, fused=False):
    """Of a 2D max pool whose windows are several strides long."""
    kernel_size = [random.choice([2, 5, 5, 9, 13, 17]) for _ in range(2)]
    args = {
        "kernel_size": kernel_size,
        "stride": [random.choice([1, 1, 1, 2, 3]) for _ in range(2)],
        "padding": [random.choice([0, kernel // 2, random.randint(0, kernel // 2)]) for kernel in kernel_size],
        "ceil_mode": random.random() < 0.3,
    }
    layer = make_layer("max_pool2d", args)
    sizes = [least + random.choice([random.randint(0, 20), random.randint(0, 150)]) for least in layer.least_sizes]
    sizes[1] += -sizes[1] % random.choice([1, 4])
    problem = Problem(layer, random.choice(DTYPES), random.choice(LAYOUTS), pass_="grad_input")
    problem = replace(problem, fusion=random_fusion(random, problem)) if fused else problem
    return problem, (random.randint(1, 2), random.choice([1, 3, 13]), *sizes)


def random_adaptive_pool(random):
    """Its windows are whole planes, whole rows, even, overlapping, or smaller than one input."""
    op = random.choice(ADAPTIVE_OPS)
    rank = OPS[op].rank
    sizes = [random.choice([random.randint(1, 9), random.randint(1, (3000, 70, 18)[rank - 1])]) for _ in range(rank)]
    outputs = [
        random.choice([1, 2, 3, 7, random.randint(1, min(size, 40) + 5), None if rank > 1 else 1]) for size in sizes
    ]
    if random.random() < 0.4:
        kept = random.choice([0, 0, rank - 1])
        outputs = [None] * kept + [1] * (rank - kept)
    if random.random() < 0.3:
        sizes[-1] = 8 * random.randint(1, 6)
    args = {"output_size": outputs}
    if "return_indices" in OPS[op].arguments:
        args["return_indices"] = random.random() < 0.5
    return make_layer(op, args), (random.randint(1, 3), random.choice([1, 2, 3, 8, 13, 16, 40]), *sizes)


def random_adaptive_call(random, fused=False):
    layer, shape = random_adaptive_pool(random)
    problem = Problem(layer, random.choice(DTYPES), random.choice(LAYOUTS))
    problem, shape = random.choice([(problem, shape), *problem.training_passes(shape)])
    return replace(problem, fusion=random_fusion(random, problem)) if fused else problem, shape


def random_call(random):
    """A valid (problem, shape) of any op but a 2D convolution or an adaptive pool, and any dtype, layout and pass."""
    while True:
        layer, shape = random.choice([random_conv, random_pool])(random)
        try:
            layer.output_shape(shape)
        except LayerError:
            continue
        tf32 = layer.op in CONV_OPS and random.random() < 0.6
        problem = Problem(layer, random.choice(("float32", *DTYPES)), random.choice(LAYOUTS), tf32)
        return random.choice([(problem, shape), *problem.training_passes(shape)])


def random_planar_call(random, fused=False):
    """Any pass of a 2D convolution that is small enough to emulate. It has any mix of layouts, but mostly one."""
    while True:
        layer, shape = random_conv2d(random)
        try:
            if layer.flops(shape) > MOST_FLOPS or math.prod(layer.output_shape(shape)) > MOST_OUTPUTS:
                continue
        except LayerError:
            continue
        problem = Problem(layer, random.choice(DTYPES), random.choice(LAYOUTS), random.random() < 0.6)
        problem, shape = random.choice(problem.training_passes(shape))
        names = ("output_layout", "weight_layout")
        problem = replace(problem, **{name: random.choice([problem.layout, *LAYOUTS]) for name in names})
        return replace(problem, fusion=random_fusion(random, problem)) if fused else problem, shape


def random_fused_call(random):
    """Any pass of `random_call`'s ops, with any fusion that it takes. A convolution has either output layout."""
    problem, shape = random_call(random)
    layout = random.choice([problem.layout, *LAYOUTS])
    return replace(problem, output_layout=layout, fusion=random_fusion(random, problem)), shape


def random_case(random, strategy, target, fused=None, planar=None):
    """A (problem, config, shape) that `strategy` serves: one of its guesses, with some knobs moved anywhere legal.

    Unless `fused` says otherwise, half of the problems are fused, if the strategy fuses. Unless `planar` does,
    half of those drawn are 2D convolutions, if the strategy serves any.
    """
    kind = STRATEGIES[strategy]
    fused = kind.fuses and random.random() < 0.5 if fused is None else fused
    draw = random_chain_call if strategy == "depthwise_chain" else random_fused_call if fused else random_call
    for _ in range(2000):
        if kind.planar and (random.random() < 0.5 if planar is None else planar):
            problem, shape = random_planar_call(random, fused)
        elif strategy in ("pool_grad_scatter", "pool_grad_separable"):
            problem, shape = random_overlapping_gradient(random, fused)
        elif strategy.startswith("adaptive"):
            problem, shape = random_adaptive_call(random, fused)
        else:
            problem, shape = draw(random)
            if kind.fuses and not fused and problem.pass_ != "grad_weight" and random.random() < 0.3:
                problem = replace(problem, output_layout="channels_last")
        space = kind.space(problem, target)
        guesses = (
            [kind(problem, target, knobs).config for knobs in kind.guesses(problem, target, shape)] if space else []
        )
        legal = [config for config in guesses if is_legal(problem, config, target)]
        if not legal:
            continue
        knobs = dict(random.choice(legal).knobs)
        for name in random.sample(sorted(space), random.randint(0, len(space))):
            moved = knobs | {name: random.choice(space[name])}
            if is_legal(problem, Config.of(strategy, moved), target):
                knobs = moved
        return problem, Config.of(strategy, knobs, exact=random.random() < 0.25), shape
    return None


@st.composite
def cases(draw, strategy, target, fused=None, planar=None):
    case = random_case(draw(st.randoms(use_true_random=True)), strategy, target, fused, planar)
    assume(case)
    return case


def placements():
    """Options of `kgen.check.checker.check`: where the operands lie in memory. Often only the first is misaligned."""
    misalign = (
        st.just(0)
        | st.integers(1, 7).map(lambda shift: [shift] + [0] * 40)
        | st.lists(st.integers(0, 7), min_size=5, max_size=5)
    )
    rarely = st.sampled_from([False, False, False, True])
    return st.fixed_dictionaries({"misalign": misalign, "sliced": rarely, "expanded": rarely})
