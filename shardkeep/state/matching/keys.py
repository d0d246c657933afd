"""Which saved name answers to which live one. No other module compares names."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from shardkeep.schema import Key
from shardkeep.state import containers
from shardkeep.state.live import (
    Branch,
    Live,
    NamedParameter,
    Stateful,
    is_data,
    is_plain,
    is_state_dict,
)
from shardkeep.state.modules import ModuleState
from shardkeep.state.names import without_wrappers
from shardkeep.state.optim.saved import Group, Parameter
from shardkeep.state.saved_tree import SavedTree

Keys = dict[Key, int]
"""The saved node for each key, with keys spelled as the live state spells them."""
Listed = tuple[Group, Parameter]
"""A saved parameter, and the group that lists it."""
Detail = tuple[Any, ...]


def of_top(live: Live, tree: SavedTree) -> tuple[Live, Keys | None]:
    """What the saved root is matched against, and the entries that the state asks for.

    The entries are None if the whole root goes to one object. So it does for a bare module, and
    for `{"model": model}` if the source holds a bare state dict.
    """
    if not isinstance(live, Branch):
        return live, None
    tops = tree.children(0)
    if len(live.children) == 1 and not live.children.keys() & tops.keys():
        (only,) = live.children.values()
        if isinstance(only, Stateful) and only.modules:
            assert isinstance(only.inner, Branch)
            if of_module(only.inner, tree, 0).keys() & only.inner.children.keys():
                return only, None
    return live, {key: index for key, index in tops.items() if key in live.children}


def of_module(live: Branch, tree: SavedTree, index: int) -> Keys:
    """A state dict that someone took from a wrapped model has the wrappers in its names."""
    saved = tree.children(index)
    if live.children.keys() <= saved.keys():
        return saved
    renamed = {
        key if key in live.children or not isinstance(key, str) else without_wrappers(key): i
        for key, i in saved.items()
    }
    return renamed if len(renamed) == len(saved) else saved


def of_object(live: Branch, tree: SavedTree, index: int, world_size: int) -> tuple[Keys, list[int]]:
    """The keys that a container in an object's state gets back, and the nodes left to other ranks.

    As a rule a rank gets back the keys that it saved. But keys that only some ranks had, such as a
    stage's layers, may have moved to other ranks. Then the live dict says which are this rank's.
    """
    own = tree.content(index)
    if tree.nodes[index].type in containers.SEQUENCES or is_plain(live):
        return own, []
    everything = tree.children(index)
    partial = {key for key, i in everything.items() if _only_some_ranks_had(tree, i)}
    arrived = (partial & live.children.keys()) - own.keys()
    moved = any(is_state_dict(live) or not is_data(live.children[key]) for key in arrived)
    if not moved and (tree.holds(index) or world_size == 1):
        return own, []
    mine = {key: i for key, i in everything.items() if key in live.children or key not in partial}
    return mine, [everything[key] for key in partial - mine.keys()]


def _only_some_ranks_had(tree: SavedTree, index: int) -> bool:
    holders = sum(tree.nodes[variant].holders for variant in tree.variants(index))
    return holders != tree.nodes[tree.nodes[index].parent].holders


def is_resizable(key: Key, modules: Iterable[ModuleState]) -> bool:
    """Whether a saved key names a buffer that its module may resize as it loads."""
    names = key, without_wrappers(str(key))
    return any(name in module.resizable for module in modules for name in names)


def other_versions(saved: Detail, live: Detail) -> Detail:
    """Of two state dicts' module versions, the saved ones that differ, under the live prefixes."""
    if saved == live:
        return ()
    own = dict(live)
    named = {
        prefix if prefix in own else without_wrappers(f"{prefix}.")[:-1]: entry
        for prefix, entry in saved
    }
    return tuple((prefix, entry) for prefix, entry in named.items() if own.get(prefix) != entry)


def of_parameters(
    live: Sequence[NamedParameter], groups: Iterable[Group], *, is_ours: bool
) -> dict[NamedParameter, Listed]:
    """The saved parameter for each live one whose name leaves no doubt.

    Another tool's names lack the path to the model, and so may fit several parameters.
    """
    saved: dict[str, dict[Key, Listed]] = defaultdict(dict)
    for group, parameter in ((g, p) for g in groups for p in g.parameters):
        name = parameter.key if isinstance(parameter.key, str) else parameter.label
        if name is not None:
            name = name if is_ours else without_wrappers(name)
            saved[name].setdefault(parameter.key, (group, parameter))
    pairs = {}
    for named in live:
        found = saved.get(named.names[0]) if named.names else {}
        if found is None:
            short = (without_wrappers(name.rpartition("/")[2]) for name in named.names)
            found = next((saved[n] for n in itertools.chain(named.names, short) if n in saved), {})
        if len(found) == 1:
            (pairs[named],) = found.values()
    takers = Counter(parameter.key for _, parameter in pairs.values())
    return {
        named: (group, parameter)
        for named, (group, parameter) in pairs.items()
        if takers[parameter.key] == 1 or parameter.key in named.names
    }
