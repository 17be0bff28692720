"""The GPUs that kernels are generated for."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kgen.problems import LayerError, Problem, Shape

LEAST_CAPABILITY = 80
# By compute capability, where it is not 1,536.
_THREADS_PER_SM = {80: 2048, 90: 2048, 100: 2048, 103: 2048, 107: 1024}


@dataclass(frozen=True)
class Ceilings:
    """The fastest rates of one GPU. The defaults are an H100's: measured, but for `float32`, from the data sheet."""

    bytes_per_s: float = 3.04e12
    half: float = 814e12  # FLOP/s
    tf32: float = 413e12
    float32: float = 67e12
    launch_us: float = 1.1

    def flops_per_s(self, problem: Problem) -> float:
        return self.half if problem.dtype != "float32" else self.tf32 if problem.tf32 else self.float32

    def floor_us(self, problem: Problem, shape: Shape) -> float:
        """The largest of a pass's bytes, its arithmetic and one launch."""
        seconds = max(problem.nbytes(shape) / self.bytes_per_s, problem.flops(shape) / self.flops_per_s(problem))
        return max(seconds * 1e6, self.launch_us)


@dataclass(frozen=True)
class Target:
    name: str  # as the driver reports it: part of a winner's key
    capability: int  # 90 for compute capability 9.0
    sms: int
    shared_bytes: int  # the most that one block may ask for
    memory_gib: float = field(default=math.inf, compare=False)  # known for named GPUs; one that is present is asked

    @property
    def hopper(self) -> bool:
        return self.capability == 90

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}{'a' * self.hopper}"

    @property
    def threads_per_sm(self) -> int:
        return _THREADS_PER_SM.get(self.capability, 1536)

    @property
    def unsupported(self) -> str:
        """Why kgen has no kernels for this GPU, or "" if it has."""
        if self.capability >= LEAST_CAPABILITY:
            return ""
        has, needs = self.capability / 10, LEAST_CAPABILITY / 10
        return f"{self.name} is unsupported: it has compute capability {has}, and kgen needs {needs} or later"

    def blocks_per_sm(self, threads: int, shared_bytes: int, registers: int = 32) -> int:
        """How many such blocks one multiprocessor holds. Each block also takes 1 KiB of shared memory for itself."""
        by_shared = (self.shared_bytes + 1024) // (shared_bytes + 1024)
        return min(self.threads_per_sm // threads, by_shared, 65536 // (threads * registers), 16)


TARGETS = {
    "H100": Target("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024, 80),
    "H200": Target("NVIDIA H200", 90, 132, 227 * 1024, 141),
    "A100": Target("NVIDIA A100-SXM4-80GB", 80, 108, 163 * 1024, 80),
    "A10": Target("NVIDIA A10", 86, 72, 99 * 1024, 24),
    "L4": Target("NVIDIA L4", 89, 58, 99 * 1024, 24),
    "L40S": Target("NVIDIA L40S", 89, 142, 99 * 1024, 48),
    "B200": Target("NVIDIA B200", 100, 148, 227 * 1024, 192),
    "RTX3090": Target("NVIDIA GeForce RTX 3090", 86, 82, 99 * 1024, 24),
    "RTX4090": Target("NVIDIA GeForce RTX 4090", 89, 128, 99 * 1024, 24),
    "RTX5090": Target("NVIDIA GeForce RTX 5090", 120, 170, 99 * 1024, 32),
}
H100 = TARGETS["H100"]

# Other cards with the chip of one above: its short name, and then the card's name, multiprocessors and GiB.
_OTHER_CARDS = (
    ("H100", "NVIDIA H100 PCIe", 114, 80),
    ("H100", "NVIDIA H100 NVL", 132, 94),
    ("H200", "NVIDIA H200 NVL", 132, 141),
    ("H200", "NVIDIA GH200 480GB", 132, 96),
    ("A100", "NVIDIA A100-SXM4-40GB", 108, 40),
    ("A100", "NVIDIA A100-PCIE-40GB", 108, 40),
    ("A100", "NVIDIA A100 80GB PCIe", 108, 80),
    ("A10", "NVIDIA A10G", 80, 24),
    ("L40S", "NVIDIA L40", 142, 48),
)
KNOWN_GPUS = {target.name: target for target in TARGETS.values()} | {
    name: replace(TARGETS[like], name=name, sms=sms, memory_gib=gib) for like, name, sms, gib in _OTHER_CARDS
}

_CAPABILITIES = {model: target.capability for model, target in TARGETS.items()} | {
    **dict.fromkeys(("A30", "A800"), 80),
    **dict.fromkeys(("A10G", "A40"), 86),
    **dict.fromkeys(("L20", "L40"), 89),
    **dict.fromkeys(("GH200", "H20", "H800"), 90),
    "GB200": 100,
}


def model_of(name: str) -> str | None:
    """The model in a driver's name for a GPU, such as "H100" in "NVIDIA H100 PCIe", if kgen knows it."""
    words = re.split(r"[ -]", name.upper().replace("RTX ", "RTX"))
    return next((word for word in words if word in _CAPABILITIES), None)


def capability_of(name: str) -> int | None:
    """The compute capability of the GPU that a winner names, if kgen knows its model."""
    return _CAPABILITIES.get(model_of(name) or "")


def named_target(name: str, present: Sequence[Target] = ()) -> Target:
    """A GPU that is present or known, by the driver's name or by a short one, in any case and spacing.

    A model's name, such as H100, means the card of that model that is present, if there is one.
    """
    wanted = _plain(name)
    usual = TARGETS.get(wanted)
    matches = [
        *(gpu for gpu in present if wanted == _plain(gpu.name) or (usual and usual.name == gpu.name)),
        *(gpu for gpu in present if wanted == model_of(gpu.name) and not name.upper().startswith("NVIDIA")),
        *(gpu for gpu in KNOWN_GPUS.values() if gpu is usual or wanted == _plain(gpu.name)),
    ]
    if not matches:
        others = ", ".join(dict.fromkeys([*(gpu.name for gpu in present), *(card[1] for card in _OTHER_CARDS)]))
        raise LayerError("gpu", f"{name!r:.60} is not one of {', '.join(TARGETS)}, {others}")
    return matches[0]


def _plain(name: str) -> str:
    return re.sub(r"NVIDIA|[\s_-]", "", name.upper())
