"""Which strides kernels read in place, and which strides PyTorch gives its results on CUDA."""

from torch import Tensor

from kgen.ops import LAYOUTS, MAX_EXTENT, Layer
from kgen.problems import Shape, dense_strides


def strides_of(shape: Shape, layout: str) -> Shape:
    """`dense_strides`, but quicker for the usual shapes. Every call at a new length needs it."""
    if len(shape) not in (3, 4) or 0 in shape:
        return dense_strides(shape, layout)
    if layout == "channels_last":
        row = shape[1] * shape[-1]
        return (row, 1, shape[1]) if len(shape) == 3 else (shape[2] * row, 1, row, shape[1])
    plane = shape[-2] * shape[-1]
    return (plane, shape[2], 1) if len(shape) == 3 else (shape[1] * plane, plane, shape[3], 1)


def same_order(shape: Shape, a: Shape, b: Shape) -> bool:
    """Whether two sets of strides place every element alike."""
    return a == b or all(size == 1 or m == n for size, m, n in zip(shape, a, b, strict=True))


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    """The tensor itself if its elements lie so already, and else a copy."""
    if tensor.stride() == strides or same_order(tensor.shape, tensor.stride(), strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def restrided(tensor: Tensor, strides: Shape) -> Tensor:
    """`with_strides`, and with exactly those on axes of size 1 too."""
    tensor = with_strides(tensor, strides)
    return tensor if tensor.stride() == strides else tensor.as_strided(tensor.shape, strides).detach()


def conv_input(shape: Shape, strides: Shape, preferred: str = "contiguous") -> tuple[str, Shape | None] | None:
    """The layout, and the strides if it is a slice. None if a kernel cannot read it in place.

    A tensor that is dense in both layouts, such as one of a single channel, gets the `preferred` one.
    """
    if strides == strides_of(shape, preferred):  # most inputs, found quickly
        return preferred, None
    for layout in (preferred, *LAYOUTS):
        if same_order(shape, strides, dense_strides(shape, layout)):
            return layout, None
    if len(shape) == 3:
        return _sliced_rows(shape, strides)
    step = strides[3] if shape[3] > 1 else strides[2]  # a kernel counts through a plane as through one row
    if shape[2] > 1 and strides[2] != shape[3] * step:
        return None
    found = _sliced_rows((*shape[:2], shape[2] * shape[3]), (*strides[:2], step))
    return found and (found[0], (*found[1][:2], shape[3] * found[1][2], found[1][2]))


def _sliced_rows(shape: Shape, strides: Shape) -> tuple[str, Shape] | None:
    for layout, inner, outer in (("contiguous", 2, 1), ("channels_last", 1, 2)):
        pitch = strides[outer] if shape[outer] > 1 else shape[inner]
        item = (shape[outer] - 1) * pitch + shape[inner]
        batch_stride = strides[0] if shape[0] > 1 else shape[outer] * pitch
        if strides[inner] == 1 and shape[inner] <= pitch <= MAX_EXTENT and batch_stride >= item:
            return layout, (batch_stride, pitch, 1) if inner == 2 else (batch_stride, 1, pitch)
    return None


def conv_weight(shape: Shape, strides: Shape, layout: str = "contiguous") -> tuple[bool, int | None]:
    """Whether a kernel for that layout can read it in place, and the stride of its first axis if that is not dense."""
    dense = dense_strides(shape, layout)
    if same_order(shape, strides, dense):
        return True, None
    if same_order(shape[1:], strides[1:], dense[1:]) and (strides[0] == 0 or dense[0] < strides[0] <= MAX_EXTENT):
        return True, strides[0]
    return False, None


def pool_layout(layer: Layer, pass_: str, shape: Shape, strides: Shape) -> str:
    """The layout of what a pass of a batched pool writes, given the pool's input."""
    return layer.layouts(pass_, "channels_last" if suggests_channels_last(shape, strides) else "contiguous", None)[1]


def suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """PyTorch's test: the strides rise in that order, and not by a tie that the contiguous order explains."""
    if strides[1] == 0 or strides[-1] < strides[1] * shape[1]:
        return False
    if len(shape) == 3:  # a row counts as a plane of height 1
        shape, strides = (*shape[:2], 1, shape[2]), (*strides[:2], shape[2] * strides[2], strides[2])
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def unbatched_pool_layout(op: str, shape: Shape, strides: Shape) -> str:
    """Of unbatched inputs, PyTorch keeps channels-last only for max_pool3d."""
    if op != "max_pool3d":
        return "contiguous"
    for layout in ("contiguous", "channels_last"):
        if same_order(shape, strides, dense_strides((1, *shape), layout)[1:]):
            return layout
    return "contiguous"


def batched_pool_input(op: str, x: Tensor) -> Tensor:
    """A batch of one, whose results are laid out as the unbatched input's would be."""
    if op == "max_pool3d" and not x.is_contiguous() and x.movedim(0, -1).is_contiguous():
        return x.movedim(0, -1).unsqueeze(0).movedim(-1, 1)
    return x.contiguous().view(-1).view(1, *x.shape)
