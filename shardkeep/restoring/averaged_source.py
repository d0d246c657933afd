"""Several sources as one, whose floating-point tensors are their weighted mean."""

from __future__ import annotations

import dataclasses
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.schema import (
    DIFFERS,
    NUMPY,
    PER_RANK,
    TENSOR,
    Box,
    BufferFingerprints,
    BulkRead,
    Encoded,
    Entry,
    ProgressCallback,
    ReadItem,
    Source,
)
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.errors import StateMismatchError, UnsupportedStateError, UsageError, some, warn
from shardkeep.formats import handles
from shardkeep.formats.foreign_source import ForeignSource
from shardkeep.formats.selection import Selection, is_atomic
from shardkeep.restoring.renaming import Rule
from shardkeep.restoring.sources import RenamedSource
from shardkeep.state.manifest_tree import ManifestTree

_BATCH_ELEMENTS = 1 << 20
_REMEDY = "Nothing was changed. Leave those out with `only=` or `rename=`."

_Key = tuple[tuple[str, ...], int]
"""A tensor's path, and the ranks that saved it if each rank's is its own."""


class _Term(NamedTuple):
    """Where one source stores its copy of a tensor."""

    entry: int
    rank: int | None
    """None for the rank whose copy the reader asks for."""


class _Mean(NamedTuple):
    """The handle of a tensor that is averaged."""

    handles: Sequence[Any]
    dtype: torch.dtype
    """That of the sum. With 64 bits, the mean of equal values is exactly that value."""


class AveragedSource(Source):
    """It has the last source's manifest, and reads all but the averaged tensors from that one."""

    def __init__(
        self,
        parts: Sequence[Source],
        weights: Sequence[float],
        selection: Selection,
        rule: Rule | None,
        workers: DaemonThreadPool,
    ) -> None:
        """Only what `rule` and then `selection` keep is compared, and may be read."""
        self.parts, self._last, self._workers = parts, parts[-1], workers
        self._shares = [weight / sum(weights) for weight in weights]
        self.format, self.checkpoint = self._last.format, self._last.checkpoint
        self._memory = threading.local()
        tensors = [_averaged_in(part, selection, rule) for part in parts]
        for part, own in zip(parts, tensors, strict=True):
            _require_alike(part, own, self._last, tensors[-1])
        trees = [ManifestTree(part, None) for part in parts]
        self._terms = {
            index: _terms_of(trees, [own[key] for own in tensors])
            for key, index in tensors[-1].items()
        }
        for tree in trees:
            for message in tree.warnings():
                warn(f"In {tree.source.checkpoint.path}: {message}")
        self.manifest = dataclasses.replace(self._last.manifest, entries=self._entries())

    def _entries(self) -> list[Entry]:
        """Two tensors stay tied only if every source ties them, or their means could differ."""
        saved = self._last.manifest.entries
        entries, first_with = list(saved), dict[tuple[_Term, ...], int]()
        for index, terms in sorted(self._terms.items()):
            stored, first = saved[terms[-1].entry], first_with.setdefault(terms, index)
            flags = saved[index].flags | stored.flags & DIFFERS
            tie = -1 if first == index else first
            entries[index] = saved[index]._replace(flags=flags, layout=stored.layout, tie=tie)
        return entries

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return self._last.values(leaves)

    def handle(self, entry: int, rank: int) -> Any:
        if entry not in self._terms:
            return self._last.handle(entry, rank)
        pairs = zip(self.parts, self._terms[entry], strict=True)
        own = [part.handle(it.entry, rank if it.rank is None else it.rank) for part, it in pairs]
        is_complex = self.manifest.entries[entry].type.startswith("complex")
        return _Mean(own, torch.complex128 if is_complex else torch.float64)

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        """Other threads compute the means. Only this one writes to the targets."""
        reads = [*reads, *handles.unbatched(self, bulk)]
        if others := [it for it in reads if type(it.handle) is not _Mean]:
            self._last.fill(others)
        begun: deque[tuple[Task[list[torch.Tensor]], list[ReadItem]]] = deque()
        try:
            for batch in _batches(it for it in reads if type(it.handle) is _Mean):
                begun.append((self._workers.submit(self._means, batch), batch))
                self._deliver(begun, keep=self._workers.size)
            self._deliver(begun, keep=0)
        finally:
            self._workers.drain(task for task, _ in begun)

    def _deliver(
        self, begun: deque[tuple[Task[list[torch.Tensor]], list[ReadItem]]], *, keep: int
    ) -> None:
        while len(begun) > keep:
            means = self._workers.result(begun[0][0], "averaging checkpoints")
            for read, mean in zip(begun.popleft()[1], means, strict=True):
                tensor_bytes.copy(read.target, mean)

    def _means(self, batch: list[ReadItem]) -> list[torch.Tensor]:
        if not hasattr(self._memory, "rows"):  # Fresh pages would cost more than the arithmetic.
            shape = 2, _BATCH_ELEMENTS
            self._memory.rows = torch.empty(shape, dtype=torch.float64, device=devices.HOST)
        sizes = [read.box.volume for read in batch]
        total, term = self._memory.rows.view(batch[0].handle.dtype)[:, : sum(sizes)]
        weighted = [(at, share) for at, share in enumerate(self._shares) if share]
        for at, share in weighted:
            is_first = at == weighted[0][0]
            places = zip(batch, (total if is_first else term).split(sizes), strict=True)
            self.parts[at].fill(
                [ReadItem(it.handles[at], box, to.view(box.size)) for (it, box, _), to in places]
            )
            total.mul_(share) if is_first else total.add_(term, alpha=share)
        places = zip(batch, total.split(sizes), strict=True)
        return [mean.view(it.box.size).to(it.target.dtype, copy=True) for it, mean in places]

    def unsaved_buffers(self, rank: int | None) -> BufferFingerprints:
        return self._last.unsaved_buffers(rank)

    def verify(self, progress: ProgressCallback | None) -> bool:
        return min(part.verify(progress) for part in self.parts)

    def close(self) -> None:
        self._workers.close()
        for part in self.parts:
            part.close()


def foreign_parts(source: Source) -> list[ForeignSource]:
    """The checkpoints of other tools that a source is, or is the average of."""
    parts = source.parts if isinstance(source, AveragedSource) else [source]
    return [it for it in parts if isinstance(it, ForeignSource)]


def _averaged_in(part: Source, selection: Selection, rule: Rule | None) -> dict[_Key, int]:
    """The entry of each tensor that is to be averaged, by the path that it has after `rule`."""
    try:
        renamed = RenamedSource(part, rule) if rule else None
        tree = ManifestTree(renamed or part, None)
        selected = selection.resolve(tree, lambda index: not is_atomic(tree, index)).entries
    except UsageError as error:
        raise UsageError(f"In {part.checkpoint.path}: {error}") from None
    inside = {variant for index in selected for variant in tree.variants(index)}
    paths: list[tuple[str, ...]] = []
    found, quantized = {}, []
    for index, entry in enumerate(tree.entries):
        paths.append((*paths[entry.parent], str(entry.key)) if index else ())
        if index not in inside and entry.parent not in inside:
            continue
        inside.add(index)
        if tree.is_subclass(index) or (entry.kind == TENSOR and entry.type.startswith("float8")):
            quantized.append(tree.path(index))
        elif _is_averaged(entry):
            is_own = entry.flags & PER_RANK or len(tree.variants(index)) > 1
            origin = renamed.origins[index] if renamed else index
            assert origin is not None
            found[paths[index], entry.holders if is_own else 0] = origin
    if quantized:
        raise UnsupportedStateError(
            f"{some(quantized)} in {part.checkpoint.path} cannot be averaged: a tensor that is "
            f"quantized, sparse or of a subclass is more than its numbers. {_REMEDY}"
        )
    return found


def _is_averaged(entry: Entry) -> bool:
    """torch's optimizers count their steps in a float tensor."""
    is_float = entry.kind == TENSOR and entry.type.startswith(("float", "bfloat", "complex"))
    return is_float and not entry.flags & NUMPY and (entry.key, entry.detail) != ("step", ())


def _require_alike(part: Source, own: dict[_Key, int], last: Source, its: dict[_Key, int]) -> None:
    def shapes(source: Source, tensors: dict[_Key, int]) -> dict[_Key, str]:
        entries = {key: source.manifest.entries[index] for key, index in tensors.items()}
        return {
            key: f"{it.detail}{' complex' * ('complex' in it.type)}" for key, it in entries.items()
        }

    def name(key: _Key) -> str:
        return "/".join(key[0]) + (f" (of {key[1].bit_count()} ranks)" if key[1] else "")

    here, there = shapes(part, own), shapes(last, its)
    problems = {
        "only the first has": [name(key) for key in here if key not in there],
        "only the second has": [name(key) for key in there if key not in here],
        "the shapes differ in": [
            f"{name(key)} ({shape} and {there[key]})"
            for key, shape in here.items()
            if there.get(key, shape) != shape
        ],
    }
    if said := [f"{what} {some(keys, 5)}" for what, keys in problems.items() if keys]:
        raise StateMismatchError(
            f"{part.checkpoint.path} and {last.checkpoint.path} cannot be averaged. Of their "
            f"floating-point tensors, {'; '.join(said)}. {_REMEDY}"
        )


def _terms_of(trees: Sequence[ManifestTree], indexes: Sequence[int]) -> tuple[_Term, ...]:
    """Where the ranks' copies differ, each is averaged with the same rank's, if there is one."""
    last, entry = trees[-1], trees[-1].entries[indexes[-1]]
    stored = last.entries[entry.tie] if entry.tie >= 0 else entry
    differs = (entry.flags | stored.flags) & (DIFFERS | PER_RANK) or indexes[-1] in last.variants_of
    terms = []
    for tree, index in zip(trees, indexes, strict=True):
        own = tree.entries[index]
        has_same_ranks = (tree.world_size, own.holders) == (last.world_size, entry.holders)
        if tree is last or (differs and has_same_ranks):
            terms.append(_Term(own.tie if own.tie >= 0 else index, None))
        else:
            terms.append(_Term(*tree.copy_of(index)))
    return tuple(terms)


def _batches(reads: Iterable[ReadItem]) -> Iterator[list[ReadItem]]:
    """Cut and group the reads, so that each group has one dtype and fits a thread's memory."""
    batch: list[ReadItem] = []
    room = 0
    for handle, box, target in reads:
        most = _BATCH_ELEMENTS * 8 // handle.dtype.itemsize
        for start in range(0, box.volume, most):
            for part in boxes.flat_range(box.size, start, min(box.volume, start + most)):
                if batch and (part.volume > room or handle.dtype != batch[0].handle.dtype):
                    yield batch
                    batch = []
                room = (room if batch else most) - part.volume
                offset = tuple(a + b for a, b in zip(box.offset, part.offset, strict=True))
                batch.append(ReadItem(handle, Box(offset, part.size), target[boxes.slices(part)]))
    if batch:
        yield batch
