"""What a compiled program calls to prepare the weights of all its layers at once. Nothing is kept between calls."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kgen.compile.launch import CompiledLayer, Run, SizeCache, Sizes
from kgen.generator import Geometry
from kgen.generator.conv.derived_weights import DerivedWeight, DeriveWeights
from kgen.generator.conv.tensor.packing import MOST_LAYERS, PackedWeights, PackLayers
from kgen.generator.conv.weight_grad.norm_gradients import NormGradients
from kgen.generator.sizes import round_up
from kgen.nn.observers import observers
from kgen.nn.passes import KernelWarning, StrictError
from kgen.nn.settings import Settings, allows_tf32, settings_key
from kgen.ops import Shape, dense_strides
from kgen.private import profiler_enabled, profiler_range, weight_norm_backward
from kgen.runtime import backend_for, binary_key
from kgen.runtime.allocation import allocator
from kgen.runtime.backend import Program
from kgen.selection import background, binaries

PACKED_ALIGNMENT = 512  # as PyTorch's allocator gives


class WeightsKernel:
    """A kernel that is no layer's. Without `cubins` it starts to compile at once. It loads on first use."""

    def __init__(
        self,
        kernel: DeriveWeights | NormGradients | PackLayers,
        device: torch.device,
        cubins: Mapping[str, bytes] | None = None,
    ) -> None:
        self._cubins = cubins or {}
        self._kernel, self._device, self._name = kernel, device, kernel.launches[0].kernel
        self._program: Program | None = None
        self._has_failed = False
        if device.type == "cuda" and not cubins and self._may_run():
            background.submit([self._cubin], soon=True)

    def load(self) -> bool:
        """False if PyTorch, or each layer for itself, must do its work."""
        if self._has_failed or not self._may_run():
            return False
        try:
            backend = backend_for(self._device)
            self._program = self._program or backend.load(self._kernel.source, self._kernel.launches, self._cubin)
        except Exception as error:
            if Settings.current().strict:
                raise StrictError(self._name, str(error)) from error
            self._has_failed = True
            warnings.warn(f"kgen: the kernel {self._name} failed: {str(error)[:1000]}", KernelWarning, stacklevel=2)
        return not self._has_failed

    def launch(self, geometry: Geometry, tensors: Sequence[Tensor | None]) -> None:
        assert self._program is not None
        if not profiler_enabled():
            return self._program(geometry, *tensors)
        with profiler_range(f"kgen::{self._name}"):
            self._program(geometry, *tensors)

    def _may_run(self) -> bool:
        return not Settings.current().fallback_reason(self._device, getattr(torch, self._kernel.dtype))

    def _cubin(self) -> bytes:
        source, target = self._kernel.source, backend_for(self._device).target
        return self._cubins.get(binary_key(source, target)) or binaries.cubin(source, target)


class DerivedWeights:
    """Weight norm and autocast's casts. Each weight is given as its shape, whether it is normalised, and its layout.

    The kernel works on rows, which lie together in either layout.
    """

    def __init__(
        self, weights: Sequence[tuple[Shape, bool, str]], parameter_dtype: str, dtype: str, device: str
    ) -> None:
        described = DeriveWeights(tuple(DerivedWeight(*each[:2]) for each in weights), parameter_dtype, dtype)
        self._kernel, self._geometry = WeightsKernel(described, torch.device(device)), described.geometry
        self._empty, self._dtype = allocator(torch.device(device)), getattr(torch, dtype)
        self._settings: Hashable = None
        self._kinds: list[Any] = []
        for shape, normalised, layout in weights:
            norm_shape = (shape[0], *[1] * (len(shape) - 1))
            self._kinds.append((shape, dense_strides(shape, layout), self._dtype))
            self._kinds.append((norm_shape, (1,) * len(shape), torch.float32) if normalised else None)

    def run(self, *parameters: Tensor | None) -> list[Tensor | None]:
        """Takes each weight's parameter, and its gains or None. Gives each weight, and its norms or None."""
        if (settings := settings_key()) != self._settings:
            self._has_kernel, self._settings = self._kernel.load(), settings
        empty = self._empty
        results = [kind and empty(*kind) for kind in self._kinds]
        tensors: list[Any] = [None] * (2 * len(results))
        tensors[0::4], tensors[1::4] = parameters[0::2], parameters[1::2]
        tensors[2::4], tensors[3::4] = results[0::2], results[1::2]
        if self._has_kernel:
            self._kernel.launch(self._geometry, tensors)
        else:
            for start in range(0, len(tensors), 4):
                _derive_in_pytorch(*tensors[start : start + 4])
        return results


def _derive_in_pytorch(parameter: Tensor, gains: Tensor | None, result: Tensor, norms: Tensor) -> None:
    if gains is not None:
        norms.copy_(torch.linalg.vector_norm(parameter.flatten(1), dim=1, dtype=torch.float32).view_as(norms))
    result.copy_(parameter if gains is None else parameter * (gains.view_as(norms) / norms))


class WeightNormBackward:
    """`shapes` are those of each weight's directions and gains, in turn."""

    def __init__(self, shapes: Sequence[Shape], dtype: str, device: str) -> None:
        described = NormGradients(tuple(shapes[0::2]), dtype)
        self._kernel, self._geometry = WeightsKernel(described, torch.device(device)), described.geometry
        self._empty = allocator(torch.device(device))
        self._kinds = [(shape, dense_strides(shape, "contiguous"), getattr(torch, dtype)) for shape in shapes]

    def run(self, *tensors: Tensor) -> list[Tensor]:
        """Takes each weight's gradient, directions, gains and norms. Gives the gradients of the middle two."""
        if not self._kernel.load():
            starts = range(0, len(tensors), 4)
            return [each for start in starts for each in weight_norm_backward(*tensors[start : start + 4], 0)]
        empty = self._empty
        results = [empty(*kind) for kind in self._kinds]
        self._kernel.launch(self._geometry, [*tensors, *results])
        return results


@dataclass(frozen=True)
class _Packing:
    """For one set of sizes."""

    runs: list[Run]  # of each layer
    profiled_runs: list[Run]
    packed: list[int]  # the layers that take a copy
    copy_bytes: list[int]
    launches: list[tuple[WeightsKernel, Geometry, range]]  # and which of the copies each makes


class PackedLayers:
    """Tensor-core layers repack their weights in each call. This does it for all of them, 64 to a launch."""

    def __init__(self, *layers: CompiledLayer) -> None:
        self._layers, self._device = layers, layers[0].device
        self._empty = allocator(self._device)
        self._kernels: dict[tuple[str, int], WeightsKernel | None] = {}
        self._packings = SizeCache[_Packing]()
        self._settings: Hashable = None

    def run(self, sizes: tuple[Sizes, ...], *weights: Tensor) -> tuple[Sequence[Run], Sequence[Tensor]]:
        """For each layer, a function that takes its tensors and runs it, and what that takes as its weight."""
        if observers:  # `tune` runs PyTorch's ops, which need the real weights
            return [partial(layer.run, each) for layer, each in zip(self._layers, sizes, strict=True)], weights
        if (settings := (settings_key(), allows_tf32())) != self._settings:
            for layer in self._layers:
                layer.follow(settings)
            self._packings, self._settings = SizeCache(), settings
        packing = self._packings.get(sizes) or self._packings.offer(sizes, self._plan(sizes))
        taken = list(weights)
        if packing.packed:
            copies = self._empty((sum(packing.copy_bytes),), (1,), torch.uint8).split_with_sizes(packing.copy_bytes)
            for kernel, geometry, chosen in packing.launches:
                tensors: list[Tensor | None] = [None] * (2 * MOST_LAYERS)
                tensors[0 : 2 * len(chosen) : 2] = [weights[packing.packed[index]] for index in chosen]
                tensors[1 : 2 * len(chosen) : 2] = copies[chosen.start : chosen.stop]
                kernel.launch(geometry, tensors)
            for index, copy in zip(packing.packed, copies, strict=True):
                taken[index] = copy
        return packing.profiled_runs if profiler_enabled() else packing.runs, taken

    def _plan(self, sizes: tuple[Sizes, ...]) -> _Packing:
        packing = _Packing([], [], [], [], [])
        kinds: dict[WeightsKernel, list[tuple[int, PackedWeights]]] = defaultdict(list)
        for index, (layer, each) in enumerate(zip(self._layers, sizes, strict=True)):
            prepared, layout = layer.planned(each)
            if layout and (kernel := self._packing_kernel(layout.dtype, layout.parts)):
                kinds[kernel].append((index, layout))
            elif layout:
                prepared = None
            packing.runs.append(layer.quickest_runner(prepared) if prepared else partial(layer.run, each))
            packing.profiled_runs.append(layer.runner(prepared) if prepared else packing.runs[-1])
        for kernel, members in kinds.items():
            for start in range(0, len(members), MOST_LAYERS):
                indices, layouts = zip(*members[start : start + MOST_LAYERS], strict=True)
                chosen = range(len(packing.packed), len(packing.packed) + len(indices))
                geometry = PackLayers(layouts[0].dtype, layouts[0].parts, MOST_LAYERS).geometry(layouts)
                packing.launches.append((kernel, geometry, chosen))
                packing.packed.extend(indices)
                packing.copy_bytes.extend(round_up(layout.nbytes, PACKED_ALIGNMENT) for layout in layouts)
        return packing

    def _packing_kernel(self, dtype: str, parts: int) -> WeightsKernel | None:
        """None if it has failed to load. It is asked for only where a layer's own kernel may run."""
        if (dtype, parts) not in self._kernels:
            kernel = WeightsKernel(PackLayers(dtype, parts, MOST_LAYERS), self._device)
            self._kernels[dtype, parts] = kernel if kernel.load() else None
        return self._kernels[dtype, parts]
