"""Encodes msgpack as a list of segments, so that large `bytes` are referred to and not copied."""

from __future__ import annotations

import bisect
import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardkeep.common.records import pack
from shardkeep.common.schema import LARGE_BYTES, Encoded
from shardkeep.errors import CheckpointError

MOST_BYTES = (1 << 32) - 1
"""msgpack gives the length of a bin or a str in 32 bits."""

Segment = bytes | bytearray


class Packed:
    """A part of a tree that is already encoded as msgpack."""

    __slots__ = ("segments",)

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments


class BufferList(NamedTuple):
    """An encoded value whose segments may be the caller's own `bytes` and `bytearray` objects."""

    segments: Sequence[Segment]
    starts: Sequence[int]
    """The offset at which each segment begins, and then the total length."""

    @property
    def nbytes(self) -> int:
        return self.starts[-1]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        number, done = bisect.bisect_right(self.starts, offset) - 1, 0
        while done < len(buffer):
            segment, start = self.segments[number], self.starts[number]
            if len(segment) != self.starts[number + 1] - start:
                raise CheckpointError(
                    "A bytearray in the state changed its length while it was being copied. "
                    "Keep other threads away from the state until the call returns."
                )
            skip = offset + done - start
            count = min(len(segment) - skip, len(buffer) - done)
            buffer[done : done + count] = memoryview(segment)[skip : skip + count]
            number, done = number + 1, done + count


def array_header(count: int) -> bytes:
    if count < 16:
        return bytes([0x90 | count])
    return struct.pack(">BH", 0xDC, count) if count < 1 << 16 else struct.pack(">BI", 0xDD, count)


def large_bin(data: Segment) -> Packed:
    size = len(data)
    header = struct.pack(">BH", 0xC5, size) if size < 1 << 16 else struct.pack(">BI", 0xC6, size)
    return Packed([header, data])


def large_int(number: int) -> tuple[str, bytes]:
    return "int", number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)


def segments_of(items: Sequence[Any]) -> Iterable[Segment]:
    """The items' msgpack, one after another. They may hold a `Packed`, or an int of any size."""
    try:
        return [pack(items)[len(array_header(len(items))) :]]
    except (TypeError, OverflowError):
        pass
    segments: list[Segment] = []
    _add_one_by_one(items, segments)
    return segments


def _add_one_by_one(items: Iterable[Any], segments: list[Segment]) -> None:
    for item in items:
        if type(item) is Packed:
            segments += item.segments
        elif type(item) in (tuple, list):
            segments.append(array_header(len(item)))
            _add_one_by_one(item, segments)
        else:
            is_large = type(item) is int and not -(1 << 63) <= item < 1 << 64
            segments.append(pack(large_int(item) if is_large else item))


def joined(tree: Any) -> bytes:
    """The tree's msgpack as one `bytes`."""
    try:
        return pack(tree)
    except (TypeError, OverflowError):
        return b"".join(segments_of([tree]))


def encoded(tree: Any) -> bytes | Encoded:
    """The same bytes as `joined` gives, with no copy of whatever is `Packed` in the tree."""
    try:
        return pack(tree)
    except (TypeError, OverflowError):
        unjoined: list[Segment] = []
        _add_one_by_one([tree], unjoined)
    segments: list[Segment] = []
    for is_large, run in itertools.groupby(unjoined, lambda it: len(it) >= LARGE_BYTES):
        some = list(run)
        segments += some if is_large else [b"".join(some)]
    return BufferList(segments, [0, *itertools.accumulate(map(len, segments))])
