"""`diff`: which leaves of two trees differ, and by how much, in bounded memory."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardkeep.cli import terminal
from shardkeep.cli.contents import described
from shardkeep.common import tensor_bytes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import OURS, Source, Step
from shardkeep.formats import trees
from shardkeep.formats.plain_tree import ByRank, plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.offline import chunks, loading
from shardkeep.offline.magnitudes import Change
from shardkeep.shard_io.storage.base import StoragePath

Row = dict[str, Any]

_ABSENT = object()


class Side(NamedTuple):
    """One of the two checkpoints, as the command line names it."""

    location: StoragePath
    step: Step
    only: Only


def _subclass_kind(item: Any) -> Any:
    """What identifies a tensor subclass besides its parts, such as its class and its shape."""
    return (item.tag, item.detail[1:3]) if type(item) is Tagged else None


def _for_each_rank(item: Any, other: Any) -> Any:
    """One tensor is compared with each rank's copy, if the other side's ranks differed."""
    is_one_against_many = isinstance(item, StoredTensor) and isinstance(other, ByRank)
    return dict.fromkeys(other, item) if is_one_against_many else item


def _pairs(first: Any, second: Any, path: trees.Path) -> Iterator[tuple[str, Any, Any]]:
    """Walk both trees together. Yield the path and both items at each leaf or difference."""
    first, second = _for_each_rank(first, second), _for_each_rank(second, first)
    inside = trees.children(first), trees.children(second)
    if (
        inside[0] is None
        or inside[1] is None
        or isinstance(first, dict) != isinstance(second, dict)
        or _subclass_kind(first) != _subclass_kind(second)
    ):
        yield trees.format_path(path), first, second
        return
    left, right = dict(inside[0]), dict(inside[1])
    for key in left | right:
        yield from _pairs(left.get(key, _ABSENT), right.get(key, _ABSENT), (*path, key))


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or _subclass_kind(first) != _subclass_kind(second):
        return False
    if isinstance(first, torch.Tensor):  # One that was decoded from a value, like an RNG's state.
        is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
        return is_alike and tensor_bytes.to_bytes(first) == tensor_bytes.to_bytes(second)
    return repr(first) == repr(second) if isinstance(first, float | complex) else first == second


def _rows(first: Any, second: Any) -> Iterator[tuple[Row, Any, Any]]:
    """A row for each pair of leaves. Those with `elements` are tensors that are yet to be read."""
    for path, a, b in _pairs(first, second, ()):
        row: Row = {"path": path, "kind": None}
        if a is _ABSENT or b is _ABSENT:
            row["kind"] = "only in second" if a is _ABSENT else "only in first"
        elif not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor)):
            row["kind"] = None if _same(a, b) else "value"
        elif a.shape != b.shape:
            row["kind"] = "shape"
        else:
            row |= {"kind": None if a.dtype == b.dtype else "dtype", "elements": math.prod(a.shape)}
        sides = (("first", a), ("second", b))
        row |= {side: None if leaf is _ABSENT else described(leaf) for side, leaf in sides}
        yield row, a, b


def _changes(first: chunks.TensorList, second: chunks.TensorList) -> list[Change]:
    changes = [Change() for _ in first.tensors]
    with (
        terminal.progress("Comparing") as progress,
        contextlib.closing(chunks.read([first, second], progress)) as stream,
    ):
        for position, pair in stream:
            changes[position].add(*pair)
    return changes


def _severity(row: Row) -> tuple[bool, bool, float]:
    """A change to or from a NaN or an infinity comes first, and what is not measured last."""
    if not row.get("differing"):
        return False, False, 0
    is_finite = math.isfinite(row["max_difference"])
    return True, not is_finite, row["relative_change"] if is_finite else 0


def between(first: Side, second: Side) -> tuple[list[Row], int]:
    """The differences, largest relative change first, and the count of leaves that are the same."""
    compare = functools.partial(_with_first, first, second)
    return loading.with_source(first.location, first.step, compare)


def _with_first(first: Side, second: Side, old: Source) -> tuple[list[Row], int]:
    compare = functools.partial(_with_both, first, second, old)
    return loading.with_source(second.location, second.step, compare)


def _with_both(first: Side, second: Side, old: Source, new: Source) -> tuple[list[Row], int]:
    by_name = old.format == new.format == OURS  # An export has only the parameters' numbers.
    pairs = list(_rows(_tree(first, old, by_name=by_name), _tree(second, new, by_name=by_name)))
    tensors = [pair for pair in pairs if "elements" in pair[0]]
    changes = _changes(
        chunks.TensorList(first.location, old.fill, [a for _, a, _ in tensors]),
        chunks.TensorList(second.location, new.fill, [b for _, _, b in tensors]),
    )
    for (row, _, _), change in zip(tensors, changes, strict=True):
        row["kind"] = row["kind"] or ("elements" if change.differing else None)
        row["differing"], row["max_difference"] = change.differing, change.largest
        row["relative_change"] = change.relative
    differences = [row for row, _, _ in pairs if row["kind"]]
    return sorted(differences, key=_severity, reverse=True), len(pairs) - len(differences)


def _tree(side: Side, source: Source, *, by_name: bool) -> Any:
    selection = Selection(side.only)
    return selection.unwrap(plain_tree(source, selection, by_name=by_name, by_rank=True))


def _detail(row: Row) -> str:
    if row["kind"].startswith("only"):
        return f"{row['kind']}: {row['first'] or row['second']}"
    notes = [] if row["kind"] == "elements" else [f"{row['first']} -> {row['second']}"]
    if row.get("differing"):
        share = f"{row['differing']:,} of {terminal.counted(row['elements'], 'element')}"
        notes.append(f"relative change {row['relative_change']:.3g}")
        notes.append(f"{share}, by at most {row['max_difference']:.6g}")
    return "; ".join(notes)


def print_differences(rows: list[Row], same: int) -> None:
    terminal.table([(row["path"], _detail(row)) for row in rows])
    terminal.print_line(f"{len(rows):,} different, {same:,} the same.")
