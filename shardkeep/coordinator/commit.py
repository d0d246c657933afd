"""The two-phase commit in a root. Saves, flushes and copies all go through it.

`docs/protocol.md` says why the steps are in this order.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from shardkeep.common.schema import Commit, Shard
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.commit_record import CommitSummary, Proposal, SaveResult, build_record
from shardkeep.coordinator.session import Session
from shardkeep.errors import (
    CheckpointError,
    OutcomeUnknownError,
    RankLostError,
    StorageError,
    SupersededError,
    some,
)
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, damage
from shardkeep.shard_io.storage.base import AtomicWriter, StoragePath

_VISIBLE_WITHIN = 5.0


class WriteResult(NamedTuple):
    """A rank's vote: the files that it has made durable."""

    shards: Mapping[int, Shard]
    """By the rank that saved each. In a flush or a copy, that need not be this rank."""
    stats: RankStats
    damaged: Sequence[str] = ()
    """The checkpoints whose files this rank meant to link, and found damaged."""
    non_finite_mask: bytes = b""
    """The entries in which this rank has found NaNs, as `divergence.mask_of` gives them."""


class Participant(Protocol):
    """Writes one rank's files into an attempt's directory."""

    def start(self) -> None:
        """Submit the writes. In a save this returns only once staging has ended.

        The coordinator then writes the manifest, beside the writes that are in flight.
        """

    def finish(self) -> WriteResult:
        """Return once every file is durable."""

    def close(self) -> None:
        """Stop writing, after `finish` or after an error."""

    def withdraw(self) -> None:
        """Remove the files of an attempt that is known not to commit."""


_VOTE = Round[WriteResult, CommitSummary]("commit")


class TwoPhaseCommit:
    """One rank's part in committing one attempt. Only the coordinator has a `proposal`."""

    def __init__(
        self, session: Session, attempt: Attempt, proposal: Proposal | None, timer: PhaseTimer
    ) -> None:
        self._session, self._attempt, self._proposal = session, attempt, proposal
        self._root, self._folder, self._timer = session.root, session.root / str(attempt), timer
        self._record = _RecordFile(self._folder / catalog.COMMIT)
        self._is_abortable = True
        """Whether this rank is sure that the attempt has not committed, and so may remove files.

        That ends when a follower votes, and when the coordinator begins to publish the record.
        """

    def run(self, participant: Participant, *, prunes: bool = True) -> SaveResult:
        """Collective. A failure on any rank is raised on all. With `prunes`, retention follows."""
        proposal, record = self._proposal, None  # Only the coordinator has a proposal.
        voting = self._session.channel.round(_VOTE, on_error=self._abort)
        try:
            with voting:
                # Phase 1: every rank makes its files durable, and votes.
                with contextlib.closing(participant):
                    participant.start()
                    if proposal:
                        self._session.require_coordinator().claim.confirm(self._root)
                        self._record.open()
                        (self._folder / catalog.MANIFEST).write(proposal.manifest)
                    vote = participant.finish()
                if not proposal:
                    self._is_abortable = False
                voted_at = time.monotonic()
                votes = voting.gather(vote)
                # Phase 2: the coordinator publishes the commit record.
                if proposal:
                    record = self._commit(proposal, votes)
                    voting.broadcast(self._summarize(record, votes))
        except CheckpointError as error:
            action = after_failure(
                error, is_abortable=self._is_abortable, answered=voting.was_answered
            )
            if action is AfterFailure.UNKNOWN:
                raise _unknown_outcome(self._folder, error) from error
            if action is AfterFailure.WITHDRAW and not self._root.deadline.has_expired:
                participant.withdraw()
            raise
        except (KeyboardInterrupt, SystemExit) as interrupt:  # `copy` commits on the main thread.
            if proposal:
                self._abort(CheckpointError(repr(interrupt)))
            raise
        finally:
            self._record.discard()
        checkpoint = voting.answer.announce(self._folder, self._timer, voted_at)
        retention = functools.partial(self._start_retention, record, prunes) if record else None
        return SaveResult(checkpoint, after_commit=retention)

    def _commit(self, proposal: Proposal, votes: Sequence[WriteResult]) -> Commit:
        """On rank 0, with every vote in."""
        coordinator, root = self._session.require_coordinator(), self._root
        shards = self._tally(votes)
        with self._timer.phase("record"):
            proposal = proposal.judged(coordinator, [vote.non_finite_mask for vote in votes])
            record, encoded = build_record(coordinator, proposal, shards)
            self._check_files_visible(record)
            if not coordinator.has_read_back:
                self._check_attempt_listed()
            self._record.prepare(encoded)
            coordinator.claim.check(root)
            self._is_abortable = False
            try:
                self._record.publish()
                # A later job may have removed the shards since the first check. It wrote its
                # claim before it did so, and so this check finds it.
                if coordinator.claim.id not in coordinator.claim.check(root):
                    self._check_files_visible(record)  # Someone has just emptied the root.
                if not coordinator.has_read_back:
                    self._check_record_readable()
            except SupersededError:
                raise
            except Exception as error:
                raise _unknown_outcome(self._folder, error) from error
        coordinator.note_commit(root, self._attempt)
        return record

    def _abort(self, error: CheckpointError) -> CheckpointError:
        """On rank 0: remove the attempt, unless it may have committed. Returns what to raise."""
        coordinator = self._session.require_coordinator()
        self._record.discard()
        coordinator.retention.note_abort(self._root, coordinator.lineage, self._attempt, error)
        with contextlib.suppress(CheckpointError):
            coordinator.claim.check(self._root)  # A later job's clean-up may be the cause.
        if self._is_abortable:
            with contextlib.suppress(CheckpointError):
                catalog.delete(self._folder, committed=False)
        elif not isinstance(error, OutcomeUnknownError):
            error = _unknown_outcome(self._folder, error)  # Otherwise the ranks would withdraw.
        return coordinator.claim.superseded or error

    def _tally(self, votes: Sequence[WriteResult]) -> list[Shard]:
        """Take note of what the votes report, and return the shards in order."""
        session = self._session
        for name in {name for vote in votes for name in vote.damaged}:
            session.require_coordinator().note_damage(name)
            damage.mark(self._root / name)
        stats = [vote.stats for vote in votes]
        session.stragglers.warn_of_new(self._attempt.step, stats, session.channel.name)
        by_rank = {rank: shard for vote in votes for rank, shard in vote.shards.items()}
        return [by_rank[rank] for rank in range(len(by_rank))]

    def _summarize(self, record: Commit, votes: Sequence[WriteResult]) -> CommitSummary:
        coordinator, stats = self._session.require_coordinator(), [vote.stats for vote in votes]
        return CommitSummary.of(coordinator, self._folder, record, stats)

    def _start_retention(self, record: Commit, prunes: bool) -> None:
        coordinator = self._session.require_coordinator()
        coordinator.retention.note_commit(coordinator.lineage, self._attempt, record, prunes=prunes)
        if coordinator.on_commit:
            coordinator.on_commit(self._root, record)

    def _check_files_visible(self, record: Commit) -> None:
        for _ in _polls(self._folder):
            if not (absent := catalog.absent_files(self._folder, record)):
                return
            self._session.require_coordinator().claim.check(self._root)
        writers = self._session.channel.name(sorted(set(absent.values())))
        raise StorageError(
            f"{self._root} is not shared, or something removes files from it or cuts them short: "
            f"rank 0 cannot see what {writers} wrote there ({some(absent)}). Use a file system "
            "that all nodes mount, or an object store."
        )

    # A job's first commit counts only if a resume would find it. Some clients hide new names.

    def _check_attempt_listed(self) -> None:
        if not any(self._attempt in catalog.attempts(self._root) for _ in _polls(self._folder)):
            raise _hidden(self._folder, "list")

    def _check_record_readable(self) -> None:
        if not any(catalog.read_commit(self._folder).commit for _ in _polls(self._folder)):
            raise _hidden(self._folder, "give back")


class AfterFailure(enum.Enum):
    """What a rank does when the commit has ended in an error."""

    WITHDRAW = "The attempt cannot commit: remove this rank's files, and raise the error."
    KEEP = "The attempt may stand, and the error allows for that: keep the files, and raise it."
    UNKNOWN = "The attempt may stand: keep the files, and raise OutcomeUnknownError."


def after_failure(error: CheckpointError, *, is_abortable: bool, answered: bool) -> AfterFailure:
    """`answered` says that the error is the coordinator's answer, and not the lack of one."""
    if is_abortable:
        return AfterFailure.WITHDRAW
    if not answered:
        return AfterFailure.UNKNOWN
    may_stand = isinstance(error, OutcomeUnknownError | SupersededError | RankLostError)
    return AfterFailure.KEEP if may_stand else AfterFailure.WITHDRAW


class _RecordFile:
    """The commit record on its way. On an object store it appears with a single request.

    On a disk it is a temporary file from before the manifest is written. That shows that the
    attempt has not committed. A later job can also remove the file, which stops the commit, and
    so lets that job delete the shards safely.
    """

    def __init__(self, path: StoragePath) -> None:
        self._path, self._data = path, b""
        self._writer: AtomicWriter | None = None

    def open(self) -> None:
        if self._path.is_on_disk:
            self._path.follows_link = False
            self._writer = self._path.open_atomic(0)

    def prepare(self, data: bytes) -> None:
        self._data = data
        if self._writer:
            self._writer.write_at(data, 0)

    def publish(self) -> None:
        if self._writer:
            self._writer.publish()
        else:
            self._path.write(self._data)
        self._writer = None

    def discard(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.discard()


def _polls(folder: StoragePath) -> Iterator[None]:
    """Yield once for each look at what was just written, for as long as it may take to show."""
    now = folder.deadline.clock.now
    give_up = now() + min(_VISIBLE_WITHIN, folder.deadline.timeout / 2)
    yield
    while now() <= give_up:
        time.sleep(min(0.2, folder.deadline.interval))
        yield


def _hidden(folder: StoragePath, verb: str) -> StorageError:
    return StorageError(
        f"The storage took {folder} but does not {verb} it, so no resume would find it. Reach "
        "the root through another file system, or turn off this one's caches."
    )


def _unknown_outcome(folder: StoragePath, error: BaseException) -> OutcomeUnknownError:
    return OutcomeUnknownError(
        f"{folder} may or may not have committed: {error} Nothing was deleted. "
        "Save again, or see whether `shardkeep.checkpoints` lists it."
    )
