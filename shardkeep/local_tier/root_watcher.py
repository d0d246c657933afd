"""Asks the root, beside each fast save, whether a resume would take that save.

A save that gets no answer goes on. Otherwise every outage would stop the fast saves, at a time when
no other job can claim the root either.
"""

from __future__ import annotations

import time

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import DaemonThreadPool, SerialExecutor
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.errors import CheckpointError, SupersededError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import JobId
from shardkeep.shard_io.storage.base import StoragePath

_LONGEST_WAIT = 1.0
"""No save waits for a root that takes longer to answer."""
_FRESH_SECONDS = 2.0
_WARN_AFTER = 6.0


class RootWatcher:
    """On rank 0. Its polls run in a thread, while the ranks write to their nodes."""

    def __init__(self, root: StoragePath, coordinator: Coordinator) -> None:
        self._root, self._coordinator = root, coordinator
        self._polled_root = root.with_deadline(Deadline(root.deadline.timeout))
        self._executor = SerialExecutor("claims")
        self._asked_at = 0.0
        self._is_slow = self._is_claim_missing = self._has_warned = False
        self._missing_parent: str | None = None
        self._silent_since: float | None = None
        self._last_error = ""
        self._jobs_of_other_roots: set[JobId] = set()

    @property
    def is_parent_missing(self) -> bool:
        """Whether someone has deleted the checkpoint in the root that the job continues."""
        parent = self._coordinator.lineage.parent
        return parent is not None and parent == self._missing_parent

    def start_poll(self) -> None:
        if not self._executor.is_busy:
            self._asked_at = time.monotonic()
            self._silent_since = self._silent_since or self._asked_at
            self._executor.submit(self._poll)

    def _poll(self) -> None:
        root, claim = self._polled_root, self._coordinator.claim
        parent = self._coordinator.lineage.parent
        root.deadline.reset()
        try:
            with DaemonThreadPool("parent", 1, root.deadline) as pool:  # To overlap the requests.
                found = pool.submit(_exists, root / parent / catalog.COMMIT) if parent else None
                self._is_claim_missing = claim.id not in claim.check(root)
                is_missing = found and not pool.result(found, f"looking up {parent} in {root}")
            self._missing_parent = parent if is_missing else None
        except SupersededError:
            pass  # The claim remembers it.
        except CheckpointError as error:
            self._last_error = f" {error}"
        else:
            self._silent_since, self._last_error, self._has_warned = None, "", False
        self._is_slow = time.monotonic() - self._asked_at > _LONGEST_WAIT

    def raise_if_superseded(self, *, afresh: bool = False) -> None:
        """Wait for the poll, unless the root is slow or down. An old one is made again first."""
        if afresh and not self._is_slow:
            self._executor.wait(_LONGEST_WAIT)
        if afresh or time.monotonic() - self._asked_at > _FRESH_SECONDS:
            self.start_poll()
        if not self._is_slow and not self._executor.wait(_LONGEST_WAIT):
            self._is_slow = True
        if superseded := self._coordinator.claim.superseded:
            raise superseded

    def raise_if_of_this_root(self, later_jobs: set[JobId]) -> None:
        """For jobs that have come to the nodes. Each has claimed its root before that.

        This waits for the root, and asks for each claim by name, since a listing may be cached.
        """
        for job in later_jobs - self._jobs_of_other_roots:
            if _exists(self._root / catalog.CLAIMS / str(job)):
                raise SupersededError(
                    f"Job {job} opened {self._root} after this one ({self._coordinator.claim.id}) "
                    "and has begun to save to its nodes. Stop this job, or give each job its own "
                    "root."
                )
            self._jobs_of_other_roots.add(job)

    def restore_claim(self) -> None:
        """Write the job's claim again if the poll has missed it. No fast commit counts without."""
        if self._is_claim_missing:
            self._coordinator.claim.confirm(self._root)
            self._is_claim_missing = False

    def take_warnings(self) -> list[str]:
        """Once for each time that the root stops answering."""
        silence = time.monotonic() - (self._silent_since or time.monotonic())
        is_down = self._executor.is_busy or self._last_error
        limit = min(_WARN_AFTER, self._root.deadline.timeout / 2)
        if self._has_warned or not is_down or silence < limit:
            return []
        self._has_warned = True
        return [
            f"{self._root} has not answered for {silence:.0f} s. Fast saves go on, but only the "
            f"nodes have them, and no job can resume until it answers.{self._last_error}"
        ]

    def close(self) -> None:
        self._polled_root.deadline.timeout = 0  # This makes a poll that is under way give up.
        self._executor.close()


def _exists(file: StoragePath) -> bool:
    try:
        file.stat()
    except FileNotFoundError:
        return False
    return True
