"""Reads what a root says about its checkpoints: their lineages, and their marks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardkeep.common.schema import (
    ABANDONED,
    BEST,
    DAMAGED,
    DIVERGED,
    AbandonedRange,
    Checkpoint,
    Commit,
    score,
)
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ListedAttempt, ancestry, marks
from shardkeep.shard_io.catalog.ancestry import Descent
from shardkeep.shard_io.storage.base import StoragePath


def descent_of(attempt: Attempt, commit: Commit) -> Descent:
    if commit.one_shot:  # Each one-shot save replaces all the earlier ones.
        return Descent(abandoned_ranges=())
    if commit.abandoned_ranges is None and commit.parent is None:
        return Descent(((None, str(attempt)),), run=commit.run)
    return Descent(commit.abandoned_ranges, catalog.parse_attempt(commit.parent or ""), commit.run)


def descents(root: StoragePath, found: Iterable[ListedAttempt]) -> dict[Attempt, Descent]:
    """The origin of each commit. If its record is damaged, that comes from its job's claim."""
    commits = {
        a: it for it in found if it.committed and (a := catalog.parse_attempt(it.location.name))
    }
    jobs = {attempt.job for attempt, listed in commits.items() if not listed.commit}
    claims = {job: catalog.read_claim(root, job) for job in jobs}

    def descent(attempt: Attempt, listed: ListedAttempt) -> Descent:
        if listed.commit:
            return descent_of(attempt, listed.commit)
        claim = claims[attempt.job]
        for number, abandoned_ranges in reversed(claim.branch_points if claim else ()):
            if number <= attempt.number:
                return Descent(abandoned_ranges)
        # No checksum vouches for this name, so it counts only if it is that of an older commit.
        parent = catalog.parse_attempt(listed.legible_parent or "")
        return Descent(parent=parent if parent and parent in commits and parent < attempt else None)

    return {attempt: descent(attempt, listed) for attempt, listed in commits.items()}


def original_attempt(listed: ListedAttempt) -> Attempt | None:
    """A checkpoint's place among fast commits: a recovery job's is that of the one it flushed."""
    recovered_from = listed.commit.recovered_from if listed.commit else None
    return catalog.parse_attempt(recovered_from or listed.location.name)


def excludes_fast_commit(
    root: StoragePath, tip: Attempt, ranges: Sequence[AbandonedRange], attempt: Attempt
) -> bool:
    """Whether the lineage of `tip`, which records `ranges`, leaves out an earlier fast commit.

    A record omits the ranges that contain no attempt in the root, but the nodes may still hold one.
    So this also follows the claims of the earlier jobs in the lineage.
    """
    while not ancestry.within(ranges, [attempt]):
        resumed = ancestry.last_resumed(ranges)
        if resumed is None or not attempt < resumed < tip:
            return False
        claim = catalog.read_claim(root, resumed.job)
        if claim is None or claim.recovery:
            return False
        earlier = (it for number, it in reversed(claim.branch_points) if number <= resumed.number)
        tip, ranges = resumed, next(earlier, ())
    return True


def fallbacks(root: StoragePath, found: Sequence[ListedAttempt]) -> list[ListedAttempt]:
    """Of a root's commits, the newest and then those that a resume may fall back to, in order."""
    if len(found) < 2:
        return list(found)
    known, by_name = descents(root, found), {listed.location.name: listed for listed in found}
    # For format 1, `follow` infers the lineage from the steps. The checkpoints that this excludes
    # are still tried, after the others.
    order = ancestry.follow(max(known), known) + ancestry.follow(max(known), known, guess=False)
    return [by_name[str(attempt)] for attempt in dict.fromkeys(order)]


class CurrentLineage(NamedTuple):
    """Where some checkpoints stand, by name. Those of another run are in neither field."""

    members: list[str]
    """Oldest first."""
    abandoned: set[str]


def _lineage_in(root: StoragePath, found: Sequence[ListedAttempt]) -> CurrentLineage:
    """`found` includes the root's newest commit, and may be in any order."""
    known = descents(root, found)
    if not known or found[0].location.url == root.url:  # The "root" is itself one checkpoint.
        return CurrentLineage([], set())
    lineage = ancestry.follow(max(known), known)
    runs = (known[attempt].run for attempt in (*lineage, *sorted(known, reverse=True)))
    run = next(filter(None, runs), None)
    of_run = {attempt for attempt, descent in known.items() if descent.run in (run, None)}
    return CurrentLineage([*map(str, lineage[::-1])], {*map(str, of_run.difference(lineage))})


def current_lineage(root: StoragePath, among: Sequence[ListedAttempt]) -> CurrentLineage:
    """Where these commits stand. Of the others, it reads only the newest if that tells enough."""
    top = [listed for listed in catalog.scan(root, enough=catalog.has_commit) if listed.committed]
    if top and not (top[-1].commit and top[-1].commit.abandoned_ranges is not None):
        top = catalog.scan(root)
    return _lineage_in(root, [*top, *among])


def is_abandoned(listed: ListedAttempt) -> bool:
    """For a checkpoint that was named by its path. The folder above it need not be readable."""
    if catalog.parse_attempt(name := listed.location.name):
        with contextlib.suppress(CheckpointError):
            return name in current_lineage(listed.location.parent, [listed]).abandoned
    return False


def marks_by_name(root: StoragePath, found: Sequence[ListedAttempt]) -> dict[str, set[str]]:
    """The marks of each commit. `found` is a whole scan of the root, oldest first."""
    committed = [listed for listed in found if listed.committed]
    stored = catalog.for_each(root, marks.stored_in, [listed.location for listed in committed])
    by_name = {listed.location.name: it for listed, it in zip(committed, stored, strict=True)}
    commits = {listed.location.name: listed.commit for listed in committed if listed.commit}
    newest = next(reversed(commits.values()), None)
    lineage = _lineage_in(root, committed)
    for name, own in by_name.items():
        if name not in commits or (newest and name in newest.damaged):
            own.add(DAMAGED)
        if name in commits:
            own.update(catalog.recorded_marks(commits[name]))
        if name in lineage.abandoned:
            own.add(ABANDONED)

    members = {name: commits[name] for name in lineage.members if name in commits}
    last = next(reversed(members.values()), None)
    rule = last.rules.keep_best if last and last.rules else None
    eligible = (name for name in members if by_name[name].isdisjoint((DAMAGED, DIVERGED)))
    scores = {name: score(rule, members[name].metrics) for name in eligible}
    if scored := {name: it for name, it in scores.items() if it is not None}:
        by_name[min(scored, key=scored.__getitem__)].add(BEST)  # Of equals, the older wins.
    return by_name


def described(root: StoragePath, found: Sequence[ListedAttempt]) -> list[Checkpoint]:
    """Those of a whole scan that have an intact record, with their marks."""
    by_name = marks_by_name(root, found)
    return [
        catalog.describe(listed.location, listed.commit, by_name[listed.location.name])
        for listed in found
        if listed.commit
    ]
