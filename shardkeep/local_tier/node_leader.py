"""What one rank does for its whole node: it makes room, stores the records, and clears up.

`docs/protocol.md` says why each removal is safe.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from shardkeep.common import records
from shardkeep.common.background import warn_or_log
from shardkeep.errors import CheckpointError, StorageError, SupersededError, some
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.topology import Topology
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId


class NodeLeader:
    def __init__(self, node: Node, cluster: Topology, number: int) -> None:
        self._node = node
        self._held = cluster.held_by(number)
        self._own_files = {catalog.shard_name(rank, 0) for rank in cluster.members[number]}
        self._stale: set[JobId] = set()
        """The jobs that have left files here, and have no claim in the root."""
        self._has_warned = False

    def arrive(self, attempt: Attempt) -> dict[str, bool]:
        """Show earlier jobs that this one is here. Then list the attempts: has each a record?"""
        with contextlib.suppress(StorageError):  # The sweep may make room, and the write tells.
            self._node.begin(attempt)
        self.occupy()
        return {str(it): self._has_record(it) for it in self._node.attempts()}

    def commits(self) -> list[str]:
        """The names of the attempts that have a commit record on this node."""
        return [str(it) for it in self._node.attempts() if self._has_record(it)]

    def _has_record(self, attempt: Attempt) -> bool:
        return catalog.COMMIT in (self._node.folder / str(attempt)).list()

    def occupy(self) -> None:
        with contextlib.suppress(StorageError):  # It then looks as if no lock could be had.
            self._node.occupy()

    def is_left_alone(self, adopted: Attempt) -> bool:
        """Whether no other job runs here, and the one that made that commit has made no later."""
        later = (it for it in self._node.attempts() if it.job == adopted.job and it > adopted)
        return not (self._node.has_other_occupant() or any(map(self._has_record, later)))

    def sweep(self, attempt: Attempt, stale: Collection[JobId], resumed: Attempt | None) -> None:
        """Before a job's first save, remove what no resume would take instead of `resumed`."""
        self._stale.update(stale)
        for it in self._node.attempts():
            is_recordless = not self._has_record(it)
            is_older = resumed is not None and it < resumed
            if it.job in stale or is_older or (is_recordless and resumed != it < attempt):
                self._node.remove(it)
        self._node.remove_spares()

    def store_manifest(self, attempt: Attempt, manifest: bytes) -> None:
        self._node.occupy()
        (self._node.folder / str(attempt) / catalog.MANIFEST).write(manifest)

    def store_record(self, attempt: Attempt, record: bytes) -> None:
        """Commit on this node, and then make sure that all is there and no later job has come."""
        folder = self._node.folder / str(attempt)
        (folder / catalog.COMMIT).write(record)
        jobs = {it.job for it in self._node.attempts()} - self._stale
        if (highest := max(jobs, default=attempt.job)) > attempt.job:
            raise SupersededError(
                f"Job {highest} opened the root after this one ({attempt.job}) and has begun to "
                f"save to {self._node.local}. Stop this job, or give each job its own root."
            )
        commit = records.decode_commit(record, folder.url)
        sizes = {catalog.shard_name(r, 0): commit.shards[r].file_sizes[0] for r in self._held}
        sizes[catalog.MANIFEST] = commit.manifest_size
        found = {name: entry.size for name, entry in folder.list().items()}
        if absent := [name for name, size in sizes.items() if found.get(name) != size]:
            raise StorageError(
                f"Something has removed or changed {some(absent)} in {folder} during the save. "
                "Keep other programs, such as a cleaner of temporary files, out of `local`."
            )

    def drop(self, attempt: Attempt) -> None:
        """Remove an attempt that has failed. It may have done so for want of room."""
        with contextlib.suppress(CheckpointError):  # `tidy` tries again, and reports a failure.
            self._node.remove(attempt)
            self._node.remove_spares()

    def tidy(self, job: JobId, committed: Attempt | None, flushed: Collection[Attempt]) -> None:
        """Remove the job's files, but for the last fast commit and what a flush may yet read.

        Earlier jobs' go once that commit is this job's.
        """
        try:
            for it in self._node.attempts():
                if it.job == job and it != committed:
                    self._node.retire(it, but=self._own_files if it in flushed else ())
                elif committed and it.job < job and committed.job == job:
                    self._node.remove(it)
        except CheckpointError as error:
            if not self._has_warned:
                warn_or_log(f"Could not tidy {self._node.folder}, and will try again: {error}")
            self._has_warned = True

    def clear(self, job: JobId) -> None:
        """The root has the job's last save: remove its files, and those of earlier jobs."""
        try:
            for it in self._node.attempts():
                if it.job <= job:
                    self._node.remove(it)
            self._node.leave()
        except CheckpointError as error:
            warn_or_log(f"Could not empty {self._node.folder}. `shardkeep clean` can. {error}")
