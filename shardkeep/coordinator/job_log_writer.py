"""Gathers a job's resumes and saves on rank 0, and writes them to its log now and then."""

from __future__ import annotations

import contextlib
import math
import posixpath
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import DIVERGED, Checkpoint, Commit, JobLog, LoggedResume, LoggedSave
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, job_logs
from shardkeep.shard_io.storage.base import StoragePath

_SECONDS_BETWEEN_WRITES = 30.0
_LONGEST_WRITE_SECONDS = 5.0
_MOST_SAVES = 1000


class _Sample:
    """Every save, or of very many every second, every fourth and so on, and always the last."""

    def __init__(self) -> None:
        self.saves: list[LoggedSave] = []
        self._count, self._stride = 0, 1

    def add(self, save: LoggedSave) -> None:
        if (self._count - 1) % self._stride:
            self.saves.pop()  # It was there only as the last.
        if len(self.saves) == _MOST_SAVES:
            self.saves, self._stride = self.saves[::2], 2 * self._stride
        self.saves.append(save)
        self._count += 1


class JobLogWriter:
    """Any thread may call it. It writes only after a commit in the root, and when the job ends."""

    def __init__(self, claim: WriterClaim) -> None:
        self._claim, self._lock = claim, threading.Lock()
        self._log = JobLog()
        self._samples = {True: _Sample(), False: _Sample()}
        """Durable saves are sampled apart, so that the many fast ones do not crowd them out."""
        self._resume: LoggedResume | None = None
        """It counts once the job goes on to save, so a resume only to evaluate does not."""
        self._reached = 0
        self._written_at = -math.inf

    def note_attempts(self, attempts: Sequence[Attempt]) -> None:
        """The root's, before the job's first save. The last shows how far the run had come."""
        if attempts and self._resume and not self._log.save_count:
            self._reached = attempts[-1].step

    def note_resume(self, commit: Commit, *, is_durable: bool) -> None:
        source = job_logs.save_of(commit, is_durable=is_durable)
        self._resume = LoggedResume(time=time.time(), source=source)

    def note_save(self, future: Future[Checkpoint], *, is_durable: bool) -> None:
        with self._lock:
            log = self._log
            if future.exception():
                self._log = log._replace(failed_count=log.failed_count + 1)
                return
            saved, resume, self._resume = future.result(), self._resume, None
            save = LoggedSave(
                name=posixpath.basename(saved.path),
                step=saved.step,
                time=saved.created.timestamp(),
                metrics=job_logs.numbers_in(saved.metrics),
                is_durable=is_durable,
                is_diverged=DIVERGED in saved.marks,
            )
            self._samples[is_durable].add(save)
            new = [resume._replace(reached=self._reached)] if resume else []
            # A flush may end after later fast saves, so only a resume lowers the step.
            self._reached = max(saved.step, 0 if resume else self._reached)
            pause = saved.timings["pause"]
            self._log = log._replace(
                world_size=saved.world_size,
                save_count=log.save_count + 1,
                pause_seconds=log.pause_seconds + pause,
                longest_pause=max(log.longest_pause, pause),
                resumes=(*log.resumes, *new)[-_MOST_SAVES:],
            )

    def write_if_due(self, root: StoragePath, run: str) -> None:
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self.write(root, run, end="")

    def write(self, root: StoragePath, run: str, *, end: str) -> None:
        """Never raises, and waits only briefly for the storage."""
        if self._claim.one_shot or not self._log.save_count or root.deadline.has_expired:
            return
        with self._lock:
            saves = tuple(it for sample in self._samples.values() for it in sample.saves)
            log = self._log._replace(run=run, end=end, written=time.time(), saves=saves)
        self._written_at = time.monotonic()
        root = root.with_deadline(Deadline(min(_LONGEST_WRITE_SECONDS, root.deadline.timeout)))
        with contextlib.suppress(CheckpointError):
            if not end or self._claim.id in catalog.claims(root):  # The root may have been deleted.
                job_logs.write(root, self._claim.id, log)
