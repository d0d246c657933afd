"""What rank 0's end of a channel and the other ranks' ends have in common.

What rank 0 needs from all ranks, they append to a key, a log, which it polls. They are woken by its
message (`connections.py`). A waiting rank reads the other end's heartbeat about once a second.
"""

from __future__ import annotations

import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.comm.connections import Connections
from shardkeep.coordinator.comm.heartbeats import HeartbeatSender

# The handshake. Keys outlive a torchrun restart, so nothing under these fixed names can be trusted.
# Each rank offers a fresh nonce, and believes only the key prefix that comes back under that nonce.
HELLOS = "shardkeep/hellos"
HELLO_COUNT = "shardkeep/hello-count"
HELLO_REPLY = "shardkeep/echo/{nonce}"
MAIN = "main"
"""The stream whose first round includes the handshake."""

# The logs, which lie under the stream's prefix.
REPORTS = "reports"
"""This round's. There is one log for each `RANKS_IN_A_LOG`, so that a poll reads little."""
BEATS = "beats"
"""The latest heartbeats. Rank 0 clears this log as it reads it."""
DEPARTURES = "departures"
"""The heartbeats that announce that a rank is leaving. This log is never cleared."""

UNLINKED = "unlinked"
"""Is set once a link has failed to pass an answer on. From then on, no answer spreads."""

RANKS_IN_A_LOG = 32
SHORT_BYTES = 4 << 10
"""A longer report or answer has a key of its own."""
REPORT_HEADER = struct.Struct("<2I")
"""The rank, and the length of its report. That is 0 for a long one."""
_LEAST_COMPRESSED_BYTES = 512


class Delivery(NamedTuple):
    """Where a rank finds its answer, if that is too long for the rank's own key."""

    number: int
    """Of the answer, among the round's. The Store has each one once."""
    size: int
    checksum: int
    parent: int | None
    """The rank that passes it on to this one. None if this rank takes it from the Store."""
    children: Sequence[int]


def compress(data: bytes) -> bytes:
    """Long reports and answers mostly repeat themselves, with a few numbers for each tensor."""
    if len(data) >= _LEAST_COMPRESSED_BYTES and len(short := zlib.compress(data, 1)) < len(data):
        return b"z" + short
    return b"-" + data


def decompress(data: bytes) -> bytes:
    return zlib.decompress(data[1:]) if data.startswith(b"z") else data[1:]


def parse_log(log: bytes | None) -> dict[int, bytes]:
    """What each rank has last appended."""
    pairs = (line.partition(b":") for line in (log or b"").splitlines())
    return {int(rank): text for rank, _, text in pairs}


class Endpoint(ABC):
    """One rank's end of one channel or subchannel, whose keys and messages are its *stream*."""

    def __init__(self, connections: Connections, stream: str, deadline: Deadline) -> None:
        self.connections, self.stream, self.deadline = connections, stream, deadline
        self.client, self.rank, self.size = connections.client, connections.rank, connections.size
        self.open_rounds = 0
        self.completed_rounds = 0
        self._round = 0
        self._heartbeat: HeartbeatSender | None = None

    @property
    @abstractmethod
    def is_pulsing(self) -> bool: ...

    @abstractmethod
    def send_beat(self, beat: bytes) -> None: ...

    @abstractmethod
    def _clean_up(self) -> None:
        """See to it that this end's keys are deleted."""

    def start(self) -> None:
        self._heartbeat = HeartbeatSender(self)

    def key(self, *parts: object) -> str:
        return self.connections.key(self.stream, *parts)

    def key_of_round(self, *parts: object) -> str:
        """A key that is new after each round."""
        return self.key(self._round, *parts)

    def mark_leaving(self) -> None:
        self.connections.mark_leaving()
        if self._heartbeat:
            self._heartbeat.wake()

    def abandon(self) -> None:
        """Tell the other end that this one takes part in no further round."""
        if self._heartbeat:
            self._heartbeat.stop()

    def close(self) -> None:
        heartbeat, self._heartbeat = self._heartbeat, None
        if heartbeat:
            heartbeat.stop()
            heartbeat.join()
            self._clean_up()
