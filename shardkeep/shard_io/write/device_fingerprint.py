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


def fingerprints(
    tensors: Sequence[Iterable[torch.Tensor]], sizes: Sequence[int], device: torch.device
) -> list[int]:
    """Each tensor comes as segments of bytes, all of them whole rows but the last."""
    counts = [-(-size // ROW_BYTES) for size in sizes]
    sums = devices.pinned_empty(sum(counts), torch.int64, device)
    factors = keys().to(device, non_blocking=True)
    padding = torch.zeros(ROW_BYTES, dtype=torch.uint8, device=device)
    slab: list[torch.Tensor] = []
    done = held = 0

    def add_up() -> None:
        nonlocal done, held
        words = torch.cat(slab).view(torch.int32).view(-1, ROW_BYTES // 4)
        slab.clear()
        sums[done : done + len(words)].copy_((words * factors).sum(1), non_blocking=True)
        done, held = done + len(words), 0

    for segment in (segment for tensor in tensors for segment in tensor):
        while len(segment):
            head, segment = segment[: SLAB_BYTES - held], segment[SLAB_BYTES - held :]
            slab += [head, padding[: -len(head) % ROW_BYTES]]
            held += len(head) + len(slab[-1])
            if held == SLAB_BYTES:
                add_up()
    if slab:
        add_up()
    devices.Marker(devices.asynchronous([device])).wait()
    return [xxhash.xxh3_64_intdigest(part.numpy()) for part in sums.split(counts)]
