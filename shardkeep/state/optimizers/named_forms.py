"""The forms of an optimizer's state dict that torch's `get_state_dict` returns.

Both name the parameters instead of numbering them. The *nested* form is otherwise a stock state
dict. The *flat* form has keys such as `state.fc.weight.exp_avg` and `param_groups.fc.weight.lr`.
They are made for DCP, but they also occur in torch files, in our checkpoints and in a live state.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from typing import Any

from shardkeep.common.schema import Key, Source
from shardkeep.state.manifest_tree import ManifestTree

FLAT_STATE, FLAT_GROUPS = "state.", "param_groups."


def is_flat(keys: Collection[Any]) -> bool:
    """Whether these are the keys of an optimizer in the flat form."""
    prefixes = FLAT_STATE, FLAT_GROUPS
    are_flat = all(type(key) is str and key.startswith(prefixes) for key in keys)
    return are_flat and any(key.startswith(FLAT_GROUPS) for key in keys)


def flat_settings(flat: Mapping[Any, Any]) -> dict[str, dict[str, Any]]:
    """For each parameter of the flat form, its settings by name."""
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, item in flat.items():
        if key.startswith(FLAT_GROUPS):
            name, _, option = key.removeprefix(FLAT_GROUPS).rpartition(".")
            settings[name][option] = item
    return dict(settings)


def _split_key(key: str, names: Container[str]) -> tuple[str, str, str]:
    """Split a flat key into its prefix, the longest of the names that follows, and the rest."""
    prefix = FLAT_STATE if key.startswith(FLAT_STATE) else FLAT_GROUPS
    name = key.removeprefix(prefix)
    while name not in names and "." in name:
        name = name.rpartition(".")[0]
    return prefix, name, key[len(prefix + name) :]


def parameter_names(value: Any) -> list[list[str]] | None:
    """The names in each group; None if it is in neither form. A flat one has a group for each."""
    if type(value) is not dict:
        return None
    if is_flat(value):
        return [[name] for name in flat_settings(value)]
    groups = value.get("param_groups")
    if type(groups) is not list or type(value.get("state")) is not dict:
        return None
    names: list[Any] = [group.get("params") if type(group) is dict else None for group in groups]
    is_named = all(type(it) is list and all(type(name) is str for name in it) for it in names)
    return names if is_named and any(names) else None


def nest_flat_state(tree: ManifestTree, index: int) -> dict[Key, int]:
    """Add a dict to the tree for the state of each parameter of the flat optimizer at `index`."""
    children: dict[Any, int] = tree.children(index)
    names = flat_settings(children)
    by_parameter: dict[str, dict[str, int]] = defaultdict(dict)
    for key, at in children.items():
        prefix, name, rest = _split_key(key, names)
        if prefix == FLAT_STATE:
            by_parameter[name][rest[1:]] = at
    return {name: _nest(tree, index, FLAT_STATE + name, it) for name, it in by_parameter.items()}


def _nest(tree: ManifestTree, parent: int, key: str, flat: dict[str, int]) -> int:
    """Add nested dicts to the tree for entries with dotted keys, and return the outermost."""
    below: dict[str, dict[str, int]] = defaultdict(dict)
    for path, at in flat.items():
        first, _, rest = path.partition(".")
        below[first][rest] = at
    children: dict[Key, int] = {
        name: it[""] if "" in it else _nest(tree, parent, f"{key}.{name}", it)
        for name, it in below.items()
    }
    return tree.group(parent, key, children)


def with_new_names(built: dict[Any, Any], source: Source) -> dict[Any, Any]:
    """Apply `rename=` to a dict that names parameters: either form, or one with `param_names`."""

    def new(name: Any) -> Any:
        return source.parameter_name(name, is_path=False) if type(name) is str else name

    if is_flat(built):
        names, renamed = flat_settings(built), {}
        for key, value in built.items():
            prefix, name, rest = _split_key(key, names)
            if (other := new(name)) is not None:
                renamed[prefix + other + rest] = value
        return renamed
    state, groups = built.get("state"), built.get("param_groups")
    if type(state) is not dict or type(groups) is not list:
        return built
    for group in groups:
        if type(group) is dict and type(listed := group.get("params")) is list:
            labels = group.get("param_names")
            labels = labels if type(labels) is list and len(labels) == len(listed) else listed
            kept = [pair for pair in zip(listed, labels, strict=True) if new(pair[1]) is not None]
            for key in set(map(str, listed)) - {str(key) for key, _ in kept}:
                state.pop(int(key) if key.isdigit() else key, None)
            group["params"] = [new(key) for key, _ in kept]
            if labels is not listed:
                group["param_names"] = [new(label) for _, label in kept]
    return built | {"state": {new(key): entry for key, entry in state.items()}}
