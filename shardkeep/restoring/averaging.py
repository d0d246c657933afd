"""`average`, and how the calls that take its result find and open the checkpoints in it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Sequence

from shardkeep.common import arguments
from shardkeep.common.schema import DAMAGED, DIVERGED, Checkpoint, Source, Step
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import CheckpointNotFoundError, UsageError, some, warn
from shardkeep.formats.selection import Selection
from shardkeep.restoring import sources
from shardkeep.restoring.averaged_manifest import match_tensors
from shardkeep.restoring.renaming import Rule
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import cautions, history
from shardkeep.shard_io.catalog.selector import CheckpointSelector, none_of_ours
from shardkeep.shard_io.read.ranges import RangeReader
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike

_DISK_THREADS = 2
_REMOTE_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Average:
    """What `average` returns."""

    sources: tuple[PathLike, ...]
    weights: tuple[float, ...]

    def located(
        self,
        locate: Callable[[PathLike], StoragePath],
        step: Step,
        selection: Selection,
        rule: Rule | None,
    ) -> LocatedAverage:
        if step is not None:
            raise UsageError(
                "`step` chooses among a root's checkpoints. Leave it out for an average."
            )
        return LocatedAverage([*map(locate, self.sources)], self.weights, selection, rule)


def average(sources: Iterable[PathLike], weights: Iterable[float] | None = None) -> Average:
    """The mean of checkpoints, as a source for `load`, `open`, `restore` and the exports.

    Floating-point tensors are averaged. Everything else, an optimizer's `step` too, comes from the
    last source. Nothing is read until the result is used, and then it streams.

    Args:
        sources: Paths, URLs or `Checkpoint`s, in any formats and layouts. A root stands for its
            newest checkpoint.
        weights: One number for each source, of which only the ratios count. By default, equal.

    Raises:
        UsageError: There is no source, or the weights do not fit.
    """
    is_several = isinstance(sources, Iterable) and not isinstance(sources, str | dict)
    listed = tuple(sources) if is_several else ()
    if not (listed and all(isinstance(it, str | os.PathLike) for it in listed)):
        raise UsageError("`average` takes a list of one or more paths, URLs or Checkpoints.")
    shares = (1,) * len(listed) if weights is None else weights
    shares = tuple(shares) if isinstance(shares, Iterable) else ()
    are_numbers = all(arguments.is_number(it, 0) for it in shares)
    if not (len(shares) == len(listed) and are_numbers and 0 < sum(shares) < math.inf):
        raise UsageError(
            f"`weights` must be {len(listed)} numbers, one for each source, none negative and not "
            f"all 0. It is {weights!r}."
        )
    paths = (it.path if isinstance(it, Checkpoint) else it for it in listed)
    return Average(tuple(paths), tuple(map(float, shares)))


@dataclasses.dataclass(frozen=True)
class LocatedAverage:
    """An average in one call. One rank calls `choose`, and all pass its result to `open`."""

    locations: Sequence[StoragePath]
    weights: Sequence[float]
    selection: Selection
    rule: Rule | None

    def summary(self) -> str:
        """What all ranks must agree on."""
        return repr(
            [(it.name, weight) for it, weight in zip(self.locations, self.weights, strict=True)]
        )

    def choose(self, summaries: Iterable[str] = ()) -> list[str | None]:
        """For each source, the name of its checkpoint's directory, or None for another tool's."""
        if any(it != self.summary() for it in summaries):
            raise UsageError("Every rank must average the same sources, with the same weights.")
        names: list[str | None] = []
        for location in self.locations:
            selector = CheckpointSelector(location, None, falls_back=False)
            choice = selector.choose_and_warn()
            names.append(choice.folder.name if choice else None)
            if choice:
                for warning in cautions.of_marks(choice.folder.url, selector.checkpoint.marks):
                    warn(warning)
        return names

    def open(self, names: Sequence[str | None]) -> Source:
        """The sources on one kind of storage share their threads and buffers."""
        from shardkeep.restoring.averaged_source import AveragedSource  # It imports torch.

        readers = {it.is_on_disk: RangeReader.of(it) for it in self.locations}
        are_all_on_disk = all(it.is_on_disk for it in self.locations)
        threads = _DISK_THREADS if are_all_on_disk else _REMOTE_THREADS
        workers = DaemonThreadPool("average", threads, self.locations[-1].deadline)
        with contextlib.ExitStack() as stack:
            parts = []
            for location, name in zip(self.locations, names, strict=True):
                parts.append(sources.open_chosen(location, name, readers[location.is_on_disk]))
                stack.callback(parts[-1].close)
            inputs = match_tensors(parts, self.selection, self.rule)
            averaged = AveragedSource(parts, self.weights, inputs, workers)
            stack.pop_all()
        return averaged


def of_last(root: StoragePath, count: int, step: Step) -> Average:
    """The last healthy checkpoints in the lineage of the newest, or of the one `step` names."""
    tip = CheckpointSelector(root, arguments.wanted_step(step), falls_back=False).candidates()
    if not tip:
        raise none_of_ours(root, "chosen by `--average`")
    last = catalog.parse_attempt(tip[0].location.name)
    older = catalog.scan(root, among=lambda attempt: last is None or attempt <= last)
    marks = history.marks_by_name(root, older)
    by_step: dict[int | None, str] = {}  # A rollback by `copy` has a step twice.
    for listed in history.fallbacks(root, [it for it in older if it.committed]):
        if marks[listed.location.name].isdisjoint((DAMAGED, DIVERGED)):
            by_step.setdefault(listed.step, listed.location.url)
    if len(by_step) < count:
        raise CheckpointNotFoundError(
            f"{root} has only {len(by_step)} healthy checkpoints to average, not {count}: the "
            f"steps {some(by_step, 10)}. Average fewer, or have the job keep more."
        )
    return average(reversed([*by_step.values()][:count]))
