"""The entry point of a restore: `match`, then `Match.read`, then `Match.apply`.

`match` only plans. `read` is the first step that changes the caller's state.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from shardkeep.common.devices import Moves
from shardkeep.common.schema import Key, Source
from shardkeep.errors import StateMismatchError
from shardkeep.state import buffer_fingerprints
from shardkeep.state.capture import Captured
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import sharing
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.mismatches import LoadReport, Mismatches
from shardkeep.state.restore.optimizers import OptimizerMatch
from shardkeep.state.restore.per_rank import Resharder
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.restore.targets import Targets
from shardkeep.state.restore.walk import Matcher


@dataclass(frozen=True)
class Match:
    """What a restore will read, what it will then change, and what does not fit."""

    tree: ManifestTree
    targets: Targets
    changes: Changes
    mismatches: Mismatches
    resharder: Resharder
    _live: Captured
    _rebuilder: Rebuilder
    _optimizers: list[OptimizerMatch]
    _unused: list[int]
    undecided: list[tuple[dict[Any, Any], Key, int]]
    """Saved items that an object or a module has no key for, as (container, key, entry).

    They may belong to another rank, so each is None in its container until `settle`.
    """

    def settle(self, elsewhere: Container[int]) -> None:
        """Plan to read the undecided items, except those in `elsewhere`, which other ranks take."""
        for container, key, index in self.undecided:
            if index in elsewhere:
                del container[key]
            else:
                container[key] = self._rebuilder.value(index)
        if refusals := self.refusals():
            raise StateMismatchError(" Nothing was changed. ".join(refusals[0]))

    def refusals(self) -> list[tuple[str, str]]:
        """What would come back inexactly, each with its remedy. Only `strict` refuses it."""
        if not self.report.is_strict:
            return []
        warnings = self._rebuilder.warnings
        return [*self.tree.refusals(), *warnings.refusals(is_training=bool(self._optimizers))]

    @property
    def leaves_out_entries(self) -> bool:
        modules = self._live.modules
        is_skipping = bool(self._rebuilder.skip) or self.resharder.leaves_out_entries
        return is_skipping or any(state.left_out for _, state in modules)

    def given_paths(self) -> list[tuple[str, str, bool]]:
        """`(option, path, is_matched)` for each path in `skip=` and `grow=`."""
        options = {"skip": self._rebuilder.skip, "grow": self._rebuilder.grow}
        return [(name, *item) for name, it in options.items() for item in it.is_matched.items()]

    def overwritten(self) -> set[int]:
        """The addresses of the caller's tensors that `read` fills."""
        return self.targets.addresses().intersection(self._live.table.addresses)

    def read(self) -> None:
        """Fill the tensors, live and fresh."""
        self.targets.read()

    @property
    def report(self) -> LoadReport:
        """What custom loading code did not take. It is complete once `apply` has run."""
        return self._rebuilder.report

    def apply(self) -> None:
        """Hand each object its state, and put plain values in their places.

        Raises:
            StateMismatchError: The match is strict, and custom loading code has reported keys.
                This comes after every load, since the other ranks' loads may run collectives.
        """
        undoers = [undoer for it in self._optimizers for undoer in it.cast_undoers]
        optimizers = [stage.optimizer for it in self._optimizers for stage in it.stages]
        with sharing.kept(optimizers):
            self.changes.apply(undoer.hooked() for undoer in undoers)
        for optimizer in self._optimizers:
            optimizer.pairs.check_resized_parameters()
        self.report.unused += map(self.tree.path, self._unused)
        if self.report.is_strict and (problems := self.report.explain()):
            raise StateMismatchError(
                f"{problems} The rest was restored. Map or drop those entries with `rename=`, "
                "name them in `skip=`, or pass strict=False."
            )
        if any(state.unsaved_buffers() for _, state in self._live.modules):
            noted = self.tree.source.unsaved_buffers(self.tree.rank)
            self._rebuilder.warnings.unsaved_buffers.extend(
                buffer_fingerprints.differing(self._live.modules, noted)
            )

    def warnings(self) -> list[str]:
        """What to tell the user, once `apply` has run."""
        warnings = self._rebuilder.warnings.warnings()
        if problems := self.report.explain():
            warnings.append(f"{problems} The rest was restored.")
        return [*self._live.warnings, *self.tree.warnings(), *warnings]


def match(
    live: Captured,
    saved: Source,
    rank: int,
    world_size: int,
    *,
    moves: Moves = (None, None),
    strict: bool = True,
    skip: Sequence[str] = (),
    grow: Sequence[str] = (),
) -> Match:
    """Work out this rank's part of a restore. It reads plain values, and changes nothing.

    `strict` decides only whether `Match.apply` raises or warns for the keys that custom loading
    code reports.
    """
    tree = ManifestTree(saved, rank if world_size == saved.manifest.world_size else None)
    rebuilder = Rebuilder(live, tree, world_size, moves=moves, strict=strict, skip=skip, grow=grow)
    changes = Changes()
    matcher = Matcher(live, rebuilder, changes, rank, world_size)
    optimizers = matcher.run(live.root)
    rebuilder.note_lacking(rebuilder.decoder, 0)  # Optimizers and schedulers share this decoder.
    return Match(
        tree=tree,
        targets=rebuilder.targets,
        changes=changes,
        mismatches=rebuilder.mismatches,
        resharder=matcher.resharder,
        _live=live,
        _rebuilder=rebuilder,
        _optimizers=optimizers,
        _unused=matcher.unused,
        undecided=matcher.undecided,
    )
