"""The whole cache at once: listing, sharing and pruning. Unlike lookups, these raise CacheError or FileError."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kgen.cache import database, formats
from kgen.cache.records import Trial, Winner, revision
from kgen.cache.store import advance_generation, decoded, insert, select, stored_winner
from kgen.generator import PYTORCH, is_legal
from kgen.generator.registry import ALL_STRATEGIES
from kgen.generator.targets import KNOWN_GPUS
from kgen.ops.template import was_edited


@dataclass(frozen=True)
class Merged:
    added: int
    replaced: int
    kept: int  # the cache's own was at least as good


@dataclass(frozen=True)
class Pruned:
    winners: int
    trials: int
    binaries: int


def all_winners() -> list[Winner]:
    """The user's own."""
    return select(formats.row_winner, "SELECT * FROM winners", wait_s=database.LONG_WAIT_S)


def all_trials() -> list[Trial]:
    return select(formats.row_trial, "SELECT * FROM trials ORDER BY id", wait_s=database.LONG_WAIT_S)


def is_stale(winner: Winner) -> bool:
    """Whether this version cannot build it. On a GPU model that kgen has no data for, only its strategy is judged."""
    if winner.config == PYTORCH or not winner.problem.layer.is_defined:
        return was_edited(winner.problem.layer)
    target = KNOWN_GPUS.get(winner.gpu)
    return (
        not is_legal(winner.problem, winner.config, target) if target else winner.config.strategy not in ALL_STRATEGIES
    )


def merge(winners: Iterable[Winner]) -> Merged:
    """Adds all of them or none. Of two with one key, the better measured one stays."""
    added = replaced = kept = 0
    with database.transaction() as db:
        for winner in winners:
            old = stored_winner(db, winner.key)
            if old and _rank(old) <= _rank(winner):
                kept += 1
                continue
            insert(db, "winners", formats.winner_row(winner))
            added, replaced = added + (old is None), replaced + (old is not None)
    advance_generation()
    return Merged(added, replaced, kept)


def prune(trials: bool = False, binaries: bool = False, dry_run: bool = False) -> Pruned:
    """Deletes stale winners, and the trials and binaries of other templates or, on request, all of them."""
    if not database.exists():
        return Pruned(0, 0, 0)
    with database.transaction() as db:
        winners = decoded(formats.row_winner, db.execute("SELECT * FROM winners").fetchall())
        stale = [winner for winner in winners if is_stale(winner)]
        for winner in stale:
            db.execute(f"DELETE FROM winners WHERE {database.BY_KEY}", formats.key_row(winner.key))
        counts = [
            db.execute(f"DELETE FROM {table} WHERE ? OR revision != ?", [everything, revision()]).rowcount
            for table, everything in (("trials", trials), ("binaries", binaries))
        ]
        if dry_run:
            db.conn.rollback()
    if not dry_run:
        advance_generation()
        database.vacuum()
    return Pruned(len(stale), *counts)


def _rank(winner: Winner) -> tuple[bool, bool, float]:
    return (not winner.measured, is_stale(winner), winner.time_us or math.inf)
