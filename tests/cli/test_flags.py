import inspect
import subprocess
import sys

import pytest
import torch

from kgen import cache
from kgen.cli.layer_flags import FLAGS, LayerFlags
from kgen.problems import OPS, make_layer

CONV = "conv1d --input 2x4x64 --out-channels 4 --kernel-size 3"


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if hasattr(torch.nn, op.module or "")])
def test_each_constructor_argument_is_a_flag_with_pytorchs_default(op):
    kind = getattr(torch.nn, OPS[op].module)
    parameters = {name: p for name, p in inspect.signature(kind).parameters.items() if name not in ("device", "dtype")}
    assert parameters.keys() <= FLAGS.keys()
    required = {name: 2 for name, p in parameters.items() if p.default is p.empty}
    flags = LayerFlags(op, "1x2" + "x8" * OPS[op].rank, **{name: "2" for name in required})
    assert flags.entry().problem.layer == make_layer(op, {name: p.default for name, p in parameters.items()} | required)


@pytest.mark.parametrize("text", ["3x5", "3,5", "(3, 5)", "[3,5]"])
def test_a_size_for_each_axis(text):
    assert LayerFlags("max_pool2d", "1x2x8x8", kernel_size=text).entry().problem.layer.kernel_size == (3, 5)


@pytest.mark.parametrize(("text", "size"), [("7", (7, 7)), ("None,1", (None, 1)), ("(3, None)", (3, None))])
def test_an_output_size_may_keep_an_axis(text, size):
    assert LayerFlags("adaptive_avg_pool2d", "1x2x8x8", output_size=text).entry().problem.layer.output_size == size


def test_causal_padding_and_an_output_layout():
    flags = {"out_channels": "4", "kernel_size": "3", "padding": "[[2, 0]]", "output_layout": "channels_last"}
    problem = LayerFlags("conv1d", "2x4x64", **flags).entry().problem
    assert (problem.layer.row.padding, problem.output_layout) == ((2, 0), "channels_last")


def test_a_2d_convolutions_other_layouts_follow_the_inputs():
    def layouts(**flags):
        problem = LayerFlags("conv2d", "2x4x8x8", out_channels="4", kernel_size="3x1", **flags).entry().problem
        return problem.layout, problem.output_layout, problem.weight_layout

    assert layouts(layout="channels_last") == ("channels_last",) * 3
    assert layouts(layout="channels_last", weight_layout="contiguous") == (*["channels_last"] * 2, "contiguous")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("tune", "--file"),
        ("tune linear --input 2x4x64", "OP"),
        ("tune conv1d --out-channels 4 --kernel-size 3", "--input"),
        ("tune conv1d --input 2x4x64 --kernel-size 3", "--out-channels"),
        (f"tune {CONV} --input 2xfourx64", "--input"),
        (f"tune {CONV} --input 0x4x64", "--input"),
        (f"tune {CONV} --input 2x4x64x64", "--input"),
        (f"tune {CONV} --kernel-size 65", "--kernel-size"),
        (f"tune {CONV} --stride 0", "--stride"),
        (f"tune {CONV} --stride 1.5", "--stride"),
        (f"tune {CONV} --padding -1", "--padding"),
        (f"tune {CONV} --groups 3", "--groups"),
        (f"tune {CONV} --ceil-mode", "--ceil-mode"),
        (f"tune {CONV} --dtype float64", "--dtype"),
        (f"tune {CONV} --layout nhwc", "--layout"),
        (f"tune {CONV} --weight-layout channels_last", "--weight-layout"),
        ("tune conv2d --input 1x1x20000x20000 --out-channels 4 --kernel-size 3", "--input"),
        (f"tune {CONV} --gpu TPU", "--gpu"),
        (f"tune {CONV} --budget nan", "--budget"),
        (f"tune {CONV} --budget soon", "--budget"),
        (f"tune {CONV} --colour", "--colour"),
        (f"tune {CONV} --dilation", "--dilation"),
        ("tune --file missing.json", "missing.json"),
        ("bench --file missing.json --dtype fp16", "--dtype"),
        (f"show {CONV} --ptx --sass", "--sass"),
        (f"show {CONV} --pass forward_train", "--pass"),
        (f"export {CONV} -o nowhere/model.py", "nowhere"),
        ("export --kernelbench problem.py -o problem.py", "the input itself"),
        ("export --kernelbench missing.py -o .", "directory"),
        (f"report -o {'x' * 300}/report.html", "no folder"),
        ("export --kernelbench missing.py", "missing.py"),
        ("cache export", "FILE"),
        ("cache export --shipped", "no measured winner"),
        ("cache import", "FILE"),
        ("report -o .", "directory"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(kgen, line, named):
    status, out, err = kgen(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert named in err
    assert not cache.path().exists()


def test_only_commands_that_run_layers_import_torch(tmp_path):
    lines = [
        "--help",
        "--version",
        "tune --help",
        "cache list",
        "cache export -",
        "report",
        f"show {CONV}",
        f"export {CONV}",
    ]
    program = f"""if True:
        import sys
        from kgen.cli import main
        for line in {lines}:
            try:
                main(line.split())
            except SystemExit as exit:
                assert exit.code == 0, line
            assert not {{"torch", "optuna"}} & set(sys.modules), line"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
