"""Tells the folders of the fast tier from roots, and reads what a node holds. Imports no torch."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from shardkeep.cli import terminal
from shardkeep.errors import UsageError
from shardkeep.local_tier.node import ROOT_NOTE, TOKEN
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import ListedAttempt
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import locate

_USER = re.compile(r"[0-9]{1,10}")
_DIGEST = re.compile(r"[0-9a-f]{16}")
_LONGEST_URL = 1 << 13

HOW_TO_KEEP = (
    "To use its steps, resume the job with the same root and `local`. A save with `durable=True`, "
    "or a clean `close`, then flushes the state to the root, where every command can read it."
)


@dataclass(frozen=True)
class Found:
    """What lies under a path that is a `local` directory or a part of one."""

    folders: list[StoragePath]
    """One for each root."""
    only: str | None = None
    """The attempt's name, if the path is one attempt."""
    others: tuple[StoragePath, ...] = ()
    """Other users' folders, which count only if the path is one of them."""

    def attempts(self, folder: StoragePath) -> list[ListedAttempt]:
        """Oldest first. What a link leads to is not this node's."""
        places = [folder / str(it) for it in catalog.attempts(folder)]
        return [
            catalog.read_commit(place)
            for place in places
            if self.only in (None, place.name) and not place.is_link()
        ]


def _is_roots_folder(place: StoragePath) -> bool:
    """A root may have any name, but a root that holds a checkpoint has claims too."""
    return (
        bool(_DIGEST.fullmatch(place.name) and _USER.fullmatch(place.parent.name))
        and not os.path.lexists((place / catalog.CLAIMS).path)
        and os.path.isdir(place.path)
        and any(os.path.isfile(it.path) for it in (place / ROOT_NOTE, place.parent / TOKEN))
    )


def _in_users_folder(place: StoragePath) -> list[StoragePath] | None:
    """The roots' folders, or None if this is not a user's folder."""
    if not _USER.fullmatch(place.name) or not os.access(place.path, os.R_OK | os.X_OK):
        return None
    inside = (place / name for name in sorted(place.list()))
    folders = [it for it in inside if _is_roots_folder(it) and not it.is_link()]
    return folders if folders or os.path.isfile((place / TOKEN).path) else None


def _is_closed_users_folder(place: StoragePath) -> bool:
    try:
        status = os.lstat(place.path)
    except OSError:
        return False
    return str(status.st_uid) == place.name and not os.access(place.path, os.R_OK)


def find(place: StoragePath) -> Found | None:
    """None unless the path is a `local`, or a user's, a root's or an attempt's folder in one."""
    if not (place.is_local and hasattr(os, "getuid") and os.path.isdir(place.path)):
        return None
    place = locate(os.path.realpath(place.path), deadline=place.deadline)
    if catalog.parse_attempt(place.name):
        return Found([place.parent], place.name) if _is_roots_folder(place.parent) else None
    if _is_roots_folder(place):
        return Found([place])
    if (folders := _in_users_folder(place)) is not None:
        return Found(folders)
    names = place.list()
    if catalog.CLAIMS in names or catalog.COMMIT in names or catalog.attempts_in(names):
        return None
    mine = place / str(os.getuid())
    users = (place / name for name in sorted(names) if _USER.fullmatch(name) and name != mine.name)
    others = [it for it in users if _is_closed_users_folder(it) or _in_users_folder(it)]
    folders = _in_users_folder(mine)
    return Found(folders or [], others=tuple(others)) if others or folders is not None else None


def root_of(folder: StoragePath) -> str | None:
    """The URL that the job gave. None if it was killed before it had noted that."""
    try:
        return os.fsdecode((folder / ROOT_NOTE).read(_LONGEST_URL)) or None
    except FileNotFoundError:
        return None


def ranks_in(listed: ListedAttempt) -> tuple[list[int], list[int]]:
    """The ranks whose shards are here, and those with files that do not fit the commit record."""
    names = listed.place.list()
    named = {rank for rank in map(catalog.rank_of, names) if rank is not None}
    if not listed.commit:
        return sorted(named), []
    absent = set(catalog.absent_files(listed.place, listed.commit.shards, names).values())
    whole = [rank for rank in range(len(listed.commit.shards)) if rank not in absent]
    return whole, sorted(named & absent)


def check_can_be_read(place: StoragePath) -> StoragePath:
    """Refuse a part of the fast tier, unless it is one commit with every rank's shard."""
    if (found := find(place)) is None:
        return place
    listed = found.attempts(found.folders[0]) if found.only else []
    if not listed:
        raise UsageError(f"{_what_it_is(place, found)} {HOW_TO_KEEP}")
    if listed[0].damage:
        return place
    if not (commit := listed[0].commit):
        raise UsageError(
            f"{_what_it_is(place, found)} This node has no commit record for it. {HOW_TO_KEEP}"
        )
    here = sorted({rank for ranks in ranks_in(listed[0]) for rank in ranks})
    if len(here) < len(commit.shards):
        raise UsageError(
            f"{_what_it_is(place, found)} This node holds {len(here)} of its "
            f"{terminal.counted(len(commit.shards), 'shard')}, as a node keeps only its own "
            f"ranks' and its partner's. {HOW_TO_KEEP}"
        )
    return place


def check_is_outside(place: StoragePath) -> None:
    """Refuse any part of the fast tier, for a command that works on roots alone."""
    if found := find(place):
        raise UsageError(f"{_what_it_is(place, found)} This command works on a root.")


def _what_it_is(place: StoragePath, found: Found) -> str:
    roots = [root for root in map(root_of, found.folders) if root]
    of = f" of the root {roots[0]}" if len(roots) == 1 else ""
    if found.only:
        return f"{place} lies in a `local` directory: it is one node's part of a fast save{of}."
    return (
        f"{place} is not a root but a `local` directory, or a folder in one, where a node keeps "
        f"its part of the fast saves{of}. `ls`, `verify` and `clean` work on it."
    )
