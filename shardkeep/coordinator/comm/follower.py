"""The end of a channel on any rank but 0."""

from __future__ import annotations

import contextlib
import functools
import secrets
from typing import Any

from shardkeep.coordinator.comm import store_client
from shardkeep.coordinator.comm.endpoint import (
    BEATS,
    DEPARTURES,
    FOR_EVER,
    HELLO_COUNT,
    HELLO_REPLY,
    HELLO_WAKE,
    HELLOS,
    READ,
    REPORTED,
    SCATTERED,
    Endpoint,
)
from shardkeep.coordinator.comm.heartbeats import GONE, Beat, HeartbeatMonitor, HeartbeatSender
from shardkeep.coordinator.comm.store_client import peek
from shardkeep.errors import RankLostError


class FollowerEndpoint(Endpoint):
    """Methods that take a `store` run in the thread of a `StoreClient`."""

    _has_announced_leaving = False
    _woken_by: str | None = None
    """The key that ended the last wait. Rank 0 may set it again, so it is deleted late."""

    def open(self, prefix: str | None, monitor: HeartbeatMonitor) -> None:
        self._needs_handshake = prefix is None
        if prefix is None:
            nonce = secrets.token_hex(16)
            reply = HELLO_REPLY.format(nonce=nonce)
            greet = functools.partial(self._greet, nonce, reply)
            prefix = self._block(reply, greet, functools.partial(self._poll_reply, reply, monitor))
            self._woken_by = reply
        self._prefix = prefix
        self._heartbeat = HeartbeatSender(self)

    def _greet(self, nonce: str, reply: str, store: Any) -> str:
        """Offer a nonce, and wait for the key prefix."""
        self._append(store, HELLOS, nonce.encode())
        if store.add(HELLO_COUNT, 1) >= self.size - 1:
            store.set(HELLO_WAKE, "")
        store.wait([reply], FOR_EVER)
        if not (prefix := peek(store, reply)):  # This rank has given up, and set the key itself.
            store.delete_key(reply)
        return (prefix or b"").decode()

    def _poll_reply(self, reply: str, monitor: HeartbeatMonitor, now: float) -> bool:
        monitor.check({}, [0], now, is_leaving=self.is_leaving)
        # This call has a deadline of its own, which tells a frozen Store from an absent rank 0.
        return self.client.call(lambda store: store.check([reply]))

    def _append(self, store: Any, log: str, text: bytes = b"") -> None:
        store.append(log, b"%d:%s\n" % (self.rank, text))

    def send_beat(self, beat: bytes) -> None:
        is_leaving = Beat.parse(beat).is_leaving
        is_departure = beat == GONE or (is_leaving and not self._has_announced_leaving)
        self._has_announced_leaving = is_leaving
        log = self.key(DEPARTURES if is_departure else BEATS)
        self.client.call(lambda store: self._append(store, log, beat))

    @property
    def is_pulsing(self) -> bool:
        """Once a rank has reported, nobody watches its pulse, so it spares the Store that."""
        return self.open_rounds > 0 and not self._blocked

    def exchange(self, report: bytes, monitor: HeartbeatMonitor) -> bytes:
        """Send this rank's report, and wait for its answer."""
        self._round += 1
        report_key, wake = self.key_of_round("from", self.rank), self.key_of_round(self.rank)
        send = functools.partial(self._send_and_wait, report_key, report, wake)
        parts, answer = self._block(wake, send, functools.partial(self._poll_leader, wake, monitor))
        if answer is None:
            raise RankLostError("Rank 0 has ended the call without this rank. See its log.")
        clean_up = functools.partial(self._clean_up, report_key, parts, self._woken_by)
        self._woken_by = wake
        with contextlib.suppress(RankLostError):
            self._blocking_client.begin(clean_up)
        return answer

    def _send_and_wait(
        self, report_key: str, report: bytes, wake: str, store: Any
    ) -> tuple[int, bytes | None]:
        """Returns the number of parts of the report, and the answer if there is one."""
        parts = store_client.post(store, report_key, report)
        self._append(store, self.key(REPORTED))
        if store.add(self.key("count"), 1) == self._round * (self.size - 1):
            store.set(self._leader_wake_key(), "")
        store.wait([wake], FOR_EVER)
        answer = store_client.message_at(store, key := self.key_of_round("answer"))
        if answer and answer.startswith(SCATTERED):
            answer = store_client.message_at(store, f"{key}-{(peek(store, wake) or b'').decode()}")
        return parts, answer

    def _poll_leader(self, wake: str, monitor: HeartbeatMonitor, now: float) -> bool:
        try:
            beat = self.client.call(lambda store: peek(store, self.key("beat")))
            monitor.check({0: Beat.parse(beat or b"")}, [0], now, is_leaving=self.is_leaving)
        except RankLostError:  # Rank 0 may have answered before it left.
            is_answered = self._blocked is not None and self._blocked[0].is_done
            with contextlib.suppress(RankLostError):
                is_answered = is_answered or self.client.call(lambda store: store.check([wake]))
            if not is_answered:
                raise
            return True
        return False

    def _clean_up(self, report_key: str, parts: int, earlier_wake: str | None, store: Any) -> None:
        # A report is deleted only once it is answered. Rank 0 would wait for ever for one that it
        # had seen in the log and not yet fetched.
        store_client.retract(store, report_key, parts)
        if earlier_wake:
            store.delete_key(earlier_wake)
        self._append(store, self.key(READ))

    def _leave(self) -> int:
        # On the blocking client, so that it follows the last round's clean-up.
        return self._blocking_client.call(self._count_out)

    def _count_out(self, store: Any) -> int:
        if self._woken_by:
            store.delete_key(self._woken_by)
        if (count := store.add(self.key("left"), 1)) == self.size - 1:
            store.set(self.key("all-left"), "")
        return count
