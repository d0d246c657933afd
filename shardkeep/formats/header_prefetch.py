"""Fetches the headers of many stored tensors in a few requests, before a parser asks for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from shardkeep.shard_io.read.ranges import WINDOW_BYTES

_CHUNK_BYTES = 4 << 10
_MOST_CHUNKS_IN_A_GAP = 64
"""Reading so many chunks that nobody wants is quicker than another request to a store."""
_MOST_CHUNKS_IN_A_REQUEST = WINDOW_BYTES // 4 // _CHUNK_BYTES


class HeaderPrefetcher:
    """Holds chunks of one file. A request is a list of chunk numbers, in ascending order."""

    def __init__(self, file_size: int) -> None:
        self._file_size = file_size
        self._chunks: dict[int, bytes] = {}

    def plan(self, byte_ranges: Iterable[tuple[int, int]]) -> list[list[int]]:
        """The requests that cover these ranges."""
        wanted = {number for start, stop in byte_ranges for number in self._numbers(start, stop)}
        requests: list[list[int]] = []
        for number in sorted(wanted):
            if requests and _can_join(requests[-1], number):
                requests[-1].append(number)
            else:
                requests.append([number])
        return requests

    def fetch(self, request: Sequence[int], read_into: Callable[[memoryview, int], None]) -> None:
        start = request[0] * _CHUNK_BYTES
        stop = min(self._file_size, (request[-1] + 1) * _CHUNK_BYTES)
        data = memoryview(bytearray(stop - start))
        read_into(data, start)
        for number in request:
            at = number * _CHUNK_BYTES - start
            self._chunks[number] = bytes(data[at : at + _CHUNK_BYTES])

    def discard(self, request: Sequence[int]) -> None:
        for number in request:
            self._chunks.pop(number, None)

    def get(self, start: int, stop: int) -> bytes | None:
        """That byte range, if all of it has been fetched."""
        if stop > self._file_size:
            return None
        try:
            data = b"".join(self._chunks[number] for number in self._numbers(start, stop))
        except KeyError:
            return None
        return data[start % _CHUNK_BYTES :][: stop - start]

    def _numbers(self, start: int, stop: int) -> range:
        return range(max(0, start) // _CHUNK_BYTES, -(-min(stop, self._file_size) // _CHUNK_BYTES))


def _can_join(request: Sequence[int], number: int) -> bool:
    is_near = number - request[-1] <= _MOST_CHUNKS_IN_A_GAP
    return is_near and number - request[0] < _MOST_CHUNKS_IN_A_REQUEST
