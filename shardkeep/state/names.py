"""Removes the wrappers of a module from a saved key."""

from __future__ import annotations

from shardkeep.common.lazy import torch_private


def without_wrappers(key: str) -> str:
    """Drop the attributes that wrappers use, and any leading `module.`.

    There is no live module here to tell DDP's `module` from a submodule of that name, so a restore
    tries the key as it is first.
    """
    *path, last = key.split(".")
    path = [name for name in path if name not in torch_private.WRAPPER_ATTRIBUTES]
    while path[:1] == ["module"]:
        del path[0]
    return ".".join([*path, last])
