"""Rank 0's end of a channel. The number of its requests in a round hardly grows with the ranks."""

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
    REPORTED,
    Delivery,
    Endpoint,
    compress,
    decompress,
    parse_log,
)
from shardkeep.coordinator.comm.heartbeats import GONE, Beat, HeartbeatMonitor, beat_interval
from shardkeep.coordinator.comm.store_client import peek

SHORT_BYTES = 4 << 10
"""An answer of this length always goes through the Store."""
MOST_BYTES = 4 << 20
"""A longer one spreads from rank to rank if its copies would add up to more than this."""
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
        self._reported: Sequence[int] = ()
        connections.readers.append(self._has_unread)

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
        self._reported = ()
        self.connections.expect(self.stream, self._round)
        if self.stream == MAIN and self._round == 1:
            self._let_in(monitor)
        else:
            waits = self._waits()
            while not (next(waits) or self._have_all_reported(monitor)):
                pass
        self._reported = range(1, self.size)
        return [*map(decompress, self.client.call(self._collect))]

    def _let_in(self, monitor: HeartbeatMonitor) -> None:
        """Reply to each hello until all ranks have reported. Stale hellos look like the rest."""
        count, polled_at = None, 0.0
        for waited in pauses(self.deadline, shortest=self.size * 1e-5):
            if self.connections.receive(self.stream, self._round, 0):
                break
            count = self.client.call(functools.partial(self._reply_to_hellos, count))
            if waited - polled_at >= beat_interval(self.deadline):
                polled_at, count = waited, None
                if self._have_all_reported(monitor):
                    break
        # No rank can greet another channel before it has this one's answer.
        self.client.call(lambda it: store_client.set_all(it, {HELLOS: b"", HELLO_COUNT: b"0"}))

    def _reply_to_hellos(self, last_count: int | None, store: Any) -> int:
        if (count := store.add(HELLO_COUNT, 0)) != last_count:
            hellos = parse_log(peek(store, HELLOS)).items()
            new = {r: it for r, it in hellos if r < self.size and self._greeted.get(r) != it}
            self._greeted |= new
            keys = (HELLO_REPLY.format(nonce=nonce.decode()) for nonce in new.values())
            store_client.set_all(store, dict.fromkeys(keys, self.connections.prefix.encode()))
        return count

    def _have_all_reported(self, monitor: HeartbeatMonitor) -> bool:
        """The last rank may have died between its report and its call. Raises if one is lost."""
        note_progress(self.deadline)  # This wait has a deadline, so the others should wait too.
        # The heartbeats are read first, so that a rank which reports and leaves is not called lost.
        beats, missing = self.client.call(lambda it: (self._read_beats(it), self._missing(it)))
        monitor.check(beats, missing, self.deadline.clock.now())
        return not missing

    @property
    def _is_urgent(self) -> bool:
        return self.connections.is_leaving or self._is_anyone_leaving

    def _missing(self, store: Any) -> list[int]:
        self._reported = reported = list(parse_log(peek(store, self.key(REPORTED))))
        return sorted(set(range(1, self.size)).difference(reported))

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
        keys = [self.key("from", rank) for rank in range(1, self.size)]
        return store_client.collect(store, keys)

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
        store_client.set_all(store, {self.key(log): b"" for log in (REPORTED, BEATS)})
        message = Message(self.stream, self._round, body)
        self._published_at = self.connections.publish(store, message)
        store.set(self.key("answered"), b"%d" % self._round)
        self.completed_rounds = self._round

    def _has_unread(self, store: Any) -> bool:
        beats, last = self._read_beats(store), self.completed_rounds
        seen = (beats.get(rank, Beat()) for rank in self._reported)
        return any(it.progress != GONE and int(it.completed_rounds or 0) < last for it in seen)

    def _clean_up(self) -> None:
        names = (REPORTED, BEATS, DEPARTURES, "count", "beat", "answered")
        self.connections.garbage += map(self.key, names)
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
