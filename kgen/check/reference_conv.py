"""Both convolutions and their gradients, from the definition, as float64 matrix products.

Tap k joins position t of the short side to position t * stride + k * dilation - padding of the long side. The long
side is a conv1d's input and a conv_transpose1d's output. cuDNN is not used: it has no fast float64 path.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kgen.check.pieces import Piece, Widen, blocks
from kgen.ops import RowConv
from kgen.problems import Conv, Problem, Shape

WINDOW_SHARE = 6  # windows, with an element for each tap, have few temporaries and so may be larger than a piece


def pieces(
    problem: Problem, shape: Shape, tensors: Mapping[str, Tensor], elements: int, widen: Widen
) -> Iterator[Piece]:
    assert isinstance(problem.layer, Conv)
    layer = problem.layer.row
    short_channels, group_long, taps = layer.weight_shape
    long_channels = layer.groups * group_long
    # Of the short side, over all batch items: as many as the windows allow, and as many as a piece does.
    windows = max(WINDOW_SHARE * elements // (long_channels * taps), 1)
    plain = elements // max(short_channels, long_channels * layer.stride)
    positions = min(windows, plain)
    if problem.pass_ == "grad_weight":
        yield from _parameter_gradients(layer, tensors, positions, widen)
        return
    name, source = ("y", tensors["x"]) if problem.pass_ == "forward" else ("dx", tensors["dy"])
    spreads = layer.transposed == (problem.pass_ == "forward")
    weight = widen(tensors["w"]).reshape(layer.groups, -1, group_long * taps)
    batch, _, length = tensors[name].shape
    most = min(plain * layer.stride, windows * length) if spreads else positions
    for items, span in blocks(batch, length, most):
        if spreads:
            value = _spread(layer, source[items], weight, span, windows, widen)
        else:
            value = torch.einsum("gor,ngrt->ngot", weight, _windows(layer, source[items], span, widen)).flatten(1, 2)
        if "bias" in tensors:
            value = value + widen(tensors["bias"])[:, None]
        yield Piece(name, (items, slice(0, None), span), value)


def _parameter_gradients(
    layer: RowConv, tensors: Mapping[str, Tensor], positions: int, widen: Widen
) -> Iterator[Piece]:
    x, dy = tensors["x"], tensors["dy"]
    short, long = (x, dy) if layer.transposed else (dy, x)
    total = torch.zeros(layer.weight_shape, dtype=torch.float64, device=x.device)
    for items, span in blocks(len(short), short.shape[2], positions):
        grouped = widen(short[items, :, span]).unflatten(1, (layer.groups, -1))
        total += torch.einsum("ngot,ngrt->gor", grouped, _windows(layer, long[items], span, widen)).reshape(total.shape)
    yield Piece("dw", (), total)
    if "dbias" in tensors:
        parts = blocks(len(dy), dy.shape[2], positions * layer.stride if layer.transposed else positions)
        yield Piece("dbias", (), torch.stack([widen(dy[items, :, span]).sum((0, 2)) for items, span in parts]).sum(0))


def _reach(layer: RowConv, span: slice, device: torch.device) -> Tensor:
    """The long side's position for each tap and each short position in `span`."""
    starts = torch.arange(span.start, span.stop, device=device) * layer.stride - layer.padding[0]
    return (torch.arange(layer.kernel_size, device=device)[:, None] * layer.dilation + starts).flatten()


def _windows(layer: RowConv, long: Tensor, span: slice, widen: Widen) -> Tensor:
    """What each short position in `span` reads: (batch, group, channel and tap, position)."""
    at, length = _reach(layer, span, long.device), long.shape[2]
    if layer.padding_mode == "circular":
        at = at % length
    elif layer.padding_mode == "reflect":
        at = length - 1 - (length - 1 - at.abs()).abs()
    inside = at.clamp(0, length - 1)
    values = long.gather(2, inside.expand(*long.shape[:2], -1))
    if layer.padding_mode == "zeros":
        values.masked_fill_(at != inside, 0)
    return widen(values).reshape(len(long), layer.groups, -1, span.stop - span.start)


def _spread(layer: RowConv, short: Tensor, weight: Tensor, span: slice, windows: int, widen: Widen) -> Tensor:
    """The long side's positions in `span`, summed from the short positions that reach them, `windows` at a time."""
    width, channels = span.stop - span.start, layer.groups * layer.weight_shape[1]
    # One spare position at each end takes what falls outside the span.
    total = torch.zeros((len(short), channels, width + 2), dtype=torch.float64, device=short.device)
    first = max((span.start + layer.padding[0] - layer.window) // layer.stride + 1, 0)
    stop = min((span.stop - 1 + layer.padding[0]) // layer.stride + 1, short.shape[2])
    step = max(windows // len(short), 1)
    for start in range(first, stop, step):
        part = slice(start, min(start + step, stop))
        grouped = widen(short[:, :, part]).unflatten(1, (layer.groups, -1))
        products = torch.einsum("gor,ngot->ngrt", weight, grouped).reshape(len(short), channels, -1)
        at = (_reach(layer, part, short.device) - span.start + 1).clamp(0, width + 1)
        total.scatter_add_(2, at.expand_as(products), products)
    return total[:, :, 1:-1]
