"""Both convolutions and their gradients, from the definition, as float64 matrix products.

Along each axis, tap k joins position t of the short side to position t * stride + k * dilation - padding of the long
side. The long side is a convolution's input and a transposed convolution's output. cuDNN is not used: it has no fast
float64 path.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kgen.check.intervals import FLOAT32_MAX, FLOAT32_TINY, Interval
from kgen.check.pieces import Index, Piece, Widen, boxes
from kgen.check.reference import ADDITION, SPARE_ADDITIONS, Limits, Reference, limits_of, within
from kgen.ops import Axis, RowConv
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
        out_shape = problem.layer.output_shape(self.shape)
        terms = {
            "forward": layer.group_in * layer.kernel_area,
            "grad_input": layer.group_out * layer.kernel_area,
            "grad_weight": self.shape[0] * max(math.prod(self.shape[2:]), math.prod(out_shape[2:])),
        }[problem.pass_]
        product = TF32_PRODUCT if problem.tf32 else FLOAT32_PRODUCT if problem.dtype == "float32" else 0.0
        share = 0.0 if integers else product * (1 + for_pytorch) + (terms + SPARE_ADDITIONS) * ADDITION
        for name, index, sums in ranges(layer, problem.pass_, tensors, radius, share, self.piece_elements):
            yield name, index, self._widened_for_pytorch(sums) if for_pytorch else sums

    def _after_prologue(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and the radius of each element that the layer reads."""
        centre, radius = (source.new_empty(source.shape, dtype=torch.float32) for _ in range(2))
        for index in _parts(source, self.piece_elements // source.shape[1]):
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
    long_channels, strides = layer.groups * group_long, layer.vertical.stride * layer.stride
    # Of the short side, over all batch items: as many as the windows allow, and as many as a piece does.
    windows = max(WINDOW_SHARE * elements // (long_channels * taps), 1)
    plain = elements // max(short_channels, long_channels * strides)
    positions = min(windows, plain)
    if pass_ == "grad_weight":
        yield from _parameter_gradients(layer, tensors, positions, widen)
        return
    name, source = ("y", tensors["x"]) if pass_ == "forward" else ("dx", tensors["dy"])
    spreads = layer.transposed == (pass_ == "forward")
    weight = widen(tensors["w"]).reshape(layer.groups, -1, group_long * taps)
    most = min(plain * strides, windows * math.prod(tensors[name].shape[2:])) if spreads else positions
    for index in _parts(tensors[name], most):
        items, box = source[index[0]], index[2:]
        if spreads:
            value = _spread(layer, items, weight, box, windows, widen)
        else:
            value = torch.einsum("gor,ngrt->ngot", weight, _windows(layer, items, box, widen)).flatten(1, 2)
        if "bias" in tensors:
            value = value + widen(tensors["bias"])[:, None]
        yield Piece(name, index, value.unflatten(2, _sizes(box)))


def _parts(tensor: Tensor, positions: int) -> Iterator[Index]:
    """Covers the tensor with parts that have all its channels, and at most that many positions."""
    spans = tuple(slice(0, size) for size in (len(tensor), *tensor.shape[2:]))
    return ((items, slice(0, None), *box) for items, *box in boxes(spans, positions))


def _sizes(box: Index) -> list[int]:
    return [span.stop - span.start for span in box]


def _axes(layer: RowConv, box: Index) -> Sequence[Axis]:
    return (layer.vertical, layer)[-len(box) :]


def _grouped(layer: RowConv, part: Tensor, widen: Widen) -> Tensor:
    """As (batch, group, channel, position)."""
    return widen(part).flatten(2).unflatten(1, (layer.groups, -1))


def _parameter_gradients(
    layer: RowConv, tensors: Mapping[str, Tensor], positions: int, widen: Widen
) -> Iterator[Piece]:
    x, dy = tensors["x"], tensors["dy"]
    short, long = (x, dy) if layer.transposed else (dy, x)
    filter_sizes = (layer.vertical.kernel_size, layer.kernel_size)[2 - x.dim() :]
    total = torch.zeros((*layer.weight_channels, *filter_sizes), dtype=torch.float64, device=x.device)
    for index in _parts(short, positions):
        windows = _windows(layer, long[index[0]], index[2:], widen)
        total += torch.einsum("ngot,ngrt->gor", _grouped(layer, short[index], widen), windows).reshape(total.shape)
    yield Piece("dw", (), total)
    if "dbias" in tensors:
        parts = _parts(dy, positions * layer.vertical.stride * layer.stride if layer.transposed else positions)
        yield Piece("dbias", (), torch.stack([widen(dy[index]).flatten(2).sum((0, 2)) for index in parts]).sum(0))


def _reach(layer: RowConv, box: Index, part: Index, mode: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each tap and each short position in `box`: where it falls in `part` of the long side, and whether outside.

    Taps and positions count through whole planes. A padding mode takes `part` to be the whole long side.
    """
    at = torch.zeros((1, 1), dtype=torch.int64, device=device)
    outside = at.bool()
    for axis, span, bounds, size in zip(_axes(layer, box), box, part, _sizes(part), strict=True):
        starts = torch.arange(span.start, span.stop, device=device) * axis.stride - axis.padding[0] - bounds.start
        along = torch.arange(axis.kernel_size, device=device)[:, None] * axis.dilation + starts
        if mode == "circular":
            along = along % size
        elif mode == "reflect":
            along = size - 1 - (size - 1 - along.abs()).abs()
        inside, taps = along.clamp(0, size - 1), len(at) * axis.kernel_size
        at = (at[:, None, :, None] * size + inside[:, None]).reshape(taps, -1)
        outside = (outside[:, None, :, None] | (along != inside)[:, None]).reshape(taps, -1)
    return at.flatten(), outside.flatten()


def _windows(layer: RowConv, long: Tensor, box: Index, widen: Widen) -> Tensor:
    """What each short position in `box` reads: (batch, group, channel and tap, position)."""
    at, outside = _reach(layer, box, tuple(slice(0, size) for size in long.shape[2:]), layer.padding_mode, long.device)
    values = long.flatten(2).gather(2, at.expand(*long.shape[:2], -1))
    if layer.padding_mode == "zeros":
        values.masked_fill_(outside, 0)
    return widen(values).reshape(len(long), layer.groups, -1, math.prod(_sizes(box)))


def _spread(layer: RowConv, short: Tensor, weight: Tensor, box: Index, windows: int, widen: Widen) -> Tensor:
    """The long side's positions in `box`, summed from the short positions that reach them, `windows` at a time."""
    count, channels = math.prod(_sizes(box)), layer.groups * layer.weight_shape[1]
    # One spare position at the end takes what falls outside the box.
    total = torch.zeros((len(short), channels, count + 1), dtype=torch.float64, device=short.device)
    reaching = tuple(
        slice(
            max((span.start + axis.padding[0] - axis.window) // axis.stride + 1, 0),
            min((span.stop - 1 + axis.padding[0]) // axis.stride + 1, size),
        )
        for axis, span, size in zip(_axes(layer, box), box, short.shape[2:], strict=True)
    )
    for part in boxes(reaching, windows // len(short)):
        grouped = _grouped(layer, short[(slice(None), slice(None), *part)], widen)
        products = torch.einsum("gor,ngot->ngrt", weight, grouped).reshape(len(short), channels, -1)
        at, outside = _reach(layer, part, box, "zeros", short.device)
        total.scatter_add_(2, at.masked_fill_(outside, count).expand_as(products), products)
    return total[:, :, :-1]
