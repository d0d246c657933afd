"""The log in which each job records its resumes and saves, for `shardkeep history`.

Nothing else reads a log, so one that is missing, old or damaged costs only detail.
"""

from __future__ import annotations

from typing import Any

from shardkeep.common import records
from shardkeep.common.schema import Commit, JobLog, LoggedSave
from shardkeep.errors import CorruptCheckpointError
from shardkeep.shard_io.catalog.names import CLAIMS, JOB_LOGS, JobId
from shardkeep.shard_io.storage.base import StoragePath

_MOST_METRICS = 32


def save_of(commit: Commit, *, is_durable: bool = True) -> LoggedSave:
    return LoggedSave(
        name=commit.name,
        step=commit.step,
        time=commit.created,
        metrics=numbers_in(commit.metrics),
        is_durable=is_durable,
        is_diverged=bool(commit.diverged),
    )


def numbers_in(metrics: dict[str, Any]) -> dict[str, float]:
    numbers = [(name, float(it)) for name, it in metrics.items() if type(it) in (int, float)]
    return dict(numbers[:_MOST_METRICS])


def location_of(root: StoragePath, job: JobId) -> StoragePath:
    return root / CLAIMS / JOB_LOGS / str(job)


def write(root: StoragePath, job: JobId, log: JobLog) -> None:
    location_of(root, job).write(records.encode_job_log(log))


def read(location: StoragePath) -> JobLog | None:
    """None if it is absent or damaged."""
    try:
        data = location.read(records.MAX_RECORD_BYTES)
        return records.decode_job_log(data, str(location))
    except (FileNotFoundError, CorruptCheckpointError):
        return None
