"""What one rank has for as long as a root is open for saving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardkeep.common.timings import StragglerLog
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.storage.base import StoragePath

_PREPARE_ROOT = Round[None, Sequence[str]]("prepare root")


@dataclass(frozen=True)
class Session:
    """A root and the ranks that write to it. `root` and `channel` share one deadline."""

    root: StoragePath
    channel: Channel
    coordinator: Coordinator | None
    """Only rank 0 has one."""
    share_reads: bool = True
    warned: set[str] = field(default_factory=set)
    """The warnings that a save has given, and that later saves do not repeat."""
    stragglers: StragglerLog = field(default_factory=StragglerLog)

    def require_coordinator(self) -> Coordinator:
        """For code that runs on rank 0 alone."""
        assert self.coordinator is not None
        return self.coordinator

    def new_warnings(self) -> list[str]:
        """On rank 0: the coordinator's warnings that the ranks have not given yet."""
        return [
            warning for warning in self.require_coordinator().warnings if warning not in self.warned
        ]

    def warn_once(self, warnings: Sequence[str]) -> None:
        """Collective: give the warnings that are new. If a filter raises one, every rank stops."""
        new = [warning for warning in warnings if warning not in self.warned]
        shared_warnings.announce_or_stop(self.channel, new)
        self.warned.update(new)

    def prepare_root(self, attempt: Attempt) -> None:
        """Collective: wait until the coordinator has run `Coordinator.prepare_root`."""
        with self.channel.round(_PREPARE_ROOT) as preparing:
            if preparing.gather(None):
                self.require_coordinator().prepare_root(self.root, attempt)
                preparing.broadcast(self.new_warnings())
        if preparing.answer:
            self.warn_once(preparing.answer)
