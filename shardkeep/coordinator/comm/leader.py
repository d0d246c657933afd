"""Rank 0's end of a channel. It makes one request for many ranks."""

from __future__ import annotations

import functools
import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardkeep.common import records
from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import note_progress
from shardkeep.coordinator.comm import store_client
from shardkeep.coordinator.comm.connections import Connections, Message, pauses
from shardkeep.coordinator.comm.endpoint import (
    BEATS,
    DEPARTURES,
    HELLO_COUNT,
    HELLO_REPLY,
    HELLOS,
    MAIN,
    RANKS_IN_A_LOG,
    REPORT_HEADER,
    REPORTS,
    SHORT_BYTES,
    UNLINKED,
    Delivery,
    Endpoint,
    compress,
    decompress,
    parse_log,
)
from shardkeep.coordinator.comm.heartbeats import GONE, Beat, HeartbeatMonitor, beat_interval
from shardkeep.coordinator.comm.store_client import peek

MOST_BYTES = 4 << 20
"""A long answer spreads from rank to rank if its copies would add up to more than this."""
_FAN_OUT = 4


class LeaderEndpoint(Endpoint):
    """Methods that take a `store` run in the thread of a `StoreClient`."""

    def __init__(self, connections: Connections, stream: str, deadline: Deadline) -> None:
        super().__init__(connections, stream, deadline)
        self._posted: dict[str, int] = {}
        """The keys of the last round's long answers, each with its number of parts."""
        self._published_at = 0
        self._greeted: dict[int, bytes] = {}
        """By rank, the nonce that has been answered."""
        self._beats: dict[int, Beat] = {}
        self._is_anyone_leaving = False
        self._hello_count: int | None = None
        self._reports: dict[int, bytes] = {}
        """This round's so far, by rank. A long one is empty here."""
        self._logs = range(-(-self.size // RANKS_IN_A_LOG))
        self._unfinished_logs: list[int] = []
        connections.unread_checks.append(self._has_unread)

    def shake_hands(self, monitor: HeartbeatMonitor) -> None:
        """The other ranks are let in during the first round."""
        self.connections.prefix = f"shardkeep/{secrets.token_hex(8)}"

    def send_beat(self, beat: bytes) -> None:
        self.client.set(self.key("beat"), beat)
        if not self.open_rounds and beat != GONE:  # Or the log would grow until the next save.
            self.client.call(self._read_beats)

    @property
    def is_pulsing(self) -> bool:
        return self.open_rounds > 0

    def gather(self, monitor: HeartbeatMonitor) -> list[bytes]:
        """Wait for the reports of the other ranks."""
        self._round += 1
        self._reports, self._unfinished_logs = {}, list(reversed(self._logs))
        is_handshake, checked_at = self.stream == MAIN and self._round == 1, 0.0
        for waited in pauses(self.deadline):
            if is_handshake:  # Stale hellos look like the rest, so only the reports end this.
                self.client.call(self._reply_to_hellos)
            if self.client.call(self._have_all_reported):
                break
            is_urgent = self.connections.is_leaving or self._is_anyone_leaving
            if waited - checked_at >= beat_interval(self.deadline, is_urgent=is_urgent):
                checked_at, self._hello_count = waited, None
                note_progress(self.deadline)  # This wait is bounded, so the others should wait too.
                # The heartbeats come first, so that a rank which reports and leaves is not lost.
                beats = self.client.call(self._read_beats)
                monitor.check(beats, self.client.call(self._missing), self.deadline.clock.now())
        if is_handshake:  # No rank can greet another channel before it has this one's answer.
            self.client.call(lambda it: store_client.set_all(it, {HELLOS: b"", HELLO_COUNT: b"0"}))
        return [*map(decompress, self.client.call(self._collect))]

    def _reply_to_hellos(self, store: Any) -> None:
        count, last_count = store.add(HELLO_COUNT, 0), self._hello_count
        if last_count is None or (count != last_count and count >= self.size - 1):
            self._hello_count, hellos = count, parse_log(peek(store, HELLOS)).items()
            new = {r: it for r, it in hellos if r < self.size and self._greeted.get(r) != it}
            self._greeted |= new
            keys = (HELLO_REPLY.format(nonce=nonce.decode()) for nonce in new.values())
            store_client.set_all(store, dict.fromkeys(keys, self.connections.prefix.encode()))

    def _have_all_reported(self, store: Any) -> bool:
        while self._unfinished_logs and self._read_log(store, self._unfinished_logs[-1]):
            self._unfinished_logs.pop()
        return not self._unfinished_logs

    def _missing(self, store: Any) -> list[int]:
        self._unfinished_logs = [
            it for it in self._unfinished_logs if not self._read_log(store, it)
        ]
        return [rank for rank in range(1, self.size) if rank not in self._reports]

    def _read_log(self, store: Any, number: int) -> bool:
        """Returns whether all its ranks have reported."""
        log, at = peek(store, self.key(REPORTS, number)) or b"", 0
        while at < len(log):
            rank, length = REPORT_HEADER.unpack_from(log, at)
            at += REPORT_HEADER.size + length
            self._reports[rank] = log[at - length : at]
        first = number * RANKS_IN_A_LOG
        ranks = range(first or 1, min(self.size, first + RANKS_IN_A_LOG))
        return all(map(self._reports.__contains__, ranks))

    def _read_beats(self, store: Any) -> dict[int, Beat]:
        if log := peek(store, self.key(BEATS)):
            store.set(self.key(BEATS), "")  # This may lose a beat, and the next makes up for it.
        self._beats |= {rank: Beat.parse(beat) for rank, beat in parse_log(log).items()}
        for rank, beat in parse_log(peek(store, self.key(DEPARTURES))).items():
            self._is_anyone_leaving |= beat != GONE
            if beat == GONE or not self._beats.get(rank, Beat()).is_leaving:
                self._beats[rank] = Beat.parse(beat)
        return dict(self._beats)

    def _collect(self, store: Any) -> list[bytes]:
        """Every rank has reported, and so has read the last answer."""
        self.connections.delete_answers(store, self._published_at)
        while self._posted:
            store_client.retract(store, *self._posted.popitem())
        reports, self._reports = self._reports, dict.fromkeys(self._reports, b"")
        long = [rank for rank, report in reports.items() if not report]
        keys = [self.key("from", rank) for rank in long]
        reports.update(zip(long, store_client.collect(store, keys), strict=True))
        return [reports[rank] for rank in range(1, self.size)]

    def answer(self, answers: bytes | list[bytes], *, may_spread: bool) -> None:
        """Send one answer to all ranks, or one to each."""
        followers = range(1, self.size)
        if isinstance(answers, bytes):
            body = compress(answers)
            if len(body) <= SHORT_BYTES:
                return self.client.call(functools.partial(self._publish, body))
            receivers: dict[bytes, Sequence[int]] = {body: followers}
        else:
            alike = defaultdict(list)
            for rank in followers:
                alike[answers[rank]].append(rank)
            receivers = {compress(answer): ranks for answer, ranks in alike.items()}
        if may_spread and max(map(len, receivers)) > SHORT_BYTES:
            may_spread = not self.client.call(lambda store: store.check([self.key(UNLINKED)]))
        own, long = {}, {}
        for number, (body, ranks) in enumerate(receivers.items()):
            deliveries: Sequence[bytes | Delivery] = [body] * len(ranks)
            if len(body) > SHORT_BYTES:
                long[self.key_of_round("answer", number)] = body
                deliveries = _deliveries(number, body, ranks, may_spread=may_spread)
            for rank, delivery in zip(ranks, deliveries, strict=True):
                own[self.key("to", rank)] = records.pack(delivery)
        self.client.call(functools.partial(self._post, long, own))

    def _post(self, long: dict[str, bytes], own: dict[str, bytes], store: Any) -> None:
        for key, body in long.items():
            self._posted[key] = store_client.post(store, key, body)
            note_progress(self.deadline)
        store_client.set_all(store, own)
        self._publish(None, store)

    def _publish(self, body: bytes | None, store: Any) -> None:
        # The logs are emptied and not deleted: some Stores' `append` would never end.
        store_client.set_all(store, dict.fromkeys([self.key(BEATS), *self._keys_of_logs()], b""))
        message = Message(self.stream, self._round, body)
        self._published_at = self.connections.publish(store, message)
        store.set(self.key("answered"), b"%d" % self._round)
        self.completed_rounds = self._round

    def _keys_of_logs(self) -> list[str]:
        return [self.key(REPORTS, number) for number in self._logs]

    def _has_unread(self, store: Any) -> bool:
        beats, last = self._read_beats(store), self.completed_rounds
        seen = (beats.get(rank, Beat()) for rank in self._reports)
        return any(it.progress != GONE and int(it.completed_rounds or 0) < last for it in seen)

    def _clean_up(self) -> None:
        names = (BEATS, DEPARTURES, UNLINKED, "beat", "answered")
        self.connections.garbage += [*map(self.key, names), *self._keys_of_logs()]
        for key, parts in self._posted.items():
            self.connections.garbage += store_client.keys_of(key, parts)


def _deliveries(
    number: int, body: bytes, ranks: Sequence[int], *, may_spread: bool
) -> list[Delivery]:
    """The first of the ranks takes a large answer from the Store, and is the top of a tree."""
    alone = Delivery(number, len(body), records.checksum(body), None, ())
    if not may_spread or len(ranks) <= _FAN_OUT or len(body) * len(ranks) <= MOST_BYTES:
        return [alone] * len(ranks)
    return [
        Delivery(
            *alone[:3],
            parent=ranks[(at - 1) // _FAN_OUT] if at else None,
            children=list(ranks[_FAN_OUT * at + 1 : _FAN_OUT * (at + 1) + 1]),
        )
        for at in range(len(ranks))
    ]
