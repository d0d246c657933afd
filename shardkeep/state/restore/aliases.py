"""Finds the live tensors that share memory, so that filling one would change another."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from shardkeep.common.schema import NUMPY
from shardkeep.state.capture import Captured
from shardkeep.state.live import ContainerNode, LiveNode, ObjectNode, PerRankNode, TensorNode
from shardkeep.state.shards import LocalShard
from shardkeep.state.tensor_table import TensorTable


class Aliases:
    """A vectorized pass finds the tensors whose address ranges meet. Only those are inspected."""

    def __init__(self, live: Captured) -> None:
        table = live.table
        folding = [
            n for n, metadata in enumerate(table.distinct_metadata) if metadata.may_overlap_itself
        ]
        folded = set(
            np.flatnonzero(np.isin(table.metadata_ids, folding)).tolist() if folding else ()
        )
        self.shared = _overlapping(table, np.arange(len(table))) | folded
        """The numbers of the tensors that are tied to another, or may overlap one."""
        shards = {number: table.local_shard(number) for number in self.shared}
        distinct = {shard.memory(): number for number, shard in shards.items()}
        overlapping = _overlapping(table, np.array(list(distinct.values()), dtype=np.intp))
        self.overlapping = {
            shards[number].memory(): shards[number] for number in overlapping | folded
        }
        """By `LocalShard.memory()`, views that may overlap one that they are not tied to."""
        in_place = _filled_in_place(live.root) if self.shared else ()
        self._in_place: set[Hashable] = {shards[n].memory() for n in in_place if n in shards}

    def can_overwrite(self, shard: LocalShard) -> bool:
        """Whether writing other values to the shard would change no other part of the state."""
        memory = shard.memory()
        return memory not in self._in_place and memory not in self.overlapping


def _overlapping(table: TensorTable, numbers: np.ndarray) -> set[int]:
    """Of these tensors, the numbers of those whose address range overlaps another's."""
    metadata_ids = np.array(table.metadata_ids, dtype=np.intp)[numbers]
    starts = np.array(table.addresses, dtype=np.uint64).view(np.int64)[numbers]
    stops = (
        starts
        + np.array([metadata.span for metadata in table.distinct_metadata], dtype=np.int64)[
            metadata_ids
        ]
    )
    found: set[int] = set()
    for device in {metadata.device for metadata in table.distinct_metadata} - {None}:
        here = np.flatnonzero(
            np.array([metadata.device == device for metadata in table.distinct_metadata])[
                metadata_ids
            ]
        )
        here = here[np.argsort(starts[here], kind="stable")]
        found.update(numbers[here[_overlaps_another(starts[here], stops[here])]].tolist())
    return found


def _overlaps_another(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """For each range, whether it overlaps another. The ranges are sorted by their start."""
    meets = np.zeros(len(starts), dtype=bool)
    meets[1:] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    meets[:-1] |= meets[1:].copy()
    return meets


def unshared_arrays(live: Captured) -> set[int]:
    """The `id`s of the numeric arrays that share no memory with any other array or tensor."""
    table, arrays = live.table, {id(array): array for array in live.arrays}
    owners = [*arrays, *[0] * len(table)]
    for dense in _array_nodes(live.root):
        if dense.value.ctypes.data == table.addresses[dense.number]:
            owners[len(arrays) + dense.number] = id(dense.value)
    bounds = list(map(_bounds, arrays.values()))
    bounds += [(at, at + table.metadata(n).span) for n, at in enumerate(table.addresses)]
    starts, stops = np.array(bounds, dtype=np.uint64).reshape(-1, 2).T
    order = np.argsort(starts, kind="stable")
    return {owners[at] for at in order[~_overlaps_another(starts[order], stops[order])].tolist()}


def _bounds(array: np.ndarray) -> tuple[int, int]:
    start = array.ctypes.data
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = start + sum(span for span in reaches if span < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def _array_nodes(live: LiveNode) -> Iterator[TensorNode]:
    if isinstance(live, TensorNode) and live.flags & NUMPY:
        yield live
    elif isinstance(live, ContainerNode):
        for child in live.children.values():
            yield from _array_nodes(child)
    elif isinstance(live, PerRankNode):
        yield from _array_nodes(live.inner)


def _filled_in_place(live: LiveNode) -> Iterator[int]:
    """The numbers of the tensors that keep their identity, whatever the checkpoint says."""
    if isinstance(live, TensorNode) and not live.flags & NUMPY:
        yield live.number
    elif isinstance(live, ContainerNode):
        for child in live.children.values():
            yield from _filled_in_place(child)
    elif isinstance(live, PerRankNode) or (isinstance(live, ObjectNode) and live.modules):
        yield from _filled_in_place(live.inner)
