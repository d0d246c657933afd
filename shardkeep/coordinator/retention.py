"""Which of a run's checkpoints to keep: a pure function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from shardkeep.errors import UsageError


class Kept(NamedTuple):
    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Rules:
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

    @property
    def keep_all(self) -> bool:
        return self.last is None and self.every is None and self.best is None

    def score(self, checkpoint: Kept) -> float | None:
        """Lower is better. None, as for NaN or an absent metric, never wins."""
        value = checkpoint.metrics.get(self.best[0]) if self.best else None
        if self.best is None or not isinstance(value, int | float) or math.isnan(value):
            return None
        return value if self.best[1] == "min" else -value

    def expired(self, checkpoints: Sequence[Kept]) -> list[int]:
        """The positions that no rule keeps, of checkpoints given oldest first."""
        if self.keep_all:
            return []
        everything = range(len(checkpoints))
        keep = set(everything[-(self.last or 1) :])
        if self.every:  # Where a step was saved twice, the later save stands for it.
            multiples = {c.step: i for i, c in enumerate(checkpoints) if c.step % self.every == 0}
            keep.update(multiples.values())
        if self.best:
            scores = [(s, i) for i, s in enumerate(map(self.score, checkpoints)) if s is not None]
            keep.update(i for _, i in sorted(scores)[: self.best[2]])
        return [i for i in everything if i not in keep]


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1
