"""A checkpoint's tree as one reader sees it: which rank's copy it gets, and plain objects of it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from shardkeep import boxes
from shardkeep.errors import CorruptCheckpointError, StateMismatchError, some
from shardkeep.schema import (
    CONTAINER,
    DIFFERS,
    NUMPY,
    PARAMETER,
    PER_RANK,
    TENSOR,
    VALUE,
    Key,
    Manifest,
    Read,
    Stored,
    path_of,
    ranks_in,
)
from shardkeep.state import containers, saved_optimizers, schedulers, values
from shardkeep.state.values import Decoder


class Source(Protocol):
    """The bytes of a tree. Leaves are named `(node, rank)`, for that rank's copy if it has one."""

    manifest: Manifest

    def values(self, wanted: Sequence[tuple[int, int]]) -> list[bytes]: ...

    def fill(self, reads: Sequence[Read]) -> None: ...


class SavedTree:
    """`rank` is the reader's if its job is as large as the one that saved, and otherwise None."""

    def __init__(self, source: Source, rank: int | None) -> None:
        self.source = source
        self.nodes = source.manifest.nodes
        self.rank = rank
        self.borrowed: dict[int, None] = {}
        """Places where the ranks differed, and the lowest one's copy had to do."""
        self.misplaced: dict[str, None] = {}
        """Schedulers' lists that could not follow their optimizer's groups into another order."""
        self._picked: dict[int, int] = {}
        self._below: dict[int, dict[Key, list[int]]] = defaultdict(dict)
        self._encoded: dict[tuple[int, int], bytes] = {}
        for index, node in enumerate(self.nodes):
            self._below[node.parent].setdefault(node.key, []).append(index)

    def path(self, index: int) -> str:
        return path_of(self.nodes, index)

    def holds(self, index: int) -> bool:
        """Whether the reader is one of the ranks that saved this node."""
        return self.is_among(self.nodes[index].holders)

    def is_among(self, holders: int) -> bool:
        return self.rank is not None and bool(holders >> self.rank & 1)

    def variants(self, index: int) -> list[int]:
        return self._below[self.nodes[index].parent][self.nodes[index].key]

    def children(self, index: int) -> dict[Key, int]:
        """For each key the reader's own node, or else the lowest rank's that is not None."""
        return {
            key: found[0] if len(found) == 1 else min(found, key=self._preference)
            for key, found in self._below.get(index, {}).items()
        }

    def _preference(self, index: int) -> tuple[bool, bool, int]:
        node = self.nodes[index]
        return not self.holds(index), node.type == "none", node.holders & -node.holders

    def content(self, index: int) -> dict[Key, int]:
        """The children that make up a container taken whole: the reader's own, or the union."""
        node, children = self.nodes[index], self.children(index)
        if self.holds(index):
            return {key: child for key, child in children.items() if self.holds(child)}
        if len(self.variants(index)) > 1:
            self.borrowed[index] = None
        if node.type not in containers.SEQUENCES:
            return children
        lowest = node.holders & -node.holders
        first = {key: c for key, c in children.items() if self.nodes[c].holders & lowest}
        if len(first) < len(children):
            self.borrowed[index] = None
        return first

    def handle(self, index: int, *, own: bool = True) -> tuple[int, int]:
        """Name a leaf's bytes. `own` is False if the reader's boxes are not those it saved."""
        node = self.nodes[index]
        stored = node.tie if node.tie >= 0 else index
        if self.holds(index) and own:
            return stored, self.rank or 0
        if self.nodes[stored].flags & DIFFERS or len(self.variants(index)) > 1:
            if node.flags & PARAMETER:
                raise StateMismatchError(
                    f"The parameter {self.path(index)} differed between the {self.world_size} "
                    "ranks that saved it, so it has no single value. Nothing was changed. Restore "
                    "it in the layout that saved it, and save each rank's part as a "
                    "shardkeep.Sharded, or wrap it in shardkeep.PerRank."
                )
            self.borrowed[index] = None
        return stored, next(ranks_in(node.holders))

    @property
    def world_size(self) -> int:
        return self.source.manifest.world_size

    def fetch(self, tops: Iterable[int], *, all_ranks: bool = False) -> None:
        """Read the plain values under these nodes at one go, rather than one by one."""
        wanted = list(self._values_under(tops, all_ranks))
        self._encoded.update(zip(wanted, self.source.values(wanted), strict=True))

    def _values_under(self, indexes: Iterable[int], all_ranks: bool) -> Iterator[tuple[int, int]]:
        for index in indexes:
            node = self.nodes[index]
            if node.flags & PER_RANK and not (all_ranks or self.holds(index)):
                continue
            if node.kind == CONTAINER:
                yield from self._values_under(self.children(index).values(), all_ranks)
            elif node.kind == VALUE and node.flags & PER_RANK and all_ranks:
                yield from ((index, rank) for rank in ranks_in(node.holders))
            elif node.kind == VALUE:
                yield index, (self.rank or 0) if self.holds(index) else next(ranks_in(node.holders))

    def value(self, index: int, decoder: Decoder) -> Any:
        handle = self.handle(index)
        if handle not in self._encoded:
            self._encoded[handle] = self.source.values([handle])[0]
        value = values.loads(self._encoded[handle], decoder)
        return value[self._picked[index]] if index in self._picked else value

    def by_rank(self, index: int, live: Any) -> int:
        """If the node is what an export makes of a `PerRank(live)`, how many ranks; or else 0."""
        node = self.nodes[index]
        if node.flags & PER_RANK or self.world_size > 1 or node.type not in ("list", "container"):
            return 0
        if node.kind == VALUE:
            items = self.value(index, Decoder())
            lists = [type(item) is list for item in items] if type(items) is list else []
        else:
            below = (self.nodes[child] for child in self.children(index).values())
            lists = [item.type in ("list", "container") for item in below]
        return len(lists) if type(live) is not list or all(lists) else 0

    def pick(self, index: int, position: int) -> int:
        """The node of a list's item. A list that is one value stands for that item from now on."""
        if self.nodes[index].kind == CONTAINER:
            return self.children(index)[position]
        self._picked[index] = position
        return index

    def assemble(self, index: int, items: Iterable[tuple[Key, Any]], decoder: Decoder) -> Any:
        node = self.nodes[index]
        pairs = [(decoder.key(key), item) for key, item in items]
        try:
            return decoder.container(node.type, node.detail, pairs)
        except values.MALFORMED as error:
            raise CorruptCheckpointError(f"{self.path(index)} is damaged: {error!r}") from error

    def build(self, index: int, decoder: Decoder, child: Callable[[int], Any]) -> Any:
        """A value, or a container whose items come from `child`."""
        node = self.nodes[index]
        if node.kind == VALUE:
            return self.value(index, decoder)
        if node.type == containers.OPTIMIZER:
            return saved_optimizers.numbered(self, index, decoder, child)
        items = [(key, child(inner)) for key, inner in self.content(index).items()]
        return self.assemble(index, items, decoder)

    def read_now(self, index: int, decoder: Decoder) -> Any:
        """A small subtree with real tensors, before anything else is read."""
        node = self.nodes[index]
        if node.kind != TENSOR:
            return self.build(index, decoder, lambda child: self.read_now(child, decoder))
        tensor = torch.empty(node.detail, dtype=getattr(torch, node.type), device="cpu")
        self.source.fill([Read(self.handle(index), boxes.whole(node.detail), tensor)])
        return tensor.numpy() if node.flags & NUMPY and decoder.classes is not None else tensor

    def read_as(self, rank: int, index: int, decoder: Decoder) -> Any:
        """That rank's copy of a small subtree."""
        reader, self.rank = self.rank, rank
        try:
            return self.read_now(index, decoder)
        finally:
            self.rank = reader

    def warnings(self) -> list[str]:
        found = []
        if self.borrowed:
            found.append(
                f"The {self.world_size} ranks that saved differed in "
                f"{some(map(self.path, self.borrowed))}; the lowest rank's copy is used."
            )
        if self.misplaced:
            found.append(
                "The optimizer's groups are not in the number and order that were saved, and "
                f"{some(self.misplaced)} may list values by position. Check the learning rates, "
                "or build the groups as they were."
            )
        return found


def plain_tree(source: Source, only: Iterable[Key] | None) -> tuple[Any, list[str]]:
    """What an export holds, with a `Stored` for each tensor; and the warnings that go with it.

    `only` names the top-level entries that are wanted.
    """
    tree, decoder = SavedTree(source, None), Decoder()
    collided: list[str] = []

    @functools.cache
    def stored(handle: tuple[int, int]) -> Stored:
        return Stored(tree.nodes[handle[0]].type, tree.nodes[handle[0]].detail, handle)

    def visit(index: int) -> Any:
        if tree.nodes[index].flags & PER_RANK and tree.rank is None:
            return by_rank(index)
        if tree.nodes[index].kind == TENSOR:
            return stored(tree.handle(index))
        return noted(index, scheduler(index) or tree.build(index, decoder, visit))

    def noted(index: int, built: Any) -> Any:
        while decoder.collided:
            collided.append(f"{decoder.collided.pop()!r} in {tree.path(index)}")
        return built

    def scheduler(index: int) -> Any:
        """Its lists must fit the groups that are exported, which may join those of stages."""
        node, at = tree.nodes[index], 0
        if node.type != "dict" or not node.detail or tree.rank is not None:
            return None
        for key in node.detail:
            at = tree.children(at).get(key, -2) if isinstance(key, Key) else -2
        if at < 0 or tree.nodes[at].flags & PER_RANK:
            return None
        groups = saved.groups if (saved := saved_optimizers.read(tree, at, decoder)) else []
        return schedulers.regrouped(tree, index, decoder, groups, saved_optimizers.merged(groups))

    def by_rank(index: int) -> list[Any]:
        copies = []
        for rank in range(tree.world_size):
            tree.rank = rank
            own = next(filter(tree.holds, tree.variants(index)), None)
            copies.append(None if own is None else visit(own))
        tree.rank = None
        return copies

    tops = {key: top for key, top in tree.children(0).items() if only is None or key in only}
    tree.fetch(tops.values(), all_ranks=True)
    result = tree.assemble(0, [(key, visit(top)) for key, top in tops.items()], decoder)
    noted(0, result)
    warnings = tree.warnings()
    if collided:
        warnings.append(
            "Keys that differ only in type become one as plain data, and only the last item is "
            f"kept: {some(collided)}. `restore` keeps them all."
        )
    if decoder.lacking:
        warnings.append("An int too large for `weights_only` is given as a hexadecimal str.")
    return result, warnings
