"""How a rank shows that it lives, and how another rank judges that."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.common.threads import start
from shardkeep.errors import RankLostError, log

WARN_AFTER = 30.0
GONE = b"gone"
_LEAVING = b"!"


class Beat(NamedTuple):
    progress: bytes = b""
    """It changes while the rank works, or waits on something that has a deadline of its own."""
    pulse: bytes = b""
    """It changes while the rank is in a round and its process runs at all."""

    @classmethod
    def of(cls, data: bytes) -> Beat:
        progress, _, pulse = data.partition(b" ")
        return cls(progress, pulse)

    @property
    def is_leaving(self) -> bool:
        return self.pulse.endswith(_LEAVING)


_UNHEARD = Beat()


def beat_interval(deadline: Deadline) -> float:
    """How often a rank sends its beat, and looks at another's. Each is a request to the Store."""
    return min(1.0, deadline.timeout / 10)


class Heart:
    """A thread that sends this rank's beat whenever it has changed, and `GONE` when it stops."""

    def __init__(
        self, send: Callable[[bytes], object], deadline: Deadline, in_round: Callable[[], bool]
    ) -> None:
        self._send, self._watch, self._in_round = send, deadline, in_round
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="shardkeep-heartbeat", daemon=True)
        start(self._thread)

    def _run(self) -> None:
        deadline, pulse = self._watch, 0
        sent = b"%d 0" % deadline.progress.count
        with contextlib.suppress(RankLostError):
            while not self._is_stopped():
                pulse += self._in_round()
                beat = b"%d %d%s" % (deadline.progress.count, pulse, _LEAVING * deadline.is_leaving)
                if beat != sent:
                    self._send(sent := beat)
            self._send(GONE)

    def _is_stopped(self) -> bool:
        try:
            return self._stops.get(timeout=beat_interval(self._watch)) is None
        except queue.Empty:
            return False

    def stop(self) -> None:
        self._stops.put(None)

    def join(self) -> None:
        self._thread.join()


class Listener:
    """Follows other ranks' beats through one wait, and raises once one of them counts as lost.

    `name` spells ranks for a message, and `hint` says what may have become of them.
    """

    def __init__(
        self, rank: int, deadline: Deadline, name: Callable[[Sequence[int]], str], hint: str
    ) -> None:
        self._rank, self._watch, self._name, self._hint = rank, deadline, name, hint
        self._began = deadline.clock.now()
        self._last: dict[int, tuple[Beat, float, float]] = {}
        """Each rank's beat, and when its progress and its pulse last changed."""
        self._has_warned = False

    def hear(self, beats: Mapping[int, Beat], missing: Sequence[int], now: float) -> None:
        for rank in missing:
            new = beats.get(rank, _UNHEARD)
            old, progressed, pulsed = self._last.get(rank, (new, self._began, self._began))
            progressed = now if new.progress != old.progress else progressed
            self._last[rank] = new, progressed, now if new != old else pulsed
        if gone := [rank for rank in missing if self._last[rank][0].progress == GONE]:
            raise RankLostError(f"The call was abandoned by {self._name(gone)}. {self._hint}")
        # The other ranks wait a little longer than rank 0, so that it can name the lost one.
        grace = 4 * self._watch.interval if self._rank else 0
        self._check(missing, 1, now - grace, self._watch.timeout)
        if self._watch.is_leaving or any(beat.is_leaving for beat in beats.values()):
            self._check(missing, 2, now - grace, TIMEOUT_WHEN_LEAVING)
        late = [rank for rank in missing if now - self._last[rank][1] > WARN_AFTER]
        if late and not self._has_warned:
            self._has_warned, named = True, self._name(late)
            log.warning("Rank %d is still waiting for %s. %s", self._rank, named, self._hint)

    def _check(self, ranks: Sequence[int], sign: Literal[1, 2], now: float, limit: float) -> None:
        if silent := [rank for rank in ranks if now - self._last[rank][sign] > limit]:
            raise RankLostError(f"No word from {self._name(silent)} for {limit:g} s. {self._hint}")
