"""What the GPU backend hands to the driver, read back from memory by a stand-in for the launch call."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

from kgen.generator import Launch
from kgen.runtime import gpu


@pytest.fixture
def driver(monkeypatch):
    seen = SimpleNamespace(launches=[], large=[], stream=0)

    def launch(config, function, table, extra):
        x, absent, scratch, sizes = (ctypes.c_void_p * 4).from_address(table)
        pointers = [ctypes.c_uint64.from_address(each).value for each in (x, absent, scratch)]
        grid = (config.gridDimX, config.gridDimY, config.blockDimX, config.blockDimZ, config.sharedMemBytes)
        flags = int(config.hStream), config.numAttrs
        seen.launches.append((function, grid, flags, pointers, struct.unpack("iq", ctypes.string_at(sizes, 16))))
        return (0,)

    monkeypatch.setattr(gpu, "_launch", launch)
    monkeypatch.setattr(gpu, "_current_context", lambda: (0, 7))
    monkeypatch.setattr(gpu, "current_raw_stream", lambda index: seen.stream)
    return seen


def test_one_program_launches_each_calls_own_geometry(driver):
    device = SimpleNamespace(device=torch.device("cpu"), context=7, allow_large_shared=driver.large.append)
    launches = [Launch("main", 0, 0), Launch("finish", 0, 0, overlaps=True)]
    launch, x = gpu._program(device, launches, ["main", "finish"]), torch.zeros(4)
    small = (struct.pack("iq", 1, 2), ((3, 64, 0), (0, 32, 0)), 0)
    large = (struct.pack("iq", 4, 2**40), ((500, 128, 100_000), (9, 32, 16)), 256)

    launch(small, x, None)
    driver.stream = 0x5000
    launch(large, x, None)
    launch(small, x[1:], None)

    scratch = driver.launches[1][3][2]
    assert scratch
    assert driver.launches == [
        ("main", (3, 1, 64, 1, 0), (0, 0), [x.data_ptr(), 0, 0], (1, 2)),
        ("main", (500, 1, 128, 1, 100_000), (0x5000, 0), [x.data_ptr(), 0, scratch], (4, 2**40)),
        ("finish", (9, 1, 32, 1, 16), (0x5000, 1), [x.data_ptr(), 0, scratch], (4, 2**40)),
        ("main", (3, 1, 64, 1, 0), (0x5000, 0), [x.data_ptr() + 4, 0, 0], (1, 2)),
    ]
    assert driver.large == ["main"]
