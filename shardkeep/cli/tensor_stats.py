"""`stats`: each tensor's norm, largest value and count of non-finite values, in bounded memory."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from shardkeep.cli import terminal
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Source
from shardkeep.formats import trees
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.offline import chunks
from shardkeep.offline.magnitudes import Magnitude, can_measure, widened
from shardkeep.shard_io.storage.base import StoragePath

Row = dict[str, Any]


def of(source: Source, *, location: StoragePath, only: Only) -> list[Row]:
    """A row for each tensor, in the tree's order. Tied tensors are read once."""
    selection = Selection(only)
    whole = plain_tree(source, selection, by_name=True, by_rank=True, keeps_refused=True)
    tree = selection.unwrap(whole)
    found = [(path, leaf) for path, leaf in trees.leaves(tree) if isinstance(leaf, StoredTensor)]
    magnitudes = {tensor: Magnitude() for _, tensor in found if can_measure(tensor)}
    measured = chunks.TensorList(location, source.fill, list(magnitudes))
    with (
        terminal.progress("Reading") as progress,
        contextlib.closing(chunks.read([measured], progress)) as stream,
    ):
        for position, (chunk,) in stream:
            magnitudes[measured.tensors[position]].add(widened(chunk))
    return [_row(path, tensor, magnitudes.get(tensor)) for path, tensor in found]


def _row(path: trees.Path, tensor: StoredTensor, magnitude: Magnitude | None) -> Row:
    count = math.prod(tensor.shape)
    row = {"path": trees.format_path(path), "dtype": tensor.dtype, "shape": tensor.shape}
    if magnitude is None:
        return row | dict.fromkeys(["norm", "rms", "max", "non_finite"])
    non_finite = magnitude.nans + magnitude.infinities
    return row | {
        "norm": float(magnitude.squares.sqrt()),
        "rms": float((magnitude.squares / max(1, count - non_finite)).sqrt()),
        "max": magnitude.largest,
        "non_finite": non_finite,
    }


def sort(rows: list[Row], column: str) -> None:
    """Largest first. A NaN or an infinity counts as larger than any number, so that it is seen."""
    rows.sort(key=lambda row: (bool(row["non_finite"]), row[column] or 0), reverse=True)


def print_stats(rows: list[Row]) -> None:
    lines = [("NORM", "RMS", "MAX", "NON-FINITE", "TENSOR", "PATH")]
    for row in rows:
        figures = ["-"] * 4
        if row["norm"] is not None:
            figures = [
                *(f"{row[it]:.4g}" for it in ("norm", "rms", "max")),
                f"{row['non_finite']:,}",
            ]
        norm, rms, largest, count = figures
        lines.append(
            (norm, rms, largest, count, f"{row['dtype']} {list(row['shape'])}", row["path"])
        )
    terminal.table(lines, right=[0, 1, 2, 3])
    affected = sum(bool(row["non_finite"]) for row in rows)
    terminal.print_line(
        f"{terminal.counted(len(rows), 'tensor')}, {affected:,} with NaNs or infinities."
    )
