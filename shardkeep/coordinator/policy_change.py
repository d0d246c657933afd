"""Finds the checkpoints that a run's last retention policy kept, and a new job's may delete."""

from __future__ import annotations

from typing import NamedTuple

from shardkeep.common.schema import Commit
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.retention_policy import CheckpointInfo, RetentionPolicy
from shardkeep.errors import some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ancestry
from shardkeep.shard_io.storage.base import StoragePath


class PolicyChange(NamedTuple):
    at_risk: list[Attempt]
    description: str
    is_first_policy: bool
    """Whoever sets a run's first policy means to delete checkpoints."""


def newest_of_run(root: StoragePath, run: str) -> Commit | None:
    attempts = reversed(catalog.attempts(root))
    records = (catalog.read_commit(root / str(it)).commit for it in attempts)
    return next((commit for commit in records if commit and commit.run == run), None)


def compare(
    root: StoragePath, lineage: Lineage, newest: Commit, policy: RetentionPolicy, step: int
) -> PolicyChange | None:
    """`newest` is the run's newest commit, and `step` that of the job's first save."""
    if newest.rules == policy.recorded:
        return None
    earlier = RetentionPolicy(*newest.rules) if newest.rules else None
    attempts = catalog.attempts(root)
    commits = {
        attempt: it.commit
        for attempt, it in zip(attempts, catalog.read_commits(root, attempts), strict=True)
        if it.commit and it.commit.run == lineage.run and it.commit.name == str(attempt)
    }
    healthy = [attempt for attempt, commit in commits.items() if not commit.diverged]
    abandoned = ancestry.within(lineage.abandoned_ranges, healthy)
    infos = [
        CheckpointInfo(
            it.step,
            commits[it].metrics,
            it in abandoned,
            lineage.is_damaged(str(it)),
            thinned=bool(commits[it].thinned),
        )
        for it in healthy
    ]
    if not (at_risk := [healthy[i] for i in policy.newly_deletable(earlier, infos, step)]):
        return None
    # Format 1 recorded no policy. There, a missing parent shows that the run had one.
    names = {None, *map(str, attempts)}
    was_pruned = any(commit.parent not in names for commit in commits.values())
    verb = "delete or thin" if policy.only else "delete"
    description = (
        f"{root} has kept step {some((it.step for it in at_risk), 10)} under "
        f"{earlier or 'earlier rules'}. This job has {policy}, which may {verb} them"
    )
    return PolicyChange(at_risk, description, earlier.keep_all if earlier else not was_pruned)
