"""AOTInductor packages that keep kgen's fused layers, and carry their winners and binaries."""

import json
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen import private
from kgen.cache import Winner, winner_json
from kgen.cache.formats import parse_winner
from kgen.compile import custom_op, inductor
from kgen.compile.launch import CompiledLayer, Run, Sizes
from kgen.compile.launch_weights import WeightsKernel
from kgen.compile.rewrite import with_passes
from kgen.generator import Target
from kgen.generator.conv.tensor.packing import PackedWeights, PackLayers, packed_weights
from kgen.nn.observers import observers
from kgen.nn.passes import LayerPass, Results
from kgen.problems import Problem
from kgen.runtime import backend_for, binary_key
from kgen.selection import binaries
from kgen.selection.choice import Selector, selector
from kgen.selection.kernels import KernelSet

FORMAT = 1
_FOLDER = "data/kgen"  # in the archive, beside PyTorch's own folders

StrPath = str | os.PathLike[str]


def aoti_compile_and_package(
    exported_program: torch.export.ExportedProgram,
    *,
    package_path: StrPath | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
) -> str:
    """PyTorch's function of this name, with kgen's fused kernels. Returns the package's path.

    The package holds every kernel that its layers can run in the exported range of sizes, for this GPU.
    """
    if not isinstance(package_path, str | os.PathLike | None):
        raise TypeError(f"package_path must be a path that ends in .pt2, not a {type(package_path).__name__}")
    layers: list[dict[str, Any]] = []
    token = custom_op.packaged_layers.set(layers)
    try:
        patches = with_passes(inductor_configs or {})
        wanted = package_path and os.fspath(package_path)
        path = inductor.aoti_package(exported_program, package_path=wanted, inductor_configs=patches)
    finally:
        custom_op.packaged_layers.reset(token)
    winners, cubins = _winners_and_cubins(layers)
    contents = {"format": FORMAT, "winners": [winner_json(winner) for winner in winners]}
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{_folder(archive)}/contents.json", json.dumps(contents))
        for key, cubin in cubins.items():
            archive.writestr(f"{_folder(archive)}/{key}.cubin", cubin)
    return path


def aoti_load_package(path: StrPath, *, device_index: int = -1) -> Callable[..., Any]:
    """The packaged model, as a function. A package holds machine code, so load only those that you trust."""
    with zipfile.ZipFile(path) as archive:
        folder = f"{_folder(archive)}/"
        files = {
            name.removeprefix(folder): archive.read(name) for name in archive.namelist() if name.startswith(folder)
        }
    if "contents.json" not in files:
        raise ValueError(f"{os.fspath(path)} was not written by kgen.aoti_compile_and_package")
    contents = json.loads(files.pop("contents.json"))
    if contents["format"] != FORMAT:
        raise ValueError(f"{os.fspath(path)} has format {contents['format']}, and this kgen reads format {FORMAT}")
    cubins = {name.removesuffix(".cubin"): data for name, data in files.items()}
    package = _Package([parse_winner(item) for item in contents["winners"]], cubins)
    return _Model(inductor.aoti_load(path, device_index=device_index), package)


def _folder(archive: zipfile.ZipFile) -> str:
    return f"{archive.namelist()[0].split('/')[0]}/{_FOLDER}"


def _winners_and_cubins(layers: Sequence[Mapping[str, Any]]) -> tuple[list[Winner], dict[str, bytes]]:
    if not layers:
        return [], {}
    target = backend_for(torch.device(layers[0]["arguments"]["device"])).target
    winners = dict.fromkeys(
        winner for each in layers for winner in selector(custom_op.problem_of(each), target).winners
    )
    variants = dict.fromkeys(variant for each in layers for variant in _variants(each, target))
    cubins = binaries.compile_all(variants, target)
    layouts = (packed_weights(variant.problem, variant.config, target) for variant in variants)
    for source in {_packing_kernel(layout).source for layout in layouts if layout}:
        cubins[binary_key(source, target)] = binaries.cubin(source, target)
    return list(winners), cubins


def _variants(layer: Mapping[str, Any], target: Target) -> list[binaries.Variant]:
    """All of the problem's or, where the sizes are fixed, those of the one config that serves them."""
    problem, arguments = custom_op.problem_of(layer), layer["arguments"]
    if arguments["dynamic"]:
        return binaries.variants(problem, target)
    return binaries.fixed_size_variants(problem, tuple(arguments["example_shape"]), target)


def _packing_kernel(layout: PackedWeights) -> PackLayers:
    return PackLayers(layout.dtype, layout.parts, 1)


class _Model:
    """Offers only the call. PyTorch's own object could swap the weights, of which the layers keep packed copies."""

    def __init__(self, model: Callable[..., Any], package: custom_op.LayerSource) -> None:
        self._model, self._package = model, package

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = custom_op.running_package.set(self._package)
        try:
            return self._model(*args, **kwargs)
        finally:
            custom_op.running_package.reset(token)


class _Package:
    def __init__(self, winners: list[Winner], cubins: dict[str, bytes]) -> None:
        self.winners, self.cubins = winners, cubins
        self._layers: dict[str, CompiledLayer] = {}

    def layer(self, text: str, device: torch.device) -> CompiledLayer:
        if text not in self._layers:
            self._layers[text] = _PackagedLayer(custom_op.description(text), device, self)
        return self._layers[text]


class _PackagedPass(LayerPass):
    def __init__(
        self, problem: Problem, device: torch.device, name: str | None, package: _Package, fixed_size: bool
    ) -> None:
        super().__init__(problem, device, name, fixed_size=fixed_size)
        if not self.fallback_reason:
            backend = backend_for(device)
            self.kernels = KernelSet(Selector(problem, backend.target, package.winners), backend, package.cubins)


class _PackagedLayer(CompiledLayer):
    """It reads no cache. Where its weight is a constant of the package, it packs that only once."""

    def __init__(self, described: Mapping[str, Any], device: torch.device, package: _Package) -> None:
        self._package, self._has_constant_weight = package, described["has_constant_weight"]
        self._copies: dict[tuple[PackedWeights, int, int], Tensor] = {}
        super().__init__(**described["arguments"] | {"device": str(device), "example_shape": None})

    def new_layer_pass(self, problem: Problem, name: str | None) -> LayerPass:
        return _PackagedPass(problem, self.device, name, self._package, not self._dynamic)

    def new_run(self, sizes: Sizes) -> Run:
        plain_run = super().new_run(sizes)
        packed, layout = self.planned(sizes) if self._has_constant_weight and not sizes[2] else (None, None)
        if packed is None or layout is None:
            return plain_run

        def run(x: Tensor, weight: Tensor, *others: Tensor | None) -> Results:
            copy = None if observers else self._packed(weight, layout)
            return plain_run(x, weight, *others) if copy is None else packed.run(x, copy, *others)

        return run

    def _packed(self, weight: Tensor, layout: PackedWeights) -> Tensor | None:
        """Each stream has its own copy, so that none reads one that another is still writing."""
        key = (layout, weight.data_ptr(), private.current_raw_stream(self.device.index) if weight.is_cuda else 0)
        if key not in self._copies:
            kernel = WeightsKernel(_packing_kernel(layout), self.device, self._package.cubins)
            if (weight.is_cuda and torch.cuda.is_current_stream_capturing()) or not kernel.load():
                return None
            copy = weight.new_empty(layout.nbytes, dtype=torch.uint8)
            kernel.launch(_packing_kernel(layout).geometry([layout]), [weight, copy])
            self._copies[key] = copy
        return self._copies[key]
