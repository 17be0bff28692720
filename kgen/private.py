"""The private names of PyTorch's that kgen uses. tests/test_private.py checks what kgen assumes of each.

A name that this PyTorch lacks is listed in `missing`. kgen then warns once, and leaves every call to PyTorch.
Inductor's names take seconds to import, so only the torch.compile backend asks for them, through `compiler_names`.
"""

import operator
import os
import sys
import warnings
from collections.abc import Callable
from functools import cache, reduce
from importlib import import_module
from importlib.metadata import EntryPoint
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

missing: list[str] = []


def _find(path: str, *, cuda: bool = False) -> Any:
    """torch.<path>, or a function that does nothing. A `cuda` name exists only in builds of PyTorch for CUDA."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        if torch.version.cuda is not None or not cuda:
            missing.append(f"torch.{path}")
        return lambda *_: None


@cache
def usable() -> bool:
    """Whether every name was found. If not, the first call warns."""
    if missing:
        message = f"kgen: PyTorch runs every layer, because torch {torch.__version__} has no {', '.join(missing)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not missing


# Flags. The public functions cost up to a microsecond, and the older TF32 flag raises if the newer ones disagree.
cudnn_enabled = _find("_C._get_cudnn_enabled")
cudnn_benchmark = _find("_C._get_cudnn_benchmark")
cudnn_deterministic = _find("_C._get_cudnn_deterministic")
deterministic = _find("_C._get_deterministic_algorithms")
fp32_precision = _find("_C._get_fp32_precision_getter")
set_fp32_precision = _find("_C._set_fp32_precision_setter")
set_cudnn_allow_tf32 = _find("_C._set_cudnn_allow_tf32")

# The op that `convolution` calls, with four of those flags added to its arguments.
CONVOLUTION_OP = "_convolution"
convolution = _find(CONVOLUTION_OP)
conv_backend = _find("_C._select_conv_backend")  # which of its kernels that op picks
conv_memory_format = _find("_C._conv_determine_backend_memory_format")
CUDNN_BACKEND = _find("_C._ConvBackend.Cudnn")
has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")

# The backend's ops for adaptive averages, by rank. The public op calls these unless it turns into `mean`.
ADAPTIVE_AVERAGE_OPS = {rank: f"_adaptive_avg_pool{rank}d" for rank in (2, 3)}
adaptive_average_gradients = {rank: _find(f"ops.aten.{op}_backward") for rank, op in ADAPTIVE_AVERAGE_OPS.items()}
# What `F.adaptive_max_pool2d` and its kin run without `return_indices`: `*_with_indices(input, output_size)[0]`.
_DROPS_INDICES = {_find(f"nn.functional._adaptive_max_pool{rank}d").__code__ for rank in (1, 2, 3)}


def caller_drops_indices() -> bool:
    """For a dispatcher kernel: whether one of those functions made this very call, with nothing in between.

    A backend kernel no longer sees that torch.func is active, so this looks at the tensor that the function was given.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == "kgen.nn":
        frame = frame.f_back
    caller = frame and frame.f_back
    if not caller or caller.f_code not in _DROPS_INDICES:
        return False
    return is_ordinary(caller.f_locals["input"]) and not transforming()


# What Inductor's programs allocate and launch with. The allocators skip the dispatcher, and use the current GPU.
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda")
current_gpu = _find("_C._cuda_getDevice", cuda=True)
current_raw_stream = _find("_C._cuda_getCurrentRawStream", cuda=True)

# The profiler. The public `record_function` is a custom op, which dispatch modes would see.
profiler_enabled = _find("_C._autograd._profiler_enabled")
profiler_range = _find("_C._profiler._RecordFunctionFast")

# The node that autograd is running in this thread, or None outside a backward pass.
current_autograd_node = _find("_C._current_autograd_node")
next_sequence_number = _find("_C._autograd._get_sequence_nr")  # of the next node that this thread makes
_find("_C._FunctionBase._sequence_nr")
sequence_number = operator.methodcaller("_sequence_nr")
saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
set_versions = _find("_C._autograd._unsafe_set_version_counter")
_find("Tensor._version")
version = operator.attrgetter("_version")

# What stands between a call and its backend kernel.
dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
functorch_active = _find("_C._are_functorch_transforms_active")
jit_tracing = _find("_C._is_tracing")
autocast_enabled = _find("_C._is_any_autocast_enabled")
no_torch_function = _find("_C.DisableTorchFunction")
_dispatch_keys = _find("_C._dispatch_keys")
_find("_C.DispatchKeySet.raw_repr")
_find("autograd.forward_ad._current_level")


def transforming() -> bool:
    """Under jit.trace, torch.func or forward-mode AD, which know only PyTorch's ops."""
    return bool(missing) or jit_tracing() or functorch_active() or torch.autograd.forward_ad._current_level >= 0


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is dense and plain: not fake, sparse, nested, quantized, batched or negated."""
    return _dispatch_keys(tensor).raw_repr() in _ordinary_keys()


_TensorGuards = _find("_C._dynamo.guards.TensorGuards")


def tensor_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test of whether as many tensors are like these in all but their values and addresses.

    It sees their dispatch keys as the thread does, so it also fails if autocast or jit.trace has been switched on or
    off. Unless these hold one tensor twice, it fails for tensors that do.
    """
    if len(tensors) > 1 and len(set(map(id, tensors))) < len(tensors):
        guards = [tensor_guard(each) for each in tensors]
        return lambda *given: all([matches(each) for matches, each in zip(guards, given, strict=True)])
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def resized_tensor_guard(shape: tuple[int | None, ...], *tensors: torch.Tensor) -> Callable[..., bool]:
    """The same for distinct tensors, but the first may have any strides, and any size where `shape` has None."""
    sizes = [list(shape), *(list(each.shape) for each in tensors[1:])]
    strides = [[None] * len(shape), *(list(each.stride()) for each in tensors[1:])]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


@cache
def _ordinary_keys() -> frozenset[int]:
    """Those of a dense tensor, made inside inference mode and outside it."""

    def keys(*names: str) -> int:
        sets = (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names)
        return reduce(operator.or_, sets).raw_repr()

    devices = (("CPU", "AutocastCPU"), ("CUDA", "AutocastCUDA"), ("Meta",))
    return frozenset(keys(*own, *more) for own in devices for more in ((), ("ADInplaceOrView", f"Autograd{own[0]}")))


# torch.nn.Module. `__call__` looks this method up on the instance, so one module can be given its own.
CALL_METHOD = "_call_impl"
_find("nn.Module._call_impl")
CONV_METHOD = "_conv_forward"  # what a convolution module's `forward` calls with its input, weight and bias
_find(f"nn.Conv1d.{CONV_METHOD}")
COMPILED_CHILD = "_orig_mod"  # the name under which torch.compile's wrapper holds the model
_has_global_hooks = _find("nn.modules.module._has_any_global_hook")
_find("nn.modules.conv._ConvTransposeNd._output_padding")
single, pair = _find("nn.modules.utils._single"), _find("nn.modules.utils._pair")


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` for ordinary tensors outside torch.func. It skips the part that is written in Python."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(own or _has_global_hooks())


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether it is what torch.compile returned, or was compiled in place."""
    return COMPILED_CHILD in module._modules or getattr(module, "_compiled_call_impl", None) is not None


def has_conv_method_of(module: Any, stock: Any) -> bool:
    """Whether neither the module nor its class has replaced that method of the class `stock`."""
    return type(module)._conv_forward is stock._conv_forward and CONV_METHOD not in module.__dict__


def script_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """What a TorchScript module keeps outside its `__dict__`: tensors, flags and numbers. Nothing for another kind."""
    concrete = vars(module).get("_concrete_type")
    return {name: getattr(module, name) for name in (concrete.get_attributes() if concrete else ())}


def pad_argument(conv: Any) -> list[int]:
    """A convolution module's padding, as `F.pad` takes it."""
    return conv._reversed_padding_repeated_twice


def output_padding(conv: Any, x: torch.Tensor, output_size: list[int]) -> list[int]:
    """What makes a transposed convolution module give that size."""
    rank = len(conv.kernel_size)
    return conv._output_padding(x, output_size, conv.stride, conv.padding, conv.kernel_size, rank, conv.dilation)


def has_bias(conv: torch.nn.Module) -> bool:
    """Without reading it, which would compute a parametrised one."""
    return conv._parameters.get("bias", True) is not None


def unregister(library: torch.library.Library) -> None:
    """The Python dispatcher, which tracing uses, remembers each op's kernels. It must forget the removed ones.

    Otherwise it would take PyTorch's fallback for them, and a compiled pool would pass no gradient on.
    """
    library._destroy()
    for op in list(_ops_with_cached_kernels() or ()):
        op._dispatch_cache.clear()


_ops_with_cached_kernels = _find("_ops.get_cached_ops")
_find("library.Library._destroy")
_find("library.get_kernel")

# Dynamo. These two do what torch.compiler's decorators do, without the second that it takes to import Dynamo.
_set_frame_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_FrameAction = _find("_C._dynamo.eval_frame._FrameAction")


def dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


def never_compiled(function: Function, *, nor_its_calls: bool = True) -> Function:
    """Dynamo never starts a graph at this function. It may still trace into it from a caller."""
    if not missing:
        calls = _FrameAction.SKIP if nor_its_calls else _FrameAction.DEFAULT
        _set_frame_strategy(function.__code__, _FrameStrategy(_FrameAction.SKIP, calls))
    return function


def constant_when_compiled(function: Function) -> Function:
    """Dynamo calls it while it traces, and keeps the result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def announce_backend(name: str, location: str) -> None:
    """Does what torch.compile's entry point does, for a checkout that is not installed.

    `register_backend` would fail, since Dynamo itself calls it after it has imported an entry point.
    """
    known = getattr(import_module("torch._dynamo.backends.registry"), "_BACKENDS", {})
    known.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))


_CompileWrapper = _find("_TorchCompileWrapper")


def surround_compiled_calls(backend: Any, context: Callable[[], Any]) -> None:
    """Dynamo enters `context()` around each call of a function that is compiled with this backend.

    That is a backend's documented `backend_ctx_ctor`. torch.compile hides the backend in a wrapper, so the wrapper
    gets the attribute when it is given this backend. A descriptor does that, because the first wrapper is already
    being made when its backend is imported.
    """

    class CopyingContext:
        def __set__(self, wrapper: Any, given: Any) -> None:
            vars(wrapper)["compiler_fn"] = given
            if given is backend:
                wrapper.backend_ctx_ctor = context

    backend.backend_ctx_ctor = context
    _CompileWrapper.compiler_fn = CopyingContext()


def inductor_backend(mode: str | None, options: dict[str, Any] | None) -> Any:
    """torch.compile's default backend. Its `config` holds the options, checked, with those that the mode stands for."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


# ATen's ops, as they appear in a compiled graph.
OpOverload = _find("_ops.OpOverload")
unsafe_index = _find("ops.aten._unsafe_index")
unsafe_masked_index = _find("ops.aten._unsafe_masked_index")
weight_norm_backward = _find("ops.aten._weight_norm_interface_backward")
# By rank, an adaptive average pool and its gradient.
adaptive_avg_pools = {
    rank: [_find(f"ops.aten._adaptive_avg_pool{rank}d{suffix}") for suffix in ("", "_backward")] for rank in (2, 3)
}
schema = operator.attrgetter("_schema")

# Dynamo's and Inductor's names, by module. Only compile/dynamo.py and compile/inductor.py use them.
COMPILER_NAMES = {
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo.symbolic_convert": "TensorifyState TensorifyState.force_specializations",
    "torch._dynamo.utils": "counters",
    "torch._dynamo.variables.tensor": "TensorVariable TensorVariable.method_item",
    "torch._guards": "CompileContext CompileContext.current_compile_id",
    "torch._inductor": """
        aoti_compile_and_package aoti_load_package config config.cpp_wrapper config.emulate_precision_casts
        config.fx_wrapper config.triton.cudagraphs
    """,
    "torch._inductor.compile_fx": "compile_fx",
    "torch._inductor.custom_graph_pass": "CustomGraphPass",
    "torch._inductor.inductor_prims": "_low_memory_max_pool_offsets_to_indices _low_memory_max_pool_with_offsets",
    "torch._inductor.ir": """
        BaseView ConstantBuffer ExternKernel ExternKernel.realize_input ExternKernel.require_exact_strides
        ExternKernel.unwrap_storage_for_input ExternKernelAlloc FixedLayout FlexibleLayout FlexibleLayout.fill_ordered
        InputBuffer MultiOutput MultiOutputLayout ReinterpretView StorageBox TensorBox TensorBox.create
    """,
    "torch._inductor.lowering": "fallback_handler",
    "torch._inductor.pattern_matcher": "stable_topological_sort",
    "torch._inductor.virtualized": "V",
    "torch._subclasses.fake_tensor": "unset_fake_temporarily",
    "torch.utils._pytree": "tree_leaves tree_map_only",
    "torch.utils._sympy.functions": "Max",
}


def compiler_names() -> SimpleNamespace:
    """Each of those, without a leading underscore. A name with a dot is listed only to check that it exists.

    Raises ImportError or AttributeError if this PyTorch lacks one.
    """
    listed = ((module, name) for module, names in COMPILER_NAMES.items() for name in names.split())
    return SimpleNamespace(**{name.lstrip("_"): resolve_name(f"{module}:{name}") for module, name in listed})


def mark_as_lowering(target: Callable[..., Any], fake_results: Callable[..., Any]) -> None:
    """Inductor calls such a target with tensors of its IR. Newer versions call `fake_results` for its fake ones."""
    vars(target).update(_inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=fake_results)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


# Python's, not PyTorch's: os.environ.get takes a microsecond for a missing name, and the dict behind it takes 30 ns.
encoded_environment = os.environ._data  # type: ignore[attr-defined]
