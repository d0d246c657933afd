"""Applies `keep_only` to the checkpoints that the pruner finds due for thinning."""

from __future__ import annotations

from collections.abc import Sequence

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.coordinator.leftovers import is_storage_down
from shardkeep.errors import CheckpointError, CorruptCheckpointError, UsageError
from shardkeep.shard_io import catalog, thinning
from shardkeep.shard_io.catalog import Attempt, marks, thinned_commit
from shardkeep.shard_io.storage.base import StoragePath

_REWRITTEN_BYTES = 1 << 30
"""After rewriting this much, thinning stops until the next commit, so as not to delay a save."""


class Thinner:
    """Thins a job's checkpoints to the entries in `only`, and remembers those that it cannot."""

    def __init__(self, only: Sequence[str] | None, claim: WriterClaim) -> None:
        self._only, self._claim = only, claim
        self.left_whole: set[Attempt] = set()
        """Those that are damaged, lack an entry of `only`, or have no other entry."""

    def check_keys(self, root: StoragePath, attempt: Attempt) -> None:
        """Warn of a misspelt key now, rather than when the checkpoint is due."""
        folder = root / str(attempt)
        if self._only and not self._keys_to_drop(folder, catalog.read_commit(folder).commit):
            self.left_whole.add(attempt)

    def thin(
        self, root: StoragePath, due: Sequence[Attempt], survivor: StoragePath | None
    ) -> list[Attempt]:
        """Returns those that are now thinned, by this job or another process. Failures warn."""
        thinned, rewritten = [], 0
        for attempt in due:
            if self._claim.superseded or rewritten >= _REWRITTEN_BYTES:
                break
            try:
                if (size := self._thin_one(root, attempt, survivor)) is not None:
                    thinned.append(attempt)
                    rewritten += size
            except CorruptCheckpointError as error:
                self.left_whole.add(attempt)
                warn_or_log(f"Could not thin {attempt}: {error}")
            except CheckpointError as error:
                warn_or_log(
                    f"Could not thin {attempt}, and will try after the next commit: {error}"
                )
                if is_storage_down(root):
                    break
        return thinned

    def _thin_one(
        self, root: StoragePath, attempt: Attempt, survivor: StoragePath | None
    ) -> int | None:
        """Returns the number of bytes that had to be rewritten, or None if it was left as it is."""
        folder = root / str(attempt)
        if folder.is_link() or marks.is_protected(folder, names := folder.list()):
            return None
        if (old := catalog.read_commit(folder).commit) and old.thinned:
            thinned_commit.remove_unused(folder, old, names)
            return 0
        if not (old and (keys := self._keys_to_drop(folder, old))):
            self.left_whole.add(attempt)
            return None
        if (new := thinning.thin(folder, old, keys, survivor)) is None:
            return None
        return sum(size for name, (_, size) in catalog.files_of(new).items() if name not in names)

    def _keys_to_drop(self, folder: StoragePath, commit: Commit | None) -> list[str]:
        """Empty, with a warning, if the checkpoint lacks an entry of `only`."""
        try:
            return (
                thinning.keys_to_drop(folder, commit, self._only) if commit and self._only else []
            )
        except UsageError as error:
            warn_or_log(f"Check `keep_only`: {error}")
            return []
