"""A stored composite, as a `Tagged` with a `Stored` for each of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from shardkeep.common import boxes
from shardkeep.common.placeholders import Stored, Tagged
from shardkeep.common.schema import COMPOSITES, PIECES, TENSOR, Box, Fill, ranks_in
from shardkeep.errors import StateMismatchError
from shardkeep.state import problems
from shardkeep.state.manifest_tree import SavedTree
from shardkeep.state.subclasses import cutting
from shardkeep.state.subclasses.cutting import SavedPiece, Uncuttable
from shardkeep.state.subclasses.flatten import shape_of
from shardkeep.state.subclasses.live import PIECE, PLACE
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder


def _symbolic(tree: SavedTree, index: int) -> Any:
    node = tree.nodes[index]
    if node.kind == TENSOR:
        return tree.stored(index)
    if node.type in COMPOSITES:
        children = tree.content(index).items()
        return Tagged(node.type, node.detail, ((key, _symbolic(tree, at)) for key, at in children))
    return tree.build(index, Decoder({}, symbolic=True), lambda at: _symbolic(tree, at))


def _piece(entry: Mapping[str, Any]) -> SavedPiece:
    held, axes = entry[PLACE]
    return SavedPiece(tuple(Box(*box) for box in held), axes, entry[PIECE])


def _pieces(tree: SavedTree, index: int) -> list[SavedPiece]:
    """Of one of our checkpoints, each rank has a copy of the container's two children."""
    found: list[SavedPiece] = []
    for at in tree.variants(index):
        node = tree.nodes[at]
        if node.kind == TENSOR:
            if tree.source.manifest.layouts[node.layout]:
                raise Uncuttable("its pieces are not all of one subclass")
        elif tree.child(at, PIECE) is None:
            found += map(_piece, _symbolic(tree, at).values())
        else:
            found += (_piece(_symbolic(tree.as_rank(r), at)) for r in ranks_in(node.holders))
    return found


def _is_in_pieces(tree: SavedTree, index: int) -> bool:
    return any(tree.nodes[at].type == PIECES for at in tree.variants(index))


def shape_at(tree: SavedTree, index: int) -> tuple[int, ...]:
    """The whole shape of a composite, or of a tensor."""
    node = tree.nodes[index]
    return node.detail if node.kind == TENSOR else node.detail[1]


def is_plain_in(tree: SavedTree, index: int, held: tuple[Box, ...]) -> int | None:
    """Where ranks' pieces were of both kinds: the node of the plain ones, if it has these boxes."""
    for at in tree.variants(index):
        if (node := tree.nodes[at]).kind == TENSOR and node.layout >= 0:
            written = {box for _, box in tree.source.manifest.layouts[node.layout]}
            common = (boxes.intersect(one, two) for one in written for two in held)
            if sum(box.volume for box in common if box) == sum(box.volume for box in held):
                return at
    return None


def part(
    tree: SavedTree, index: int, held: tuple[Box, ...] | None, classes: Mapping[str, Any]
) -> Tagged | Stored:
    """What a rank that has these boxes holds of it; with None, the whole. See `Uncuttable`."""

    def find() -> Tagged | Stored:
        if not _is_in_pieces(tree, index):
            whole = _symbolic(tree, index)
        else:
            if tree.holds(index) and tree.child(index, PIECE) is not None:
                own = _piece(_symbolic(tree, index))
                if own.boxes == held:
                    return own.content
            pieces = _pieces(tree, index)
            if alike := [piece for piece in pieces if piece.boxes == held]:
                return alike[0].content
            whole = cutting.joined(pieces, shape_at(tree, index), tree.source.fill, lambda: classes)
        if held is None or held == (boxes.whole(shape_of(whole)),):
            return whole
        if len(held) != 1 or not isinstance(whole, Tagged):
            raise Uncuttable("this rank's piece is not one box")
        return cutting.cut(whole, held[0], classes)

    return problems.built(find, lambda: tree.path(index))


def _refusal(path: str, error: Uncuttable) -> StateMismatchError:
    return StateMismatchError(
        f"{path} is a tensor subclass whose pieces cannot be joined: {error}. Nothing was changed. "
        "Restore it in the layout that saved it, or leave that entry out."
    )


def whole(tree: SavedTree, index: int, classes: Mapping[str, Any]) -> Tagged | Stored:
    try:
        return part(tree, index, None, classes)
    except Uncuttable as error:
        raise _refusal(tree.path(index), error) from None


def of_chunks(chunks: Tagged, fill: Fill, path: Callable[[], str]) -> Tagged | Stored:
    """`whole` for another tool's tree, in which the container lists the pieces."""

    def join() -> Tagged | Stored:
        pieces = list(map(_piece, chunks.values()))
        return cutting.joined(pieces, shape_of(chunks), fill, containers.safe_classes)

    try:
        return problems.built(join, path)
    except Uncuttable as error:
        raise _refusal(path(), error) from None
