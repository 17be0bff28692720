"""The fastest rates of the GPU at hand, from which a layer's floor follows."""

from functools import cache, partial

import torch

from kgen.generator import H100, Ceilings
from kgen.runtime import Backend
from kgen.tuner.worker.memory import free_bytes
from kgen.tuner.worker.peers import matmul_precision
from kgen.tuner.worker.timing import Replay, Run, Stopwatch, median_us

MATRIX = 4096


@cache
def ceilings(backend: Backend) -> Ceilings:
    """An H100's are known. Any other GPU's are measured, in about a second."""
    return Ceilings() if backend.target.name == H100.name else measure_ceilings(backend.device)


def measure_ceilings(device: torch.device) -> Ceilings:
    source = torch.randn(min(2**28, free_bytes(device) // 16), device=device)
    copy_s = _seconds(partial(torch.empty_like(source).copy_, source))
    launch = Stopwatch().record([source[:1].zero_], floor_us=1)
    return Ceilings(
        bytes_per_s=2 * source.nbytes / copy_s,
        half=_product_rate(device, torch.bfloat16, tf32=False),
        tf32=_product_rate(device, torch.float32, tf32=True),
        float32=_product_rate(device, torch.float32, tf32=False),
        launch_us=median_us(launch),
    )


def _product_rate(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    a = torch.randn(MATRIX, MATRIX, device=device, dtype=dtype)
    with matmul_precision(tf32):
        return 2 * MATRIX**3 / _seconds(partial(torch.mm, a, a.T))


def _seconds(run: Run) -> float:
    run()
    return median_us(Replay(run, 1)) / 1e6
