"""Publishes a thinned checkpoint's commit record, and removes the files left over.

"Thinning and removal" in `docs/protocol.md` says why these steps are safe.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Collection

from shardkeep.common import records
from shardkeep.common.schema import Commit
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import leases, marks, names, trainer_folders
from shardkeep.shard_io.storage import resending
from shardkeep.shard_io.storage.base import StoragePath


class ThinnedCommit:
    """One try at writing a thinned record over `old`. Call `publish`, and in any case `close`."""

    def __init__(self, folder: StoragePath, old: Commit) -> None:
        self._folder, self._old = folder, old
        self.home = trainer_folders.home_of(folder)
        """Where new files are written. The Trainer's root has only links to its folders' files."""
        generation = len(old.thinned) + 1  # It rises with each thinning, which drops some key.
        self.suffix = f"-{generation}-{secrets.token_hex(4)}"
        """Follows the number in the name of each new file."""
        self._places = {it.url: it for it in (folder, self.home)}.values()
        self._marker = folder / marks.new_thinning_marker()
        self._may_be_published = False

    def publish(self, new: Commit, survivor: StoragePath | None) -> bool:
        """False if a pin, a lease, another change or the loss of `survivor` stands in the way."""
        folder = self._folder
        if self.home is not folder:
            trainer_folders.link(folder, self.home, self._new_files(self.home))
        self._marker.write(data := records.encode_commit(new))
        listing = folder.list()
        if marks.is_protected(folder, listing.keys() - {self._marker.name}):
            return False
        if self.home is not folder and marks.is_protected(self.home, self.home.list()):
            return False
        if catalog.read_commit(folder).commit != self._old or not catalog.has_survived(survivor):
            return False
        if marks.has_deletion_marker(listing):
            raise leases.undecided(folder, listing)
        catalog.check_files(folder, new, listing)
        self._may_be_published = True
        self._turn_marker_into_record(data)
        return True

    def _turn_marker_into_record(self, data: bytes) -> None:
        """This fails if the marker is gone. So whoever removes it stops a suspended process."""
        marker, record = self._marker, self.home / catalog.COMMIT
        if marker.is_on_disk:
            record.call("replace", lambda: os.replace(marker.path, record.path))
            record.sync_parents()
        elif marker.shares_server(record):
            # A hedged request that wrote the old record must not land after the new one.
            record.call("replace", lambda: resending.wait_for([record.path], record.deadline))
            marker.duplicate(record)
        elif marks.has(self._folder, marker.name):  # Another client's copy may not be atomic.
            record.write(data)
        else:
            raise CheckpointError(f"Another process has stopped the thinning of {self._folder}.")

    def close(self) -> None:
        """Remove the marker, and the new files unless the record may name them. Never raises."""
        marks.withdraw(self._folder, self._marker.name)
        for place in () if self._may_be_published else self._places:
            try:
                for name in self._new_files(place):
                    marks.withdraw(place, name)
            except CheckpointError:
                return

    def _new_files(self, place: StoragePath) -> list[str]:
        return [name for name in place.list() if self.suffix in name]


def remove_unused(folder: StoragePath, commit: Commit, listed: Collection[str]) -> None:
    """Remove the shard files that neither this thinned record nor any later one can name.

    `listed` has the names in the directory.
    """
    used, generation = catalog.files_of(commit), len(commit.thinned)

    def unused(among: Collection[str]) -> list[str]:
        others = (it for it in among if it not in used)
        # -1 is no shard file, and a higher generation may belong to a thinning under way.
        return [it for it in others if 0 <= names.generation_of(it) <= generation]

    if not unused(listed):
        return
    (folder / catalog.COMMIT).sync_parents()  # A killed process may not have done so.
    if (home := trainer_folders.home_of(folder)) is not folder:
        home.remove_files(unused(home.list()))
    folder.remove_files(unused(listed))
