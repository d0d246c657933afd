"""Finds the checkpoint that one of ShardkeepTrainer's `checkpoint-N` folders stands for.

`launch/_core/checkpoint_folders.py` writes such folders, and describes them.
"""

from __future__ import annotations

import contextlib
import json
from typing import NamedTuple

from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import StoragePath

MARKER = "shardkeep.json"
ARGUMENTS = "training_args.bin"
"""Ours ends in the attempt's name. Stock Trainer replaces it whenever it saves into the folder."""
_MOST_BYTES = 16 << 20


class Marker(NamedTuple):
    """What a folder's `MARKER` says."""

    attempt: catalog.Attempt
    root: str | None
    """Where the checkpoint was saved, if that was not the folder's parent.

    It is only for messages: a folder may be a stranger's, and must not choose a host to contact.
    """
    is_stale: bool
    """Whether stock Trainer has since saved into the folder, which is then no longer ours."""


def read_marker(folder: StoragePath) -> Marker | None:
    try:
        fields = json.loads((folder / MARKER).read(_MOST_BYTES))
        attempt, root = catalog.parse_attempt(fields["checkpoint"]), fields["root"]
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None
    if attempt is None:
        return None
    is_stale = False
    with contextlib.suppress(FileNotFoundError):
        is_stale = not (folder / ARGUMENTS).read(_MOST_BYTES).endswith(str(attempt).encode())
    return Marker(attempt, root and str(root), is_stale)


def resolve(location: StoragePath) -> StoragePath | None:
    """Where to look for a checkpoint. None for a stale folder, and `location` for any other place.

    If the root's links lead into the folder, the result is the root's directory, so that a pin or
    a mark of damage is where retention looks for it.
    """
    if not location.is_on_disk or (marker := read_marker(location)) is None:
        return location
    if catalog.claims(location):  # A job has since made it a root of its own.
        return location
    if marker.is_stale:
        return None
    inside, beside = (it / str(marker.attempt) for it in (location, location.parent))
    is_linked = (inside / catalog.COMMIT).identity() == (beside / catalog.COMMIT).identity()
    return beside if is_linked else inside
