"""A pickle whose large bytes are read only while the file is being written.

`weights_only` has no opcode for bytes, and takes them as Latin-1 text that is stored in UTF-8. The
length of that text comes first, so the bytes are read twice: to count, and then to write.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterator

import numpy as np

from shardkeep.common.placeholders import Blob
from shardkeep.formats.slabs import Streamed
from shardkeep.formats.torch_file import opcodes

_MAX_TEXT_BYTES = (1 << 32) - 1
_CHUNK_BYTES = 1 << 20

Large = Blob | bytes | bytearray


class TooLong(Exception):
    """A bytes object takes more text than one opcode can hold."""

    def __init__(self, value: Large, size: int) -> None:
        self.value = value
        self.size = size


def _chunks(value: Large) -> Iterator[bytes | bytearray]:
    size = value.nbytes if isinstance(value, Blob) else len(value)
    for start in range(0, size, _CHUNK_BYTES):
        if isinstance(value, Blob):
            chunk = bytearray(min(_CHUNK_BYTES, size - start))
            value.data.read_into(memoryview(chunk), value.start + start)
            yield chunk
        else:
            yield value[start : start + _CHUNK_BYTES]


class PickleStream:
    """The file object that a pickler writes to. It keeps the opcodes, and refers to large bytes."""

    def __init__(self) -> None:
        self._opcodes = bytearray()
        self._large: list[tuple[int, Large]] = []
        """Each large value, after the offset in the opcodes at which its text belongs."""
        self._text_bytes = 0

    def write(self, data: bytes) -> None:
        self._opcodes += data

    def add(self, value: Large) -> None:
        size = sum(
            len(chunk) + int(np.count_nonzero(np.frombuffer(chunk, np.int8) < 0))
            for chunk in _chunks(value)
        )
        if size > _MAX_TEXT_BYTES:
            raise TooLong(value, size)
        is_array = (value.kind if isinstance(value, Blob) else type(value)) is bytearray
        self.write(opcodes.named("__builtin__", "bytearray") if is_array else b"")
        self.write(opcodes.named("_codecs", "encode") + pickle.BINUNICODE + struct.pack("<I", size))
        self._large.append((len(self._opcodes), value))
        self._text_bytes += size
        self.write(opcodes.text("latin1") + pickle.TUPLE2 + pickle.REDUCE)
        self.write(pickle.TUPLE1 + pickle.REDUCE if is_array else b"")

    def content(self) -> Streamed:
        return Streamed(len(self._opcodes) + self._text_bytes, self._all_chunks())

    def _all_chunks(self) -> Iterator[bytes | memoryview]:
        view, done = memoryview(self._opcodes), 0
        for at, value in self._large:
            yield view[done:at]
            yield from (chunk.decode("latin1").encode() for chunk in _chunks(value))
            done = at
        yield view[done:]
