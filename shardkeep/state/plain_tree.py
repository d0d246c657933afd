"""What an export holds: a source's nodes as the plain objects that stock torch opens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardkeep.errors import some, warn
from shardkeep.schema import PER_RANK, TENSOR, Key, Source, Stored
from shardkeep.state import problems
from shardkeep.state.optim import saved, schedulers
from shardkeep.state.saved_tree import Copy, SavedTree
from shardkeep.state.values import Decoder


def plain_tree(
    source: Source,
    entries: Callable[[list[Any]], list[Any]],
    *,
    lenient: bool = False,
    streams: bool = False,
) -> Any:
    """`Source.tree`, worked out from the source's manifest."""
    tree, builder = SavedTree(source, None, lenient=lenient), _Builder(streams)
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
    def __init__(self, streams: bool) -> None:
        self.decoder = Decoder(streams=streams)
        self._stored: dict[Copy, Stored] = {}
        self._collided: list[str] = []

    def entry(self, tree: SavedTree, index: int) -> Any:
        return problems.built(lambda: self.visit(tree, index), lambda: tree.path(index))

    def visit(self, tree: SavedTree, index: int) -> Any:
        node = tree.nodes[index]
        if node.flags & PER_RANK and tree.rank is None:
            return [self._own(tree.as_rank(rank), index) for rank in range(tree.world_size)]
        if node.kind == TENSOR:
            which = tree.copy_of(index)
            if which not in self._stored:  # One object in two places makes a tie.
                self._stored[which] = Stored(node.type, node.detail, tree.source.handle(*which))
            return self._stored[which]
        built = self._scheduler(tree, index) or saved.build(
            tree, index, self.decoder, lambda child: self.visit(tree, child)
        )
        return self.noted(tree, index, built)

    def _own(self, tree: SavedTree, index: int) -> Any:
        own = next(filter(tree.holds, tree.variants(index)), None)
        return None if own is None else self.visit(tree, own)

    def _scheduler(self, tree: SavedTree, index: int) -> Any:
        """A scheduler's lists must fit the exported groups, which may join those of stages."""
        node = tree.nodes[index]
        if node.type != "dict" or not node.detail or tree.rank is not None:
            return None
        at: int | None = 0
        for key in node.detail:  # The detail is the path of its optimizer.
            at = tree.child(at, key) if at is not None and isinstance(key, Key) else None
        if at is None or tree.nodes[at].flags & PER_RANK:
            return None
        groups = optimizer.groups if (optimizer := saved.read(tree, at, self.decoder)) else []
        return schedulers.regrouped(tree, index, self.decoder, groups, saved.merged(groups))

    def noted(self, tree: SavedTree, index: int, built: Any) -> Any:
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
        if self.decoder.lacking:
            found.append("An int too large for `weights_only` is given as a hexadecimal str.")
        return found
