"""What the backend does with a graph from Dynamo, and with the code that Dynamo leaves outside its graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kgen import private
from kgen.compile import dynamo, inductor
from kgen.compile.hyperparameters import float_attributes_fixed, forget_values
from kgen.compile.rewrite import with_passes
from kgen.nn.aten import install
from kgen.nn.custom_ops import restore_pytorch_calls
from kgen.nn.scope import Scope


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    _install_after_a_break()
    restore_pytorch_calls(graph)  # a converted model has put kgen's own ops there
    with float_attributes_fixed(graph.graph):
        return inductor.compile_fx(graph, inputs, config_patches=with_passes(options))


def compiled_call_scope() -> Scope:
    """A compiled call is a scope, as a converted model's is, so the layers that are in no graph run on kgen too.

    Dynamo leaves to eager mode the whole of a loop that holds a graph break, and a function that it has compiled too
    often.
    """
    _install_after_a_break()
    return Scope()


def _install_after_a_break() -> None:
    """The dispatcher's kernels cost every eager convolution some microseconds, so whole graphs do without them."""
    if dynamo.has_left_code_to_eager_mode():
        install()


def reset() -> None:
    forget_values()
    private.reset_cuda_graphs()
