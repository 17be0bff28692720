"""Adds counts to a layer file. KGEN_RECORD runs this module as a process beside the program that it records.

The program therefore never waits for the file, however large, and what it has sent is written even if it is killed.
"""

import json
import os
import pickle
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from kgen.problems import Problem, Shape, files
from kgen.problems.files import Entry, FileError, entry_json, parse_entry, parse_list, read_json, write_text

WRITE_EVERY_S = 7.0

# How `files.json_list` lays a list out, with one entry a line.
_OPENING, _BETWEEN, _CLOSING = "[\n ", ",\n ", "\n]\n"


@dataclass(eq=False)
class _Line:
    """An entry as the file spells it, with every field that its author gave."""

    text: str
    key: str  # the same for entries that differ only in their counts, notes and spelling
    problem: Problem
    shape: Shape
    count: int
    has_note: bool

    @cached_property
    def worth(self) -> tuple[bool, int]:
        """Which entries a full file keeps: those with a note, and then those with the most traffic."""
        return self.has_note, self.count * self.problem.nbytes(self.shape)

    def plus(self, count: int) -> "_Line":
        total = min(self.count + count, 2**63 - 1)
        return replace(self, text=json.dumps(json.loads(self.text) | {"count": total}), count=total)


class Recording:
    """A layer file that any number of processes add to at once. Each line is parsed once, until it changes."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        self._lines: dict[str, _Line] = {}
        self._spellings: dict[str, tuple[Problem, int]] = {}
        self._numbers: dict[Problem, int] = {}  # a short name for each problem, for keys

    def add(self, entries: Iterable[Entry]) -> None:
        """Raises FileError, and changes nothing, if the file holds anything but a list of layers."""
        texts = (json.dumps(entry_json(entry)) for entry in entries)
        new = [self._line(json.loads(text), text) for text in texts]
        if not self._lines and os.path.isfile(self.path):
            _fitting(self._read() + new)  # the slow first reading, done where other ranks need not wait for it
        with _locked(self.path):
            lines = self._read()
            places = {line.key: place for place, line in enumerate(lines)}
            for line in new:
                place = places.setdefault(line.key, len(lines))
                if place == len(lines):
                    lines.append(line)
                else:
                    lines[place] = lines[place].plus(line.count)
            if lines:
                write_text(self.path, _OPENING + _BETWEEN.join(line.text for line in _fitting(lines)) + _CLOSING)
        self._lines = {line.text: line for line in lines}

    def _read(self) -> list[_Line]:
        lines = self._read_by_line() if os.path.getsize(self.path) else []
        if lines is None:
            lines = parse_list(self.path, read_json(self.path), self._line, files.MAX_ENTRIES)
        self._lines = self._lines or {line.text: line for line in lines}
        return lines

    def _read_by_line(self) -> list[_Line] | None:
        """None unless the file is laid out as kgen writes it, and sound."""
        with suppress(ValueError, AttributeError, RecursionError), open(self.path, encoding="utf-8") as file:
            whole = file.read(files.MAX_FILE_BYTES)
            if whole.startswith(_OPENING) and whole.endswith(_CLOSING):
                texts = whole[len(_OPENING) : -len(_CLOSING)].split(_BETWEEN)
                return [self._lines.get(text) or self._line(json.loads(text), text) for text in texts]
        return None

    def _line(self, item: dict[str, Any], text: str | None = None) -> _Line:
        """A large file has few problems at many sizes, so each spelling of a problem is parsed only once."""
        name, shape, count = item.get("name", ""), item.get("input", ""), item.get("count", 1)
        plain = type(name) is str and type(count) is int and type(shape) is list and set(map(type, shape)) == {int}
        spelling = repr(item | {"input": (len(shape), shape[1:2]), "name": 0, "count": 0, "note": 0}) if plain else ""
        known = self._spellings.get(spelling)
        if known is None:
            entry = parse_entry(item)
            known = entry.problem, self._numbers.setdefault(entry.problem, len(self._numbers))
            if plain and list(entry.shape) == shape:  # otherwise parsing changes the input, and cannot be skipped
                self._spellings[spelling] = known
            name, shape, count = entry.name, list(entry.shape), entry.count
        problem, number = known
        return _Line(text or json.dumps(item), f"{number} {shape} {name}", problem, tuple(shape), count, "note" in item)


def _fitting(lines: list[_Line]) -> list[_Line]:
    """Those that a layer file has room for, in their order."""
    room = files.MAX_FILE_BYTES - len(_OPENING + _CLOSING) - len(_BETWEEN) * len(lines)
    size, count = sum(len(line.text) for line in lines), len(lines)
    if count <= files.MAX_ENTRIES and size <= room:
        return lines
    dropped = set()
    for line in sorted(lines, key=lambda line: line.worth):
        if count <= files.MAX_ENTRIES and size <= room:
            break
        dropped.add(line)
        size, count = size - len(line.text), count - 1
    return [line for line in lines if line not in dropped]


@contextmanager
def _locked(path: str | Path) -> Iterator[None]:
    """Holds the system's lock on the file itself, which a killed process gives up."""
    if sys.platform == "win32":
        raise FileError(f"{path}: recording needs Linux or macOS")
    import fcntl

    while True:
        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):  # else the last holder replaced the file
                yield
                return


def serve(path: str, pipe: BinaryIO) -> None:
    """Records batches of (problem, shape, name, count) until None comes or the sender is gone."""
    recording, due = Recording(path), 0.0
    counts: Counter[Entry] = Counter()
    while True:
        try:
            batch = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            batch = None
        for problem, shape, name, count in batch or ():
            counts[Entry(problem, shape, name)] += count
        if counts and (batch is None or time.monotonic() >= due):
            recording.add(replace(entry, count=count) for entry, count in counts.items())
            counts.clear()
            due = time.monotonic() + WRITE_EVERY_S
        if batch is None:
            return


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers signal every process of a job; this one ends with it
    try:
        serve(sys.argv[1], sys.stdin.buffer)
    except FileError as error:
        sys.exit(str(error))
    except (OSError, ValueError) as error:
        sys.exit(f"{sys.argv[1]}: {getattr(error, 'strerror', error)}")
