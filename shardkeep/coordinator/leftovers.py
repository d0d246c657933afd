"""Removes the attempts that have no commit record. "Making room" in `docs/protocol.md` has more."""

from __future__ import annotations

import time
from collections.abc import Sequence

from shardkeep.common.background import warn_or_log
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, lost_records
from shardkeep.shard_io.storage.base import StoragePath


class Leftovers:
    def __init__(self, job: JobId) -> None:
        self._job = job
        self._doubtful: dict[Attempt, float] = {}
        """Earlier jobs' attempts that may have committed, and when each was first seen."""

    def remove(
        self, root: StoragePath, attempts: Sequence[Attempt], *, is_below_commit: bool
    ) -> list[CheckpointError]:
        """Returns the failures. `is_below_commit` says that this job has committed since.

        An attempt whose job has no claim here stays: someone may be copying it in.
        """
        claimed = set(catalog.claims(root)) if attempts else set()
        failures = []
        for attempt in (it for it in attempts if it.job in claimed and it not in self._doubtful):
            folder = root / str(attempt)
            try:
                if attempt.job != self._job and lost_records.may_have_committed(folder):
                    self._doubtful[attempt] = time.monotonic()
                    warn_or_log(lost_records.report(folder))
                elif is_below_commit or catalog.prevent_commit(folder):
                    catalog.delete(folder, committed=False, marker_last=is_below_commit)
            except CheckpointError as error:
                failures.append(error)
                if is_storage_down(root):
                    break
        return failures

    def remove_overdue(self, root: StoragePath, usable: Attempt) -> None:
        """Remove the doubtful attempts below a usable checkpoint, once their grace is over."""
        for attempt, seen in list(self._doubtful.items()):
            if attempt < usable and time.monotonic() - seen >= lost_records.GRACE_SECONDS:
                catalog.delete(root / str(attempt), committed=False, marker_last=True)
                del self._doubtful[attempt]


def is_storage_down(root: StoragePath) -> bool:
    """After a failure: whether it came from a timeout, so that the next call would wait too."""
    return root.deadline.longest_stall > root.deadline.timeout / 4
