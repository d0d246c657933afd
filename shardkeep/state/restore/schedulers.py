"""Matches schedulers last, when it is known which saved group each live one continues."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardkeep.state.live import LiveNode, ObjectNode
from shardkeep.state.optimizers import schedulers
from shardkeep.state.restore import text_keys
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.optimizers import OptimizerMatch
from shardkeep.state.restore.rebuild import Rebuilder


class Schedulers:
    def __init__(self, rebuilder: Rebuilder) -> None:
        self._tree, self._decoder = rebuilder.tree, rebuilder.decoder
        self._rebuilder = rebuilder
        self.waiting: list[tuple[ObjectNode, int]] = []
        self.may_be_hidden = False
        """Whether some other object may hold a scheduler, whose lists would not be reordered."""

    def match(
        self,
        optimizers: dict[tuple[int, ...], OptimizerMatch],
        as_saved: Callable[[LiveNode, int], Any],
        changes: Changes,
    ) -> None:
        """Queue each scheduler's load. `optimizers` is keyed by the `id`s of each one's stages."""
        # A flattened optimizer was saved without groups, so there the lists stay in their order.
        unscheduled = {key: it for key, it in optimizers.items() if not it.saved.is_flat}
        grouped, tree = dict(unscheduled), self._tree
        for live, index in self.waiting:
            key, state = tuple(map(id, live.schedules)), None
            unscheduled.pop(key, None)
            if optimizer := grouped.get(key):
                groups = optimizer.saved.groups, optimizer.saved_groups
                state = schedulers.regrouped(tree, index, self._decoder, *groups, live.inner.value)
            # Its optimizer may be a wrapper around those that were matched.
            self.may_be_hidden |= key not in optimizers
            if state is None:
                state = as_saved(live.inner, index)
            else:
                if tree.has_text_keys(index):
                    state = text_keys.like(state, live.inner.value)
                state = self._rebuilder.with_skipped(state, live.inner, index)
            changes.load(live, state, tree.path(index), live.load)
        for optimizer in unscheduled.values() if self.may_be_hidden else ():
            groups = optimizer.saved.groups, optimizer.saved_groups
            had_one = any("initial_lr" in group.options for group in groups[0])
            if had_one and optimizer.is_scheduled and not schedulers.in_saved_order(*groups):
                tree.misplaced[f"the scheduler of {optimizer.path}"] = None
