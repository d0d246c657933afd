"""Writes one rank's shard: the caller copies into the pool, and threads write it out."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep import records
from shardkeep.errors import CheckpointError
from shardkeep.schema import Index, Shard
from shardkeep.shard_io import buffers, catalog, staging
from shardkeep.shard_io.reuse import Region, Reuse
from shardkeep.shard_io.staging import ALIGNMENT, Item, Pool
from shardkeep.shard_io.storage.place import Draft, Place
from shardkeep.threads import Crew, Task

_LOCAL_THREADS = 4


class ShardWriter:
    """Call `stage` in the training thread, `flush` and `finish` in any, and always `close`.

    The stream is cut into chunks, which take turns in the pool's slots. On a disk a region is one
    file and chunks are written at their offsets. Elsewhere each chunk is a file: uploads then run
    side by side, can be retried whole, have no limit on their total, and leave nothing to abort.
    """

    def __init__(self, folder: Place, rank: int, pool: Pool, reuse: Reuse | None) -> None:
        self._folder = folder
        self._rank = rank
        self._pool = pool
        self._reuse = reuse
        threads = _LOCAL_THREADS if folder.is_local else staging.UPLOADS
        self._crew = Crew("write", threads, folder.watch)
        self._doing = f"writing to {folder}"
        self._tasks: list[Task[Any]] = []
        self._in_slots: deque[Task[Any]] = deque()
        self._chunks = 0
        self._files: list[Place] = []
        self._drafts: dict[str, Draft] = {}
        self._drafts_lock = threading.Lock()
        self._regions: list[Region] = []
        self._held: list[tuple[Any, ...]] = []
        self._unsummed: list[tuple[Region, int, memoryview]] = []
        self._extents: dict[int, tuple[int, int]] = {}

    def stage(self, items: Sequence[Item]) -> None:
        """Return once the last byte is copied. After that the items' tensors may change."""
        # Linked files bring their checksums along, so with reuse the block size must not change.
        block = self._block = self._pool.block_size if self._reuse else self._pool.block_for(items)
        # Small leaves lie together, so that a reader of many of them needs few blocks.
        items = sorted(items, key=lambda item: (item.nbytes >= 1024) + (item.nbytes >= block))
        self._regions = self._reuse.arrange(items) if self._reuse else [Region(items)]
        sizes = [region.size(block) for region in self._regions]
        fresh = [n for n, region in zip(sizes, self._regions, strict=True) if not region.linked]
        self._buffer, self._chunk = self._pool.reserve(
            sum(fresh), len(fresh), local=self._folder.is_local
        )
        chunks = sum(-(-size // self._chunk) for size in fresh)
        self._all_fits = chunks <= self._buffer.size // self._chunk
        devices = buffers.cuda_devices(
            part for item in items if isinstance(part := item.parts[0], torch.Tensor)
        )
        start = 0
        with self._pool.copying_from(devices) as streams:
            for region, size in zip(self._regions, sizes, strict=True):
                offset = start
                for item in region.items:
                    self._extents[item.node] = (offset, item.nbytes)
                    offset += item.nbytes + -item.nbytes % ALIGNMENT
                if region.linked:
                    self._link(region)
                else:
                    self._copy(region, size, start + size - offset, streams)
                region.items = ()
                start += size

    def _next_file(self) -> Place:
        self._files.append(self._folder / catalog.shard_name(self._rank, len(self._files)))
        return self._files[-1]

    def _link(self, region: Region) -> None:
        old, region.files = region.files, [(self._next_file(), n) for _, n in region.files]
        for (source, _), (target, _) in zip(old, region.files, strict=True):
            self._tasks.append(self._crew.submit(source.duplicate, target))

    def _copy(self, region: Region, size: int, padding: int, streams: Sequence[Any]) -> None:
        """Fill one slot after another, and hand each to a thread when it is full."""
        if self._folder.is_local:
            region.files.append((self._next_file(), size))
        region.checksums = [0] * -(-size // self._block)
        parts = staging.batched(region.items) if streams else staging.padded_parts(region.items)
        buffer, chunk = self._buffer, self._chunk
        at = slot = 0
        for part in (p for group in (parts, [bytes(padding)]) for p in group):
            done, length = 0, len(part) if isinstance(part, bytes) else part.nbytes
            while done < length:
                used = at % chunk
                if not used:
                    slot = self._free_slot()
                count = min(length - done, chunk - used)
                if isinstance(part, bytes):
                    buffer.view[slot + used : slot + used + count] = part[done : done + count]
                else:
                    buffer.take(slot + used, part, done, done + count)
                done += count
                at += count
                if used + count == chunk or at == size:
                    data = buffer.view[slot : slot + used + count]
                    self._hand_over(region, at - len(data), data, streams)

    def _free_slot(self) -> int:
        slots = self._buffer.size // self._chunk
        if len(self._in_slots) == slots:
            self._crew.result(self._in_slots.popleft(), self._doing)
        self._folder.watch.tick()
        self._chunks += 1
        return (self._chunks - 1) % slots * self._chunk

    def _hand_over(self, region: Region, at: int, data: memoryview, streams: Sequence[Any]) -> None:
        if not self._folder.is_local:
            region.files.append((self._next_file(), len(data)))
        copied = [stream.record_event() for stream in streams]
        self._held.append((region, region.files[-1], at, data, copied))
        # With room for everything, what would compete with the copying can wait for its end.
        if self._all_fits:
            self._unsummed.append((region, at, data))
        if streams or not self._all_fits:
            self.flush()

    def flush(self) -> None:
        """Begin to write what has been copied."""
        for chunk in self._held:
            self._in_slots.append(self._crew.submit(self._write, *chunk))
        self._held.clear()

    def _write(
        self, region: Region, file: tuple[Place, int], at: int, data: memoryview, copied: list[Any]
    ) -> None:
        for event in copied:
            event.synchronize()
        if self._folder.is_local:
            self._draft(*file).write_at(data, at)
        else:
            file[0].write(data)
        if not self._all_fits:
            self._sum(region, at, data)

    def _sum(self, region: Region, at: int, data: memoryview) -> None:
        block = self._block
        for start in range(0, len(data), block):
            region.checksums[(at + start) // block] = records.checksum(data[start : start + block])

    def _draft(self, place: Place, size: int) -> Draft:
        with self._drafts_lock:
            if place.name not in self._drafts:
                self._drafts[place.name] = place.draft(size)
            return self._drafts[place.name]

    def finish(self) -> Shard:
        """Wait for the data, add the index, and make it all durable."""
        while self._unsummed:
            self._sum(*self._unsummed.pop())
            self._folder.watch.tick()
        for task in (*self._tasks, *self._in_slots):
            self._crew.result(task, self._doing)
        checksums = [number for region in self._regions for number in region.checksums]
        index = records.encode_index(Index(self._block, checksums, self._extents))
        sizes = [size for region in self._regions for _, size in region.files]
        if self._folder.is_local:
            self._crew.map(
                lambda end: self._draft(self._files[-1], end).write_at(index, end),
                sizes[-1:],
                self._doing,
            )
            self._crew.map(lambda draft: draft.publish(), self._drafts.values(), self._doing)
            self._drafts.clear()
            sizes[-1] += len(index)
        else:
            self._next_file().write(index)
            sizes.append(len(index))
        return Shard(tuple(sizes), len(index), records.checksum(index))

    def committed(self) -> None:
        if self._reuse:
            self._reuse.committed(self._regions)

    def close(self) -> None:
        """Stop writing. Nothing of this writer's touches the pool or the storage afterwards."""
        self._crew.settle((*self._tasks, *self._in_slots))
        self._crew.close()
        if self._crew.stalled:
            self._pool.release()
        for draft in list(self._drafts.values()):
            draft.discard()
        self._drafts.clear()
        self._tasks.clear()
        self._in_slots.clear()
        self._held.clear()
        self._unsummed.clear()
        vars(self).pop("_buffer", None)  # An error's traceback may keep this writer for long.

    def withdraw(self) -> None:
        """Remove this rank's files from an attempt that is known not to commit.

        The coordinator does so too, but cannot see them if the root turns out not to be shared.
        """
        if self._folder.is_local and not self._crew.stalled:
            with contextlib.suppress(CheckpointError):
                for file in self._files:
                    file.remove()
                self._folder.remove_folder()
