"""Shared reads: one rank reads each byte range, from the root or a node, and passes it on.

A rank reads when its own work calls for it, so no rank knows in advance how many rounds a phase
takes. One that has finished the phase goes on answering, and serving its node's files, until all
have. A block is checked by each rank that uses it, whichever way it has come.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from shardkeep.common import records
from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import DaemonThreadPool, StalledError
from shardkeep.coordinator.comm import peer_links
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.errors import CheckpointError, CorruptCheckpointError, StorageError, log
from shardkeep.restoring import routes
from shardkeep.restoring.routes import ROOT, Holdings, Part, Plan, Range
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.read.ranges import Fetch, RangeReader, ReadContext, Request
from shardkeep.shard_io.read.shard_stream import Record
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.local import is_networked

LEAST_BYTES = 16 << 20
"""A smaller checkpoint takes less time to read than the links take to connect.

Once they are connected, a quarter of this is worth a round.
"""
_MAX_ROUNDS_WITHOUT_PROGRESS = 3
_HANGS = "a read of its copy hangs."


def is_worthwhile(channel: Channel, root: StoragePath, nbytes: int) -> bool:
    """Whether ranks should share their reads. One machine reads its own disk faster than that."""
    if channel.size == 1 or nbytes < LEAST_BYTES:
        return False
    return not root.is_on_disk or channel.ranks_on_host < channel.size or is_networked(root.path)


class NodeCopies(NamedTuple):
    """What the nodes have of the checkpoint that is being restored."""

    holdings: Holdings
    names: Sequence[str]
    """Of the nodes."""
    is_in_root: bool
    read: Callable[[int, memoryview, int], None]
    """Fills a buffer from an offset in one of the files of this rank's node."""
    close: Callable[[], None]
    path_prefix: str
    """What comes before the checkpoint's name in the paths of its files."""


class _Status(enum.IntEnum):
    """The byte that follows a range. A rank that lacks the range still sends, so nobody waits."""

    READ = 0
    UNREADABLE = 1
    CUT_OFF = 2
    STALLED = 3


@dataclass
class _WantedRange:
    request: Request
    failed: dict[int, str] = field(default_factory=dict)
    """The sources that have failed, each with why."""
    is_met: bool = False


class _Report(NamedTuple):
    is_done: bool
    wants_digest: bytes
    link_failure: tuple[int, str] | None
    """A peer whose link has failed since the last round, and why."""
    has_progressed: bool


class _Answer(NamedTuple):
    has_link_failed: bool
    is_over: bool
    """Whether every rank is done."""
    has_routes: bool
    """Whether `_ROUTE` follows. If not, each rank reads for itself."""
    is_representative: bool = False
    """Whether this rank lists its wants there, for all that have the same."""


_FETCH = Round[_Report, _Answer]("fetch")
_ROUTE = Round[routes.Wants | None, Plan]("route")


class SharedReader(RangeReader):
    """Every rank makes one for the same checkpoint, between the same two rounds."""

    def __init__(
        self,
        channel: Channel,
        root: StoragePath,
        copies: NodeCopies | None,
        *,
        is_wanted: bool = True,
    ) -> None:
        """If sharing is not wanted, a rank reads its own node's copies, and otherwise the root."""
        super().__init__(channel.deadline, on_disk=False, copies_data=root.copies_data)
        self.reads_from_nodes = copies is not None
        # For two ranks the rounds would cost more than a second read.
        self.reads_records = self.reads_from_nodes or channel.size > 2
        self._bad_copies: dict[int, str] = {}
        """For each node whose copy of something was passed over, why."""
        self._channel, self._copies = channel, copies
        self._links = PeerLinks(channel)
        # A read is given up before the links that wait for its bytes would be.
        patience = Deadline(channel.deadline.timeout / 8)
        self._node_reads = DaemonThreadPool("node", self.workers.size, patience)
        self._is_serving = False
        self._reads_root_alone = not is_wanted
        """Whether each rank reads the root for itself, as it does once the links have failed."""
        self._has_progressed = False
        self._link_failures = self._rounds_without_progress = 0

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Collective: share the reads of the block, and then serve other ranks until all are done.

        An error of the block is raised only after that, so that no rank is left waiting for bytes.
        """
        self._is_serving, error = True, None
        try:
            yield
        except Exception as failure:
            if self._channel.broken:
                raise
            error = failure
        finally:
            self._is_serving = False
        while True:
            try:
                if (plan := self._request_plan({}, is_done=True)) is None:
                    break
                self._follow_plan(plan, {}, ReadContext("serving other ranks", set()))
            except CheckpointError as failure:
                if self._channel.broken:
                    raise
                error = error or failure
        if error:
            raise error

    def read_requests(self, requests: Iterable[Request], context: ReadContext) -> None:
        wants = {_range_of(request): _WantedRange(request) for request in requests}
        # Replicas are written by many ranks, so every rank needs the manifest and most indexes.
        is_large = sum(stop - start for _, start, stop in wants) >= LEAST_BYTES // 4 or any(
            isinstance(want.request.stream, Record) for want in wants.values()
        )
        while wants:
            # A range that failed in the root is read once more here, to raise the real error.
            again = [wants.pop(it).request for it in list(wants) if ROOT in wants[it].failed]
            super().read_requests(again, context)
            needs_peer = [it for it, want in wants.items() if self._source(it, want) is None]
            plan: Plan | None = None
            if self._is_serving and (needs_peer or (is_large and not self._reads_root_alone)):
                plan = self._request_plan(wants, is_done=False)
            elif needs_peer:
                raise StorageError(f"Only other nodes have the files for {context.doing}.")
            self._follow_plan(plan or Plan(), wants, context)
            wants, is_large = {it: want for it, want in wants.items() if not want.is_met}, False

    def _source(self, wanted: Range, want: _WantedRange) -> int | None:
        """Where this rank can read a range itself. None if it should come from a peer."""
        if not (copies := self._copies):
            return ROOT
        node_of, holders = copies.holdings
        left = [node for node in holders[wanted.file] if node not in want.failed]
        if node_of[self._channel.rank] in left:
            return node_of[self._channel.rank]
        if left and self._is_serving and not self._reads_root_alone:
            return None
        if copies.is_in_root:
            return ROOT
        if not left:
            reasons = (f"In {copies.names[node]}: {why}" for node, why in want.failed.items())
            has_hung = _HANGS in want.failed.values()  # That is no reason to fall back.
            raise (StorageError if has_hung else CorruptCheckpointError)(" ".join(reasons))
        return None

    def _request_plan(self, wants: dict[Range, _WantedRange], *, is_done: bool) -> Plan | None:
        """Returns None once every rank has finished the phase."""
        packed = routes.wants_of((it, tuple(sorted(want.failed))) for it, want in wants.items())
        link_failure = next(iter(self._links.failures.items()), None)
        digest = xxhash.xxh3_128_digest(records.pack(packed))
        report = _Report(is_done, digest, link_failure, self._has_progressed)
        self._has_progressed = False
        with self._channel.round(_FETCH) as fetching:
            if reports := fetching.gather(report):
                fetching.scatter(self._decide(reports))
        answer = fetching.answer
        if answer.has_link_failed:
            self._links.reset()
            self._reads_root_alone = not self._copies or self._copies.is_in_root
        if not answer.has_routes:
            return None if answer.is_over else Plan()
        with self._channel.round(_ROUTE) as routing:
            if listed := routing.gather(packed if answer.is_representative else None):
                digests = [it.wants_digest for it in reports]
                by_digest = {digests[rank]: it for rank, it in enumerate(listed) if it is not None}
                by_rank = [by_digest[digest] for digest in digests]
                holdings = self._copies.holdings if self._copies else None
                routing.scatter(routes.plan(by_rank, holdings, self._link_failures))
        return routing.answer

    def _decide(self, reports: Sequence[_Report]) -> list[_Answer]:
        failures = [(rank, *it.link_failure) for rank, it in enumerate(reports) if it.link_failure]
        is_over = all(report.is_done for report in reports)
        has_root = not self._copies or self._copies.is_in_root
        if failures:
            rank, peer, why = failures[0]
            problem = f"The link between {self._channel.name([rank, peer])} failed: {why}."
            self._link_failures += 1
            has_progressed = any(report.has_progressed for report in reports)
            self._rounds_without_progress = (
                1 if has_progressed else self._rounds_without_progress + 1
            )
            if has_root:
                log.warning(
                    "%s Each rank reads the root for itself. %s", problem, peer_links.ADVICE
                )
            elif self._rounds_without_progress >= _MAX_ROUNDS_WITHOUT_PROGRESS and not is_over:
                raise StorageError(f"{problem} Only the nodes have this step. {peer_links.ADVICE}")
        has_routes = not (is_over or (has_root and (failures or self._reads_root_alone)))
        answers = [_Answer(bool(failures), is_over, has_routes)] * len(reports)
        lists_wants = answers[0]._replace(is_representative=True)
        representatives = {it.wants_digest: rank for rank, it in enumerate(reports)}
        for rank in representatives.values() if has_routes else ():
            answers[rank] = lists_wants
        return answers

    def _follow_plan(
        self, plan: Plan, wants: dict[Range, _WantedRange], context: ReadContext
    ) -> None:
        """Do this rank's parts of the plan, and then read what it can read alone."""
        parts = routes.parts_of(self._channel.rank, plan)
        peers = {peer for part in parts for peer in (part.parent, *part.children)}
        routed = {part.range for part in parts if part.is_wanted}
        for wanted in [it for it in wants if it not in routed]:
            if (source := self._source(wanted, wants[wanted])) is not None:
                parts.append(Part(0, wanted, True, source, None, []))

        def fetch(part: Part) -> Fetch:
            want = wants[part.range] if part.is_wanted else None
            size = part.range.stop - part.range.start + 1
            request = want.request._replace(checked_early=True) if want else None
            return Fetch(size, functools.partial(self._receive_and_forward, part, want), request)

        self._links.connect(peer for peer in peers if peer is not None)
        self.run_fetches(map(fetch, parts), context, on_failure=self._links.cut)

    def _receive_and_forward(
        self, part: Part, want: _WantedRange | None, buffer: memoryview
    ) -> bool:
        """Get a range and pass it on. True if this rank wants it, and it is intact."""
        data, why = buffer[:-1], ""
        if part.parent is not None:
            if not self._links.receive(part.parent, buffer, part.tag):
                buffer[-1] = _Status.CUT_OFF
        else:
            buffer[-1], why = self._read(part, want, data)
        self._links.send(part.children, buffer, part.tag)
        if want is None or buffer[-1] == _Status.CUT_OFF:
            return False
        if buffer[-1] == _Status.READ:
            try:
                want.request.stream.check_blocks(data, want.request.start)
                want.is_met = self._has_progressed = True
                return True
            except CorruptCheckpointError as error:
                why = str(error)
        why = why or (_HANGS if buffer[-1] == _Status.STALLED else "its copy cannot be read.")
        if self._copies and part.source != ROOT:  # The path is that of this rank's own node.
            why = why.replace(self._copies.path_prefix, "")
        want.failed[part.source] = why
        if part.source != ROOT:
            self._bad_copies.setdefault(part.source, why)
        return False

    def _read(self, part: Part, want: _WantedRange | None, data: memoryview) -> tuple[_Status, str]:
        """Returns also why a copy is unreadable. An error of the root's storage is raised."""
        if part.source == ROOT:
            assert want is not None
            try:
                want.request.stream.read_blocks(data, want.request.start)
            except CorruptCheckpointError as error:
                return _Status.UNREADABLE, str(error)
            return _Status.READ, ""
        copies = self._copies
        assert copies is not None
        read = functools.partial(copies.read, part.range.file, data, part.range.start)
        try:
            if not (copies.is_in_root or copies.holdings.holders[part.range.file][1:]):
                read()  # The only copy gets the whole timeout.
            elif self._node_reads.is_abandoned:
                return _Status.STALLED, ""
            else:
                self._node_reads.result(self._node_reads.submit(read), "reading from the node")
        except StalledError:
            raise  # To `_fetch`.
        except CheckpointError as error:
            return _Status.UNREADABLE, str(error)
        return _Status.READ, ""

    def _fetch(self, size: int, fetch: Callable[[memoryview], bool]) -> tuple[Buffer, bool]:
        """A read that hangs may yet fill its buffer. So the step starts over with another."""
        try:
            return super()._fetch(size, fetch)
        except StalledError:  # `_node_reads` is now abandoned, so this try reports STALLED at once.
            return super()._fetch(size, fetch)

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
        with contextlib.closing(self._links), self._node_reads:
            super().close()


def _range_of(request: Request) -> Range:
    stream: Any = request.stream
    file, base = stream.origin
    return Range(file, base + request.start, base + request.stop)
