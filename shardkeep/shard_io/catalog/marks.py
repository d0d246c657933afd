"""The small files in a checkpoint's directory: pins, leases, markers and the mark of damage.

Whoever protects a checkpoint writes a pin or a lease, and then looks for a marker. Whoever
deletes or thins it writes a marker, and then looks for pins and leases. So at least one of them
sees the other, with no lock and no create-if-absent.
"""

from __future__ import annotations

import contextlib
import errno
import re
import secrets
import time
from collections.abc import Collection, Iterable

from shardkeep.common import schema
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.storage.base import StoragePath

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
PIN, DAMAGED = schema.PINNED, schema.DAMAGED
"""These files have the names of the marks that they stand for."""
LEASE_SECONDS = 300.0
"""How long a lease lasts unless it is renewed."""

_LEASE = re.compile(r"held-[0-9a-f]{16}")
_DELETION_MARKER = re.compile(r"expired-[0-9a-f]{16}")
_THINNING_MARKER = re.compile(r"thinning-[0-9a-f]{16}")
_leases_seen: dict[str, dict[bytes, float]] = {}
"""By directory: the content of each lease, and when this process first saw that content."""


def is_mark(name: str) -> bool:
    numbered = (_LEASE, _DELETION_MARKER, _THINNING_MARKER)
    return name in (PIN, DAMAGED) or any(it.fullmatch(name) for it in numbered)


def new_lease_name() -> str:
    return f"held-{secrets.token_hex(8)}"


def new_deletion_marker() -> str:
    """Each deletion has its own, so that a job which withdraws one leaves any other in place."""
    return f"expired-{secrets.token_hex(8)}"


def new_thinning_marker() -> str:
    return f"thinning-{secrets.token_hex(8)}"


def thinning_markers(names: Iterable[str]) -> list[str]:
    return list(filter(_THINNING_MARKER.fullmatch, names))


def leases_among(names: Iterable[str]) -> list[str]:
    return list(filter(_LEASE.fullmatch, names))


def new_lease_content() -> bytes:
    """It has only to differ from that of the last renewal."""
    return b"%d\n" % time.time_ns()


def deletion_markers(names: Iterable[str]) -> list[str]:
    return list(filter(_DELETION_MARKER.fullmatch, names))


def has_deletion_marker(names: Collection[str]) -> bool:
    return bool(deletion_markers(names))


def has(folder: StoragePath, name: str) -> bool:
    try:
        (folder / name).stat()
    except FileNotFoundError:
        return False
    return True


def stored_in(folder: StoragePath) -> set[str]:
    """The marks that are files, without a listing, which grows with the number of ranks."""
    return {name for name in (PIN, DAMAGED) if has(folder, name)}


def among(names: Collection[str]) -> set[str]:
    """`stored_in` for a directory that has been listed."""
    return {name for name in (PIN, DAMAGED) if name in names}


def withdraw(folder: StoragePath, name: str) -> None:
    """Remove a mark, and the directory if writing the mark has created that again."""
    with contextlib.suppress(CheckpointError):
        (folder / name).remove()
        if not folder.list():
            folder.remove_folder()


def is_protected(folder: StoragePath, names: Collection[str]) -> bool:
    """Whether a directory with these names in it has a pin, or a lease that has not run out.

    A lease has run out once this process has seen it unchanged for `LEASE_SECONDS`. So no two
    machines' clocks are compared. A thinning marker counts as a lease.
    """
    now, earlier, seen = time.monotonic(), _leases_seen.pop(folder.url, {}), {}
    for name in (*leases_among(names), *thinning_markers(names)):
        with contextlib.suppress(FileNotFoundError):
            content = name.encode() + (folder / name).read(32)
            seen[content] = earlier.get(content, now)
    if seen:
        _leases_seen[folder.url] = seen
    return PIN in names or any(now - since < LEASE_SECONDS for since in seen.values())
