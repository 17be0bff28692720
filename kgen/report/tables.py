"""Tables as plain text that fits a terminal."""

import textwrap
from collections.abc import Iterable, Sequence
from io import StringIO

from kgen.problems.files import one_line
from kgen.report.wording import MISSING

_LEAST_TEXT_WIDTH = 28  # a column of text is folded to no less than this


def table_text(
    columns: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[str] = (), width: int | None = None
) -> str:
    """Leaves out columns that say nothing, and cuts no cell short. Control characters become spaces.

    `numbers` names the columns that are aligned right. To fit `width`, the other columns fold. Where that is not
    enough, each row becomes a short paragraph. With no width, each row is one line.
    """
    from rich.box import Box
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table

    records = [dict(zip(columns, map(one_line, row), strict=True)) for row in rows]
    shown = [name for name in columns if any(row[name] not in ("", MISSING) for row in records)]
    full = {name: max(map(cell_len, [name, *(row[name] for row in records)])) for name in shown}
    least = {name: size if name in numbers else min(size, _LEAST_TEXT_WIDTH) for name, size in full.items()}
    gaps = 2 * (len(shown) - 1)
    width = width or sum(full.values()) + gaps
    spare = width - gaps - sum(least.values())
    if spare < 0:
        return "\n".join(line for row in records for line in _paragraph({name: row[name] for name in shown}, width))

    rule_under_head = Box("    \n" * 2 + " -- \n" + "    \n" * 5, ascii=True)  # in ASCII, which every terminal has
    table = Table(box=rule_under_head, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in shown:
        extra = min(spare, full[name] - least[name])
        spare -= extra
        table.add_column(
            name, justify="right" if name in numbers else "left", width=least[name] + extra, overflow="fold"
        )
    for row in records:
        table.add_row(*(row[name] for name in shown))
    text = StringIO()
    console = Console(file=text, width=max(width, 1), color_system=None, force_jupyter=False, markup=False, emoji=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _paragraph(row: dict[str, str], width: int) -> list[str]:
    """The first cell, and under it the others with their headings."""
    (_, title), *others = row.items()
    # A short cell stays on one line with its heading, since textwrap does not break at a no-break space.
    cells = (f"{name}: {cell}" for name, cell in others if cell not in ("", MISSING))
    joined = ", ".join(cell.replace(" ", "\xa0") if len(cell) < _LEAST_TEXT_WIDTH else cell for cell in cells)
    details = textwrap.wrap(joined, width, initial_indent="  ", subsequent_indent="  ")
    return [*textwrap.wrap(title, width), *(line.replace("\xa0", " ") for line in details)]
