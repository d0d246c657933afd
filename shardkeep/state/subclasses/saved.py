"""Reads a stored tensor subclass as a `Tagged`, with a `StoredTensor` for each inner tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import COMPOSITES, PIECES, TENSOR, Box, Fill, ranks_in
from shardkeep.errors import StateMismatchError
from shardkeep.state import problems
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.subclasses import resharding
from shardkeep.state.subclasses.flatten import shape_of
from shardkeep.state.subclasses.layout import PIECE, PLACE
from shardkeep.state.subclasses.resharding import CannotReshard, SavedShard
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder


def _symbolic(tree: ManifestTree, index: int) -> Any:
    entry = tree.entries[index]
    if entry.kind == TENSOR:
        return tree.stored(index)
    if entry.type in COMPOSITES:
        children = tree.content(index).items()
        return Tagged(
            entry.type, entry.detail, ((key, _symbolic(tree, at)) for key, at in children)
        )
    return tree.build(index, Decoder({}, symbolic=True), lambda at: _symbolic(tree, at))


def _saved_shard(entry: Mapping[str, Any]) -> SavedShard:
    held, axes = entry[PLACE]
    return SavedShard(tuple(Box(*box) for box in held), axes, entry[PIECE])


def _saved_shards(tree: ManifestTree, index: int) -> list[SavedShard]:
    """The saved shards.

    In our checkpoints, each rank stores its own two children of the container.
    """
    found: list[SavedShard] = []
    for at in tree.variants(index):
        entry = tree.entries[at]
        if entry.kind == TENSOR:
            if tree.source.manifest.layouts[entry.layout]:
                raise CannotReshard("its pieces are not all of one subclass")
        elif tree.child(at, PIECE) is None:
            found += map(_saved_shard, _symbolic(tree, at).values())
        else:
            found += (_saved_shard(_symbolic(tree.as_rank(r), at)) for r in ranks_in(entry.holders))
    return found


def _is_sharded(tree: ManifestTree, index: int) -> bool:
    return any(tree.entries[at].type == PIECES for at in tree.variants(index))


def shape_at(tree: ManifestTree, index: int) -> tuple[int, ...]:
    """The global shape of a tensor or a tensor subclass."""
    entry = tree.entries[index]
    return entry.detail if entry.kind == TENSOR else entry.detail[1]


def is_plain_in(tree: ManifestTree, index: int, held: tuple[Box, ...]) -> int | None:
    """The entry of the plain shards, if they cover these boxes.

    That applies where some ranks' shards were plain tensors and others' were subclasses.
    """
    for at in tree.variants(index):
        if (entry := tree.entries[at]).kind == TENSOR and entry.layout >= 0:
            written = {box for _, box in tree.source.manifest.layouts[entry.layout]}
            common = (boxes.intersect(one, two) for one in written for two in held)
            if sum(box.volume for box in common if box) == sum(box.volume for box in held):
                return at
    return None


def part(
    tree: ManifestTree, index: int, held: tuple[Box, ...] | None, classes: Mapping[str, Any]
) -> Tagged | StoredTensor:
    """The shard for these boxes, or with None the whole subclass. It may raise `CannotReshard`."""
    return problems.built(lambda: _part(tree, index, held, classes), lambda: tree.path(index))


def _part(
    tree: ManifestTree, index: int, held: tuple[Box, ...] | None, classes: Mapping[str, Any]
) -> Tagged | StoredTensor:
    if not _is_sharded(tree, index):
        whole = _symbolic(tree, index)
    else:
        if tree.holds(index) and tree.child(index, PIECE) is not None:
            own = _saved_shard(_symbolic(tree, index))
            if own.boxes == held:
                return own.content
        pieces = _saved_shards(tree, index)
        if alike := [shard for shard in pieces if shard.boxes == held]:
            return alike[0].content
        whole = resharding.joined(pieces, shape_at(tree, index), tree.source.fill, lambda: classes)
    if held is None or held == (boxes.whole(shape_of(whole)),):
        return whole
    if len(held) != 1 or not isinstance(whole, Tagged):
        raise CannotReshard("this rank's piece is not one box")
    return resharding.cut(whole, held[0], classes)


def _refusal(path: str, error: CannotReshard) -> StateMismatchError:
    return StateMismatchError(
        f"{path} is a tensor subclass whose pieces cannot be joined: {error}. Nothing was changed. "
        "Restore it in the layout that saved it, or leave that entry out."
    )


def whole(tree: ManifestTree, index: int, classes: Mapping[str, Any]) -> Tagged | StoredTensor:
    try:
        return part(tree, index, None, classes)
    except CannotReshard as error:
        raise _refusal(tree.path(index), error) from None


def of_chunks(chunks: Tagged, fill: Fill, path: Callable[[], str]) -> Tagged | StoredTensor:
    """As `whole`, for another tool's tree, in which the container lists the shards."""

    def join() -> Tagged | StoredTensor:
        pieces = list(map(_saved_shard, chunks.values()))
        return resharding.joined(pieces, shape_of(chunks), fill, containers.safe_classes)

    try:
        return problems.built(join, path)
    except CannotReshard as error:
        raise _refusal(path(), error) from None
