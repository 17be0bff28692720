import json
import multiprocessing
from dataclasses import replace
from unittest.mock import Mock

import pytest

from kgen.problems import files, recording
from kgen.problems.files import Entry, FileError, read_layers, write_layers
from kgen.problems.recording import Recording
from tests.cache.records import CONV, FUSED
from tests.problems.test_files import CLEAN, POOL


@pytest.fixture
def file(tmp_path):
    return tmp_path / "layers.json"


def batch_of(size, **fields):
    return replace(POOL, shape=(size, 3, 8, 8), **fields)


def record_as_rank(file, rank):
    own = Recording(file)
    for _ in range(5):
        own.add([replace(POOL, count=2), batch_of(rank + 2)])


def test_ranks_record_at_once_and_lose_no_count(file):
    ranks = [multiprocessing.get_context("fork").Process(target=record_as_rank, args=(file, n)) for n in range(6)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert {entry.shape[0]: entry.count for entry in read_layers(file)} == {1: 60} | dict.fromkeys(range(2, 8), 5)
    assert list(file.parent.glob("*layers*")) == [file]


@pytest.mark.parametrize("text", ["print('my program')", "[\n 1,\n 2\n]\n", '[\n {"op": "mine"}\n]\n', "{}"])
def test_any_other_file_is_left_alone(file, text):
    file.write_text(text)
    with pytest.raises(FileError):
        Recording(file).add([POOL])
    assert file.read_text() == text


@pytest.mark.parametrize(("indent", "encoding"), [(None, "utf-8"), (1, "utf-8"), (2, "utf-16")])
def test_a_users_fields_and_spellings_stay(file, indent, encoding):
    ran = CLEAN | {"input": "1x3x8x8", "dtype": "half", "note": {"by": "Zo\xeb"}, "fill": "negative"}
    idle = CLEAN | {"name": "a" * 300, "note": "keep me"}
    file.write_text(json.dumps([ran, idle], indent=indent) + "\n", encoding)
    for _ in range(2):
        Recording(file).add([POOL])
    assert json.loads(file.read_bytes()) == [ran | {"count": 3}, idle]


def test_names_and_fusions_are_counted_apart(file):
    entries = [Entry(problem, (2, 4, 64), name) for problem in (CONV, FUSED) for name in ("", "stem", "head")]
    for _ in range(2):
        Recording(file).add(entries)
    assert read_layers(file) == [replace(entry, count=2) for entry in entries]


def test_a_full_file_keeps_notes_and_then_the_most_traffic(file, monkeypatch):
    monkeypatch.setattr(files, "MAX_ENTRIES", 3)
    file.write_text(json.dumps([CLEAN | {"note": "the smallest"}]))
    Recording(file).add([batch_of(3), batch_of(2, count=9), batch_of(9)])
    assert read_layers(file) == [POOL, batch_of(2, count=9), batch_of(9)]


def test_a_file_never_grows_past_what_can_be_read(file, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    Recording(file).add(batch_of(size) for size in range(1, 30))
    assert read_layers(file)[-2:] == [batch_of(28), batch_of(29)]


def test_a_problem_is_parsed_once_however_many_sizes_it_has(file, monkeypatch):
    write_layers(file, map(batch_of, range(1, 500)))
    monkeypatch.setattr(recording, "parse_entry", Mock(wraps=files.parse_entry))
    Recording(file).add([POOL])
    assert recording.parse_entry.call_count == 1
