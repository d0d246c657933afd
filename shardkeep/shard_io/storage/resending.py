"""Hedged requests: one that is far slower than others of its kind is sent again, as a *copy*.

The copies race, and the first answer counts. So a wrong guess costs only one request.
This knows no client: a request is any coroutine that tells a `Meter` of the bytes that it moves.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import errno
import math
import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import note_progress, raise_if_abandoned

T = TypeVar("T")

LEAST_WAIT = 0.2
"""No request is sent again sooner than this, in seconds."""
_WAIT_WITHOUT_HISTORY = 1.0
_LONGEST_WAIT = 15.0
"""A request that has stood still for this long, or for a tenth of the timeout, counts as lost."""
_MOST_HEDGED = 4
"""How many requests may have a second copy. If more are slow, the link may be the cause."""
_HISTORY_LENGTH = 64
_LEAST_SLEEP, _LONGEST_SLEEP = 0.05, 0.4
"""A request sleeps until it would be slow, but others that end meanwhile change what that means."""
PIECE_BYTES = 256 << 10

_unanswered: dict[concurrent.futures.Future[None], Collection[str]] = {}
"""The requests that have a copy which may still take effect, and the paths that each changes."""


class Meter:
    """The progress of one copy of a request."""

    def __init__(self) -> None:
        self.began = self.last_moved = time.monotonic()
        self.nbytes = 0
        self.longest_pause = 0.0
        self.is_over = False
        """Whether the caller has gone on, and may use its memory for something else."""
        self.lock = threading.Lock()
        """Held while the caller's memory is written, and while `is_over` is set."""

    def end(self) -> None:
        with self.lock:
            self.is_over = True

    def moved(self, nbytes: int) -> None:
        """Call this before the caller's memory is written, or after it has been read."""
        if self.is_over:
            raise OSError(errno.ECANCELED, "the request has ended")
        now = time.monotonic()
        self.longest_pause = max(self.longest_pause, now - self.last_moved)
        self.last_moved, self.nbytes = now, self.nbytes + nbytes


class Body:
    """The bytes of an upload, which a client reads a piece at a time."""

    def __init__(self, data: memoryview, meter: Meter) -> None:
        self._data, self._meter = data, meter
        self._at = 0

    def __len__(self) -> int:
        return len(self._data)

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self))[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        piece = self._piece(self._at, len(self) if size is None or size < 0 else size)
        self._at += len(piece)
        return piece

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        # aiohttp reads a file in an executor, which refuses work once the main thread has ended.
        for at in range(0, len(self), PIECE_BYTES):
            yield memoryview(self._piece(at, PIECE_BYTES))

    def _piece(self, at: int, size: int) -> bytes:
        # Not a view, because a connection sends what it holds even after the request has ended.
        piece = bytes(self._data[at : at + size])
        self._meter.moved(len(piece))
        return piece


class LatencyHistory:
    """How long one client's recent requests took, and how long they stood still, by their kind."""

    def __init__(self) -> None:
        self.hedged: set[object] = set()
        self.under_way: Counter[Hashable] = Counter()
        self._recent: dict[Hashable, deque[tuple[float, float, int]]]
        self._recent = defaultdict(lambda: deque(maxlen=_HISTORY_LENGTH))

    def add(self, kind: Hashable, meter: Meter) -> None:
        self._recent[kind].append(
            (meter.last_moved - meter.began, meter.longest_pause, meter.nbytes)
        )

    def slow_at(self, kind: Hashable, meter: Meter, backoff: int) -> float:
        """When a request will have taken, or stood still, twice as long as most of its kind."""
        if not (recent := self._recent[kind]):
            if self.under_way[kind] > 1:  # The first of those to end will show what is usual.
                return math.inf
            return meter.last_moved + backoff * max(LEAST_WAIT, _WAIT_WITHOUT_HISTORY)
        columns = zip(*recent, strict=True)
        duration, pause, nbytes = (sorted(it)[len(recent) * 3 // 4] for it in columns)
        stalled_at = meter.last_moved + backoff * max(LEAST_WAIT, 2 * pause)
        overdue_at = meter.began + backoff * max(LEAST_WAIT, 2 * duration)
        return stalled_at if meter.nbytes > nbytes else min(stalled_at, overdue_at)


class HedgedRequest(Generic[T]):
    """One request and its copies.

    Args:
        send: Makes one copy.
        kind: Equal for requests that should take about as long as each other.
        changes: The paths on which a late copy could undo a later call. Such a copy is not
            cancelled, which would hide when it takes effect. Later calls `wait_for` it.
        is_transient: Whether an error is no answer, so that the other copies should go on.
    """

    def __init__(
        self,
        send: Callable[[Meter], Coroutine[Any, Any, T]],
        kind: Hashable,
        changes: Collection[str],
        is_transient: Callable[[Exception], bool],
    ) -> None:
        self._send, self._kind, self._changes = send, kind, changes
        self._is_transient = is_transient
        self._meters: list[Meter] = []
        self._is_over = False
        self._copies: dict[asyncio.Task[T], Meter] = {}
        """Those that are under way. Only the loop's thread uses this."""

    def run(
        self, loop: asyncio.AbstractEventLoop, history: LatencyHistory, deadline: Deadline
    ) -> T:
        """Wait for the first answer. The request is cancelled if this thread is given up on."""
        wait_for(self._changes, deadline)
        longest_wait = max(LEAST_WAIT, min(_LONGEST_WAIT, deadline.timeout / 10))
        future = asyncio.run_coroutine_threadsafe(self._race(history, longest_wait), loop)
        try:
            furthest = 0
            while not concurrent.futures.wait([future], deadline.interval).done:
                raise_if_abandoned()
                if (nbytes := max((it.nbytes for it in self._meters), default=0)) > furthest:
                    furthest = nbytes
                    note_progress(deadline)
            return future.result()
        finally:
            self._is_over = True
            for meter in self._meters:
                meter.end()
            future.cancel()
            del future  # Otherwise an error and this frame would form a cycle.

    async def _race(self, history: LatencyHistory, longest_wait: float) -> T:
        self._send_copy()
        history.under_way[self._kind] += 1
        try:
            copy, meter = await self._first_answer(history, longest_wait)
            if not copy.exception():
                meter.moved(0)
                history.add(self._kind, meter)
            if self._changes and self._copies:
                self._let_others_finish(longest_wait)
            try:
                return copy.result()
            finally:
                del copy
        finally:
            history.hedged.discard(self)
            history.under_way[self._kind] -= 1
            while self._copies:
                self._copies.popitem()[0].cancel()

    async def _first_answer(
        self, history: LatencyHistory, longest_wait: float
    ) -> tuple[asyncio.Task[T], Meter]:
        wait = LEAST_WAIT
        while True:
            ended, _ = await asyncio.wait(
                self._copies, timeout=wait, return_when=asyncio.FIRST_COMPLETED
            )
            for copy in ended:
                meter, error = self._copies.pop(copy), copy.exception()
                if not (
                    self._copies and isinstance(error, Exception) and self._is_transient(error)
                ):
                    return copy, meter
            backoff = 2 ** (len(self._meters) - 1)
            lost_at = max(it.last_moved for it in self._meters) + longest_wait * backoff
            slow_at = history.slow_at(self._kind, self._meters[-1], backoff)
            left = min(lost_at, slow_at) - time.monotonic()
            wait = min(max(left, _LEAST_SLEEP), _LONGEST_SLEEP)
            has_room = self in history.hedged or len(history.hedged) < _MOST_HEDGED
            if has_room and left < 0:
                history.hedged.add(self)
                self._keep_only_the_furthest()
                self._send_copy()

    def _keep_only_the_furthest(self) -> None:
        """On a slow link, each further copy would make all of them slower."""
        if self._changes:
            return
        furthest = max(self._copies, key=lambda it: self._copies[it].nbytes)
        for copy in self._copies.keys() - {furthest}:
            self._copies.pop(copy).end()
            copy.cancel()

    def _send_copy(self) -> None:
        self._meters.append(meter := Meter())
        if self._is_over:  # The caller may have gone through the meters just before that.
            meter.end()
        copy = asyncio.ensure_future(self._send(meter))
        copy.add_done_callback(lambda it: it.cancelled() or it.exception())  # Or asyncio logs it.
        self._copies[copy] = meter

    def _let_others_finish(self, seconds: float) -> None:
        """Leave the other copies running, and make later changes to their paths wait for them."""
        copies, self._copies = list(self._copies), {}
        ending = asyncio.run_coroutine_threadsafe(_end(copies, seconds), asyncio.get_running_loop())
        _unanswered[ending] = self._changes
        ending.add_done_callback(_unanswered.pop)


async def _end(copies: list[asyncio.Task[Any]], seconds: float) -> None:
    for copy in (await asyncio.wait(copies, timeout=seconds))[1]:
        copy.cancel()


def wait_for(paths: Collection[str], deadline: Deadline) -> None:
    """Return once no copy of an earlier request can change these paths."""
    earlier = [it for it, changes in _unanswered.copy().items() if set(changes) & set(paths)]
    while concurrent.futures.wait(earlier, deadline.interval).not_done:
        raise_if_abandoned()


@atexit.register
def _wait_for_all() -> None:
    """The next program knows nothing of this one's requests."""
    concurrent.futures.wait(_unanswered.copy(), _LONGEST_WAIT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unanswered.clear)
