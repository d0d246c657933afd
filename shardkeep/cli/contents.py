"""`show`: a checkpoint's facts and its tree."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from shardkeep.cli import attempts, terminal
from shardkeep.common.placeholders import Inline, Joined, StoredTensor, Tagged
from shardkeep.common.schema import DIFFERS, PER_RANK, SHARDED, Box, Source
from shardkeep.formats import trees
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.restoring.sources import CheckpointSource

Row = dict[str, Any]


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80
        self.maxlevel = 2

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 256 else f"<int of {x.bit_length()} bits>"

    def repr_StoredTensor(self, x: StoredTensor, level: int) -> str:
        return f"<{described(x)}>"


def described(leaf: Any) -> str:
    if isinstance(leaf, StoredTensor):
        return f"{leaf.dtype} {list(leaf.shape)}"
    if type(leaf) is Tagged:
        dtype, shape, *kind = leaf.detail
        return f"{kind[0] if kind else leaf.tag} {dtype} {list(shape)}"
    if isinstance(leaf, dict) and leaf:
        return f"{type(leaf).__name__} of {len(leaf):,}"
    return _ShortRepr().repr(leaf)


def _tensors(tree: Any) -> list[StoredTensor]:
    """The distinct tensors of a tree. Tied ones count once."""
    return list({leaf: None for _, leaf in trees.leaves(tree) if isinstance(leaf, StoredTensor)})


def _sharding(shards: Sequence[Box]) -> str:
    counts = [len(set(starts)) for starts in zip(*(box.offset for box in shards), strict=True)]
    if math.prod(counts) > len(shards):  # They form no grid, but runs of its elements.
        return "sharded: flattened"
    cuts = [f"dim {d} in {count}" for d, count in enumerate(counts) if count > 1]
    return f"sharded: {', '.join(cuts)}" if cuts else "whole"


def _layout(source: Source, tensor: StoredTensor) -> str:
    """How the job that saved a tensor held it."""
    if type(tensor.handle) is Inline:
        return "in a plain value"
    if type(tensor.handle) is Joined:
        return _sharding([box for box, _, _ in tensor.handle.parts])
    if not isinstance(source, CheckpointSource):
        return _sharding([stored.box for stored in tensor.handle])
    manifest, (index, rank) = source.manifest, tensor.handle
    entry = manifest.entries[index]
    if entry.flags & PER_RANK:
        return f"rank {rank}'s own"
    if entry.flags & SHARDED and entry.layout >= 0:
        return _sharding([box for _, box in manifest.layouts[entry.layout]])
    if entry.flags & DIFFERS:
        return "differs by rank"
    if entry.holders.bit_count() > 1:
        return f"the same on {entry.holders.bit_count()} ranks"
    return f"on rank {rank}" if manifest.world_size > 1 else "whole"


def _rows(source: Source, item: Any, path: trees.Path, max_depth: int | None) -> Iterator[Row]:
    """A row for an item, and rows for all that lies in it. A list of plain values is one row."""
    name = str(path[-1]) if path else "state"
    row: Row = {"path": trees.format_path(path), "name": name, "depth": max(1, len(path))}
    if isinstance(item, StoredTensor):
        row |= {"kind": "tensor", "dtype": item.dtype, "shape": item.shape, "nbytes": item.nbytes}
        yield row | {"layout": _layout(source, item), "tensor": item}
        return
    if not trees.is_branch(item):
        yield row | {"kind": "value", "value": described(item)}
        return
    if path:
        tensors = _tensors(item)
        nbytes = sum(tensor.nbytes for tensor in tensors)
        yield row | {"kind": "container", "tensors": len(tensors), "nbytes": nbytes}
    if max_depth is None or len(path) < max_depth:
        for key, child in trees.children(item) or ():
            yield from _rows(source, child, (*path, key), max_depth)


def summary(source: Source, only: Only, depth: int | None) -> Row:
    """Everything that `show` prints, in the form that `--json` gives."""
    selection = Selection(only)
    tree = selection.unwrap(plain_tree(source, selection, lenient=True, by_name=True))
    rows = list(_rows(source, tree, (), depth))
    first_rows: dict[StoredTensor, Row] = {}
    for row in rows:
        if row["kind"] == "tensor":
            first = first_rows.setdefault(row.pop("tensor"), row)
            row["tied_to"] = None if first is row else first["path"]
    checkpoint, tensors = source.checkpoint, _tensors(tree)
    ours = isinstance(source, CheckpointSource)
    return {
        "path": checkpoint.path,
        "format": source.format,
        "step": checkpoint.step if ours else None,
        "created": checkpoint.created.isoformat() if ours else None,
        "world_size": checkpoint.world_size if ours else None,
        "nbytes": checkpoint.nbytes,
        "tensors": len(tensors),
        "elements": sum(math.prod(tensor.shape) for tensor in tensors),
        "metrics": checkpoint.metrics,
        "metadata": checkpoint.metadata,
        "tree": rows,
    }


def _cells(row: Row) -> tuple[str, ...]:
    name = "  " * (row["depth"] - 1) + row["name"]
    if row["kind"] == "value":
        return name, row["value"]
    size = terminal.size(row["nbytes"])
    if row["kind"] == "container":
        if not row["tensors"]:
            return (name + "/",)
        return name + "/", terminal.counted(row["tensors"], "tensor"), size
    layout = f"tied to {row['tied_to']}" if row["tied_to"] else row["layout"]
    return name, f"{row['dtype']} {list(row['shape'])}", size, layout


def print_summary(facts: Row) -> None:
    held = f"{terminal.counted(facts['tensors'], 'tensor')}, {facts['elements']:,} elements"
    head = {
        "path": facts["path"],
        "format": facts["format"],
        "step": facts["step"],
        "created": facts["created"],
        "ranks": facts["world_size"],
        "size": terminal.size(facts["nbytes"]),
        "holds": held,
        "metrics": attempts.metrics(facts["metrics"]) or None,
        "metadata": json.dumps(facts["metadata"], ensure_ascii=False)
        if facts["metadata"]
        else None,
    }
    terminal.table([item for item in head.items() if item[1] is not None])
    if facts["tree"]:
        terminal.print_line()
        terminal.table([_cells(row) for row in facts["tree"]], right=[2])
