"""A job's standing in a root: its place in the order of jobs, its claim, and its line."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardkeep.common import records
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import AbandonedRange, BranchPoint, Claim, Commit
from shardkeep.coordinator.retention import RetentionPolicy
from shardkeep.errors import CheckpointError, StorageError, SupersededError, UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, history, lineages
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import StoragePath

_MOST_TURNS = 4
_MOST_DAMAGED = 64

_earlier_saves: dict[tuple[int, str], Attempt] = {}
"""This process's last attempt at each fixed path, so that calls of `save` share one claim."""


class _Glance(NamedTuple):
    """What a root holds."""

    is_checkpoint: bool
    attempts: list[Attempt]
    claims: list[JobId]
    newest: Commit | None = None
    mark: Claim | Commit | None = None
    """The record that tells what the root is used for."""

    @classmethod
    def at(cls, root: StoragePath) -> _Glance:
        # Attempts are listed first: a live job's claim is older than them, and so cannot be missed.
        listing = root.list()
        is_checkpoint = catalog.COMMIT in listing or catalog.MANIFEST in listing
        return cls(is_checkpoint, catalog.attempts_in(listing), catalog.claims(root))

    def with_records(self, root: StoragePath) -> _Glance:
        records = (
            catalog.read_commit(root / str(attempt)).commit for attempt in self.attempts[::-1]
        )
        newest = next(filter(None, records), None)
        mark = newest or (catalog.read_claim(root, self.claims[-1]) if self.claims else None)
        return self._replace(newest=newest, mark=mark)


class Standing:
    """Making one reads the root and writes nothing. `fixed` is for a path of `shardkeep.save`.

    One that `looks_ahead` keeps what it saw, for the pause of a first save that must not read.
    """

    def __init__(
        self, root: StoragePath, rules: RetentionPolicy, *, fixed: bool, looks_ahead: bool
    ) -> None:
        catalog.check_is_folder(root)
        glance = _Glance.at(root)
        claims = glance.claims
        self.root = root
        self.rules = rules
        self.fixed = fixed
        self.id, self._number = _identity(root, glance, fixed)
        self.run = str(self.id)
        self.parent: str | None = None
        """The name of the checkpoint that the next one continues."""
        self.superseded: SupersededError | None = None
        self.notices: list[str] = []
        """Warnings for the caller, once a save has looked at the root."""
        self.damaged: tuple[str, ...] = ()
        """The names of the checkpoints that this job or an earlier one has found damaged."""
        self.uses_nodes: bool | None = None
        """As in the claim."""
        self.is_continued = self.id in claims
        """Whether an earlier call of `shardkeep.save` began this job, and has tidied the path."""
        self._claimed = self._claim_is_current = self._secured = self.is_continued
        self.is_found = self.is_continued
        """Whether a commit of this job has been found in the way that a reader finds it."""
        self._root_checked = False
        self._glance: _Glance | None = None
        if looks_ahead:
            with contextlib.suppress(CheckpointError):  # `begin` reads them again, and reports it.
                self._glance = glance.with_records(root)
        self._turns: tuple[BranchPoint, ...] = ((0, ()),) if fixed else ()
        self._turn_is_due = not fixed
        self._resumed: Commit | None = None
        self._expects_newest = False
        self._newest_seen: Attempt | None = None
        self._findings: dict[str, bool] = {}
        """Whether each checkpoint that this job has read since its last save was damaged."""

    @property
    def abandoned_ranges(self) -> tuple[AbandonedRange, ...]:
        """The gaps in the line of the job's latest attempt."""
        return self._turns[-1][1]

    @contextlib.contextmanager
    def with_deadline(self, deadline: Deadline) -> Iterator[None]:
        """Reach the root under another watch, while no other thread commits."""
        own, self.root = self.root, self.root.with_deadline(deadline)
        try:
            yield
        finally:
            self.root = own

    def found(self, name: str, *, damaged: bool) -> None:
        """Note what reading a checkpoint has shown. The next save records it."""
        self._findings[name] = damaged

    def has_found_damaged(self, name: str) -> bool:
        return self._findings.get(name, name in self.damaged)

    def resumed(self, name: str, commit: Commit, parent: str | None) -> None:
        """Continue the line of the checkpoint in that directory.

        `parent` names the newest on that line in the root: the same, unless only nodes have it.
        """
        attempt = catalog.parse_attempt(name)
        if attempt is None or attempt.job != self.id:
            self._root_checked = False
        self._resumed, self._turn_is_due = commit, True
        self.run, self.parent, self.notices = commit.run, parent, []

    def expect_newest(self, seen: Attempt | None) -> None:
        """A resume asked for the newest checkpoint, and `seen` was the highest commit."""
        self._expects_newest, self._newest_seen = not self._claimed or self._expects_newest, seen

    def roll_back(self) -> None:
        """A resume named its checkpoint, so the next save may abandon newer ones."""
        self._expects_newest = False

    def refuse_if_overtaken(self, commits: Iterable[Attempt]) -> None:
        """Raise if another job made one of these commits after this job's resume."""
        if overtaking := self._unseen(commits):
            seen = f"step {self._resumed.step}" if self._resumed else "no checkpoint"
            raise SupersededError(
                f"Another job has committed step {max(overtaking).step} to {self.root} since this "
                f"job resumed {seen}. Saving would abandon that progress, so nothing was saved. "
                "Stop this job if it is a duplicate. Otherwise call `resume` again to go on from "
                "the newest checkpoint, or pass it a `step=` to roll back on purpose."
            )

    def _unseen(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        seen = self._newest_seen
        others = (it for it in attempts if self._expects_newest and it.job < self.id)
        return [it for it in others if seen is None or it > seen]

    def _check_not_overtaken(self, attempts: Iterable[Attempt]) -> None:
        unseen = self._unseen(attempts)
        records = zip(unseen, catalog.read_commits(self.root, unseen), strict=True)
        self.refuse_if_overtaken(attempt for attempt, listed in records if listed.committed)

    def name_attempt(self, step: int) -> Attempt:
        """The next attempt. This reads the root only to make sure of a refusal."""
        if self.superseded:
            raise self.superseded
        if self._glance:
            try:
                self._judge(self._glance)
            except UsageError:
                self._judge(_Glance.at(self.root).with_records(self.root))
            self._glance = None
        self._number += 1
        return Attempt(self.id, self._number - 1, step)

    @property
    def is_ready(self) -> bool:
        """Whether `begin` has nothing to do."""
        is_news = self._turn_is_due or self._findings or self._expects_newest
        return self._root_checked and self._claim_is_current and not is_news

    def begin(self, attempt: Attempt) -> None:
        """Check the root, and write the claim.

        The claim is written before any file of the job. Clean-up removes only the attempts of jobs
        that have a claim, so it would leave one without a claim for ever. On a full disk the claim
        may lack its content until `write_claim`.
        """
        attempts = None if self._root_checked else self._check_root()
        if self._expects_newest:  # Before the claim, which would stop the job that is ahead.
            self._check_not_overtaken(attempts or catalog.attempts(self.root))
        if self._turn_is_due or self._findings:
            self._take_in_resumes(attempt, attempts or catalog.attempts(self.root))
        try:
            self.write_claim()
        except StorageError as error:
            if error.errno not in NO_ROOM:
                raise
            if not self._claimed:  # An empty file fits, and its name alone stops earlier jobs.
                (self.root / catalog.CLAIMS / str(self.id)).write(b"")
                self._claimed = True
        if self._expects_newest:  # Now that the claim stands, no earlier job can commit.
            self._check_not_overtaken(catalog.attempts(self.root))
            self._expects_newest = False

    def write_claim(self) -> None:
        """Write the claim, unless it already says all that the job knows."""
        if not self._claim_is_current:
            self._put_claim(self.root)

    def _put_claim(self, root: StoragePath) -> None:
        who = socket.gethostname(), os.getpid(), time.time()
        claim = Claim(*who, self.fixed, self._turns, self.damaged, self.uses_nodes)
        (root / catalog.CLAIMS / str(self.id)).write(records.encode_claim(claim))
        self._claimed = self._claim_is_current = True

    @property
    def has_claimed(self) -> bool:
        return self._claimed

    def enter_nodes(self) -> None:
        """Before the claim that precedes a fast commit is written."""
        if not self.uses_nodes:
            self.uses_nodes, self._claim_is_current = True, False

    def leave_nodes(self, root: StoragePath) -> None:
        """Say in the claim that no save is on the nodes alone, unless the root has been emptied."""
        did, self.uses_nodes = self.uses_nodes, False
        if did and self._claimed and self.id in catalog.claims(root):
            self._put_claim(root)

    def committed(self, attempt: Attempt) -> None:
        self.parent, self.is_found = str(attempt), True
        if self.fixed:
            _earlier_saves[os.getpid(), self.root.url] = attempt

    def check_claims(self, root: StoragePath | None = None) -> list[JobId]:
        """The claims in the root. Raises `SupersededError` if one is higher than this job's.

        A thread with a watch of its own passes the root as it reaches it.
        """
        root = root or self.root
        claims = catalog.claims(root)
        highest = max(claims, default=self.id)
        if highest > self.id:
            claim = None
            with contextlib.suppress(CheckpointError):
                claim = catalog.read_claim(root, highest)
            who = f" (process {claim.pid} on {claim.host})" if claim else ""
            self.superseded = SupersededError(
                f"Job {highest}{who} opened {self.root} after this one ({self.id}) and has begun "
                "to save there. Stop this job, or give each job its own root."
            )
            raise self.superseded
        return claims

    def uphold_claim(self) -> None:
        """Check the claims, and make sure that this job's own is there and durable."""
        if self.id not in self.check_claims():
            # Someone emptied the root. With no claim, a later job would rank lower.
            self._claim_is_current = False
            self.write_claim()
        if not self._secured:  # A job that was killed may have made the folders, and not synced.
            (self.root / catalog.CLAIMS).secure()
            self._secured = True

    def _take_in_resumes(self, first: Attempt, attempts: list[Attempt]) -> None:
        """Work out the gaps and the known damage, for `first` and the attempts after it.

        Both leave out what has been deleted, so they do not grow as the run goes on.
        """
        self._claim_is_current = False
        if self._turn_is_due:
            abandoned_ranges = lineages.abandoned_ranges_of(
                first, self._resumed_line(attempts), attempts
            )
            self._turns = (*self._turns, (first.number, tuple(abandoned_ranges)))[-_MOST_TURNS:]
        known = dict.fromkeys(self.damaged, True) | self._findings
        self.damaged = tuple(filter(known.get, map(str, attempts)))[-_MOST_DAMAGED:]
        self._turn_is_due, self._findings = False, {}

    def _resumed_line(self, attempts: list[Attempt]) -> set[Attempt]:
        tip = catalog.parse_attempt(self._resumed.name) if self._resumed else None
        if not (tip and self._resumed):
            return set()
        if self._resumed.abandoned_ranges is None:  # The first release's records give only parents.
            known = history.descents(self.root, catalog.read_commits(self.root, attempts))
        else:
            known = dict.fromkeys(attempts, lineages.Descent())
        return set(lineages.follow(tip, known | {tip: history.descent_of(tip, self._resumed)}))

    def _check_root(self) -> list[Attempt]:
        """Judge the root as it is now, and learn of the damage in it. Returns its attempts."""
        glance = _Glance.at(self.root).with_records(self.root)
        self._judge(glance)
        if glance.newest and not self.fixed:
            self.damaged = history.known_damage(self.root, glance.claims, glance.newest)
        self._root_checked = True
        return glance.attempts

    def _judge(self, glance: _Glance) -> None:
        """Refuse a path that is used for something else, and give notice of another run."""
        is_checkpoint, attempts, claims, other, mark = glance
        if is_checkpoint:
            raise UsageError(f"{self.root} is a checkpoint's own directory. Save to another path.")
        if attempts and attempts[-1].job > self.id >= max(claims, default=self.id):
            raise UsageError(
                f"{attempts[-1]} was put into {self.root} after this job opened it, and would "
                "count as newer than all that the job saves. Nothing was written. Open the "
                "Checkpointer again, or use `shardkeep.restore` on the checkpoint where it was."
            )
        if mark and mark.fixed != self.fixed:
            owner = "`shardkeep.save`" if mark.fixed else "a Checkpointer"
            raise UsageError(
                f"{self.root} belongs to {owner}, and the two would replace each other's "
                "checkpoints. Nothing was written. Save to another path."
            )
        has_resumed = self.parent or self._resumed or self._expects_newest
        if other and not self.fixed and not (has_resumed or self.notices):
            self.notices.append(
                f"{self.root} already holds step {other.step} of another run, and this job did not "
                "resume. It starts a new run, which later resumes will continue; the old run's "
                "checkpoints stay. Call `resume` first to continue the old run."
            )


def _identity(root: StoragePath, glance: _Glance, fixed: bool) -> tuple[JobId, int]:
    """The job's id, and the number of its first attempt."""
    jobs = [*glance.claims, *(attempt.job for attempt in glance.attempts)]
    earlier = _earlier_saves.pop((os.getpid(), root.url), None) if fixed else None
    if earlier and earlier.job in glance.claims and earlier.job == max(jobs):
        return earlier.job, earlier.number + 1
    writer = f"{time.time_ns() // 1000:014x}{secrets.token_hex(4)}"
    return JobId(max((job.epoch for job in jobs), default=0) + 1, writer), 0
