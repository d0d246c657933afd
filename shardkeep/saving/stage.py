"""The second part of the pause: copy this rank's share into the pool, for the writer to take."""

from __future__ import annotations

import contextlib
import time

from shardkeep.common import devices, signals
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import WriteBatch
from shardkeep.common.threads import note_progress
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator.commit import WriteResult
from shardkeep.shard_io.write import arrangement, stager
from shardkeep.shard_io.write.arrangement import Group
from shardkeep.shard_io.write.chunk_queue import ChunkQueue, ShardHeader
from shardkeep.shard_io.write.pool import StagingPool
from shardkeep.shard_io.write.reuse import Reuse
from shardkeep.shard_io.write.shard_writer import ShardWriter, WrittenShard
from shardkeep.shard_io.write.sinks import Sink


class Stager:
    """Owns what staging keeps from save to save: the pool, and what `reuse_unchanged` has seen."""

    def __init__(
        self, pool: StagingPool, reuse: Reuse | None, deadline: Deadline, *, for_disk: bool
    ) -> None:
        self.pool, self.reuse = pool, reuse
        self._deadline, self._for_disk = deadline, for_disk

    def stage(self, batch: WriteBatch, chunks: ChunkQueue) -> None:
        """Copy the batch, chunk by chunk. Once this has returned, the tensors may change."""
        pool = self.pool
        arranged = self._arrange(batch, chunks)
        fresh = [region for region in arranged.regions if not region.is_linked]
        slots = pool.reserve(sum(it.size for it in fresh), len(fresh), local=self._for_disk)
        async_devices = devices.with_queues(batch.devices)
        for device in async_devices:
            slots.buffer.pin_for(device)
        overlaps = bool(async_devices) or pool.cores > 2
        chunks.put(ShardHeader(arranged, slots.size, slots.how_many(), overlaps, batch.unsaved))
        try:
            for chunk in stager.chunks(batch, fresh, slots, async_devices, chunks.wait_for_slot):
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
        order = arrangement.small_first(batch.sizes, block_size)
        groups = [Group(order)]
        if self.reuse:
            groups = self.reuse.groups(batch, order, chunks.limits.optional_call)
        return arrangement.arrange(batch.entries, batch.sizes, groups, block_size)


class StagedShard:
    """The commit's `Participant` for a save: it writes the chunks that `Stager.stage` sends."""

    written: WrittenShard
    """Set by `finish`."""

    def __init__(
        self, rank: int, sink: Sink, chunks: ChunkQueue, stager: Stager, timer: PhaseTimer
    ) -> None:
        self._rank, self._sink, self._chunks, self._timer = rank, sink, chunks, timer
        self._reuse = stager.reuse
        self._writer = ShardWriter(sink, chunks, stager.pool)
        self._write_phase = contextlib.ExitStack()
        self._began = 0.0

    def start(self) -> None:
        self._began = time.monotonic()
        self._write_phase.enter_context(self._timer.phase("write"))
        self._writer.start()

    def finish(self) -> WriteResult:
        self.written = self._writer.finish()
        self._write_phase.close()
        # The writer ran beside the copy. That time counts as writing only where the copy waited.
        timer, chunks = self._timer, self._chunks
        overlap = max(0.0, chunks.ended_at - self._began - chunks.waited)
        timer.add("write", -min(overlap, timer.seconds["write"]))
        timer.add("copy", -chunks.waited)
        stats = RankStats(
            nbytes=sum(self.written.shard.file_sizes),
            walking=timer.seconds["walk"],
            copying=timer.seconds["copy"],
            writing=timer.seconds["write"],
        )
        damaged = self._reuse.damaged if self._reuse else ()
        return WriteResult({self._rank: self.written.shard}, stats, damaged)

    def close(self) -> None:
        self._write_phase.close()
        self._writer.close()

    def withdraw(self) -> None:
        self._sink.withdraw()
