"""Which of a live state's tensors share memory, and so cannot be filled without a thought."""

from __future__ import annotations

from collections.abc import Hashable

from shardkeep.schema import NUMPY
from shardkeep.state.live import Branch, Dense, Holder, Live, Optim, Own
from shardkeep.state.pieces import Piece


class Aliases:
    """Each set holds values of `Piece.memory()`."""

    def __init__(self, root: Live) -> None:
        self.pieces: dict[Hashable, Piece] = {}
        self.pinned: set[Hashable] = set()
        """Tensors that keep their identity, whatever the checkpoint says."""
        self.overlapping: set[Hashable] = set()
        """Views that may have some elements in common with another, but are not tied to it."""
        self._visit(root, True)
        memories = list(self.pieces)
        last_device, last_stop, last = None, 0, 0
        for device, start, stop, i in sorted(
            (*_extent(piece), i) for i, piece in enumerate(self.pieces.values())
        ):
            if device == last_device and start < last_stop:
                self.overlapping.update((memories[i], memories[last]))
            if device != last_device or stop > last_stop:
                last_device, last_stop, last = device, stop, i

    def _visit(self, live: Live | None, pinned: bool) -> None:
        if isinstance(live, Dense):
            if memory := live.piece.memory():
                self.pieces[memory] = live.piece
                if pinned and not live.flags & NUMPY:
                    self.pinned.add(memory)
        elif isinstance(live, Branch):
            for child in live.children.values():
                self._visit(child, pinned)
        elif isinstance(live, Optim):
            self._visit(live.by_name, False)
        elif isinstance(live, Own | Holder):
            self._visit(live.inner, pinned and (isinstance(live, Own) or bool(live.modules)))

    def is_spare(self, piece: Piece) -> bool:
        """Whether filling it with something else would change no other part of the state."""
        memory = piece.memory()
        return memory not in self.pinned and memory not in self.overlapping


def owns_its_memory(live: Dense) -> bool:
    """False for a view of something larger, such as a dataset, which may not be in the state."""
    if live.flags & NUMPY:
        base = live.value.base
        return base is None or getattr(base, "nbytes", None) == live.value.nbytes
    storage = live.value.untyped_storage()
    # Memory that torch cannot resize is borrowed, as from NumPy, and its extent is unknown.
    return storage.nbytes() == live.value.nbytes and storage.resizable()


def _extent(piece: Piece) -> tuple[int, int, int]:
    first, last = piece.views[0], piece.views[-1]
    size = last.nbytes
    if not last.is_contiguous():
        steps = zip(last.shape, last.stride(), strict=True)
        size = (1 + sum((n - 1) * stride for n, stride in steps)) * last.itemsize
    return first.get_device(), first.data_ptr(), last.data_ptr() + size
