"""Stores the configs of a library's model beside its weights, so that an export needs no model.

An integration supplies them as JSON, through `Handler.configs`. They are items of the state dict's
`detail` in the manifest, so a restore does not see them.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardkeep.common.schema import Manifest, path_of
from shardkeep.errors import CorruptCheckpointError
from shardkeep.state import handlers
from shardkeep.state.modules import ModuleState
from shardkeep.state.values.containers import CONFIGS


def detail_of(module: ModuleState) -> list[tuple[str, bytes]]:
    """An item for the module, or else for each outermost submodule that has configs."""
    one_of_each_type = {type(it): it for _, it in module.submodules}
    getters = {kind: handlers.of(it).configs for kind, it in one_of_each_type.items()}
    found: dict[str, bytes] = {}
    for prefix, inner in module.submodules if any(getters.values()) else ():
        getter = getters[type(inner)]
        if getter and not prefix.startswith(tuple(found)):
            found[prefix] = getter(inner).encode()
    return [(CONFIGS + prefix, text) for prefix, text in found.items()]


class StoredModel(NamedTuple):
    configs: dict[str, Any] | None
    detail: tuple[Any, ...]
    """That of the entry which holds the model's tensors."""


def stored_at(manifest: Manifest, path: str | None) -> StoredModel:
    """What is stored of the model at a path such as "model" or "model/backbone"."""
    for index, entry in enumerate(manifest.entries):
        for key, text in entry.detail if entry.type == "OrderedDict" else ():
            if not str(key).startswith(CONFIGS):
                continue
            submodule = key.removeprefix(CONFIGS).removesuffix(".")
            if f"{path_of(manifest.entries, index)}/{submodule}".removesuffix("/") == path:
                try:
                    return StoredModel(dict(json.loads(text)), entry.detail)
                except (ValueError, TypeError, RecursionError) as error:
                    raise CorruptCheckpointError(f"The configs of {path} are no JSON.") from error
    return StoredModel(None, ())


def differences(first: tuple[Any, ...], second: tuple[Any, ...]) -> list[str]:
    """The settings that two entries' details both store, with different values."""
    one, two = ({k: v for k, v in it if str(k).startswith(CONFIGS)} for it in (first, second))
    found: set[str] = set()
    for key in one.keys() & two.keys():
        found.update(_different_keys(json.loads(one[key]), json.loads(two[key])))
    return sorted(found)


def _different_keys(one: dict[str, Any], two: dict[str, Any]) -> Iterator[str]:
    for key in one.keys() & two.keys():
        if isinstance(one[key], dict) and isinstance(two[key], dict):
            yield from _different_keys(one[key], two[key])
        elif repr(one[key]) != repr(two[key]):
            yield key
