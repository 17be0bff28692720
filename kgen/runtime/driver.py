"""What the CUDA driver says about the GPUs. No torch here, and no context is made."""

import importlib.util
import runpy
import sys
from pathlib import Path
from typing import Any

from kgen.generator import Target
from kgen.runtime.errors import LaunchError, UnsupportedGpu

_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
)


def checked(doing: str, result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if result[0]:
        from cuda.bindings import driver

        reason = driver.cuGetErrorString(result[0])[1] or b"unknown error"
        raise LaunchError(f"{doing} failed: {reason.decode()} ({result[0].name})")
    return result[-1]


def unsupported(index: int) -> str:
    """Why kgen cannot run on PyTorch's GPU of this index, or "" if it can. It asks the driver: keep the answer."""
    if reason := _unsupported_system():
        return reason
    targets = visible_targets()
    return (
        targets[index].unsupported if index < len(targets) else "this GPU is unsupported: CUDA's driver does not see it"
    )


def supported_targets() -> list[Target]:
    """The visible GPUs that kgen has kernels for. Raises UnsupportedGpu if there are only others."""
    if _torch_is_for_rocm():
        raise UnsupportedGpu(_unsupported_system())
    targets = visible_targets()
    supported = [target for target in targets if not target.unsupported]
    if targets and not supported:
        raise UnsupportedGpu(targets[0].unsupported)
    return supported


def visible_targets() -> list[Target]:
    """The GPUs in PyTorch's order: none without a driver. It starts CUDA, which a later fork cannot then use."""
    if _unsupported_system():
        return []
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # no driver is installed
        return []
    if status in (driver.CUresult.CUDA_ERROR_NO_DEVICE, driver.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return []
    checked("starting CUDA", (status,))
    return [target_of(index) for index in range(checked("counting GPUs", driver.cuDeviceGetCount()))]


def target_of(index: int) -> Target:
    from cuda.bindings import driver

    device = checked("finding the GPU", driver.cuDeviceGet(index))
    name = checked("reading the GPU's name", driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    attributes = (getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in _ATTRIBUTES)
    major, minor, sms, shared_bytes = (
        checked("querying the GPU", driver.cuDeviceGetAttribute(attribute, device)) for attribute in attributes
    )
    return Target(name, 10 * major + minor, sms, shared_bytes)


def _unsupported_system() -> str:
    if _torch_is_for_rocm():
        return "this GPU is unsupported: PyTorch is a ROCm build, and kgen has kernels only for NVIDIA's GPUs"
    return "" if sys.platform == "linux" else "this GPU is unsupported: kgen's kernels run only on Linux"


def _torch_is_for_rocm() -> bool:
    """Where torch is not imported yet, this reads its one small file of versions, since importing takes seconds."""
    if "torch.version" in sys.modules:
        return bool(sys.modules["torch.version"].hip)
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["hip"])
