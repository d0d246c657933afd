"""The two ends of a channel: how reports reach rank 0 through the Store, and its answer the ranks.

A waiting rank blocks on a key of its own, in a thread and on a connection that do nothing else. So
it hears at once, and can end the wait by setting that key itself. Meanwhile it looks at the other
end's heartbeat once a second. What rank 0 needs from all ranks, they append to one key.
"""

from __future__ import annotations

import contextlib
import datetime
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.common.threads import Task, ensuring, note_progress
from shardkeep.coordinator.comm import store_client
from shardkeep.coordinator.comm.heartbeats import GONE, Beat, Heart, Listener, beat_interval
from shardkeep.coordinator.comm.store_client import StoreClient, peek
from shardkeep.errors import RankLostError

T = TypeVar("T")

# The Store logs each wait that runs out, and counts its milliseconds in 31 bits.
_FOR_EVER = datetime.timedelta(days=24)
_LINGER = 2.0
_LONGEST_LINGER = 30.0
_PATIENCE_WITH_A_WAIT = 1.0

# Keys outlive a torchrun restart, so nothing under these fixed names can be trusted. Each rank
# offers a fresh nonce there, and believes only the prefix that comes back under that nonce.
_HELLOS, _HELLO_COUNT, _KNOCK = "shardkeep/hellos", "shardkeep/hello-count", "shardkeep/knock"

_REPORTED, _READ = "reported", "read"
"""The ranks that have reported in this round, and that have read the last answer."""
_BEATS, _NEWS = "beats", "news"
"""The latest beats, which rank 0 clears; and the beats of ranks that leave, which it does not."""
_LOGS = (_REPORTED, _READ, _BEATS)


def _lines(log: bytes | None) -> dict[int, bytes]:
    """What each rank has last appended."""
    pairs = (line.partition(b":") for line in (log or b"").splitlines())
    return {int(rank): text for rank, _, text in pairs}


class End(ABC):
    """`listen` makes the listener for one wait, which raises once a rank counts as lost."""

    def __init__(
        self, store: Any, rank: int, size: int, deadline: Deadline, listen: Callable[[], Listener]
    ) -> None:
        self.rank, self.size, self.deadline = rank, size, deadline
        self.in_round = False
        self._listen = listen
        self._prefix = ""
        self._round = 0
        self._heart: Heart | None = None
        self._wait: tuple[Task[Any], str] | None = None
        """The blocking call under way, and the key that ends it."""
        self.link = StoreClient(store, deadline)
        try:
            self._waiter = StoreClient(store, deadline)
        except BaseException:
            self.link.close()
            raise

    def key(self, *parts: object) -> str:
        return "/".join(map(str, (self._prefix, *parts)))

    def key_of_round(self, *parts: object) -> str:
        """A key that is new after each round."""
        return self.key(self._round, *parts)

    def hurry(self) -> None:
        for link in (self.link, self._waiter):
            link.hurry(TIMEOUT_WHEN_LEAVING)

    def fall_silent(self) -> None:
        """Tell the other end that this one takes part in no further round."""
        if self._heart:
            self._heart.stop()

    def _block(self, key: str, call: Callable[[Any], T], look: Callable[[float], bool]) -> T:
        """Make a call that blocks until `key` is set. `look` is given the time about once a
        second. It raises to give up, and says True once the call has nothing left to wait for.
        """
        now, interval = self.deadline.clock.now, beat_interval(self.deadline)
        task, looked = self._waiter.begin(call), now()
        self._wait = task, key
        while not task.wait(self.deadline.interval):
            if self.rank == 0:
                note_progress(self.deadline)
            if now() - looked >= 0.9 * interval and look(looked := now()):
                break
        result = self._waiter.result(task)
        self._wait = None
        return result

    def _end_wait(self) -> None:
        if self._wait and not self._wait[0].is_done:
            task, key = self._wait
            with contextlib.suppress(RankLostError):
                self.link.call(lambda store: store.set(key, ""))
                task.wait(_PATIENCE_WITH_A_WAIT)
            if not task.is_done:
                self._waiter.give_up()
        self._wait = None

    def close(self) -> None:
        """Safe to call again."""

        def stop_heart() -> None:
            if self._heart:
                self._heart.stop()
                self._heart.join()
                self._heart = None

        def leave() -> None:
            has_opened = self._heart is not None
            stop_heart()
            self._end_wait()
            with contextlib.suppress(RankLostError):
                if has_opened and self._leave() == self.size:
                    self.link.call(self._delete_keys)

        def close_links() -> None:
            stop_heart()
            self._end_wait()
            ensuring(self.link.close, self._waiter.close)

        ensuring(close_links, leave)

    @abstractmethod
    def _leave(self) -> int:
        """Count this rank as having left, and return how many have."""

    def _delete_keys(self, store: Any) -> None:
        """The last rank to leave does this."""
        head = peek(store, answer := self.key(self._round, "answer"))
        store_client.retract(store, answer, int.from_bytes((head or b"")[:2], "big"))
        for name in (*_LOGS, _NEWS, "count", "beat", "left", "all-left", f"{self._round}/0"):
            store.delete_key(self.key(name))


class Hub(End):
    """Rank 0's end. The number of its requests in a round hardly grows with the ranks."""

    def __init__(
        self, store: Any, size: int, deadline: Deadline, listen: Callable[[], Listener]
    ) -> None:
        super().__init__(store, 0, size, deadline, listen)
        self._prefix = f"shardkeep/{secrets.token_hex(8)}"
        self._answer_parts = 0
        self._echoed: dict[int, bytes] = {}
        self._beats: dict[int, Beat] = {}
        self._reported: Sequence[int] = ()
        self._is_broken = False

    def open(self) -> None:
        def send(beat: bytes) -> None:
            self.link.call(lambda store: store.set(self.key("beat"), beat))

        self.link.call(lambda store: store.set(_KNOCK, ""))
        self._heart = Heart(send, self.deadline, lambda: self.in_round)

    def fall_silent(self) -> None:
        self._is_broken = True
        super().fall_silent()

    def gather(self) -> list[bytes]:
        """The reports of the other ranks. The first round also lets them in."""
        self._round += 1
        round_, others = self._round, range(1, self.size)
        wake = _KNOCK if round_ == 1 else self.key(round_, 0)
        listener, self._reported = self._listen(), ()

        def missing(store: Any) -> list[int]:
            self._reported = reported = list(_lines(peek(store, self.key(_REPORTED))))
            return sorted(set(others).difference(reported))

        def receive(store: Any) -> list[bytes] | None:
            store.wait([wake], _FOR_EVER)
            if round_ == 1:
                store.delete_key(wake)
                self._echo(store)
            if missing(store):
                return None
            self._clear_last_round(store, round_)
            return store_client.collect(store, [self.key(round_, "from", rank) for rank in others])

        def look(now: float) -> bool:
            # The beats are read first, so that a rank which reports and leaves is not called lost.
            beats, absent = self.link.call(lambda store: (self._hear(store), missing(store)))
            listener.hear(beats, absent, now)
            # The last rank may have died before it could wake this one.
            if not absent or round_ == 1:
                self.link.call(lambda store: store.set(wake, ""))
            return not absent

        looked = self.deadline.clock.now()
        while (reports := self._block(wake, receive, look)) is None:
            time.sleep(min(self.size * 1e-5, self.deadline.interval))  # Knocks may come in crowds.
            note_progress(self.deadline)
            if round_ > 1:
                self.link.call(lambda store: store.delete_key(wake))
            if (now := self.deadline.clock.now()) - looked > 2 * beat_interval(self.deadline):
                look(looked := now)
        return reports

    def _echo(self, store: Any) -> None:
        hellos = _lines(peek(store, _HELLOS)).items()
        new = {r: nonce for r, nonce in hellos if r < self.size and self._echoed.get(r) != nonce}
        self._echoed |= new
        keys = (f"shardkeep/echo/{nonce.decode()}" for nonce in new.values())
        store_client.set_all(store, dict.fromkeys(keys, self._prefix.encode()))

    def _clear_last_round(self, store: Any, round_: int) -> None:
        if round_ == 1:  # No rank can greet another channel before it has this one's answer.
            store_client.set_all(store, {_HELLOS: b"", _HELLO_COUNT: b"0", _KNOCK: b""})
        else:
            store_client.retract(store, self.key(round_ - 1, "answer"), self._answer_parts)
            store.delete_key(self.key(round_ - 1, 0))

    def _hear(self, store: Any) -> dict[int, Beat]:
        if log := peek(store, self.key(_BEATS)):
            store.set(self.key(_BEATS), "")  # This may lose a beat, and the next makes up for it.
        self._beats |= {rank: Beat.of(beat) for rank, beat in _lines(log).items()}
        for rank, beat in _lines(peek(store, self.key(_NEWS))).items():
            if beat == GONE or not self._beats.get(rank, Beat()).is_leaving:
                self._beats[rank] = Beat.of(beat)
        return self._beats

    def tell(self, answer: bytes) -> None:
        def send(store: Any) -> int:
            parts = store_client.post(store, self.key(self._round, "answer"), answer)
            # The logs are emptied and not deleted: some Stores' `append` would never end.
            store_client.set_all(store, dict.fromkeys(map(self.key, _LOGS), b""))
            wakes = (self.key(self._round, rank) for rank in range(1, self.size))
            store_client.set_all(store, dict.fromkeys(wakes, b""))
            return parts

        self._end_wait()
        self._answer_parts = self.link.call(send)

    def _leave(self) -> int:
        """This process may host the Store, so it first lets the others read the last answer."""
        now, all_left = self.deadline.clock.now, self.key("all-left")
        is_brief = self._is_broken or self.deadline.is_leaving
        began, longest = now(), _LINGER if is_brief else min(_LONGEST_LINGER, self.deadline.timeout)

        def has_unread(store: Any) -> bool:
            gone = (rank for rank, beat in self._hear(store).items() if beat.progress == GONE)
            return bool(set(self._reported).difference(_lines(peek(store, self.key(_READ))), gone))

        def look(time_: float) -> bool:
            waited = time_ - began
            is_over = waited >= _LINGER and (waited > longest or not self.link.call(has_unread))
            if is_over:
                self.link.call(lambda store: store.set(all_left, ""))
            return is_over

        with contextlib.suppress(RankLostError):
            self._block(all_left, lambda store: store.wait([all_left], _FOR_EVER), look)
        return self.link.call(lambda store: store.add(self.key("left"), 1))


class Spoke(End):
    """The end of any other rank."""

    _has_said_it_leaves = False
    _woken_by = ""
    """The key that ended the last wait. Rank 0's request may set it again, so it goes later."""

    def open(self) -> None:
        nonce = secrets.token_hex(16)
        echo, listener = f"shardkeep/echo/{nonce}", self._listen()

        def greet(store: Any) -> str:
            self._append(store, _HELLOS, nonce.encode())
            if store.add(_HELLO_COUNT, 1) >= self.size - 1:
                store.set(_KNOCK, "")
            store.wait([echo], _FOR_EVER)
            if not (prefix := peek(store, echo)):  # This rank has given up.
                store.delete_key(echo)
            return (prefix or b"").decode()

        def look(now: float) -> bool:
            listener.hear({}, [0], now)
            # A frozen Store is told from an absent rank 0 by the deadline of this call.
            return self.link.call(lambda store: store.check([echo]))

        self._prefix, self._woken_by = self._block(echo, greet, look), echo
        # While it waits for an answer, nobody listens to this rank's pulse.
        self._heart = Heart(self._send, self.deadline, lambda: self.in_round and not self._wait)

    def _append(self, store: Any, log: str, text: bytes = b"") -> None:
        store.append(log, b"%d:%s\n" % (self.rank, text))

    def _send(self, beat: bytes) -> None:
        is_leaving = Beat.of(beat).is_leaving
        is_news = beat == GONE or (is_leaving and not self._has_said_it_leaves)
        self._has_said_it_leaves = is_leaving
        log = self.key(_NEWS if is_news else _BEATS)
        self.link.call(lambda store: self._append(store, log, beat))

    def ask(self, message: bytes) -> bytes:
        self._round += 1
        round_, listener = self._round, self._listen()
        mine, answer = self.key(round_, "from", self.rank), self.key(round_, "answer")
        wake = self.key(round_, self.rank)

        def exchange(store: Any) -> tuple[int, bytes | None]:
            parts = store_client.post(store, mine, message)
            self._append(store, self.key(_REPORTED))
            if store.add(self.key("count"), 1) == round_ * (self.size - 1):
                store.set(_KNOCK if round_ == 1 else self.key(round_, 0), "")
            store.wait([wake], _FOR_EVER)
            return parts, store_client.message_at(store, answer)

        def look(now: float) -> bool:
            try:
                beat = self.link.call(lambda store: peek(store, self.key("beat")))
                listener.hear({0: Beat.of(beat or b"")}, [0], now)
            except RankLostError:  # Rank 0 may have answered before it left.
                is_done = self._wait and self._wait[0].is_done
                with contextlib.suppress(RankLostError):
                    is_done = is_done or self.link.call(lambda store: store.check([wake]))
                if not is_done:
                    raise
                return True
            return False

        def clear_up(store: Any) -> None:
            # No sooner: if rank 0 had seen the report and not fetched it, it would wait for ever.
            store_client.retract(store, mine, parts)
            store.delete_key(earlier)
            self._append(store, self.key(_READ))

        parts, data = self._block(wake, exchange, look)
        if data is None:
            raise RankLostError("Rank 0 has ended the call without this rank. See its log.")
        earlier, self._woken_by = self._woken_by, wake
        with contextlib.suppress(RankLostError):
            self._waiter.begin(clear_up)
        return data

    def _leave(self) -> int:
        def leave(store: Any) -> int:
            store.delete_key(self._woken_by)
            if (count := store.add(self.key("left"), 1)) == self.size - 1:
                store.set(self.key("all-left"), "")
            return count

        return self._waiter.call(leave)  # Behind the last round's clearing up.
