"""How a rank shows that it is alive, and how another rank decides that it is lost."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from shardkeep.common import threads
from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.coordinator.comm.connections import Connections
from shardkeep.errors import RankLostError, log

WARN_AFTER = 30.0
USUAL_INTERVAL = 1.0
GONE = b"gone"
"""The last heartbeat of a rank that takes part in no further round."""
SILENT = b"silent"
"""Stands for rank 0's heartbeat once some other rank has given up on it."""
TIMEOUT_WHEN_CLOSED = 1.0
"""How long a job that is exiting on an error waits for a silent rank whose link has closed."""
_LEAVING = b"!"


class Beat(NamedTuple):
    """One heartbeat. In the first three fields only a change means anything."""

    progress: bytes = b""
    """Changes while the rank works, or waits on something that has a deadline of its own."""
    pulse: bytes = b""
    """Changes while the rank is in a round and its process runs at all."""
    idle_pulse: bytes = b""
    """Changes, less often, while the rank is in no round and its process runs at all."""
    completed_rounds: bytes = b""
    closed_links: bytes = b""
    """The ranks whose link to this one has closed, with commas between them."""

    @classmethod
    def parse(cls, data: bytes) -> Beat:
        return cls(*data.split(b" "))

    @property
    def is_leaving(self) -> bool:
        return self.pulse.endswith(_LEAVING)


def beat_interval(deadline: Deadline, *, is_urgent: bool = False) -> float:
    """How often a rank sends its heartbeat, and reads another's. Each is a request to the Store."""
    return min(TIMEOUT_WHEN_CLOSED / 10 if is_urgent else USUAL_INTERVAL, deadline.timeout / 10)


class _Sender(Protocol):
    connections: Connections
    deadline: Deadline
    open_rounds: int
    completed_rounds: int

    @property
    def is_pulsing(self) -> bool: ...

    def send_beat(self, beat: bytes) -> None: ...


class HeartbeatSender:
    """A thread that sends an endpoint's heartbeat whenever it changes, and `GONE` at the end."""

    def __init__(self, endpoint: _Sender) -> None:
        self._endpoint = endpoint
        self._is_stopped = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardkeep-heartbeat", daemon=True)
        threads.start(self._thread)

    def _run(self) -> None:
        endpoint, deadline = self._endpoint, self._endpoint.deadline
        connections, closed = endpoint.connections, b""
        pulse, idle_seconds, last_round, last_sent = 0, 0.0, None, None
        with contextlib.suppress(RankLostError):
            while True:
                # A live rank whose links have failed must show that soon: see the monitor.
                interval = beat_interval(deadline, is_urgent=bool(closed))
                if self._woken.wait(interval):
                    self._woken.clear()
                if self._is_stopped:
                    break
                round_ = endpoint.completed_rounds if endpoint.open_rounds else None
                is_waiting = round_ is not None and round_ == last_round
                peers = connections.closed_links() if is_waiting or connections.is_leaving else ()
                closed, last_round = b",".join(b"%d" % peer for peer in peers), round_
                pulse += endpoint.is_pulsing
                idle_seconds += interval * (round_ is None)
                beat = b"%d %d%s %d %d %s" % (
                    deadline.progress.count,
                    pulse,
                    _LEAVING * connections.is_leaving,
                    idle_seconds // (deadline.timeout / 5),
                    endpoint.completed_rounds,
                    closed,
                )
                if beat != last_sent or closed:  # Rank 0 may miss a beat, and must not miss this.
                    endpoint.send_beat(beat)
                    last_sent = beat
            endpoint.send_beat(GONE)

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()

    def join(self) -> None:
        self._thread.join()


class Patience(NamedTuple):
    """How long a rank may be late for a call, if that is longer than the timeout."""

    seconds: float = 0.0
    is_meeting: bool = False
    """Whether this is a channel's first round, in which a late rank may have no heartbeat yet."""


class _Observation(NamedTuple):
    beat: Beat
    progressed_at: float
    pulsed_at: float
    idled_at: float


class HeartbeatMonitor:
    """Follows other ranks' heartbeats through one wait, and raises once a rank counts as lost.

    `name` spells ranks for a message, and `hint` says what may have become of them.
    """

    def __init__(
        self,
        connections: Connections,
        deadline: Deadline,
        patience: Patience,
        name: Callable[[Sequence[int]], str],
        hint: str,
    ) -> None:
        self._connections, self._deadline, self._patience = connections, deadline, patience
        self._name, self._hint = name, hint
        self._began = deadline.clock.now()
        self._seen: dict[int, _Observation] = {}
        self._has_warned = False

    def check(self, beats: Mapping[int, Beat], missing: Sequence[int], now: float) -> None:
        """`missing` are the ranks that are being waited for."""
        connections, timeout = self._connections, self._deadline.timeout
        seen = {rank: self._observe(rank, beats.get(rank, Beat()), now) for rank in missing}
        if gone := [rank for rank, it in seen.items() if it.beat.progress == GONE]:
            raise RankLostError(f"The call was abandoned by {self._name(gone)}. {self._hint}")
        if 0 in seen and seen[0].beat.progress == SILENT:
            raise RankLostError(
                f"No word from {self._name([0])}, as another rank has found. {self._hint}"
            )
        # The other ranks wait a little longer than rank 0, so that it can name the lost one.
        grace = 4 * self._deadline.interval if connections.rank else 0
        stalled = {rank: now - it.progressed_at for rank, it in seen.items()}
        self._raise_if_silent(stalled, max(timeout, self._patience.seconds), grace)
        beating = [r for r, it in seen.items() if any(it.beat) or not self._patience.is_meeting]
        silent = {rank: min(stalled[rank], now - seen[rank].idled_at) for rank in beating}
        self._raise_if_silent(silent, timeout, grace)
        if connections.is_leaving or any(beat.is_leaving for beat in beats.values()):
            pulseless = {rank: now - it.pulsed_at for rank, it in seen.items()}
            closed = self._closed_links(beats).intersection(pulseless)
            self._raise_if_silent({it: pulseless[it] for it in closed}, TIMEOUT_WHEN_CLOSED, 0)
            self._raise_if_silent(pulseless, TIMEOUT_WHEN_LEAVING, grace)
        late = [rank for rank, seconds in stalled.items() if seconds > WARN_AFTER]
        if late and not self._has_warned:
            self._has_warned, named = True, self._name(late)
            log.warning("Rank %d is still waiting for %s. %s", connections.rank, named, self._hint)

    def _closed_links(self, beats: Mapping[int, Beat]) -> set[int]:
        """A link also closes when it is cut, so this alone does not show that a rank has died."""
        listed = (beat.closed_links.split(b",") for beat in beats.values() if beat.closed_links)
        return {*self._connections.closed_links(), *(int(it) for some in listed for it in some)}

    def _observe(self, rank: int, beat: Beat, now: float) -> _Observation:
        last = self._seen.get(rank) or _Observation(beat, self._began, self._began, self._began)
        is_idle = self._patience.seconds and beat.idle_pulse != last.beat.idle_pulse
        self._seen[rank] = _Observation(
            beat,
            progressed_at=now if beat.progress != last.beat.progress else last.progressed_at,
            pulsed_at=now if beat[:2] != last.beat[:2] else last.pulsed_at,
            idled_at=now if is_idle else last.idled_at,
        )
        return self._seen[rank]

    def _raise_if_silent(self, silences: Mapping[int, float], limit: float, grace: float) -> None:
        if silent := sorted(rank for rank, seconds in silences.items() if seconds > limit + grace):
            self._connections.lost.update(silent)
            raise RankLostError(f"No word from {self._name(silent)} for {limit:g} s. {self._hint}")
