"""How long each phase of a call took, and which rank held the others up."""

from __future__ import annotations

import contextlib
import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from shardkeep.common.background import warn_or_log
from shardkeep.common.lazy import torch
from shardkeep.common.schema import Checkpoint
from shardkeep.errors import log

_SLOW_FACTOR = 2.0
_SLOW_SECONDS = 3.0


def _profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A program that has not imported torch, such as `shardkeep cp`, has no profiler."""
    has_torch = "torch" in sys.modules
    return torch.profiler.record_function(name) if has_torch else contextlib.nullcontext()


class PhaseTimer:
    """The phases of one call on one rank. Each is also a range in torch's profiler."""

    def __init__(self, call: str) -> None:
        self.seconds: dict[str, float] = {}
        self._call = call
        self._began = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            with _profiled(f"shardkeep.{self._call}.{name}"):
                yield
        finally:
            self.add(name, time.monotonic() - began)

    def add(self, name: str, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds


class RankStats(NamedTuple):
    """What one rank did for a save, without its waits for other ranks."""

    nbytes: int
    walking: float
    copying: float
    writing: float

    @property
    def seconds(self) -> float:
        return self.walking + self.copying + self.writing


_DOING = {
    "walking": "walking its state",
    "copying": "copying its state",
    "writing": "writing its shard",
}


class Straggler(NamedTuple):
    ranks: Sequence[int]
    """The slowest first."""
    phase: str
    seconds: float
    usual: float


def slowest(seconds: Sequence[float]) -> int:
    return max(range(len(seconds)), key=seconds.__getitem__)


def straggler(by_rank: Sequence[RankStats]) -> Straggler | None:
    """The ranks that took much longer than is usual, and than their share of bytes explains."""
    usual = RankStats._make(map(statistics.median_low, zip(*by_rank, strict=True)))

    def expected(stats: RankStats) -> RankStats:
        share = max(1.0, stats.nbytes / max(1, usual.nbytes))
        return usual._replace(copying=usual.copying * share, writing=usual.writing * share)

    def is_slow(stats: RankStats) -> bool:
        fair = expected(stats).seconds
        return stats.seconds > max(_SLOW_FACTOR * fair, fair + _SLOW_SECONDS)

    least = usual.seconds + _SLOW_SECONDS  # This spares nearly all ranks the slower test.
    slow = [rank for rank, it in enumerate(by_rank) if it.seconds > least and is_slow(it)]
    if not slow:
        return None
    slow.sort(key=lambda rank: -by_rank[rank].seconds)
    worst, fair = by_rank[slow[0]], expected(by_rank[slow[0]])
    phase = max(_DOING, key=lambda name: getattr(worst, name) - getattr(fair, name))
    return Straggler(slow, _DOING[phase], getattr(worst, phase), getattr(usual, phase))


class StragglerLog:
    """Warns of a slow rank once, and again only if it has been fast in between."""

    def __init__(self) -> None:
        self._slow_last_time: set[tuple[int, str]] = set()

    def warn_of_new(
        self, step: int, stats: Sequence[RankStats], name: Callable[[Sequence[int]], str]
    ) -> None:
        """`stats` is by rank, and `name` spells ranks for a message."""
        slow, known = straggler(stats), self._slow_last_time
        self._slow_last_time = {(rank, slow.phase) for rank in slow.ranks} if slow else set()
        if slow and not self._slow_last_time <= known:
            others = f" Also slow: {name(slow.ranks[1:])}." if slow.ranks[1:] else ""
            warn_or_log(
                f"The save of step {step} waited for {name(slow.ranks[:1])}, which spent "
                f"{slow.seconds:.1f} s {slow.phase}, where most ranks took {slow.usual:.1f} s."
                f"{others} Check that host's disk, network and load."
            )


def attributes(checkpoint: Checkpoint) -> dict[str, Any]:
    """For `extra=` of the log record that reports a save or a restore.

    Names that the program's own record factory sets are left out, since `logging` raises on those.
    """
    taken = vars(log.makeRecord(log.name, logging.INFO, "", 0, "", (), None))
    facts = {"step": checkpoint.step, "path": checkpoint.path, "nbytes": checkpoint.nbytes}
    extra = {**facts, **checkpoint.timings, "timings": dict(checkpoint.timings)}
    return {name: value for name, value in extra.items() if name not in taken}
