"""Keeps the ranks of a restore from each reading the same shard indexes from the storage.

Replicated tensors are written by many ranks, so every rank needs nearly every index.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from shardkeep.common.schema import Source
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.comm.sharing import SharedRecords
from shardkeep.restoring.sources import CheckpointSource, RenamedSource
from shardkeep.shard_io.read.shard_reader import ShardReader
from shardkeep.state.restore.match import Match

_WANT = Round[bytes, bytes]("want")
"""From the indexes that each rank wants, to those that several do."""
_POST = Round[Sequence[int], bytes]("post")
"""From the indexes that each rank has posted, to all of them."""


def are_shared(channel: Channel) -> bool:
    """For two ranks the rounds would cost more than they save."""
    return channel.size > 2


def share_for_values(channel: Channel, source: Source) -> None:
    """Collective, before the match, which reads the plain values."""
    assert isinstance(source, CheckpointSource)
    rank = channel.rank if source.manifest.world_size == channel.size else None
    _share(channel, source.reader, functools.partial(source.reader.writers_of_values, rank))


def share_for_tensors(channel: Channel, source: Source, matched: Match) -> None:
    """Collective, before the tensors are read."""
    assert isinstance(source, CheckpointSource)
    _share(channel, source.reader, functools.partial(_writers_of_tensors, source.reader, matched))


def _writers_of_tensors(reader: ShardReader, matched: Match) -> set[int]:
    source, bulk = matched.tree.source, list(matched.targets.bulk)
    while isinstance(source, RenamedSource):
        bulk = source.as_saved(bulk)
        source = source.inner
    reads = [read for read in matched.targets.reads if type(read.handle) is tuple]
    return reader.writers_of(reads, bulk)


def _share(channel: Channel, reader: ShardReader, find_writers: Callable[[], set[int]]) -> None:
    """An index that only one rank wants, or that is damaged, is left to whoever needs it."""
    with channel.round(_WANT) as wanting:
        wanted = reader.unopened(find_writers())
        if reports := wanting.gather(_to_runs(wanted)):
            counts = np.bincount(np.concatenate([_from_runs(report) for report in reports]))
            wanting.broadcast(_to_runs(np.flatnonzero(counts > 1).tolist()))
    if not (popular := _from_runs(wanting.answer).tolist()):
        return
    with SharedRecords(channel) as shared:
        with channel.round(_POST) as posting:
            own = reader.intact_indexes(popular[channel.rank :: channel.size])
            shared.post(own)
            if posted := posting.gather(list(own)):
                posting.broadcast(_to_runs([rank for ranks in posted for rank in ranks]))
        with channel.all_or_none("receive"):
            available = set(_from_runs(posting.answer).tolist())
            for rank, index in shared.fetch(sorted(available.intersection(wanted))).items():
                reader.adopt(rank, index)


def _to_runs(numbers: Collection[int]) -> bytes:
    """Run-length encode a set of numbers. A rank mostly wants its neighbours, or everything."""
    order = np.array(sorted(numbers), dtype="<i4")
    starts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
    return np.stack([order[starts], np.diff(starts, append=len(order))], 1).astype("<i4").tobytes()


def _from_runs(data: bytes) -> Any:
    runs = np.frombuffer(data, "<i4").reshape(-1, 2)
    return np.concatenate([np.empty(0, int), *(np.arange(at, at + n) for at, n in runs.tolist())])
