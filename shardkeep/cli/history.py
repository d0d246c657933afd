"""Reconstructs a root's jobs and what their restarts cost, from claims, logs and commit records.

`history --json` prints these dataclasses. Times are Unix seconds, and what no record tells is None.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardkeep.common.schema import DIVERGED, Claim, Commit, JobLog, LoggedSave
from shardkeep.errors import CheckpointNotFoundError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ancestry, history, job_logs
from shardkeep.shard_io.storage.base import StoragePath


@dataclass(frozen=True)
class Save:
    name: str
    step: int
    time: float
    metrics: dict[str, float]
    durable: bool
    exists: bool
    marks: list[str]


@dataclass(frozen=True)
class Resume:
    time: float
    step: int
    saved: float | None
    """When the resumed state was first saved. Copying it does not change that."""
    repeated_steps: int
    lost_seconds: float | None
    """From the resumed save to the resume."""


@dataclass(frozen=True)
class Job:
    job: str
    run: str | None
    host: str | None
    started: float | None
    last_seen: float | None
    end: str | None
    """One of "closed", "failed" and "copy". None if the job still runs, or was killed."""
    world_size: int | None
    last_step: int | None
    saves: int
    """How many succeeded."""
    failed_saves: int | None
    mean_pause: float | None
    longest_pause: float | None
    checkpoints: list[Save]
    """The saves that are on record, including those that have been deleted."""
    resumes: list[Resume]


@dataclass(frozen=True)
class History:
    root: str
    jobs: list[Job]
    repeated_steps: int
    lost_seconds: float


@dataclass
class _Records:
    """What the root holds about one job."""

    id: JobId
    claim: Claim | None = None
    log: JobLog | None = None
    last_commit: Commit | None = None
    saves: dict[Attempt, LoggedSave] = field(default_factory=dict)

    @property
    def run(self) -> str | None:
        record = self.log or self.last_commit
        return record.run if record else None

    @property
    def last_step(self) -> int | None:
        return max(self.saves).step if self.saves else None

    @property
    def is_copy(self) -> bool:
        return bool(self.claim and self.claim.copy)

    @property
    def resumed_from(self) -> Attempt | None:
        """The checkpoint from which the job began, if its claim still names that."""
        if not (self.claim and self.claim.branch_points):
            return None
        attempt_number, abandoned_ranges = self.claim.branch_points[0]
        # Only the branch point at attempt 0 shows that, and a claim keeps just the latest few.
        return ancestry.last_resumed(abandoned_ranges) if attempt_number == 0 else None


def of_root(root: StoragePath) -> History:
    found = catalog.scan(root)
    marks = history.marks_by_name(root, found)
    records = _read_records(root, [it.commit for it in found if it.commit])
    jobs = []
    highest_steps: dict[str | None, int] = defaultdict(int)  # By run.
    for own in records.values():
        if own.claim and own.claim.recovery:  # It only flushed the save of the job before it.
            continue
        jobs.append(_job(own, marks, _resumes(own, records, highest_steps[own.run])))
        reached = [it.reached for it in own.log.resumes] if own.log else []
        highest_steps[own.run] = max(highest_steps[own.run], own.last_step or 0, *reached)
    resumes = [it for job in jobs for it in job.resumes]
    return History(
        root=str(root),
        jobs=jobs,
        repeated_steps=sum(it.repeated_steps for it in resumes),
        lost_seconds=_covered((it.saved, it.time) for it in resumes if it.saved is not None),
    )


def _read_records(root: StoragePath, commits: Sequence[Commit]) -> dict[JobId, _Records]:
    """Every job's records, oldest job first."""
    committed = {attempt: it for it in commits if (attempt := catalog.parse_attempt(it.name))}
    if not (ids := sorted({*catalog.claims(root), *(it.job for it in committed)})):
        raise CheckpointNotFoundError(f"No job has saved to {root}. Check the path.")
    locations = {job_logs.location_of(root, job): job for job in ids}
    logs = catalog.for_each(root, job_logs.read, locations)
    claims = catalog.for_each(root, lambda it: catalog.read_claim(root, locations[it]), locations)
    records = {
        job: _Records(job, claim, log) for job, claim, log in zip(ids, claims, logs, strict=True)
    }
    for attempt in sorted(committed):
        records[attempt.job].last_commit = committed[attempt]

    # A killed job's log may lack its last saves. Commits and later jobs' resumes have some of them.
    saves = [job_logs.save_of(it) for it in commits]
    for log in filter(None, logs):
        saves += [*log.saves, *(it.source for it in log.resumes)]
    for save in saves:
        if (made := catalog.parse_attempt(save.name)) and made.job in records:
            records[made.job].saves.setdefault(made, save)
    return records


def _job(own: _Records, marks: dict[str, set[str]], resumes: list[Resume]) -> Job:
    claim, log, commit = own.claim, own.log, own.last_commit
    times = [it.time for it in own.saves.values()]
    times += [log.written] if log else []
    times += [claim.created] if claim else []
    # An attempt's number counts the saves before it.
    count = max(own.saves).number + 1 - (log.failed_count if log else 0) if own.saves else 0
    return Job(
        job=str(own.id),
        run=own.run,
        host=claim.host if claim else None,
        started=min(times, default=None),
        last_seen=max(times, default=None),
        end="copy" if own.is_copy else log.end if log and log.end else None,
        world_size=log.world_size if log else len(commit.shards) if commit else None,
        last_step=own.last_step,
        saves=log.save_count if log and log.end else count,
        failed_saves=log.failed_count if log else None,
        mean_pause=log.pause_seconds / max(1, log.save_count) if log else None,
        longest_pause=log.longest_pause if log else None,
        checkpoints=[_save(own.saves[attempt], marks) for attempt in sorted(own.saves)],
        resumes=resumes,
    )


def _save(logged: LoggedSave, marks: dict[str, set[str]]) -> Save:
    """`marks` has the name of every checkpoint that the root still holds."""
    diverged = {DIVERGED} if logged.is_diverged else set()
    return Save(
        name=logged.name,
        step=logged.step,
        time=logged.time,
        metrics=logged.metrics,
        durable=logged.is_durable,
        exists=logged.name in marks,
        marks=sorted(marks.get(logged.name, set()) | diverged),
    )


def _resumes(own: _Records, records: dict[JobId, _Records], highest_step: int) -> list[Resume]:
    """`highest_step` is the furthest that the run's earlier jobs had come.

    A step is repeated only once it is trained again, so a rollback that is undone repeats none.
    """
    last_step = own.last_step or 0
    if not own.log:  # A copy, a job of an earlier release, or one that was killed early.
        if own.is_copy or not (own.claim and (source := own.resumed_from)):
            return []
        saved = _first_saved(source, records)
        return [_resume(own.claim.created, source.step, saved, min(highest_step, last_step))]
    resumes = []
    # The training after a resume ends at the next resume, or at the job's last save.
    end_steps = [it.reached for it in own.log.resumes[1:]] + [last_step]
    for logged, end in zip(own.log.resumes, end_steps, strict=False):
        highest_step = max(highest_step, logged.reached)
        saved = _first_saved(catalog.parse_attempt(logged.source.name), records)
        saved = saved or logged.source.time
        resumes.append(_resume(logged.time, logged.source.step, saved, min(highest_step, end)))
    return resumes


def _resume(time: float, step: int, saved: float | None, repeats_until: int) -> Resume:
    return Resume(
        time=time,
        step=step,
        saved=saved,
        repeated_steps=max(0, repeats_until - step),
        lost_seconds=None if saved is None else max(0.0, time - saved),
    )


def _first_saved(attempt: Attempt | None, records: dict[JobId, _Records]) -> float | None:
    """When a checkpoint was saved, or if it is a copy, its original."""
    time = None
    while attempt and (maker := records.get(attempt.job)):
        if attempt in maker.saves:
            time = maker.saves[attempt].time
        original = maker.resumed_from if maker.is_copy else None
        attempt = original if original and original < attempt else None
    return time


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union, so that time which two rollbacks have lost counts once."""
    total = end = 0.0
    for start, stop in sorted(spans):
        total += max(0.0, stop - max(start, end))
        end = max(end, stop)
    return total
