"""Reads the header of a safetensors file."""

from __future__ import annotations

import functools
from typing import Any

from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Box, Shape
from shardkeep.errors import UnsupportedStateError
from shardkeep.formats import json_text, limits
from shardkeep.formats.contents import Contents
from shardkeep.formats.files import File, FilePart, Location, StoredBox, parsing
from shardkeep.formats.limits import Budget
from shardkeep.formats.safetensors.header import DTYPE_CODES, PACKED, SHARDKEEP_KEY

FORMAT = "safetensors"
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_LENGTH_BYTES = 8
"""The file begins with the length of its header."""


def recognizes(head: bytes) -> bool:
    """Whether a file begins with a length below 4 GiB, followed by a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


def read(file: File, budget: Budget) -> Contents:
    whole = FilePart(file, 0, file.size)
    length = int.from_bytes(whole.read_at(0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + length
    if data_start > file.size:
        raise file.truncated(data_start)
    budget.check(limits.JSON_BYTES, length)
    with parsing(file.location):
        header = json_text.parse(whole.read_at(_LENGTH_BYTES, length), budget)
        strings = header.pop("__metadata__", None) or {}
        tensors = {
            name: _tensor(file, data_start, name, fields, budget) for name, fields in header.items()
        }
        _require_no_gaps(header, file.size - data_start)
        metadata = {key: it for key, it in strings.items() if key not in ("format", SHARDKEEP_KEY)}
        if SHARDKEEP_KEY not in strings:
            return Contents(FORMAT, tensors, metadata)
        ours = json_text.parse(strings[SHARDKEEP_KEY], budget, outer_levels=1)
        # Another tool may have kept this metadata while it untied or renamed the tensors.
        tied = {
            name: tensors[stored_as]
            for name, stored_as in ours["ties"].items()
            if stored_as in tensors and name not in tensors
        }
        return Contents(FORMAT, tensors | tied, metadata | dict(ours["metadata"].items()))


def _tensor(
    file: File, data_start: int, name: str, fields: dict[str, Any], budget: Budget
) -> StoredTensor:
    if (dtype := _DTYPES.get(fields["dtype"])) is None:
        raise UnsupportedStateError(
            f"{name} in {file.location} has the dtype {fields['dtype']}, which torch lacks."
        )
    shape = budget.shape(fields["shape"])
    start, stop = budget.counts(fields["data_offsets"])
    if dtype == PACKED:
        shape = (*shape[:-1], shape[-1] // 2)
    extent = file.extent(data_start + start, stop - start)
    box, strides = _layout(shape)
    locate = functools.partial(Location, extent, 0, strides)
    tensor = StoredTensor(dtype, shape, [StoredBox(box, dtype, locate)])
    if tensor.nbytes != stop - start:
        raise ValueError(f"the shape of {name} does not fit its bytes")
    return tensor


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape) -> tuple[Box, Shape]:
    """The box and the strides of a whole contiguous tensor. A model has few distinct shapes."""
    return boxes.whole(shape), boxes.row_major_strides(shape)


def _require_no_gaps(header: dict[str, Any], data_bytes: int) -> None:
    end = 0
    for start, stop in sorted(fields["data_offsets"] for fields in header.values()):
        if start != end:
            raise ValueError("its tensors overlap, or have gaps between them")
        end = stop
    if end != data_bytes:
        raise ValueError("it goes on after its last tensor")
