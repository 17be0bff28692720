"""The SQLite file: where it is, its schema, and transactions that are safe from any thread or process.

A connection lasts for one transaction, so none crosses a thread or a fork. Reads use sqlite3 itself, because importing
sqlite-utils, which does the writing, takes longer than all of kgen.nn may.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

if TYPE_CHECKING:
    from sqlite_utils import Database

APPLICATION_ID = int.from_bytes(b"kgen")
# Version 2 has the tables of version 1, and also rows of fused problems (see `formats.key_row`), which version 1 would
# take for damage. So an older file is read as it is, and the first write only raises its version.
VERSION = 2
_KEY = """layer TEXT NOT NULL, dtype TEXT NOT NULL, layout TEXT NOT NULL, tf32 INTEGER NOT NULL, pass TEXT NOT NULL,
    gpu TEXT NOT NULL, input TEXT NOT NULL"""
_KEY_COLUMNS = ("layer", "dtype", "layout", "tf32", "pass", "gpu", "input")
BY_KEY = " AND ".join(f"{column} = ?" for column in _KEY_COLUMNS)
_SCHEMA = (
    f"""CREATE TABLE winners ({_KEY}, config TEXT NOT NULL, time_us REAL, torch_us REAL, floor_us REAL, runner_up TEXT,
    PRIMARY KEY ({", ".join(_KEY_COLUMNS)})) WITHOUT ROWID""",
    f"""CREATE TABLE trials (id INTEGER PRIMARY KEY, {_KEY}, config TEXT NOT NULL, status TEXT NOT NULL, time_us REAL,
    registers INTEGER, spill_bytes INTEGER, detail TEXT NOT NULL, revision TEXT NOT NULL)""",
    "CREATE INDEX trials_by_layer ON trials (layer, input)",
    """CREATE TABLE binaries (key TEXT PRIMARY KEY, revision TEXT NOT NULL, checksum TEXT NOT NULL,
    registers INTEGER NOT NULL, spill_bytes INTEGER NOT NULL, data BLOB NOT NULL)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
)

BRIEF_WAIT_S = 5.0  # for a lock, where a model is waiting
LONG_WAIT_S = 30.0  # where a measurement would be lost, and in `patiently`
_CHECKED_BYTES = 32 * 2**20  # a file up to this size is checked whole before a process first writes to it

_busy: set[tuple[Path, float]] = set()  # these waits ran out, and are not repeated until the lock has been seen free
_least_wait_s = 0.0
_sound: set[Path] = set()
_damaged: set[Path] = set()

# SQLite tracks a process's locks in memory. A child forked during a transaction would find them held for ever.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class CacheError(Exception):
    """The cache cannot be read or written. The message says where it is, and why."""


def path() -> Path:
    """The database file, which may not exist yet. Raises CacheError for a user with no home folder to keep it in."""
    try:
        folder = os.environ.get("KGEN_CACHE_DIR") or platformdirs.user_cache_dir("kgen", appauthor=False)
        return Path(os.path.abspath(Path(folder).expanduser()), "cache.db")
    except (KeyError, OSError, RuntimeError) as error:
        raise CacheError("the cache has no folder: set HOME, or set KGEN_CACHE_DIR to an absolute path") from error


def exists() -> bool:
    """Raises CacheError where that cannot be told, so that a cache out of reach does not pass for an empty one."""
    try:
        path().stat()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise CacheError(f"the cache {path()} cannot be used: {error.strerror}") from error
    return True


def damaged(reason: object) -> CacheError:
    """Stops this process from writing to the file, and gives the error to raise."""
    _damaged.add(path())
    return CacheError(f"the cache {path()} is damaged ({reason}); move it away to start a new one")


def query(sql: str, parameters: Sequence[Any] = (), wait_s: float = BRIEF_WAIT_S) -> list[Any]:
    """The rows of one SELECT, and none if there is no cache yet. Creates nothing."""
    if not exists():
        return []
    file = path()
    # Not "ro", which could not roll back what a killed writer left. A write-protected file still opens.
    with _connect(file, "rw", wait_s) as connection:
        connection.execute("BEGIN")
        return connection.execute(sql, parameters).fetchall() if _version(connection, file) else []


@contextmanager
def transaction(wait_s: float = LONG_WAIT_S) -> Iterator["Database"]:
    """All of its writes or none. Creates the cache if need be."""
    from sqlite_utils import Database

    file = path()
    with _connect(file, "rwc", wait_s) as connection:
        connection.execute("PRAGMA cache_spill = OFF")  # lets others read until the commit
        connection.execute("BEGIN IMMEDIATE")
        version = _version(connection, file)
        if not version:
            for statement in _SCHEMA:
                connection.execute(statement)
        elif file not in _sound and file.stat().st_size <= _CHECKED_BYTES:
            if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise damaged("it fails SQLite's check")
            _sound.add(file)
        if file in _damaged:
            raise damaged("an earlier read failed")
        if version < VERSION:
            connection.execute(f"PRAGMA user_version = {VERSION}")
        yield Database(connection, execute_plugins=False, recursive_triggers=False)
        connection.commit()


@contextmanager
def patiently() -> Iterator[None]:
    """Every wait of this process is long: for commands, which keep no model waiting."""
    global _least_wait_s
    _least_wait_s = LONG_WAIT_S
    try:
        yield
    finally:
        _least_wait_s = 0.0


def check_writable() -> None:
    """Raises CacheError unless results can be saved."""
    with transaction() as db:
        db.execute(f"PRAGMA user_version = {VERSION}")


def vacuum() -> None:
    """Gives the space of deleted rows back to the file system."""
    with _connect(path(), "rw", LONG_WAIT_S) as connection:
        connection.execute("VACUUM")


@contextmanager
def _connect(file: Path, mode: str, wait_s: float) -> Iterator[sqlite3.Connection]:
    wait_s = max(wait_s, _least_wait_s)
    timeout = 0 if (file, wait_s) in _busy else wait_s
    try:
        if mode == "rwc":
            file.parent.mkdir(parents=True, exist_ok=True)
        uri = f"{file.as_uri()}?mode={mode}"
        with _lock, closing(sqlite3.connect(uri, timeout=timeout, isolation_level=None, uri=True)) as connection:
            yield connection
        _busy.discard((file, wait_s))
    except OSError as error:
        raise CacheError(f"the cache {file} cannot be used: {error.strerror}") from error
    except (sqlite3.Error, UnicodeDecodeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise damaged(error) from error
        if code == sqlite3.SQLITE_BUSY:
            _busy.add((file, wait_s))
        raise CacheError(f"the cache {file} cannot be used: {error}") from error


def _version(connection: sqlite3.Connection, file: Path) -> int:
    """The file's format, or 0 for a new, empty file."""
    application, version, changes = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "schema_version")
    )
    if (application, version, changes) == (0, 0, 0):
        return 0
    if application != APPLICATION_ID:
        raise damaged("it is another program's database")
    if version > VERSION:
        raise CacheError(f"the cache {file} is from a newer kgen (format {version}); upgrade, or set KGEN_CACHE_DIR")
    return version
