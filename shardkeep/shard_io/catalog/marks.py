"""The small files in a checkpoint's directory that protect it, or announce its deletion.

Whoever protects writes a mark and then looks for a notice. Whoever deletes writes a notice and then
looks for marks. So at least one of them sees the other, with no lock and no create-if-absent.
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
"""How long a hold lasts unless it is renewed. The clocks of two machines must differ by less."""

_HOLD = re.compile(r"held-[0-9a-f]{16}")
_NOTICE = re.compile(r"expired-[0-9a-f]{16}")


def is_mark(name: str) -> bool:
    return name == PIN or bool(_HOLD.fullmatch(name) or _NOTICE.fullmatch(name))


def new_hold() -> str:
    return f"held-{secrets.token_hex(8)}"


def new_notice() -> str:
    """Each deletion has its own, so that a job which takes one back leaves any other standing."""
    return f"expired-{secrets.token_hex(8)}"


def lease() -> bytes:
    """What a hold's file says: the Unix time at which it runs out."""
    return b"%d\n" % (time.time() + LEASE_SECONDS)


def is_condemned(names: Collection[str]) -> bool:
    return any(map(_NOTICE.fullmatch, names))


def is_pinned(folder: StoragePath) -> bool:
    try:
        (folder / PIN).stat()
    except FileNotFoundError:
        return False
    return True


def is_protected(folder: StoragePath, names: Collection[str]) -> bool:
    """Whether a directory with these names in it has a pin, or a hold that has not run out."""

    def is_running(hold: str) -> bool:
        try:
            return int((folder / hold).read(32)) > time.time()
        except (FileNotFoundError, ValueError):
            return False

    return PIN in names or any(map(is_running, filter(_HOLD.fullmatch, names)))


def condemn(
    notice: StoragePath, *, heeds_marks: bool, final: Collection[str] = ()
) -> set[str] | None:
    """Announce a deletion. Returns the names in the directory, or None if it is protected.

    `final` names notices that the caller has written and will never take back. One of those will
    do, so that a deletion which fails again and again does not pile them up.
    """
    folder, goes_ahead = notice.parent, False
    if heeds_marks:
        if is_protected(folder, names := set(folder.list())):
            return None
        if any(name in final for name in names):
            return names
    try:
        try:
            notice.write(b"")
        except StorageError as error:
            # Deleting is the only way to get room, and without room no new mark fits either.
            if error.errno not in NO_ROOM:
                raise
        names = set(folder.list())
        goes_ahead = not (heeds_marks and is_protected(folder, names))
    finally:
        if not goes_ahead:
            with contextlib.suppress(CheckpointError):
                notice.remove()
    return names | {notice.name} if goes_ahead else None
