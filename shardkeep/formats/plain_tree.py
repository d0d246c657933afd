"""What an export holds: a source's nodes as the plain objects that stock torch opens."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from shardkeep.common.placeholders import Refused, StoredTensor
from shardkeep.common.schema import OURS, PER_RANK, TENSOR, Key, Source
from shardkeep.errors import StateMismatchError, some, warn
from shardkeep.state import problems
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import saved, schedulers
from shardkeep.state.subclasses import saved as composites
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder

_MOST_TURNED_BYTES = 256 << 20
"""Our shards are row-major, so each slab of a transposed tensor takes a pass over all of it."""


def plain_tree(
    source: Source,
    entries: Callable[[list[Any]], list[Any]],
    *,
    lenient: bool = False,
    streams: bool = False,
) -> Any:
    """`Source.tree`, worked out from the source's manifest."""
    tree, builder = (
        ManifestTree(source, None, lenient=lenient),
        _Builder(streams=streams, lenient=lenient),
    )
    tops = tree.children(0)
    wanted = set(entries(list(tops)))
    tops = {key: top for key, top in tops.items() if key in wanted}
    tree.fetch(tops.values(), all_ranks=True)
    items = [(key, builder.entry(tree, top)) for key, top in tops.items()]
    result = builder.noted(tree, 0, tree.assemble(0, items, builder.decoder))
    for message in () if lenient else (*tree.warnings(), *builder.warnings()):
        warn(message)
    return result


class _Builder:
    def __init__(self, *, streams: bool, lenient: bool) -> None:
        self.decoder = Decoder(streams=streams)
        self._lenient = lenient
        self._classes = containers.safe_classes()
        self._straightened: dict[StoredTensor, tuple[StoredTensor, str]] = {}
        self._collided: list[str] = []

    def entry(self, tree: ManifestTree, index: int) -> Any:
        return problems.built(lambda: self.visit(tree, index), lambda: tree.path(index))

    def visit(self, tree: ManifestTree, index: int) -> Any:
        entry = tree.entries[index]
        if entry.flags & PER_RANK and tree.rank is None:
            return [self._own(tree.as_rank(rank), index) for rank in range(tree.world_size)]
        if tree.is_composite(index):
            return self._composite(tree, index)
        if entry.kind == TENSOR:
            return self._tensor(tree, index)
        built = self._scheduler(tree, index) or saved.build(
            tree, index, self.decoder, lambda child: self.visit(tree, child)
        )
        return self.noted(tree, index, built)

    def _composite(self, tree: ManifestTree, index: int) -> Any:
        try:
            return composites.whole(tree, index, self._classes)
        except StateMismatchError:
            if self._lenient:
                return Refused("a tensor subclass in pieces that cannot be joined")
            raise

    def _tensor(self, tree: ManifestTree, index: int) -> StoredTensor:
        stored = tree.stored(index)
        is_far = stored.order[:1] not in ((), (0,)) and stored.nbytes > _MOST_TURNED_BYTES
        if not (is_far and self.decoder.streams and tree.source.format == OURS):
            return stored
        self._straightened.setdefault(
            stored, (dataclasses.replace(stored, order=()), tree.path(index))
        )
        return self._straightened[stored][0]

    def _own(self, tree: ManifestTree, index: int) -> Any:
        own = next(filter(tree.holds, tree.variants(index)), None)
        return None if own is None else self.visit(tree, own)

    def _scheduler(self, tree: ManifestTree, index: int) -> Any:
        """A scheduler's lists must fit the exported groups, which may join those of stages."""
        entry = tree.entries[index]
        if entry.type != "dict" or not entry.detail or tree.rank is not None:
            return None
        at: int | None = 0
        for key in entry.detail:  # The detail is the path of its optimizer.
            at = tree.child(at, key) if at is not None and isinstance(key, Key) else None
        if at is None or tree.entries[at].flags & PER_RANK:
            return None
        groups = optimizer.groups if (optimizer := saved.read(tree, at, self.decoder)) else []
        return schedulers.regrouped(tree, index, self.decoder, groups, saved.merged(groups))

    def noted(self, tree: ManifestTree, index: int, built: Any) -> Any:
        """Note where the keys lie that the decoder has just had to merge."""
        while self.decoder.collided:
            self._collided.append(f"{self.decoder.collided.pop()!r} in {tree.path(index)}")
        return built

    def warnings(self) -> list[str]:
        found = []
        if self._collided:
            found.append(
                "Keys that differ only in type become one as plain data, and only the last item is "
                f"kept: {some(self._collided)}. `restore` keeps them all."
            )
        if self._straightened:
            found.append(
                "These lay transposed in memory, and are too large to be streamed so: "
                f"{some(path for _, path in self._straightened.values())}. They are exported "
                "contiguous, with the same values."
            )
        if self.decoder.lacking:
            found.append("An int too large for `weights_only` is given as a hexadecimal str.")
        return found
