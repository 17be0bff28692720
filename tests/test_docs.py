"""The docs name everything that a user can type, and what they tell users to type exists."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from kgen.cli import app
from kgen.cli.layer_flags import FLAGS, LayerFlags
from kgen.generator import TARGETS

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
