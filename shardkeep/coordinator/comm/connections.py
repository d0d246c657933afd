"""A rank's three connections to the Store, which a channel and all its subchannels share.

One makes the calls that return at once, one waits, and one is for making links to other ranks.
A wait can name only one key, so rank 0's messages for all subchannels form one numbered sequence.
torch looks up a host name for each new connection, so slow DNS delays every opening of a root.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from shardkeep.common import signals
from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.common.records import pack, unpack
from shardkeep.coordinator.comm.store_client import StoreClient
from shardkeep.errors import RankLostError

FOR_EVER = datetime.timedelta(days=24)
"""The Store logs each wait that runs out, and counts its milliseconds in 31 bits."""
LONGEST_PAUSE = 0.025

_ANSWERS = "answers"
_NO_MESSAGE = b"\xc0"
"""Fills a place in the sequence, to end a wait for it."""
_UNBLOCK_SECONDS = 1.0
_LINGER_SECONDS = 2.0
_LONGEST_LINGER_SECONDS = 30.0
_SIGNAL_POLL_SECONDS = 0.05


class Message(NamedTuple):
    stream: str
    """The subchannel that it is for."""
    round: int
    body: bytes | None = None


class Mailbox:
    """One subchannel's messages. The waiting connection's thread puts them in."""

    def __init__(self) -> None:
        self.newest_round = 0
        self.items: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        """None says that the connection has failed."""


class Connections:
    """Methods that take a `store` run in the thread of a `StoreClient`."""

    def __init__(self, store: Any, rank: int, size: int, deadline: Deadline) -> None:
        self.rank, self.size, self.deadline = rank, size, deadline
        self.prefix = ""
        """Of all the job's keys. The handshake settles it."""
        self.is_leaving = False
        self.lost: set[int] = set()
        """The ranks that some wait has given up on."""
        self.closed_links: Callable[[], Collection[int]] = tuple
        """Returns the ranks whose link to this one has closed."""
        self.unread_checks: list[Callable[[Any], bool]] = []
        """On rank 0, for each subchannel: whether a rank has yet to read its last answer."""
        self.garbage: list[str] = []
        """On rank 0: the keys that the last rank to leave is to delete."""
        self._users, self._lock = 1, threading.Lock()
        self._mailboxes: dict[str, Mailbox] = {}
        self._next_read = self._next_answer = self._oldest_answer = 1
        self._awaited_key: str | None = None
        self._is_closing = False
        self._link_client: StoreClient | None = None
        self.client = StoreClient(store, deadline)
        try:
            self.waiter = self.client.clone()
        except BaseException:
            self.client.close()
            raise

    def key(self, *parts: object) -> str:
        return "/".join(map(str, (self.prefix, *parts)))

    def link_client(self) -> StoreClient:
        """The connection over which gloo's pairs meet. It is made when it is first needed."""
        self._link_client = self._link_client or self.client.clone()
        return self._link_client

    def drop_link_client(self) -> None:
        client, self._link_client = self._link_client, None
        if client:
            with contextlib.suppress(RankLostError):
                client.close()

    def mark_leaving(self) -> None:
        self.is_leaving = True
        for client in (self.client, self.waiter):
            client.cap_timeout(TIMEOUT_WHEN_LEAVING)

    def publish(self, store: Any, message: Message) -> int:
        """On rank 0: send all other ranks a message. Returns its place in the sequence."""
        data = pack(message)
        while True:
            place, self._next_answer = self._next_answer, self._next_answer + 1
            if store.compare_set(self.key(_ANSWERS, place), "", data) == data:
                return place

    def delete_answers(self, store: Any, up_to: int) -> None:
        """On rank 0, once all ranks have read that place, and so all before it."""
        while self._oldest_answer <= up_to:
            store.delete_key(self.key(_ANSWERS, self._oldest_answer))
            self._oldest_answer += 1

    def expect(self, stream: str, round_: int) -> None:
        """Read the sequence, in the background, until that round's message has come."""
        self.waiter.begin(functools.partial(self._read_until, stream, round_))

    def receive(self, stream: str, round_: int, seconds: float) -> Message | None:
        """The expected message, or None if it has not come in that time."""
        items, give_up = self._mailbox(stream).items, time.monotonic() + seconds
        while True:
            signals.deliver()
            left = max(0.0, give_up - time.monotonic())
            try:
                message = items.get(timeout=min(left, _SIGNAL_POLL_SECONDS))
            except queue.Empty:
                if not left:
                    return None
                continue
            if message is None:
                raise self.client.lost("has gone")
            if message.round == round_:
                return message

    def _mailbox(self, stream: str) -> Mailbox:
        return self._mailboxes.setdefault(stream, Mailbox())

    def _read_until(self, stream: str, round_: int, store: Any) -> None:
        try:
            while self._mailbox(stream).newest_round < round_:
                key = self.key(_ANSWERS, self._next_read)
                if (data := self.wait_for(store, key)) is None:
                    return
                self._next_read += 1
                if data:
                    message = Message(*unpack(data))
                    mailbox = self._mailbox(message.stream)
                    mailbox.newest_round = message.round
                    mailbox.items.put(message)
        except RuntimeError:
            self._mailbox(stream).items.put(None)

    def wait_for(self, store: Any, key: str) -> bytes | None:
        """A key's value, once it is set. None if this rank is closing."""
        self._awaited_key = key
        try:
            if self._is_closing:
                return None
            store.wait([key], FOR_EVER)
        finally:
            self._awaited_key = None
        value = store.compare_set(key, _NO_MESSAGE, _NO_MESSAGE)  # One request, unlike `get`.
        return b"" if value == _NO_MESSAGE else value

    def share(self) -> bool:
        """Count one more user, who must call `close`. False if it is too late for that."""
        with self._lock:
            self._users += self._users > 0
            return self._users > 0

    def close(self, *, is_main: bool) -> None:
        """The last user's call closes the connections. A side channel may never make its call.

        Rank 0 may host the Store, so it must go last. Two counters tell it when:

        - "closed": a rank adds to it as it closes its main channel. Rank 0's main channel waits
          for all of them.
        - "left": a rank adds to it as its last user closes. If a side channel is rank 0's last
          user, it waits for that. The rank that makes it the world size deletes the job's keys.
        """
        with self._lock:
            self._users -= 1
            is_last = not self._users
        with contextlib.ExitStack() as stack, contextlib.suppress(RankLostError):
            if is_last:
                for release in (self.client.close, self.waiter.close, self.drop_link_client):
                    stack.callback(release)
                self._end_waits()
            if self.prefix and is_main and self.rank:
                self.client.call(lambda store: store.add(self.key("closed"), 1))
            if self.prefix and (is_main or is_last) and not self.rank:
                self._linger(self.key("closed" if is_main else "left"))
            if self.prefix and is_last:
                self.client.call(self._count_out)

    def _end_waits(self) -> None:
        """A thread that is left in the Store's `wait` would abort the interpreter at its exit."""
        self._is_closing, has_ended = True, False
        try:
            last = self.waiter.begin(lambda store: None)
            if key := self._awaited_key:
                self.client.call(lambda store: store.compare_set(key, "", _NO_MESSAGE))
            has_ended = last.wait(_UNBLOCK_SECONDS)
        finally:
            if not has_ended:
                self.waiter.give_up()

    def _linger(self, counter: str) -> None:
        """This process may host the Store, so it first lets the others read the last answers."""
        is_brief = self.lost or self.is_leaving
        longest = 0 if is_brief else min(_LONGEST_LINGER_SECONDS, self.deadline.timeout)
        for waited in pauses(self.deadline):
            has_left = self.client.call(lambda store: store.add(counter, 0))
            if has_left + len(self.lost) >= self.size - 1:
                return
            if waited < _LINGER_SECONDS:
                continue
            if waited > longest or not any(map(self.client.call, self.unread_checks)):
                return

    def _count_out(self, store: Any) -> None:
        """The last rank to leave deletes what is left under the prefix."""
        if self.rank == 0:
            answers = range(self._oldest_answer, self._next_answer)
            keys = [*self.garbage, *(self.key(_ANSWERS, place) for place in answers)]
            store.set(self.key("garbage"), pack(keys))
        if store.add(self.key("left"), 1) == self.size:
            listed = unpack(store.get(self.key("garbage")))
            for key in (*listed, *map(self.key, ("garbage", "closed", "left"))):
                store.delete_key(key)


def pauses(deadline: Deadline) -> Iterator[float]:
    """For a loop in which rank 0 polls. It yields the time so far, and pauses a little of that."""
    began = deadline.clock.now()
    while True:
        yield (waited := deadline.clock.now() - began)
        signals.deliver()
        time.sleep(min(max(0.0001, waited / 20), LONGEST_PAUSE))
