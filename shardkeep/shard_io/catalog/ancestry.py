"""Pure functions on lineages. A checkpoint's lineage is itself and the checkpoints it continues.

Parents are always earlier attempts. So a lineage is all the attempts up to its newest, except for
the ranges that rollbacks have abandoned. Those ranges still define it when retention has deleted
the parents in between.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardkeep.common.schema import AbandonedRange
from shardkeep.shard_io.catalog import Attempt, parse_attempt


class Descent(NamedTuple):
    """What is known about the origin of one checkpoint. None stands for "not known"."""

    abandoned_ranges: tuple[AbandonedRange, ...] | None = None
    parent: Attempt | None = None
    run: str | None = None


def within(abandoned_ranges: Iterable[AbandonedRange], attempts: Iterable[Attempt]) -> set[Attempt]:
    """Those of the attempts that lie in one of the ranges."""
    order, found = sorted(attempts), set[Attempt]()
    for after, before in abandoned_ranges:
        low, high = parse_attempt(after or ""), parse_attempt(before)
        if high and (low or after is None):
            start = bisect.bisect_right(order, low) if low else 0
            found.update(order[start : bisect.bisect_left(order, high)])
    return found


def last_resumed(abandoned_ranges: Sequence[AbandonedRange]) -> Attempt | None:
    """The checkpoint at which a lineage was last resumed. Its last range begins after that one."""
    after, _ = abandoned_ranges[-1] if abandoned_ranges else (None, None)
    return parse_attempt(after or "")


def follow(tip: Attempt, known: Mapping[Attempt, Descent], *, guess: bool = True) -> list[Attempt]:
    """The lineage of `tip` among the known attempts, newest first.

    Format 1 recorded parents, but no abandoned ranges. Where such a parent is gone, `guess` assumes
    that steps rose along the lineage. Without `guess`, every older attempt of the run counts.
    """
    older = sorted(attempt for attempt in known if attempt <= tip)
    lineage: list[Attempt] = []
    nearest, run = tip, None  # `nearest` is the oldest attempt known to be in the lineage.
    while older:
        attempt = older.pop()
        descent = known[attempt]
        if attempt > nearest or (run and descent.run not in (run, None)):
            continue
        if guess and attempt < nearest and attempt.step >= nearest.step:
            continue
        lineage.append(attempt)
        nearest, run = descent.parent or attempt, run or descent.run
        if descent.abandoned_ranges is not None:
            left = within(descent.abandoned_ranges, older)
            rest = [it for it in reversed(older) if it not in left]
            return lineage + [it for it in rest if not run or known[it].run in (run, None)]
    return lineage


def abandoned_ranges_of(
    first: Attempt, lineage: Collection[Attempt], others: Iterable[Attempt]
) -> list[AbandonedRange]:
    """The abandoned ranges of a lineage that goes on with `first`, leaving out the empty ones.

    The range just before `first` is always included, since a superseded job may yet commit in it.
    """
    order = [*sorted(attempt for attempt in lineage if attempt < first), first]
    ends = {bisect.bisect_left(order, it) for it in others if it < first and it not in lineage}
    return [
        (str(order[end - 1]) if end else None, str(order[end]))
        for end in sorted(ends | {len(order) - 1})
    ]
