"""What the backend does with a graph from Dynamo."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kgen import private
from kgen.compile import inductor
from kgen.compile.hyperparameters import float_attributes_fixed, forget_values
from kgen.compile.rewrite import with_passes
from kgen.nn.custom_ops import restore_pytorch_calls


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    restore_pytorch_calls(graph)  # a converted model has put kgen's own ops there
    with float_attributes_fixed(graph.graph):
        return inductor.compile_fx(graph, inputs, config_patches=with_passes(options))


def reset() -> None:
    forget_values()
    private.reset_cuda_graphs()
