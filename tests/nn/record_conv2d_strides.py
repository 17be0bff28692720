"""Prints cuda_conv2d_strides.json: the strides of PyTorch's 2D convolutions and their gradients on a GPU."""

import itertools
import json
import random

import torch

from tests.nn.record_strides import input_strides

FORMATS = (torch.contiguous_format, torch.channels_last)
SAMPLED = 260  # of the plain cases
SHAPES = ([2, 4, 5, 3], [2, 1, 5, 3], [2, 4, 1, 1], [1, 4, 1, 3], [2, 4, 3, 1], [2, 4, 3, 3], [4, 5, 3])


def layer_cases(module, shape, args, **more):
    """The layer with each kind of input and weight."""
    weight = list(getattr(torch.nn, module)(shape[-3], **args, device="meta").weight.shape)
    both = dict.fromkeys(torch.empty(weight, memory_format=each).stride() for each in FORMATS)
    for strides, weight_strides in itertools.product(input_strides(shape, 2), both):
        yield {"module": module, "args": args, "shape": shape, "strides": strides, "w": weight_strides, **more}


def cases():
    plain = []
    filters = ((3, 1), (3, 0), (1, 0))  # sizes and paddings
    for module, shape, outs, (size, padding) in itertools.product(
        ("Conv2d", "ConvTranspose2d"), SHAPES, (4, 1), filters
    ):
        for groups in (1, 4) if shape[-3] == outs == 4 else (1,):
            if module != "Conv2d" or min(shape[-2:]) + 2 * padding >= size:
                args = {"out_channels": outs, "kernel_size": size, "padding": padding, "groups": groups}
                plain += layer_cases(module, shape, args)
    yield from random.Random(0).sample(plain, SAMPLED)
    usual = {"out_channels": 4, "kernel_size": 3, "padding": 1}
    special = [
        *(layer_cases("Conv2d", SHAPES[0], usual | {"padding_mode": mode}) for mode in ("reflect", "replicate")),
        layer_cases("Conv2d", SHAPES[0], usual | {"padding_mode": "circular"}),
        layer_cases("Conv2d", SHAPES[0], usual | {"kernel_size": 2, "padding": "same"}),
        layer_cases("Conv2d", [2, 32, 7, 7], usual | {"out_channels": 32, "groups": 32}, dtype="float16"),
        layer_cases("ConvTranspose2d", SHAPES[0], usual | {"dilation": 2, "output_padding": 1}),
        *(layer_cases(module, SHAPES[0], usual, cudnn=False) for module in ("Conv2d", "ConvTranspose2d")),
        layer_cases("Conv2d", SHAPES[0], usual | {"groups": 4}, cudnn=False),
    ]
    for each in special:
        yield from itertools.islice(each, 4)  # dense in either layout


def observed_strides(case, namespace, device):
    """The output's strides in inference. Then those of dx and dw, for a contiguous, channels-last and expanded dy."""
    dtype = getattr(torch, case.get("dtype", "float32"))

    def zeros(shape, strides):
        return torch.zeros(2**14, dtype=dtype, device=device).as_strided(shape, strides)

    layer = getattr(namespace, case["module"])(case["shape"][-3], **case["args"], device=device, dtype=dtype)
    layer.weight = torch.nn.Parameter(zeros(layer.weight.shape, case["w"]))
    x = zeros(case["shape"], case["strides"]).requires_grad_()
    with torch.backends.cudnn.flags(enabled=case.get("cudnn", True), allow_tf32=False):
        with torch.no_grad():
            found = [layer(x).stride()]
        if "padding_mode" not in case["args"]:  # else PyTorch's own padding gives the gradient
            y = layer(x)
            last = torch.empty(1, *y.shape[-3:], memory_format=torch.channels_last).stride()[-y.dim() :]
            for strides in (torch.empty(y.shape).stride(), last, [0] * y.dim()):
                gradients = torch.autograd.grad(y, [x, layer.weight], zeros(y.shape, strides), retain_graph=True)
                found += [each.stride() for each in gradients]
    return [list(strides) for strides in found]


if __name__ == "__main__":
    rows = ({**case, "expected": observed_strides(case, torch.nn, "cuda")} for case in cases())
    print("[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]")
