"""The op table. Modules, command-line flags, layer files, cache keys and operator schemas all follow from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kgen.ops.adaptive_pool import AdaptivePool
from kgen.ops.arguments import LayerError, one_of
from kgen.ops.chain import DepthwiseChain
from kgen.ops.conv import Conv
from kgen.ops.layer import Layer, Op
from kgen.ops.pool import Pool, PoolLayer
from kgen.ops.template import TEMPLATE_OP

_CONV = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "bias",
    "padding_mode",
)
_TRANSPOSED_CALL = ("stride", "padding", "output_padding", "groups", "dilation")
_WINDOW = ("kernel_size", "stride", "padding")


def _conv(kind: str, module: str, rank: int, arguments: tuple[str, ...], call_arguments: tuple[str, ...]) -> Op:
    return Op(
        name=f"{kind}{rank}d",
        module=f"{module}{rank}d",
        kind=kind,
        rank=rank,
        layer_type=Conv,
        arguments=arguments,
        required=_CONV[:3],
        call_arguments=call_arguments,
        training_passes=("forward", "grad_input", "grad_weight"),
        pytorch="kgen.problems.pytorch:conv_call",
        reference="kgen.check.reference_conv:ConvReference",
    )


def _pool(kind: str, module: str, rank: int, arguments: tuple[str, ...], training_forward: str) -> Op:
    return Op(
        name=f"{kind}{rank}d",
        module=f"{module}{rank}d",
        kind=kind,
        rank=rank,
        layer_type=Pool,
        arguments=arguments,
        required=("kernel_size",),
        call_arguments=arguments,
        training_passes=(training_forward, "grad_input"),
        pytorch="kgen.problems.pytorch:pool_call",
        reference="kgen.check.reference_pool:PoolReference",
    )


def _adaptive_pool(kind: str, module: str, rank: int, arguments: tuple[str, ...], training_forward: str) -> Op:
    return replace(
        _pool(kind, module, rank, arguments, training_forward),
        layer_type=AdaptivePool,
        required=("output_size",),
        pytorch="kgen.problems.pytorch_adaptive_pool:adaptive_pool_call",
        reference="kgen.check.reference_adaptive_pool:AdaptivePoolReference",
    )


_AVERAGE = (*_WINDOW, "ceil_mode", "count_include_pad")
_MAX = (*_WINDOW, "dilation", "ceil_mode", "return_indices")
_ADAPTIVE_MAX = ("output_size", "return_indices")

OPS = {
    op.name: op
    for op in (
        *(_conv("conv", "Conv", rank, _CONV, ("stride", "padding", "dilation", "groups")) for rank in (1, 2)),
        *(
            _conv("conv_transpose", "ConvTranspose", rank, (*_CONV, "output_padding"), _TRANSPOSED_CALL)
            for rank in (1, 2)
        ),
        _pool("avg_pool", "AvgPool", 1, _AVERAGE, "forward"),
        *(_pool("avg_pool", "AvgPool", rank, (*_AVERAGE, "divisor_override"), "forward") for rank in (2, 3)),
        *(_pool("max_pool", "MaxPool", rank, _MAX, "forward_train") for rank in (1, 2, 3)),
        *(
            _adaptive_pool("adaptive_avg_pool", "AdaptiveAvgPool", rank, ("output_size",), "forward")
            for rank in (1, 2, 3)
        ),
        *(
            _adaptive_pool("adaptive_max_pool", "AdaptiveMaxPool", rank, _ADAPTIVE_MAX, "forward_train")
            for rank in (1, 2, 3)
        ),
    )
}

# Only a compiled graph makes this one: torch.nn has no module for it, and the command line no flags.
CHAIN = Op(
    name="depthwise_chain1d",
    module="DepthwiseChain1d",
    kind="depthwise_chain",
    rank=1,
    layer_type=DepthwiseChain,
    arguments=("in_channels", "stages", "expressions", "input_dtype"),
    required=("in_channels", "stages"),
    call_arguments=(),
    training_passes=("forward",),
    pytorch="kgen.problems.pytorch_chain:chain_call",
    reference="kgen.check.reference_chain:ChainReference",
)
ALL_OPS = OPS | {CHAIN.name: CHAIN, TEMPLATE_OP.name: TEMPLATE_OP}  # what a layer file or a cache may hold


def make_layer(op: str, args: Mapping[str, Any]) -> Layer:
    """The layer that torch.nn builds from these constructor arguments. Only checked numbers and names get through."""
    row = ALL_OPS[one_of("op", op, list(ALL_OPS))]
    for name in args:
        if name not in row.arguments:
            raise LayerError(name, f"{row.name} has no such argument")
    for name in row.required:
        if args.get(name) is None:
            raise LayerError(name, f"{row.name} needs it")
    return row.layer_type.build(row, args)


def op_of(layer: Layer) -> Op:
    """The layer's row of the table."""
    return ALL_OPS[layer.op]


def op_of_rank(layer: Layer, rank: int) -> Op:
    """The row of the same kind as the layer's, with that many spatial axes."""
    return next(op for op in OPS.values() if (op.kind, op.rank) == (op_of(layer).kind, rank))


def as_row(layer: Layer) -> PoolLayer | None:
    """The 1D pool that does to a row what this layer does to a plane of height 1, if there is one."""
    if not isinstance(layer, PoolLayer) or layer.rank != 2 or not layer.pools_rows:
        return None
    given = {name: value[1:] if isinstance(value, tuple) else value for name, value in layer.args().items()}
    return layer.build(op_of_rank(layer, 1), given)


def stated_args(layer: Layer) -> dict[str, Any]:
    """The arguments that are required or differ from PyTorch's defaults, which no new argument will change."""
    given = layer.args()
    required = {name: given[name] for name in op_of(layer).required}
    defaults = make_layer(layer.op, required).args()
    return required | {name: value for name, value in given.items() if value != defaults[name]}


def label(layer: Layer) -> str:
    """As people write the layer: Conv1d(96, 96, 7, dilation=9)."""
    row = op_of(layer)
    parts = (
        repr(_compact(value)) if name in row.required else f"{name}={_compact(value)!r}"
        for name, value in stated_args(layer).items()
    )
    return f"{row.module}({layer.summary() or ', '.join(parts)})"


def _compact(value: Any) -> Any:
    """One number for a size that is the same on every axis. One pair for two axes would read as a size for each."""
    is_uniform = isinstance(value, tuple) and len(set(value)) == 1 and None not in value
    return value[0] if is_uniform and (len(value) == 1 or not isinstance(value[0], tuple)) else value
