"""The second part of the pause: copy this rank's share into the pool, for the writer to take."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from shardkeep.common import devices, signals
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import Checkpoint, WriteBatch
from shardkeep.common.threads import note_progress
from shardkeep.errors import log
from shardkeep.saving.overlap import Overlap
from shardkeep.shard_io.write import arrangement, copy_chunks
from shardkeep.shard_io.write.arrangement import Group
from shardkeep.shard_io.write.chunk_queue import ChunkQueue, ShardHeader
from shardkeep.shard_io.write.deferred_copy import DeferredCopy
from shardkeep.shard_io.write.pool import StagingPool
from shardkeep.shard_io.write.reuse import Reuse
from shardkeep.state import size_estimate


class Stager:
    """Owns what staging keeps from save to save: the pool, `Reuse` and `Overlap`."""

    def __init__(
        self,
        pool: StagingPool,
        reuse: Reuse | None,
        overlap: Overlap | None,
        deadline: Deadline,
        *,
        for_disk: bool,
    ) -> None:
        self.pool, self.reuse, self._overlap = pool, reuse, overlap
        self._deadline, self._for_disk = deadline, for_disk

    def warm_up(self, state: Any, saved_bytes: int, world_size: int) -> None:
        """Get the pool ready for the first save. `saved_bytes` is this state's size, if known."""
        if self.pool.is_allocated:
            return
        try:
            needs_walk = devices.in_use() or not saved_bytes  # For the devices, or for the size.
            estimate = size_estimate.of(state if needs_walk else {})
            share = (saved_bytes or estimate.nbytes) // world_size
            on_devices = devices.asynchronous(estimate.devices)
            self.pool.warm_up(share, on_devices, self._deadline, for_disk=self._for_disk)
        except Exception as error:
            # This only saves time. If the state or the memory is at fault, the first save says so.
            if signals.is_interrupt(error):
                raise
            log.debug("The staging pool was not warmed up.", exc_info=True)

    def stage(self, batch: WriteBatch, chunks: ChunkQueue, future: Future[Checkpoint]) -> None:
        """Copy the batch, chunk by chunk. Once this has returned, the tensors may change.

        Under `overlap`, the optimizers' tensors may change only after `Overlap.wait`.
        """
        pool = self.pool
        overlap = self._overlap if self._overlap and self._overlap.begin_save(future) else None
        arranged = self._arrange(batch, chunks)
        fresh = [region for region in arranged.regions if not region.is_linked]
        slots = pool.reserve(sum(it.size for it in fresh), len(fresh), for_disk=self._for_disk)
        async_devices = devices.asynchronous(batch.devices)
        for device in async_devices:
            pool.pin_for(device, self._deadline)
        # Writing beside the copy lengthens the pause, unless a device copies or cores are idle.
        overlaps_copy = bool(async_devices) or pool.cores > 2
        chunks.put(
            ShardHeader(
                arranged, slots.size, slots.how_many(), overlaps_copy, batch.unsaved_buffers
            )
        )
        deferred = None
        if overlap and slots.can_hold(it.size for it in fresh):
            deferred = DeferredCopy(batch, slots.buffer, self._deadline)
        try:
            copied: Iterable[memoryview] = copy_chunks.chunks(
                batch, fresh, slots, async_devices, chunks.wait_for_slot, deferred
            )
            if overlap and deferred and deferred.is_deferred.any():
                # The chunks have holes for the deferred items, so the writer must wait for those.
                copied = list(copied)
                chunks.hold_until(overlap.start(deferred))
            for chunk in copied:
                chunks.put(chunk)
                note_progress(self._deadline)
                signals.deliver()
        finally:
            # After a failure, copies that are still queued must not land in a later save's chunks.
            devices.Marker(async_devices).wait()

    def _arrange(self, batch: WriteBatch, chunks: ChunkQueue) -> arrangement.Arrangement:
        """Give each item its offset in the shard."""
        if self.reuse:  # Linked files bring their checksums, so the block size must not change.
            block_size = self.pool.block_size
        else:
            block_size = self.pool.block_for(int(batch.sizes.sum()), len(batch.sizes))
        sections = arrangement.sections_of(batch)
        order = arrangement.small_first(batch.sizes, sections, block_size)
        groups = [Group(order)]
        if self.reuse:
            groups = self.reuse.groups(batch, sections, order, chunks.limits.optional_call)
        return arrangement.arrange(batch, sections, groups, block_size)
