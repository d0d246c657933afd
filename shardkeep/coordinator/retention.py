"""Which of a run's checkpoints to keep: pure functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from shardkeep.common.schema import RecordedPolicy, describe_policy, score
from shardkeep.errors import UsageError

_LARGEST_COUNT = (1 << 63) - 1


@dataclass(frozen=True)
class Kept:
    step: int
    metrics: dict[str, Any]
    abandoned: bool = False
    """Whether it is off the line."""
    damaged: bool = False
    """Whether a job has found damage in it."""


@dataclass(frozen=True)
class RetentionPolicy:
    last: int | None = None
    every: int | None = None
    best: tuple[str, str, int] | None = None

    def __post_init__(self) -> None:
        for name, count in (("keep_last", self.last), ("keep_every", self.every)):
            if count is not None and not _is_count(count):
                raise UsageError(f"`{name}` must be an int of at least 1, or None, not {count!r}.")
        match self.best:
            case None:
                pass
            case (str(), "min" | "max", count) if _is_count(count):
                pass
            case _:
                raise UsageError(
                    f'`keep_best` must be (metric, "min" or "max", count), not {self.best!r}.'
                )

    def __str__(self) -> str:
        return describe_policy(self.recorded)

    @property
    def recorded(self) -> RecordedPolicy:
        """The rules in the plain types, and within the range, that a commit record holds."""

        def plain(count: int) -> int:
            return min(int(count), _LARGEST_COUNT)

        best = (self.best[0], self.best[1], plain(self.best[2])) if self.best else None
        return self.last and plain(self.last), self.every and plain(self.every), best

    @property
    def keep_all(self) -> bool:
        return self.last is None and self.every is None and self.best is None

    def score(self, checkpoint: Kept) -> float | None:
        return score(self.best, checkpoint.metrics)

    def expired(self, checkpoints: Sequence[Kept]) -> list[int]:
        """The positions that no rule keeps, of checkpoints given oldest first."""
        if self.keep_all:
            return []
        keep = RetentionPolicy(self.last or 1, self.every, self.best)._chosen(checkpoints)
        return [i for i in range(len(checkpoints)) if i not in keep]

    def worth_reading(self, steps: Sequence[int]) -> list[int]:
        """Of attempts given by their steps, oldest first, the positions that retention must read.

        What its name shows to be kept is left out. A checkpoint that is not counted takes no
        place from another, so that never deletes more.
        """
        newest = max(0, len(steps) - (self.last or 1))
        saves = Counter(steps)
        doubtful = [
            i
            for i, step in enumerate(steps[:newest])
            if not (self.every and step % self.every == 0 and saves[step] == 1)
        ]
        return [*doubtful, *range(newest, len(steps))] if doubtful and not self.keep_all else []

    def overdue(self, earlier: RetentionPolicy, checkpoints: Sequence[Kept]) -> list[int]:
        """The positions on the line that the earlier rules were to delete, and these would too."""
        both = set(earlier.expired(checkpoints)).intersection(self.expired(checkpoints))
        return sorted(i for i in both if not checkpoints[i].abandoned)

    def endangered(
        self, earlier: RetentionPolicy | None, checkpoints: Sequence[Kept], step: int
    ) -> list[int]:
        """The positions that the earlier rules kept, and that these may delete sooner.

        `step` is that of the next save. Earlier rules that are not known are taken to differ if
        the line holds a checkpoint that these would not have kept.
        """
        if earlier is None or self.keep_all:
            if all(checkpoints[i].abandoned for i in self.expired(checkpoints)):
                return []
            soon = self.expired([*checkpoints, Kept(step, {})])
            return [i for i in soon if not checkpoints[i].abandoned]
        last, best = earlier.last, earlier.best
        if last and last <= (self.last or 1):
            last = None
        if best and self.best and tuple(best[:2]) == tuple(self.best[:2]):
            best = best if best[2] > self.best[2] else None
        kept = RetentionPolicy(last, None, best)._chosen(checkpoints)
        at_stake = set(range(len(checkpoints))) if earlier.keep_all else kept
        milestones = RetentionPolicy(every=self.every)._chosen(checkpoints)
        dropped = RetentionPolicy(every=earlier.every)._chosen(checkpoints) - milestones
        # A milestone gives way to a later save of its step, so only those before `step` are safe.
        safe = {i for i in milestones if checkpoints[i].step < step}
        return sorted((at_stake - safe) | dropped)

    def ranked(self, checkpoints: Sequence[Kept], among: Sequence[int]) -> list[int]:
        """Those of the positions that have a score, best first. Of equals the older wins."""
        scores = [(self.score(checkpoints[i]), i) for i in among]
        return [i for _, i in sorted(pair for pair in scores if pair[0] is not None)]

    def _chosen(self, checkpoints: Sequence[Kept]) -> set[int]:
        """The rules choose three times, and what any choice keeps is kept.

        Among the sound checkpoints of the line, no other can take a place. With the damaged ones,
        one that has been mended since is safe. With all, a rollback hastens no deletion.
        """
        everything = tuple(range(len(checkpoints)))
        on_line = tuple(i for i in everything if not checkpoints[i].abandoned)
        sound = tuple(i for i in on_line if not checkpoints[i].damaged)
        keep: set[int] = set()
        for among in {sound, on_line, everything}:
            if self.last:
                keep.update(among[-self.last :])
            if self.every:  # Where a step was saved twice, the later save stands for it.
                latest = {checkpoints[i].step: i for i in among}
                keep.update(i for step, i in latest.items() if step % self.every == 0)
            if self.best:
                ranked = self.ranked(checkpoints, among)
                # A rollback by `copy` makes a twin, which must not displace the next best.
                twins: dict[tuple[int, float | None], int] = {}
                for i in ranked:
                    twins.setdefault((checkpoints[i].step, self.score(checkpoints[i])), i)
                keep.update(ranked[: self.best[2]], list(twins.values())[: self.best[2]])
        return keep


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1
