"""Where direct_toeplitz puts its filters and sums in shared memory, so that a warp's accesses spread over the banks."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from kgen.generator.sizes import round_up


@cache
def conflicts(starts: tuple[int, ...], step: int, vector: int = 1) -> float:
    """How many times slower a warp's access is than the best.

    Each four lanes begin at one of the 8 `starts`, and lie `step` words apart. Each lane takes `vector` words.
    """
    lanes, together = [start + quarter * step for start in starts for quarter in range(4)], 32 // vector
    parts = ({*lanes[first : first + together]} for first in range(0, 32, together))
    return sum(max(Counter(word % 32 for word in part).values()) for part in parts) / vector


@dataclass(frozen=True)
class Table:
    """The filters of one input channel. All but `conflicts` count elements."""

    margin: int  # zeros before the first line
    pitch: int  # of the lines
    odd_copy: int  # where a second table starts, or 0
    size: int
    conflicts: float


@cache
def plan_table(lines: int, length: int, columns: int, step: int, skew: int, per_word: int, vector: int) -> Table:
    """For rows of `length` elements, which are shifted by `step` for each column, and by up to `skew` more.

    A line's last zeros also serve as the next line's first.
    """
    margin = round_up((columns - 1) * step + skew, per_word)
    has_odd_rows = per_word == 2 and (skew > 0 or (columns > 1 and step % 2 == 1))

    def with_pitch(pitch: int) -> Table:
        size = margin + lines * pitch
        odd_copy = (round_up(size + 32, 64) - 31) * has_odd_rows  # in the other half of the banks
        starts = [margin + row // columns * pitch - row % columns * step for row in range(8)]
        words = tuple((start + start % 2 * odd_copy) // per_word for start in starts)
        return Table(margin, pitch, odd_copy, size + odd_copy, conflicts(words, vector))

    pitches = range(length, length + (16 * per_word if columns < 8 else 1), per_word)
    return min(map(with_pitch, pitches), key=lambda table: table.conflicts)


@cache
def sums_pitch_residue(columns: int, phases: int, run: int, multiple: int) -> tuple[int, float]:
    """The best pitch of the channels' sums, modulo the banks, and its conflicts. Lanes are twice `run` frames apart."""

    def conflicts_at(pitch: int) -> float:
        places = (divmod(row, columns) for row in range(8))
        starts = tuple(line // phases * pitch + column * phases + line % phases for line, column in places)
        return conflicts(starts, 2 * run * columns * phases)

    pitches = range(0, 16 if columns * phases < 8 else 1, multiple)
    return min(((pitch, conflicts_at(pitch)) for pitch in pitches), key=lambda pair: pair[1])
