"""Lists a root's attempts, and reads their commit records."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TypeVar

from shardkeep.common import records
from shardkeep.common.schema import DIVERGED, PINNED, THINNED, Checkpoint, Commit
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
)
from shardkeep.shard_io.catalog.names import COMMIT, Attempt, parse_attempt
from shardkeep.shard_io.storage.base import FileInfo, StoragePath

T = TypeVar("T")
_THREADS = 16
_USUAL_RECORD_BYTES = 64 << 10


@dataclass(frozen=True)
class ListedAttempt:
    """An attempt's directory and its record. With no `commit` or `damage`, it is uncommitted."""

    location: StoragePath
    commit: Commit | None = None
    damage: CorruptCheckpointError | None = None
    legible_parent: str | None = None
    """What a damaged record seems to name as its parent."""

    @property
    def committed(self) -> bool:
        return self.commit is not None or self.damage is not None

    @property
    def step(self) -> int | None:
        named = parse_attempt(self.location.name)
        return self.commit.step if self.commit else named and named.step

    def intact_commit(self) -> Commit:
        if self.commit is None:
            raise self.damage or CheckpointNotFoundError(f"{self.location} has not committed.")
        return self.commit


Enough = Callable[[list[ListedAttempt]], bool]
"""Says whether the newest attempts, given oldest first, are all that a caller needs."""


def attempts(root: StoragePath) -> list[Attempt]:
    """Every attempt in the root, committed or not, oldest first."""
    return attempts_in(root.list())


def attempts_in(listing: Mapping[str, FileInfo]) -> list[Attempt]:
    folders = (name for name, entry in listing.items() if entry.is_folder)
    return sorted(filter(None, map(parse_attempt, folders)))


def read_commit(folder: StoragePath) -> ListedAttempt:
    """Read a directory's commit record. Only a definite "not found" means that there is none."""
    location, is_second_try = folder / COMMIT, False
    while True:
        try:
            data = _read_record(location)
            return ListedAttempt(folder, records.decode_commit(data, location.url))
        except FileNotFoundError:
            return ListedAttempt(folder)
        except CorruptCheckpointError as error:
            # Thinning replaces a record, and a client may have joined parts of the old and the new.
            if is_second_try:
                parent = records.legible_parent(data)
                return ListedAttempt(folder, damage=error, legible_parent=parent)
            is_second_try = True


def _read_record(location: StoragePath) -> bytes:
    """Most records fit into the first request, which saves asking for the size."""
    data = location.read(_USUAL_RECORD_BYTES)
    return data if len(data) < _USUAL_RECORD_BYTES else location.read(records.MAX_RECORD_BYTES)


def read_commits(root: StoragePath, which: Iterable[Attempt]) -> list[ListedAttempt]:
    return for_each(root, read_commit, [root / str(attempt) for attempt in which])


def for_each(
    root: StoragePath, function: Callable[[StoragePath], T], folders: Iterable[StoragePath]
) -> list[T]:
    """Call a function for many directories of a root. On an object store the calls overlap."""
    with DaemonThreadPool("list", 1 if root.is_on_disk else _THREADS, root.deadline) as workers:
        return workers.map(function, folders, f"reading {root}")


def has_commit(found: list[ListedAttempt]) -> bool:
    return any(listed.committed for listed in found)


def scan(
    source: StoragePath,
    *,
    among: Callable[[Attempt], bool] | None = None,
    enough: Enough | None = None,
) -> list[ListedAttempt]:
    """The attempts in a root, oldest first; or the source itself, if it is a checkpoint.

    `among` picks attempts by name. With `enough`, no more of the older ones are read than it needs.

    The result holds a commit at least as new as the newest one when the call began, even beside
    a job that commits and deletes. Such a job deletes an older commit only after making a newer
    one, so finding the older one absent and *then* asking for the newer cannot miss both, and a
    second listing shows any attempt that the first was too early for.
    """
    listing = source.list()
    if COMMIT in listing and (itself := read_commit(source)).committed:
        return [itself]
    now = source.deadline.clock.now
    give_up = now() + source.deadline.timeout
    known: dict[Attempt, ListedAttempt] = {}
    listed = list(filter(among, attempts_in(listing)))
    while now() < give_up:
        window = _read_newest(source, listed, enough, known)
        for attempt in window:
            if not known[attempt].committed:
                known[attempt] = read_commit(known[attempt].location)
        again = list(filter(among, attempts(source)))
        if set(again) <= set(listed):
            return [known[attempt] for attempt in window]
        listed = again
    raise StorageError(f"{source} changes faster than it can be listed. Name one checkpoint in it.")


def _read_newest(
    root: StoragePath,
    order: Sequence[Attempt],
    enough: Enough | None,
    known: dict[Attempt, ListedAttempt],
) -> Sequence[Attempt]:
    """Read records into `known`, newest first, until they are `enough`. Returns those read."""
    count = 1 if enough else len(order)
    while True:
        window = order[-count:]
        new = [attempt for attempt in window if attempt not in known]
        known.update(zip(new, read_commits(root, new), strict=True))
        if count >= len(order) or (enough and enough([known[attempt] for attempt in window])):
            return window
        count += max(1, count // 4)


def recorded_marks(commit: Commit) -> list[str]:
    return [mark for mark, it in ((DIVERGED, commit.diverged), (THINNED, commit.thinned)) if it]


def has_survived(survivor: StoragePath | None) -> bool:
    """Whether a checkpoint that was resumable has since been neither deleted nor thinned.

    The *survivor* is the checkpoint that a run falls back on when another is deleted or thinned.
    A second process may be taking it away, so ask at the last moment. None means no check.
    """
    if survivor is None:
        return True
    commit = read_commit(survivor).commit
    return commit is not None and not commit.thinned


def describe(location: StoragePath, commit: Commit, marks: Collection[str] = ()) -> Checkpoint:
    """`marks` are those that the record does not show."""
    return Checkpoint(
        step=commit.step,
        path=location.url,
        metrics=dict(commit.metrics),
        metadata=dict(commit.metadata),
        world_size=len(commit.shards),
        nbytes=commit.manifest_size + sum(sum(shard.file_sizes) for shard in commit.shards),
        created=datetime.fromtimestamp(commit.created, timezone.utc),
        parent=commit.parent,
        pinned=PINNED in marks,
        marks=frozenset([*marks, *recorded_marks(commit)]),
    )
