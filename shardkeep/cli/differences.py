"""`diff`: which leaves of two trees differ, and by how much, in bounded memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardkeep.cli import terminal
from shardkeep.cli.contents import described
from shardkeep.common import boxes, signals, tensor_bytes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import Box, Fill, ProgressCallback, ReadItem, Source, Step
from shardkeep.formats import trees
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.safetensors.header import PACKED
from shardkeep.formats.selection import Only, Selection
from shardkeep.offline import loading
from shardkeep.shard_io.storage.base import StoragePath

Row = dict[str, Any]

_BATCH_ELEMENTS = 1 << 20
_ABSENT = object()


class Side(NamedTuple):
    """One of the two checkpoints, as the command line names it."""

    location: StoragePath
    step: Step
    only: Only


class _Opened(NamedTuple):
    tree: Any
    fill: Fill


def _subclass_kind(item: Any) -> Any:
    """What identifies a tensor subclass besides its parts, such as its class and its shape."""
    return (item.tag, item.detail[1:3]) if type(item) is Tagged else None


def _pairs(first: Any, second: Any, path: trees.Path) -> Iterator[tuple[str, Any, Any]]:
    """Walk both trees together. Yield the path and both items at each leaf or difference."""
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


def _batches(
    tensors: list[tuple[Row, StoredTensor, StoredTensor]],
) -> Iterator[list[tuple[int, Box]]]:
    """Cut the tensors into batches of bounded size. Each box comes with its tensor's position."""
    batch: list[tuple[int, Box]] = []
    room = _BATCH_ELEMENTS
    for index, (_, tensor, _) in enumerate(tensors):
        start, count = 0, math.prod(tensor.shape)
        while start < count:
            stop = min(count, start + room)
            batch += [(index, box) for box in boxes.flat_range(tensor.shape, start, stop)]
            room, start = room - (stop - start), stop
            if not room:
                yield batch
                batch, room = [], _BATCH_ELEMENTS
    yield batch


def _read(wanted: list[tuple[StoredTensor, Box]], fill: Fill) -> list[torch.Tensor]:
    reads = [
        ReadItem(
            tensor.handle, box, torch.empty(box.size, dtype=tensor_bytes.dtype_of(tensor.dtype))
        )
        for tensor, box in wanted
    ]
    fill(reads)
    return [read.target.view(-1) for read in reads]


def _measure(row: Row, first: torch.Tensor, second: torch.Tensor) -> None:
    """Add two chunks' differences to the row. Equal dtypes compare by bits, and others by value."""
    unequal = None
    if first.dtype == second.dtype:
        bits = first.view(torch.uint8), second.view(torch.uint8)
        if torch.equal(*bits):
            return
        unequal = (bits[0] != bits[1]).view(len(first), -1).any(1)
    if PACKED in (trees.dtype_name(first), trees.dtype_name(second)):  # torch cannot convert it.
        row["differing"] += len(first) if unequal is None else int(unequal.sum())
        row["max_difference"] = math.nan
        return
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    first, second = first.to(wide), second.to(wide)
    if unequal is None:
        unequal = (first != second) & ~(first.isnan() & second.isnan())
    if count := int(unequal.sum()):
        gap = float((first - second).abs().masked_fill_(~unequal, 0).max())
        row["differing"] += count
        if math.isnan(gap) or gap > row["max_difference"]:
            row["max_difference"] = gap


def _compare(
    first: _Opened, second: _Opened, progress: ProgressCallback | None
) -> tuple[list[Row], int]:
    rows, tensors = [], []
    for path, a, b in _pairs(first.tree, second.tree, ()):
        row: Row = {"path": path, "kind": None}
        if a is _ABSENT or b is _ABSENT:
            row["kind"] = "only in second" if a is _ABSENT else "only in first"
        elif not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor)):
            row["kind"] = None if _same(a, b) else "value"
        elif a.shape != b.shape:
            row["kind"] = "shape"
        else:
            row["kind"] = None if a.dtype == b.dtype else "dtype"
            row |= {"elements": math.prod(a.shape), "differing": 0, "max_difference": 0.0}
            tensors.append((row, a, b))
        sides = (("first", a), ("second", b))
        row |= {side: None if leaf is _ABSENT else described(leaf) for side, leaf in sides}
        rows.append(row)
    done, total = 0, sum(a.nbytes for _, a, _ in tensors)
    for batch in _batches(tensors):
        left = _read([(tensors[index][1], box) for index, box in batch], first.fill)
        right = _read([(tensors[index][2], box) for index, box in batch], second.fill)
        for (index, _), a, b in zip(batch, left, right, strict=True):
            _measure(tensors[index][0], a, b)
            done += a.nbytes
        if progress:
            progress(done, total)
        signals.deliver()
    for row, _, _ in tensors:
        row["kind"] = row["kind"] or ("elements" if row["differing"] else None)
    differences = [row for row in rows if row["kind"]]
    return differences, len(rows) - len(differences)


def between(first: Side, second: Side) -> tuple[list[Row], int]:
    """The differences, and the count of leaves that are the same."""
    compare = functools.partial(_with_first, first, second)
    return loading.with_source(first.location, first.step, compare)


def _with_first(first: Side, second: Side, source: Source) -> tuple[list[Row], int]:
    compare = functools.partial(_with_both, _open(first, source), second)
    return loading.with_source(second.location, second.step, compare)


def _with_both(first: _Opened, second: Side, source: Source) -> tuple[list[Row], int]:
    with terminal.progress("Comparing") as progress:
        return _compare(first, _open(second, source), progress)


def _open(side: Side, source: Source) -> _Opened:
    selection = Selection(side.only)
    return _Opened(selection.unwrap(plain_tree(source, selection)), source.fill)


def _detail(row: Row) -> str:
    if row["kind"].startswith("only"):
        return f"{row['kind']}: {row['first'] or row['second']}"
    notes = [] if row["kind"] == "elements" else [f"{row['first']} -> {row['second']}"]
    if row.get("differing"):
        share = f"{row['differing']:,} of {terminal.counted(row['elements'], 'element')}"
        notes.append(f"{share}, by at most {row['max_difference']:.6g}")
    return "; ".join(notes)


def print_differences(rows: list[Row], same: int) -> None:
    terminal.table([(row["path"], _detail(row)) for row in rows])
    terminal.print_line(f"{len(rows):,} different, {same:,} the same.")
