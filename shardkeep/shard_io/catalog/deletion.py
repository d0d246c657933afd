"""Deletes attempts so that what is left never looks whole, and other people's files stay."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from shardkeep.errors import CheckpointError, StorageError
from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.catalog.listing import attempts, has_survived, read_commit
from shardkeep.shard_io.catalog.names import CLAIMS, COMMIT, JOB_LOGS, MANIFEST, is_ours
from shardkeep.shard_io.catalog.writer_claims import claims
from shardkeep.shard_io.storage.base import TEMP_NAME, StoragePath


def prevent_commit(folder: StoragePath) -> bool:
    """Stop a superseded job's attempt from committing. False if it is too late.

    A job that has passed its last check of the claims has its record in a temporary file, and
    cannot rename a file that is gone. What a link leads to belongs to another root, and stays.
    """
    if folder.is_link():
        return False
    for name in folder.list():
        if (temp := TEMP_NAME.fullmatch(name)) and temp[1] == COMMIT:
            (folder / name).remove()
    return not read_commit(folder).committed


def delete(
    folder: StoragePath,
    *,
    committed: bool,
    marker_last: bool = False,
    markers: set[str] | None = None,
    survivor: StoragePath | None = None,
) -> bool:
    """Remove an attempt. False if it stays, for a pin, a lease or a commit that has just landed.

    Its commit record goes first, so what is left never looks whole. Files that others put there
    stay, and then the directory does too. A link to a checkpoint that lies elsewhere is removed
    alone. The attempt also stays if `survivor` is no longer resumable, which is checked once no new
    pin or lease can succeed.

    `marker_last` keeps a deletion marker there until the end, which stops a job that could still be
    writing the record. A caller that tries again after a failure passes the same `markers`.
    """
    if folder.is_link():
        if (committed and marks.is_protected(folder, folder.list())) or not has_survived(survivor):
            return False
        folder.remove()
        return True
    marker = folder / marks.new_deletion_marker()
    names: Collection[str] | None
    if committed or marker_last:
        names = _announce_deletion(
            marker, respects_pins=committed, reusable=markers or (), survivor=survivor
        )
    else:
        names = folder.list()
    if names is None:
        return False
    if committed:
        for name in marks.thinning_markers(names):  # Or it could yet become the record.
            (folder / name).remove()
        if markers is not None and marker.name in names:
            markers.add(marker.name)
        (folder / COMMIT).remove(durable=True)
    elif COMMIT in names:
        if marker_last:
            marker.remove()
        return False
    ours = {name for name in names if is_ours(name)}
    last = ours & {marker.name} if marker_last else set()
    if MANIFEST in ours:
        # This goes next, or the rest could pass for a checkpoint that has lost its record.
        (folder / MANIFEST).remove()
    folder.remove_files(ours - last - {COMMIT, MANIFEST})
    if len(ours) == len(names):
        folder.remove_folder(last)
    else:
        folder.remove_files(last)
    if markers:
        markers -= ours
    return True


def _announce_deletion(
    marker: StoragePath,
    *,
    respects_pins: bool,
    reusable: Collection[str],
    survivor: StoragePath | None,
) -> set[str] | None:
    """Write a deletion marker. Returns the names in the directory, or None if it is protected.

    `reusable` names markers that the caller has written and will never withdraw. One of those
    will do, so that a deletion which fails again and again does not pile them up. The result is
    also None if `survivor` is no longer resumable.
    """
    folder, goes_ahead = marker.parent, False
    if respects_pins:
        if marks.is_protected(folder, names := set(folder.list())):
            return None
        if any(name in reusable for name in names):
            return names if has_survived(survivor) else None
    try:
        try:
            marker.write(b"")
        except StorageError as error:
            # Deleting is the only way to get room, and a full disk takes no new pin either.
            if error.errno not in marks.NO_ROOM:
                raise
        names = set(folder.list())
        is_protected = respects_pins and marks.is_protected(folder, names)
        goes_ahead = not is_protected and has_survived(survivor)
    finally:
        if not goes_ahead:
            with contextlib.suppress(CheckpointError):
                marker.remove()
    return names | {marker.name} if goes_ahead else None


def delete_root(root: StoragePath) -> bool:
    """Remove every attempt and claim in a root, and then the root if nothing else is in it.

    False if a pin or a lease has kept a checkpoint, and so the claims as well.
    """
    kept = [it for it in attempts(root) if not delete(root / str(it), committed=True)]
    if kept:
        return False
    jobs = list(map(str, claims(root)))
    for folder in (root / CLAIMS / JOB_LOGS, root / CLAIMS, root):
        folder.remove_files(folder.list().keys() & jobs)
        if not folder.list():
            folder.remove_folder()
    return True
