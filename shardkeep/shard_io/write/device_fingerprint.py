"""Fingerprints of tensors on a device, in four operations for each slab and with one wait.

Each row of 4 KiB is multiplied, word by word, with fixed odd 64-bit keys, and added up. The host
then hashes a tensor's sums in order. A change in one 32-bit word of a row always shows. Any other
change to a row escapes with a chance of about 2^-32 at worst, when it is in the words' top bits.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence

import torch
import xxhash

from shardkeep.common import devices

ROW_BYTES = 4096
SLAB_BYTES = 40 << 20
"""The scratch memory on the device is three times this."""


@functools.cache
def keys() -> torch.Tensor:
    data = hashlib.shake_128(b"shardkeep").digest(2 * ROW_BYTES)
    return torch.frombuffer(bytearray(data), dtype=torch.int64) | 1


def rows_for(size: int) -> int:
    return -(-size // ROW_BYTES)


class RowSums:
    """The sums of the rows of byte tensors of these sizes. It uses the device's current stream."""

    def __init__(self, sizes: Iterable[int], device: torch.device) -> None:
        self._device, self._done = device, 0
        self._sums = devices.pinned_empty(sum(map(rows_for, sizes)), torch.int64, device)
        self._factors = keys().to(device, non_blocking=True)
        self._padding = torch.zeros(ROW_BYTES, dtype=torch.uint8, device=device)

    def add(self, segments: Iterable[torch.Tensor]) -> torch.Tensor:
        """Pad each segment to whole rows, and queue the sums. Returns the slab that is summed."""
        padded = []
        for segment in segments:
            padded.append(segment)
            if missing := -segment.nbytes % ROW_BYTES:
                padded.append(self._padding[:missing])
        slab = torch.cat(padded)
        words = slab.view(torch.int32).view(-1, ROW_BYTES // 4)
        target = self._sums[self._done : self._done + len(words)]
        target.copy_((words * self._factors).sum(1), non_blocking=True)
        self._done += len(words)
        return slab

    def wait(self) -> torch.Tensor:
        """Return the sums, on the host."""
        devices.Marker(devices.asynchronous([self._device])).wait()
        return self._sums


def fingerprints(
    tensors: Sequence[Iterable[torch.Tensor]], sizes: Sequence[int], device: torch.device
) -> list[int]:
    """Each tensor comes as segments of bytes, all of them whole rows but the last."""
    sums, slab, held = RowSums(sizes, device), [], 0
    for segment in (segment for tensor in tensors for segment in tensor):
        while len(segment):
            head, segment = segment[: SLAB_BYTES - held], segment[SLAB_BYTES - held :]
            slab.append(head)
            held += rows_for(len(head)) * ROW_BYTES
            if held == SLAB_BYTES:
                sums.add(slab)
                slab, held = [], 0
    if slab:
        sums.add(slab)
    parts = sums.wait().split(list(map(rows_for, sizes)))
    return [xxhash.xxh3_64_intdigest(part.numpy()) for part in parts]
