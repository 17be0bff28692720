"""The docs name everything that a user can type, and what they tell users to type exists."""

import importlib
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from kgen.cli import app
from kgen.cli.layer_flags import FLAGS, LayerFlags
from kgen.generator import TARGETS, default_config
from kgen.problems import Problem, make_layer
from kgen.problems.files import read_layers
from kgen.runtime import Emulator

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/cli.md").read_text("utf-8")


def walk(name, command):
    yield name, command
    for part, each in getattr(command, "commands", {}).items():
        yield from walk(f"{name} {part}", each)


COMMANDS = dict(walk("kgen", typer.main.get_command(app)))


def check_examples(text):
    """Parses each line that starts with `kgen`, and returns how many there are."""
    lines = re.findall(r"^ *(?:\$ )?(kgen (?:tune|show|bench|compile|export|report|cache)\b[^|>#&\n]*)", text, re.M)
    for line in lines:
        name = max((name for name in COMMANDS if line.startswith(name)), key=len)
        values = COMMANDS[name].make_context(name, shlex.split(line.removeprefix(name))).params
        if values.get("op"):
            LayerFlags(**{field: values[field] for field in FLAGS}).entry()
    return len(lines)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_and_flag_is_documented_with_an_example(name):
    command = COMMANDS[name]
    assert f"`{name}" in REFERENCE
    for flag in (flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")):
        assert re.search(f"[` ]{flag}[` ]", REFERENCE), flag
    assert check_examples(command.help) and name in command.help


def test_each_environment_variable_and_gpu_is_documented():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "kgen").rglob("*.py"))
    # KGEN_ENTRY is a macro of the emulator.
    assert set(re.findall(r'"(KGEN_[A-Z_]+)"', source)) - {"KGEN_ENTRY"} == set(
        re.findall(r"`(KGEN_[A-Z_]+)", REFERENCE)
    )
    assert ", ".join(TARGETS) in REFERENCE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    check_examples("".join(re.findall(r"```(?:sh|bash|console)\n(.*?)```", text, re.S)).replace("\\\n", " "))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


# Every Python name that the docs of a release have shown, with the parameters that they showed. Never remove one.
PUBLISHED = {
    "kgen": "convert(model) enabled explain(model,backward) source(layer,x,pass_,gpu) tune(model,backward,budget)",
    "kgen.nn": "Conv1d ConvTranspose1d AvgPool1d AvgPool2d AvgPool3d MaxPool1d MaxPool2d MaxPool3d",
    "kgen.nn.functional": "conv1d conv_transpose1d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d",
    "kgen.nn.choice": "refresh",
    "kgen.cache": "CacheWarning",
    "kgen.generator": "H100 TARGETS default_config",
    "kgen.problems": "Problem make_layer",
    "kgen.runtime": "Emulator LaunchError",
    "kgen.tuner.check": "check(problem,config,shape) WrongResult",
    "kgen.export": "export_layer(problem,shape,target,config) read_kernelbench(path,tf32) ExportError "
    "export_kernelbench(target,config)",
}


@pytest.mark.parametrize("module", PUBLISHED)
def test_published_names_still_exist(module):
    for name, parameters in re.findall(r"(\w+)(?:\((.*?)\))?", PUBLISHED[module]):
        found = getattr(importlib.import_module(module), name)
        if parameters:
            assert set(parameters.split(",")) <= inspect.signature(found).parameters.keys(), name


def test_published_dotted_names_need_only_import_kgen():
    program = "import kgen; kgen.nn.MaxPool1d(2); kgen.nn.choice.refresh(); kgen.cache.CacheWarning; kgen.nn.functional"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_published_way_to_check_a_config():
    from kgen.tuner.check import check

    layer = make_layer("conv1d", {"in_channels": 32, "out_channels": 32, "kernel_size": 3})
    problem, shape, a100 = Problem(layer, "float16"), (2, 32, 100), TARGETS["A100"]
    check(
        problem, default_config(problem, a100, shape), shape, Emulator(a100), misalign=1
    )  # raises if a result is wrong


def test_the_layer_files_in_the_docs_are_read(tmp_path):
    examples = re.findall(r"```json\n(.*?)```", (ROOT / "docs/layer-files.md").read_text("utf-8"), re.S)
    for text in examples:
        (tmp_path / "layers.json").write_text(text)
        assert read_layers(tmp_path / "layers.json")
    assert examples


def test_the_tables_of_whole_models_show_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for page, text in importlib.import_module("model_table").pages().items():
        assert "| Over PyTorch's best |" in text and page.read_text("utf-8") == text
