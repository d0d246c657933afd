"""Cuts items of any length into pieces, and packs those into batches of one size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Piece(NamedTuple):
    """The range `start` to `stop` of item number `item`. It lies at `at` in its batch."""

    item: int
    start: int
    stop: int
    at: int


def batches(lengths: Iterable[int], capacity: int, alignment: int = 1) -> Iterator[list[Piece]]:
    """Keep the order. Pieces lie at multiples of `alignment`, which divides `capacity`."""
    batch: list[Piece] = []
    used = 0
    for item, length in enumerate(lengths):
        start = 0
        while start < length:
            stop = min(length, start + capacity - used)
            batch.append(Piece(item, start, stop, used))
            used += stop - start
            used += -used % alignment
            start = stop
            if used == capacity:
                yield batch
                batch, used = [], 0
    if batch:
        yield batch
