"""Computes the mean and variance of rows from plain sums, which take fewer instructions than Welford's method.

Sums of squares lose precision where the mean is far from zero, so they are taken around the mean of a row's first
1/128. The square of that mean's distance from the true one is at most 128 variances. The result therefore loses at
most 7 of float32's 24 bits, which is why this is only for layers whose output has 11 bits or fewer.
"""

from functools import partial

from torch.fx import Node

from kgen.compile import sites
from kgen.compile.nodes import arguments_of, aten, constant_size, dtype_name, emit, example_shape, fake

SAMPLE_SHARE = 128


def sum_moments(node: Node) -> None:
    """Rewrites a float32 `var_mean` along rows of a fixed length, and leaves any other node as it is."""
    if node.target is not aten.var_mean.correction:
        return
    given, rows = arguments_of(node), node.all_input_nodes[0]
    shape, length = example_shape(fake(rows).shape), constant_size(fake(rows).shape[-1])
    dims = [dim % len(shape) for dim in given["dim"] or ()]
    is_along_rows = [dim for dim in dims if shape[dim] > 1] == [len(shape) - 1]
    correction = 1 if given["correction"] is None else given["correction"]
    if not (length and is_along_rows and given["keepdim"] and dtype_name(rows) == "float32" and correction in (0, 1)):
        return
    op = partial(emit, node)
    sample = op(aten.slice.Tensor, rows, -1, 0, -(-length // SAMPLE_SHARE))
    centre = op(aten.mean.dim, sample, dims, True)
    offsets = op(aten.sub.Tensor, rows, centre)
    total = op(aten.sum.dim_IntList, offsets, dims, True)
    squares = op(aten.sum.dim_IntList, op(aten.mul.Tensor, offsets, offsets), dims, True)
    shift = op(aten.div.Tensor, total, length)
    spread = op(aten.clamp_min.default, op(aten.sub.Tensor, squares, op(aten.mul.Tensor, total, shift)), 0)
    results = op(aten.div.Tensor, spread, length - correction), op(aten.add.Tensor, centre, shift)
    for index, item in sites.items(node).items():
        sites.replace(item, results[index])
