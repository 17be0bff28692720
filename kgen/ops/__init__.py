"""The op table, each op's layer class, and fused expressions. Only the `pytorch*` modules import torch."""

from kgen.ops.adaptive_pool import AdaptivePool
from kgen.ops.arguments import MAX_EXTENT, LayerError, one_of
from kgen.ops.conv import PADDING_MODES, Conv
from kgen.ops.conv_geometry import FLAT, Axis, RowConv
from kgen.ops.fusion import Expression, FusedOperand, Fusion
from kgen.ops.layer import Layer, Op
from kgen.ops.operand import DTYPES, ITEM_SIZE, LAYOUTS, Operand, Shape, dense_strides
from kgen.ops.pool import Pool, PoolLayer
from kgen.ops.rewrite import simplify
from kgen.ops.table import ALL_OPS, OPS, as_row, label, make_layer, op_of, op_of_rank, stated_args

__all__ = [
    "ALL_OPS",
    "DTYPES",
    "FLAT",
    "ITEM_SIZE",
    "LAYOUTS",
    "MAX_EXTENT",
    "OPS",
    "PADDING_MODES",
    "AdaptivePool",
    "Axis",
    "Conv",
    "Expression",
    "FusedOperand",
    "Fusion",
    "Layer",
    "LayerError",
    "Op",
    "Operand",
    "Pool",
    "PoolLayer",
    "RowConv",
    "Shape",
    "as_row",
    "dense_strides",
    "label",
    "make_layer",
    "one_of",
    "op_of",
    "op_of_rank",
    "simplify",
    "stated_args",
]
