"""Rank 0's end of a channel. The number of its requests in a round hardly grows with the ranks."""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
from collections.abc import Sequence
from typing import Any

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import note_progress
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
    parse_log,
)
from shardkeep.coordinator.comm.heartbeats import (
    GONE,
    Beat,
    HeartbeatMonitor,
    HeartbeatSender,
    beat_interval,
)
from shardkeep.coordinator.comm.store_client import StoreClient, peek
from shardkeep.errors import RankLostError

_LINGER_SECONDS = 2.0
_LONGEST_LINGER_SECONDS = 30.0


class LeaderEndpoint(Endpoint):
    """Methods that take a `store` run in the thread of a `StoreClient`."""

    def __init__(self, client: StoreClient, rank: int, size: int, deadline: Deadline) -> None:
        super().__init__(client, rank, size, deadline)
        self._posted: dict[str, int] = {}
        """The keys of the last round's answers, each with its number of parts."""
        self._greeted: dict[int, bytes] = {}
        """By rank, the nonce that has been answered."""
        self._beats: dict[int, Beat] = {}
        self._reported: Sequence[int] = ()
        self._is_abandoned = False

    def open(self, prefix: str | None, monitor: HeartbeatMonitor) -> None:
        self._prefix = prefix or f"shardkeep/{secrets.token_hex(8)}"
        self._needs_handshake = prefix is None
        if self._needs_handshake:
            self.client.set(HELLO_WAKE)
        self._heartbeat = HeartbeatSender(self)

    def send_beat(self, beat: bytes) -> None:
        self.client.set(self.key("beat"), beat)

    @property
    def is_pulsing(self) -> bool:
        return self.open_rounds > 0

    def abandon(self) -> None:
        self._is_abandoned = True
        super().abandon()

    def gather(self, monitor: HeartbeatMonitor) -> list[bytes]:
        """Wait for the reports of the other ranks. The handshake's round also lets them in."""
        self._round += 1
        self._reported = ()
        wake, now = self._leader_wake_key(), self.deadline.clock.now
        receive = functools.partial(self._receive, wake)
        poll = functools.partial(self._poll_followers, wake, monitor)
        polled_at = now()
        while (reports := self._block(wake, receive, poll)) is None:
            time.sleep(min(self.size * 1e-5, self.deadline.interval))  # Wake-ups come in bursts.
            note_progress(self.deadline)
            if wake != HELLO_WAKE:
                self.client.call(lambda store: store.delete_key(wake))
            if now() - polled_at > 2 * beat_interval(self.deadline):
                polled_at = now()
                poll(polled_at)
        return reports

    def _receive(self, wake: str, store: Any) -> list[bytes] | None:
        """The reports, or None if this rank was woken before all of them were there."""
        store.wait([wake], FOR_EVER)
        if wake == HELLO_WAKE:
            store.delete_key(wake)
            self._reply_to_hellos(store)
        if self._missing(store):
            return None
        if wake == HELLO_WAKE:  # No rank can greet another channel before it has this one's answer.
            store_client.set_all(store, {HELLOS: b"", HELLO_COUNT: b"0", HELLO_WAKE: b""})
        elif self._round > 1:
            for key, parts in self._posted.items():
                store_client.retract(store, key, parts)
            store.delete_key(self.key(self._round - 1, 0))
        keys = [self.key_of_round("from", rank) for rank in range(1, self.size)]
        return store_client.collect(store, keys)

    def _poll_followers(self, wake: str, monitor: HeartbeatMonitor, now: float) -> bool:
        # The heartbeats are read first, so that a rank which reports and leaves is not called lost.
        beats, missing = self.client.call(lambda it: (self._read_beats(it), self._missing(it)))
        monitor.check(beats, missing, now, is_leaving=self.is_leaving)
        # The last rank may have died between its report and waking this one.
        if not missing or wake == HELLO_WAKE:
            self.client.set(wake)
        return not missing

    def _missing(self, store: Any) -> list[int]:
        self._reported = reported = list(parse_log(peek(store, self.key(REPORTED))))
        return sorted(set(range(1, self.size)).difference(reported))

    def _reply_to_hellos(self, store: Any) -> None:
        hellos = parse_log(peek(store, HELLOS)).items()
        new = {r: nonce for r, nonce in hellos if r < self.size and self._greeted.get(r) != nonce}
        self._greeted |= new
        keys = (HELLO_REPLY.format(nonce=nonce.decode()) for nonce in new.values())
        store_client.set_all(store, dict.fromkeys(keys, self._prefix.encode()))

    def _read_beats(self, store: Any) -> dict[int, Beat]:
        if log := peek(store, self.key(BEATS)):
            store.set(self.key(BEATS), "")  # This may lose a beat, and the next makes up for it.
        self._beats |= {rank: Beat.parse(beat) for rank, beat in parse_log(log).items()}
        for rank, beat in parse_log(peek(store, self.key(DEPARTURES))).items():
            if beat == GONE or not self._beats.get(rank, Beat()).is_leaving:
                self._beats[rank] = Beat.parse(beat)
        return self._beats

    def answer(self, answers: bytes | list[bytes]) -> None:
        """Post one answer for all ranks, or one for each, and wake them."""
        self._unblock()
        key, followers = self.key_of_round("answer"), range(1, self.size)
        if isinstance(answers, bytes):
            messages = {key: answers}
            wakes = {self.key_of_round(rank): b"" for rank in followers}
        else:  # Each distinct answer is posted once, and a rank's wake-up key holds its number.
            numbers = {data: number for number, data in enumerate(dict.fromkeys(answers[1:]))}
            messages = {f"{key}-{number}": data for data, number in numbers.items()}
            messages[key] = SCATTERED + b"%d" % len(numbers)
            wakes = {self.key_of_round(rank): b"%d" % numbers[answers[rank]] for rank in followers}
        self._posted = self.client.call(functools.partial(self._post, messages, wakes))

    def _post(
        self, messages: dict[str, bytes], wakes: dict[str, bytes], store: Any
    ) -> dict[str, int]:
        posted = {key: store_client.post(store, key, data) for key, data in messages.items()}
        # The logs are emptied and not deleted: some Stores' `append` would never end.
        store_client.set_all(store, {self.key(log): b"" for log in (REPORTED, READ, BEATS)})
        store_client.set_all(store, wakes)
        return posted

    def _leave(self) -> int:
        """This process may host the Store, so it first lets the others read the last answer."""
        all_left = self.key("all-left")
        poll = functools.partial(self._poll_lingering, self.deadline.clock.now())
        with contextlib.suppress(RankLostError):
            self._block(all_left, lambda store: store.wait([all_left], FOR_EVER), poll)
        return self.client.call(lambda store: store.add(self.key("left"), 1))

    def _poll_lingering(self, began: float, now: float) -> bool:
        is_brief = self._is_abandoned or self.is_leaving
        longest = 0 if is_brief else min(_LONGEST_LINGER_SECONDS, self.deadline.timeout)
        waited = now - began
        if waited < _LINGER_SECONDS or (waited <= longest and self.client.call(self._has_unread)):
            return False
        self.client.set(self.key("all-left"))
        return True

    def _has_unread(self, store: Any) -> bool:
        gone = (rank for rank, beat in self._read_beats(store).items() if beat.progress == GONE)
        have_read = parse_log(peek(store, self.key(READ)))
        return bool(set(self._reported).difference(have_read, gone))
