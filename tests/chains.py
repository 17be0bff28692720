"""Depthwise chains for tests: BigVGAN's activation, and random ones."""

import torch
import torch.nn.functional as F

from kgen.ops import DTYPES, PADDING_MODES, LayerError, make_layer
from kgen.problems import Problem
from tests.expressions import expression, random_expression

SNAKE = "mul x 2; exp a0; mul v0 v1; sin_squared v2; exp a1; add v4 1e-9; reciprocal v5; mul v6 v3; add v0 v7"


def bigvgan_activation(channels, dtype="float32"):
    shared = {"kernel_size": 12, "stride": 2, "padding_mode": "replicate", "shared_filter": True}
    stages = [shared | {"transposed": True, "padding": 5, "crop": 15}, shared | {"padding": (5, 6)}]
    snake = expression(SNAKE, f"c {dtype}", f"c {dtype}").to_json()
    args = {"in_channels": channels, "stages": stages, "expressions": [None, snake, None]}
    return Problem(make_layer("depthwise_chain1d", args), dtype)


def bigvgan_in_pytorch(x, up, down, log_alpha, log_beta, mode="replicate"):
    """As transformers writes it. `mode` is that of the second padding."""
    channels = x.shape[1]
    x = F.pad(x, (5, 5), "replicate")
    x = (2 * F.conv_transpose1d(x, up.expand(channels, -1, -1), stride=2, groups=channels))[..., 15:-15]
    x = x + (1.0 / (log_beta.exp() + 1e-9)) * torch.pow(torch.sin(x * log_alpha.exp()), 2)
    return F.conv1d(F.pad(x, (5, 6), mode), down.expand(channels, -1, -1), stride=2, groups=channels)


def random_stage(random):
    transposed, stride, dilation = (
        random.random() < 0.45,
        random.choice([1, 1, 2, 2, 3, 4]),
        random.choice([1, 1, 1, 2, 3]),
    )
    kernel_size = random.choice([1, 2, 3, 4, 5, 7, 12, 31])
    reach = dilation * (kernel_size - 1)

    def margins():
        return random.choice([0, reach // 2, (reach, 0), (random.randint(0, reach + 3), random.randint(0, reach + 3))])

    return {
        "kernel_size": kernel_size,
        "stride": stride,
        "dilation": dilation,
        "transposed": transposed,
        "padding": margins(),
        "padding_mode": random.choice(PADDING_MODES),
        "crop": margins() if transposed or random.random() < 0.3 else 0,
        "output_padding": random.randrange(max(stride, dilation)) if transposed else 0,
        "bias": random.random() < 0.5,
        "shared_filter": random.random() < 0.4,
    }


def random_chain_call(random):
    """A valid (problem, shape)."""
    while True:
        stages, dtype = (
            [random_stage(random) for _ in range(random.choice([2, 2, 3]))],
            random.choice(("float32", *DTYPES)),
        )
        expressions = [
            random_expression(random, [result], axes=("", "n", "c", "c", "nc")).to_json()
            if random.random() < 0.5
            else None
            for result in ["float32"] * len(stages) + [random.choice((dtype, dtype, *DTYPES))]
        ]
        args = {"in_channels": random.choice([1, 2, 3, 5]), "stages": stages, "expressions": expressions}
        try:
            layer = make_layer("depthwise_chain1d", args | {"input_dtype": random.choice([None] * 6 + [*DTYPES])})
        except LayerError:  # beyond the limits
            continue
        length = layer.least_sizes[0] + random.choice([0, random.randint(1, 40), random.randint(41, 1500)])
        length += -length % random.choice([1, 8])
        return Problem(layer, dtype), (random.randint(1, 3), layer.channels, length)
