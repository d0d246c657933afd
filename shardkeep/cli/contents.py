"""`show`: a checkpoint's facts and its tree."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from shardkeep.cli import attempts, terminal
from shardkeep.cli.differences import described
from shardkeep.common.placeholders import Inline, Joined, StoredTensor
from shardkeep.common.schema import DIFFERS, PER_RANK, SHARDED, Box, Source
from shardkeep.formats import trees
from shardkeep.formats.selection import Only, Selection
from shardkeep.restoring.sources import CheckpointSource, selected

Row = dict[str, Any]


def _tensors(tree: Any) -> list[StoredTensor]:
    return list({leaf: None for _, leaf in trees.leaves(tree) if isinstance(leaf, StoredTensor)})


def _cuts(pieces: Sequence[Box]) -> str:
    counts = [len(set(starts)) for starts in zip(*(box.offset for box in pieces), strict=True)]
    cuts = [f"dim {d} in {count}" for d, count in enumerate(counts) if count > 1]
    return f"sharded: {', '.join(cuts)}" if cuts else "whole"


def _layout(found: Source, tensor: StoredTensor) -> str:
    """How the job that saved a tensor held it."""
    if type(tensor.handle) is Inline:
        return "in a plain value"
    if type(tensor.handle) is Joined:
        return _cuts([box for box, _, _ in tensor.handle.parts])
    if not isinstance(found, CheckpointSource):
        return _cuts([stored.box for stored in tensor.handle])
    manifest, (index, rank) = found.manifest, tensor.handle
    entry = manifest.entries[index]
    if entry.flags & PER_RANK:
        return f"rank {rank}'s own"
    if entry.flags & SHARDED and entry.layout >= 0:
        return _cuts([box for _, box in manifest.layouts[entry.layout]])
    if entry.flags & DIFFERS:
        return "differs by rank"
    if entry.holders.bit_count() > 1:
        return f"the same on {entry.holders.bit_count()} ranks"
    return f"on rank {rank}" if manifest.world_size > 1 else "whole"


def summary(found: Source, only: Only, depth: int | None) -> Row:
    tree = selected(found, Selection(only), lenient=True).content
    rows: list[Row] = []
    first: dict[StoredTensor, str] = {}

    def visit(item: Any, path: trees.Path) -> None:
        name = str(path[-1]) if path else "state"
        row: Row = {"path": trees.spelled(path), "name": name, "depth": max(1, len(path))}
        inside, tensors = trees.children(item), _tensors(item)
        flat = not isinstance(item, dict) and not tensors and not _is_nested(inside)
        if isinstance(item, StoredTensor):
            row |= {"kind": "tensor", "dtype": item.dtype, "shape": item.shape}
            tied = first.setdefault(item, row["path"]) != row["path"]
            row |= {"nbytes": item.nbytes, "layout": _layout(found, item)}
            rows.append(row | {"tied_to": first[item] if tied else None})
        elif not inside or flat:
            rows.append(row | {"kind": "value", "value": described(item)})
        else:
            nbytes = sum(tensor.nbytes for tensor in tensors)
            if path:
                rows.append(row | {"kind": "container", "tensors": len(tensors), "nbytes": nbytes})
            for key, child in inside if depth is None or len(path) < depth else ():
                visit(child, (*path, key))

    visit(tree, ())
    checkpoint, tensors = found.checkpoint, _tensors(tree)
    ours = isinstance(found, CheckpointSource)
    return {
        "path": checkpoint.path,
        "format": found.format,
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


def _is_nested(inside: list[tuple[Any, Any]] | None) -> bool:
    return any(isinstance(child, dict) for _, child in inside or ())


def _cells(row: Row) -> tuple[str, ...]:
    name = "  " * (row["depth"] - 1) + row["name"]
    if row["kind"] == "value":
        return name, row["value"]
    size = terminal.size(row["nbytes"])
    if row["kind"] == "container":
        return (name + "/", terminal.counted(row["tensors"], "tensor"), size)[
            : 3 if row["tensors"] else 1
        ]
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
        terminal.say()
        terminal.table([_cells(row) for row in facts["tree"]], right=[2])
