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
class CheckpointInfo:
    step: int
    metrics: dict[str, Any]
    abandoned: bool = False
    """Whether a rollback or a fallback has left it out of the current lineage."""
    damaged: bool = False
    """Whether anyone has found damage in it."""
    diverged: bool = False
    thinned: bool = False

    @property
    def is_usable_if_whole(self) -> bool:
        return not (self.abandoned or self.damaged or self.diverged)

    @property
    def is_usable(self) -> bool:
        """Whether a resume would take it."""
        return self.is_usable_if_whole and not self.thinned


@dataclass(frozen=True)
class RetentionPolicy:
    """The four `keep_` options. Methods take checkpoints oldest first."""

    last: int | None = None
    every: int | None = None
    best: tuple[str, str, int] | None = None
    only: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.only and self.last is None:
            raise UsageError(
                "`keep_only` needs `keep_last`, which says how many checkpoints stay resumable."
            )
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
        last, every = (count and plain(count) for count in (self.last, self.every))
        return RecordedPolicy(last, every, best, self.only)

    @property
    def keep_all(self) -> bool:
        return self.last is None and self.every is None and self.best is None

    def score(self, checkpoint: CheckpointInfo) -> float | None:
        return score(self.best, checkpoint.metrics)

    def expired(self, checkpoints: Sequence[CheckpointInfo]) -> list[int]:
        """The positions that no rule keeps, and that a newer, usable checkpoint replaces.

        If any rule is set, at most the newest diverged checkpoint is kept.
        """
        if self.keep_all:
            return []
        keep = RetentionPolicy(self.last or 1, self.every, self.best, self.only)._chosen(
            checkpoints
        )
        keep |= _kept_for_study(checkpoints)
        newest_usable = max((i for i, it in enumerate(checkpoints) if it.is_usable), default=-1)
        replaced = (i for i, it in enumerate(checkpoints) if i < newest_usable or it.diverged)
        return [i for i in replaced if i not in keep]

    def to_thin(self, checkpoints: Sequence[CheckpointInfo]) -> list[int]:
        """The positions that only `keep_every` or `keep_best` keeps, and `keep_only` reduces."""
        if not self.only:
            return []
        newest_usable = max((i for i, it in enumerate(checkpoints) if it.is_usable), default=0)
        others = RetentionPolicy(self.last)._chosen(checkpoints).union(self.expired(checkpoints))
        older = enumerate(checkpoints[:newest_usable])
        return [
            i for i, it in older if not (i in others or it.thinned or it.diverged or it.damaged)
        ]

    def replacing(self, checkpoints: Sequence[CheckpointInfo], expired: Sequence[int]) -> list[int]:
        """The positions that may have taken the place of an expired one, in order."""
        if not expired:
            return []
        gone, steps = set(expired), {checkpoints[i].step for i in expired}
        staying = [i for i, it in enumerate(checkpoints) if it.is_usable_if_whole and i not in gone]
        usable = [i for i in staying if checkpoints[i].is_usable]
        count = self.best[2] if self.best else 0
        best = [i for among in (staying, usable) for i in self.ranked(checkpoints, among)[:count]]
        same_step = (i for i in staying if checkpoints[i].step in steps)
        return sorted({*usable[-(self.last or 1) :], *best, *same_step})

    def may_be_expired(self, steps: Sequence[int]) -> list[int]:
        """Given only the attempts' steps, the positions whose records are needed to decide.

        An attempt whose step alone shows that it stays is left out. It then displaces no other
        checkpoint, so leaving it out never deletes more. Under `keep_only` none is left out, since
        any may be due for thinning.
        """
        if self.only:
            return list(range(len(steps)))
        newest = max(0, len(steps) - (self.last or 1))
        saves = Counter(steps)
        doubtful = [
            i
            for i, step in enumerate(steps[:newest])
            if not (self.every and step % self.every == 0 and saves[step] == 1)
        ]
        return [*doubtful, *range(newest, len(steps))] if doubtful and not self.keep_all else []

    def expired_under_both(
        self, earlier: RetentionPolicy, checkpoints: Sequence[CheckpointInfo]
    ) -> list[int]:
        """The positions in the lineage that both the earlier policy and this one delete."""
        both = set(earlier.expired(checkpoints)).intersection(self.expired(checkpoints))
        return sorted(i for i in both if not checkpoints[i].abandoned)

    def newly_deletable(
        self, earlier: RetentionPolicy | None, checkpoints: Sequence[CheckpointInfo], step: int
    ) -> list[int]:
        """The positions that the earlier policy kept, and that this one may delete or thin sooner.

        `step` is that of the next save. An unknown earlier policy is taken to differ if the
        lineage holds a checkpoint that this one would not have kept.
        """
        if earlier is None or self.keep_all:
            if not self.only and all(checkpoints[i].abandoned for i in self.expired(checkpoints)):
                return []
            with_next = [*checkpoints, CheckpointInfo(step, {})]
            soon = sorted([*self.expired(with_next), *self.to_thin(with_next)])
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
        keeps_as_much = self.only and earlier.only and set(earlier.only) <= set(self.only)
        if self.only and (last or not keeps_as_much):
            dropped |= {i for i in self._chosen(checkpoints) if not checkpoints[i].thinned}
        return sorted((at_stake - safe) | dropped)

    def ranked(self, checkpoints: Sequence[CheckpointInfo], among: Sequence[int]) -> list[int]:
        """Those of the positions that have a score, best first. Of equals the older wins."""
        scores = [(self.score(checkpoints[i]), i) for i in among]
        return [i for _, i in sorted(pair for pair in scores if pair[0] is not None)]

    def _chosen(self, checkpoints: Sequence[CheckpointInfo]) -> set[int]:
        """Apply the rules to three sets of checkpoints, and keep what any of them keeps.

        The lineage's intact ones, so that abandoned and damaged ones do not count towards a rule.
        The whole lineage, so that a damaged one which has been repaired is not lost. And all of
        them, so that a rollback deletes nothing sooner. Diverged ones are in none of the sets.

        A fourth set leaves out the thinned ones too, so that none takes a resumable one's place.
        Under `keep_only` that concerns only `keep_last`: what the other rules keep is thinned.
        """
        everything = tuple(i for i, it in enumerate(checkpoints) if not it.diverged)
        lineage = tuple(i for i in everything if not checkpoints[i].abandoned)
        intact = tuple(i for i in lineage if not checkpoints[i].damaged)
        resumable = tuple(i for i in intact if not checkpoints[i].thinned)
        keep = set(resumable[-self.last :] if self.last else ())
        for among in {intact if self.only else resumable, intact, lineage, everything}:
            if self.last:
                keep.update(among[-self.last :])
            if self.every:  # Where a step was saved twice, the later save stands for it.
                latest = {checkpoints[i].step: i for i in among}
                keep.update(i for step, i in latest.items() if step % self.every == 0)
            if self.best:
                ranked = self.ranked(checkpoints, among)
                # A rollback by `copy` duplicates a checkpoint. The pair counts as one.
                distinct: dict[tuple[int, float | None], int] = {}
                for i in ranked:
                    distinct.setdefault((checkpoints[i].step, self.score(checkpoints[i])), i)
                keep.update(ranked[: self.best[2]], list(distinct.values())[: self.best[2]])
        return keep


def _kept_for_study(checkpoints: Sequence[CheckpointInfo]) -> set[int]:
    """The newest diverged one, until a later usable checkpoint continues it or passes its step."""
    newest = max((i for i, it in enumerate(checkpoints) if it.diverged), default=None)
    if newest is None:
        return set()
    diverged, later = checkpoints[newest], [it for it in checkpoints[newest:] if it.is_usable]
    is_passed = any(it.step > diverged.step or not diverged.abandoned for it in later)
    return set() if is_passed else {newest}


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1
