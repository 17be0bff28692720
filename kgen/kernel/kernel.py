"""The `Kernel` class, and the path of its calls."""

import hashlib
import json
import math
import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, is_grad_enabled
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import has_torch_function

from kgen.kernel.custom_op import KERNELS, call_kernel
from kgen.kernel.definition import Definition, Function, dtype_name
from kgen.kernel.fingerprint import fingerprint
from kgen.kernel.knobs import Knobs
from kgen.kernel.reference import reference_outputs
from kgen.kernel.template import RESERVED, SourceTemplate
from kgen.nn.passes import LayerPass, PreparedPass
from kgen.nn.repeats import NO_SHORTCUT, Shortcut, with_shortcuts
from kgen.nn.settings import settings_key
from kgen.ops import DTYPES, LayerError, make_layer
from kgen.ops.template import DEFINITIONS, NAME, TEMPLATE_OP, UNNAMED, KernelError
from kgen.private import is_ordinary, transforming
from kgen.problems import Call, Problem
from kgen.problems.files import Entry, one_line
from kgen.runtime import CompileError, LaunchError

ALIGNMENT = 16  # bytes, of every pointer that a kernel gets
MAX_PREPARED = 4096  # calls that one kernel remembers


class Kernel:
    """A CUDA kernel from your own Jinja2 template, which kgen checks, tunes and caches. Call it like `reference`.

    source: the template's text, or a Path. It sees the knobs, the call's keyword arguments, and `T`, the C type of the
        first tensor. It defines `extern "C" __global__ void kernel(...)`, which takes the inputs' pointers, the
        outputs' pointers, and then the launch's `args`. Tensors are contiguous, and aligned to 16 bytes.
    reference: the same function in PyTorch. It gives the outputs' shapes and dtypes, the check and the time to beat.
    knobs: each knob's values. An untuned call uses the first of each.
    launch: from the inputs (as meta tensors), the knobs and the keyword arguments to a `Launch`.
    legal: from the knobs and the keyword arguments to whether they go together.
    gradient: from the inputs, the outputs and the outputs' gradients to the floating-point inputs' gradients, such as
        another Kernel. By default, the reference is differentiated.
    inputs: from random inputs to those that the check and the timing use, such as `lambda x: x.abs()`.
    rtol, atol: the check's tolerance, in place of the default for the output's dtype.
    name: for messages and reports. By default, the file's.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        reference: Function,
        launch: Function,
        knobs: Mapping[str, Iterable[Any]] | None = None,
        legal: Function | None = None,
        gradient: Function | None = None,
        inputs: Function | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        name: str | None = None,
    ) -> None:
        optional = {"legal": legal, "gradient": gradient, "inputs": inputs}
        for role, function in ({"reference": reference, "launch": launch} | optional).items():
            if not callable(function) and not (function is None and role in optional):
                raise KernelError(f"`{role}` must be a function, not {function!r:.40}")
        for role, value in {"rtol": rtol, "atol": atol}.items():
            if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
                raise KernelError(f"`{role}` must be a number of at least 0, not {value!r:.40}")
        self.name, template = _read(source, name)
        self.gradient = gradient
        self.definition = Definition(
            self.name, template, Knobs(knobs or {}), reference, launch, legal, inputs, rtol, atol
        )
        self._register()

    def _register(self) -> None:
        # Inductor caches compiled backward passes by the operator's arguments, so the handle covers the gradient too.
        gradient = self.gradient._handle if isinstance(self.gradient, Kernel) else fingerprint(self.gradient)
        self._handle: str = (
            f"{self.name}@{hashlib.sha256((self.definition.digest + gradient).encode()).hexdigest()[:24]}"
        )
        DEFINITIONS[self.definition.digest], KERNELS[self._handle] = self.definition, self
        self._prepared: dict[Hashable, PreparedPass] = {}
        self._call_quickly = with_shortcuts(self._call_with_care, self._shortcut, above_autograd=True)

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "gradient": self.gradient, "definition": self.definition}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __deepcopy__(self, memo: object) -> "Kernel":
        return self

    def __repr__(self) -> str:
        return f"kgen.Kernel({self.name}@{self.definition.digest[:6]})"

    def __call__(self, *inputs: Tensor, **keywords: Any) -> Any:
        """Runs the winner for this size or the nearest one, or else the first value of each knob. It never tunes."""
        if torch.compiler.is_compiling():
            return self._call_operator(inputs, keywords)
        if has_torch_function(inputs):
            return self._call_with_care(inputs, keywords)
        return self._call_quickly(inputs, (len(inputs), repr(keywords)), (inputs, keywords))

    def _shortcut(self, inputs: tuple[Tensor, ...], keywords: dict[str, Any]) -> Shortcut:
        """What a call has come to, if that is one launch."""
        if any(not x.is_contiguous() or (x.requires_grad and is_grad_enabled()) for x in inputs):
            return NO_SHORTCUT
        prepared = self._prepared_pass(inputs, keywords)
        if prepared is None or not prepared.bare_kernel():
            return NO_SHORTCUT
        only_output = prepared.shortcut(len(inputs)) if len(prepared.result_kinds()) == 1 else None
        launch = only_output or prepared.run

        def run(inputs: tuple[Tensor, ...], keywords: dict[str, Any]) -> Any:
            for x in inputs:
                if x.data_ptr() % ALIGNMENT:
                    return self._call_with_care(inputs, keywords)
            try:
                return launch(*inputs)
            except LaunchError as error:
                raise self._explained(error) from None

        return Shortcut(run)

    def _call_with_care(self, inputs: tuple[Tensor, ...], keywords: dict[str, Any]) -> Any:
        if transforming():  # these know only PyTorch's own ops
            return _unpacked(self.definition.run_reference(inputs, keywords))
        is_plain, grad_enabled = not has_torch_function(inputs), is_grad_enabled()
        for x in inputs:
            if isinstance(x, torch.fx.Proxy):
                return self.definition.reference(*inputs, **keywords)
            if not isinstance(x, Tensor):
                raise KernelError(
                    f"{self.name} takes tensors, and then keyword arguments; it got {x!r:.40} by position"
                )
            if not is_ordinary(x) or (grad_enabled and x.requires_grad):
                is_plain = False
        return _unpacked(self.run(inputs, keywords)) if is_plain else self._call_operator(inputs, keywords)

    def entry(self, *inputs: Tensor, **keywords: Any) -> Entry:
        """The call as the tuner and the cache know it. The tensors may be meta tensors."""
        constants = {name: json.dumps(value) for name, value in json.loads(self._encode(keywords)).items()}
        dtypes = [dtype_name(x) for x in inputs]
        tensors = {"dtypes": dtypes, "ranks": [x.dim() for x in inputs]}
        args = {"name": self.name, "digest": self.definition.digest, **tensors, "constants": constants}
        try:
            layer = make_layer(TEMPLATE_OP.name, args)
        except LayerError as error:
            raise KernelError(f"{self.name}: {error}") from None
        dtype = next((dtype for dtype in dtypes if dtype in DTYPES), "float32")
        return Entry(Problem(layer, dtype), tuple(size for x in inputs for size in x.shape or (1,)))

    def run(self, inputs: Sequence[Tensor], keywords: dict[str, Any]) -> Sequence[Tensor]:
        """The outputs, without autograd."""
        prepared = self._prepared_pass(inputs, keywords)
        if prepared is None:
            return reference_outputs(self.definition, inputs, keywords)
        dense = [
            x if x.is_contiguous() and not x.data_ptr() % ALIGNMENT else x.clone(memory_format=torch.contiguous_format)
            for x in inputs
        ]
        try:
            return prepared.run(*dense, pytorch=lambda: reference_outputs(self.definition, inputs, keywords))
        except (CompileError, LaunchError) as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> Exception:
        return type(error)(self.definition.template.explain_error(str(error)))

    def _prepared_pass(self, inputs: Sequence[Tensor], keywords: dict[str, Any]) -> PreparedPass | None:
        # By repr, 1 differs from 1.0 and from True, and a list can be part of a key.
        key = (settings_key(), repr(keywords), *[(x.shape, x.dtype, x.device) for x in inputs])
        if prepared := self._prepared.get(key):
            return prepared
        entry = self.entry(*inputs, **keywords)
        if len(devices := {x.device for x in inputs}) > 1:
            raise KernelError(f"{self.name}: its inputs are on several devices: {', '.join(sorted(map(str, devices)))}")
        layer: Any = entry.problem.layer
        if not all(entry.shape) or not any(each.nbytes for each in self.definition.outputs(layer, entry.shape)):
            return None  # there is nothing to launch
        if len(self._prepared) >= MAX_PREPARED:
            self._prepared.clear()
        self._prepared[key] = LayerPass(entry.problem, inputs[0].device, raises=True).prepare(Call(entry.shape))
        return self._prepared[key]

    def _call_operator(self, inputs: Sequence[Tensor], keywords: dict[str, Any]) -> Any:
        """torch.compile traces this. Keyword arguments are built into the kernel, so it must specialise on them."""
        fixed = {name: _specialised(value) for name, value in keywords.items()}
        return _unpacked(call_kernel(list(inputs), self._handle, _encoded(self._handle, fixed)))

    def _encode(self, keywords: Mapping[str, Any]) -> str:
        for name, value in keywords.items():
            if name in self.definition.knobs.values or name in RESERVED:
                raise KernelError(f"{self.name}: {name} is set by kgen, and cannot be a keyword argument")
            if isinstance(value, Tensor):
                raise KernelError(f"{self.name}: pass the tensor {name} by position")
        return json.dumps(keywords, sort_keys=True, default=self._number)

    def _number(self, value: Any) -> Any:
        if not isinstance(value, numpy.generic):
            raise KernelError(f"{self.name}: a keyword argument must be a number or a plain name, not {value!r:.40}")
        return value.item()


def _unpacked(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@torch.compiler.assume_constant_result
def _encoded(handle: str, keywords: dict[str, Any]) -> str:
    return KERNELS[handle]._encode(keywords)


def _specialised(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_specialised(each) for each in value]
    is_number = isinstance(value, (int, float, torch.SymInt, torch.SymFloat))
    return guard_scalar(value) if is_number else value


def _read(source: object, name: str | None) -> tuple[str, SourceTemplate]:
    """The kernel's name, and its template."""
    if name is not None and not (isinstance(name, str) and NAME.fullmatch(name)):
        raise KernelError(f"`name` must be at most 40 letters, digits and underscores, not {name!r:.50}")
    if isinstance(source, str):
        if "kernel" not in source or "(" not in source:
            raise KernelError(f"`source` must be a template that defines kernel(...), or a Path, not {source!r:.60}")
        return name or UNNAMED, SourceTemplate(source, f"the template of {name}" if name else "the template")
    if not isinstance(source, os.PathLike):
        raise KernelError(f"`source` must be a template's text or a Path, not {source!r:.40}")
    path = Path(source)
    stem = re.sub(r"^(?=\d|$)|[^A-Za-z0-9_]", "_", path.name.partition(".")[0])[:40]
    return name or stem, SourceTemplate(path.read_text("utf-8"), one_line(path.name))
