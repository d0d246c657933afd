"""What one rank has for as long as a Checkpointer is open."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from shardkeep.common.schema import Commit
from shardkeep.coordinator.claim import Standing
from shardkeep.coordinator.cleanup import Ledger
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.janitor import Janitor
from shardkeep.coordinator.planner import Planner
from shardkeep.coordinator.retention import RetentionPolicy
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.pool import StagingPool
from shardkeep.shard_io.write.reuse import Reuse


class Coordinator:
    """What rank 0 has in addition.

    The ledger belongs to the janitor's thread while that is busy. If `is_eager`, a job's first save
    looks at the root and writes the claim in the pause, so that `save` itself raises a refusal.
    """

    def __init__(
        self, root: StoragePath, rules: RetentionPolicy, *, fixed: bool, is_eager: bool
    ) -> None:
        self.standing = Standing(root, rules, fixed=fixed, looks_ahead=not is_eager)
        self.planner = Planner(self._begin)
        self.janitor = Janitor(root.deadline)
        self._ledger = Ledger(self.standing)
        self._is_eager = is_eager
        self._root_of_chores = root.with_deadline(self.janitor.deadline)
        self._newest: Attempt | None = None

    def _begin(self, step: int) -> str:
        attempt = self.standing.name_attempt(step)
        if self._is_eager and not self.janitor.is_busy:
            self.clear_way(attempt)
        return str(attempt)

    @property
    def is_clear(self) -> bool:
        """Whether the ranks may write. On a disk, they need the room that retention is making."""
        if self.janitor.is_busy:
            return self.standing.is_ready and not self.standing.root.is_local
        return self.standing.is_ready and (self._is_eager or self._ledger.is_ready)

    def clear_way(self, attempt: Attempt) -> None:
        """Before any file of an attempt is written."""
        self.standing.begin(attempt)
        if self.standing.root.is_local or not self.janitor.is_busy:
            self.idle_ledger().begin(attempt)
        self.standing.write_claim()  # A full disk may have had no room for it until now.

    def committed(self, attempt: Attempt, commit: Commit, *, prunes: bool = True) -> None:
        """Set retention going. If it has fallen behind, one pass serves several commits.

        Unless it `prunes`, the commit is only counted, for the pass after the next one.
        """

        def chore() -> None:
            ledger = self._ledger.on(self._root_of_chores)
            ledger.count(attempt, commit)
            if attempt == self._newest:
                ledger.tidy(attempt)

        self._newest = attempt if prunes else None
        self.janitor.later(chore)

    def aborted(self, attempt: Attempt, error: CheckpointError) -> None:
        if getattr(error, "errno", None) in NO_ROOM:
            self.idle_ledger().make_room(attempt)
        if self.janitor.is_busy:
            self.janitor.later(lambda: self._ledger.aborted(attempt))
        else:
            self._ledger.aborted(attempt)

    def resumed(self, name: str, commit: Commit, parent: str | None, *, in_full: bool) -> None:
        """`Standing.resumed`. The root's copy may have been read in full, and so be intact."""
        if in_full:
            self.standing.found(name, damaged=False)
        self.standing.resumed(name, commit, parent)
        self.idle_ledger().resumed(name)

    def idle_ledger(self) -> Ledger:
        """The ledger for the calling thread, once the janitor is done with it."""
        self.janitor.finish()
        return self._ledger.on(self.standing.root)


@dataclass(frozen=True)
class Job:
    root: StoragePath
    channel: Channel
    process_group: Any
    pool: StagingPool
    reuse: Reuse | None
    coordinator: Coordinator | None
    has_tier: bool = False
    warned: set[str] = field(default_factory=set)
    """The warnings that a save has given, and that later ones do not repeat."""
    stragglers: set[tuple[int, str]] = field(default_factory=set)
    """On rank 0, the ranks that were slow in the last save, each with its phase."""

    @property
    def lead(self) -> Coordinator:
        """The coordinator, for code that runs on rank 0 alone, such as a round's `decide`."""
        assert self.coordinator is not None
        return self.coordinator

    def new_notices(self) -> list[str]:
        """On rank 0, the coordinator's warnings that the ranks have not given yet."""
        return [notice for notice in self.lead.standing.notices if notice not in self.warned]
