"""For a root whose checkpoints a framework prunes: what it must hear of, and what it must spare."""

from __future__ import annotations

import queue
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import locate


class Report(NamedTuple):
    name: str
    metrics: dict[str, Any]
    is_diverged: bool

    @classmethod
    def of(cls, commit: Commit) -> Report:
        return cls(commit.name, {"step": commit.step, **commit.metrics}, bool(commit.diverged))


REPORTS = Round[None, Sequence[Report]]("report")


class CommitLog:
    """On rank 0, it hears of each commit in the root, also of flushes that no `save` asked for.

    The framework is not given diverged checkpoints, since it would delete healthy ones in their
    favour. So if it `prunes`, they are deleted here: all but the newest, and that one too once a
    healthy checkpoint has passed its step.
    """

    def __init__(self, checkpointer: Checkpointer, *, prunes: bool, keeps_new: bool) -> None:
        self._checkpointer, self._prunes, self._keeps_new = checkpointer, prunes, keeps_new
        self._new: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._diverged: list[Commit] = []
        if coordinator := checkpointer._session.coordinator:
            coordinator.on_commit = self._note_commit

    def take_new(self) -> list[Report]:
        """The commits since the last call, if the log `keeps_new` ones."""
        return [self._new.get() for _ in range(self._new.qsize())]

    def missed(self, known: Callable[[], Collection[str]], last: str | None) -> Sequence[Report]:
        """Collective: the healthy commits of earlier jobs that follow the `known` ones.

        Those after the attempt named `last` are left out. No save may be in flight.
        """
        session = self._checkpointer._session
        with self._checkpointer._call(), session.channel.call():
            with session.channel.round(REPORTS) as listing:
                if listing.gather(None):
                    found = [it.commit for it in catalog.scan(session.root) if it.commit]
                    self._diverged = [commit for commit in found if commit.diverged]
                    listing.broadcast(_between(found, known(), last))
            return listing.answer

    def _note_commit(self, root: StoragePath, commit: Commit) -> None:
        if self._keeps_new:
            self._new.put(Report.of(commit))
        for old in list(self._diverged) if self._prunes else ():
            if not (commit.diverged or commit.step > old.step):
                continue
            try:
                if catalog.delete(root / old.name, committed=True):
                    self._diverged.remove(old)
            except CheckpointError as error:
                warn_or_log(f"Could not delete {old.name}, and will try again later: {error}")
        if commit.diverged:
            self._diverged.append(commit)


def _between(commits: Iterable[Commit], known: Collection[str], last: str | None) -> list[Report]:
    limit = catalog.parse_attempt(last) if last else None
    missed: list[Report] = []
    for commit in commits:
        attempt = catalog.parse_attempt(commit.name)
        if commit.name in known:
            missed.clear()
        elif attempt and not commit.diverged and (limit is None or attempt <= limit):
            missed.append(Report.of(commit))
    return missed


class GuardedDeletion:
    """Takes the place of a framework's `delete(filesystem, path)`, and respects pins and leases.

    A checkpoint that has one stays due, and is tried again at the next deletion.
    """

    def __init__(self, delete: Callable[[Any, str], None]) -> None:
        self._delete = delete
        self._due: dict[str, Any] = {}

    def __call__(self, fs: Any, fs_path: str) -> None:
        self._due[fs_path] = fs
        for path, filesystem in list(self._due.items()):
            try:
                if self._try_to_delete(filesystem, path):
                    del self._due[path]
            except CheckpointError as error:
                warn_or_log(f"Could not delete {path}, and will try again later: {error}")

    def _try_to_delete(self, filesystem: Any, path: str) -> bool:
        folder = locate(path, None, filesystem)
        if catalog.parse_attempt(folder.name):
            if not catalog.delete(folder, committed=True):
                return False
            if not folder.list():
                return True
        self._delete(filesystem, path)  # Another kind of checkpoint, or files that were added.
        return True
