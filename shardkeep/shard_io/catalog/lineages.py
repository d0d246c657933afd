"""Which checkpoints a checkpoint continues: its line. All of it is pure.

A line only ever leads down the order of attempts. So it is all the attempts up to its newest, but
for some gaps, and it can be told from those however many of its checkpoints have been deleted.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from shardkeep.common.schema import AbandonedRange
from shardkeep.shard_io.catalog import Attempt, parse_attempt

MAX_ABANDONED_RANGES = 64
"""A record holds this many of the newest gaps. What lies in older ones counts as on the line."""


class Descent(NamedTuple):
    """What is known about the origin of one checkpoint. None stands for "not known"."""

    abandoned_ranges: tuple[AbandonedRange, ...] | None = None
    parent: Attempt | None = None
    run: str | None = None


def within(abandoned_ranges: Iterable[AbandonedRange], attempts: Iterable[Attempt]) -> set[Attempt]:
    """Those of the attempts that lie in one of the gaps."""
    order, found = sorted(attempts), set[Attempt]()
    for after, before in abandoned_ranges:
        low, high = parse_attempt(after or ""), parse_attempt(before)
        if high and (low or after is None):
            start = bisect.bisect_right(order, low) if low else 0
            found.update(order[start : bisect.bisect_left(order, high)])
    return found


def follow(tip: Attempt, known: Mapping[Attempt, Descent], *, guess: bool = True) -> list[Attempt]:
    """The line of `tip` among the known attempts, newest first.

    The first release recorded parents, but no gaps. Where such a parent is gone or unknown, the
    `guess` is that steps rose along the line; without it, every older attempt of the run counts.
    """
    older = sorted(attempt for attempt in known if attempt <= tip)
    line: list[Attempt] = []
    nearest, run = tip, None  # `nearest` is the oldest attempt that is known to be on the line.
    while older:
        attempt = older.pop()
        descent = known[attempt]
        if attempt > nearest or (run and descent.run not in (run, None)):
            continue
        if guess and attempt < nearest and attempt.step >= nearest.step:
            continue
        line.append(attempt)
        nearest, run = descent.parent or attempt, run or descent.run
        if descent.abandoned_ranges is not None:
            left = within(descent.abandoned_ranges, older)
            rest = [it for it in reversed(older) if it not in left]
            return line + [it for it in rest if not run or known[it].run in (run, None)]
    return line


def abandoned_ranges_of(
    first: Attempt, line: Collection[Attempt], others: Iterable[Attempt]
) -> list[AbandonedRange]:
    """The gaps of a line that goes on with `first`. Of the older, only those that hold `others`.

    The gap just before `first` is always there, since a replaced job may yet commit in it.
    """
    order = [*sorted(attempt for attempt in line if attempt < first), first]
    ends = {bisect.bisect_left(order, it) for it in others if it < first and it not in line}
    return [
        (str(order[end - 1]) if end else None, str(order[end]))
        for end in sorted(ends | {len(order) - 1})[-MAX_ABANDONED_RANGES:]
    ]
