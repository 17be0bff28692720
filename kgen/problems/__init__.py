"""What is computed: frozen descriptions of layers and passes, their sizes and their validation. No torch here."""

from kgen.ops import ITEM_SIZE, LAYOUTS, OPS, Conv, Layer, LayerError, Operand, Pool, Shape, dense_strides, make_layer
from kgen.problems.problem import PASSES, Call, Problem

__all__ = [
    "ITEM_SIZE",
    "LAYOUTS",
    "OPS",
    "PASSES",
    "Call",
    "Conv",
    "Layer",
    "LayerError",
    "Operand",
    "Pool",
    "Problem",
    "Shape",
    "dense_strides",
    "make_layer",
]
