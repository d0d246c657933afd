"""What rank 0's end of a channel and the other ranks' ends have in common.

A waiting rank blocks on a Store key of its own, on a connection that does nothing else. So it is
woken at once, and can end the wait by setting that key itself. Meanwhile it reads the other end's
heartbeat about once a second. What rank 0 needs from all ranks, they append to one key, a log.
"""

from __future__ import annotations

import contextlib
import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.common.threads import Task, note_progress
from shardkeep.coordinator.comm import store_client
from shardkeep.coordinator.comm.heartbeats import (
    HeartbeatMonitor,
    HeartbeatSender,
    beat_interval,
)
from shardkeep.coordinator.comm.store_client import StoreClient
from shardkeep.errors import RankLostError

T = TypeVar("T")

FOR_EVER = datetime.timedelta(days=24)
"""The Store logs each wait that runs out, and counts its milliseconds in 31 bits."""

# The handshake. Keys outlive a torchrun restart, so nothing under these fixed names can be trusted.
# Each rank offers a fresh nonce, and believes only the key prefix that comes back under that nonce.
HELLOS = "shardkeep/hellos"
HELLO_COUNT = "shardkeep/hello-count"
HELLO_WAKE = "shardkeep/knock"
HELLO_REPLY = "shardkeep/echo/{nonce}"

# The logs, which lie under the channel's prefix.
REPORTED = "reported"
"""The ranks that have reported in this round."""
READ = "read"
"""The ranks that have read the last answer."""
BEATS = "beats"
"""The latest heartbeats. Rank 0 clears this log as it reads it."""
DEPARTURES = "departures"
"""The heartbeats that announce that a rank is leaving. This log is never cleared."""

SCATTERED = b"\x00"
"""Begins an answer that only counts the ranks' own answers. No real answer begins with it."""

_UNBLOCK_SECONDS = 1.0


def parse_log(log: bytes | None) -> dict[int, bytes]:
    """What each rank has last appended."""
    pairs = (line.partition(b":") for line in (log or b"").splitlines())
    return {int(rank): text for rank, _, text in pairs}


class Endpoint(ABC):
    """One rank's end of one channel. A channel and its subchannels share `client`."""

    def __init__(self, client: StoreClient, rank: int, size: int, deadline: Deadline) -> None:
        self.client = client
        self.rank, self.size, self.deadline = rank, size, deadline
        self.open_rounds = 0
        self.is_leaving = False
        self._prefix = ""
        self._round = 0
        self._needs_handshake = False
        self._heartbeat: HeartbeatSender | None = None
        self._blocking_client = client.clone()
        self._blocked: tuple[Task[Any], str] | None = None
        """The blocking call under way, and the key that ends it."""

    @abstractmethod
    def open(self, prefix: str | None, monitor: HeartbeatMonitor) -> None:
        """Start the heartbeat. With no `prefix`, a handshake in the first round settles one."""

    @abstractmethod
    def _leave(self) -> int:
        """Count this rank as having left, and return how many have."""

    def key(self, *parts: object) -> str:
        return "/".join(map(str, (self._prefix, *parts)))

    def key_of_round(self, *parts: object) -> str:
        """A key that is new after each round."""
        return self.key(self._round, *parts)

    def _leader_wake_key(self) -> str:
        is_handshake = self._needs_handshake and self._round == 1
        return HELLO_WAKE if is_handshake else self.key_of_round(0)

    def mark_leaving(self) -> None:
        self.is_leaving = True
        for client in (self.client, self._blocking_client):
            client.mark_leaving(TIMEOUT_WHEN_LEAVING)

    def abandon(self) -> None:
        """Tell the other end that this one takes part in no further round."""
        if self._heartbeat:
            self._heartbeat.stop()

    def _block(self, key: str, call: Callable[[Any], T], poll: Callable[[float], bool]) -> T:
        """Make a Store call that blocks until `key` is set.

        `poll` is called with the time about once a second. It raises to give up, and returns True
        once the call has nothing left to wait for.
        """
        now, interval = self.deadline.clock.now, beat_interval(self.deadline)
        task, polled_at = self._blocking_client.begin(call), now()
        self._blocked = task, key
        while not task.wait(self.deadline.interval):
            if self.rank == 0:  # Its wait for others has a deadline, so they should wait for it.
                note_progress(self.deadline)
            if now() - polled_at >= 0.9 * interval:
                polled_at = now()
                if poll(polled_at):
                    break
        result = self._blocking_client.result(task)
        self._blocked = None
        return result

    def _unblock(self) -> None:
        """End a blocking call that was given up on."""
        if self._blocked and not self._blocked[0].is_done:
            task, key = self._blocked
            try:
                with contextlib.suppress(RankLostError):
                    self.client.set(key)
                    task.wait(_UNBLOCK_SECONDS)
            finally:
                if not task.is_done:
                    self._blocking_client.give_up()
        self._blocked = None

    def close(self) -> None:
        with contextlib.closing(self._blocking_client):
            heartbeat, self._heartbeat = self._heartbeat, None
            if heartbeat:
                heartbeat.stop()
                heartbeat.join()
            self._unblock()
            try:
                if heartbeat and self._leave() == self.size:
                    self.client.call(self._delete_keys)
            except RankLostError:
                pass
            finally:
                self._unblock()

    def _delete_keys(self, store: Any) -> None:
        """The last rank to leave deletes what is left under the prefix."""
        answer = self.key_of_round("answer")
        head = store_client.message_head(store, answer)
        count = int(head[1:]) if head.startswith(SCATTERED) else 0
        for key in (answer, *(f"{answer}-{number}" for number in range(count))):
            store_client.retract(store, key, store_client.count_parts(store, key))
        store.delete_key(self.key_of_round(0))
        for name in (REPORTED, READ, BEATS, DEPARTURES, "count", "beat", "left", "all-left"):
            store.delete_key(self.key(name))
