"""The rounds of a fast commit: write, copy to the partner, and store the record on every node."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Checkpoint, Shard
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator import commit, committing
from shardkeep.coordinator.comm import peer_links, shared_warnings
from shardkeep.coordinator.committing import Receipt
from shardkeep.coordinator.session import Job
from shardkeep.errors import (
    CheckpointError,
    OutcomeUnknownError,
    RankLostError,
    StorageError,
    SupersededError,
    log,
)
from shardkeep.local_tier.claim_watcher import ClaimWatcher
from shardkeep.local_tier.flush import StoredTensor
from shardkeep.local_tier.node import Node, SpareSink
from shardkeep.local_tier.node_leader import NodeLeader
from shardkeep.local_tier.replicate import CutOffError, Exchange
from shardkeep.local_tier.topology import Topology
from shardkeep.saving import prepare
from shardkeep.saving.prepare import Agreed
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.shard_writer import ChunkQueue, Written


class _Trouble(NamedTuple):
    """A failure that a rank reports as data, since the coordinator knows more about it."""

    text: str
    number: int | None = None
    free_bytes: int = 0
    peer: int | None = None
    """At the other end of a link that has failed."""


class Outcome(NamedTuple):
    checkpoint: Checkpoint
    stored: StoredTensor
    is_committed: bool
    """If not, each shard lies only on its own node, for a flush to take."""


class FastCommits:
    """Every rank has one. Only the coordinator has a `lookout`."""

    def __init__(
        self, job: Job, node: Node, cluster: Topology, lookout: ClaimWatcher | None
    ) -> None:
        number = cluster.node_of[job.channel.rank]
        is_keeper = cluster.members[number][0] == job.channel.rank
        self.keeper = NodeLeader(node, cluster, number) if is_keeper else None
        self.last: Attempt | None = None
        """The job's last fast commit, or the checkpoint that it has resumed since."""
        self.has_recorded = False
        """Whether any fast commit of this job may stand."""
        self._job, self._node, self._cluster, self._lookout = job, node, cluster, lookout
        self._exchange = Exchange(job.channel, node, cluster)
        self._is_begun = self._has_resumed_newest = False
        self._shares: Sequence[int] = ()

    def resumed(self, attempt: Attempt | None, *, is_newest: bool) -> None:
        self.last, self._is_begun, self._has_resumed_newest = attempt, False, is_newest

    def commit(
        self, agreed: Agreed, chunk_queue: ChunkQueue, timer: PhaseTimer, *, is_durable: bool
    ) -> Outcome:
        """A failure on any rank is raised on all. If `is_durable`, a second copy may be lacking."""
        channel, attempt = self._job.channel, agreed.attempt
        folder, is_recording = self._node.folder / str(attempt), False
        try:
            try:
                if not self._is_begun:
                    self._begin(attempt)
                own, effort = self._write(agreed, chunk_queue, timer)
            finally:
                chunk_queue.stop()
            with timer.phase("send"):
                copies, record, receipt = self._copy(agreed, folder, own, effort, is_durable)
            voted_at = time.monotonic()
            if record:
                is_recording = self.has_recorded = True
                self._record(attempt, record)
                self.last = attempt
        except CheckpointError as error:
            self._exchange.links.start_over()
            if is_recording and not channel.was_answered:
                raise OutcomeUnknownError(
                    f"Step {attempt.step} may or may not have committed on the nodes: {error} "
                    "Nothing was deleted, and the next resume will tell."
                ) from error
            may_stand = is_recording and isinstance(error, RankLostError | SupersededError)
            if self.keeper and not (may_stand or folder.deadline.has_expired):
                self.keeper.drop(attempt)
            raise
        stored = StoredTensor(attempt, folder, agreed.proposal, {channel.rank: own.shard}, copies)
        return Outcome(receipt.checkpoint(folder, timer, voted_at), stored, bool(record))

    def _agree(self, topic: str, report: Any, decide: Any = lambda _: None) -> Any:
        def rescue(error: CheckpointError) -> CheckpointError:
            """A successor's sweep may be what made the round fail."""
            assert self._lookout is not None
            try:
                self._lookout.check(afresh=True)
            except SupersededError as superseded:
                return superseded
            return error

        return self._job.channel.agree(topic, report, decide, rescue)

    def _by_keepers(self, topic: str, duty: Callable[[NodeLeader], Any], *decide: Any) -> Any:
        return self._agree(topic, lambda: duty(self.keeper) if self.keeper else None, *decide)

    def _begin(self, attempt: Attempt) -> None:
        """Claim the root, and then make room on the nodes."""
        job = self._job

        def judge(reports: Sequence[Mapping[str, bool] | None]) -> tuple[list[JobId], list[str]]:
            # The claims are listed after the nodes, so that no later job's files count as stale.
            held = {
                (it, has_record)
                for report in reports
                for name, has_record in (report or {}).items()
                if (it := catalog.parse_attempt(name)) and it.job != attempt.job
            }
            standing = job.lead.standing
            standing.uphold_claim()
            assert self._lookout is not None
            self._lookout.start()
            stale = {it.job for it, _ in held}.difference(standing.check_claims() if held else ())
            commits = [it for it, has_record in held if has_record and it.job not in stale]
            return list(stale), self._of_passed_over(max(commits, default=None))

        def refuse_if_overtaken(reports: Sequence[Sequence[str] | None]) -> None:
            names = {name for report in reports for name in report or ()}
            claims = catalog.claims(job.root) if names else []
            commits = filter(None, map(catalog.parse_attempt, names))
            job.lead.standing.refuse_if_overtaken(it for it in commits if it.job in claims)

        # It is this save that waits for the root here, so `max_failures` must see a stall.
        lead = job.coordinator
        if lead:
            lead.standing.enter_nodes()
        with lead.standing.with_deadline(job.root.deadline) if lead else contextlib.nullcontext():
            self._by_keepers("commits", NodeLeader.commits, refuse_if_overtaken)
            committing.clear_way(job, attempt)
            stale, notices = self._by_keepers("arrive", lambda it: it.arrive(attempt), judge)
        if notices:
            shared_warnings.announce_or_stop(job.channel, notices)
        gone = {JobId(*it) for it in stale}
        self._by_keepers("sweep", lambda keeper: keeper.sweep(attempt, gone, self.last))
        self._is_begun = True

    def _of_passed_over(self, newest: Attempt | None) -> list[str]:
        """The warning for an earlier job's fast commit that this job has not looked at."""
        if newest is None or self._has_resumed_newest or (self.last and newest <= self.last):
            return []
        is_damaged = self._job.lead.standing.has_found_damaged

        def has_intact(later: list[ListedAttempt]) -> bool:
            return any(it.commit and not is_damaged(it.place.name) for it in later)

        if has_intact(catalog.scan(self._job.root, among=newest.__le__, enough=has_intact)):
            return []  # It was flushed, perhaps under a new name, or has been outranked.
        return [
            f"The nodes hold step {newest.step} of an earlier job, which the root lacks. This job "
            "has not resumed it, and removes it with its first commit. To go on from it, call "
            "`resume`, with no `step`, before the first save."
        ]

    def _write(
        self, agreed: Agreed, chunk_queue: ChunkQueue, timer: PhaseTimer
    ) -> tuple[Written, RankStats]:
        job, attempt = self._job, agreed.attempt
        done: list[tuple[Written, RankStats]] = []

        def store_manifest() -> None:
            if self.keeper:
                self.keeper.store_manifest(attempt, agreed.manifest)

        def write() -> tuple[int, _Trouble | None]:
            try:
                sink = SpareSink(self._node, self._node.begin(attempt), job.channel.rank)
                written, effort = prepare.write(job, sink, chunk_queue, timer, store_manifest)
            except StorageError as error:
                if error.errno not in NO_ROOM:
                    raise
                return agreed.nbytes, self._trouble(error)
            finally:
                chunk_queue.stop()
            done.append((written, effort))
            return agreed.nbytes, None

        def decide(reports: Sequence[Any]) -> None:
            self._shares, troubles = zip(*reports, strict=True)
            if failure := self._failure(troubles):
                raise failure

        self._agree("write", write, decide)
        return done[0]

    def _copy(
        self, agreed: Agreed, folder: StoragePath, own: Written, effort: RankStats, is_durable: bool
    ) -> tuple[dict[int, Shard], bytes | None, Receipt]:
        """The shards that this rank was sent, and the record unless some copy has failed."""
        job = self._job
        copies: dict[int, Shard] = {}

        def copy() -> tuple[Shard, RankStats, _Trouble | None]:
            try:
                copies.update(self._exchange.run(folder, own))
            except CheckpointError as error:
                return own.shard, effort, self._trouble(error)
            return own.shard, effort, None

        def decide(reports: Sequence[Any]) -> tuple[bytes | None, Receipt] | None:
            assert agreed.proposal is not None and self._lookout is not None
            troubles = [trouble for _, _, trouble in reports]
            failure = self._failure(troubles)
            is_of_links = all(_Trouble(*it).peer is not None for it in troubles if it)
            if failure and may_retry and is_of_links:
                log.warning("%s Trying once more.", failure.strerror or failure)
                return None
            if failure and not is_durable:
                raise failure
            self._lookout.check(afresh=failure is not None)
            if failure:
                warn_or_log(
                    f"Step {agreed.attempt.step} has no second copy on the nodes, and is safe only "
                    f"once the root has it. {failure.strerror or failure}"
                )
            efforts = [RankStats(*it) for _, it, _ in reports]
            committing.warn_of_stragglers(job, agreed.attempt, efforts)
            shards = [Shard(*it) for it, _, _ in reports]
            record, encoded = commit.record_of(job.lead.standing, agreed.proposal, shards)
            return None if failure else encoded, Receipt.of(folder, record, efforts)

        # A link waits for only part of the timeout, and a disk at either end may pause for all.
        may_retry = not is_durable
        while (answer := self._agree("copy", copy, decide)) is None:
            self._exchange.links.start_over()
            may_retry = False
        record, receipt = answer
        if not record:
            self._exchange.links.start_over()
        return copies, record, Receipt(*receipt)

    def _record(self, attempt: Attempt, record: bytes) -> None:
        def store(keeper: NodeLeader) -> _Trouble | None:
            try:
                keeper.store_record(attempt, record)
            except StorageError as error:
                if error.errno not in NO_ROOM:
                    raise
                return self._trouble(error)
            return None

        def decide(troubles: Sequence[Any]) -> None:
            if failure := self._failure(troubles):
                raise failure

        self._by_keepers("record", store, decide)

    def _trouble(self, error: CheckpointError) -> _Trouble:
        if isinstance(error, CutOffError):
            return _Trouble(error.why, peer=error.peer)
        number = getattr(error, "errno", None)
        text = getattr(error, "strerror", None) or str(error)
        return _Trouble(text, number, self._node.free_bytes() if number in NO_ROOM else 0)

    def _failure(self, messages: Sequence[Any]) -> StorageError | None:
        """The error for what the ranks have reported. A link may have failed for another cause."""
        troubles = [(rank, _Trouble(*it)) for rank, it in enumerate(messages) if it]
        if not troubles:
            return None
        name, cluster = self._job.channel.name, self._cluster
        rank, it = min(
            troubles, key=lambda t: (t[1].peer is not None, t[1].text in peer_links.CONSEQUENCES)
        )
        if it.peer is not None:
            between = name(sorted((rank, it.peer)))
            return StorageError(
                f"The link between {between} failed: {it.text}. {peer_links.ADVICE}"
            )
        if it.number not in NO_ROOM:
            text = f"On {name([rank])}, a copy between nodes failed: {it.text}"
            return StorageError(it.number or errno.EIO, text)
        node = cluster.node_of[rank]
        own, held = (
            sum(self._shares[r] for r in ranks)
            for ranks in (cluster.members[node], cluster.held_by(node))
        )
        return StorageError(
            it.number,
            f"`local` ({cluster.names[node]}) is full, with {it.free_bytes:,} bytes free. This job "
            f"needs {2 * held + own:,} bytes there: for two saves of {held:,}, and {own:,} under a "
            "flush. No earlier save is lost. Free some room, see `shardkeep ls` for what dead jobs "
            "have left, or choose another directory.",
        )

    def close(self) -> None:
        self._exchange.close()
