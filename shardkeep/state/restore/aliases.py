"""Which of a live state's tensors share memory, so that filling one would change another."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from shardkeep.common.schema import NUMPY
from shardkeep.state.capture import Captured
from shardkeep.state.live import Branch, Dense, Live, Own, Stateful
from shardkeep.state.shards import LocalShard
from shardkeep.state.tensor_table import Columns


class Aliases:
    """Most tensors have their memory to themselves, and only the others are looked at closely."""

    def __init__(self, live: Captured) -> None:
        columns = live.columns
        forms = [n for n, form in enumerate(columns.forms) if form.may_overlap_itself]
        folded = set(np.flatnonzero(np.isin(columns.form_numbers, forms)).tolist() if forms else ())
        self.shared = _touching(columns, np.arange(len(columns))) | folded
        """The numbers of the tensors that are tied to another, or may overlap one."""
        pieces = {number: columns.piece(number) for number in self.shared}
        distinct = {piece.memory(): number for number, piece in pieces.items()}
        overlapping = _touching(columns, np.array(list(distinct.values()), dtype=np.intp))
        self.overlapping = {
            pieces[number].memory(): pieces[number] for number in overlapping | folded
        }
        """By `LocalShard.memory()`, views that may overlap one that they are not tied to."""
        pinned = _pinned(live.root) if self.shared else ()
        self._pinned: set[Hashable] = {pieces[n].memory() for n in pinned if n in pieces}

    def can_overwrite(self, piece: LocalShard) -> bool:
        """Whether filling it with something else would change no other part of the state."""
        memory = piece.memory()
        return memory not in self._pinned and memory not in self.overlapping


def _touching(columns: Columns, numbers: np.ndarray) -> set[int]:
    """Those of the tensors whose range of addresses meets that of another."""
    forms = np.array(columns.form_numbers, dtype=np.intp)[numbers]
    starts = np.array(columns.addresses, dtype=np.uint64).view(np.int64)[numbers]
    stops = starts + np.array([form.reach for form in columns.forms], dtype=np.int64)[forms]
    found: set[int] = set()
    for device in {form.device for form in columns.forms} - {None}:
        here = np.flatnonzero(np.array([form.device == device for form in columns.forms])[forms])
        here = here[np.argsort(starts[here], kind="stable")]
        found.update(numbers[here[_meeting(starts[here], stops[here])]].tolist())
    return found


def _meeting(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """For each of some ranges, sorted by their start, whether it meets another."""
    meets = np.zeros(len(starts), dtype=bool)
    meets[1:] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    meets[:-1] |= meets[1:].copy()
    return meets


def spare_arrays(live: Captured) -> set[int]:
    """By `id`, the numeric arrays whose memory no other array or tensor of the state touches."""
    columns, arrays = live.columns, {id(array): array for array in live.arrays}
    owners = [*arrays, *[0] * len(columns)]
    for dense in _arrays_in_columns(live.root):
        if dense.value.ctypes.data == columns.addresses[dense.number]:
            owners[len(arrays) + dense.number] = id(dense.value)
    bounds = list(map(_bounds, arrays.values()))
    bounds += [(at, at + columns.form(n).reach) for n, at in enumerate(columns.addresses)]
    starts, stops = np.array(bounds, dtype=np.uint64).reshape(-1, 2).T
    order = np.argsort(starts, kind="stable")
    return {owners[at] for at in order[~_meeting(starts[order], stops[order])].tolist()}


def _bounds(array: np.ndarray) -> tuple[int, int]:
    start = array.ctypes.data
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = start + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def _arrays_in_columns(live: Live) -> Iterator[Dense]:
    if isinstance(live, Dense) and live.flags & NUMPY:
        yield live
    elif isinstance(live, Branch):
        for child in live.children.values():
            yield from _arrays_in_columns(child)
    elif isinstance(live, Own):
        yield from _arrays_in_columns(live.inner)


def _pinned(live: Live) -> Iterator[int]:
    """The numbers of the tensors that keep their identity, whatever the checkpoint says."""
    if isinstance(live, Dense) and not live.flags & NUMPY:
        yield live.number
    elif isinstance(live, Branch):
        for child in live.children.values():
            yield from _pinned(child)
    elif isinstance(live, Own) or (isinstance(live, Stateful) and live.modules):
        yield from _pinned(live.inner)
