"""The reads that a restore will make, and what stands in its way."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch

from shardkeep import boxes
from shardkeep.errors import StateMismatchError, some
from shardkeep.schema import DIFFERS, ON_DEVICE, PARAMETER, Box, Read
from shardkeep.state.aliases import Aliases
from shardkeep.state.pieces import Piece
from shardkeep.state.saved import SavedTree

_COMPARE_ELEMENTS = 1 << 20
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Findings:
    """How one rank's state and a checkpoint differ."""

    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Path -> what it is in the checkpoint, and what it is here."""
    taken: set[int] = field(default_factory=set)
    passed_over: set[int] = field(default_factory=set)
    """Nodes that this rank has no place for. They are unexpected unless another rank takes them."""


def _keeps_every_value(saved: torch.dtype, live: torch.dtype) -> bool:
    if saved is torch.bool or (saved.is_complex and live.is_complex):
        return live.itemsize >= saved.itemsize
    if saved.is_complex or live is torch.bool:
        return False
    if saved.is_floating_point:
        return live.is_floating_point and live.itemsize > saved.itemsize
    if live.is_floating_point or live.is_complex:
        return torch.finfo(live).eps * torch.iinfo(saved).max <= 2
    one, two = torch.iinfo(saved), torch.iinfo(live)
    return two.min <= one.min and one.max <= two.max


def is_fillable(piece: Piece) -> bool:
    """An expanded tensor has fewer elements in memory than in its shape."""
    return not any(
        0 in (strides := view.stride())
        and any(s == 0 and n > 1 for s, n in zip(strides, view.shape, strict=True))
        for view in piece.views
    )


def _bits(tensor: torch.Tensor) -> bytes:
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor.view(_SAME_WIDTH.get(tensor.itemsize, tensor.dtype)).cpu().numpy().tobytes()


def _sample(view: torch.Tensor) -> bytes | None:
    if not view.untyped_storage().nbytes():
        return None
    # A copy, because memory that NumPy has seen can never be resized.
    return _bits(view[tuple(slice(None, None, -(-n // 8)) for n in view.shape)].clone())


class Targets:
    def __init__(self, tree: SavedTree, findings: Findings, aliases: Aliases) -> None:
        self._aliases = aliases
        self._tree = tree
        self._findings = findings
        self._claimed: dict[Hashable, tuple[int, tuple[int, int]]] = {}
        self._parameters: dict[tuple[int, int], int] = {}
        self._made: dict[tuple[int, int], torch.Tensor] = {}
        self._lossy: list[str] = []
        self._untied: list[str] = []
        self._lent: dict[int, torch.Tensor] = {}
        self._altered: list[str] = []
        self.reads: list[Read] = []

    @property
    def memory(self) -> set[Hashable]:
        return set(self._claimed)

    def is_free(self, piece: Piece) -> bool:
        return piece.memory() not in self._claimed

    def is_spare(self, piece: Piece) -> bool:
        """Whether a live tensor that need not keep its identity may be filled all the same."""
        return self.is_free(piece) and self._aliases.is_spare(piece) and is_fillable(piece)

    def will_hold(self, piece: Piece, index: int) -> bool:
        claim = self._claimed.get(piece.memory())
        return claim is not None and claim[1] == self._tree.handle(index)

    def fill(self, piece: Piece, index: int, *, is_parameter: bool = False) -> None:
        """Plan to fill the piece, which has the node's shape."""
        tree = self._tree
        node = tree.nodes[index]
        if not piece.views:
            return
        handle = tree.handle(index, own=self._has_own_boxes(piece, index))
        first, claimed = self._claimed.setdefault(piece.memory(), (index, handle))
        if first != index:
            if claimed != handle and not self._equal(piece, claimed, handle):
                what = f"differs from {tree.path(first)}"
                self._findings.mismatched[tree.path(index)] = (what, "is tied to it")
            return
        if getattr(torch, node.type) is not piece.dtype:
            self.cast(index, piece.dtype)
        if is_parameter and node.flags & PARAMETER:
            other = self._parameters.setdefault(handle, index)
            if other != index:
                self._untied.append(f"{tree.path(other)} and {tree.path(index)}")
        for box, view in zip(piece.boxes, piece.views, strict=True):
            self.reads.append(Read(handle, box, view))

    def cast(self, index: int, dtype: torch.dtype) -> None:
        """Note that a node will end up in a tensor of another dtype."""
        saved = getattr(torch, self._tree.nodes[index].type)
        if not _keeps_every_value(saved, dtype):
            self._lossy.append(f"{self._tree.path(index)} ({saved} to {dtype})")

    def reuse(self, piece: Piece, index: int) -> None:
        """Let a live, whole tensor serve as the fresh one for a node and its ties."""
        self._made.setdefault(self._tree.handle(index), piece.views[0])
        self.fill(piece, index)

    def lend(self, piece: Piece, index: int) -> None:
        """Note that an object will be handed its own memory as the saved value."""
        if piece.views:
            self._lent[index] = piece.views[0].detach()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """An object that clears a tensor before it copies into it has then cleared both."""
        before = {index: _sample(view) for index, view in self._lent.items()}
        yield
        for index, view in self._lent.items():
            if _sample(view) not in (before[index], None):
                self._altered.append(self._tree.path(index))

    def fresh(self, index: int, device: torch.device | None) -> torch.Tensor:
        """A new whole tensor that will be filled; the same one again for a tie."""
        node, handle = self._tree.nodes[index], self._tree.handle(index)
        if device is None:
            accelerator = node.flags & ON_DEVICE and torch.accelerator.is_available()
            device = torch.accelerator.current_accelerator() if accelerator else torch.device("cpu")
        if handle not in self._made:
            tensor = torch.empty(node.detail, dtype=getattr(torch, node.type), device=device)
            self._made[handle] = tensor
            if tensor.numel():
                self.reads.append(Read(handle, boxes.whole(node.detail), tensor))
        return self._made[handle]

    def _has_own_boxes(self, piece: Piece, index: int) -> bool:
        node = self._tree.nodes[index]
        node = self._tree.nodes[node.tie] if node.tie >= 0 else node
        if not node.flags & DIFFERS:
            return True
        if node.layout < 0:
            return piece.boxes == (boxes.whole(piece.shape),)
        layout = self._tree.source.manifest.layouts[node.layout]
        return {box for rank, box in layout if rank == self._tree.rank} == set(piece.boxes)

    def _equal(self, piece: Piece, one: tuple[int, int], two: tuple[int, int]) -> bool:
        """Other tools, and pipeline stages, store a tied weight twice. Equal copies will do."""
        pairs = zip(self._slabs(piece, one), self._slabs(piece, two), strict=True)
        return all(_bits(first) == _bits(second) for (_, first), (_, second) in pairs)

    def _slabs(
        self, piece: Piece, handle: tuple[int, int]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Small parts of a live piece, each with what was saved for it."""
        for box, view in zip(piece.boxes, piece.views, strict=True):
            for start in range(0, box.volume, _COMPARE_ELEMENTS):
                stop = min(box.volume, start + _COMPARE_ELEMENTS)
                for part in boxes.flat_range(box.size, start, stop):
                    at = Box(tuple(map(sum, zip(box.offset, part.offset, strict=True))), part.size)
                    saved = torch.empty(part.size, dtype=piece.dtype, device="cpu")
                    self._tree.source.fill([Read(handle, at, saved)])
                    yield view[boxes.slices(part)], saved

    def read(self) -> None:
        self._tree.source.fill(self.reads)
        # Views that overlap here need not have when saved, and then one overwrites the other.
        for memory in self._aliases.overlapping & self._claimed.keys():
            index, handle = self._claimed[memory]
            slabs = self._slabs(self._aliases.pieces[memory], handle)
            if any(_bits(live) != _bits(saved) for live, saved in slabs):
                raise StateMismatchError(
                    f"{self._tree.path(index)} shares memory with another tensor here, and the two "
                    "were saved with different values. The state is undefined. Give each its own "
                    "memory."
                )

    def warnings(self) -> list[str]:
        found = []
        if self._lossy:
            found.append(
                f"Precision may be lost in casting {some(self._lossy)}. "
                "Use the saved dtype for an exact restore."
            )
        if self._altered:
            found.append(
                f"{some(self._altered)} was restored in place, and then changed by its object's "
                "`load_state_dict`. If that resets the tensor before copying into it, make it stop."
            )
        if self._untied:
            found.append(
                f"{some(self._untied)} were tied when saved, and are not here. Each has the saved "
                "value; tie them again, or they will drift apart."
            )
        return found
