"""The first phase of a save's commit, in the save's thread: write the staged chunks."""

from __future__ import annotations

import contextlib
import time

from shardkeep.common.timings import RankStats
from shardkeep.coordinator.commit import WriteResult
from shardkeep.coordinator.divergence import mask_of
from shardkeep.saving.prepare import PreparedSave
from shardkeep.saving.stage import Stager
from shardkeep.shard_io.write.chunk_queue import ChunkQueue
from shardkeep.shard_io.write.shard_writer import ShardWriter, WrittenShard
from shardkeep.shard_io.write.sinks import Sink


class StagedShard:
    """The commit's `Participant` for a save: it writes the chunks that `Stager.stage` sends."""

    written: WrittenShard
    """Set by `finish`. Its `non_finite` has only the entries that count towards divergence."""

    def __init__(
        self, rank: int, sink: Sink, chunks: ChunkQueue, stager: Stager, save: PreparedSave
    ) -> None:
        self._rank, self._sink, self._chunks, self._timer = rank, sink, chunks, save.timer
        self._reuse, self._save = stager.reuse, save
        self._writer = ShardWriter(sink, chunks, stager.pool)
        self._write_phase = contextlib.ExitStack()
        self._began = 0.0

    def start(self) -> None:
        self._began = time.monotonic()
        self._write_phase.enter_context(self._timer.phase("write"))
        self._writer.start(self._save.watchlist)

    def finish(self) -> WriteResult:
        written = self._writer.finish()
        self.written = written._replace(non_finite=self._save.trained_among(written.non_finite))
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
        return WriteResult(
            {self._rank: self.written.shard}, stats, damaged, mask_of(self.written.non_finite)
        )

    def close(self) -> None:
        self._write_phase.close()
        self._writer.close()

    def withdraw(self) -> None:
        self._sink.withdraw()
