import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from kgen import cache
from kgen.cache import Winner
from kgen.cli.kernel_flags import load_kernel
from kgen.generator import H100, PYTORCH
from kgen.ops.template import DEFINITIONS

EXAMPLES = Path(__file__).parents[2] / "examples"
SCALE = "--kernel scale.py:scale --input 3x50 --arg factor=3.0"


@pytest.fixture(autouse=True)
def examples(kgen, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_show_takes_several_tensors_and_keyword_arguments(kgen):
    assert "x[i] * 3.0f" in kgen(f"show {SCALE}").out
    shown = kgen("show --kernel matmul.py:matmul --input 8x4,4x16 --dtype fp16 --ptx")
    assert shown.status == 0 and ".entry kernel(" in shown.out and "cvt.rn.f16.f32" in shown.out


def test_the_sizes_of_several_tensors_are_printed_as_they_are_given(kgen, monkeypatch):
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", list)
    assert "on the emulator at 8x4,4x16" in kgen("tune --kernel matmul.py:matmul --input 8x4,4x16").out
    assert "on 8x4,4x16" in kgen("cache list").out
    assert kgen("report").status == 0 and "Input 8x4,4x16 on" in Path("report.html").read_text()


def test_a_winner_is_tuned_shared_listed_and_reported_without_its_code(kgen, monkeypatch, tmp_path):
    monkeypatch.setattr("kgen.tuner.executors.visible_targets", list)
    assert kgen(f"tune {SCALE}").status == kgen("cache export winners.json").status == 0
    text = Path("winners.json").read_text()
    assert "__global__" not in text and "lambda" not in text

    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "another"))
    (winner,) = cache.read_winners("winners.json")
    monkeypatch.delitem(DEFINITIONS, winner.problem.layer.digest)
    assert kgen("cache import winners.json").status == kgen("cache prune").status == kgen("report").status == 0
    assert cache.all_winners() == [winner] and "scale@" in kgen("cache list").out
    assert "kgen show --kernel" in Path("report.html").read_text() and not winner.problem.layer.is_defined
    assert "estimate for 3x50" in kgen(f"show {SCALE}").err and kgen(f"compile {SCALE}").out.startswith("1 kernel")

    data = json.loads(text)
    data["winners"][0]["args"]["constants"]["factor"] = '"1; evil()"'
    Path("winners.json").write_text(json.dumps(data))
    assert kgen("cache import winners.json").status == 2


def test_an_edit_makes_only_that_kernels_winners_stale(kgen, monkeypatch):
    entries = [load_kernel(f"{name}.py:{name}").entry(torch.empty(9)) for name in ("scale", "softmax")]
    old, other = (Winner(entry.problem, H100.name, entry.shape, PYTORCH, 1.0) for entry in entries)
    cache.merge([old, other])
    Path("scale.py").write_text(Path("scale.py").read_text().replace("x[i] * {{ factor }}", "{{ factor }} * x[i]"))
    monkeypatch.delitem(DEFINITIONS, old.problem.layer.digest)  # as in a new process
    assert kgen("cache list --kernel scale.py:scale").out.count("(stale)") == 1
    assert kgen("cache prune --kernel scale.py:scale").status == 0 and cache.all_winners() == [other]
    del DEFINITIONS[load_kernel("scale.py:scale").definition.digest]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kernel scale.py --input 5", "FILE.py:NAME"),
        ("--kernel absent.py:scale --input 5", "no file absent.py"),
        ("--kernel scale.py:SOURCE --input 5", "no kgen.Kernel named SOURCE; it has scale"),
        ("--kernel scale.py:scale", "--input: is missing"),
        ("--kernel scale.py:scale --input 5", "factor"),
        (f"{SCALE} --arg oops", "NAME=VALUE"),
        (f"{SCALE} --dtype float32,int64", "one for each"),
        (f"{SCALE} --stride 2", "cannot be combined"),
        ("avg_pool1d --input 1x1x9 --kernel-size 2 --arg a=1", "needs --kernel"),
    ],
)
def test_bad_flags_are_named(kgen, flags, message):
    ran = kgen(f"show {flags}")
    assert ran.status == 2 and message in ran.err


def exported(kgen, flags):
    assert kgen(f"export {flags} -o out.py").status == 0
    text = Path("out.py").read_text()
    assert "import kgen" not in text and "from kgen" not in text
    exec(text, names := {})
    return names


def test_an_export_holds_the_source_and_the_launch_and_refuses_other_sizes(kgen):
    flags = "--kernel matmul.py:matmul --input 70x5,5x100"
    names = exported(kgen, flags)
    assert names["KERNEL_CODE"].strip() == kgen(f"show {flags}").out.strip()
    assert names["ARGUMENTS"] == [70, 100, 5] and "grid(4, 3, 1), block(16, 16, 1)" in names["CUDA_SOURCE"]
    with pytest.raises(ValueError, match="generated for inputs of"):
        names["ModelNew"]()(torch.ones(7, 5), torch.ones(5, 100))


@pytest.mark.gpu
def test_an_export_builds_and_runs(kgen):
    x = torch.randn(33, 1001, device="cuda", dtype=torch.float16)
    names = exported(kgen, "--kernel softmax.py:softmax --input 33x1001 --dtype float16")
    torch.testing.assert_close(names["run"](x), x.softmax(-1))
