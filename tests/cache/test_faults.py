"""Many processes, killed processes, and caches that cannot be used."""

import os
import pwd
import random
import resource
import signal
import sqlite3
import tempfile
import threading
import time
import warnings
from contextlib import closing
from unittest.mock import Mock

import pytest
import sqlite_utils  # noqa: F401  (once, and not in every child)

from kgen import cache
from kgen.cache import Binary, CacheError, database
from kgen.generator import H100
from tests.cache.records import CONV, SHAPE, TRIAL, finish, start, winner


def use_everything(cause):
    """No call fails, the winner holds for this process, and there is one warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            cache.save_binary("key", Binary(os.urandom(20_000)))
            cache.save_winner(winner(99))
            cache.save_trials(TRIAL)
            assert cache.binary("key") is None
            assert cache.trials(CONV, H100.name, SHAPE) == []
            assert winner(99) in cache.winners(CONV.layer)
    assert [(warning.category, cause in str(warning.message)) for warning in caught] == [(cache.CacheWarning, True)]
    assert cause in str(cache.failure())
    for write in (lambda: cache.merge([winner(98)]), cache.check_writable):
        with pytest.raises(CacheError):
            write()


def execute(sql):
    with closing(sqlite3.connect(cache.path(), isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def rewrite(change):
    cache.path().write_bytes(change(cache.path().read_bytes()))


FAULTS = {
    "text": (lambda: rewrite(lambda data: b"my notes\n" * 50), "damaged"),
    "cut short": (lambda: rewrite(lambda data: data[:9000]), "damaged"),
    "one bad page": (lambda: rewrite(lambda data: data[:4096] + b"\xaa" * 4096 + data[8192:]), "damaged"),
    "another program's": (lambda: execute("PRAGMA application_id = 0"), "damaged"),
    "newer": (lambda: execute(f"PRAGMA user_version = {database.VERSION + 1}"), "newer"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_or_newer_cache_is_left_as_it_is(fault):
    start(cache.save_winner, winner()).join()
    spoil, cause = FAULTS[fault]
    spoil()
    before = cache.path().read_bytes()
    use_everything(cause)
    with pytest.raises(CacheError, match=cause):
        cache.prune()
    assert cache.path().read_bytes() == before


@pytest.mark.parametrize("change", ["config = '[]'", "layer = '{}'", "input = '2x4'", "time_us = 'x'", "dtype = x'ff'"])
def test_a_garbled_row_is_damage(change):
    cache.save_winner(winner())
    execute(f"UPDATE winners SET {change}")
    with pytest.raises(CacheError, match="damaged"):
        cache.all_winners()


def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    use_everything("Not a directory")
    for read in (cache.all_winners, cache.prune):  # or an export would hold no winners, and say nothing
        with pytest.raises(CacheError, match="Not a directory"):
            read()


@pytest.mark.parametrize("folder", ["", "~/cache"])
def test_a_user_with_no_home_and_no_account(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KGEN_CACHE_DIR", folder)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", Mock(side_effect=KeyError("no such user")))
    finish(start(use_everything, "set KGEN_CACHE_DIR"))
    assert not list(tmp_path.iterdir())


def test_a_locked_cache_is_waited_for_once_and_used_when_free(monkeypatch):
    cache.save_winner(winner())
    waits, connect = [], sqlite3.connect
    with closing(connect(cache.path())) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(
            sqlite3, "connect", lambda at, *, timeout, **kw: waits.append(timeout) or connect(at, timeout=0, **kw)
        )
        use_everything("locked")
    assert [wait for wait in waits if wait] == [database.BRIEF_WAIT_S, database.LONG_WAIT_S]
    assert cache.all_winners() == [winner()]
    with cache.patiently():
        cache.binary("key")
    assert waits[-1] == database.LONG_WAIT_S


def test_a_read_only_cache_still_serves(monkeypatch):
    def as_reader():
        if os.geteuid() == 0:  # whom no permission binds
            os.setuid(65534)
        assert cache.binary("warm") == Binary(b"cubin")
        assert cache.winners(CONV.layer) == [winner()]
        use_everything("readonly")

    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("KGEN_CACHE_DIR", folder)
        cache.save_winner(winner())
        cache.save_binary("warm", Binary(b"cubin"))
        cache.path().chmod(0o444)
        os.chmod(folder, 0o555)
        finish(start(as_reader))


def test_a_full_disk_loses_nothing():
    def with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))
        use_everything("cannot be used")

    cache.save_winner(winner())
    finish(start(with_no_room))
    assert cache.all_winners() == [winner()]


def test_a_fork_during_another_threads_transaction():
    inside = threading.Event()

    def write_slowly():
        with database.transaction():
            inside.set()
            time.sleep(0.1)

    thread = threading.Thread(target=write_slowly)
    thread.start()
    inside.wait()
    finish(start(cache.merge, [winner()]))
    thread.join()
    assert cache.all_winners() == [winner()]


def test_a_writer_killed_halfway_through_the_file_is_undone_by_the_next_lookup():
    def die_while_writing():
        with database.transaction() as db:
            db.execute("DELETE FROM winners")
            resource.setrlimit(resource.RLIMIT_FSIZE, (cache.path().stat().st_size + 8192,) * 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # kills it as the commit grows the file
            db.execute("INSERT INTO binaries VALUES ('key', '', '', 0, 0, zeroblob(100000))")

    cache.save_winner(winner())
    child = start(die_while_writing)
    child.join()
    assert child.exitcode == -signal.SIGXFSZ
    assert cache.path().with_name("cache.db-journal").exists()
    assert cache.winners(CONV.layer) == [winner()]


def test_kill_at_any_point_keeps_every_committed_import_whole(tmp_path, monkeypatch):
    def import_for_ever(pipe):
        for batch in range(10_000):
            os.write(pipe, b".")
            cache.merge(winner(1 + 50 * batch + n) for n in range(50))

    delays = random.Random(0)
    for attempt in range(12):
        monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path / str(attempt)))
        reader, writer = os.pipe()
        child = start(import_for_ever, writer)
        os.close(writer)
        with open(reader, "rb") as progress:
            progress.read(1)
            time.sleep(delays.uniform(0, 0.005 * attempt))
            child.kill()
            child.join()
            committed = len(progress.read())
        assert len(cache.all_winners()) in (50 * committed, 50 * committed + 50)
        cache.check_writable()
        assert execute("PRAGMA integrity_check") == [("ok",)]
