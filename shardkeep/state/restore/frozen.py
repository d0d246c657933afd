"""Checks the frozen weights of a `Trainable` against the saved base, and fills the saved ones."""

from __future__ import annotations

from collections.abc import Sequence

from shardkeep.state import frozen_base
from shardkeep.state.capture import Captured
from shardkeep.state.modules import ModuleState, stepped_tensor
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.keys import Keys
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.shards import LocalShard

_OTHER_BASE = "Load the frozen weights that the run was trained on before you resume."


class FrozenMatcher:
    """A frozen weight is no part of the live tree, so it is filled here and no hook converts it."""

    def __init__(self, live: Captured, rebuilder: Rebuilder, changes: Changes) -> None:
        self._finder = live.table.shard_finder
        self._paths = {id(module): path for path, module in live.modules}
        self._rebuilder, self._changes = rebuilder, changes

    def match(self, modules: Sequence[ModuleState], index: int, saved: Keys) -> None:
        """`saved` has the children of the entry at `index` that are frozen weights here."""
        rebuilder, entry = self._rebuilder, self._rebuilder.tree.entries[index]
        rebuilder.mismatches.passed_over.update(saved.values())
        for module in (it for it in modules if it.is_partial):
            base = frozen_base.SavedBase(entry.detail if entry.type == "OrderedDict" else ())
            prefix, filled = "".join(f"{key!s}/" for key in self._paths[id(module)]), set()
            for name, shard in frozen_base.frozen_shards(module, self._finder):
                if rebuilder.skip.covers(prefix + name):
                    rebuilder.mismatches.passed_over.discard(saved.get(name, -1))
                elif name in saved:
                    self._fill(shard, saved[name])
                    filled.add(name)
                elif base.differs(name, shard):
                    there = "is frozen, and had one set of values"
                    rebuilder.mismatches.add(prefix + name, there, "has another", _OTHER_BASE)
            self._changes.add_last(_note_restored, module, module.entries.keys() | filled)

    def _fill(self, shard: LocalShard, index: int) -> None:
        tree = self._rebuilder.tree
        if tree.is_subclass(index) or not (tree.is_tensor(index) and self._rebuilder.take(index)):
            return  # It is reported as unexpected.
        if (shape := tree.entries[index].detail) == shard.shape:
            self._rebuilder.targets.fill(shard, index, is_parameter=True)
        else:
            self._rebuilder.mismatches.mismatched[tree.path(index)] = (
                f"has shape {shape}",
                str(shard.shape),
            )


def _note_restored(module: ModuleState, restored: set[str]) -> None:
    """What a restore has filled differs from the base, and all else is the base."""
    tensors = {name: stepped_tensor(it) for name, it in module.parameters.items()}
    module.baselines.reset(it for name, it in tensors.items() if name not in restored)
    module.baselines.mark_changed(it for name, it in tensors.items() if name in restored)
