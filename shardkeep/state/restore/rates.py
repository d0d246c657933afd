"""Plans the learning rates of the groups whose scheduler, or whose own rate, is not restored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from shardkeep.common.schema import CONTAINER
from shardkeep.state.live import ObjectNode, OptimizerNode
from shardkeep.state.markers import parts_of
from shardkeep.state.optimizers import discovery, kinds, rates, saved
from shardkeep.state.optimizers.saved import Group
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.optimizers import OptimizerMatch
from shardkeep.state.restore.rebuild import Rebuilder

_REMEDY = (
    "Name every scheduler of that optimizer in `skip=` too, so that the schedule starts as it was "
    "built, and step it up to the saved step."
)


class LiveGroup(NamedTuple):
    optimizer: Any
    number: int
    """Its index among the groups of `optimizer`."""
    path: str
    saved: Group | None
    """The group that it continues. A new one has none."""
    is_kept: bool
    """Whether its rate is not restored."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.number]


class Rates:
    """A skipped scheduler starts as it was built, and a kept rate joins the restored schedule."""

    def __init__(
        self,
        rebuilder: Rebuilder,
        optimizers: dict[tuple[int, ...], OptimizerMatch],
        changes: Changes,
    ) -> None:
        self._rebuilder, self._changes = rebuilder, changes
        self._groups = {key: list(self._matched(it)) for key, it in optimizers.items()}
        """By the `id`s of each optimizer's stages."""
        self._linked: set[tuple[int, ...]] = set()
        """Those of the keys that `join` has met."""
        self._restarted: set[int] = set()
        """The `id` of the parameter list of each group whose scheduler is not restored."""
        for path, node in rebuilder.skip.nodes:
            if isinstance(node, OptimizerNode):
                key = tuple(id(stage.optimizer) for stage in node.stages)
                self._groups.setdefault(key, list(self._skipped(node, path)))
        for _, node in rebuilder.skip.nodes:
            self.restart(node)

    def restart(self, node: object) -> None:
        """For a scheduler that is not restored, keep what it has set in its groups."""
        optimizers = _scheduled_by(node) if isinstance(node, ObjectNode) else ()
        own = {id(group["params"]) for it in optimizers for group in it.param_groups}
        self._restarted |= own
        for group in (it for groups in self._groups.values() for it in groups) if own else ():
            if group.saved and id(group.settings["params"]) in own:
                built = rates.as_built(group.settings, group.saved.options)
                stale = list(kinds.SET_BY_SCHEDULERS - built.keys())
                self._changes.add_last(rates.put, group.optimizer, group.number, built, stale)

    def _is_restarted(self, group: LiveGroup) -> bool:
        return id(group.settings["params"]) in self._restarted

    def _matched(self, match: OptimizerMatch) -> Iterator[LiveGroup]:
        places = ((it.optimizer, g) for it in match.stages for g in range(len(it.groups)))
        for (optimizer, g), source in zip(places, match.saved_groups, strict=True):
            is_kept = not source or any(match.keeps(g, source, it) for it in ("lr", "initial_lr"))
            yield LiveGroup(optimizer, g, f"{match.path}/param_groups/{g}", source, is_kept)

    def _skipped(self, optim: OptimizerNode, path: str) -> Iterator[LiveGroup]:
        """These go by position, as the lists of their scheduler then do."""
        tree, index = self._rebuilder.tree, self._rebuilder.skip.entry_at.get(path)
        stored = None
        if index is not None and tree.entries[index].kind == CONTAINER:
            stored = saved.read(tree, index, self._rebuilder.decoder)
        groups = stored.groups if stored else []
        groups = [it for it in groups if tree.is_among(it.holders)] or saved.merged(groups)
        places = [(it.optimizer, g) for it in optim.stages for g in range(len(it.groups))]
        for at, (optimizer, g) in enumerate(places):
            source = groups[at] if len(groups) == len(places) else None
            yield LiveGroup(optimizer, g, f"{path}/param_groups/{g}", source, True)

    def join(self, live: ObjectNode, state: Any, path: str) -> None:
        """Bring the kept rates under a scheduler to the saved point. This edits its `state`."""
        self._linked.add(key := tuple(map(id, live.schedules)))
        groups, own = self._groups.get(key, []), live.inner.value
        states, skip = list(rates.nested_states(own, path)), self._rebuilder.skip
        bases = [f"{inner}/base_lrs" for inner, it in states if "base_lrs" in it]
        found = {}  # All are computed before `state` changes.
        for at, group in enumerate(groups):
            if self._is_restarted(group):
                self._refuse(group, "follows several schedulers", "only some are restored")
            elif group.is_kept or any(skip.covers(f"{it}/{at}") for it in bases):
                found[at] = _joined(groups, at, live.value, state, own)
        for at, settings in found.items():
            if self._plan(groups[at], settings) and settings:
                rates.keep_items(state, own, at, settings["lr"])

    def join_hidden(self) -> None:
        """The same under a scheduler inside another object, whose base rates cannot be changed."""
        unlinked = (groups for key, groups in self._groups.items() if key not in self._linked)
        for group in (it for groups in unlinked for it in groups):
            base = group.settings.get("initial_lr")
            if group.saved and group.is_kept and base is not None and not self._is_restarted(group):
                is_same = base == group.saved.options.get("initial_lr")
                self._plan(group, _joined([group], 0, None, {}, {}) if is_same else None)

    def _plan(self, group: LiveGroup, settings: dict[str, Any] | None) -> bool:
        if settings is None:
            there = "has a schedule that does not scale to another base rate or group"
            self._refuse(group, there, "is not restored with its scheduler")
            return False
        self._changes.add_last(rates.put, group.optimizer, group.number, settings)
        return True

    def _refuse(self, group: LiveGroup, there: str, here: str) -> None:
        self._rebuilder.mismatches.add(f"{group.path}/lr", there, here, _REMEDY)


def _joined(
    groups: Sequence[LiveGroup], at: int, scheduler: Any, state: Any, own: Any
) -> dict[str, Any] | None:
    """The new settings of one group. A new group follows the others, if they agree."""
    group = groups[at]
    lists = (it.get("_last_lr", groups) for _, it in rates.nested_states(state))
    if any(len(it) != len(groups) for it in lists):
        return None
    sources = {
        number: it.saved.options
        for number, it in enumerate(groups)
        if it.saved and (number == at or not group.saved)
    }
    if "initial_lr" not in group.settings:  # Without a base rate, the factor is known only if 1.
        is_at_start = all(it.get("lr") == groups[n].settings["lr"] for n, it in sources.items())
        return {} if sources and is_at_start else None
    answers = [
        rates.at_saved_point(options, group.settings, state, own, number, at)
        for number, options in sources.items()
        if number == at or rates.have_one_function(parts_of(scheduler)[0], number, at)
    ]
    known = [it for it in answers if it]
    agree = all(math.isclose(it["lr"], known[0]["lr"], rel_tol=1e-6) for it in known)
    return known[0] if known and agree else None


def _scheduled_by(node: ObjectNode) -> Iterator[Any]:
    """The optimizers of the schedulers that an object is, or has as attributes."""
    for part in parts_of(node.value):
        held = (it for it in getattr(part, "__dict__", {}).values() if isinstance(it, LRScheduler))
        if kinds.is_scheduler(part):
            yield from node.schedules or discovery.optimizers_in(part)
        elif kinds.is_scheduler_state(node.inner.value):
            yield from (it.optimizer for it in held)
