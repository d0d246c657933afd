"""`ls` and `clean` on a `local` directory: what jobs have left on this node."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone

from shardkeep.cli import attempts, local_folders, terminal
from shardkeep.cli.attempts import Row
from shardkeep.cli.local_folders import LocalContents
from shardkeep.common.schema import DIVERGED
from shardkeep.local_tier.node import ROOT_NOTE, SPARE, is_occupied
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import ListedAttempt, marks
from shardkeep.shard_io.storage.base import TEMP_NAME, StoragePath


def _row(location: StoragePath, status: str, listed: ListedAttempt | None = None) -> Row:
    commit = listed and listed.commit
    nbytes, changed = attempts.usage(location)
    complete_ranks, damaged_ranks = local_folders.ranks_in(listed) if listed else ([], [])
    created = commit.created if commit else changed
    return {
        "step": listed and listed.step,
        "path": location.url,
        "name": location.name,
        "status": "damaged" if damaged_ranks else status,
        "marks": [DIVERGED] if commit and commit.diverged else [],
        "nbytes": nbytes,
        "ranks": complete_ranks,
        "world_size": commit and len(commit.shards),
        "parent": commit and commit.parent,
        "metrics": dict(commit.metrics) if commit else {},
        "created": created and datetime.fromtimestamp(created, timezone.utc).isoformat(),
    }


def _rows(contents: LocalContents, folder: StoragePath) -> Iterator[Row]:
    root = {"root": local_folders.root_of(folder), "in_use": is_occupied(folder)}
    for listed in contents.attempts(folder):
        status = "committed" if listed.commit else "damaged" if listed.damage else "unfinished"
        yield root | _row(listed.location, status, listed)
    spare = folder / SPARE
    if not contents.only and not spare.is_link() and spare.list():
        yield root | _row(spare, "spare")


def listing(contents: LocalContents) -> list[Row]:
    """Return a row for each attempt on the node, grouped by root and oldest first."""
    return [row for folder in contents.folders for row in _rows(contents, folder)]


def _by_root(rows: list[Row]) -> Iterator[list[Row]]:
    """Yield the rows of each root, after printing a heading for them."""
    for folder, grouped in itertools.groupby(rows, lambda row: os.path.dirname(row["path"])):
        group = list(grouped)
        job = "a job uses them" if group[0]["in_use"] else "no job uses them"
        terminal.print_line(
            f"Fast saves of {group[0]['root'] or 'an unknown root'}, in {folder} ({job}):"
        )
        yield group
        terminal.print_line()


def _shards(ranks: Sequence[int], world_size: int | None) -> str:
    return (terminal.spans(ranks) or "-") + (f" of {world_size}" if world_size else "")


def print_listing(location: StoragePath, rows: list[Row]) -> None:
    if not rows:
        terminal.print_line(
            f"{location} is a `local` directory, or a folder in one, with no save of yours."
        )
    for group in _by_root(rows):
        table = [
            (
                "-" if row["step"] is None else row["step"],
                attempts.age(row),
                terminal.size(row["nbytes"]),
                _shards(row["ranks"], row["world_size"]),
                ",".join([row["status"], *row["marks"]]),
                row["name"],
                attempts.metrics(row["metrics"]),
            )
            for row in group
        ]
        header = ("STEP", "AGE", "SIZE", "SHARDS", "STATUS", "NAME", "METRICS")
        terminal.table([header, *table], right=range(3))
    if any(row["status"] == "committed" and not row["in_use"] for row in rows):
        terminal.print_line(
            "A fast commit may hold steps that the root lacks. A job with the same root and "
            "`local` resumes it."
        )


def mention_other_users(contents: LocalContents) -> None:
    for folder in contents.others:
        terminal.print_error("note", f"{folder} is another user's. Pass its path to include it.")


def _is_leftover(folder: StoragePath, idle: float) -> tuple[bool, str]:
    """Whether a root's files on this node can be removed, and the reason to print.

    The answer covers all of them, since a job that is alive may need even the oldest.
    """
    if is_occupied(folder):
        return False, "a running job uses them"
    inside = [folder / name for name, entry in folder.list().items() if entry.is_folder]
    times = [attempts.usage(it)[1] for it in (folder, *inside)]
    idle_seconds = max(0.0, time.time() - max(filter(None, times), default=time.time()))
    unchanged = f"unchanged for {terminal.duration(idle_seconds)}"
    if idle_seconds < idle:
        return False, f"{unchanged}, so its job may yet be restarted (see --idle)"
    return True, unchanged


def _remove(location: StoragePath) -> bool:
    """Remove an attempt, its commit record first. Return False if it holds unrelated files."""
    names = location.list()
    ours = {name for name, entry in names.items() if catalog.is_ours(name) and not entry.is_folder}
    location.remove_files(ours & {catalog.COMMIT})
    location.remove_files(ours)
    if location.list():
        return False
    location.remove_folder()
    return True


def _remove_if_empty(folder: StoragePath) -> None:
    """Remove a root's folder if it holds nothing but the file with the root's URL."""
    spare = folder / SPARE
    if not spare.is_link() and os.path.isdir(spare.path) and not spare.list():
        spare.remove_folder()
    names = folder.list()
    plain = {temp[1] if (temp := TEMP_NAME.fullmatch(name)) else name for name in names}
    if plain <= {ROOT_NOTE} and not any(entry.is_folder for entry in names.values()):
        folder.remove_folder(names)


def clean(contents: LocalContents, idle: float, *, delete: bool) -> list[Row]:
    """Report a dead job's files on this node, or remove them, including its fast commits.

    The node's token is kept, because a new job may already have read it.
    """
    rows = []
    for folder in contents.folders:
        # List before checking for a running job, so that a job that starts later loses no file.
        listed = list(_rows(contents, folder))
        is_leftover, reason = _is_leftover(folder, idle)
        for row in listed:
            location = folder / row["name"]
            outcome = {"action": "removed" if delete else "would remove", "reason": reason}
            if not is_leftover:
                outcome["action"] = "kept"
            elif marks.is_protected(location, location.list()):
                outcome = {"action": "kept", "reason": "it has a pin or a lease"}
            elif delete and not _remove(location):
                outcome["reason"] += "; the directory stays, as it holds other files"
            rows.append(row | outcome)
        if is_leftover and delete:
            _remove_if_empty(folder)
    return rows


def print_cleaning(rows: list[Row]) -> None:
    for group in _by_root(rows):
        terminal.table(
            [
                (r["action"], r["name"], r["status"], terminal.size(r["nbytes"]), r["reason"])
                for r in group
            ]
        )
        for row in group:
            if row["action"] != "kept" and row["status"] == "committed":
                terminal.print_line(_describe_loss(row))
    attempts.print_outcome(rows)


def _describe_loss(row: Row) -> str:
    parent = catalog.parse_attempt(row["parent"] or "")
    had = f"step {parent.step}" if parent else "no checkpoint of its run"
    advice = " To keep them, resume the job and let it close." * (row["action"] != "removed")
    return (
        f"Step {row['step']} is a fast commit, and the root had {had} when it was saved. Removing "
        f"it loses the steps that the root lacks, unless other nodes hold every shard.{advice}"
    )
