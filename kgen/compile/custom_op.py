"""How a C++ program of Inductor's runs a layer: through the custom op kgen::compiled_layer.

AOTInductor writes such programs, and so does torch.compile with the option `cpp_wrapper`.
"""

import json
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor

from kgen.compile import inductor
from kgen.compile.launch import CompiledLayer
from kgen.ops import Shape
from kgen.problems import Problem


class LayerSource(Protocol):
    """A loaded package, which has its own winners and binaries."""

    def layer(self, text: str, device: torch.device) -> CompiledLayer: ...


packaged_layers: ContextVar[list[dict[str, Any]] | None] = ContextVar("packaged_layers", default=None)  # so far
running_package: ContextVar[LayerSource | None] = ContextVar("running_package", default=None)


def lower_to_custom_op(
    arguments: Mapping[str, Any],
    sizes: Sequence[Any],
    tensors: Sequence[inductor.Buffer | None],
    results: Sequence[Any],
) -> list[inductor.Buffer | None]:
    """`arguments` are `CompiledLayer`'s. Each result is its dtype, sizes and strides, or None if it is absent."""
    present = [each for each in results if each]
    groups = [*sizes, *(group for _, *geometry in present for group in geometry)]
    described = {
        "arguments": arguments,
        "has_constant_weight": len(tensors) > 1 and inductor.is_constant(tensors[1]),
        "dtypes": [str(dtype).removeprefix("torch.") for dtype, *_ in present],
        "lengths": [len(group or ()) for group in groups],  # the op takes all sizes as one list
    }
    if (layers := packaged_layers.get()) is not None:
        layers.append(described)
    flat = [size for group in groups for size in group or ()]
    found = iter(inductor.call_op(torch.ops.kgen.compiled_layer.default, json.dumps(described), flat, list(tensors)))
    return [each and next(found) for each in results]


@lru_cache(maxsize=4096)
def description(text: str) -> dict[str, Any]:
    return json.loads(text)


def problem_of(described: Mapping[str, Any]) -> Problem:
    return Problem.from_json(json.loads(described["arguments"]["problem"]))


def _run(text: str, sizes: list[int], tensors: list[Any]) -> list[Tensor]:
    described, device, package = description(text), tensors[0].device, running_package.get()
    layer = package.layer(text, device) if package else _layer_from_cache(text, device)
    call: Any = tuple(_groups(sizes, described["lengths"][:3]))
    return [result for result in layer.run(call, *tensors) if result is not None]


def _fake(text: str, sizes: list[Any], tensors: list[Any]) -> list[Tensor]:
    described = description(text)
    geometries = _groups(sizes, described["lengths"])[3:]
    kinds = zip(geometries[0::2], geometries[1::2], described["dtypes"], strict=True)
    return [
        tensors[0].new_empty_strided(shape, strides, dtype=getattr(torch, dtype)) for shape, strides, dtype in kinds
    ]


@lru_cache(maxsize=4096)
def _layer_from_cache(text: str, device: torch.device) -> CompiledLayer:
    return CompiledLayer(**description(text)["arguments"] | {"device": str(device)})


def _groups(sizes: list[Any], lengths: Sequence[int]) -> list[Shape | None]:
    groups, start = [], 0
    for length in lengths:
        groups.append(tuple(sizes[start : start + length]) or None)
        start += length
    return groups


_library = torch.library.Library("kgen", "FRAGMENT")
_library.define("compiled_layer(str layer, SymInt[] sizes, Tensor?[] tensors) -> Tensor[]")
_library.impl("compiled_layer", _run, "CompositeExplicitAutograd")
torch.library.register_fake("kgen::compiled_layer", _fake, lib=_library)
