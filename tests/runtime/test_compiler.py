import subprocess
import sys

import pytest

from kgen.generator import H100, TARGETS, headers
from kgen.runtime import CompileError, binary_key, compile_cubin, compile_ptx, compiler, disassemble

SOURCE = """#include "lib/common.cuh"
extern "C" __global__ void small(u32* y) { y[0] = pair_greater<bf16>(y[1], y[2]) + pair_equal<f16>(y[1], y[2]); }
extern "C" __global__ void __launch_bounds__(1024) large(volatile float* y) {
  float v[100];
  for (int i = 0; i < 100; ++i) v[i] = y[i];
  for (int i = 0; i < 100; ++i) y[i] = v[99 - i];
}
"""


@pytest.mark.parametrize("gpu", ["A100", "H100", "RTX5090"])
def test_a_binary_reports_its_largest_kernel(gpu):
    binary = compile_cubin(SOURCE, TARGETS[gpu])
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.registers > 30
    assert binary.spill_bytes >= 4 * (100 - 64)


def test_ptx_and_sass():
    assert "set.gt.u32.bf16x2" in compile_ptx(SOURCE, H100)
    assert "STG" in disassemble(compile_cubin(SOURCE, H100).cubin)


def test_an_error_quotes_the_compiler():
    with pytest.raises(CompileError, match="unknown_name"):
        compile_cubin("__global__ void k() { unknown_name(); }", H100)


def test_the_key_follows_all_that_a_binary_depends_on(monkeypatch):
    keys = [binary_key(SOURCE, H100), binary_key(SOURCE + " ", H100), binary_key(SOURCE, TARGETS["A100"])]
    monkeypatch.setitem(headers(), "unused.cuh", "")
    assert binary_key(SOURCE, TARGETS["H200"]) == keys[0]
    monkeypatch.setitem(headers(), "lib/types.cuh", "// changed\n")
    keys.append(binary_key(SOURCE, H100))
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    assert len({*keys, binary_key(SOURCE, H100)}) == 5


def test_missing_tools_name_their_extra(monkeypatch):
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(CompileError, match=r"\[sass\]: pip install nvidia-cuda-nvdisasm"):
        disassemble(b"\x7fELF")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    compiler.nvrtc_version.cache_clear()
    compiler._nvrtc.cache_clear()
    with pytest.raises(CompileError, match=r"\[nvrtc\]: pip install .nvidia-cuda-nvrtc"):
        compile_cubin(SOURCE, H100)


def test_tools_are_found_outside_site_packages():
    """As where scripts/setup shares another environment's PyTorch."""
    script = (
        "import site; site.getsitepackages = list; site.ENABLE_USER_SITE = False\n"
        "import kgen.generator as g, kgen.runtime as r\n"
        "print(r.disassemble(r.compile_cubin('__global__ void k() {}', g.H100).cubin))"
    )
    assert "EXIT" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_compiling_does_not_import_torch():
    script = "import sys, kgen.generator as g, kgen.runtime as r; r.compile_cubin('', g.H100); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
