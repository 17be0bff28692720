"""What the backward passes need besides kernels, in differentiable torch ops."""

from torch import Tensor

from kgen.ops.pytorch import indices_from_offsets
from kgen.problems import Conv, Layer, Pool, Shape


def fold_padding(layer: Layer, padded: Tensor) -> Tensor:
    """The input's gradient from that of the padded input. F.pad's own backward adds with atomics; this does not."""
    assert isinstance(layer, Conv)
    if layer.padding_mode == "zeros":
        return padded
    left, right = layer.row.padding
    length = padded.shape[2] - left - right
    before, inside, after = padded.split([left, length, right], dim=2)
    dx = padded.new_empty(inside.shape).copy_(inside)
    if layer.padding_mode == "reflect":
        margins = [(1, before.flip(2)), (length - 1 - right, after.flip(2))]
    elif layer.padding_mode == "replicate":
        margins = [(0, before.sum(2, keepdim=True)), (length - 1, after.sum(2, keepdim=True))]
    else:
        margins = [(length - left, before), (0, after)]
    for start, margin in margins:
        dx.narrow(2, start, margin.shape[2]).add_(margin)
    return dx


def gather_winners(layer: Pool, source: Tensor, offsets: Tensor) -> Tensor:
    """For each window of a max pool, the element of `source` at its winning tap."""
    shape: Shape = source.shape
    indices = indices_from_offsets(layer, shape, offsets)
    rows = (*shape[:2], -1)
    picked = source.reshape(rows).gather(2, indices.clamp(min=0).reshape(rows)).view(indices.shape)
    return picked.masked_fill(indices < 0, 0)
