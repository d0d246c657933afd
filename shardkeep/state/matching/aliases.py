"""Which of a live state's tensors share memory, so that filling one would change another."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from shardkeep.schema import NUMPY
from shardkeep.state.capture import Captured
from shardkeep.state.columns import Columns
from shardkeep.state.live import Branch, Dense, Live, Own, Stateful
from shardkeep.state.pieces import Piece


class Aliases:
    """Most tensors have their memory to themselves, and only the others are looked at closely."""

    def __init__(self, live: Captured) -> None:
        columns = live.columns
        self.shared = _touching(columns, np.arange(len(columns)))
        """The numbers of the tensors that are tied to another, or may overlap one."""
        pieces = {number: columns.piece(number) for number in self.shared}
        distinct = {piece.memory(): number for number, piece in pieces.items()}
        overlapping = _touching(columns, np.array(list(distinct.values()), dtype=np.intp))
        self.overlapping = {pieces[number].memory(): pieces[number] for number in overlapping}
        """By `Piece.memory()`, views that may share elements with one that they are not tied to."""
        pinned = _pinned(live.root) if self.shared else ()
        self._pinned: set[Hashable] = {pieces[n].memory() for n in pinned if n in pieces}

    def is_spare(self, piece: Piece) -> bool:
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
        meets_earlier = starts[here][1:] < np.maximum.accumulate(stops[here])[:-1]
        found.update(numbers[here[1:][meets_earlier]].tolist())
        found.update(numbers[here[:-1][meets_earlier]].tolist())
    return found


def _pinned(live: Live) -> Iterator[int]:
    """The numbers of the tensors that keep their identity, whatever the checkpoint says."""
    if isinstance(live, Dense) and not live.flags & NUMPY:
        yield live.number
    elif isinstance(live, Branch):
        for child in live.children.values():
            yield from _pinned(child)
    elif isinstance(live, Own) or (isinstance(live, Stateful) and live.modules):
        yield from _pinned(live.inner)


def owns_its_memory(live: Dense) -> bool:
    """False for a view of something larger, such as a dataset, which may not be in the state."""
    if live.flags & NUMPY:
        base = live.value.base
        return base is None or getattr(base, "nbytes", None) == live.value.nbytes
    storage = live.value.untyped_storage()
    # Memory that torch cannot resize is borrowed, as from NumPy, and its extent is unknown.
    return storage.nbytes() == live.value.nbytes and storage.resizable()
