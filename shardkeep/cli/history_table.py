"""A root's history as text: a table of its jobs, and one line that sums them up."""

from __future__ import annotations

from datetime import datetime, timezone

from shardkeep.cli import terminal
from shardkeep.cli.history import History, Job

COLUMNS = "JOB STARTED RAN RANKS RESUMED REACHED SAVES PAUSE REPEATED LOST END".split()  # noqa: SIM905


def clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M}"


def cells(number: int, job: Job) -> list[str]:
    """A job's values for the `COLUMNS`."""
    lost = [it.lost_seconds for it in job.resumes if it.lost_seconds is not None]
    values = [
        number,
        job.started and clock(job.started),
        job.started and job.last_seen and terminal.duration(job.last_seen - job.started),
        job.world_size,
        ",".join(str(it.step) for it in job.resumes) or None,
        job.last_step,
        f"{job.saves}+{job.failed_saves} failed" if job.failed_saves else job.saves,
        None if job.mean_pause is None else f"{job.mean_pause:.3f}s",
        sum(it.repeated_steps for it in job.resumes) if job.resumes else None,
        terminal.duration(sum(lost)) if lost else None,
        job.end,
    ]
    return ["-" if it is None else str(it) for it in values]


def summary(history: History) -> str:
    jobs = history.jobs
    times = [time for job in jobs for time in (job.started, job.last_seen) if time] or [0]
    runs = len({job.run for job in jobs} - {None})
    return (
        f"{terminal.counted(len(jobs), 'job')}{f' of {runs} runs' if runs > 1 else ''} in "
        f"{terminal.duration(max(times) - min(times))}. Restarts and rollbacks lost "
        f"{terminal.duration(history.lost_seconds)}, and repeated at least "
        f"{terminal.counted(history.repeated_steps, 'step')}."
    )


def print_table(history: History) -> None:
    rows = [cells(number, job) for number, job in enumerate(history.jobs, 1)]
    numeric = [at for at, name in enumerate(COLUMNS) if name not in ("STARTED", "END")]
    terminal.table([COLUMNS, *rows], right=numeric)
    terminal.print_line(summary(history))
