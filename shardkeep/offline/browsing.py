"""`open`: a checkpoint as a read-only mapping, whose tensors are read when they are indexed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import boxes, devices, signals, tensor_bytes
from shardkeep.common.placeholders import Refused, StoredTensor
from shardkeep.common.schema import ITEM_SIZES, THINNED, Box, ReadItem, Shape, Source, Step
from shardkeep.errors import (
    CorruptCheckpointError,
    UsageError,
    redacted,
    some,
    warn,
)
from shardkeep.formats import trees
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Selection
from shardkeep.offline import loading
from shardkeep.restoring.averaged_source import foreign_parts
from shardkeep.restoring.averaging import Average
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io.catalog import damage
from shardkeep.shard_io.storage.paths import PathLike, locate

_LEAST_SKIPPED_BYTES = 16 << 10
"""A slice whose step passes over fewer bytes is read in one piece."""


def open(
    source: PathLike | Average,
    *,
    step: Step = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> OpenCheckpoint:
    """Open a checkpoint to look into it. This reads its plain values, and no tensor.

    Args:
        source: Anything that `load` takes.
        step: Open the newest commit of this step, or the `"best"`, rather than the newest of all.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `source` lies on.

    Returns:
        A context manager and a mapping, from a path such as `"model/head.weight"` to a
        `LazyTensor` or a plain value. An optimizer's state is under its parameters' paths.

    Raises:
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        CorruptCheckpointError: It is damaged.
        StateMismatchError: A parameter differed between the ranks, and so has no single value.
        StorageError: The storage failed.
    """
    find = functools.partial(locate, storage_options=storage_options, filesystem=filesystem)
    with contextlib.ExitStack() as resources:
        if isinstance(source, Average):
            average = source.located(find, step, Selection(None), rule=None)
            with signals.deferred():
                averaged = average.open(average.choose())
                resources.callback(averaged.close)
                opened, tree = _with_tree(averaged)
        else:
            opened, tree = loading.with_source(find(source), step, _with_tree, owner=resources)
        entries = _entries(tree, opened.checkpoint.path)
        return OpenCheckpoint(_Reader(opened, resources.pop_all()), entries)


def _with_tree(source: Source) -> tuple[Source, Any]:
    return source, plain_tree(source, Selection(None), by_name=True, keeps_refused=True)


def _flattened(item: Any, path: trees.Path) -> Iterator[tuple[str, Any]]:
    if trees.is_branch(item):
        for key, child in trees.children(item) or ():
            yield from _flattened(child, (*path, key))
    elif path or not isinstance(item, dict):
        yield trees.format_path(path), item


def _entries(tree: Any, where: str) -> dict[str, Any]:
    pairs = list(_flattened(tree, ()))
    ambiguous = [path for path, count in Counter(path for path, _ in pairs).items() if count > 1]
    refused = [path for path, it in pairs if any(type(x) is Refused for _, x in trees.leaves(it))]
    if ambiguous:
        warn(f"Several entries of {where} have the path {some(ambiguous)}. Only `load` gives them.")
    if refused:
        warn(f"Objects in {where} that cannot be read as data are left out: {some(refused)}.")
    left_out = {*ambiguous, *refused}
    return {path: item for path, item in pairs if path not in left_out}


class _Reader:
    """Keeps the source open until `close`, or until no mapping or lazy tensor refers to it."""

    def __init__(self, source: Source, resources: contextlib.ExitStack) -> None:
        self.source = source
        self.close = weakref.finalize(self, _close_in, os.getpid(), resources)
        self.close.atexit = False
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def fill(self, reads: Sequence[ReadItem]) -> None:
        source, where = self.source, self.source.checkpoint.path
        if not self.close.alive or os.getpid() != self._pid:
            raise UsageError(f"{where} is closed, or was opened by another process. Open it again.")
        with signals.deferred(), self._lock:
            try:
                for part in foreign_parts(source):
                    part.forget_partial_reads()
                source.fill(reads)
            except CorruptCheckpointError:
                if isinstance(source, CheckpointSource):
                    source.raise_if_removed()
                    damage.mark(source.folder)
                raise


def _close_in(pid: int, resources: contextlib.ExitStack) -> None:
    if os.getpid() == pid:  # A forked child has none of the threads and descriptors.
        resources.close()


class OpenCheckpoint(Mapping[str, Any]):
    """What `open` returns. `checkpoint` has its step, metrics and metadata."""

    def __init__(self, reader: _Reader, entries: dict[str, Any]) -> None:
        self.checkpoint = reader.source.checkpoint
        self._reader = reader
        self._entries = entries

    def __getitem__(self, path: str) -> Any:
        if path not in self._entries:
            similar = [it for it in self._entries if str(path) in it]
            others = some(similar or self._entries)
            note = " The checkpoint was thinned." if THINNED in self.checkpoint.marks else ""
            raise KeyError(f"There is no {path!r}, but there is {others}.{note}")
        item = self._entries[path]
        return LazyTensor(self._reader, path, item) if type(item) is StoredTensor else item

    def __contains__(self, path: object) -> bool:
        return path in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<OpenCheckpoint {redacted(self.checkpoint.path)!r} with {len(self):,} entries>"

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> OpenCheckpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LazyTensor:
    """A tensor that has not been read. Indexing reads a part of it, and `[...]` all of it."""

    def __init__(self, reader: _Reader, path: str, stored: StoredTensor) -> None:
        self.shape = torch.Size(stored.shape)
        self.ndim = len(stored.shape)
        self.nbytes = stored.nbytes
        self._reader, self._path, self._stored = reader, path, stored

    @property
    def dtype(self) -> torch.dtype:
        return tensor_bytes.dtype_of(self._stored.dtype)

    def __repr__(self) -> str:
        return f"<LazyTensor {self._path!r}: {self._stored.dtype} {list(self.shape)}>"

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Read into a new CPU tensor. The index has ints, slices and `...`, as torch takes them."""
        stored = self._stored
        chosen = _chosen(index, stored.shape, self._path)
        ranges = [range(it, it + 1) if isinstance(it, int) else it for it in chosen]
        shape = tuple(len(it) for it in chosen if isinstance(it, range))
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device=devices.HOST)
        plan = _plan_slice(ranges, stored)
        held = tensor_bytes.empty(plan.shape, stored.dtype, devices.HOST, lambda: self._path)
        self._reader.fill([ReadItem(stored.handle, box, held[place]) for box, place in plan.reads])
        return tensor_bytes.as_bytes(held[plan.wanted]).view(self.dtype).view(shape)


class _SlicePlan(NamedTuple):
    """How to read a slice into a buffer, which may also hold elements that its steps pass over."""

    shape: Shape
    """That of the buffer."""
    reads: list[tuple[Box, tuple[slice, ...]]]
    """Each box of the stored tensor that is read, and its place in the buffer."""
    wanted: tuple[slice, ...]
    """The index that takes the slice out of the buffer."""


def _plan_slice(ranges: Sequence[range], stored: StoredTensor) -> _SlicePlan:
    """`ranges` has the wanted indexes of each dimension. None of them is empty."""
    item, strides = ITEM_SIZES[stored.dtype], boxes.row_major_strides(stored.shape)
    runs = [_runs(it, stride * item) for it, stride in zip(ranges, strides, strict=True)]
    reads = []
    for parts in itertools.product(*map(enumerate, runs)):
        box = Box(tuple(run.start for _, run in parts), tuple(len(run) for _, run in parts))
        reads.append((box, tuple(slice(at, at + len(run)) for at, run in parts)))
    wanted = tuple(
        slice(None, None, indexes.step if len(its_runs) == 1 else 1)
        for its_runs, indexes in zip(runs, ranges, strict=True)
    )
    return _SlicePlan(tuple(sum(map(len, it)) for it in runs), reads, wanted)


def _runs(indexes: range, stride_bytes: int) -> list[range]:
    """What to read along one dimension: each index alone, or all from the first to the last."""
    if (indexes.step - 1) * stride_bytes >= _LEAST_SKIPPED_BYTES:
        return [range(at, at + 1) for at in indexes]
    return [range(indexes[0], indexes[-1] + 1)]


def _chosen(index: Any, shape: Shape, path: str) -> list[int | range]:
    """For each dimension, one position or a range of them."""
    items = list(index) if isinstance(index, tuple) else [index]
    gap = next((at for at, item in enumerate(items) if item is ...), len(items))
    del items[gap : gap + 1]
    if len(items) > len(shape):
        raise IndexError(f"{path} has the shape {list(shape)}, too few dimensions for {index!r}.")
    items[gap:gap] = [slice(None)] * (len(shape) - len(items))
    chosen: list[int | range] = []
    for item, size in zip(items, shape, strict=True):
        if isinstance(item, slice) and (item.step is None or item.step > 0):
            chosen.append(range(size)[item])
        elif not isinstance(item, numbers.Integral) or isinstance(item, bool):
            raise UsageError(
                f"A lazy tensor takes ints, rising slices and one `...`, not {item!r}. "
                "Read a part with those, and index the result."
            )
        elif -size <= int(item) < size:
            chosen.append(int(item) % size)
        else:
            raise IndexError(f"{path} has the shape {list(shape)}, and so no index {index!r}.")
    return chosen
