"""Reads a stored tensor subclass as a `Tagged`, with a `StoredTensor` for each inner tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import SHARDED_SUBCLASS, TENSOR, TENSOR_TAGS, Box, ranks_in
from shardkeep.errors import StateMismatchError
from shardkeep.state import problems
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.subclasses import resharding
from shardkeep.state.subclasses.flatten import shape_of
from shardkeep.state.subclasses.layout import BOXES_KEY, CONTENT_KEY
from shardkeep.state.subclasses.resharding import CannotReshard, SavedShard
from shardkeep.state.values.decoding import Decoder


def _symbolic(tree: ManifestTree, index: int) -> Any:
    entry = tree.entries[index]
    if entry.kind == TENSOR:
        return tree.stored(index)
    if entry.type in TENSOR_TAGS:
        children = tree.content(index).items()
        return Tagged(
            entry.type, entry.detail, ((key, _symbolic(tree, at)) for key, at in children)
        )
    return tree.build(index, Decoder({}, symbolic=True), lambda at: _symbolic(tree, at))


def _saved_shard(entry: Mapping[str, Any]) -> SavedShard:
    held, axes = entry[BOXES_KEY]
    return SavedShard(tuple(Box(*box) for box in held), axes, entry[CONTENT_KEY])


def _saved_shards(tree: ManifestTree, index: int) -> list[SavedShard]:
    """The saved shards.

    In our checkpoints, each rank stores its own two children of the container.
    """
    found: list[SavedShard] = []
    for at in tree.variants(index):
        entry = tree.entries[at]
        if entry.kind == TENSOR:
            if tree.source.manifest.layouts[entry.layout]:
                raise CannotReshard("its shards are not all of one subclass")
        elif tree.child(at, CONTENT_KEY) is None:
            found += map(_saved_shard, _symbolic(tree, at).values())
        else:
            found += (_saved_shard(_symbolic(tree.as_rank(r), at)) for r in ranks_in(entry.holders))
    return found


def _is_sharded(tree: ManifestTree, index: int) -> bool:
    return any(tree.entries[at].type == SHARDED_SUBCLASS for at in tree.variants(index))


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
        if tree.holds(index) and tree.child(index, CONTENT_KEY) is not None:
            own = _saved_shard(_symbolic(tree, index))
            if own.boxes == held:
                return own.content
        shards = _saved_shards(tree, index)
        if alike := [shard for shard in shards if shard.boxes == held]:
            return alike[0].content
        whole = resharding.joined(shards, shape_at(tree, index), tree.source.fill, classes)
    if held is None or held == (boxes.whole(shape_of(whole)),):
        return whole
    if len(held) != 1 or not isinstance(whole, Tagged):
        raise CannotReshard("this rank's shard is not one box")
    return resharding.cut(whole, held[0], classes)


def whole(tree: ManifestTree, index: int, classes: Mapping[str, Any]) -> Tagged | StoredTensor:
    try:
        return part(tree, index, None, classes)
    except CannotReshard as error:
        raise StateMismatchError(
            f"{tree.path(index)} is a tensor subclass whose shards cannot be joined: {error}. "
            "Nothing was changed. Restore it in the layout that saved it, or leave that entry out."
        ) from None
