"""Matches schedulers last, when it is known which saved group each live one continues."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from shardkeep.state.live import LiveNode, ObjectNode
from shardkeep.state.markers import parts_of
from shardkeep.state.optimizers import kinds, schedulers
from shardkeep.state.restore import text_keys
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.optimizers import OptimizerMatch
from shardkeep.state.restore.rates import Rates
from shardkeep.state.restore.rebuild import Rebuilder


class Schedulers:
    def __init__(self, rebuilder: Rebuilder) -> None:
        self._tree, self._decoder = rebuilder.tree, rebuilder.decoder
        self._rebuilder = rebuilder
        self.waiting: list[tuple[ObjectNode, int]] = []
        self._unlinked: list[int] = []
        """The entries of schedulers with no known optimizer, whose lists cannot be reordered."""

    def checked(self, new: Any, live: LiveNode, index: int) -> Any:
        """The rebuilt value, or with a mismatch the live one, if it is another kind of scheduler.

        A stored kind has been compared already, but does not cover the schedulers inside.
        """
        found = kinds.schedulers_in(new, live.value)
        if not found or self._tree.entries[index].key == kinds.NESTED:  # Its parent compares that.
            return new
        is_waiting = any(index == at for _, at in self.waiting)
        if not is_waiting:
            self._unlinked.append(index)
        is_compared = is_waiting and schedulers.link_of(self._tree.entries[index]).kind
        compare = kinds.of_inner_schedulers if is_compared else kinds.of_schedulers
        if difference := next(filter(None, itertools.starmap(compare, found)), None):
            self._rebuilder.mismatches.add(self._tree.path(index), *difference, kinds.REMEDY)
            return live.value
        return new

    def fits(self, state: Any, live: ObjectNode, index: int) -> bool:
        """False, with a mismatch, if only one of the two objects is a scheduler of torch's."""
        if difference := kinds.of_objects(state, live.inner.value):
            self._rebuilder.mismatches.add(self._tree.path(index), *difference, kinds.REMEDY)
        return not difference

    def match(
        self,
        optimizers: dict[tuple[int, ...], OptimizerMatch],
        as_saved: Callable[[LiveNode, int], Any],
        changes: Changes,
        absent: Iterable[LiveNode],
    ) -> None:
        """Queue each scheduler's load. `optimizers` is keyed by the `id`s of each one's stages.

        `absent` are the live nodes that the checkpoint lacks.
        """
        # A flattened optimizer was saved without groups, so there the lists stay in their order.
        unscheduled = {key: it for key, it in optimizers.items() if not it.saved.is_flat}
        grouped, tree = dict(unscheduled), self._tree
        rates = Rates(self._rebuilder, optimizers, changes)
        for node in absent:
            rates.restart(node)
        for live, index in self.waiting:
            key, state = tuple(map(id, live.schedules)), None
            unscheduled.pop(key, None)
            kind = schedulers.link_of(tree.entries[index]).kind
            if kind and (difference := kinds.of_names(kind, parts_of(live.value)[0])):
                self._rebuilder.mismatches.add(tree.path(index), *difference, kinds.REMEDY)
                rates.restart(live)
                continue
            if optimizer := grouped.get(key):
                groups = optimizer.saved.groups, optimizer.saved_groups
                state = schedulers.regrouped(tree, index, self._decoder, *groups, live.inner.value)
            if key not in optimizers:  # Its optimizer may be a wrapper around a matched one.
                self._unlinked.append(index)
            if state is None:
                state = as_saved(live.inner, index)
            else:
                if tree.has_text_keys(index):
                    state = text_keys.like(state, live.inner.value)
                state = self._rebuilder.with_skipped(state, live.inner, index)
                state = self.checked(state, live.inner, index)
            if state is not live.inner.value and self.fits(state, live, index):
                if kinds.is_scheduler(parts_of(live.value)[0]):
                    rates.join(live, state, tree.path(index))
                changes.load(live, state, tree.path(index), live.load)
            else:
                rates.restart(live)
        if self._unlinked:
            rates.join_hidden()
        for optimizer in unscheduled.values() if self._unlinked else ():
            groups = optimizer.saved.groups, optimizer.saved_groups
            had_one = any("initial_lr" in group.options for group in groups[0])
            if had_one and optimizer.is_scheduled and not schedulers.in_saved_order(*groups):
                tree.misplaced.update(dict.fromkeys(map(tree.path, self._unlinked)))
        for path in list(filter(self._rebuilder.skip.covers, tree.misplaced)):
            del tree.misplaced[path]
