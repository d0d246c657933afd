"""What `doctor --local` tries on one rank: its node's directory, its links, and fast saves."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.cli import terminal
from shardkeep.cli.checkup import MIB, ROUNDS, Checkup
from shardkeep.common.machine import machine
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.coordinator.comm import peer_links
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import CheckpointError, StorageError
from shardkeep.local_tier.node import SAVES_HELD, Node
from shardkeep.local_tier.topology import Topology, discover_topology
from shardkeep.shard_io import catalog
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.storage.local import LocalPath

Row = dict[str, Any]

_CHUNK_BYTES = 4 * MIB
_SHARES = 2 * SAVES_HELD
"""A node holds its own share of each save, and its partner's."""
_WARM_UP = 2
"""Fast saves before one can write over the files of another."""

_ROOM = Round[tuple[str, int], Sequence[Row]]("room")
_LINKS = Round[dict[int, str], None]("links")


class TierCheckup:
    """Every rank makes the same calls. The seconds go to the `facts` of `checkup`."""

    def __init__(self, channel: Channel, checkup: Checkup, node: Node, mebibytes: int) -> None:
        self._channel, self._checkup, self._node = channel, checkup, node
        self._nbytes = mebibytes * MIB
        self.nodes: list[Row] = []

    def measure_hardware(self) -> None:
        """Find the nodes and their room, and time a write there and an exchange with no checks."""
        channel, node = self._channel, self._node
        topology = discover_topology(channel, node)
        with channel.round(_ROOM) as describing:
            if reports := describing.gather((machine(), node.free_bytes())):
                describing.broadcast(_describe(topology, reports))
        self.nodes = list(describing.answer)
        self._check_room(topology)
        chunk = Buffer(_CHUNK_BYTES)
        chunk.tensor.fill_(1)
        with contextlib.closing(peer_links.PeerLinks(channel)) as peers:
            for _ in range(ROUNDS):
                self._checkup.together("local_write", lambda: self._write(chunk))
                self._exchange(topology, peers, chunk)

    def _check_room(self, topology: Topology) -> None:
        for number, row in enumerate(self.nodes):
            needed = SAVES_HELD * len(topology.held_by(number)) * self._nbytes
            if row["free_bytes"] < needed:
                raise StorageError(
                    errno.ENOSPC,
                    f"`local` ({row['name']}) has {row['free_bytes']:,} bytes free, and a state of "
                    f"this size needs {needed:,}. See `shardkeep ls` for what dead jobs have left "
                    "there, choose another directory, or pass a smaller --size.",
                )

    def _chunks(self, buffer: Buffer) -> Iterator[tuple[int, memoryview]]:
        for at in range(0, self._nbytes, _CHUNK_BYTES):
            yield at, buffer.view[: self._nbytes - at]

    def _write(self, chunk: Buffer) -> None:
        """Over the last round's file, as a fast save would. As a spare, `clean` knows it."""
        file = self._node.spare_for(catalog.shard_name(self._channel.rank, 0))
        assert isinstance(file, LocalPath)
        with file.open_atomic_over(file, self._nbytes) as writer:
            for at, data in self._chunks(chunk):
                writer.write_at(data, at)

    def _exchange(self, topology: Topology, peers: peer_links.PeerLinks, chunk: Buffer) -> None:
        """Over the links that the second copies take."""
        channel = self._channel
        if (receiver := topology.receivers.get(channel.rank)) is None:
            self._checkup.facts["exchange"] = 0.0
            return
        senders = [rank for rank, to in topology.receivers.items() if to == channel.rank]

        def send() -> None:
            for at, data in self._chunks(chunk):
                peers.send([receiver], data, at // _CHUNK_BYTES)

        def receive(sender: int) -> None:
            for at, room in self._chunks(Buffer(_CHUNK_BYTES)):
                peers.receive(sender, room, at // _CHUNK_BYTES)

        def move() -> None:
            moves = [send, *(functools.partial(receive, sender) for sender in senders)]
            with DaemonThreadPool("doctor", len(moves), channel.deadline) as workers:
                workers.map(lambda it: it(), moves, "trying the links between nodes")

        connect = functools.partial(peers.connect, [receiver, *senders])
        for step in (connect, functools.partial(self._checkup.timed, "exchange", move)):
            with channel.round(_LINKS) as trying:
                step()
                for rank, failures in enumerate(trying.gather(peers.failures)):
                    for peer, why in failures.items():
                        between = channel.name(sorted((rank, peer)))
                        raise StorageError(
                            f"The link between {between} failed: {why}. {peer_links.ADVICE}"
                        )

    def save_and_restore(self, checkpointer: Checkpointer) -> None:
        state = self._checkup.state()
        for step in range(_WARM_UP + ROUNDS):

            def save(step: int = step) -> None:
                checkpointer.save(step, state, durable=False).result()

            self._checkup.timed("safe", save)
            checkpointer.wait()
            self._channel.barrier("ready")
        self._checkup.restore(state, lambda: checkpointer.resume(state))

    def remove(self) -> None:
        """All but the node's token, which a job that is starting may have read."""
        with contextlib.suppress(CheckpointError):
            for attempt in self._node.attempts():
                self._node.remove(attempt)
            self._node.leave()


def _describe(topology: Topology, reports: Sequence[tuple[str, int]]) -> list[Row]:
    machines, free = zip(*(reports[ranks[0]] for ranks in topology.members), strict=True)
    return [
        {
            "name": topology.names[node],
            "ranks": topology.members[node],
            "partner": None if partner == node else partner,
            "partner_is_on_same_machine": partner != node and machines[partner] == machines[node],
            "free_bytes": free[node],
        }
        for node, partner in enumerate(topology.partners)
    ]


def print_nodes(nodes: Sequence[Row]) -> None:
    rows = [
        (
            number,
            terminal.spans(it["ranks"]),
            "-" if it["partner"] is None else it["partner"],
            terminal.size(it["free_bytes"]),
            terminal.size(it["free_bytes"] / _SHARES),
            it["name"],
        )
        for number, it in enumerate(nodes)
    ]
    header = ("NODE", "RANKS", "COPY ON", "FREE", "FITS A SHARE OF", "LOCAL")
    terminal.table([header, *rows], right=range(5))


def notes(nodes: Sequence[Row]) -> Iterator[str]:
    """Which losses a fast save would not survive."""
    if len(nodes) == 1:
        yield (
            "There is one node, so a fast save has no second copy. To try the links, run this "
            "under torchrun on several machines."
        )
    if near := [number for number, it in enumerate(nodes) if it["partner_is_on_same_machine"]]:
        yield (
            f"The second copy of node {terminal.spans(near)} is on the same machine, so a fast "
            "save would not survive the loss of that machine."
        )
