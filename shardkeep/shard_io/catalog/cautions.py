"""The warnings that every call gives when the checkpoint it picks may not be the expected one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from shardkeep.common.schema import DAMAGED
from shardkeep.errors import some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt, lost_records
from shardkeep.shard_io.storage.base import StoragePath


class Record(Protocol):
    """A `Commit`, or as much of one as the nodes report."""

    @property
    def step(self) -> int: ...

    @property
    def diverged(self) -> Sequence[str]: ...


def of_abandoned(folder: StoragePath) -> str:
    return (
        f"{folder} is abandoned: the run went back to an earlier checkpoint, and its newest does "
        "not continue this one. `shardkeep ls` shows which checkpoints it does continue."
    )


def of_another_run(folder: StoragePath) -> str:
    return (
        f"{folder} is of another run than the newest checkpoint in its root, whose lineage lacks "
        "that step. To name it without this warning, pass its path."
    )


def of_marks(path: str, marks: Collection[str]) -> list[str]:
    """For a call that has ended well, and may have read only the intact part of a checkpoint."""
    if DAMAGED not in marks:
        return []
    return [
        f"{path} has been found damaged, though not by this call. `shardkeep verify` names the "
        "damage, or clears the mark if the checkpoint has been repaired."
    ]


def of_diverged(folder: StoragePath, commit: Record) -> str:
    return (
        f"{folder} has diverged: {some(commit.diverged)} turned NaN or infinite. `shardkeep ls` "
        "shows the healthy checkpoints, which `step=` names."
    )


def of_fallback(step: int, diverged: Sequence[Record]) -> str:
    """`diverged` are the commits that a resume has passed over, oldest first."""
    return (
        f"Fell back to step {step}, the last healthy one. Step {some(it.step for it in diverged)} "
        f"has diverged: {some(diverged[0].diverged)} turned NaN or infinite."
    )


def of_thinned(step: int, thinned: Sequence[int]) -> str:
    return f"Fell back to step {step}, since step {some(thinned)} has been thinned."


def of_lost_records(newer: Sequence[ListedAttempt]) -> list[str]:
    """For the newest of these attempts, given oldest first, that may have committed."""
    for listed in reversed(newer):
        if not listed.committed and lost_records.may_have_committed(listed.location):
            has_committed_since = catalog.read_commit(listed.location).committed
            return [] if has_committed_since else [lost_records.report(listed.location)]
    return []


def of_a_copy(root: StoragePath, jobs: Sequence[JobId], newest: Attempt | None) -> list[str]:
    """The warning if another tool has put the newest checkpoint above those of the root's jobs.

    Its name carries the order of the root that it came from.
    """
    if newest is None or newest.job in jobs or not jobs:
        return []
    if catalog.read_claim(root, newest.job):  # The listing of the claims may be stale.
        return []
    own = [attempt for attempt in catalog.attempts(root) if attempt.job in jobs]
    if not own or own[-1] > newest:
        return []
    return [
        f"{root / str(newest)} was copied there by another tool, and counts as newer than step "
        f"{own[-1].step} of that root's own jobs. If that is not meant, move it out before a "
        "job saves."
    ]


def of_steps_on_nodes(
    root: StoragePath, jobs: Sequence[JobId], newest: Attempt | None, advice: str
) -> list[str]:
    """The warning if one of `jobs` may have left steps on nodes that the caller cannot reach.

    Jobs older than that of `newest`, the root's newest checkpoint, have already been dealt with.
    """
    recent = [job for job in jobs if newest is None or job >= newest.job]
    if (claim := catalog.last_to_use_nodes(root, recent)) is None:
        return []
    return [
        f"Steps may be lost: another job in {root} (process {claim.pid} on {claim.host}) has "
        "saved to its nodes and has not closed, and none of those saves is whole here. That is "
        f"no loss if it still runs. {advice}"
    ]
