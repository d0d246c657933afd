"""What one rank has for as long as a Checkpointer is open."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from shardkeep.coordinator.channel import Channel
from shardkeep.coordinator.ledger import Ledger
from shardkeep.coordinator.planner import Planner
from shardkeep.coordinator.retention import Rules
from shardkeep.coordinator.standing import Standing
from shardkeep.schema import Commit
from shardkeep.shard_io.pool import Pool
from shardkeep.shard_io.reuse import Reuse
from shardkeep.shard_io.storage.place import Place


@dataclass(frozen=True)
class Coordinator:
    """What rank 0 has in addition."""

    standing: Standing
    planner: Planner
    ledger: Ledger

    @classmethod
    def of(cls, root: Place, rules: Rules, *, fixed: bool) -> Coordinator:
        standing = Standing(root, rules, fixed=fixed)
        ledger = Ledger(standing)

        def begin(step: int) -> str:
            attempt = standing.begin(step)
            ledger.begin(attempt)
            standing.write_claim()  # A full disk may have had no room for it until now.
            return str(attempt)

        return cls(standing, Planner(begin), ledger)

    def resumed(self, name: str, commit: Commit, *, in_full: bool) -> None:
        """Continue the line of the checkpoint in that directory, all or part of which was read."""
        if in_full:
            self.standing.found(name, damaged=False)
        self.standing.resumed(name, commit)
        self.ledger.resumed(name)


@dataclass(frozen=True)
class Job:
    root: Place
    channel: Channel
    process_group: Any
    pool: Pool
    reuse: Reuse | None
    coordinator: Coordinator | None
    warned: set[str] = field(default_factory=set)
    """The warnings that a save has given, and that later ones do not repeat."""

    @property
    def lead(self) -> Coordinator:
        """The coordinator, for code that runs on rank 0 alone, such as a round's `decide`."""
        assert self.coordinator is not None
        return self.coordinator
