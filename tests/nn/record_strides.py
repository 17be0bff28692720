"""Prints cuda_strides.json: the strides that PyTorch gives on a GPU. Run it there after a PyTorch release."""

import json

import torch
import torch.nn.functional as F

POOLS = [f"{kind}_pool{rank}d" for kind in ("avg", "max", "adaptive_avg", "adaptive_max") for rank in (1, 2, 3)]


def input_strides(shape, rank):
    """The strides of contiguous, channels-last and sliced tensors of this shape."""
    channel = len(shape) - rank - 1
    moved = [*shape[:channel], *shape[channel + 1 :], shape[channel]]
    wider = [size + 2 for size in shape]
    strides = [
        torch.empty(shape).stride(),
        torch.empty(moved).movedim(-1, channel).stride(),
        torch.empty(wider).stride(),
        torch.empty([size + 2 for size in moved]).movedim(-1, channel).stride(),
        torch.empty(shape[::-1]).stride()[::-1],
        (0, *torch.empty(moved).movedim(-1, channel).stride()[1:]),
    ]
    return list(dict.fromkeys(strides))


def cases():
    for op in POOLS:
        rank = int(op[-2])
        sizes = ((4, [2]), (4, [1]), (1, [2])) if "adaptive" in op else ((4, [2]), (2, [2]), (1, [1]))
        for lead in ([2, 4], [1, 4], [2, 1], [4]):
            for size, args in sizes:
                shape = [*lead, *[size] * rank]
                for strides in input_strides(shape, rank):
                    yield {"op": op, "shape": shape, "strides": strides, "args": args}
    for op in ("conv1d", "conv_transpose1d"):
        for shape in ([2, 4, 5], [1, 4, 1], [2, 4, 1], [2, 1, 5], [4, 5]):
            channels = shape[-2]
            for groups in {1, channels}:
                weight = [4, channels // groups, 3] if op == "conv1d" else [channels, 4 // groups, 3]
                args = [None, 1, 2, 1, groups] if op == "conv1d" else [None, 1, 0, 0, groups]
                for strides in input_strides(shape, 1)[:4]:
                    yield {"op": op, "shape": shape, "strides": strides, "weight": weight, "args": args}
                for strides in input_strides(weight, 1)[1:] if shape == [2, 4, 5] else ():
                    x = {"op": op, "shape": shape, "strides": [20, 5, 1]}
                    yield x | {"weight": weight, "weight_strides": strides, "args": args}


def observed_strides(case, functional, device):
    """The strides of the output, then of the input's gradient."""
    x = torch.zeros(4096, device=device).as_strided(case["shape"], case["strides"]).requires_grad_()
    weight = [torch.zeros(case["weight"], device=device)] if "weight" in case else []
    if "weight_strides" in case:
        weight = [torch.zeros(4096, device=device).as_strided(case["weight"], case["weight_strides"])]
    y = getattr(functional, case["op"])(x, *weight, *case["args"])
    (dx,) = torch.autograd.grad(y, x, torch.zeros_like(y))
    return [list(y.stride()), list(dx.stride())]


if __name__ == "__main__":
    rows = [json.dumps({**case, "expected": observed_strides(case, F, "cuda")}) for case in cases()]
    print("[\n" + ",\n".join(rows) + "\n]")
