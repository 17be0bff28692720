"""GPUs and systems that are not at hand, by mocking."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kgen.cli import main, options
from kgen.generator import H100, Target, named_target
from kgen.generator.targets import KNOWN_GPUS, capability_of
from kgen.problems import LayerError
from kgen.runtime import compile_cubin, compiler, driver

T4 = Target("Tesla T4", 75, 40, 64 * 1024)
PCIE = KNOWN_GPUS["NVIDIA H100 PCIe"]
LAYER = "avg_pool1d --input 2x4x256 --kernel-size 3"
CUDA_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(
    ("known", "capability", "expected"),
    [
        (CUDA_12_8, 90, "sm_90a"),
        (CUDA_12_8, 121, "sm_120"),
        ([80, 90, 100], 103, "sm_100"),
        (CUDA_12_8, 103, "sm_100"),  # sm_101 is an embedded GPU, whose code runs on no other
        (CUDA_12_8, 130, "compute_120"),
        ([80, 86, 89, 90], 120, "compute_90"),
    ],
)
def test_a_gpu_newer_than_nvrtc_gets_the_best_architecture_that_both_know(monkeypatch, known, capability, expected):
    monkeypatch.setattr(compiler, "_known_capabilities", lambda: known)
    target = replace(H100, capability=capability)
    assert compiler.architecture(target) == expected
    if int(expected.rstrip("a").partition("_")[2]) <= max(compiler._nvrtc().nvrtcGetSupportedArchs()[1]):
        binary = compile_cubin('extern "C" __global__ void nothing() {}', target).cubin
        assert binary.startswith(b"\x7fELF") if expected.startswith("sm") else b".entry nothing" in binary


def test_sm_107_holds_1024_threads():
    assert [replace(H100, capability=each).blocks_per_sm(256, 0) for each in (90, 107, 120)] == [8, 4, 6]


@pytest.mark.parametrize(
    ("name", "present", "expected"),
    [
        ("H100", [], H100),
        ("h100", [PCIE], PCIE),
        ("H100", [PCIE, H100], H100),
        ("NVIDIA H100 PCIe", [], PCIE),
        ("h100-pcie", [H100], PCIE),
        (H100.name, [PCIE], H100),
        ("A10", [KNOWN_GPUS["NVIDIA A100-PCIE-40GB"]], KNOWN_GPUS["NVIDIA A10"]),
        ("NVIDIA H200", [KNOWN_GPUS["NVIDIA H200 NVL"]], KNOWN_GPUS["NVIDIA H200"]),
        ("tesla t4", [T4], T4),
    ],
)
def test_a_models_name_means_the_card_that_is_here(name, present, expected):
    assert named_target(name, present) == expected


def test_an_unknown_card_is_refused():
    with pytest.raises(LayerError, match="NVIDIA H100 PCIe"):
        named_target("NVIDIA H100 Imaginary")


def test_a_stored_name_tells_its_architecture():
    assert all(capability_of(name) == target.capability for name, target in KNOWN_GPUS.items())
    names = ["NVIDIA GH200 144G HBM3e", "NVIDIA H800 PCIe", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA RTX A1000"]
    assert list(map(capability_of, names)) == [90, 90, 90, None]


@pytest.mark.parametrize("command", ["tune", "bench", "show", "compile", "export"])
@pytest.mark.parametrize("cause", ["Tesla T4", "ROCm"])
def test_commands_say_that_a_gpu_is_unsupported(monkeypatch, capsys, command, cause):
    if cause == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setattr(driver, "visible_targets", lambda: [T4])
    with pytest.raises(SystemExit, match="1"):
        main(f"{command} {LAYER}".split())
    out, err = capsys.readouterr()
    assert not out and "unsupported" in err and cause in err and err.count("\n") == 1
    assert cause in driver.unsupported(0)


def test_an_old_gpu_beside_a_good_one_is_passed_over(monkeypatch):
    monkeypatch.setattr(driver, "visible_targets", lambda: [T4, PCIE])
    assert options.target_for(None) == PCIE and driver.unsupported(1) == ""


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_import_everything_and_run_pytorch(platform):
    program = f"""if True:
        import os, signal, sys, torch, torch._dynamo, platformdirs, sqlite_utils, typer, multiprocessing.connection
        sys.platform = {platform!r}
        sys.modules.update(dict.fromkeys(["cuda", "cuda.bindings", "fcntl", "pwd", "resource"]))
        for name in ("uname", "getuid", "fork", "register_at_fork", "killpg", "setsid", "sched_getaffinity"):
            delattr(os, name)
        del signal.SIGKILL
        import kgen, kgen.cli, kgen.runtime
        x, conv = torch.randn(1, 2, 9), kgen.nn.Conv1d(2, 2, 3)
        with kgen.enabled():
            y = kgen.convert(torch.nn.Sequential(conv))(x)
            y.sum().backward()
        assert torch.equal(y, torch.conv1d(x, conv.weight, conv.bias))
        assert "only on Linux" in kgen.runtime.unsupported(0)
        for command in ("tune", "show"):
            try:
                kgen.cli.main(f"{{command}} {LAYER}".split())
            except SystemExit as exit:
                assert exit.code == (command == "tune")"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.returncode == 0 and "__global__" in ran.stdout and "tuning needs Linux" in ran.stderr, ran.stderr
