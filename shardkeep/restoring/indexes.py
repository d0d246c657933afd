"""Keeps the ranks of a restore from each reading the same shards' indexes from the storage.

Replicas are written by many ranks, so every rank needs nearly every index to restore them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from shardkeep.coordinator.comm import sharing
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.restoring.sources import CheckpointSource, RenamedSource
from shardkeep.shard_io.read.shard_reader import ShardReader
from shardkeep.state.restore.match import Match


def are_shared(channel: Channel) -> bool:
    """For two ranks the rounds would cost more than they save."""
    return channel.size > 2


def share_for_values(channel: Channel, opened: Callable[[], CheckpointSource]) -> None:
    """Before the match, which reads plain values. `opened` is first called inside a round."""

    def wanted(reader: ShardReader) -> set[int]:
        is_same_size = reader.manifest.world_size == channel.size
        return reader.writers_of_values(channel.rank if is_same_size else None)

    _share(channel, lambda: opened().reader, wanted)


def share_for_tensors(channel: Channel, opened: CheckpointSource, mine: Match) -> None:
    def wanted(reader: ShardReader) -> set[int]:
        source, bulk = mine.tree.source, list(mine.targets.bulk)
        while isinstance(source, RenamedSource):
            bulk = source.as_saved(bulk)
            source = source.inner
        reads = [read for read in mine.targets.reads if type(read.handle) is tuple]
        return reader.writers_of(reads, bulk)

    _share(channel, lambda: opened.reader, wanted)


def _share(
    channel: Channel,
    reader: Callable[[], ShardReader],
    wanted: Callable[[ShardReader], Collection[int]],
) -> None:
    sharing.share(
        channel,
        lambda: reader().unopened(wanted(reader())),
        lambda ranks: reader().intact_indexes(ranks),
        lambda rank, index: reader().adopt(rank, index),
    )
