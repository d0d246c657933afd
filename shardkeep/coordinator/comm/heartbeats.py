"""How a rank shows that it is alive, and how another rank decides that it is lost."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from shardkeep.common import threads
from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.errors import RankLostError, log

WARN_AFTER = 30.0
GONE = b"gone"
"""The last heartbeat of a rank that takes part in no further round."""
_LEAVING = b"!"


class Beat(NamedTuple):
    """One heartbeat. Only changes in its fields mean anything."""

    progress: bytes = b""
    """Changes while the rank works, or waits on something that has a deadline of its own."""
    pulse: bytes = b""
    """Changes while the rank is in a round and its process runs at all."""

    @classmethod
    def parse(cls, data: bytes) -> Beat:
        progress, _, pulse = data.partition(b" ")
        return cls(progress, pulse)

    @property
    def is_leaving(self) -> bool:
        return self.pulse.endswith(_LEAVING)


def beat_interval(deadline: Deadline) -> float:
    """How often a rank sends its heartbeat, and reads another's. Each is a request to the Store."""
    return min(1.0, deadline.timeout / 10)


class _Sender(Protocol):
    deadline: Deadline
    is_leaving: bool

    @property
    def is_pulsing(self) -> bool: ...

    def send_beat(self, beat: bytes) -> None: ...


class HeartbeatSender:
    """A thread that sends an endpoint's heartbeat whenever it changes, and `GONE` at the end."""

    def __init__(self, endpoint: _Sender) -> None:
        self._endpoint = endpoint
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardkeep-heartbeat", daemon=True)
        threads.start(self._thread)

    def _run(self) -> None:
        endpoint, progress, pulse = self._endpoint, self._endpoint.deadline.progress, 0
        last_sent = b"%d 0" % progress.count
        with contextlib.suppress(RankLostError):
            while not self._stop.wait(beat_interval(endpoint.deadline)):
                pulse += endpoint.is_pulsing
                beat = b"%d %d%s" % (progress.count, pulse, _LEAVING * endpoint.is_leaving)
                if beat != last_sent:
                    endpoint.send_beat(beat)
                    last_sent = beat
            endpoint.send_beat(GONE)

    def stop(self) -> None:
        self._stop.set()

    def join(self) -> None:
        self._thread.join()


class _Observation(NamedTuple):
    beat: Beat
    progressed_at: float
    pulsed_at: float


class HeartbeatMonitor:
    """Follows other ranks' heartbeats through one wait, and raises once a rank counts as lost.

    `name` spells ranks for a message, and `hint` says what may have become of them.
    """

    def __init__(
        self, rank: int, deadline: Deadline, name: Callable[[Sequence[int]], str], hint: str
    ) -> None:
        self._rank, self._deadline, self._name, self._hint = rank, deadline, name, hint
        self._began = deadline.clock.now()
        self._seen: dict[int, _Observation] = {}
        self._has_warned = False

    def check(
        self, beats: Mapping[int, Beat], missing: Sequence[int], now: float, *, is_leaving: bool
    ) -> None:
        """`missing` are the ranks that are being waited for. `is_leaving` is about this rank."""
        seen = {rank: self._observe(rank, beats.get(rank, Beat()), now) for rank in missing}
        if gone := [rank for rank, it in seen.items() if it.beat.progress == GONE]:
            raise RankLostError(f"The call was abandoned by {self._name(gone)}. {self._hint}")
        # The other ranks wait a little longer than rank 0, so that it can name the lost one.
        grace = 4 * self._deadline.interval if self._rank else 0
        stalled = {rank: now - it.progressed_at for rank, it in seen.items()}
        self._raise_if_silent(stalled, self._deadline.timeout, grace)
        if is_leaving or any(beat.is_leaving for beat in beats.values()):
            pulseless = {rank: now - it.pulsed_at for rank, it in seen.items()}
            self._raise_if_silent(pulseless, TIMEOUT_WHEN_LEAVING, grace)
        late = [rank for rank, seconds in stalled.items() if seconds > WARN_AFTER]
        if late and not self._has_warned:
            self._has_warned, named = True, self._name(late)
            log.warning("Rank %d is still waiting for %s. %s", self._rank, named, self._hint)

    def _observe(self, rank: int, beat: Beat, now: float) -> _Observation:
        last = self._seen.get(rank) or _Observation(beat, self._began, self._began)
        self._seen[rank] = _Observation(
            beat,
            progressed_at=now if beat.progress != last.beat.progress else last.progressed_at,
            pulsed_at=now if beat != last.beat else last.pulsed_at,
        )
        return self._seen[rank]

    def _raise_if_silent(self, silences: Mapping[int, float], limit: float, grace: float) -> None:
        if silent := [rank for rank, seconds in silences.items() if seconds > limit + grace]:
            raise RankLostError(f"No word from {self._name(silent)} for {limit:g} s. {self._hint}")
