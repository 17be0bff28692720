import json
from dataclasses import replace
from pathlib import Path

import pytest

from kgen.problems import Problem, files, make_layer
from kgen.problems.files import Entry, FileError, read_layers, write_layers

ROOT = Path(__file__).parents[2]
CLEAN = {
    "op": "max_pool2d",
    "input": [1, 3, 8, 8],
    "dtype": "float16",
    "args": {"kernel_size": [2, 2], "stride": [1, 1]},
}
POOL = Entry(Problem(make_layer("max_pool2d", {"kernel_size": 2, "stride": 1}), "float16"), (1, 3, 8, 8))
CONV = {"op": "conv1d", "input": [2, 4, 9], "args": {"out_channels": 4, "kernel_size": 3}}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "layers.json"


def read(file, items, **options):
    file.write_text(json.dumps(items))
    return read_layers(file, **options)


@pytest.mark.parametrize("path", [*(ROOT / "benchmarks/workloads").glob("*.json"), ROOT / "tests/edge_cases.json"])
def test_every_pass_of_the_projects_lists_round_trips(path, file):
    entries = read_layers(path)
    assert [entry.name for entry in entries] == [item["name"] for item in json.loads(path.read_bytes())]
    passes = [each for entry in entries for each in entry.training_passes()]
    write_layers(file, passes)
    assert read_layers(file, tf32=False) == passes


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"dtype": "fp16"},
        {"dtype": "torch.float16"},
        {"dtype": "Half"},
        {"op": "nn.MaxPool2d"},
        {"input": "1x3x8x8"},
        {"input": [3, 8, 8]},
        {"input": [1.0, 3.0, 8.0, 8.0]},
        {"layout": None, "name": None},
        {"layout": "torch.contiguous_format"},
        {"args": {"kernel_size": 2, "stride": 1}},
        {"fill": "negative", "note": "anything"},
    ],
)
def test_other_spellings_read_the_same(file, change):
    assert read(file, [CLEAN | change]) == [POOL]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(file, encoding):
    file.write_text(json.dumps([CLEAN], indent=2), encoding, newline="\r\n")
    assert read_layers(file) == [POOL]


def test_a_name_becomes_one_short_line(file):
    names = [entry.name for entry in read(file, [CLEAN | {"name": name} for name in ("Zo\xeb\n\x1b[2J ", "a" * 999)])]
    assert names == ["Zo\xeb  [2J", "a" * files.MAX_NAME]


def test_an_entrys_own_tf32_beats_the_default(file):
    items = [CONV, CONV | {"tf32": True}, CONV | {"tf32": False}]
    assert [entry.problem.tf32 for entry in read(file, items)] == [True, True, False]
    assert [entry.problem.tf32 for entry in read(file, items, tf32=False)] == [False, True, False]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"op": "linear"}, "op"),
        ({"op": None}, "op"),
        ({"dtype": "float64"}, "dtype"),
        ({"dtype": ["float32"]}, "dtype"),
        ({"layout": "nhwc; #include <x>"}, "layout"),
        ({"input": [2, 4, -9]}, "input"),
        ({"input": [2, 4, 9.5]}, "input"),
        ({"input": [2, 0, 9]}, "input"),
        ({"input": [9]}, "input"),
        ({"input": [10**30, 4, 9]}, "input"),
        ({"input": [2, 4, 2]}, "kernel_size"),
        ({"args": [4, 3]}, "args"),
        ({"args": {"out_channels": 4, "kernel_size": "3*/"}}, "kernel_size"),
        ({"args": {"out_channels": 4, "kernel": 3}}, "kernel"),
        ({"dytpe": "float16"}, "dytpe"),
        ({"name": ["a"]}, "name"),
        ({"count": 0}, "count"),
        ({"tf32": "no"}, "tf32"),
        ({"pass": "forward_train"}, "pass"),
        ({"output_layout": "nhwc"}, "output_layout"),
        ({"output_layout": "channels_last", "pass": "grad_weight"}, "output_layout"),
        ({"fusion": "relu"}, "fusion"),
        ({"fusion": {"epilogue": {"operands": [], "steps": [], "results": [["x; trap()", "float32"]]}}}, "fusion"),
    ],
)
def test_a_bad_entry_is_named_by_position_and_field(file, change, field):
    with pytest.raises(FileError, match=f"entry 2.*: field '{field}': ") as raised:
        read(file, [CLEAN, CONV | change])
    assert str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON at line 1"),
        (b'[\n{"op": }]', "not JSON at line 2"),
        (b"{}", "expected a JSON list"),
        (b"[3]", "entry 1: must be an object"),
        (b'[{"op": "conv1d", "op": "conv1d"}]', "'op' twice"),
        (b'["\xff"]', "decode"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" + b"0," * files.MAX_ENTRIES + b"0]", "the limit is 100000"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(file, data, cause):
    file.write_bytes(data)
    with pytest.raises(FileError, match=cause):
        read_layers(file)


def test_a_huge_file_is_refused(file):
    with file.open("wb") as handle:
        handle.truncate(2**33)
    with pytest.raises(FileError, match="limit of 64 MiB"):
        read_layers(file)


@pytest.mark.parametrize("pass_", ["forward", "grad_input"])
def test_a_fusion_and_an_output_layout_round_trip(file, pass_):
    fusion = {"epilogue": {"operands": [["c", "float32"]], "steps": ["add x a0"], "results": [["v0", "float16"]]}}
    (entry,) = read(file, [CONV | {"pass": pass_, "fusion": fusion, "output_layout": "channels_last"}])
    assert (entry.problem.output_layout, entry.problem.fusion.epilogue.steps) == (
        "channels_last",
        (("add", "x", "a0"),),
    )
    write_layers(file, [entry])
    assert read_layers(file) == [entry]


def test_a_name_from_a_model_is_safe_to_print():
    assert str(replace(POOL, name="a\x1b[2J\x9b")) == "a [2J"
