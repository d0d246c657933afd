"""Converts a saved optimizer for an object whose state has one in a form of `named_forms`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep.common.schema import CONTAINER
from shardkeep.state.live import ContainerNode, LiveNode, NamedParameter
from shardkeep.state.optimizers import named_forms, saved
from shardkeep.state.optimizers.named_forms import FLAT_GROUPS, FLAT_STATE
from shardkeep.state.optimizers.saved import SavedOptimizer, same_options
from shardkeep.state.restore import keys
from shardkeep.state.restore.rebuild import Rebuilder

Visit = Callable[[LiveNode, int], Any]


def converted(live: ContainerNode, index: int, rebuilder: Rebuilder, visit: Visit) -> Any:
    """The saved optimizer in the live one's form. None unless both are optimizers, in two forms."""
    tree = rebuilder.tree
    if (
        tree.entries[index].kind != CONTAINER
        or (groups := named_forms.parameter_names(live.value)) is None
    ):
        return None
    stored, is_flat = saved.read(tree, index, rebuilder.decoder), named_forms.is_flat(live.value)
    if stored is None:
        return None
    is_named = all(type(p.key) is str for group in stored.groups for p in group.parameters)
    if not stored.is_ours and is_named and stored.is_flat == is_flat:
        return None
    conversion = _Conversion(rebuilder, tree.path(index), stored, groups, visit)
    return conversion.flat(live) if is_flat else conversion.nested(live)


class _Conversion:
    def __init__(
        self,
        rebuilder: Rebuilder,
        path: str,
        stored: SavedOptimizer,
        groups: list[list[str]],
        visit: Visit,
    ) -> None:
        self._rebuilder, self._path, self._visit = rebuilder, path, visit
        self._mismatches = rebuilder.mismatches
        live = [NamedParameter([name], 0, ()) for group in groups for name in group]
        found = keys.of_parameters(live, stored.groups, is_ours=False)
        listed = [(group, it) for group in stored.groups for it in group.parameters]
        if not found and [len(it.parameters) for it in stored.groups] == list(map(len, groups)):
            found = {a: b for a, b in zip(live, listed, strict=True) if type(b[1].key) is int}
        self._mismatches.missing.extend(
            f"{path}/state/{n.names[0]}" for n in live if n not in found
        )
        self._mismatches.passed_over.update(stored.state.values())
        self._options = {named.names[0]: group.options for named, (group, _) in found.items()}
        self._state = {named.names[0]: stored.state.get(it.key) for named, (_, it) in found.items()}

    def _item(self, live: LiveNode | None, index: int) -> Any:
        return self._rebuilder.value(index) if live is None else self._visit(live, index)

    def nested(self, live: ContainerNode) -> dict[str, Any]:
        entries = live.children["state"]
        olds = entries.children if isinstance(entries, ContainerNode) else {}
        state = dict(live.value["state"])
        for name, index in self._state.items():
            if index is not None:
                state[name] = self._item(olds.get(name), index)
            elif name in state:
                # It was saved before its first step, and `get_state_dict` has stepped the live one.
                state[name] = {}
        groups = []
        for number, group in enumerate(live.value["param_groups"]):
            options = [self._options[name] for name in group["params"] if name in self._options]
            if not all(same_options(options[0], other) for other in options):
                what = "spans groups with different settings", "is one group"
                self._mismatches.mismatched[f"{self._path}/param_groups/{number}"] = what
            groups.append({**group, **copy.deepcopy(options[0] if options else {})})
        return {**live.value, "state": state, "param_groups": groups}

    def flat(self, live: ContainerNode) -> dict[str, Any]:
        result = dict(live.value)
        given: dict[str, Any] = {}
        for name, index in self._state.items():
            options = copy.deepcopy(self._options[name])
            result |= {f"{FLAT_GROUPS}{name}.{key}": value for key, value in options.items()}
            if index is not None:
                state = dict(self._flat_items(live, FLAT_STATE + name, index))
                result |= state
                given |= state
        lacking = (key for key in live.value if key.startswith(FLAT_STATE) and key not in given)
        self._mismatches.missing.extend(f"{self._path}/{key}" for key in lacking)
        return result

    def _flat_items(self, live: ContainerNode, key: str, index: int) -> Iterator[tuple[str, Any]]:
        """The saved state of one parameter, under dotted keys."""
        tree = self._rebuilder.tree
        if key in live.children or tree.entries[index].type != "dict":
            yield key, self._item(live.children.get(key), index)
            return
        self._rebuilder.take(index)
        for name, child in tree.children(index).items():
            yield from self._flat_items(live, f"{key}.{name!s}", child)
