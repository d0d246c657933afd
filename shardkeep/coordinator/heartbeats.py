"""How a rank shows that it lives, and how another rank judges that."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardkeep.errors import RankLostError
from shardkeep.threads import Watch, start

GONE = b"gone"
_LEAVING = b"!"


class Beat(NamedTuple):
    """Before its first beat, a rank's key holds its host's name, which stands for the progress."""

    progress: bytes
    """It changes while the rank works, or waits on something that has a deadline of its own."""
    pulse: bytes
    """It changes while the rank is in a round and its process runs at all."""

    @classmethod
    def of(cls, data: bytes) -> Beat:
        progress, _, pulse = data.partition(b" ")
        return cls(progress, pulse)

    @property
    def is_leaving(self) -> bool:
        return self.pulse.endswith(_LEAVING)


class Heart:
    """A thread that sends this rank's beat whenever it has changed, and `GONE` when it stops."""

    def __init__(
        self, send: Callable[[bytes], object], watch: Watch, in_round: Callable[[], bool]
    ) -> None:
        self._send, self._watch, self._in_round = send, watch, in_round
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="shardkeep-heartbeat", daemon=True)
        start(self._thread)

    def _run(self) -> None:
        watch, pulse = self._watch, 0
        sent = b"%d 0" % watch.ticks
        with contextlib.suppress(RankLostError):
            while not self._is_stopped():
                pulse += self._in_round()
                beat = b"%d %d%s" % (watch.ticks, pulse, _LEAVING * watch.is_leaving)
                if beat != sent:
                    self._send(sent := beat)
            self._send(GONE)

    def _is_stopped(self) -> bool:
        try:
            return self._stops.get(timeout=self._watch.interval) is None
        except queue.Empty:
            return False

    def stop(self) -> None:
        self._stops.put(None)

    def join(self) -> None:
        self._thread.join()


class Silence(NamedTuple):
    """How long a rank's beat has stood still, in seconds."""

    of_progress: float
    of_pulse: float


class Listener:
    """Follows other ranks' beats through one wait."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._last: dict[int, tuple[Beat, float, float]] = {}

    def hear(
        self, beats: Mapping[int, Beat], ranks: Sequence[int], now: float
    ) -> dict[int, Silence]:
        silences = {}
        for rank in ranks:
            new = beats[rank]
            old, progressed, pulsed = self._last.get(rank, (new, self._began, self._began))
            progressed = now if new.progress != old.progress else progressed
            pulsed = now if new != old else pulsed
            self._last[rank] = new, progressed, pulsed
            silences[rank] = Silence(now - progressed, now - pulsed)
        return silences
