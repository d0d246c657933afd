"""Failures of a fast commit that ranks report as data, because rank 0 can explain them better."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep.coordinator.comm import peer_links
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.errors import CheckpointError, StorageError
from shardkeep.local_tier.node import SAVES_HELD, Node
from shardkeep.local_tier.replicate import LinkError
from shardkeep.local_tier.topology import Topology
from shardkeep.shard_io.catalog.marks import NO_ROOM


class Problem(NamedTuple):
    text: str
    errno: int | None = None
    free_bytes: int = 0
    peer: int | None = None
    """The rank at the other end of a link that has failed."""

    @classmethod
    def of(cls, error: CheckpointError, node: Node) -> Problem:
        if isinstance(error, LinkError):
            return cls(error.why, peer=error.peer)
        number = getattr(error, "errno", None)
        text = getattr(error, "strerror", None) or str(error)
        return cls(text, number, node.free_bytes() if number in NO_ROOM else 0)


def explain(
    problems: Sequence[Problem | None],
    channel: Channel,
    topology: Topology,
    shard_sizes: Sequence[int],
) -> StorageError | None:
    """The error for the most likely cause among the ranks' problems. Links fail in its wake."""
    reported = [(rank, problem) for rank, problem in enumerate(problems) if problem]
    if not reported:
        return None
    rank, cause = min(
        reported, key=lambda it: (it[1].peer is not None, it[1].text in peer_links.CONSEQUENCES)
    )
    if cause.peer is not None:
        ends = channel.name(sorted((rank, cause.peer)))
        return StorageError(f"The link between {ends} failed: {cause.text}. {peer_links.ADVICE}")
    if cause.errno not in NO_ROOM:
        text = f"On {channel.name([rank])}, a copy between nodes failed: {cause.text}"
        return StorageError(cause.errno or errno.EIO, text)
    node = topology.node_of[rank]
    held = sum(shard_sizes[it] for it in topology.held_by(node))
    return StorageError(
        cause.errno,
        f"`local` ({topology.names[node]}) is full, with {cause.free_bytes:,} bytes free. This "
        f"job needs {SAVES_HELD * held:,} bytes there, for {SAVES_HELD} saves of {held:,}. No "
        "earlier save is lost. Free some room, see `shardkeep ls` for what dead jobs have left, "
        "or choose another directory.",
    )
