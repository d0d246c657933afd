"""Converts OmegaConf configs, which Hydra uses, to plain data that opens without either package."""

from __future__ import annotations

import sys
from typing import Any

from shardkeep.launch import _core

TYPE_KEYS = ("hparams_type", "datamodule_hparams_type")
"""The entries in which Lightning stores the class of hyperparameters that are a config."""


def with_plain_configs(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if not (omegaconf := sys.modules.get("omegaconf")):
        return checkpoint

    def plain(value: Any) -> Any:
        return _plain(value, omegaconf)

    result = dict(checkpoint)
    for key, entry in checkpoint.items():
        if key in TYPE_KEYS and isinstance(entry, type):
            result[key] = entry.__name__  # Given a name, Lightning builds an `AttributeDict`.
        elif any(isinstance(leaf, omegaconf.Container) for _, leaf in _core.leaves(entry)):
            result[key] = _core.map_leaves(entry, plain)
    return result


def _plain(value: Any, omegaconf: Any) -> Any:
    """Interpolations are resolved, since they may refer to parts of a config that are not saved."""
    if not isinstance(value, omegaconf.Container):
        return value
    written = omegaconf.OmegaConf.to_container(value)
    for key in range(len(written)) if isinstance(written, list) else list(written or ()):
        try:
            written[key] = _plain(value[key], omegaconf)
        except omegaconf.errors.OmegaConfBaseException:
            continue  # A missing value, or one that cannot be resolved here, stays as written.
    return written
