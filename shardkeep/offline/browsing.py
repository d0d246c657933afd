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
from shardkeep.common.schema import ITEM_SIZES, OURS, THINNED, Box, ReadItem, Shape, Source, Step
from shardkeep.errors import (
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
from shardkeep.restoring.sources import noting_damage
from shardkeep.shard_io.storage.paths import PathLike, locate

_LEAST_SKIPPED_BYTES = 16 << 10
"""A slice whose step passes over fewer bytes is read in one piece."""
_BATCH_BYTES, _MOST_READS = 16 << 20, 1024
"""How much of a strided slice is read at a time, which bounds the memory beyond the result's."""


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
        `LazyTensor` or a plain value. An optimizer's state is under its parameters' paths. A tensor
        that differed between the ranks has a path for each, such as `"model/head.weight/rank 1"`.

    Raises:
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        CorruptCheckpointError: It is damaged.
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
    return source, plain_tree(
        source, Selection(None), by_name=True, by_rank=True, keeps_refused=True
    )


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
        with signals.deferred(), self._lock, noting_damage(source):
            for part in foreign_parts(source):
                part.forget_partial_reads()
            source.fill(reads)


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
        result = self._empty(tuple(map(len, ranges)))
        if all(len(it) == 1 or it.step == 1 for it in ranges):
            self._reader.fill([ReadItem(stored.handle, _bounding_box(ranges), result)])
        else:
            self._read_strided(ranges, result)
        return result.view(shape)

    def __iter__(self) -> Iterator[torch.Tensor]:
        if not self.ndim:
            raise TypeError(f"{self._path} has no dimension to iterate over. Read it with `[...]`.")
        return (self[at] for at in range(self.shape[0]))

    def __bool__(self) -> bool:
        if self.shape.numel() != 1:
            raise UsageError(f"{self._path} has the shape {list(self.shape)}, so no truth value.")
        return bool(self[...])

    def _empty(self, shape: Shape, order: Shape = ()) -> torch.Tensor:
        return tensor_bytes.empty(
            shape, self._stored.dtype, devices.HOST, lambda: self._path, order
        )

    def _read_strided(self, ranges: Sequence[range], result: torch.Tensor) -> None:
        """Read a few parts at a time, each with the elements that its strides skip."""
        stored = self._stored
        order = () if self._reader.source.format == OURS else stored.order  # Ours are row-major.
        steps = tuple(slice(None, None, it.step if len(it) > 1 else 1) for it in ranges)
        for batch in _batches(ranges, stored, order):
            reads = [ReadItem(stored.handle, box, self._empty(box.size, order)) for box, _ in batch]
            self._reader.fill(reads)
            for read, (_, place) in zip(reads, batch, strict=True):
                tensor_bytes.copy(result[place], read.target[steps])


class _Part(NamedTuple):
    """A part of a strided slice."""

    box: Box
    """What to read of the stored tensor."""
    place: tuple[slice, ...]
    """Where its wanted elements go in the result."""


def _bounding_box(ranges: Sequence[range]) -> Box:
    return Box(tuple(it[0] for it in ranges), tuple(it[-1] + 1 - it[0] for it in ranges))


def _split_dimensions(
    ranges: Sequence[range], stored: StoredTensor, order: Shape
) -> tuple[dict[int, list[slice]], int]:
    """Returns the cuts in each dimension, and the bytes of the largest part.

    It goes from the innermost dimension out. A part spans small gaps, but never a large one.
    """
    item, strides = ITEM_SIZES[stored.dtype], boxes.strides_in(order, stored.shape)
    cuts: dict[int, list[slice]] = {}
    part_bytes = item
    for d in reversed(order or range(len(ranges))):
        spacing, length = ranges[d].step, len(ranges[d])
        if (spacing - 1) * strides[d] * item >= _LEAST_SKIPPED_BYTES:
            count = 1
        else:  # The most indexes whose span, with the skipped elements, fits into a batch.
            count = min(length, (_BATCH_BYTES // part_bytes - 1) // spacing + 1)
        part_bytes *= (count - 1) * spacing + 1
        cuts[d] = [slice(at, at + count) for at in range(0, length, count)]
    return cuts, part_bytes


def _batches(ranges: Sequence[range], stored: StoredTensor, order: Shape) -> Iterator[list[_Part]]:
    """Cut a slice into parts, in their order in the file. `ranges` has each dimension's indexes."""
    cuts, part_bytes = _split_dimensions(ranges, stored, order)
    outermost_first = order or range(len(ranges))
    places = itertools.product(*(cuts[d] for d in outermost_first))
    batch_size = min(_MOST_READS, _BATCH_BYTES // part_bytes)
    while some_places := list(itertools.islice(places, batch_size)):
        batch = []
        for in_file_order in some_places:
            place = tuple(in_file_order[outermost_first.index(d)] for d in range(len(ranges)))
            indexes = [whole[cut] for whole, cut in zip(ranges, place, strict=True)]
            batch.append(_Part(_bounding_box(indexes), place))
        yield batch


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
