"""`ls` and `clean`: list a root's attempts, and remove its leftovers. Neither imports torch."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from datetime import datetime, timezone
from typing import Any

from shardkeep.cli import terminal
from shardkeep.common.schema import MARKS
from shardkeep.errors import CheckpointNotFoundError, UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ListedAttempt, history, lost_records
from shardkeep.shard_io.storage.base import EXPORT_TEMP_SUFFIX, StoragePath

Row = dict[str, Any]


def _scan(root: StoragePath) -> list[ListedAttempt]:
    try:
        is_folder = root.stat().is_folder
    except FileNotFoundError:
        if catalog.parse_attempt(root.name):
            raise catalog.nothing_at(root) from None
        raise CheckpointNotFoundError(f"There is nothing at {root}. Check the path.") from None
    if not is_folder:
        raise UsageError(f"{root} is a file, not a root. `shardkeep show` describes a file.")
    return catalog.scan(root)


def usage(folder: StoragePath) -> tuple[int, float | None]:
    """Return the bytes in a directory, and the time at which anything in it last changed."""
    entries = list(folder.list().values())
    nbytes = sum(entry.size for entry in entries if not entry.is_folder)
    with contextlib.suppress(FileNotFoundError):
        entries.append(folder.stat())
    return nbytes, max(filter(None, (entry.modified for entry in entries)), default=None)


def listing(root: StoragePath) -> list[Row]:
    rows, scanned = [], _scan(root)
    marks = history.marks_by_name(root, scanned)
    for listed in scanned:
        row: Row = {"step": listed.step, "path": listed.location.url, "name": listed.location.name}
        created: float | None
        if listed.commit:
            found, created = catalog.describe(listed.location, listed.commit), listed.commit.created
            row |= {"status": "committed", "nbytes": found.nbytes, "world_size": found.world_size}
            row |= {"metrics": found.metrics, "metadata": found.metadata}
        else:
            nbytes, created = usage(listed.location)
            row |= {"status": "damaged" if listed.damage else "unfinished", "nbytes": nbytes}
            row |= {"world_size": None, "metrics": {}, "metadata": {}}
        when = None if created is None else datetime.fromtimestamp(created, timezone.utc)
        row |= {"created": when and when.isoformat()}
        row |= {"parent": listed.commit.parent if listed.commit else None}
        rows.append(row | {"marks": [it for it in MARKS if it in marks.get(row["name"], ())]})
    return rows


def print_listing(root: StoragePath, rows: list[Row]) -> None:
    if not rows:
        terminal.print_line(
            f"{root} holds no Shardkeep checkpoint. `shardkeep show` opens other tools'."
        )
        return
    table: list[tuple[object, ...]] = [
        ("STEP", "AGE", "SIZE", "RANKS", "STATUS", "NAME", "METRICS")
    ]
    for row in rows:
        step, ranks = ("-" if row[key] is None else row[key] for key in ("step", "world_size"))
        size = terminal.size(row["nbytes"])
        status = ",".join(dict.fromkeys([row["status"], *row["marks"]]))
        table.append((step, age(row), size, ranks, status, row["name"], metrics(row["metrics"])))
    terminal.table(table, right=range(4))


def age(row: Row) -> str:
    created = row["created"] and datetime.fromisoformat(row["created"]).timestamp()
    return terminal.duration(time.time() - created) if created else "-"


def metrics(values: dict[str, Any]) -> str:
    return " ".join(f"{k}={v:.6g}" if type(v) is float else f"{k}={v}" for k, v in values.items())


def _is_running(pid: int) -> bool:
    if os.name != "posix":  # On Windows, `os.kill` would end the process.
        return False
    try:
        os.kill(pid, 0)
    except PermissionError:
        pass
    except (OSError, OverflowError):
        return False
    return True


def _is_idle(changed: float | None, idle: float) -> tuple[bool, str]:
    """Whether something has been unchanged for `idle` seconds, and the reason to print."""
    if changed is None:
        return idle == 0, "the storage does not say when it last changed"
    idle_seconds = max(0.0, time.time() - changed)
    caveat = "" if idle_seconds >= idle else ", so it may still be being written (see --idle)"
    return idle_seconds >= idle, f"unchanged for {terminal.duration(idle_seconds)}{caveat}"


def _is_leftover(
    root: StoragePath, attempt: Attempt, others: list[Attempt], changed: float | None, idle: float
) -> tuple[bool, str]:
    """Whether an uncommitted attempt can be removed, and the reason to print."""
    if lost_records.may_have_committed(root / str(attempt)):
        is_idle, reason = _is_idle(changed, idle)
        return is_idle, f"it has all its shards, and may have lost its commit record; {reason}"
    claim = catalog.read_claim(root, attempt.job)
    if claim and any(other.job == attempt.job and other > attempt for other in others):
        return True, "its job went on to a later save"  # A job has one save in flight at a time.
    # A missing pid does not prove that the job is dead: another container may share the host name.
    if claim and claim.host == socket.gethostname() and _is_running(claim.pid):
        return False, f"its job may still be writing it: process {claim.pid} is running"
    return _is_idle(changed, idle)


def clean(root: StoragePath, idle: float, *, delete: bool) -> list[Row]:
    """Report uncommitted attempts and the temporary files of killed exports, or remove them."""
    found = _scan(root)
    if not (catalog.attempts(root) or catalog.claims(root)):
        raise UsageError(
            f"{root} is not a root: no job has saved there. Nothing was removed. Name the folder "
            "that a job saves to, or a node's `local` directory."
        )
    rows = _clean_attempts(root, found, idle, delete=delete)
    return rows + _clean_temp_files(root, idle, delete=delete)


def _clean_attempts(
    root: StoragePath, found: list[ListedAttempt], idle: float, *, delete: bool
) -> list[Row]:
    rows = []
    listed = {catalog.parse_attempt(it.location.name): it for it in found}
    attempts = [attempt for attempt in listed if attempt]
    for attempt in attempts:
        folder = listed[attempt].location
        # Shardkeep makes no links. One may lead to a checkpoint on a volume that is not mounted.
        if listed[attempt].committed or folder.is_link():
            continue
        nbytes, changed = usage(folder)
        is_leftover, reason = _is_leftover(root, attempt, attempts, changed, idle)
        if is_leftover and delete:
            catalog.delete(folder, committed=False)
            if folder.list():
                is_leftover, reason = False, "it holds other files, or committed"
        rows.append(_cleaning_row(folder, nbytes, reason, is_leftover=is_leftover, delete=delete))
    return rows


def _clean_temp_files(root: StoragePath, idle: float, *, delete: bool) -> list[Row]:
    rows = []
    for name, entry in sorted(root.list().items()):
        if not name.endswith(EXPORT_TEMP_SUFFIX) or entry.is_folder:
            continue
        file = root / name
        is_leftover, reason = _is_idle(entry.modified, idle)
        if is_leftover and delete:
            file.remove()
        rows.append(_cleaning_row(file, entry.size, reason, is_leftover=is_leftover, delete=delete))
    return rows


def _cleaning_row(
    location: StoragePath, nbytes: int, reason: str, *, is_leftover: bool, delete: bool
) -> Row:
    action = ("removed" if delete else "would remove") if is_leftover else "kept"
    row = {"path": location.url, "name": location.name, "nbytes": nbytes}
    return row | {"action": action, "reason": reason}


def print_cleaning(rows: list[Row]) -> None:
    terminal.table(
        [(r["action"], r["name"], terminal.size(r["nbytes"]), r["reason"]) for r in rows]
    )
    print_outcome(rows)


def print_outcome(rows: list[Row]) -> None:
    if not rows:
        terminal.print_line("Nothing is left over.")
    elif any(row["action"] == "would remove" for row in rows):
        terminal.print_line("This was a dry run. Pass --delete to remove them.")
