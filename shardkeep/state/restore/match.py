"""`match` holds a live state against a source. Nothing changes until `read` and `apply`."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from shardkeep.common.devices import Moves
from shardkeep.common.schema import Key, Source
from shardkeep.state import buffer_fingerprints
from shardkeep.state.capture import Captured
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.mismatches import Mismatches
from shardkeep.state.restore.optimizers import OptimizerMatch
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.restore.targets import Targets
from shardkeep.state.restore.walk import Walk


@dataclass(frozen=True)
class Match:
    """What a restore will read, what it will then change, and what does not fit."""

    tree: ManifestTree
    targets: Targets
    changes: Changes
    findings: Mismatches
    _live: Captured
    _rebuilder: Rebuilder
    _optimizers: list[OptimizerMatch]
    undecided: list[tuple[dict[Any, Any], Key, int]]
    """Items of an object's state that it has no key for. Each has a stand-in until `settle`."""

    def settle(self, elsewhere: Container[int]) -> None:
        """Give objects the undecided items, but for those that other ranks' objects have."""
        for container, key, index in self.undecided:
            if index in elsewhere:
                del container[key]
            else:
                container[key] = self._rebuilder.value(index)

    @property
    def leaves_out_parameters(self) -> bool:
        return any(state.left_out for _, state in self._live.modules)

    def overwritten(self) -> set[int]:
        """The addresses of those of the caller's tensors that `read` fills."""
        return self.targets.addresses().intersection(self._live.columns.addresses)

    def read(self) -> None:
        """Fill the tensors, live and fresh."""
        self.targets.read()

    def apply(self) -> None:
        """Hand each object its state, and put plain values in their places."""
        uncasts = [uncast.hooked() for match in self._optimizers for uncast in match.uncasts]
        self.changes.apply([self.targets.watching_lent(), *uncasts])
        halves = (match.path for match in self._optimizers if match.is_half_restored())
        self._rebuilder.caveats.half_restored.extend(halves)
        if any(state.unsaved() for _, state in self._live.modules):
            noted = self.tree.source.unsaved(self.tree.rank)
            self._rebuilder.caveats.unsaved.extend(
                buffer_fingerprints.differing(self._live.modules, noted)
            )

    def warnings(self, world_size: int) -> list[str]:
        """What to tell the user, once `apply` has run."""
        caveats = self._rebuilder.caveats.warnings(world_size)
        return [*self._live.warnings, *self.tree.warnings(), *caveats]


def match(
    live: Captured, saved: Source, rank: int, world_size: int, *, moves: Moves = (None, None)
) -> Match:
    """Work out this rank's part of a restore. It reads plain values, and changes nothing."""
    tree = ManifestTree(saved, rank if world_size == saved.manifest.world_size else None)
    rebuilder, changes = Rebuilder(live, tree, world_size, moves=moves), Changes()
    walk = Walk(live, rebuilder, changes, rank, world_size)
    optimizers = walk.through(live.root)
    rebuilder.note_lacking(rebuilder.decoder, 0)  # Optimizers and schedulers share this decoder.
    planned = rebuilder.targets, changes, rebuilder.findings
    return Match(tree, *planned, live, rebuilder, optimizers, walk.undecided)
