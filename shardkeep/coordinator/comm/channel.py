"""How ranks agree: in a round every rank reports, rank 0 decides, and every rank gets an answer.

    with channel.round(TOTAL) as total:
        count = count_things()                  # on every rank
        if counts := total.gather(count):       # true on rank 0 only
            total.broadcast(sum(counts))
    print(total.answer)                         # on every rank

If the block raises on any rank, it raises the same error on all of them. Rounds go through the c10d
Store and never through the process group, so a background save cannot become entangled with
training's collectives.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple

from shardkeep.common.deadline import Deadline
from shardkeep.common.lazy import dist, torch_private
from shardkeep.common.machine import machine
from shardkeep.common.records import pack, unpack
from shardkeep.coordinator.comm.connections import Connections
from shardkeep.coordinator.comm.endpoint import MAIN
from shardkeep.coordinator.comm.follower import FollowerEndpoint
from shardkeep.coordinator.comm.heartbeats import HeartbeatMonitor, Patience
from shardkeep.coordinator.comm.leader import LeaderEndpoint
from shardkeep.coordinator.comm.messages import Answer, Failure, Report, Round
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.errors import (
    CheckpointError,
    CorruptCheckpointError,
    RankLostError,
    UsageError,
    some,
)

ErrorHook = Callable[[CheckpointError], CheckpointError]

_HINT_IF_ABSENT = (
    "Either it has died or frozen, or it has not made the call, as happens when a call is under "
    "`if rank == 0`. See that rank's log."
)
_HINT_IF_UNDER_WAY = (
    "It had made the call, and has since died, been interrupted or cut off, or stood still, as in "
    "a `state_dict` that blocks or a call that holds the GIL. See that rank's log."
)


class _Hosts(NamedTuple):
    """The ranks on each host and on its machine, in a form that a uniform job does not grow."""

    host_of_rank_0: str
    usual_counts: tuple[int, int]
    other_counts: Mapping[str, tuple[int, int]]
    """By machine and host name, joined."""


_HELLO = Round[tuple[str, str], _Hosts]("hello")


def join(process_group: Any, collective: bool, deadline: Deadline) -> Channel:
    """Open a channel among the ranks that a caller's `process_group` and `collective` name."""
    if not collective:
        if process_group is not None:
            raise UsageError("Pass `process_group` or `collective=False`, not both.")
        return Channel(0, 1, deadline)
    is_default = process_group is None
    if is_default and dist.is_available() and dist.is_initialized():
        process_group = dist.group.WORLD
    if process_group is None:
        if os.environ.get("WORLD_SIZE", "1").strip() not in ("", "0", "1"):
            raise UsageError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so each "
                "process would take itself for rank 0. Call `init_process_group` first, or pass "
                "`collective=False` if this process is to act alone."
            )
        return Channel(0, 1, deadline)
    if not isinstance(process_group, dist.ProcessGroup):
        raise UsageError(
            "`process_group` is not a group that this rank is in. Only its members make the call."
        )
    channel = Channel(process_group.rank(), process_group.size(), deadline)
    channel.follows_default_group = is_default
    if channel.size > 1:
        channel.group_timeout = torch_private.timeout_of(process_group)
        channel.connect(process_group.get_group_store())
    return channel


class Channel:
    """A sequence of rounds. One thread uses it at a time; `open_subchannel` gives one to another.

    A rank that is working, or waiting on something with a deadline of its own, shows that in its
    heartbeat. The other ranks wait for it for as long as the heartbeat changes. A live rank that
    has yet to make the call is waited for as long as a collective would wait.
    """

    def __init__(self, rank: int, size: int, deadline: Deadline) -> None:
        self.rank = rank
        self.size = size
        self.deadline = deadline
        self.host = socket.gethostname()
        self.ranks_on_host = self.ranks_on_machine = 1
        """A host is what has a name of its own. Containers make several hosts of one machine."""
        self.follows_default_group = False
        """Whether `rank` and `size` came from the default process group."""
        self.group_timeout = 0.0
        """How long the process group waits for a rank, in seconds."""
        self.endpoint: LeaderEndpoint | FollowerEndpoint | None = None
        """None in a job of one rank."""
        self.broken: RankLostError | None = None
        """Why the ranks are no longer in the same round. Every later round raises this."""
        self.is_leaving = False
        """Whether the program is exiting because of an error."""
        self._hosts = {rank: self.host}
        """By rank. Only rank 0 knows them all."""
        self._all_joined_call: bool | None = None
        """Whether the current `call` has completed a round. None until the first `call`."""
        self._is_meeting = False
        """Whether a rank that is late for this round may have no heartbeat yet."""
        self._subchannels: list[Channel] = []
        self._side_channels = 0
        self.links = PeerLinks(self, "relay")
        """Those over which large answers spread."""
        self._resources = contextlib.ExitStack()

    def connect(self, store: Any) -> None:
        """Meet the other ranks on a c10d Store."""
        try:
            self._is_meeting = True
            self._open_endpoint(Connections(store, self.rank, self.size, self.deadline), MAIN)
            with self.round(_HELLO) as hello:
                if places := hello.gather(place := (machine(), self.host)):
                    self._hosts = {rank: host for rank, (_, host) in enumerate(places)}
                    hello.broadcast(_count_ranks(places))
        except BaseException:
            self.close()
            raise
        self._hosts[0] = hello.answer.host_of_rank_0
        counts = hello.answer.other_counts.get("".join(place), hello.answer.usual_counts)
        self.ranks_on_host, self.ranks_on_machine = counts

    def open_subchannel(self, name: str, deadline: Deadline) -> Channel:
        """An independent sequence of rounds among the same ranks, which closes with this one."""
        subchannel = self._open_sibling(name, deadline)
        self._subchannels.append(subchannel)
        self._resources.callback(subchannel.close)
        return subchannel

    def open_side_channel(self, deadline: Deadline) -> Channel:
        """Like a subchannel, but it may outlive this one. All ranks open them in the same order."""
        self._side_channels += 1
        side_channel = self._open_sibling(f"side-{self._side_channels}", deadline)
        side_channel._is_meeting = True
        return side_channel

    def _open_sibling(self, stream: str, deadline: Deadline) -> Channel:
        sibling = Channel(self.rank, self.size, deadline)
        sibling.ranks_on_host, sibling._hosts = self.ranks_on_host, self._hosts
        sibling.ranks_on_machine = self.ranks_on_machine
        sibling.group_timeout = self.group_timeout
        if self.endpoint:
            if not self.endpoint.connections.share():
                raise UsageError("This Checkpointer is closed. Open another.")
            sibling._open_endpoint(self.endpoint.connections, stream)
        return sibling

    def _open_endpoint(self, connections: Connections, stream: str) -> None:
        self._resources.callback(connections.close, is_main=stream == MAIN)
        self._resources.callback(self.links.close)
        kind = FollowerEndpoint if self.rank else LeaderEndpoint
        self.endpoint = kind(connections, stream, self.deadline)
        self._resources.callback(self.endpoint.close)
        if stream == MAIN:
            self.endpoint.shake_hands(self.new_monitor())
        self.endpoint.start()

    def round(
        self, kind: Round[Report, Answer], *, on_error: ErrorHook | None = None
    ) -> OpenRound[Report, Answer]:
        """A round, for a `with` block.

        If the round fails, `on_error` runs on rank 0 before any other rank hears of the failure.
        It returns the error that all ranks raise.
        """
        return OpenRound(self, kind, on_error)

    def all_or_none(self, name: str) -> OpenRound[None, None]:
        """A round with no messages: the block succeeds on every rank, or raises on every rank."""
        return self.round(Round[None, None](name))

    def barrier(self, name: str) -> None:
        with self.all_or_none(name):
            pass

    @contextlib.contextmanager
    def checking_arguments(self) -> Iterator[None]:
        """For checks that come just before a round. It costs nothing unless they fail.

        Their error takes the place of this rank's report in that round, so all ranks raise it.
        """
        try:
            yield
        except Exception:
            with self.call(), self.all_or_none("arguments"):
                raise

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Group the rounds of one public call. If it is interrupted, other ranks hear at once."""
        self._require_same_ranks()
        self._all_joined_call = False
        try:
            yield
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self.mark_broken(interrupt)
            raise

    def _require_same_ranks(self) -> None:
        """The channel outlives its process group, but cannot serve a new one with other ranks."""
        if not (self.follows_default_group and dist.is_initialized()):
            return
        rank, size = dist.get_rank(), dist.get_world_size()
        if (rank, size) != (self.rank, self.size):
            raise UsageError(
                f"The process group was made again: this process was rank {self.rank} of "
                f"{self.size} when the Checkpointer was opened, and is now rank {rank} of {size}. "
                "Close the Checkpointer before `destroy_process_group`, and open another after "
                "`init_process_group`."
            )

    def mark_leaving(self) -> None:
        """Note that the program is exiting on an error, perhaps because a rank has died.

        From now on, no rank waits long for one that shows no sign of life. A round among live ranks
        still takes as long as it needs.
        """
        self.is_leaving = True
        if self.endpoint:
            self.endpoint.mark_leaving()
        for subchannel in self._subchannels:
            subchannel.mark_leaving()

    def watch(self, links: PeerLinks) -> None:
        """A job that is leaving waits only briefly for a rank whose link among these has closed."""
        if self.endpoint:
            self.endpoint.connections.closed_links = links.closed

    def set_flag(self, name: str, *, is_set: bool) -> None:
        """A flag lets one rank call the others to a round. They must poll it."""
        if endpoint := self.endpoint:
            key = endpoint.key("flag", name)
            endpoint.client.call(lambda it: it.set(key, "") if is_set else it.delete_key(key))

    def is_flag_set(self, name: str) -> bool:
        endpoint = self.endpoint
        return endpoint is not None and endpoint.client.call(
            lambda store: store.check([endpoint.key("flag", name)])
        )

    def name(self, ranks: Sequence[int]) -> str:
        """Spell ranks for a message, with their hosts where this rank knows them."""
        named = some(f"{r} (on {self._hosts[r]})" if r in self._hosts else r for r in ranks)
        return f"rank {named}" if len(ranks) == 1 else f"ranks {named}"

    def new_monitor(self) -> HeartbeatMonitor:
        hint = _HINT_IF_UNDER_WAY if self._all_joined_call else _HINT_IF_ABSENT
        seconds = 0.0 if self._all_joined_call else self.group_timeout
        patience = Patience(seconds, self._is_meeting)
        assert self.endpoint is not None
        return HeartbeatMonitor(self.endpoint.connections, self.deadline, patience, self.name, hint)

    def mark_round_complete(self) -> None:
        self._is_meeting = False
        if self._all_joined_call is not None:
            self._all_joined_call = True

    def mark_broken(self, error: BaseException, own_error: BaseException | None = None) -> None:
        """Take part in no further round, and let the other ranks know."""
        if self.endpoint is None or self.broken:
            return
        is_lost = isinstance(error, RankLostError)
        if is_lost and own_error and not isinstance(own_error, RankLostError):
            # This rank's own failure may be why the others are silent: it skipped a collective.
            error.args = (f"{error} Before that, this rank had failed: {own_error}",)
        self.broken = RankLostError(str(error) if is_lost else f"{error!r} on rank {self.rank}.")
        self.endpoint.abandon()

    def close(self) -> None:
        """Close the subchannels, and then this channel. Safe to call again."""
        self._resources.close()


def _count_ranks(places: Sequence[tuple[str, str]]) -> _Hosts:
    on_host, on_machine = Counter(map(tuple, places)), Counter(it[0] for it in places)
    counts = {"".join(place): (count, on_machine[place[0]]) for place, count in on_host.items()}
    ((usual, _),) = Counter(counts.values()).most_common(1)
    return _Hosts(places[0][1], usual, {key: it for key, it in counts.items() if it != usual})


class OpenRound(Generic[Report, Answer]):
    """One round in progress. Followers send their report, and wait, when the block ends."""

    answer: Answer
    """This rank's answer, once the block has ended."""

    def __init__(
        self, channel: Channel, kind: Round[Report, Answer], on_error: ErrorHook | None
    ) -> None:
        self.was_answered = False
        """Whether rank 0's answer arrived, even if that answer was an error."""
        self._channel, self._kind, self._on_error = channel, kind, on_error
        self._report = pack((kind.name, None, None))
        self._has_gathered = False
        self._answers: bytes | list[bytes] = pack((None, None))

    def gather(self, report: Report) -> list[Report]:
        """On rank 0, wait for all the reports and return them by rank.

        Other ranks get an empty list at once. Their report is sent when the block ends.
        """
        self._report = pack((self._kind.name, None, report))
        return [] if self._channel.rank else self._kind.decode_reports(self._collect())

    def broadcast(self, answer: Answer) -> None:
        """On rank 0: give every rank the same answer."""
        self._answers = pack((None, answer))

    def scatter(self, answers: Sequence[Answer]) -> None:
        """On rank 0: give each rank its own answer. One object that recurs is sent only once."""
        distinct = {id(answer): answer for answer in answers}
        packed = {key: pack((None, answer)) for key, answer in distinct.items()}
        self._answers = [packed[id(answer)] for answer in answers]
        if len(packed) == 1:
            self._answers = self._answers[0]

    def __enter__(self) -> OpenRound[Report, Answer]:
        if broken := self._channel.broken:
            raise RankLostError(f"This job's ranks have lost touch. Earlier: {broken}")
        if self._channel.endpoint:
            self._channel.deadline.progress.advance()
            self._channel.endpoint.open_rounds += 1
        return self

    def __exit__(self, kind: object, own_error: BaseException | None, traceback: object) -> None:
        channel = self._channel
        if own_error is not None and (channel.broken or not isinstance(own_error, Exception)):
            channel.mark_broken(own_error)
            return
        try:
            if own_error is not None and not self._has_gathered:
                self._report = pack((self._kind.name, Failure.of(own_error), None))
            if isinstance(channel.endpoint, FollowerEndpoint):
                monitor = channel.new_monitor()
                packed = channel.endpoint.exchange(self._report, monitor, channel.links.relay)
            else:
                packed = self._send_answers(own_error)
        except BaseException as error:
            channel.mark_broken(error, own_error)
            raise
        if channel.endpoint:
            channel.endpoint.open_rounds -= 1
        self.was_answered = True
        channel.mark_round_complete()
        failure, answer = unpack(packed)
        if failure is None:
            self.answer = self._kind.decode_answer(answer)
            return
        shared = Failure(*failure).to_error()
        if isinstance(shared, RankLostError):
            channel.mark_broken(shared, own_error)
        raise shared from (
            own_error.__cause__ if isinstance(own_error, CheckpointError) else own_error
        )

    def _send_answers(self, error: BaseException | None) -> bytes:
        """On rank 0: send the answers, or the round's error. Returns rank 0's own."""
        failure = None if error is None else Failure.of(error)
        if not self._has_gathered:
            try:
                self._collect()
            except Exception as shared:
                failure = Failure.of(shared)
        if failure:
            if self._on_error:
                failure = Failure.of(self._on_error(failure.to_error()))
            self._answers = pack((failure, None))
        if isinstance(endpoint := self._channel.endpoint, LeaderEndpoint):
            # Links are made over one connection, where two threads could wait for each other.
            endpoint.answer(self._answers, may_spread=endpoint.stream == MAIN and not failure)
        return self._answers if isinstance(self._answers, bytes) else self._answers[0]

    def _collect(self) -> list[Any]:
        """On rank 0: wait for all reports, and raise if any rank has failed."""
        channel, self._has_gathered = self._channel, True
        packed = [self._report]
        if isinstance(channel.endpoint, LeaderEndpoint):
            packed += channel.endpoint.gather(channel.new_monitor())
        names, failures, reports = zip(*map(unpack, packed), strict=True)
        if failed := {rank: Failure(*it) for rank, it in enumerate(failures) if it}:
            raise _combine(failed, channel).to_error()
        for rank, name in enumerate(names):
            if name != self._kind.name:
                raise UsageError(
                    f"Rank 0 is at `{self._kind.name}` but {channel.name([rank])} is at `{name}`. "
                    "Every rank must make the same calls in the same order."
                )
        return list(reports)


def _combine(failed: Mapping[int, Failure], channel: Channel) -> Failure:
    """One failure that stands for those of several ranks, and names them."""
    # Damage leads to a fallback, which must not hide another rank's error of another kind.
    first = min(failed.values(), key=lambda it: it.kind == CorruptCheckpointError.__name__)
    alike = [rank for rank, failure in failed.items() if failure.text == first.text]
    if len(alike) == channel.size:
        return first
    others = sorted(failed.keys() - alike)
    also = f" It also failed on {channel.name(others)}." if others else ""
    return first._replace(text=f"On {channel.name(alike)}: {first.text}{also}")
