"""What `torch.compile(model, backend="kgen")` calls."""

from collections.abc import Sequence
from typing import Any

import torch

from kgen.compile import inductor
from kgen.compile.hyperparameters import float_attributes_fixed, forget_values
from kgen.compile.rewrite import with_passes
from kgen.nn.custom_ops import restore_pytorch_calls


def backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """Compiles with Inductor, which takes `mode` and `options`, and gives convolutions and pools to kgen."""
    restore_pytorch_calls(graph)  # a converted model has put kgen's own ops there
    patches = with_passes(inductor.config_patches(mode, options))
    with float_attributes_fixed(graph.graph):
        return inductor.compile_fx(graph, inputs, config_patches=patches)


def _reset() -> None:
    forget_values()
    inductor.reset_cuda_graphs()


backend.reset = _reset  # type: ignore[attr-defined]  # torch.compiler.reset() calls it
