"""The pool of host memory that a save copies into, and the copying."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardkeep.shard_io import buffers
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.fingerprint import Part
from shardkeep.shard_io.free_memory import free_bytes

ALIGNMENT = 16
"""Every leaf begins at a multiple of this in its shard: the size of the widest element."""
LEAST_BYTES = 4096
BLOCK_BYTES = 256 << 10
"""Small enough that a read at another world size wastes little at the ends of its ranges."""
UPLOADS = 8
"""How many chunks a rank sends to an object store at a time."""

_LEAST_BLOCK_BYTES = 16 << 10
_LOCAL_CHUNK_BYTES = 8 << 20
_REMOTE_CHUNK_BYTES = (16 << 20, 64 << 20)
_LEAST_DEFAULT_BYTES = 32 << 20
_BATCH_BYTES = 4 << 20
_SMALL_BYTES = 256 << 10


class Item(NamedTuple):
    """What one rank writes of one leaf: the bytes of its boxes, one after another."""

    node: int
    parts: Sequence[Part]
    nbytes: int


def _power_of_two(at_most: int) -> int:
    return 1 << (max(LEAST_BYTES, at_most).bit_length() - 1)


class Pool:
    """One buffer, kept from save to save: copying into fresh pages is several times slower."""

    def __init__(self, cap: int | None, ranks_on_host: int) -> None:
        self._cap = cap
        self._ranks_on_host = ranks_on_host
        self._buffer: Buffer | None = None
        self._copiers: dict[torch.device, torch.cuda.Stream] = {}
        self.block_size = min(BLOCK_BYTES, _power_of_two(cap // 4)) if cap else BLOCK_BYTES

    def block_for(self, items: Sequence[Item]) -> int:
        """No larger than an average item, or an export would read many times what it needs."""
        average = sum(item.nbytes for item in items) // max(1, len(items))
        return min(self.block_size, max(_LEAST_BLOCK_BYTES, _power_of_two(average)))

    def reserve(self, needed: int, regions: int, *, local: bool) -> tuple[Buffer, int]:
        """The buffer, as large as the save needs and the limit allows, and the size of a chunk."""
        held = self._buffer.size if self._buffer else 0
        least, most = (_LOCAL_CHUNK_BYTES,) * 2 if local else _REMOTE_CHUNK_BYTES
        chunk = min(most, max(least, _power_of_two(needed // 512)))
        chunk = min(chunk, max(self.block_size, 2 * _power_of_two(needed)))
        # Each region's last chunk may be nearly empty.
        wanted = (needed // chunk + regions) * chunk
        limit = held if held >= wanted and not self._cap else self._limit(held)
        if self._cap and not local:  # A client holds about two more copies of each upload.
            chunk = max(self.block_size, min(chunk, _power_of_two(limit // (2 * UPLOADS))))
            limit = max(LEAST_BYTES, limit // 2, limit - 2 * UPLOADS * chunk)
        if wanted > limit:
            chunk = max(self.block_size, min(chunk, _power_of_two(limit // 4)))
        size = min(wanted, limit - limit % chunk)
        # Free memory wavers, and a slightly larger pool is not worth a save into fresh pages.
        if self._buffer is None or held < (size if size == wanted else 0.8 * size):
            self._buffer = None
            self._buffer = Buffer(size)
        return self._buffer, chunk

    def _limit(self, held: int) -> int:
        # Half of what would be free without the pools, shared among this host's ranks.
        safe = max(_LEAST_DEFAULT_BYTES, (free_bytes() // self._ranks_on_host + held) // 2)
        return min(self._cap, safe) if self._cap else safe

    def release(self) -> None:
        """Let go of the buffer. A stuck write keeps it alive, and later saves get another."""
        self._buffer = None

    @contextlib.contextmanager
    def copying_from(self, devices: Iterable[torch.device]) -> Iterator[list[torch.cuda.Stream]]:
        """Put CUDA copies on side streams, after the work queued so far; wait for them on exit."""
        streams = []
        with contextlib.ExitStack() as stack:
            for device in devices:
                if device not in self._copiers:
                    self._copiers[device] = torch.cuda.Stream(device)
                stream = self._copiers[device]
                stream.wait_stream(torch.cuda.current_stream(device))
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(stream))
                stack.callback(stream.synchronize)
                streams.append(stream)
                assert self._buffer is not None
                self._buffer.pin()
            yield streams


def padded_parts(items: Iterable[Item]) -> Iterator[Part]:
    """The items' bytes in order, with the zeros that keep each item aligned."""
    for item in items:
        yield from item.parts
        if item.nbytes % ALIGNMENT:
            yield bytes(-item.nbytes % ALIGNMENT)


def batched(items: Iterable[Item], device_type: str = "cuda") -> Iterator[Part]:
    """`padded_parts`, with runs of small device tensors joined so that one transfer moves them."""
    run: list[torch.Tensor] = []
    size = 0
    zeros: dict[torch.device, torch.Tensor] = {}
    for item in items:
        first = item.parts[0]
        small = item.nbytes <= _SMALL_BYTES and isinstance(first, torch.Tensor)
        device = first.device if small and isinstance(first, torch.Tensor) else None
        if run and (device != run[0].device or size >= _BATCH_BYTES):
            yield torch.cat(run)
            run, size = [], 0
        if device is None or device.type != device_type:
            yield from padded_parts([item])
            continue
        if device not in zeros:
            zeros[device] = torch.zeros(ALIGNMENT, dtype=torch.uint8, device=device)
        run += [buffers.as_bytes(part) for part in item.parts if isinstance(part, torch.Tensor)]
        run.append(zeros[device][: -item.nbytes % ALIGNMENT])
        size += item.nbytes
    if run:
        yield torch.cat(run)
