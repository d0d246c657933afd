"""Tells which fast saves `keep_every` or `keep_best` would keep, and so must reach the root."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from shardkeep.common.schema import Checkpoint, score
from shardkeep.coordinator.retention_policy import RetentionPolicy


class KeptSaves:
    """On rank 0. It ranks a save only against those since the last resume, and so reads nothing.

    That may flush a save which an earlier job has beaten, and never misses one that is to be kept.
    """

    def __init__(self, policy: RetentionPolicy) -> None:
        self._policy = policy
        self._best: list[tuple[float, Future[Checkpoint]]] = []
        """The scores of the best durable saves, best first, each with the future of its flush."""

    def includes(self, step: int, metrics: dict[str, Any]) -> bool:
        every, best = self._policy.every, self._policy.best
        if every and step % every == 0:
            return True
        if best is None or (new := score(best, metrics)) is None:
            return False
        self._best = [(it, flush) for it, flush in self._best if not _has_failed(flush)]
        return sum(it <= new for it, _ in self._best) < best[2]

    def note_durable(self, metrics: dict[str, Any], flush: Future[Checkpoint]) -> None:
        best = self._policy.best
        if best and (new := score(best, metrics)) is not None:
            self._best = sorted([*self._best, (new, flush)], key=lambda it: it[0])[: best[2]]

    def note_resume(self) -> None:
        """A rollback may have abandoned the best ones."""
        self._best = []


def _has_failed(flush: Future[Checkpoint]) -> bool:
    return flush.done() and flush.exception() is not None
