"""Decodes a value as it reads it, so that the encoded form is never in memory whole."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

import msgpack

from shardkeep.common.placeholders import Blob
from shardkeep.common.schema import LARGE_BYTES, MAX_DEPTH, Encoded
from shardkeep.errors import CheckpointError
from shardkeep.state.problems import FREE_MEMORY, Unbuildable, built
from shardkeep.state.values import buffer_list, containers, decoding
from shardkeep.state.values.decoding import Decoder

_BATCH_BYTES = 64 << 10
_BINS = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_STRS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_ARRAYS = {0xDC: 2, 0xDD: 4}
"""For each first byte of a msgpack object, how many bytes then give its length."""


class _Held:
    """Bytes in memory, as an `Encoded`."""

    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self.nbytes = len(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]


def loads(data: bytes | Encoded, decoder: Decoder, where: Callable[[], str]) -> Any:
    """As `decoding.loads`, for a value of any length. `where` gives its path, for an error."""
    decoder.arrays = {}
    if isinstance(data, bytes) and len(data) <= _BATCH_BYTES:
        return decoding.loads(data, decoder, where)
    parser = _Parser(_Held(data) if isinstance(data, bytes) else data, decoder)
    return built(parser.whole, where)


class _Parser:
    """msgpack decodes the items that fit in a batch, and this takes apart the ones that do not.

    `lazy` says that large bytes may stay where they are, with a `Blob` in their place.
    """

    def __init__(self, data: Encoded, decoder: Decoder) -> None:
        self._data = data
        self._decoder = decoder
        self._at = 0
        self._held = bytearray()
        self._held_from = 0

    def whole(self) -> Any:
        (value,) = self._items(1, 0, self._decoder.streams)
        if self._at != self._data.nbytes:
            raise ValueError("bytes follow the value")
        return value

    def _peek(self, count: int) -> memoryview:
        """The next bytes, or as many as are left."""
        left = self._data.nbytes - self._at
        if self._at + min(count, left) > self._held_from + len(self._held):
            self._held, self._held_from = bytearray(min(left, 4 * _BATCH_BYTES)), self._at
            self._data.read_into(memoryview(self._held), self._at)
        return memoryview(self._held)[self._at - self._held_from :][:count]

    def _batch(self, most: int, longest: int) -> tuple[Any, ...]:
        """The next objects, undecoded, up to the first that is not shorter than `longest`."""
        window = self._peek(_BATCH_BYTES)
        walker = msgpack.Unpacker(read_size=_BATCH_BYTES, max_buffer_size=_BATCH_BYTES)
        walker.feed(window)
        skip, tell, count, end = walker.skip, walker.tell, 0, 0
        try:
            while count < most:
                skip()
                if (reached := tell()) - end >= longest:
                    break
                count, end = count + 1, reached
        except msgpack.OutOfData:
            pass
        self._at += end
        return msgpack.unpackb(
            buffer_list.array_header(count) + window[:end],
            use_list=False,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )

    def _length(self, widths: dict[int, int]) -> int:
        """Pass over the header of an object of that kind, and return the length in it."""
        head = self._peek(5)
        if widths is _ARRAYS and head[0] >> 4 == 9:
            self._at += 1
            return head[0] & 15
        width = widths[head[0]]
        length = int.from_bytes(head[1 : 1 + width], "big")
        self._at += 1 + width
        if length > self._data.nbytes - self._at:
            raise ValueError("it declares more than it holds")
        return length

    def _raw(self) -> Any:
        """The next object, undecoded."""
        if batch := self._batch(1, _BATCH_BYTES):
            return batch[0]
        first = self._peek(1)[0]
        if first in _BINS:
            return self._bin(bytes, False)
        if first in _STRS:
            return self._str()
        return tuple(self._raw() for _ in range(self._length(_ARRAYS)))

    def _blob(self, widths: dict[int, int], kind: type) -> Blob:
        length = self._length(widths)
        self._at += length
        return Blob(self._data, self._at - length, length, kind)

    def _bin(self, kind: type, lazy: bool) -> Any:
        blob = self._blob(_BINS, kind)
        return blob if lazy else _read(blob)

    def _str(self) -> str:
        return _read(self._blob(_STRS, bytes)).decode("utf-8", "surrogatepass")

    def _batches(self, count: int, depth: int, lazy: bool) -> Iterator[Any]:
        while count:
            batch = self._batch(count, LARGE_BYTES if lazy else _BATCH_BYTES)
            yield self._decoder.column(batch, depth) if batch else [self._long(depth, lazy)]
            count -= len(batch) or 1

    def _items(self, count: int, depth: int, lazy: bool) -> list[Any]:
        items: list[Any] = []
        for batch in self._batches(count, depth, lazy):
            items += batch
        return items

    def _long(self, depth: int, lazy: bool) -> Any:
        first = self._peek(1)[0]
        if first in _BINS:
            return self._bin(bytes, lazy)
        if first in _STRS:
            return self._str()
        if depth > MAX_DEPTH + 8:
            raise ValueError("a value nests too deep")
        count, tag = self._length(_ARRAYS), self._raw()
        if (count, tag) == (2, "bytearray"):
            return self._bin(bytearray, lazy)
        if count != 3 or tag not in containers.TAGS:
            rest = [self._raw() for _ in range(count - 1)]
            return self._decoder.decode((tag, *rest), depth)
        detail = self._raw()
        flat = self._items(self._length(_ARRAYS), depth + 1, lazy)
        if lazy and tag not in containers.SEQUENCES:
            flat[::2] = map(_as_key, flat[::2])
        return self._decoder.flat_container(tag, detail, flat)


def _as_key(key: Any) -> Any:
    """Read any `Blob` in a key, because a key has to be compared with others."""
    if type(key) is dict:
        return {name: _as_key(item) for name, item in key.items()}
    if type(key) in (tuple, list):
        return type(key)(map(_as_key, key))
    return _read(key) if type(key) is Blob else key


def _read(blob: Blob) -> Any:
    """Read straight into the object that is returned."""
    try:
        if blob.kind is bytearray:
            array = bytearray(blob.nbytes)
            with memoryview(array) as view:
                blob.data.read_into(view, blob.start)
            return array
        # A BytesIO lends out the memory of its bytes, and then gives them up with no copy.
        file = io.BytesIO(bytes(blob.nbytes))
    except MemoryError:
        problem = f"there is no memory for its {blob.nbytes:,} bytes"
        raise Unbuildable(problem, FREE_MEMORY, CheckpointError) from None
    blob.data.read_into(file.getbuffer(), blob.start)
    return file.getvalue()
