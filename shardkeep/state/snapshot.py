"""One rank's state as the flat lists that planning and writing take."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from shardkeep import boxes
from shardkeep.schema import (
    CONTAINER,
    DIFFERS,
    ON_DEVICE,
    PER_RANK,
    SHARDED,
    TENSOR,
    VALUE,
    Box,
    Key,
    Node,
)
from shardkeep.state import containers
from shardkeep.state.capture import Capture
from shardkeep.state.live import Branch, Dense, Holder, Live, Optim, Own, Plain
from shardkeep.state.pieces import DTYPE_NAMES


class Snapshot:
    """It refers to the tensors and does not copy them, so it must not outlive the pause."""

    def __init__(self, state: Any, world_size: int) -> None:
        self.nodes: list[Node] = []
        self.leaves: dict[int, Plain | Dense] = {}
        self._piece_of: list[int] = []
        self._pieces: dict[tuple[tuple[Box, ...], bool], int] = {}
        self._first_at: dict[int, int] = {}
        self._first_with: dict[Hashable, int] = {}
        self._ties: list[tuple[int, int]] = []
        capture = Capture(state, world_size)
        self.warnings = capture.warnings
        self._add(capture.root, -1, "", 0)
        piece_of = struct.pack(f"<{len(self._piece_of)}i", *self._piece_of)
        self.holding = (tuple(self._pieces), piece_of, tuple(self._ties))

    def _add(self, live: Live, parent: int, key: Key, flags: int) -> None:
        if isinstance(live, Dense):
            self._add_tensor(live, parent, key, flags)
        elif isinstance(live, Plain):
            self.leaves[len(self.nodes)] = live
            self._append(Node(parent, key, VALUE, _category(live), (), flags))
        elif isinstance(live, Branch):
            index = self._append(Node(parent, key, CONTAINER, live.tag, live.detail, flags))
            for name, child in live.children.items():
                self._add(child, index, name, flags)
        elif isinstance(live, Optim):
            assert live.by_name is not None
            self._add(live.by_name, parent, key, flags)
        else:
            assert isinstance(live, Holder | Own)
            self._add(live.inner, parent, key, PER_RANK | DIFFERS if type(live) is Own else flags)

    def _append(self, node: Node, piece: int = -1) -> int:
        self.nodes.append(node)
        self._piece_of.append(piece)
        return len(self.nodes) - 1

    def _add_tensor(self, live: Dense, parent: int, key: Key, own: int) -> None:
        piece, number, flags = live.piece, -1, own | live.flags
        if piece.sharded and not own:
            flags |= SHARDED
            number = self._pieces.setdefault((piece.boxes, piece.trusted), len(self._pieces))
        elif piece.views and not piece.views[0].is_cpu:
            flags |= ON_DEVICE
        node = Node(parent, key, TENSOR, DTYPE_NAMES[piece.dtype], piece.shape, flags)
        index = self._append(node, number)
        self.leaves[index] = live
        # Only tensors that begin at one address can be tied, and few do.
        if piece.views and self._first_at.setdefault(piece.views[0].data_ptr(), index) != index:
            self._first_tied_to(self._first_at[piece.views[0].data_ptr()])
            if (first := self._first_tied_to(index)) != index:
                self._ties.append((index, first))

    def _first_tied_to(self, index: int) -> int:
        leaf, own = self.leaves[index], self.nodes[index].flags & PER_RANK
        assert isinstance(leaf, Dense)
        return self._first_with.setdefault((leaf.piece.memory(), own), index)

    def parts(
        self, node: int, wanted: Sequence[Box] | None = None
    ) -> Sequence[torch.Tensor | bytes]:
        """The memory of those boxes of a leaf; by default, of all that this rank has."""
        leaf = self.leaves[node]
        if isinstance(leaf, Plain):
            return [leaf.encoded]
        piece = leaf.piece
        if wanted is None or tuple(wanted) == piece.boxes:
            return piece.views
        return [
            next(
                view[boxes.slices(box, held)]
                for held, view in zip(piece.boxes, piece.views, strict=True)
                if boxes.intersect(box, held) == box
            )
            for box in wanted
        ]


def _category(live: Plain) -> str:
    if live.encoded == b"\xc0":
        return "none"
    return "container" if containers.split(live.value, {}) else "scalar"
