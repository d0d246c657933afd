"""Restores the entries that are flagged `TEXT_KEYS`.

Their keys were stored as text, and their empty dicts were dropped. The live state supplies both.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from shardkeep.state.live import ContainerNode, LiveNode, ObjectNode, PerRankNode, ValueNode
from shardkeep.state.values import containers

_INT = re.compile(r"0|-?[1-9][0-9]{0,17}")


def is_dropped(value: Any) -> bool:
    """Whether the value consists of empty dicts alone, so that nothing was stored for it."""
    if isinstance(value, dict):
        return all(map(is_dropped, value.values()))
    return type(value) is list and bool(value) and all(map(is_dropped, value))


def has_no_leaf(live: LiveNode) -> bool:
    while isinstance(live, ObjectNode | PerRankNode):
        live = live.inner
    return isinstance(live, ValueNode | ContainerNode) and is_dropped(live.value)


def speller(live_keys: Iterable[Any], *, counts: bool = False) -> Callable[[Any], Any]:
    """A function from a saved key to the live one.

    A key that the live dict lacks becomes an int if all the live keys are ints.
    """
    known = {str(key): key for key in live_keys}
    numbers = all(type(key) is int for key in known.values()) and bool(known or counts)

    def spell(key: Any) -> Any:
        if key in known:
            return known[key]
        return int(key) if numbers and type(key) is str and _INT.fullmatch(key) else key

    return spell


def like(new: Any, old: Any) -> Any:
    """The saved value, with the keys, the kinds of dict and the empty dicts of the live one."""
    if type(new) is list and type(old) is list:
        dropped = old[len(new) :] if all(map(is_dropped, old[len(new) :])) else []
        return [*map(like, new, old), *new[len(old) :], *copy.deepcopy(dropped)]
    if type(new) is not dict or not isinstance(old, dict):
        return new
    spell = speller(old, counts=isinstance(old, Counter))
    items = {spell(key): like(item, old.get(spell(key))) for key, item in new.items()}
    items |= {k: copy.deepcopy(it) for k, it in old.items() if k not in items and is_dropped(it)}
    containers.replace_content(made := copy.copy(old), items)
    return made
