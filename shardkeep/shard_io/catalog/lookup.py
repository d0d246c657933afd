"""Finds the commits of a step, checks their files, and explains what is missing."""

from __future__ import annotations

import re
from collections.abc import Mapping

from shardkeep.common.schema import Commit, describe_policy
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
    some,
)
from shardkeep.shard_io.catalog import lost_records, marks
from shardkeep.shard_io.catalog.listing import Enough, ListedAttempt, has_commit, scan
from shardkeep.shard_io.catalog.names import (
    MANIFEST,
    NODE_TOKEN,
    Attempt,
    parse_attempt,
    shard_name,
)
from shardkeep.shard_io.catalog.writer_claims import claims
from shardkeep.shard_io.storage.base import FileInfo, StoragePath

_ON_NODE = re.compile(r"/[0-9]+/[0-9a-f]{16}$")
_OF_A_NODE = (
    "It is one node's part of a fast save, which only `resume` reads, and only until the next "
    "save. To read a step in another way, save it with `durable=True`."
)


class MissingFileError(CorruptCheckpointError):
    """A file is absent. That is damage only if the commit record is still there."""


def commits(source: StoragePath, enough: Enough | None = None) -> list[ListedAttempt]:
    """The commits in a root, newest first; or the source itself, if it is a checkpoint."""
    return [listed for listed in reversed(scan(source, enough=enough)) if listed.committed]


def saves_of(source: StoragePath, step: int) -> list[ListedAttempt]:
    """The commits of a step, newest first. If there is none, it raises."""
    named = reversed(scan(source, among=lambda attempt: attempt.step == step))
    if exact := [listed for listed in named if listed.committed and listed.step == step]:
        return exact
    found = commits(source)  # A directory may have been given another step's name.
    if exact := [listed for listed in found if listed.step == step]:
        return exact
    steps = f"It has steps {some((f.step for f in found), 10)}." if found else "It has none."
    newest = found[0].commit if found and found[0].location.url != source.url else None
    pruned = newest and step < newest.step and _pruning(newest)
    why = f" If that step was saved, it has been pruned{pruned}" if pruned else ""
    raise CheckpointNotFoundError(f"{source} has no checkpoint of step {step}. {steps}{why}")


def newest_commit(root: StoragePath) -> Attempt | None:
    """The root's highest commit, whether or not it is intact."""
    found = commits(root, has_commit)
    return parse_attempt(found[0].location.name) if found else None


def check_is_folder(root: StoragePath) -> None:
    """Refuse a file or a broken link. A resume would take it for an empty root, and start over."""
    try:
        if not root.stat().is_folder:
            raise UsageError(
                f"{root} is a file, and a root is a directory. To start from that file, pass it to "
                "`shardkeep.restore`."
            )
    except FileNotFoundError:
        if root.is_link():
            raise UsageError(f"{root} is a link to nothing. Check the mount.") from None


def files_of(commit: Commit) -> dict[str, tuple[int, int]]:
    """The shard files by name, each with its rank and its size."""
    return {
        shard_name(rank, shard.part(number)): (rank, size)
        for rank, shard in enumerate(commit.shards)
        for number, size in enumerate(shard.file_sizes)
    }


def absent_files(
    folder: StoragePath, commit: Commit, listed: Mapping[str, FileInfo] | None = None
) -> dict[str, int]:
    """The files that are not there at the size that the record gives, each with its writer."""
    listing = folder.list() if listed is None else listed

    def present(name: str, size: int) -> bool:
        try:  # A listing may be stale where a lookup by name is not.
            return (name in listing and listing[name].size == size) or (
                (folder / name).stat().size == size
            )
        except FileNotFoundError:
            return False

    files = files_of(commit).items()
    absent = {name: rank for name, (rank, size) in files if not present(name, size)}
    return absent if present(MANIFEST, commit.manifest_size) else {**absent, MANIFEST: 0}


def check_files(
    folder: StoragePath, commit: Commit, listing: Mapping[str, FileInfo] | None = None
) -> None:
    """Raise unless every file is there, at the size that was committed."""
    if absent := absent_files(folder, commit, listing):
        if is_on_node(folder):
            raise MissingFileError(f"{folder} lacks {some(absent)}. {_OF_A_NODE}")
        raise MissingFileError(
            f"{folder} is damaged: {some(absent)} {'is' if len(absent) == 1 else 'are'} missing, "
            "truncated or of the wrong size. If it is a copy, copy it again."
        )


def nothing_at(source: StoragePath) -> CheckpointNotFoundError:
    """The error for a path that has no commit, with the most likely reason."""
    if is_on_node(source):
        return CheckpointNotFoundError(f"{source} has been replaced or removed. {_OF_A_NODE}")
    names = source.list()
    unfinished = MANIFEST in names and not marks.has_deletion_marker(names)
    folders = [source, *(source / name for name in names if parse_attempt(name))]
    if lost := next(filter(lost_records.may_have_committed, folders), None):
        return CheckpointNotFoundError(lost_records.report(lost))
    if unfinished or len(folders) > 1:
        return CheckpointNotFoundError(f"{source} holds only a save that never committed.")
    attempt = parse_attempt(source.name)
    if attempt and attempt.job in claims(source.parent):
        found = commits(source.parent, has_commit)
        newest = found[0].commit if found else None
        if newest and (pruned := _pruning(newest)):
            now = f"The newest checkpoint beside it is of step {newest.step}."
            return CheckpointNotFoundError(f"{source} has been pruned{pruned} {now}")
        return CheckpointNotFoundError(f"{source} has been deleted from its root.")
    return CheckpointNotFoundError(f"There is no checkpoint at {source}. Check the path.")


def _pruning(newest: Commit) -> str:
    """Completes "it has been pruned". It is empty if the job of `newest` deletes nothing."""
    if newest.one_shot:
        return ": a later `shardkeep.save` to that path has replaced it."
    if newest.rules and not any(newest.rules):
        return ""
    rules = f" ({describe_policy(newest.rules)})" if newest.rules else ""
    return f" by retention{rules}. `shardkeep.pin` and `shardkeep.follow` keep a checkpoint."


def is_on_node(folder: StoragePath) -> bool:
    """Whether it is an attempt's directory in a node's `local`."""
    is_named_so = parse_attempt(folder.name) and _ON_NODE.search(folder.parent.path)
    return bool(folder.is_on_disk and is_named_so) and NODE_TOKEN in folder.parent.parent.list()
