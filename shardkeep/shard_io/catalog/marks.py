"""The small files in a checkpoint's directory: pins, leases and deletion markers.

Whoever protects a checkpoint writes a pin or a lease, and then looks for a deletion marker. Whoever
deletes it writes a marker, and then looks for pins and leases. So at least one of them sees the
other, with no lock and no create-if-absent.
"""

from __future__ import annotations

import contextlib
import errno
import re
import secrets
import time
from collections.abc import Collection

from shardkeep.errors import CheckpointError, StorageError
from shardkeep.shard_io.storage.base import StoragePath

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
PIN = "pinned"
LEASE_SECONDS = 300.0
"""How long a lease lasts unless it is renewed. The clocks of two machines must differ by less."""

_LEASE = re.compile(r"held-[0-9a-f]{16}")
_DELETION_MARKER = re.compile(r"expired-[0-9a-f]{16}")


def is_mark(name: str) -> bool:
    return name == PIN or bool(_LEASE.fullmatch(name) or _DELETION_MARKER.fullmatch(name))


def new_lease_name() -> str:
    return f"held-{secrets.token_hex(8)}"


def new_deletion_marker() -> str:
    """Each deletion has its own, so that a job which withdraws one leaves any other in place."""
    return f"expired-{secrets.token_hex(8)}"


def lease_expiry() -> bytes:
    """The content of a lease's file: the Unix time at which it runs out."""
    return b"%d\n" % (time.time() + LEASE_SECONDS)


def has_deletion_marker(names: Collection[str]) -> bool:
    return any(map(_DELETION_MARKER.fullmatch, names))


def is_pinned(folder: StoragePath) -> bool:
    try:
        (folder / PIN).stat()
    except FileNotFoundError:
        return False
    return True


def is_protected(folder: StoragePath, names: Collection[str]) -> bool:
    """Whether a directory with these names in it has a pin, or a lease that has not run out."""

    def is_running(lease: str) -> bool:
        try:
            return int((folder / lease).read(32)) > time.time()
        except (FileNotFoundError, ValueError):
            return False

    return PIN in names or any(map(is_running, filter(_LEASE.fullmatch, names)))


def announce_deletion(
    marker: StoragePath, *, respects_pins: bool, reusable: Collection[str] = ()
) -> set[str] | None:
    """Write a deletion marker. Returns the names in the directory, or None if it is protected.

    `reusable` names markers that the caller has written and will never withdraw. One of those
    will do, so that a deletion which fails again and again does not pile them up.
    """
    folder, goes_ahead = marker.parent, False
    if respects_pins:
        if is_protected(folder, names := set(folder.list())):
            return None
        if any(name in reusable for name in names):
            return names
    try:
        try:
            marker.write(b"")
        except StorageError as error:
            # Deleting is the only way to get room, and a full disk takes no new pin either.
            if error.errno not in NO_ROOM:
                raise
        names = set(folder.list())
        goes_ahead = not (respects_pins and is_protected(folder, names))
    finally:
        if not goes_ahead:
            with contextlib.suppress(CheckpointError):
                marker.remove()
    return names | {marker.name} if goes_ahead else None
