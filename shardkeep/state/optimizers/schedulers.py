"""Reorders a scheduler's lists to follow its optimizer's groups.

A scheduler lists values such as `base_lrs` by the position of a group, whereas a restore finds a
group by its parameters' names.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardkeep.common import signals
from shardkeep.common.schema import CONTAINER, Entry, Key, ranks_in
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers.kinds import NESTED
from shardkeep.state.optimizers.saved import Group, same_options
from shardkeep.state.problems import Refusal
from shardkeep.state.values.decoding import Decoder

_BY_GROUP = {
    "base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"
}  # fmt: skip
_NOT_BY_GROUP = {"milestones", "_milestones", "_schedule_phases"}

Pick = tuple[dict[str, Any], int]
"""A scheduler's state, and a position in its lists."""


class Link(NamedTuple):
    """What the `detail` of a scheduler's entry says. Both are empty for any other entry."""

    optimizer: tuple[Key, ...]
    """The path of the optimizer whose groups its lists follow."""
    kind: str | None

    def detail(self) -> tuple[Any, ...]:
        return (*self.optimizer, (self.kind,)) if self.kind else self.optimizer


def link_of(entry: Entry) -> Link:
    detail = entry.detail if (entry.kind, entry.type) == (CONTAINER, "dict") else ()
    if detail and isinstance(detail[-1], tuple | list) and detail[-1]:
        return Link(detail[:-1], str(detail[-1][0]))
    return Link(detail, None)


def _picked(picks: Sequence[Pick], like: dict[str, Any]) -> dict[str, Any]:
    """A copy of the state `like`, in which each list by group has one item from each pick."""
    state = dict(like)
    for key in _BY_GROUP & like.keys():
        state[key] = [source[key][at] for source, at in picks]
    if NESTED in like:
        state[NESTED] = [
            _picked([(source[NESTED][i], at) for source, at in picks], inner)
            for i, inner in enumerate(like[NESTED])
        ]
    return state


def _alike(states: Sequence[dict[str, Any]]) -> bool:
    return all(same_options(_picked((), it), _picked((), states[0])) for it in states)


def _unknown_lists(state: dict[str, Any], length: int) -> list[str]:
    known = _BY_GROUP | _NOT_BY_GROUP | {NESTED}
    own = [k for k, v in state.items() if k not in known and type(v) is list and len(v) == length]
    return own + [key for inner in state.get(NESTED, ()) for key in _unknown_lists(inner, length)]


def joined(stages: Sequence[Any]) -> dict[str, Any]:
    """The state that one scheduler would have over the groups of all the stages."""
    from shardkeep.state.handlers import call_state_dict

    with signals.interruptible():
        states = [call_state_dict(stage) for stage in stages]
    counts = [len(stage.optimizer.param_groups) for stage in stages]
    if not _alike(states):
        raise Refusal("a Stages of schedulers with different schedules", "Pass a list instead.")
    pairs = zip(states, counts, strict=True)
    return _picked([(state, at) for state, count in pairs for at in range(count)], states[0])


def load_each(stages: Sequence[Any], state: dict[str, Any]) -> None:
    start = 0
    for stage in stages:
        stop = start + len(stage.optimizer.param_groups)
        stage.load_state_dict(_picked([(state, at) for at in range(start, stop)], state))
        start = stop


def in_saved_order(groups: Sequence[Group], wanted: Sequence[Group | None]) -> bool:
    """Whether `wanted` is all the groups that one rank saved, in the order that it had them."""
    holders = -1
    for number, group in enumerate(wanted):
        holders &= group.holders if group and group.number == number else 0
    return bool(holders) and sum(bool(g.holders & holders) for g in groups) == len(wanted)


def regrouped(
    tree: ManifestTree,
    index: int,
    decoder: Decoder,
    groups: Sequence[Group],
    wanted: Sequence[Group | None],
    live: Any = None,
) -> dict[str, Any] | None:
    """The scheduler's state for the wanted groups, each item from a rank that had its group.

    A group that was not saved keeps its `live` items. The result is None if the saved state is
    to be taken as it is: either it fits already, or it cannot be regrouped and the tree warns.
    """
    holders = tree.entries[index].holders
    ranks = [_rank_among(tree, g.holders & holders) if g else None for g in wanted]
    usual = _rank_among(tree, holders)
    complete = tree.holds(index) or len(groups) == len(wanted)
    if complete and in_saved_order(groups, wanted) and set(ranks) <= {usual}:
        return None
    copies = {r: tree.as_rank(r).read_now(index, decoder) for r in {usual, *ranks} if r is not None}
    picks = [
        (copies[rank], group.number) if group and rank is not None else (live, at)
        for at, (group, rank) in enumerate(zip(wanted, ranks, strict=True))
    ]
    try:
        state = _picked(picks, copies[usual or 0])
        for rank, copy in copies.items():
            count = sum(group.holders >> rank & 1 for group in groups)
            if len(copy.get("_last_lr", range(count))) != count:
                raise IndexError
            for key in _unknown_lists(copy, count):
                tree.misplaced[f"{tree.path(index)}/{key}"] = None
        if not _alike([*copies.values()]):
            tree.borrowed[index] = None
    except (LookupError, TypeError, AttributeError):
        tree.misplaced[tree.path(index)] = None
        return None
    for name, child in tree.children(index).items():
        if name not in (*_BY_GROUP, NESTED) and tree.entries[child].kind != CONTAINER:
            tree.copy_of(child)  # This records a warning if the ranks differed on the value.
    return state


def _rank_among(tree: ManifestTree, holders: int) -> int | None:
    mine = tree.rank is not None and holders >> tree.rank & 1
    return tree.rank if mine else next(ranks_in(holders), None)
