"""What a node's lowest rank does for the whole node: store its records, and remove old files.

`docs/protocol.md` says why each removal is safe.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection

from shardkeep.common import records
from shardkeep.common.background import warn_or_log
from shardkeep.errors import CheckpointError, StorageError, log, some
from shardkeep.local_tier.node import Node, is_occupied, remove_attempt, remove_unless_needed
from shardkeep.local_tier.topology import Topology
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.storage.base import StoragePath

_GRACE_DAYS = 7
"""For how long files that may be another root's are left alone, once no job uses them."""


class NodeLeader:
    def __init__(self, node: Node, topology: Topology, number: int) -> None:
        self.claims: Collection[JobId] = ()
        """The jobs that are known to be this root's. The node may hold other roots' too."""
        self._node = node
        self._held = topology.held_by(number)
        self._own_files = {catalog.shard_name(rank, 0) for rank in topology.members[number]}
        self._kept_for_flush: dict[Attempt, Collection[str]] = {}
        self._has_warned = False

    @classmethod
    def of_rank(cls, rank: int, node: Node, topology: Topology) -> NodeLeader | None:
        """None unless that rank leads its node."""
        return cls(node, topology, topology.node_of[rank]) if topology.is_leader(rank) else None

    def arrive(self, attempt: Attempt) -> None:
        """Make the attempt's directory, which tells earlier jobs of this one."""
        with contextlib.suppress(StorageError):  # If no room is made, the write will fail.
            self._node.begin(attempt)
        self.occupy()

    def occupy(self) -> None:
        with contextlib.suppress(StorageError):  # That is the same as having no locks.
            self._node.occupy()

    def _attempts(self) -> list[Attempt]:
        return [it for it in self._node.attempts() if it.job in self.claims]

    def _files_of(self, attempt: Attempt) -> dict[str, int]:
        """Their sizes, by name."""
        return {name: it.size for name, it in (self._node.folder / str(attempt)).list().items()}

    def sweep(self, attempt: Attempt, *, resumed: Attempt | None) -> None:
        """Before a job's first save, remove what no resume would take instead of `resumed`."""
        for it in self._attempts():
            is_recordless = catalog.COMMIT not in self._files_of(it)
            is_older = resumed is not None and it < resumed
            if is_older or (is_recordless and it != resumed and it < attempt):
                self._remove(it, attempt.job)
        self._node.remove_spares()
        for folder in (self._node.folder, *self._node.other_folders()):
            with contextlib.suppress(StorageError):
                self._expire_doubtful(folder)

    def _remove(self, attempt: Attempt, own_job: JobId | None) -> None:
        """Another job's commit stays while any other job is here, whose root may be a clone."""
        if attempt.job != own_job and catalog.COMMIT in self._files_of(attempt):
            if self._node.is_locked_by_another():
                return
            log.info("Removing %s, an earlier job's fast commit.", self._node.folder / str(attempt))
        self._node.remove(attempt)

    def _expire_doubtful(self, folder: StoragePath) -> None:
        """Remove what may be this root's or another's, once it has long been unused.

        An attempt at this root's address with no claim is from before the root was deleted, or from
        another root with that address. One with a claim at another address is from this root under
        another name, or from the root that this one was copied from.
        """
        is_own_address, listing = folder.path == self._node.folder.path, folder.list()
        attempts = catalog.attempts_in(listing)
        doubtful = [str(it) for it in attempts if (it.job in self.claims) != is_own_address]
        if not doubtful:
            return
        if self._node.has_other_occupant() if is_own_address else is_occupied(folder):
            return
        for name in doubtful:
            if time.time() - (listing[name].modified or time.time()) > _GRACE_DAYS * 86400:
                log.warning("Removing %s, which is over %d days old.", folder / name, _GRACE_DAYS)
                remove_attempt(folder / name)
            else:
                log.warning(
                    "%s may be another root's fast save, so it stays until it is %d days old. If "
                    "you do not need it, `shardkeep clean` frees its room.",
                    folder / name,
                    _GRACE_DAYS,
                )
        if not is_own_address:
            remove_unless_needed(folder)

    def store_manifest(self, attempt: Attempt, manifest: bytes) -> None:
        self._node.occupy()
        (self._node.folder / str(attempt) / catalog.MANIFEST).write(manifest)

    def store_record(self, attempt: Attempt, record: bytes) -> list[JobId]:
        """Commit on this node, and make sure that all is there. Returns the later jobs here."""
        folder = self._node.folder / str(attempt)
        (folder / catalog.COMMIT).write(record)
        later_jobs = self._node.jobs_after(attempt.job)
        commit, found = records.decode_commit(record, folder.url), self._files_of(attempt)
        sizes = {catalog.shard_name(r, 0): commit.shards[r].file_sizes[0] for r in self._held}
        sizes[catalog.MANIFEST] = commit.manifest_size
        if absent := [name for name, size in sizes.items() if found.get(name) != size]:
            raise StorageError(
                f"Something has removed or changed {some(absent)} in {folder} during the save. "
                "Keep other programs, such as a cleaner of temporary files, out of `local`."
            )
        return list(later_jobs)

    def remove_failed(self, attempt: Attempt) -> None:
        """Remove a failed attempt. The spares go too, since the disk may be full."""
        with contextlib.suppress(CheckpointError):  # `remove_obsolete` tries again.
            self._node.remove(attempt)
            self._node.remove_spares()

    def remove_obsolete(
        self, job: JobId, *, kept: Collection[Attempt], unflushed: Collection[Attempt]
    ) -> None:
        """Remove all but the `kept` fast commits, and those that a flush may yet read.

        The files of earlier jobs go only once this job has a fast commit of its own.
        """
        has_committed = any(it.job == job for it in kept)
        self._kept_for_flush = {k: v for k, v in self._kept_for_flush.items() if k in unflushed}
        try:
            for it in self._attempts():
                if it in kept:
                    continue
                if it.job == job:
                    self._node.retire(it, but=self._files_for_flush(it) if it in unflushed else ())
                elif has_committed and it not in unflushed:
                    self._remove(it, job)
        except CheckpointError as error:
            if not self._has_warned:
                warn_or_log(f"Could not tidy {self._node.folder}, and will try again: {error}")
            self._has_warned = True

    def _files_for_flush(self, attempt: Attempt) -> Collection[str]:
        """The shards, and all of a durable save, so that the next job can finish its flush."""
        if attempt not in self._kept_for_flush:  # The room is weighed once, before any is used.
            files = self._files_of(attempt)
            kept = {name for name in files if catalog.rank_of(name) is not None}
            if self._node.free_bytes() <= sum(files.values()):  # The next save needs the room.
                kept = set(self._own_files)
            commit = catalog.read_commit(self._node.folder / str(attempt)).commit
            if commit and commit.must_flush:
                kept |= {catalog.MANIFEST, catalog.COMMIT}
            self._kept_for_flush[attempt] = kept
        return self._kept_for_flush[attempt]

    def remove_all(self, job: JobId) -> None:
        """Once the root has this job's newest save: remove the files of the root's jobs."""
        self._leave(None, job)

    def remove_flushed(self, flushed: Collection[Attempt]) -> None:
        """For a job that has saved nothing, and has flushed these commits and read them back."""
        self._leave(flushed, None)

    def _leave(self, only: Collection[Attempt] | None, own_job: JobId | None) -> None:
        try:
            for it in self._attempts() if only is None else only:
                self._remove(it, own_job)
            self._node.leave()
        except CheckpointError as error:
            warn_or_log(f"Could not empty {self._node.folder}. `shardkeep clean` can. {error}")
