"""Stand-ins for tensors that have not been read yet, and objects that have not been built yet."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardkeep.common.schema import ITEM_SIZES, Box, Encoded, Shape


@dataclass(frozen=True, eq=False, slots=True)
class StoredTensor:
    """Stands for a tensor that has not been read. One object in two places is a tie."""

    dtype: str
    shape: Shape
    handle: Any
    """What its source needs to find the bytes: see `Source.handle`."""
    order: Shape = ()
    """Its memory format: its dimensions from the outermost. Empty if it was contiguous."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Inline(NamedTuple):
    """The handle of a `StoredTensor` for a NumPy array whose bytes are in memory."""

    dtype: str
    shape: Shape
    data: bytes


class Joined(NamedTuple):
    """The handle of a `StoredTensor` that is put together from boxes of others."""

    parts: Sequence[tuple[Box, Any, Shape]]
    """For each part: its box in this tensor, another tensor's handle, and its offset in that."""


UNKNOWN_CLASS = "unknown class"
"""The last item in the `detail` of an object whose class this process has not imported."""


class Tagged(dict[Any, Any]):
    """Stands for a container or a tensor subclass, with the `type` and `detail` of its entry."""

    def __init__(self, tag: str, detail: tuple[Any, ...], items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.tag = tag
        self.detail = detail


@dataclass(frozen=True, slots=True)
class Coded:
    """Stands for a value such as a date or an enum, by its tag and fields in our value encoding."""

    tag: str
    fields: Any
    nbytes: int = field(default=0, compare=False)
    """About how large the fields are, if they come from another tool's file."""


@dataclass(frozen=True, eq=False, slots=True)
class Refused:
    """Stands for an object in another tool's file that only running code could rebuild."""

    name: str
    shard: Any = None
    """For one rank's shard of a DTensor, what it takes to join it with the other ranks'."""

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(frozen=True, eq=False, slots=True)
class Blob:
    """Stands for a large `bytes` or `bytearray` that has not been read."""

    data: Encoded
    start: int
    nbytes: int
    kind: type
