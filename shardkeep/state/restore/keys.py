"""Pairs saved keys with live keys, where the two may be spelled differently."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardkeep.common.schema import DIFFERS, VALUE, Key
from shardkeep.state.live import (
    ContainerNode,
    LiveNode,
    NamedParameter,
    ObjectNode,
    is_data,
    is_plain,
    is_state_dict,
)
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.names import without_wrappers
from shardkeep.state.optimizers.saved import Group, Parameter
from shardkeep.state.restore import text_keys
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder

Keys = dict[Key, int]
"""The saved entry for each key, with the keys spelled as in the live state."""
Listed = tuple[Group, Parameter]
"""A saved parameter, and the group that lists it."""
Detail = tuple[Any, ...]


def of_top(live: LiveNode, tree: ManifestTree, decoder: Decoder) -> tuple[LiveNode, Keys | None]:
    """What the saved root is matched against, and the entries that the state asks for.

    The entries are None if the whole root goes to one object. So it does for a bare module, and
    for `{"model": model}` if the source holds a bare state dict.
    """
    if not isinstance(live, ContainerNode):
        return live, None
    tops = with_live_key_types(tree.children(0), 0, live, tree, decoder)
    if len(live.children) == 1 and not live.children.keys() & tops.keys():
        (only,) = live.children.values()
        if isinstance(only, ObjectNode) and only.modules:
            assert isinstance(only.inner, ContainerNode)
            if of_module(only.inner, tree, 0).keys() & only.inner.children.keys():
                return only, None
    entries = {key: index for key, index in tops.items() if key in live.children}
    for key, child in live.children.items():
        # Some training frameworks store the model's keys at the top, beside the other entries.
        if key not in tops and isinstance(child, ObjectNode) and child.modules:
            assert isinstance(child.inner, ContainerNode)
            if child.inner.children.keys() & (tops.keys() - entries.keys()):
                tensors = (k for k, i in tops.items() if tree.is_tensor(i) and k not in entries)
                spread = {k: tops[k] for k in (*tensors, *child.inner.children) if k in tops}
                entries[key] = tree.group(0, key, spread)
                break
    return live, entries


def with_live_key_types(
    saved: Keys, index: int, live: ContainerNode, tree: ManifestTree, decoder: Decoder
) -> Keys:
    """The saved keys of the container at `index`, with the live ones' types if they are text."""
    if not tree.has_text_keys(index) or live.tag in containers.SEQUENCES:
        return saved
    own = {decoder.key(key): key for key in live.children}
    spell = text_keys.speller(own)
    return {own.get(spell(key), spell(key)): index for key, index in saved.items()}


def of_module(live: ContainerNode, tree: ManifestTree, index: int) -> Keys:
    """A module's saved entries, less any wrappers that another tool has left in their keys."""
    saved = tree.children(index)
    saved.pop(containers.METADATA, None)
    if live.children.keys() <= saved.keys():
        return saved
    renamed = {
        key if key in live.children or not isinstance(key, str) else without_wrappers(key): i
        for key, i in saved.items()
    }
    return renamed if len(renamed) == len(saved) else saved


def of_object(
    live: ContainerNode, tree: ManifestTree, index: int, world_size: int
) -> tuple[Keys, list[int]]:
    """The keys to rebuild a container of an object's state with, and the entries left to others.

    As a rule a rank gets back the keys that it saved. But keys that only some ranks had, such as a
    stage's layers, may have moved to other ranks. Then the live dict says which are this rank's.
    """
    own = tree.content(index)
    if tree.entries[index].type in containers.SEQUENCES or is_plain(live):
        return own, []
    everything = tree.children(index)
    partial = {key for key, i in everything.items() if _only_some_ranks_had(tree, i)}
    arrived = (partial & live.children.keys()) - own.keys()
    moved = any(is_state_dict(live) or not is_data(live.children[key]) for key in arrived)
    if not moved and (tree.holds(index) or world_size == 1):
        return own, []
    mine = {key: i for key, i in everything.items() if key in live.children or key not in partial}
    return mine, [everything[key] for key in partial - mine.keys()]


def may_be_another_ranks(live: ContainerNode, tree: ManifestTree, index: int) -> bool:
    """Whether a saved item that the live container lacks could be another pipeline stage's."""
    entry = tree.entries[index]
    if tree.entries[entry.parent].type not in ("dict", "OrderedDict") or type(entry.key) is bytes:
        return False
    if entry.key == containers.METADATA or (entry.flags & DIFFERS and not tree.is_subclass(index)):
        return False
    return is_state_dict(live) or (entry.kind != VALUE and not is_data(live))


def _only_some_ranks_had(tree: ManifestTree, index: int) -> bool:
    holders = sum(tree.entries[variant].holders for variant in tree.variants(index))
    return holders != tree.entries[tree.entries[index].parent].holders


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


def _short(path: str) -> str:
    return without_wrappers(path.rpartition("/")[2])


def _without_stored_wrappers(path: str) -> str:
    """The first release left a wrapper's attribute in the names of an optimizer's parameters."""
    return path.replace("/_forward_module.", "/").replace("/_original_module.", "/")


def _candidate_names(names: Iterable[str]) -> Iterator[str]:
    seen = []
    for name in names:
        seen.append(name)
        yield name
    yield from map(_short, seen)


def of_parameters(
    live: Sequence[NamedParameter],
    groups: Iterable[Group],
    *,
    is_ours: bool,
    saved_as: Callable[[NamedParameter], Iterable[str]] = lambda named: named.names,
) -> dict[NamedParameter, Listed]:
    """The saved parameter for each live one whose name leaves no doubt.

    Another tool's names lack the path to the model, and so may fit several parameters.
    `saved_as` gives the names that a live parameter may have had, the likeliest first.
    """
    saved: dict[str, dict[Key, Listed]] = defaultdict(dict)
    for group, parameter in ((g, p) for g in groups for p in g.parameters):
        name = parameter.key if isinstance(parameter.key, str) else parameter.label
        if name is not None:
            name = _without_stored_wrappers(name) if is_ours else _short(name)
            saved[name].setdefault(parameter.key, (group, parameter))
    pairs = {}
    for named in live:
        found = next(
            (saved[name] for name in _candidate_names(saved_as(named)) if name in saved), {}
        )
        if len(found) == 1:
            (pairs[named],) = found.values()
    takers = Counter(parameter.key for _, parameter in pairs.values())
    return {
        named: (group, parameter)
        for named, (group, parameter) in pairs.items()
        if takers[parameter.key] == 1 or parameter.key in named.names
    }
