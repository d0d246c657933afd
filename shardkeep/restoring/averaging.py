"""`average`, and how the calls that take its result find and open the checkpoints in it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from shardkeep.common import arguments
from shardkeep.common.schema import DAMAGED, DIVERGED, Checkpoint, Source, Step
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError, some
from shardkeep.formats.selection import Selection
from shardkeep.restoring import sources
from shardkeep.restoring.renaming import Rule
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import history
from shardkeep.shard_io.catalog.selector import CheckpointSelector, none_of_ours
from shardkeep.shard_io.read.ranges import RangeReader
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate

_DISK_THREADS = 2
_REMOTE_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Average:
    """What `average` returns."""

    sources: tuple[PathLike, ...]
    weights: tuple[float, ...]
    steps: tuple[int, ...] = ()
    """Those that `last=` has chosen."""
    same_run: bool = False

    def located(
        self,
        find: Callable[[PathLike], StoragePath],
        step: Step,
        selection: Selection,
        rule: Rule | None,
    ) -> LocatedAverage:
        if step is not None:
            raise UsageError(
                "`step` chooses among a root's checkpoints. Leave it out for an average."
            )
        return LocatedAverage(
            [*map(find, self.sources)], self.weights, selection, rule, self.same_run
        )


def average(
    sources: Iterable[PathLike] | PathLike,
    weights: Iterable[float] | None = None,
    *,
    last: int | None = None,
    step: Step = None,
    same_run: bool = False,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Average:
    """The mean of checkpoints, as a source for `load`, `open`, `restore` and the exports.

    Floating-point tensors are averaged. Everything else, an optimizer's `step` too, comes from the
    last source. Integer matrices, and the adapters of different runs, must be equal in all sources.
    Nothing is read until the result is used, and then it streams.

    Args:
        sources: Paths, URLs or `Checkpoint`s, in any formats and layouts. A root stands for its
            newest checkpoint. With `last`, one root.
        weights: One number for each source, of which only the ratios count. By default, equal.
        last: Take this many of the root's newest healthy checkpoints, all of one lineage.
        step: With `last`, count back from this step or the `"best"`, rather than from the newest.
        same_run: Vouch that the sources are of one run, where they do not record it, so that their
            adapters may differ.
        storage_options, filesystem: With `last`, to list the root.

    Raises:
        UsageError: There is no source, or the weights do not fit.
    """
    steps: tuple[int, ...] = ()
    if last is not None and isinstance(sources, str | os.PathLike):
        by_step = _last_healthy(locate(sources, storage_options, filesystem), last, step)
        sources, steps = list(by_step.values()), tuple(by_step)
    elif (last, step) != (None, None):
        raise UsageError("`last` takes one root instead of a list, and `step` needs `last`.")
    listed = _in_order(sources)
    if not (listed and all(isinstance(it, str | os.PathLike) for it in listed)):
        raise UsageError(
            "`average` takes a list of paths, URLs or Checkpoints, or else a root and `last`."
        )
    shares = (1,) * len(listed) if weights is None else _in_order(weights)
    are_numbers = all(arguments.is_number(it, 0) for it in shares)
    if not (len(shares) == len(listed) and are_numbers and 0 < sum(shares) < math.inf):
        raise UsageError(
            f"`weights` must be a list of {len(listed)} numbers, one for each source, none "
            f"negative and not all 0. It is {weights!r}."
        )
    paths = (it.path if isinstance(it, Checkpoint) else it for it in listed)
    same_run = arguments.checked_flag("same_run", same_run)
    return Average(tuple(paths), tuple(map(float, shares)), steps, same_run)


def _in_order(values: Any) -> tuple[Any, ...]:
    """Nothing for a set or a dict, whose order or keys would silently decide the result."""
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping | Set):
        return ()
    return tuple(it.item() if getattr(it, "shape", None) == () else it for it in values)


@dataclasses.dataclass(frozen=True)
class LocatedAverage:
    """An average in one call. One rank calls `choose`, and all pass its result to `open`."""

    locations: Sequence[StoragePath]
    weights: Sequence[float]
    selection: Selection
    rule: Rule | None
    same_run: bool

    def summary(self) -> str:
        """What all ranks must agree on."""
        return repr(([it.url for it in self.locations], self.weights, self.same_run))

    def choose(self, summaries: Iterable[str] = ()) -> list[str | None]:
        """For each source, the name of its checkpoint's directory, or None for another tool's."""
        if any(it != self.summary() for it in summaries):
            raise UsageError(
                "Every rank must average the same sources, with the same weights and options."
            )
        selectors = (CheckpointSelector(it, None, falls_back=False) for it in self.locations)
        return [it.choose_directory_name() for it in selectors]

    def open(self, names: Sequence[str | None], rank: int = 0, world_size: int = 1) -> Source:
        """The sources on one kind of storage share their threads and buffers."""
        from shardkeep.restoring.averaged_manifest import match_tensors  # These import torch.
        from shardkeep.restoring.averaged_source import AveragedSource

        readers = {it.is_on_disk: RangeReader.of(it) for it in self.locations}
        are_all_on_disk = all(it.is_on_disk for it in self.locations)
        threads = _DISK_THREADS if are_all_on_disk else _REMOTE_THREADS
        workers = DaemonThreadPool("average", threads, self.locations[-1].deadline)
        with contextlib.ExitStack() as stack:
            parts = []
            for location, name in zip(self.locations, names, strict=True):
                parts.append(_open_input(location, name, readers[location.is_on_disk]))
                stack.callback(parts[-1].close)
            inputs = match_tensors(
                parts, self.selection, self.rule, self.same_run, rank, world_size
            )
            averaged = AveragedSource(parts, self.weights, inputs, workers)
            stack.pop_all()
        return averaged


def _open_input(location: StoragePath, name: str | None, reader: RangeReader) -> Source:
    try:
        return sources.open_chosen(location, name, reader)
    except CorruptCheckpointError:
        if name is None or catalog.read_commit(sources.chosen_folder(location, name)).committed:
            raise
        raise CheckpointNotFoundError(
            f"{sources.chosen_folder(location, name)} has just been deleted, or is not on storage "
            "that all ranks share. `pin` keeps a checkpoint from retention."
        ) from None


def _last_healthy(root: StoragePath, count: int, step: Step) -> dict[int, str]:
    """By rising step, from the lineage of the newest checkpoint or of the one that `step` names."""
    count = arguments.checked_count("last", count, least=1)
    tip = CheckpointSelector(root, arguments.wanted_step(step), falls_back=False).search().commits
    if not tip:
        raise none_of_ours(root, "averaged by count")
    last = catalog.parse_attempt(tip[0].location.name)
    older = catalog.scan(root, among=lambda attempt: last is None or attempt <= last)
    marks = history.marks_by_name(root, older)
    by_step: dict[int, str] = {}  # A rollback by `copy` has a step twice.
    for listed in history.fallbacks(root, [it for it in older if it.committed]):
        if marks[listed.location.name].isdisjoint((DAMAGED, DIVERGED)):
            by_step.setdefault(listed.intact_commit().step, listed.location.url)
    if len(by_step) < count:
        raise CheckpointNotFoundError(
            f"{root} has only {len(by_step)} healthy checkpoints to average, not {count}: the "
            f"steps {some(by_step, 10)}. Average fewer, or have the job keep more."
        )
    return dict(reversed([*by_step.items()][:count]))
