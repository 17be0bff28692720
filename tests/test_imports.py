"""Imports go one way: down the table of docs/architecture.md, and in no cycle inside a folder.

Every import statement counts, also one in a function or under TYPE_CHECKING.
"""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "kgen").rglob("*.py"))
}


@cache
def imported_by(module):
    """The modules of kgen that it names. `from a import b` names a.b if that is a module, and otherwise a."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{each.name}" for each in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


def documented_rows():
    """The row of each folder or file of kgen/ in the page's table, from the top."""
    section = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Layout")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:\.py)?`", cell)}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def test_no_import_is_in_a_cycle():
    TopologicalSorter({module: imported_by(module) for module in FILES}).prepare()  # its error lists the cycle


def test_the_table_lists_every_part():
    assert documented_rows().keys() == {*map(part_of, FILES), "templates"}


def test_imports_go_down_the_table():
    rows = documented_rows()
    pairs = [(module, other) for module in FILES for other in imported_by(module) if part_of(module) != part_of(other)]
    assert pairs
    assert [(module, other) for module, other in pairs if rows[part_of(module)] >= rows[part_of(other)]] == []
