"""What a root holds when a job arrives, and whether that job may save there."""

from __future__ import annotations

from typing import NamedTuple

from shardkeep.common.schema import Claim, Commit
from shardkeep.errors import UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.storage.base import StoragePath


class RootListing(NamedTuple):
    is_checkpoint: bool
    """Whether the path is one checkpoint's own directory, and so no root."""
    attempts: list[Attempt]
    claims: list[JobId]
    newest: Commit | None = None
    """The newest intact commit record. This and `owner` are filled by `with_records`."""
    owner: Claim | Commit | None = None
    """The record that tells whether a Checkpointer or `shardkeep.save` uses the path."""

    @classmethod
    def read(cls, root: StoragePath) -> RootListing:
        # Attempts are listed first. A live job's claim is older than them, so it cannot be missed.
        names = root.list()
        is_checkpoint = catalog.COMMIT in names or catalog.MANIFEST in names
        return cls(is_checkpoint, catalog.attempts_in(names), catalog.claims(root))

    def with_records(self, root: StoragePath) -> RootListing:
        commits = (catalog.read_commit(root / str(it)).commit for it in reversed(self.attempts))
        newest = next(filter(None, commits), None)
        owner = newest or (catalog.read_claim(root, self.claims[-1]) if self.claims else None)
        return self._replace(newest=newest, owner=owner)

    def check_usable(self, root: StoragePath, job: JobId, *, one_shot: bool) -> None:
        """Refuse a path that is in use for something else."""
        if self.is_checkpoint:
            raise UsageError(f"{root} is a checkpoint's own directory. Save to another path.")
        if self.attempts and self.attempts[-1].job > job >= max(self.claims, default=job):
            raise UsageError(
                f"{self.attempts[-1]} was put into {root} after this job opened it, and would "
                "count as newer than all that the job saves. Nothing was written. Open the "
                "Checkpointer again, or use `shardkeep.restore` on the checkpoint where it was."
            )
        if self.owner and self.owner.one_shot != one_shot:
            owner = "`shardkeep.save`" if self.owner.one_shot else "a Checkpointer"
            raise UsageError(
                f"{root} belongs to {owner}, and the two would replace each other's "
                "checkpoints. Nothing was written. Save to another path."
            )
