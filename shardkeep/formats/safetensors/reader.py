"""Opens a safetensors file."""

from __future__ import annotations

import functools
from typing import Any

from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.errors import UnsupportedStateError
from shardkeep.formats import json_text, limits
from shardkeep.formats.files import File, FilePart, ForeignReader, Located, StoredBox, parsing
from shardkeep.formats.limits import Budget
from shardkeep.formats.safetensors.writer import CODES, NOTES, PACKED

_DTYPES = {code: dtype for dtype, code in CODES.items()}


def _stored(
    budget: Budget, file: File, data_start: int, name: str, entry: dict[str, Any]
) -> StoredTensor:
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        raise UnsupportedStateError(
            f"{name} in {file.place} has the dtype {entry['dtype']}, which torch lacks."
        )
    shape, (start, stop) = budget.shape(entry["shape"]), budget.counts(entry["data_offsets"])
    if dtype == PACKED:
        shape = (*shape[:-1], shape[-1] // 2)
    extent = file.extent(data_start + start, stop - start)
    find = functools.partial(Located, extent, 0, boxes.row_major_strides(shape))
    stored = StoredTensor(dtype, shape, [StoredBox(boxes.whole(shape), dtype, find)])
    if stored.nbytes != stop - start:
        raise ValueError(f"the shape of {name} does not fit its bytes")
    return stored


def open_file(foreign: ForeignReader, file: File) -> dict[str, StoredTensor]:
    part, budget = FilePart(file, 0, file.size), foreign.budget
    length = int.from_bytes(part.at(0, 8), "little")
    with parsing(file.place):
        if 8 + length > file.size:
            raise file.truncated(8 + length)
        budget.check(limits.JSON_BYTES, length)
        header = json_text.parse(part.at(8, length), budget)
        notes = header.pop("__metadata__", None) or {}
        tensors = {
            name: _stored(budget, file, 8 + length, name, entry) for name, entry in header.items()
        }
        end = 0
        for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
            if start != end:
                raise ValueError("its tensors overlap, or have gaps between them")
            end = stop
        if 8 + length + end != file.size:
            raise ValueError("it goes on after its last tensor")
        if NOTES not in notes:
            foreign.metadata |= {key: text for key, text in notes.items() if key != "format"}
            return tensors
        ours = json_text.parse(notes[NOTES].encode(), budget, wrappers=1)
        foreign.metadata |= ours["metadata"].items()
        # Another tool may have kept this header while it untied or renamed the tensors.
        ties = [(name, kept) for name, kept in ours["ties"].items() if kept in tensors]
        return tensors | {name: tensors.get(name, tensors[kept]) for name, kept in ties}
