"""Names from outside the live state, with the wrappers of a module taken out of them."""

from __future__ import annotations

from shardkeep.common.torch_private import WRAPPER_ATTRIBUTES


def without_wrappers(key: str) -> str:
    """A guess at a name from elsewhere, where there is no module to say what was a wrapper."""
    *path, last = key.split(".")
    path = [name for name in path if name not in WRAPPER_ATTRIBUTES]
    while path[:1] == ["module"]:
        del path[0]
    return ".".join([*path, last])
