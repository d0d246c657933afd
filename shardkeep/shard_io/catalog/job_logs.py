"""The log in which each job records its resumes and saves, for `shardkeep history`.

Nothing else reads a log, so one that is missing, old or damaged costs only detail.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import Commit
from shardkeep.errors import CorruptCheckpointError
from shardkeep.shard_io.catalog.names import CLAIMS, JOB_LOGS, JobId
from shardkeep.shard_io.storage.base import StoragePath

_MOST_METRICS = 32


class Save(NamedTuple):
    name: str
    step: int
    time: float
    metrics: dict[str, float]
    is_durable: bool
    is_diverged: bool

    @classmethod
    def of(cls, commit: Commit, *, is_durable: bool = True) -> Save:
        metrics, is_diverged = numbers_in(commit.metrics), bool(commit.diverged)
        return cls(commit.name, commit.step, commit.created, metrics, is_durable, is_diverged)


class Resume(NamedTuple):
    time: float
    source: Save
    reached: int
    """The step of the last save that was begun before it, whether or not that committed."""


class JobLog(NamedTuple):
    run: str
    world_size: int
    end: str
    """"closed" or "failed". It is empty if the job still runs, or was killed."""
    written: float
    save_count: int
    failed_count: int
    pause_seconds: float
    longest_pause: float
    resumes: tuple[Resume, ...]
    saves: tuple[Save, ...]
    """Of very many, an evenly spaced sample and the last."""


def numbers_in(metrics: dict[str, Any]) -> dict[str, float]:
    numbers = [(name, float(it)) for name, it in metrics.items() if type(it) in (int, float)]
    return dict(numbers[:_MOST_METRICS])


def location_of(root: StoragePath, job: JobId) -> StoragePath:
    return root / CLAIMS / JOB_LOGS / str(job)


def write(root: StoragePath, job: JobId, log: JobLog) -> None:
    location_of(root, job).write(records.encode_record("log", log._asdict()))


def read(location: StoragePath) -> JobLog | None:
    """None if it is absent or damaged."""
    try:
        data = location.read(records.MAX_RECORD_BYTES)
        return records.decode_record("log", data, str(location), _build)
    except (FileNotFoundError, CorruptCheckpointError):
        return None


def _build(fields: dict[str, Any]) -> JobLog:
    def typed(values: Any, *types: type) -> Any:
        if tuple(map(type, values)) != types:
            raise ValueError("a field has the wrong type")
        return values

    def save(values: Any) -> Save:
        it = Save(*typed(values, str, int, float, dict, bool, bool))
        typed([*it.metrics, *it.metrics.values()], *(t for t in (str, float) for _ in it.metrics))
        return it._replace(time=records.checked_time(it.time))

    def resume(values: Any) -> Resume:
        time, source, reached = typed(values, float, tuple, int)
        return Resume(records.checked_time(time), save(source), reached)

    values = [fields[name] for name in JobLog._fields]
    log = JobLog(*typed(values, str, int, str, float, int, int, float, float, tuple, tuple))
    return log._replace(
        written=records.checked_time(log.written),
        resumes=tuple(map(resume, log.resumes)),
        saves=tuple(map(save, log.saves)),
    )
