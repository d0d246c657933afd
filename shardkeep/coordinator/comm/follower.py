"""The end of a channel on any rank but 0."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Callable
from typing import Any

from shardkeep.common.records import unpack
from shardkeep.coordinator.comm import store_client
from shardkeep.coordinator.comm.connections import Message
from shardkeep.coordinator.comm.endpoint import (
    BEATS,
    DEPARTURES,
    HELLO_COUNT,
    HELLO_REPLY,
    HELLOS,
    RANKS_IN_A_LOG,
    REPORT_HEADER,
    REPORTS,
    SHORT_BYTES,
    Delivery,
    Endpoint,
    compress,
    decompress,
)
from shardkeep.coordinator.comm.heartbeats import (
    GONE,
    SILENT,
    Beat,
    HeartbeatMonitor,
    beat_interval,
)
from shardkeep.coordinator.comm.store_client import peek
from shardkeep.errors import RankLostError

Relay = Callable[[Delivery, Callable[[], bytes]], bytes]
"""Gets an answer from a rank's parent, or else by the function, and sends it to its children."""


class FollowerEndpoint(Endpoint):
    """Methods that take a `store` run in the thread of a `StoreClient`."""

    _has_announced_leaving = False
    _is_waiting = False
    _reply_key = ""
    """Where the handshake's reply lies. Rank 0 may set it again, so it is deleted late."""

    def shake_hands(self, monitor: HeartbeatMonitor) -> None:
        """Offer a nonce, and wait for the key prefix."""
        nonce, waiter = secrets.token_hex(16), self.connections.waiter
        self._reply_key = HELLO_REPLY.format(nonce=nonce)
        greeting = waiter.begin(functools.partial(self._greet, nonce))
        now = self.deadline.clock.now
        polled_at = now()
        while not greeting.wait(self.deadline.interval):
            if now() - polled_at >= 0.9 * beat_interval(self.deadline):
                polled_at = now()
                monitor.check({}, [0], polled_at)
                # This call has its own deadline, which tells a frozen Store from a late rank 0.
                self.client.call(lambda store: store.check([HELLOS]))
        self.connections.prefix = waiter.result(greeting)

    def _greet(self, nonce: str, store: Any) -> str:
        self._append(store, HELLOS, nonce.encode())
        store.add(HELLO_COUNT, 1)
        prefix = self.connections.wait_for(store, self._reply_key)
        return (prefix or b"").decode()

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
        return self.open_rounds > 0 and not self._is_waiting

    def exchange(self, report: bytes, monitor: HeartbeatMonitor, relay: Relay) -> bytes:
        """Send this rank's report, and wait for its answer."""
        self._round += 1
        self._is_waiting = True
        sending = self.client.begin(functools.partial(self._send, compress(report)))
        self.connections.expect(self.stream, self._round)
        parts = self.client.result(sending)
        answer = self._wait(monitor).body or self._own_answer(relay)
        self._is_waiting, self.completed_rounds = False, self._round
        if parts:
            key = self.key("from", self.rank)
            with contextlib.suppress(RankLostError):
                self.client.call(lambda store: store_client.retract(store, key, parts))
        return decompress(answer)

    def _send(self, report: bytes, store: Any) -> int:
        """Returns the number of keys that a long report takes."""
        parts = 0
        if len(report) > SHORT_BYTES:
            parts, report = store_client.post(store, self.key("from", self.rank), report), b""
        log = self.key(REPORTS, self.rank // RANKS_IN_A_LOG)
        store.append(log, REPORT_HEADER.pack(self.rank, len(report)) + report)
        return parts

    def _wait(self, monitor: HeartbeatMonitor) -> Message:
        connections, now = self.connections, self.deadline.clock.now
        polled_at = now()
        while True:
            # Only a rank that has a link to rank 0 can find out early that it has died.
            is_urgent = connections.is_leaving and 0 in connections.closed_links()
            interval = beat_interval(self.deadline, is_urgent=is_urgent)
            seconds = min(interval, self.deadline.interval)
            if message := connections.receive(self.stream, self._round, seconds):
                return message
            if now() - polled_at < 0.9 * interval:
                continue
            polled_at = now()
            try:
                self._check_leader(monitor)
            except RankLostError:  # Rank 0 may have answered before it left.
                with contextlib.suppress(RankLostError):
                    if message := self._last_word():
                        return message
                    if 0 in self.connections.lost:  # The other ranks need not wait as long.
                        self.client.set(self.key("beat"), SILENT)
                raise

    def _check_leader(self, monitor: HeartbeatMonitor) -> None:
        beat = self.client.call(lambda store: peek(store, self.key("beat")))
        monitor.check({0: Beat.parse(beat or b"")}, [0], self.deadline.clock.now())

    def _last_word(self) -> Message | None:
        """This round's answer, if it is in the Store or has just arrived."""
        if message := self.connections.receive(self.stream, self._round, 0.05):
            return message
        if self.client.call(lambda store: peek(store, self.key("answered"))) == b"%d" % self._round:
            return self.connections.receive(self.stream, self._round, self.deadline.timeout)
        return None

    def _own_answer(self, relay: Relay) -> bytes:
        own = unpack(self.client.call(lambda store: peek(store, self.key("to", self.rank))) or b"")
        if isinstance(own, bytes):
            return own
        key = self.key_of_round("answer", (delivery := Delivery(*own)).number)
        return relay(delivery, lambda: self.client.call(lambda it: store_client.fetch(it, key)))

    def _clean_up(self) -> None:
        # An unanswered report stays. Rank 0 may have seen it in the log, and be about to fetch it.
        keys = filter(None, [self.key("to", self.rank), self._reply_key])
        with contextlib.suppress(RankLostError):
            self.client.call(lambda store: [*map(store.delete_key, keys)])
