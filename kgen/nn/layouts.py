"""Which strides kernels read in place, and which strides PyTorch gives its results on CUDA."""

from torch import Tensor

from kgen.nn.calls import Args
from kgen.ops import MAX_EXTENT, PADDING_MODES
from kgen.problems import Shape, dense_strides


def same_order(shape: Shape, a: Shape, b: Shape) -> bool:
    """Whether two sets of strides place every element alike."""
    return a == b or all(size == 1 or m == n for size, m, n in zip(shape, a, b, strict=True))


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    """The tensor itself if its elements lie so already, and else a copy."""
    if tensor.stride() == strides or same_order(tensor.shape, tensor.stride(), strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def conv_input(shape: Shape, strides: Shape) -> tuple[str, Shape | None] | None:
    """The layout, and the strides if it is a slice. None if a kernel cannot read it in place."""
    for layout in ("contiguous", "channels_last"):
        if same_order(shape, strides, dense_strides(shape, layout)):
            return layout, None
    for layout, inner, outer in (("contiguous", 2, 1), ("channels_last", 1, 2)):
        pitch = strides[outer] if shape[outer] > 1 else shape[inner]
        item = (shape[outer] - 1) * pitch + shape[inner]
        batch_stride = strides[0] if shape[0] > 1 else shape[outer] * pitch
        if strides[inner] == 1 and shape[inner] <= pitch <= MAX_EXTENT and batch_stride >= item:
            return layout, (batch_stride, pitch, 1) if inner == 2 else (batch_stride, 1, pitch)
    return None


def conv_weight(shape: Shape, strides: Shape) -> tuple[bool, int | None]:
    """Whether a kernel can read it in place, and the stride of its first axis if that is not the dense one."""
    dense = dense_strides(shape, "contiguous")
    if same_order(shape, strides, dense):
        return True, None
    if same_order(shape[1:], strides[1:], dense[1:]) and (strides[0] == 0 or dense[0] < strides[0] <= MAX_EXTENT):
        return True, strides[0]
    return False, None


def pool_layout(op: str, shape: Shape, strides: Shape) -> str:
    """The layout of a batched pool's results."""
    return "channels_last" if op != "avg_pool3d" and _suggests_channels_last(shape, strides) else "contiguous"


def conv_gives_channels_last(args: Args, x: Tensor, w: Tensor) -> bool:
    """PyTorch first makes the input contiguous, which leaves the stride of an axis of size 1. Then cuDNN picks."""
    if _suggests_channels_last(w.shape, w.stride()):
        return True
    padded_first = args[-1] in PADDING_MODES[1:] or (args[1] == "same" and w.shape[2] % 2 == 0)
    if padded_first or x.dim() != 3 or (x.shape[1] != 1 and x.shape[2] != 1):
        return False
    return x.is_contiguous() and _suggests_channels_last(x.shape, x.stride())


def channels_last(y: Tensor) -> Tensor:
    return with_strides(y, dense_strides(y.shape, "channels_last"))


def _suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """PyTorch's test: the strides rise in that order, and not by a tie that the contiguous order explains."""
    if strides[1] == 0:
        return False
    if len(shape) == 3:  # a row counts as a plane of height 1
        shape, strides = (*shape[:2], 1, shape[2]), (*strides[:2], shape[2] * strides[2], strides[2])
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def batched_pool_input(op: str, x: Tensor) -> Tensor:
    """A batch of one. Of unbatched inputs, PyTorch keeps channels-last only for max_pool3d."""
    if op == "max_pool3d" and not x.is_contiguous() and x.movedim(0, -1).is_contiguous():
        return x.movedim(0, -1).unsqueeze(0).movedim(-1, 1)
    return x.contiguous().view(-1).view(1, *x.shape)
