"""Reads of a restore that the ranks make together: each range once, from wherever it lies.

A rank reads when its own work calls for it, so no rank knows in advance how many rounds a phase
takes. One that has finished the phase goes on answering, and serving its node's files, until all
have. A block is checked by each rank that uses it, whichever way it has come.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from shardkeep.common.threads import ensuring
from shardkeep.coordinator.comm import peer_links
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.errors import CheckpointError, CorruptCheckpointError, StorageError, log
from shardkeep.restoring import routes
from shardkeep.restoring.routes import ROOT, Holdings, Part, Plan, Range
from shardkeep.shard_io.read.ranges import RangeReader, ReadContext, Request, Step
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.local import is_networked

T = TypeVar("T")

LEAST_BYTES = 16 << 20
"""A smaller checkpoint is read before the ranks have made links. A round pays for a quarter."""
_MOST_FRUITLESS = 3


def pays(channel: Channel, root: StoragePath, nbytes: int) -> bool:
    """Whether ranks should share what they read. A machine reads its own disk faster than that."""
    if channel.size == 1 or nbytes < LEAST_BYTES:
        return False
    return not root.is_local or channel.ranks_on_host < channel.size or is_networked(root.path)


class Copies(NamedTuple):
    """What the nodes have of the checkpoint that is being restored."""

    holdings: Holdings
    names: Sequence[str]
    """Of the nodes."""
    is_in_root: bool
    read: Callable[[int, memoryview, int], None]
    """Fills a buffer from an offset in one of the files of this rank's node."""
    close: Callable[[], None]
    shown_under: str
    """What comes before the checkpoint's name in the paths of its files."""


class _Fate(enum.IntEnum):
    """The byte behind a range. A rank that lacks the range still sends, so that nobody waits."""

    READ = 0
    UNREADABLE = 1
    CUT_OFF = 2


@dataclass
class _Want:
    request: Request
    failed: dict[int, str] = field(default_factory=dict)
    """The sources that have failed, each with why."""
    is_met: bool = False


class _Report(NamedTuple):
    is_done: bool
    wants: routes.Wants
    trouble: tuple[int, str] | None
    """A peer whose link has failed since the last round, and why."""
    has_progressed: bool


class SharedReader(RangeReader):
    """Every rank makes one for the same checkpoint, between the same two rounds."""

    def __init__(self, channel: Channel, copies: Copies | None) -> None:
        super().__init__(channel.deadline, local=False)
        self.has_copies = copies is not None
        self._bad_copies: dict[int, str] = {}
        """For each node whose copy of something was passed over, why."""
        self._channel, self._copies = channel, copies
        self._links = PeerLinks(channel)
        self._is_together = False
        self._is_alone = False
        """Whether the links have failed, and the root does in their place."""
        self._has_progressed = False
        self._turn = self._fruitless = 0

    def together(self, work: Callable[[], T]) -> Callable[[], T]:
        """Do one phase's work, and serve the other ranks. The result returns or raises its outcome.

        Every rank calls it, and then reports the outcome in a round.
        """
        outcome: list[T] = []
        failure: Exception | None = None
        self._is_together = True
        try:
            outcome.append(work())
        except Exception as error:
            failure = error
        self._is_together = False
        if failure and self._channel.broken:
            raise failure
        while (planned := self._ask({}, is_done=True)) is not None:
            try:
                self._carry(planned, {}, ReadContext("serving other ranks", set()))
            except CheckpointError as error:
                failure = failure or error

        def report() -> T:
            if failure:
                raise failure
            return outcome.pop()

        return report

    def carry_out(self, requests: Iterable[Request], context: ReadContext) -> None:
        wants = {_range_of(request): _Want(request) for request in requests}
        is_large = sum(stop - start for _, start, stop in wants) >= LEAST_BYTES // 4
        while wants:
            # What has failed in the root is read once more, by this rank, for the error's sake.
            again = [wants.pop(it).request for it in list(wants) if ROOT in wants[it].failed]
            super().carry_out(again, context)
            needs_peer = [it for it, want in wants.items() if self._source(it, want) is None]
            planned: Plan | None = None
            if self._is_together and (needs_peer or (is_large and not self._is_alone)):
                planned = self._ask(wants, is_done=False)
            elif needs_peer:
                raise StorageError(f"Only other nodes have the files for {context.doing}.")
            self._carry(planned or Plan([], b""), wants, context)
            wants, is_large = {it: want for it, want in wants.items() if not want.is_met}, False

    def _source(self, wanted: Range, want: _Want) -> int | None:
        """Where this rank can read a range itself. None if it should come from a peer."""
        if not (copies := self._copies):
            return ROOT
        node_of, holders = copies.holdings
        left = [node for node in holders[wanted.file] if node not in want.failed]
        if node_of[self._channel.rank] in left:
            return node_of[self._channel.rank]
        if left and self._is_together and not self._is_alone:
            return None
        if copies.is_in_root:
            return ROOT
        if not left:
            reasons = (f"In {copies.names[node]}: {why}" for node, why in want.failed.items())
            raise CorruptCheckpointError(" ".join(reasons))
        return None

    def _ask(self, wants: dict[Range, _Want], *, is_done: bool) -> Plan | None:
        """One round. None once every rank has finished the phase."""
        packed = routes.wants_of((it, tuple(sorted(want.failed))) for it, want in wants.items())
        trouble = next(iter(self._links.trouble.items()), None)
        report = _Report(is_done, packed, trouble, self._has_progressed)
        self._has_progressed = False
        has_failed, planned = self._channel.agree("fetch", lambda: report, self._decide)
        if has_failed:
            self._links.start_over()
            self._is_alone = not self._copies or self._copies.is_in_root
        return planned and Plan(*planned)

    def _decide(self, messages: Sequence[Any]) -> tuple[bool, Plan | None]:
        reports = [_Report(*message) for message in messages]
        troubles = [(rank, *it.trouble) for rank, it in enumerate(reports) if it.trouble]
        is_over = all(report.is_done for report in reports)
        has_root = not self._copies or self._copies.is_in_root
        if troubles:
            rank, peer, why = troubles[0]
            problem = f"The link between {self._channel.name([rank, peer])} failed: {why}."
            self._turn += 1
            has_progressed = any(report.has_progressed for report in reports)
            self._fruitless = 1 if has_progressed else self._fruitless + 1
            if has_root:
                log.warning(
                    "%s Each rank reads the root for itself. %s", problem, peer_links.ADVICE
                )
            elif self._fruitless >= _MOST_FRUITLESS and not is_over:
                raise StorageError(f"{problem} Only the nodes have this step. {peer_links.ADVICE}")
        if is_over:
            return bool(troubles), None
        if has_root and (troubles or self._is_alone):
            return bool(troubles), Plan([], b"")
        holdings = self._copies.holdings if self._copies else None
        return bool(troubles), routes.plan([it.wants for it in reports], holdings, self._turn)

    def _carry(self, planned: Plan, wants: dict[Range, _Want], context: ReadContext) -> None:
        """Do this rank's parts of the plan, and then read what it can read alone."""
        parts = routes.parts_of(self._channel.rank, planned)
        peers = {peer for part in parts for peer in (part.parent, *part.children)}
        routed = {part.range for part in parts if part.is_wanted}
        for wanted in [it for it in wants if it not in routed]:
            if (source := self._source(wanted, wants[wanted])) is not None:
                parts.append(Part(0, wanted, True, source, None, []))

        def step(part: Part) -> Step:
            want = wants[part.range] if part.is_wanted else None
            size = part.range.stop - part.range.start + 1
            request = want.request._replace(checked_early=True) if want else None
            return Step(size, functools.partial(self._move, part, want), request)

        self._links.connect(peer for peer in peers if peer is not None)
        self.run(map(step, parts), context, on_failure=self._links.cut)

    def _move(self, part: Part, want: _Want | None, buffer: memoryview) -> bool:
        """Get a range and pass it on. True if this rank wants it, and it is intact."""
        data, why = buffer[:-1], "its copy cannot be read."
        if part.parent is not None:
            if not self._links.receive(part.parent, buffer, part.tag):
                buffer[-1] = _Fate.CUT_OFF
        else:
            problem = self._read(part, want, data)
            buffer[-1], why = (_Fate.UNREADABLE, problem) if problem else (_Fate.READ, why)
        self._links.send(part.children, buffer, part.tag)
        if want is None or buffer[-1] == _Fate.CUT_OFF:
            return False
        if buffer[-1] == _Fate.READ:
            try:
                want.request.stream.check_blocks(data, want.request.start)
                want.is_met = self._has_progressed = True
                return True
            except CorruptCheckpointError as error:
                why = str(error)
        if self._copies and part.source != ROOT:  # The path is that of this rank's own node.
            why = why.replace(self._copies.shown_under, "")
        want.failed[part.source] = why
        if part.source != ROOT:
            self._bad_copies.setdefault(part.source, why)
        return False

    def _read(self, part: Part, want: _Want | None, data: memoryview) -> str | None:
        """The result says why the copy is of no use. An error of the root's storage is raised."""
        if part.source == ROOT:
            assert want is not None
            try:
                want.request.stream.read_blocks(data, want.request.start)
            except CorruptCheckpointError as error:
                return str(error)
            return None
        assert self._copies is not None
        try:
            self._copies.read(part.range.file, data, part.range.start)
        except CheckpointError as error:
            return str(error)
        return None

    def warnings(self) -> list[str]:
        names = self._copies.names if self._copies else ()
        return [
            f"A copy in {names[node]} is bad, and another was read in its place. Check that "
            f"node's disk and memory. {why}"
            for node, why in self._bad_copies.items()
        ]

    def close(self) -> None:
        if self._copies:
            self._copies.close()
        ensuring(self._links.close, super().close)


def _range_of(request: Request) -> Range:
    stream: Any = request.stream
    file, base = stream.origin
    return Range(file, base + request.start, base + request.stop)
