"""Finds the checkpoint that one of ShardkeepTrainer's `checkpoint-N` folders stands for.

`launch/_core/checkpoint_folders.py` writes such folders, and describes them.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable
from typing import NamedTuple

from shardkeep.errors import log, some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.storage.base import StoragePath

MARKER = "shardkeep.json"
ARGUMENTS = "training_args.bin"
"""Ours ends in the attempt's name. Stock Trainer replaces it whenever it saves into the folder."""
UNFINISHED = "_unfinished-checkpoint-"
"""The Trainer's uploads to the Hub skip names that begin with an underscore."""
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


def stands_for(folder: StoragePath, checkpoint: StoragePath) -> bool:
    """Whether `folder` is one of ours, and was made for the attempt of that name."""
    marker = read_marker(folder) if folder.is_on_disk and not folder.is_link() else None
    return bool(marker and not marker.is_stale and str(marker.attempt) == checkpoint.name)


def inner_of(checkpoint: StoragePath) -> StoragePath | None:
    """For an attempt's directory in a root: the one in a folder there that has the same files."""
    attempt, record = catalog.parse_attempt(checkpoint.name), checkpoint / catalog.COMMIT
    if not (attempt and checkpoint.is_on_disk) or checkpoint.is_link():
        return None
    name = f"checkpoint-{attempt.step}"
    if record.is_link():  # The folder may have been set aside under another name.
        target = record.call("look up", lambda: os.readlink(record.path))
        name = os.path.basename(os.path.dirname(os.path.dirname(target)))
    inner = checkpoint.parent / name / checkpoint.name
    is_same = (inner / catalog.COMMIT).identity() == record.identity()
    return inner if is_same and stands_for(inner.parent, checkpoint) else None


def home_of(checkpoint: StoragePath) -> StoragePath:
    """The directory that holds a checkpoint's files: its own, unless that has only links."""
    inner = inner_of(checkpoint)
    return inner if inner and (checkpoint / catalog.COMMIT).is_link() else checkpoint


def link(checkpoint: StoragePath, home: StoragePath, names: Iterable[str]) -> None:
    """Give the root a link to each of these new files."""

    def link_all() -> None:
        for name in names:
            os.symlink(f"../{home.parent.name}/{home.name}/{name}", (checkpoint / name).path)

    checkpoint.call("write", link_all)


def discard(folder: StoragePath, own: str) -> None:
    """Remove a folder with all that is in it, except any other run's checkpoints, or pinned ones.

    `own` names its checkpoint. It loses that or its own name first, so it never looks whole.
    """
    trash = folder.parent / f"{UNFINISHED}{secrets.token_hex(4)}-0"
    names = folder.list()
    spared = {name for name in names if name != own and _has_foreign_checkpoint(folder / name)}

    def move_the_rest() -> None:
        os.mkdir(trash.path)
        rest = names.keys() - spared - {catalog.CLAIMS}
        for name in sorted(rest, key=lambda it: (it != own, it == MARKER)):
            os.rename((folder / name).path, (trash / name).path)

    if spared:
        log.warning("%s stays, for the other checkpoints in it: %s.", folder, some(sorted(spared)))
        folder.call("remove", move_the_rest)
    else:
        folder.call("remove", lambda: os.rename(folder.path, trash.path))
    shutil.rmtree(trash.path, ignore_errors=True)


def _has_foreign_checkpoint(top: StoragePath) -> bool:
    """An unprotected one-shot save does not count: a callback adds that as it would any file."""
    for path, _, names in () if top.is_link() else os.walk(top.path):
        if catalog.COMMIT in names:
            place = top.parent / os.path.relpath(path, top.parent.path)
            commit = catalog.read_commit(place).commit
            if not (commit and commit.one_shot) or marks.is_protected(place, names):
                return True
    return False
