"""`diff`: which leaves of two trees differ, and by how much, in bounded memory."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from shardkeep.cli import terminal
from shardkeep.common import boxes, tensor_bytes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import Box, Fill, ProgressCallback, ReadItem, Step
from shardkeep.formats import trees
from shardkeep.formats.safetensors.writer import PACKED
from shardkeep.formats.selection import Only, Selection
from shardkeep.offline import loading
from shardkeep.restoring.sources import TreeSource, selected
from shardkeep.shard_io.storage.base import StoragePath

Row = dict[str, Any]
T = TypeVar("T")

_BATCH_ELEMENTS = 1 << 20
_ABSENT = object()


class Side(NamedTuple):
    place: StoragePath
    step: Step
    only: Only


def _form(item: Any) -> Any:
    """What a composite tensor is besides its parts, such as its class and its shape."""
    return (item.tag, item.detail[1:3]) if type(item) is Tagged else None


def _pairs(first: Any, second: Any, path: trees.Path) -> Iterator[tuple[str, Any, Any]]:
    inside = trees.children(first), trees.children(second)
    if (
        inside[0] is None
        or inside[1] is None
        or isinstance(first, dict) != isinstance(second, dict)
        or _form(first) != _form(second)
    ):
        yield trees.spelled(path), first, second
        return
    left, right = dict(inside[0]), dict(inside[1])
    for key in left | right:
        yield from _pairs(left.get(key, _ABSENT), right.get(key, _ABSENT), (*path, key))


class _Short(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80
        self.maxlevel = 2

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 256 else f"<int of {x.bit_length()} bits>"

    def repr_Stored(self, x: StoredTensor, level: int) -> str:
        return f"<{described(x)}>"


def described(leaf: Any) -> str:
    if isinstance(leaf, StoredTensor):
        return f"{leaf.dtype} {list(leaf.shape)}"
    if type(leaf) is Tagged:
        dtype, shape, *kind = leaf.detail
        return f"{kind[0] if kind else leaf.tag} {dtype} {list(shape)}"
    if isinstance(leaf, dict) and leaf:
        return f"{type(leaf).__name__} of {len(leaf):,}"
    return _Short().repr(leaf)


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or _form(first) != _form(second):
        return False
    return repr(first) == repr(second) if isinstance(first, float | complex) else first == second


def _batches(
    tensors: list[tuple[Row, StoredTensor, StoredTensor]],
) -> Iterator[list[tuple[int, Box]]]:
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
    """With one dtype, elements differ if their bits do; with two, if their values do."""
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
    first: TreeSource, second: TreeSource, progress: ProgressCallback | None
) -> tuple[list[Row], int]:
    rows, tensors = [], []
    for path, a, b in _pairs(first.content, second.content, ()):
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
    for row, _, _ in tensors:
        row["kind"] = row["kind"] or ("elements" if row["differing"] else None)
    differences = [row for row in rows if row["kind"]]
    return differences, len(rows) - len(differences)


def between(first: Side, second: Side) -> tuple[list[Row], int]:
    """The differences, and the count of leaves that are the same."""

    def within(side: Side, use: Callable[[TreeSource], T]) -> T:
        wanted = Selection(side.only)
        return loading.with_source(side.place, side.step, lambda it: use(selected(it, wanted)))

    with terminal.progress("Comparing") as progress:
        return within(first, lambda a: within(second, lambda b: _compare(a, b, progress)))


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
    terminal.say(f"{len(rows):,} different, {same:,} the same.")
