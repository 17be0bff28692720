"""A worker whose "GPU" is the emulator. Its clock is made up, and the candidates named in PLANTED misbehave.

The kernels, the checks and the processes are real.
"""

import json
import os
import signal
import time
import zlib

import torch

from kgen.runtime import Emulator
from kgen.tuner.worker import gpu
from kgen.tuner.worker.harness import KernelHarness

PLANTED = json.loads(os.environ.get("PLANTED", "{}"))  # from the text of a config to its fault or its time


class PlantedEmulator(Emulator):
    def bind(self, plan, cubin=None):
        kernel, config = super().bind(plan), plan.source.split("Config: ")[1].split("\n")[0]
        fault = PLANTED.get(config.removesuffix(" exact"))

        def run(x, y, *others):
            kernel(x, y, *others)
            if fault == "wrong" or (fault == "wrong at full size" and len(x) > 3):
                y[-1, -1, -1] += 1
            elif fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "hang":
                time.sleep(1000)

        usual_us = 1000 + zlib.crc32(config.encode()) % 1000
        run.time_us = usual_us if fault is None else 10 if isinstance(fault, str) else fault
        return run


class PlantedKernelHarness(KernelHarness):
    def time(self, kernel, best_us):
        return kernel.time_us

    def record(self, kernel):
        return kernel.time_us

    def record_pytorch(self):
        return 10 if PLANTED.get("pytorch") == "wrong" else PLANTED.get("pytorch", 5000)


if PLANTED.get("pytorch") == "wrong":
    right = torch.ops.aten.avg_pool1d
    torch.ops.aten.avg_pool1d = lambda *args, **keywords: right(*args, **keywords).flip(-1)
torch.set_num_threads(1)
gpu.KernelHarness, gpu.interleaved_us = PlantedKernelHarness, list
gpu.REDUCED_WORK = 1e6
worker = gpu.GpuWorker(PlantedEmulator())


on_emulator = gpu.on_emulator


def on_gpu(index, method, *args):
    return getattr(worker, method)(*args)
