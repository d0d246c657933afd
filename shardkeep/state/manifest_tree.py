"""A manifest as a tree, seen by one rank: which rank's copy of each entry it reads.

An entry is identified by its index in `entries`. Entry 0 is the root. Where ranks saved different
kinds of entry at one path, the path has several entries, its *variants*.
"""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardkeep.common import boxes
from shardkeep.common.lazy import devices, tensor_bytes, torch
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import (
    CONTAINER,
    DIFFERS,
    NUMPY,
    PARAMETER,
    PARTIAL,
    PER_RANK,
    TENSOR,
    TENSOR_TAGS,
    TEXT_KEYS,
    VALUE,
    Box,
    Encoded,
    Entry,
    Key,
    ReadItem,
    Source,
    order_in,
    path_of,
    ranks_in,
)
from shardkeep.errors import StateMismatchError, some
from shardkeep.state import problems
from shardkeep.state.values import containers, long_values
from shardkeep.state.values.decoding import Decoder

Copy = tuple[int, int]
"""The entry that stores a leaf's bytes, and the rank whose copy of those bytes is meant."""

_DIFFERED = (
    "To say what such a value becomes, wrap it in `shardkeep.PerRank(x, reshard=function)`; "
    "strict=False takes the lowest rank's."
)
_MISPLACED = "Build the groups as they were, or name the scheduler in `skip=`."


class ManifestTree:
    """Navigates a source's entries, and builds Python objects from them.

    `rank` is the reader's if its job has the world size that saved, and otherwise None.

    A lenient tree is for inspection. It gives a best effort where another raises, such as the
    lowest rank's copy of a parameter on which the ranks differed.
    """

    def __init__(self, source: Source, rank: int | None, *, lenient: bool = False) -> None:
        self.source = source
        self.entries = list(source.manifest.entries)
        """The manifest's entries, followed by any that `group` has added."""
        self.rank = rank
        self.borrowed: dict[int, None] = {}
        """The entries on which the ranks differed, and for which the lowest rank's copy was used.
        """
        self.misplaced: dict[str, None] = {}
        """Schedulers' lists that could not follow their optimizer's groups into another order."""
        self.variants_of: dict[int, list[int]] = {}
        """For each entry that shares its path with others, all the entries at that path."""
        self.is_lenient = lenient
        self._stored: dict[Copy, StoredTensor] = {}
        self._picked: dict[int, int] = {}
        self._encoded: dict[Copy, bytes | Encoded] = {}
        self._below: dict[int, dict[Key, int]] = defaultdict(dict)
        for index, entry in enumerate(self.entries):
            if (first := self._below[entry.parent].setdefault(entry.key, index)) != index:
                self.variants_of[index] = self.variants_of.setdefault(first, [first])
                self.variants_of[index].append(index)

    def as_rank(self, rank: int) -> ManifestTree:
        """The tree as that rank would read it. The two trees share their warnings."""
        other = copy.copy(self)
        other.rank = rank
        return other

    def quiet(self) -> ManifestTree:
        """A lenient view of the tree, whose reads add no warning about differing ranks."""
        other = copy.copy(self)
        other.borrowed, other.is_lenient = {}, True
        return other

    def group(self, parent: int, key: Key, children: dict[Key, int]) -> int:
        """Add a dict entry with these children, which the source has elsewhere.

        Returns its index.
        """
        above = self.entries[parent]
        flags = above.flags & TEXT_KEYS
        self.entries.append(Entry(parent, key, CONTAINER, "dict", (), flags, above.holders))
        self._below[len(self.entries) - 1] = children
        return len(self.entries) - 1

    def in_manifest(self, indexes: Iterable[int]) -> Iterator[int]:
        """The indexes, with each entry that `group` has added replaced by its descendants."""
        count = len(self.source.manifest.entries)
        for index in indexes:
            yield from (index,) if index < count else self.in_manifest(self._below[index].values())

    def is_subclass(self, index: int) -> bool:
        """Whether the entry is a tensor subclass, or was one on some of the ranks."""
        entry = self.entries[index]
        return bool(entry.flags & PARTIAL) if entry.kind == TENSOR else entry.type in TENSOR_TAGS

    def is_tensor(self, index: int) -> bool:
        """Whether the entry is a tensor of any kind, dense or a subclass."""
        return self.entries[index].kind == TENSOR or self.is_subclass(index)

    def is_container(self, index: int) -> bool:
        """Whether the entry has children that are items, and not the parts of a tensor."""
        return self.entries[index].kind == CONTAINER and not self.is_subclass(index)

    def has_text_keys(self, index: int) -> bool:
        """Whether the keys inside the entry were stored as text, and its empty dicts dropped."""
        entry = self.entries[index]
        return entry.kind != TENSOR and bool(entry.flags & TEXT_KEYS)

    @functools.cached_property
    def tensors(self) -> dict[str, int]:
        """The entry of each tensor and tensor subclass, by its path."""
        paths = [""]
        for entry in self.source.manifest.entries[1:]:
            paths.append(f"{paths[entry.parent]}{entry.key!s}/")
        pairs = reversed(list(enumerate(paths)))
        return {p[:-1]: i for i, p in pairs if self.is_tensor(i)}

    def stored(self, index: int) -> StoredTensor:
        """A placeholder for the reader's copy of a tensor. Tied entries get the same object."""
        entry, identity = self.entries[index], self.identity(index)
        if identity not in self._stored:
            handle = self.source.handle(*self.copy_of(index))
            order = order_in(entry.flags, len(entry.detail))
            self._stored[identity] = StoredTensor(entry.type, entry.detail, handle, order)
        return self._stored[identity]

    def identity(self, index: int) -> Copy:
        """A key that is equal for the entries that are rebuilt as one tensor.

        That is `copy_of`, except for scalar optimizer state in checkpoints of 0.2.0 and earlier.
        Those tied the step counters of all the parameters that FSDP1 had flattened together.
        """
        entry, (stored, rank) = self.entries[index], self.copy_of(index)
        if entry.tie >= 0 and not entry.detail:
            above = entry
            for _ in ("the parameter's state", "`state`", "the optimizer"):
                above = self.entries[max(above.parent, 0)]
            if above.type == containers.OPTIMIZER and above.detail != containers.EXACT_TIES:
                return index, rank
        return stored, rank

    def path(self, index: int) -> str:
        return path_of(self.entries, index)

    def prefix(self, index: int) -> str:
        """How the paths of the entry's children begin."""
        return f"{self.path(index)}/" if index else ""

    def holds(self, index: int) -> bool:
        """Whether the reader is one of the ranks that saved this entry."""
        return self.is_among(self.entries[index].holders)

    def is_among(self, holders: int) -> bool:
        return self.rank is not None and bool(holders >> self.rank & 1)

    def variants(self, index: int) -> list[int]:
        """All the entries at this one's path. There are several if the ranks' entries differed."""
        return self.variants_of.get(index) or [index]

    def children(self, index: int) -> dict[Key, int]:
        """For each key, the reader's own entry, or else the lowest rank's that is not None."""
        children = dict(self._below.get(index, ()))
        for key, first in children.items() if self.variants_of else ():
            if first in self.variants_of:
                children[key] = min(self.variants_of[first], key=self._preference)
        return children

    def child(self, index: int, key: Key) -> int | None:
        """One of `children`, at a cost that does not grow with their number."""
        first = self._below.get(index, {}).get(key)
        return None if first is None else min(self.variants(first), key=self._preference)

    def _preference(self, index: int) -> tuple[bool, bool, int]:
        entry = self.entries[index]
        return not self.holds(index), entry.type == "none", entry.holders & -entry.holders

    def content(self, index: int) -> dict[Key, int]:
        """The children to rebuild a container with: the reader's own, or else the union."""
        entry, children = self.entries[index], self.children(index)
        if self.holds(index):
            return {key: child for key, child in children.items() if self.holds(child)}
        if len(self.variants(index)) > 1:
            self.borrowed[index] = None
        if entry.type not in containers.SEQUENCES:
            return children
        lowest = entry.holders & -entry.holders
        first = {key: c for key, c in children.items() if self.entries[c].holders & lowest}
        if len(first) < len(children):
            self.borrowed[index] = None
        return first

    def copy_of(self, index: int, *, own: bool = True) -> Copy:
        """Which copy of a leaf to read.

        `own` is False if the reader's shard is not the one it saved.
        """
        entry = self.entries[index]
        stored = entry.tie if entry.tie >= 0 else index
        if self.holds(index) and own:
            return stored, self.rank or 0
        if self.entries[stored].flags & DIFFERS or len(self.variants(index)) > 1:
            if entry.flags & PARAMETER and not self.is_lenient:
                raise StateMismatchError(
                    f"The parameter {self.path(index)} differed between the {self.world_size} "
                    "ranks that saved it, so it has no single value. Nothing was changed. Restore "
                    "it in the layout that saved it, and save each rank's part as a "
                    "shardkeep.Sharded, or wrap it in shardkeep.PerRank."
                )
            self.borrowed[index] = None
        return stored, next(ranks_in(entry.holders))

    def read(self, which: Copy, box: Box, target: torch.Tensor) -> ReadItem:
        return ReadItem(self.source.handle(*which), box, target)

    @property
    def world_size(self) -> int:
        return self.source.manifest.world_size

    def fetch(self, tops: Iterable[int], *, all_ranks: bool = False) -> None:
        """Read the plain values under these entries in one batch, for `value` to decode later."""
        wanted = list(self._values_under(tops, all_ranks))
        self._encoded.update(zip(wanted, self.source.values(wanted), strict=True))

    def _values_under(self, indexes: Iterable[int], all_ranks: bool) -> Iterator[Copy]:
        for index in indexes:
            entry = self.entries[index]
            if entry.kind == TENSOR or (
                entry.flags & PER_RANK and not (all_ranks or self.holds(index))
            ):
                continue
            if entry.kind == CONTAINER:
                yield from self._values_under(self.children(index).values(), all_ranks)
            elif entry.flags & PER_RANK and all_ranks:
                yield from ((index, rank) for rank in ranks_in(entry.holders))
            else:
                yield (
                    index,
                    (self.rank or 0) if self.holds(index) else next(ranks_in(entry.holders)),
                )

    def value(self, index: int, decoder: Decoder) -> Any:
        which = self.copy_of(index)
        if which not in self._encoded:
            self._encoded[which] = self.source.values([which])[0]
        value = long_values.loads(self._encoded[which], decoder, lambda: self.path(index))
        return value[self._picked[index]] if index in self._picked else value

    def by_rank(self, index: int, live: Any) -> int:
        """The length of the list that an export has made of `PerRank(live)` here; or else 0."""
        entry = self.entries[index]
        if entry.flags & PER_RANK or self.world_size > 1 or entry.type not in ("list", "container"):
            return 0
        if entry.kind == VALUE:
            items = self.value(index, Decoder())
            lists = [type(item) is list for item in items] if type(items) is list else []
        else:
            below = (self.entries[child] for child in self.children(index).values())
            lists = [item.type in ("list", "container") for item in below]
        return len(lists) if type(live) is not list or all(lists) else 0

    def pick(self, index: int, position: int) -> int:
        """The entry of one item of a list.

        If the list is a single encoded value, its own entry stands for that item from now on.
        """
        if self.entries[index].kind == CONTAINER:
            return self.children(index)[position]
        self._picked[index] = position
        return index

    def assemble(self, index: int, items: Iterable[tuple[Key, Any]], decoder: Decoder) -> Any:
        entry = self.entries[index]
        pairs = [(k if type(k) is str else decoder.key(k), item) for k, item in items]
        if entry.type == "dict" and len(built := dict(pairs)) == len(pairs):
            return built
        return problems.built(
            lambda: decoder.container(entry.type, entry.detail, pairs), lambda: self.path(index)
        )

    def allocate(self, index: int, device: torch.device) -> torch.Tensor:
        """An uninitialized tensor with the entry's shape, dtype and memory format."""
        entry = self.entries[index]
        order = order_in(entry.flags, len(entry.detail))
        return tensor_bytes.empty(entry.detail, entry.type, device, lambda: self.path(index), order)

    def build(self, index: int, decoder: Decoder, child: Callable[[int], Any]) -> Any:
        """Decode a plain value, or build a container with `child(index)` for each of its items."""
        entry = self.entries[index]
        if entry.kind == VALUE:
            return self.value(index, decoder)
        items = [(key, child(inner)) for key, inner in self.content(index).items()]
        return self.assemble(index, items, decoder)

    def read_now(self, index: int, decoder: Decoder) -> Any:
        """Read and build a small subtree at once, ahead of the restore's main read."""
        entry = self.entries[index]
        if entry.kind != TENSOR:
            return self.build(index, decoder, lambda child: self.read_now(child, decoder))
        tensor = self.allocate(index, devices.HOST)
        self.source.fill([self.read(self.copy_of(index), boxes.whole(entry.detail), tensor)])
        return tensor.numpy() if entry.flags & NUMPY and decoder.classes is not None else tensor

    def warnings(self) -> list[str]:
        found = []
        if self.borrowed:
            found.append(
                f"The {self.world_size} ranks that saved differed in "
                f"{some(map(self.path, self.borrowed))}; the lowest rank's copy is used."
            )
        if self.misplaced:
            found.append(f"{self._misplaced()} Check the learning rates.")
        return found

    def refusals(self) -> list[tuple[str, str]]:
        """Those of the warnings that a strict restore raises, each with its remedy.

        A module's buffers are not among them: DDP too gives every rank the lowest one's.
        """
        found = []
        if differing := [index for index in self.borrowed if not self._is_of_module(index)]:
            paths = some(map(self.path, differing))
            found.append(
                (f"The {self.world_size} ranks that saved differed in {paths}.", _DIFFERED)
            )
        if self.misplaced:
            found.append((self._misplaced(), _MISPLACED))
        return found

    def _misplaced(self) -> str:
        return (
            "The optimizer's groups are not in the number and order that were saved, and "
            f"{some(self.misplaced)} may list values by position."
        )

    def _is_of_module(self, index: int) -> bool:
        while (index := self.entries[index].parent) >= 0:
            if self.entries[index].type == "OrderedDict" and self.entries[index].detail:
                return True
        return False
