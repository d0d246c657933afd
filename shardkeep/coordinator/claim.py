"""A job's claim on a root: a file whose name puts the job in order with all other jobs there."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import socket
import threading
import time
from collections.abc import Collection

from shardkeep.common import records
from shardkeep.common.schema import Claim
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.root_listing import RootListing
from shardkeep.errors import CheckpointError, StorageError, SupersededError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import StoragePath

_TIME_DIGITS = 14
_last_one_shot_saves: dict[tuple[int, str], Attempt] = {}
"""By process and URL, the last commit of `shardkeep.save`, so that such calls share one claim."""


class WriterClaim:
    """Names this job and its attempts, writes its claim, and notices a later job's claim.

    Making one writes nothing. Any thread may call `next_attempt`, `check` and `confirm`; only the
    thread that is committing calls `write`. Each caller passes the root with its own deadline.
    """

    def __init__(self, root: StoragePath, listing: RootListing, *, one_shot: bool) -> None:
        """`one_shot` is for a path of `shardkeep.save`, which holds a single checkpoint."""
        self.one_shot = one_shot
        self.id, self._next_number = _identity(root, listing, one_shot)
        self.is_continued = self.id in listing.claims
        """Whether an earlier call of `shardkeep.save` began this job, and cleaned up the path."""
        self.exists = self.is_continued
        """Whether the claim's file has been written, even if empty."""
        self.superseded: SupersededError | None = None
        """Set for good once a later job's claim has been seen."""
        self.uses_nodes: bool | None = None
        """What the next write records as `Claim.uses_nodes`."""
        self._tolerated: Collection[JobId] = ()
        self._record = Claim(socket.gethostname(), os.getpid(), time.time(), one_shot)
        self._is_written = self._is_synced = self.is_continued
        self._lock = threading.Lock()

    def become_recovery(self, follows: JobId, tolerated: Collection[JobId]) -> None:
        """Sort just after the job `follows`, and so before every job that has opened since.

        The `tolerated` claims may be higher. They must be of jobs that no longer write.
        """
        self.id = JobId(follows.epoch, _writer(int(follows.writer[:_TIME_DIGITS], 16) + 1))
        self._record = dataclasses.replace(self._record, recovery=True)
        self._tolerated, self.uses_nodes = tolerated, False

    def become_copy(self) -> None:
        self._record = dataclasses.replace(self._record, copy=True)

    @property
    def is_recovery(self) -> bool:
        return self._record.recovery

    def next_attempt(self, step: int) -> Attempt:
        if self.superseded:
            raise self.superseded
        return self.new_name(step)

    def new_name(self, step: int) -> Attempt:
        """`next_attempt`, for a caller that checks the claims before it writes."""
        with self._lock:
            self._next_number += 1
            return Attempt(self.id, self._next_number - 1, step)

    def is_current(self, lineage: Lineage) -> bool:
        """Whether the stored claim says all that `write` would."""
        return self._is_written and (self.one_shot or self._record == self._updated(lineage))

    def write(self, root: StoragePath, lineage: Lineage, *, may_be_empty: bool = False) -> None:
        """Write the claim, unless it is current.

        On a full disk a claim that `may_be_empty` is written without content. An empty file still
        fits, and its name alone stops earlier jobs.
        """
        is_current, self._record = self.is_current(lineage), self._updated(lineage)
        if is_current:
            return
        try:
            self._store(root)
        except StorageError as error:
            if not (may_be_empty and error.errno in NO_ROOM):
                raise
            if not self.exists:
                (root / catalog.CLAIMS / str(self.id)).write(b"")
                self.exists = True

    def _updated(self, lineage: Lineage) -> Claim:
        return dataclasses.replace(
            self._record,
            branch_points=lineage.branch_points,
            uses_nodes=self.uses_nodes,
        )

    def _store(self, root: StoragePath) -> None:
        self._is_written = False
        (root / catalog.CLAIMS / str(self.id)).write(records.encode_claim(self._record))
        self.exists = self._is_written = True

    def check(self, root: StoragePath) -> list[JobId]:
        """Return the root's claims, or raise `SupersededError` if one is higher than this one."""
        claims = catalog.claims(root)
        highest = max(set(claims).difference(self._tolerated), default=self.id)
        if highest <= self.id:
            return claims
        other = None
        with contextlib.suppress(CheckpointError):
            other = catalog.read_claim(root, highest)
        who = f" (process {other.pid} on {other.host})" if other else ""
        self.superseded = SupersededError(
            f"Job {highest}{who} opened {root} after this one ({self.id}) and has begun "
            "to save there. Stop this job, or give each job its own root."
        )
        raise self.superseded

    def confirm(self, root: StoragePath) -> list[JobId]:
        """`check`, and make sure that this job's own claim is there and durable."""
        if self.id not in (claims := self.check(root)):
            self._store(root)  # The root was emptied. With no claim, a later job would rank lower.
        if not self._is_synced:  # A killed job may have made the folders without syncing them.
            (root / catalog.CLAIMS).sync_parents()
            self._is_synced = True
        return claims

    def record_nodes_released(self, root: StoragePath) -> None:
        """Record that no save is on the nodes alone, unless the root has been emptied."""
        did_use_nodes, self.uses_nodes = self.uses_nodes, False
        if did_use_nodes and self.exists and self.id in catalog.claims(root):
            self._record = dataclasses.replace(self._record, uses_nodes=False)
            self._store(root)

    def note_commit(self, root: StoragePath, attempt: Attempt) -> None:
        if self.one_shot:
            _last_one_shot_saves[os.getpid(), root.url] = attempt


def _writer(microseconds: int) -> str:
    return f"{microseconds:0{_TIME_DIGITS}x}{secrets.token_hex(4)}"


def _identity(root: StoragePath, listing: RootListing, one_shot: bool) -> tuple[JobId, int]:
    """The job's id, and the number of its first attempt."""
    jobs = [*listing.claims, *(attempt.job for attempt in listing.attempts)]
    earlier = _last_one_shot_saves.pop((os.getpid(), root.url), None) if one_shot else None
    if earlier and earlier.job in listing.claims and earlier.job == max(jobs):
        return earlier.job, earlier.number + 1
    writer = _writer(time.time_ns() // 1000)
    return JobId(max((job.epoch for job in jobs), default=0) + 1, writer), 0
