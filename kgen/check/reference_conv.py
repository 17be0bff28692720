"""Both convolutions and their gradients, from the definition, as float64 matrix products.

Tap k joins position t of the short side to position t * stride + k * dilation - padding of the long side. The long
side is a conv1d's input and a conv_transpose1d's output. cuDNN is not used: it has no fast float64 path.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kgen.check.intervals import FLOAT32_MAX, FLOAT32_TINY, Interval
from kgen.check.pieces import Index, Piece, Widen, blocks
from kgen.check.reference import ADDITION, SPARE_ADDITIONS, Limits, Reference, limits_of, within
from kgen.ops import RowConv
from kgen.problems import Conv

WINDOW_SHARE = 6  # windows, with an element for each tap, have few temporaries and so may be larger than a piece

TF32_PRODUCT = 2.0**-10  # two operands, each rounded to 11 bits
FLOAT32_PRODUCT = 2.0**-20  # three TF32 products may stand for one, and leave out the smallest part
LARGEST_EXACT_INPUT = 32  # whole numbers up to this give products and sums that float32 holds exactly


class ConvReference(Reference):
    @property
    def layer(self) -> RowConv:
        assert isinstance(self.problem.layer, Conv)
        return self.problem.layer.row

    @property
    def special_input(self) -> str | None:
        """In a weight gradient, the padded side: an infinity times the other side's padding has no agreed value."""
        return "dy" if self.problem.pass_ == "grad_weight" and self.layer.transposed else None

    def limits(self, integers: bool, for_pytorch: bool = False) -> Iterator[Limits]:
        written = self.names(written=True)
        for name, index, sums in self._sums(integers, for_pytorch):
            if name == written[0]:
                yield from self.after_epilogue(index, sums)
            elif name in written:
                yield limits_of(name, index, sums, self.tensors[name].dtype)

    def _sums(self, integers: bool, for_pytorch: bool) -> Iterator[tuple[str, Index, Interval]]:
        """The range of each float32 sum, with its bias."""
        problem, layer, tensors = self.problem, self.layer, dict(self.tensors)
        source, radius = self.names(written=False)[0], None
        if problem.fusion.prologue or problem.fusion.input_dtype:
            tensors[source], radius = self._after_prologue(tensors[source])
            whole = tensors[source].round().clamp_(-LARGEST_EXACT_INPUT, LARGEST_EXACT_INPUT)
            integers = integers and not radius.any() and whole.equal(tensors[source])
        terms = {
            "forward": layer.group_in * layer.kernel_size,
            "grad_input": layer.group_out * layer.kernel_size,
            "grad_weight": self.shape[0] * max(self.shape[2], layer.output_length(self.shape[2])),
        }[problem.pass_]
        product = TF32_PRODUCT if problem.tf32 else FLOAT32_PRODUCT if problem.dtype == "float32" else 0.0
        share = 0.0 if integers else product * (1 + for_pytorch) + (terms + SPARE_ADDITIONS) * ADDITION
        for name, index, sums in ranges(layer, problem.pass_, tensors, radius, share, self.piece_elements):
            yield name, index, self._widened_for_pytorch(sums) if for_pytorch else sums

    def _after_prologue(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and the radius of each element that the layer reads."""
        centre, radius = (source.new_empty(source.shape, dtype=torch.float32) for _ in range(2))
        for items, span in blocks(len(source), source.shape[2], self.piece_elements // source.shape[1]):
            index = (items, slice(0, None), span)
            centre[index], radius[index] = self.after_prologue(index).centre_and_radius()
        return centre, radius

    def _widened_for_pytorch(self, sums: Interval) -> Interval:
        """cuDNN rounds before it adds the bias, and its FFT and Winograd errors follow a whole tile's largest value.

        Those algorithms also spread a NaN, which a prologue may make, over its tile.
        """
        largest = [sums.high, sums.low, *([self.tensors["bias"]] if "bias" in self.tensors else [])]
        scale = max(tensor.abs().nan_to_num(0, 0).max().item() for tensor in largest)
        error = scale * max(2 * self.last_place, TF32_PRODUCT if self.problem.tf32 else 2.0**-16)
        stored = Interval(sums.low - error, sums.high + error, sums.may_be_nan).with_nan_spread()
        return stored.hull(stored.rounded(getattr(torch, self.problem.dtype)))


def ranges(
    layer: RowConv, pass_: str, tensors: Mapping[str, Tensor], radius: Tensor | None, share: float, elements: int
) -> Iterator[tuple[str, Index, Interval]]:
    """The range of each sum, if its error is at most `share` of the same sum over absolute values.

    The pass's first input is known only to within `radius`, if that is given.
    """
    values = pieces(layer, pass_, tensors, elements, Tensor.double)
    if not share:
        yield from ((piece.output, piece.index, within(piece.value, None)) for piece in values)
        return
    if radius is not None:
        # An infinity or a NaN that is certain shows in the value. One that is not leaves the sum open.
        source = "dy" if pass_ == "grad_input" else "x"
        size = tensors[source].abs().nan_to_num_(0, 0).add_(radius).add_(radius, alpha=1 / share)
        tensors = {**tensors, source: size.add_(FLOAT32_TINY / share)}
    magnitudes = pieces(layer, pass_, tensors, elements, lambda tensor: tensor.abs().double())
    for piece, magnitude in zip(values, magnitudes, strict=True):
        sums = within(piece.value, magnitude.value * share)
        if radius is not None:
            sums = sums.open_where(~(magnitude.value < FLOAT32_MAX / 2))
        yield piece.output, piece.index, sums


def pieces(layer: RowConv, pass_: str, tensors: Mapping[str, Tensor], elements: int, widen: Widen) -> Iterator[Piece]:
    short_channels, group_long, taps = layer.weight_shape
    long_channels = layer.groups * group_long
    # Of the short side, over all batch items: as many as the windows allow, and as many as a piece does.
    windows = max(WINDOW_SHARE * elements // (long_channels * taps), 1)
    plain = elements // max(short_channels, long_channels * layer.stride)
    positions = min(windows, plain)
    if pass_ == "grad_weight":
        yield from _parameter_gradients(layer, tensors, positions, widen)
        return
    name, source = ("y", tensors["x"]) if pass_ == "forward" else ("dx", tensors["dy"])
    spreads = layer.transposed == (pass_ == "forward")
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
