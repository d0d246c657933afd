"""Reads the claims in a root, which put the jobs that have written there in order."""

from __future__ import annotations

from collections.abc import Sequence

from shardkeep.common import records
from shardkeep.common.schema import Claim
from shardkeep.errors import (
    CorruptCheckpointError,
)
from shardkeep.shard_io.catalog.names import CLAIMS, JOB, Attempt, JobId
from shardkeep.shard_io.storage.base import StoragePath


def claims(root: StoragePath) -> list[JobId]:
    """Every job that has claimed the root, lowest first."""
    matches = filter(None, map(JOB.fullmatch, (root / CLAIMS).list()))
    return sorted(JobId(int(match[1]), match[2]) for match in matches)


def read_claim(root: StoragePath, job: JobId) -> Claim | None:
    """What a claim says, or None if it is gone or damaged. Its name alone still counts."""
    location = root / CLAIMS / str(job)
    try:
        return records.decode_claim(location.read(records.MAX_RECORD_BYTES), location.url)
    except (FileNotFoundError, CorruptCheckpointError):
        return None


def is_recovery(root: StoragePath, job: JobId) -> bool:
    claim = read_claim(root, job)
    return claim is not None and claim.recovery


def has_been_resumed(root: StoragePath, attempt: Attempt, *, since: JobId) -> bool:
    """Whether a job after `since` has recorded in its claim that it goes on from this attempt."""
    later = filter(None, (read_claim(root, job) for job in claims(root) if job > since))
    ranges = (it for claim in later for _, ranges in claim.branch_points for it in ranges)
    return any(after == str(attempt) for after, _ in ranges)


def last_to_use_nodes(root: StoragePath, jobs: Sequence[JobId]) -> Claim | None:
    """The claim of the highest of these jobs that may have saves which only its nodes hold."""
    found = (read_claim(root, job) for job in reversed(jobs))
    return next((claim for claim in found if claim and claim.uses_nodes), None)


def have_left_nodes(root: StoragePath, jobs: Sequence[JobId]) -> bool:
    """Whether each of these jobs has recorded that no save of its is on the nodes alone.

    A job without `local` records no such thing. An empty claim is skipped, because its job found
    the disk full and has written nothing else.
    """
    empty = {name for name, entry in (root / CLAIMS).list().items() if not entry.size}
    found = (read_claim(root, job) for job in reversed(jobs) if str(job) not in empty)
    return all(claim and claim.uses_nodes is False for claim in found)
