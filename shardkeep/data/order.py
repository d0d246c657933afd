"""Which samples make up an epoch's global batches, in constant memory for a dataset of any size.

A checkpoint stores only a position in this order, so a change to the order is a change of format.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_FEISTEL_ROUNDS = 12
"""Even, so that the two digits end in the places where they began."""


@dataclass(frozen=True)
class Order:
    """All that decides the global batches. An offset is a count of an epoch's samples."""

    dataset_length: int
    global_batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    def batch_at(self, offset: int) -> range:
        """The offsets of the global batch that begins there. Empty if the epoch has no more."""
        stop = min(offset + self.global_batch_size, self.dataset_length)
        is_dropped = self.drop_last and stop - offset < self.global_batch_size
        return range(offset, offset if is_dropped else stop)

    def indices(self, epoch: int, shares: Sequence[range]) -> list[list[int]]:
        """The dataset's indices at the offsets of each share."""
        if not (self.shuffle and shares):
            return [list(offsets) for offsets in shares]
        keys = [derive_seed(self.seed, epoch, number) for number in range(_FEISTEL_ROUNDS)]
        base = math.isqrt(self.dataset_length - 1) + 1
        bases = base, -(-self.dataset_length // base)
        offsets = [np.arange(it.start, it.stop, it.step, dtype=np.uint64) for it in shares]
        values = _permute(np.concatenate(offsets), bases, keys)
        # Cycle walking: the permuted range is a little longer than the dataset.
        while (outside := values >= self.dataset_length).any():
            values[outside] = _permute(values[outside], bases, keys)
        in_order = iter(values.tolist())
        return [list(itertools.islice(in_order, len(it))) for it in shares]


def derive_seed(*parts: int | str) -> int:
    """64 bits that depend on every part, and on no library's version."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _permute(
    values: NDArray[np.uint64], bases: tuple[int, int], keys: list[int]
) -> NDArray[np.uint64]:
    """A Feistel network over two-digit numbers: a permutation of `range(bases[0] * bases[1])`."""
    high_base, low_base = map(np.uint64, bases)
    high, low = np.divmod(values, low_base)
    for key in keys:
        high, low = low, _add(high, _mix(low ^ np.uint64(key)), high_base)
        high_base, low_base = low_base, high_base
    return high * low_base + low


def _add(
    digits: NDArray[np.uint64], more: NDArray[np.uint64], base: np.uint64
) -> NDArray[np.uint64]:
    """`(digits + more) % base`, with no overflow. NumPy's `//` is far faster than its `%`."""
    total = digits + (more - more // base * base)
    return total - total // base * base


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
