"""Recognises a node's `local` directory, as opposed to a root, and finds what it holds.

`local_tier/node.py` describes the layout. This module does not import torch.
"""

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
_MAX_URL_BYTES = 1 << 13

HOW_TO_KEEP = (
    "To use its steps, resume the job with the same root and `local`. A save with `durable=True`, "
    "or a clean `close`, then flushes the state to the root, where every command can read it."
)


@dataclass(frozen=True)
class LocalContents:
    """The contents of a path that is a `local` directory, or a folder inside one."""

    folders: list[StoragePath]
    """The folder of each root that has fast saves on this node."""
    only: str | None = None
    """The attempt's name, if the path is one attempt."""
    others: tuple[StoragePath, ...] = ()
    """Other users' folders. They are included only if the path names one of them."""

    def attempts(self, folder: StoragePath) -> list[ListedAttempt]:
        """List a root's attempts, oldest first. Links are skipped, as they may lead anywhere."""
        locations = [folder / str(it) for it in catalog.attempts(folder)]
        return [
            catalog.read_commit(location)
            for location in locations
            if self.only in (None, location.name) and not location.is_link()
        ]


def _is_roots_folder(location: StoragePath) -> bool:
    """Whether this is the folder `<local>/<user>/<digest>` of one root's fast saves.

    A real root could have such a name too, but it would contain a folder of claims.
    """
    return (
        bool(_DIGEST.fullmatch(location.name) and _USER.fullmatch(location.parent.name))
        and not os.path.lexists((location / catalog.CLAIMS).path)
        and os.path.isdir(location.path)
        and any(os.path.isfile(it.path) for it in (location / ROOT_NOTE, location.parent / TOKEN))
    )


def _in_users_folder(location: StoragePath) -> list[StoragePath] | None:
    """Return the roots' folders in `<local>/<user>`, or None if this is not such a folder."""
    if not _USER.fullmatch(location.name) or not os.access(location.path, os.R_OK | os.X_OK):
        return None
    inside = (location / name for name in sorted(location.list()))
    folders = [it for it in inside if _is_roots_folder(it) and not it.is_link()]
    return folders if folders or os.path.isfile((location / TOKEN).path) else None


def _is_unreadable_users_folder(location: StoragePath) -> bool:
    try:
        status = os.lstat(location.path)
    except OSError:
        return False
    return str(status.st_uid) == location.name and not os.access(location.path, os.R_OK)


def find(location: StoragePath) -> LocalContents | None:
    """Return None unless the path is a `local`, or a user's, root's or attempt's folder in one."""
    if not (location.is_on_disk and hasattr(os, "getuid") and os.path.isdir(location.path)):
        return None
    location = locate(os.path.realpath(location.path), deadline=location.deadline)
    if catalog.parse_attempt(location.name):
        return (
            LocalContents([location.parent], location.name)
            if _is_roots_folder(location.parent)
            else None
        )
    if _is_roots_folder(location):
        return LocalContents([location])
    if (folders := _in_users_folder(location)) is not None:
        return LocalContents(folders)
    names = location.list()
    if catalog.CLAIMS in names or catalog.COMMIT in names or catalog.attempts_in(names):
        return None
    mine = location / str(os.getuid())
    users = (
        location / name for name in sorted(names) if _USER.fullmatch(name) and name != mine.name
    )
    others = [it for it in users if _is_unreadable_users_folder(it) or _in_users_folder(it)]
    folders = _in_users_folder(mine)
    return (
        LocalContents(folders or [], others=tuple(others))
        if others or folders is not None
        else None
    )


def root_of(folder: StoragePath) -> str | None:
    """Return the root's URL, or None if the job was killed before it had recorded it."""
    try:
        return os.fsdecode((folder / ROOT_NOTE).read(_MAX_URL_BYTES)) or None
    except FileNotFoundError:
        return None


def ranks_in(listed: ListedAttempt) -> tuple[list[int], list[int]]:
    """Return the ranks whose shards are whole here, and those that contradict the commit record."""
    names = listed.location.list()
    named = {rank for rank in map(catalog.rank_of, names) if rank is not None}
    if not listed.commit:
        return sorted(named), []
    files = catalog.absent_files(listed.location, listed.commit, names)
    absent = {rank for name, rank in files.items() if name != catalog.MANIFEST}
    whole = [rank for rank in range(len(listed.commit.shards)) if rank not in absent]
    return whole, sorted(named & absent)


def check_can_be_read(location: StoragePath) -> StoragePath:
    """Refuse a path in a `local` directory, unless it is one commit with every rank's shard."""
    if (found := find(location)) is None:
        return location
    listed = found.attempts(found.folders[0]) if found.only else []
    if not listed:
        raise UsageError(f"{_describe(location, found)} {HOW_TO_KEEP}")
    if listed[0].damage:
        return location
    if not (commit := listed[0].commit):
        raise UsageError(
            f"{_describe(location, found)} This node has no commit record for it. {HOW_TO_KEEP}"
        )
    here = sorted({rank for ranks in ranks_in(listed[0]) for rank in ranks})
    if len(here) < len(commit.shards):
        raise UsageError(
            f"{_describe(location, found)} This node holds {len(here)} of its "
            f"{terminal.counted(len(commit.shards), 'shard')}, as a node keeps only its own "
            f"ranks' and its partner's. {HOW_TO_KEEP}"
        )
    return location


def check_is_outside(location: StoragePath) -> None:
    """Refuse any path in a `local` directory, for a command that works only on roots."""
    if found := find(location):
        raise UsageError(f"{_describe(location, found)} This command works on a root.")


def _describe(location: StoragePath, found: LocalContents) -> str:
    roots = [root for root in map(root_of, found.folders) if root]
    of = f" of the root {roots[0]}" if len(roots) == 1 else ""
    if found.only:
        return f"{location} lies in a `local` directory: it is one node's part of a fast save{of}."
    return (
        f"{location} is not a root but a `local` directory, or a folder in one, where a node keeps "
        f"its part of the fast saves{of}. `ls`, `verify` and `clean` work on it."
    )
