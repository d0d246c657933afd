"""`history`: a root's jobs and what their restarts cost, from claims, logs and commit records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any

from shardkeep.cli import terminal
from shardkeep.common.schema import Claim, Commit
from shardkeep.errors import CheckpointNotFoundError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import JobId, history, job_logs
from shardkeep.shard_io.catalog.job_logs import JobLog, Save
from shardkeep.shard_io.storage.base import StoragePath

Row = dict[str, Any]
COLUMNS = "JOB STARTED RAN RANKS RESUMED REACHED SAVES PAUSE REPEATED LOST END".split()  # noqa: SIM905


def of_root(root: StoragePath) -> Row:
    """Times are Unix seconds. What no record tells is None."""
    found = catalog.scan(root)
    marks = history.marks_by_name(root, found)
    commits: dict[JobId, list[Commit]] = defaultdict(list)
    for commit in filter(None, (it.commit for it in found)):
        if attempt := catalog.parse_attempt(commit.name):
            commits[attempt.job].append(commit)
    if not (ids := sorted({*catalog.claims(root), *commits})):
        raise CheckpointNotFoundError(f"No job has saved to {root}. Check the path.")
    locations = {job_logs.location_of(root, job): job for job in ids}
    logs = catalog.for_each(root, job_logs.read, locations)
    claims = catalog.for_each(root, lambda it: catalog.read_claim(root, locations[it]), locations)

    # A killed job's log may lack its last saves. Records and later jobs' resumes have some of them.
    saves = {it.name: Save.of(it) for own in commits.values() for it in own}
    for intact in filter(None, logs):
        for save in (*intact.saves, *(it.source for it in intact.resumes)):
            saves.setdefault(save.name, save)
    by_job: dict[JobId, list[tuple[int, Save]]] = defaultdict(list)
    for name, save in saves.items():
        if attempt := catalog.parse_attempt(name):
            by_job[attempt.job].append((attempt.number, save))

    jobs: list[Row] = []
    for job, claim, log in zip(ids, claims, logs, strict=True):
        if claim and claim.recovery:  # It only flushed the save of the job before it.
            continue
        numbered = sorted(by_job[job], key=lambda it: it[0])
        row = _job(job, claim, log, commits[job], numbered)
        row["checkpoints"] = [_checkpoint(it, marks.get(it.name)) for _, it in numbered]
        reached = jobs[-1]["last_step"] if jobs and jobs[-1]["run"] == row["run"] else None
        row["resumes"] = _resumes(claim, log, saves, reached)
        jobs.append(row)
    resumes = [it for row in jobs for it in row["resumes"]]
    spans = [(it["saved"], it["time"]) for it in resumes if it["lost_seconds"] is not None]
    return {
        "root": str(root),
        "jobs": jobs,
        "repeated_steps": sum(it["repeated_steps"] for it in resumes),
        "lost_seconds": _covered(spans),
    }


def _job(
    job: JobId,
    claim: Claim | None,
    log: JobLog | None,
    commits: Sequence[Commit],
    numbered: Sequence[tuple[int, Save]],
) -> Row:
    times = [it.time for _, it in numbered] + ([log.written] if log else [])
    times += [claim.created] if claim else []
    # An attempt's number counts the saves before it.
    count = numbered[-1][0] + 1 - (log.failed_count if log else 0) if numbered else 0
    return {
        "job": str(job),
        "run": log.run if log else commits[-1].run if commits else None,
        "host": claim.host if claim else None,
        "started": min(times, default=None),
        "last_seen": max(times, default=None),
        "end": (log and log.end) or None,
        "world_size": log.world_size if log else len(commits[-1].shards) if commits else None,
        "last_step": numbered[-1][1].step if numbered else None,
        "saves": log.save_count if log and log.end else count,
        "failed_saves": log.failed_count if log else None,
        "mean_pause": log.pause_seconds / max(1, log.save_count) if log else None,
        "longest_pause": log.longest_pause if log else None,
    }


def _checkpoint(save: Save, marks: set[str] | None) -> Row:
    """`marks` is None unless the root still has it."""
    fields = {"name": save.name, "step": save.step, "time": save.time, "metrics": save.metrics}
    fields |= {"durable": save.is_durable, "exists": marks is not None}
    return fields | {"marks": sorted({*(marks or ()), *["diverged"] * save.is_diverged})}


def _resumes(
    claim: Claim | None, log: JobLog | None, saves: dict[str, Save], reached: int | None
) -> list[Row]:
    """`reached` is the last step of the job before."""
    if log:
        found = [(it.time, it.source.step, it.source.time, it.reached) for it in log.resumes]
        if (
            found
            and reached is not None
            and log.resumes[0].time <= min(it.time for it in log.saves)
        ):
            found[0] = (*found[0][:3], max(reached, found[0][3]))  # It may have saved to nodes.
        return [_resume(*it) for it in found]
    # A copy, or a job of an earlier release. Its claim names the checkpoint that it continues.
    number, ranges = claim.branch_points[0] if claim and claim.branch_points else (0, ())
    source = catalog.parse_attempt(ranges[-1][0] or "") if ranges and not number else None
    if not (claim and source):
        return []
    saved = saves[str(source)].time if str(source) in saves else None
    return [_resume(claim.created, source.step, saved, reached or 0)]


def _resume(time: float, step: int, saved: float | None, reached: int) -> Row:
    return {
        "time": time,
        "step": step,
        "saved": saved,
        "repeated_steps": max(0, reached - step),
        "lost_seconds": None if saved is None else max(0.0, time - saved),
    }


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union, so that time which two rollbacks have lost counts once."""
    total = end = 0.0
    for start, stop in sorted(spans):
        total += max(0.0, stop - max(start, end))
        end = max(end, stop)
    return total


def clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M}"


def cells(number: int, job: Row) -> list[str]:
    """A job's values for the `COLUMNS`."""
    resumes, started, pause = job["resumes"], job["started"], job["mean_pause"]
    lost = [it["lost_seconds"] for it in resumes if it["lost_seconds"] is not None]
    values = [
        number,
        started and clock(started),
        started and terminal.duration(job["last_seen"] - started),
        job["world_size"],
        ",".join(str(it["step"]) for it in resumes) or None,
        job["last_step"],
        f"{job['saves']}+{job['failed_saves']} failed" if job["failed_saves"] else job["saves"],
        None if pause is None else f"{pause:.3f}s",
        sum(it["repeated_steps"] for it in resumes) if resumes else None,
        terminal.duration(sum(lost)) if lost else None,
        job["end"],
    ]
    return ["-" if it is None else str(it) for it in values]


def summary(report: Row) -> str:
    jobs = report["jobs"]
    times = [it[key] for it in jobs for key in ("started", "last_seen") if it[key]] or [0]
    runs = len({it["run"] for it in jobs} - {None})
    return (
        f"{terminal.counted(len(jobs), 'job')}{f' of {runs} runs' if runs > 1 else ''} in "
        f"{terminal.duration(max(times) - min(times))}. Restarts and rollbacks lost "
        f"{terminal.duration(report['lost_seconds'])}, and repeated at least "
        f"{terminal.counted(report['repeated_steps'], 'step')}."
    )


def print_report(report: Row) -> None:
    rows = [cells(number, job) for number, job in enumerate(report["jobs"], 1)]
    terminal.table([COLUMNS, *rows], right=(0, *range(2, 10)))
    terminal.print_line(summary(report))
