"""What models and the tuner ask of the cache. None of it raises: a cache that cannot be used costs one warning."""

import contextlib
import hashlib
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kgen.cache import database, formats
from kgen.cache.database import CacheError
from kgen.cache.records import Binary, Key, Trial, Winner, revision
from kgen.cache.shipped import shipped_winners
from kgen.ops import op_of
from kgen.problems import Layer, Problem, Shape
from kgen.problems.files import one_line

if TYPE_CHECKING:
    from sqlite_utils import Database

T = TypeVar("T")

_failures: dict[Path | None, CacheError] = {}
_unsaved: dict[Path | None, dict[Key, Winner]] = {}
_generation = 0


class CacheWarning(UserWarning):
    """The cache is locked, read-only, full, damaged or from a newer version."""


def winners(layer: Layer) -> list[Winner]:
    """The user's and then the shipped winners of a layer and of its gradients: every dtype, layout, fusion and GPU."""
    any_shape = (1,) * (layer.rank + 2)
    layers = {layer, *(layer.for_pass(pass_, any_shape)[0] for pass_ in op_of(layer).training_passes)}
    own = {}
    with _tolerating():
        sql = "SELECT * FROM winners WHERE " + " OR ".join(["layer BETWEEN ? AND ?"] * len(layers))
        bounds = [bound for each in layers for bound in formats.layer_range(each)]
        own = {winner.key: winner for winner in select(formats.row_winner, sql, bounds)}
    for winner in list(_unsaved.get(_place(), {}).values()):
        if winner.problem.layer in layers and _replaces(winner, own.get(winner.key)):
            own[winner.key] = winner
    return [*own.values(), *(winner for each in layers for winner in shipped_winners(formats.layer_key(each)))]


def save_winner(winner: Winner) -> None:
    """Replaces the winner with the same key, unless that was measured and this is an estimate.

    If the cache cannot be written, the winner still holds for this process.
    """
    unsaved = _unsaved.setdefault(_place(), {})
    if _replaces(winner, unsaved.get(winner.key)):
        unsaved[winner.key] = winner
        with _tolerating():
            with database.transaction() as db:
                if _replaces(winner, stored_winner(db, winner.key)):
                    insert(db, "winners", formats.winner_row(winner))
            unsaved.pop(winner.key, None)
    advance_generation()


def failure() -> CacheError | None:
    """What this process was warned of, if anything: some of its results may not have been saved."""
    return _failures.get(_place())


def generation() -> int:
    """A number that changes whenever this process changes a winner, so that live modules know to look again."""
    return _generation


def advance_generation() -> None:
    global _generation
    _generation += 1


def trials(problem: Problem, gpu: str, shape: Shape) -> list[Trial]:
    """In the order in which they were saved, of every revision."""
    with _tolerating():
        sql = f"SELECT * FROM trials WHERE {database.BY_KEY} ORDER BY id"
        return select(formats.row_trial, sql, formats.key_row((problem, gpu, shape)))
    return []


def save_trials(*found: Trial) -> None:
    """Appends them, in one transaction."""
    with _tolerating(), database.transaction() as db:
        for trial in found:
            insert(db, "trials", formats.trial_row(trial))


def binary(key: str) -> Binary | None:
    """None if it is missing or damaged: compile it again, and save it over the old one."""
    with _tolerating():
        sql = "SELECT checksum, registers, spill_bytes, CAST(data AS BLOB) FROM binaries WHERE key = ?"
        for checksum, registers, spill_bytes, packed in database.query(sql, [key]):
            if packed and checksum == _checksum(key, registers, spill_bytes, packed):
                return Binary(zlib.decompress(packed), registers, spill_bytes)
    return None


def save_binary(key: str, compiled: Binary) -> None:
    fields = (compiled.registers, compiled.spill_bytes, zlib.compress(compiled.data, 1))
    with _tolerating(), database.transaction(database.BRIEF_WAIT_S) as db:
        insert(db, "binaries", (key, revision(), _checksum(key, *fields), *fields))


def select(
    decode: Callable[[Any], T], sql: str, parameters: Sequence[Any] = (), wait_s: float = database.BRIEF_WAIT_S
) -> list[T]:
    return decoded(decode, database.query(sql, parameters, wait_s))


def decoded(decode: Callable[[Any], T], rows: list[Any]) -> list[T]:
    try:
        return [decode(row) for row in rows]
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise database.damaged(f"a row is unreadable: {error}") from error


def stored_winner(db: "Database", key: Key) -> Winner | None:
    rows = db.execute(f"SELECT * FROM winners WHERE {database.BY_KEY}", formats.key_row(key)).fetchall()
    return decoded(formats.row_winner, rows)[0] if rows else None


def insert(db: "Database", table: str, row: Sequence[Any]) -> None:
    db.execute(f"INSERT OR REPLACE INTO {table} VALUES ({_slots(row)})", row)


def _place() -> Path | None:
    """Which cache is in use, or None if there is no folder for one."""
    try:
        return database.path()
    except CacheError:
        return None


def _slots(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


def _replaces(new: Winner, old: Winner | None) -> bool:
    return old is None or new.measured or not old.measured


def _checksum(key: str, registers: int, spill_bytes: int, packed: bytes) -> str:
    return hashlib.sha256(f"{key} {registers} {spill_bytes} ".encode() + packed).hexdigest()


@contextlib.contextmanager
def _tolerating() -> Iterator[None]:
    try:
        yield
    except CacheError as error:
        if _place() not in _failures:
            _failures[_place()] = CacheError(*error.args)
            warnings.warn(one_line(f"kgen: {error}. Results are not affected."), CacheWarning, stacklevel=4)
