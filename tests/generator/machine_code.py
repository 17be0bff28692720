"""Reads compiled kernels: their bytes, and their instructions with the paths between them."""

import re
import struct
from typing import NamedTuple

from kgen.runtime import disassemble


class Instruction(NamedTuple):
    text: str
    successors: list  # the places of the instructions that may come next
    reads: set  # the numbers of its general registers
    writes: set

    @property
    def opcode(self):
        return re.match(r"(?:@\S+ )?(\w+)", self.text)[1]


def machine_code(cubin):
    """The instructions of each kernel in a cubin, which is a 64-bit ELF file, by the kernel's name."""
    (table,), (entry_size, count, names_index) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<3H", cubin, 58),
    )
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * entry_size) for index in range(count)]
    names = cubin[sections[names_index][1] :]
    named = {names[name:].partition(b"\0")[0].decode(): cubin[start : start + size] for name, start, size in sections}
    kernels = {name.removeprefix(".text."): code for name, code in named.items() if name.startswith(".text.")}
    assert kernels
    return kernels


def control_flow(cubin):
    """All instructions, and the place of each kernel's first. A call is followed by the instruction after it too."""
    places, rows = {}, []
    for line in disassemble(cubin, "--print-life-ranges", "--life-range-mode", "narrow").splitlines():
        code, _, table = line.partition("// |")
        marks = table.partition("|")[0]  # a column for each register: v is a read, ^ a write, and x both
        if "#" in marks:
            first_column = marks.index("0")
        elif label := re.match(r"(\S+):", code):
            places[label[1]] = len(rows)
        elif text := re.search(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", code):
            used = [{mark.start() - first_column for mark in re.finditer(kind, marks)} for kind in ("[vx]", "[x^]")]
            rows.append(Instruction(text[1], [], *used))
    for place, each in enumerate(rows):
        if each.opcode in ("BRA", "CALL"):
            each.successors.append(places[re.search(r"`\((.*)\)", each.text)[1]])
        if each.opcode == "CALL":  # nvdisasm marks every register, but the callee's own instructions say which
            each.reads.clear()
            each.writes.clear()
        if not re.fullmatch(r"EXIT|RET.*|BPT.*|BRA `\S+|CALL\S* `\(\.L\S+", each.text):
            each.successors.append(place + 1)
    return rows, {name.removeprefix(".text."): place for name, place in places.items() if name.startswith(".text.")}
