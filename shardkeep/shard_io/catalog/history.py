"""Reads what a root's records and claims say about lineages, and about known damage."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardkeep.common.schema import Commit, score
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt, ancestry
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


def fallbacks(root: StoragePath, found: Sequence[ListedAttempt]) -> list[ListedAttempt]:
    """Of a root's commits, the newest and then those that a resume may fall back to, in order."""
    if len(found) < 2:
        return list(found)
    known, by_name = descents(root, found), {listed.location.name: listed for listed in found}
    # A guess may put a checkpoint last, but is no reason to refuse it.
    order = ancestry.follow(max(known), known) + ancestry.follow(max(known), known, guess=False)
    return [by_name[str(attempt)] for attempt in dict.fromkeys(order)]


def known_damage(
    root: StoragePath, claims: Sequence[JobId], newest: Commit | None
) -> tuple[str, ...]:
    """The names of the checkpoints that jobs have found damaged. `newest` is the newest record.

    Each job records the whole list in its claim and its commits, so only the latest one is read.
    """
    newest_attempt = (
        catalog.parse_attempt(newest.name)
        if newest and newest.abandoned_ranges is not None
        else None
    )
    for job in reversed(claims):
        if newest_attempt and job < newest_attempt.job:
            break
        claim = catalog.read_claim(root, job)
        if claim and claim.branch_points:  # Format 1's claims have neither.
            return claim.damaged
    return newest.damaged if newest else ()


class RootStatus(NamedTuple):
    """The status of a root's checkpoints, by name."""

    best: str | None
    """The intact one in the lineage that the newest commit's `keep_best` ranks first."""
    abandoned: set[str]
    damaged: set[str]


def judge(root: StoragePath, found: Sequence[ListedAttempt]) -> RootStatus:
    """`found` is all that a scan of the root has given."""
    commits = {listed.location.name: listed.commit for listed in found if listed.commit}
    newest = next(reversed(commits.values()), None)
    damaged = {listed.location.name for listed in found if listed.damage}
    damaged.update(commits.keys() & known_damage(root, catalog.claims(root), newest))
    known = descents(root, found)
    if not known or found[0].location.url == root.url:
        return RootStatus(None, set(), damaged)
    lineage = [str(attempt) for attempt in reversed(ancestry.follow(max(known), known))]
    readable = {name: commits[name] for name in lineage if name in commits}
    last = next(reversed(readable.values()), newest)
    of_run = {str(a) for a, descent in known.items() if descent.run in (last and last.run, None)}
    rule = last.rules.keep_best if last and last.rules else None
    scores = {name: score(rule, it.metrics) for name, it in readable.items() if name not in damaged}
    scored = {name: value for name, value in scores.items() if value is not None}
    best = min(scored, key=scored.__getitem__, default=None)  # Of equals, the older wins.
    return RootStatus(best, of_run.difference(lineage), damaged)
