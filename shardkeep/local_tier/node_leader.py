"""What a node's lowest rank does for the whole node: store its records, and remove old files.

`docs/protocol.md` says why each removal is safe.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from shardkeep.common import records
from shardkeep.common.background import warn_or_log
from shardkeep.errors import CheckpointError, StorageError, SupersededError, some
from shardkeep.local_tier import inventory
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.topology import Topology
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId


class NodeLeader:
    def __init__(self, node: Node, topology: Topology, number: int) -> None:
        self._node = node
        self._held = topology.held_by(number)
        self._own_files = {catalog.shard_name(rank, 0) for rank in topology.members[number]}
        self._stale: set[JobId] = set()
        """The jobs that have left files here, and have no claim in the root."""
        self._has_warned = False

    @classmethod
    def of_rank(cls, rank: int, node: Node, topology: Topology) -> NodeLeader | None:
        """None unless that rank leads its node."""
        return cls(node, topology, topology.node_of[rank]) if topology.is_leader(rank) else None

    def arrive(self, attempt: Attempt) -> dict[str, bool]:
        """Make the attempt's directory, which tells earlier jobs of this one.

        Returns the names of the node's attempts, each with whether it has a commit record.
        """
        with contextlib.suppress(StorageError):  # If no room is made, the write will fail.
            self._node.begin(attempt)
        self.occupy()
        return {str(it): self._has_record(it) for it in self._node.attempts()}

    def commits(self) -> list[Attempt]:
        """The attempts that have an intact commit record on this node, as a resume sees them."""
        intact, _ = inventory.list_node(self._node)
        return list(filter(None, map(catalog.parse_attempt, intact)))

    def _has_record(self, attempt: Attempt) -> bool:
        return catalog.COMMIT in (self._node.folder / str(attempt)).list()

    def occupy(self) -> None:
        with contextlib.suppress(StorageError):  # That is the same as having no locks.
            self._node.occupy()

    def is_alone_with(self, adopted: Attempt) -> bool:
        """Whether no other job runs here, and `adopted` is its own job's last commit."""
        later = (it for it in self._node.attempts() if it.job == adopted.job and it > adopted)
        return not (self._node.has_other_occupant() or any(map(self._has_record, later)))

    def sweep(self, attempt: Attempt, stale: Collection[JobId], *, resumed: Attempt | None) -> None:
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

    def remove_failed(self, attempt: Attempt) -> None:
        """Remove a failed attempt. The spares go too, since the disk may be full."""
        with contextlib.suppress(CheckpointError):  # `remove_obsolete` tries again.
            self._node.remove(attempt)
            self._node.remove_spares()

    def remove_obsolete(
        self, job: JobId, *, committed: Attempt | None, unflushed: Collection[Attempt]
    ) -> None:
        """Remove the job's files, except its last fast commit and what a flush may yet read.

        The files of earlier jobs go once this job has a fast commit of its own.
        """
        try:
            for it in self._node.attempts():
                if it.job == job and it != committed:
                    self._node.retire(it, but=self._own_files if it in unflushed else ())
                elif committed and it.job < job and committed.job == job:
                    self._node.remove(it)
        except CheckpointError as error:
            if not self._has_warned:
                warn_or_log(f"Could not tidy {self._node.folder}, and will try again: {error}")
            self._has_warned = True

    def remove_all(self, job: JobId) -> None:
        """Once the root has the job's last save: remove its files, and those of earlier jobs."""
        try:
            for it in self._node.attempts():
                if it.job <= job:
                    self._node.remove(it)
            self._node.leave()
        except CheckpointError as error:
            warn_or_log(f"Could not empty {self._node.folder}. `shardkeep clean` can. {error}")
