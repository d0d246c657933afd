"""Distributed PyTorch checkpoints that are whole or absent, exact or loud."""

import importlib
from typing import TYPE_CHECKING, Any

from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.schema import Checkpoint
from shardkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    NewerFormatError,
    OutcomeUnknownError,
    RankLostError,
    StateChangedError,
    StateMismatchError,
    StorageError,
    SupersededError,
    UnsupportedStateError,
    UsageError,
)

if TYPE_CHECKING:
    from shardkeep.checkpointer import Checkpointer
    from shardkeep.data.loader import ElasticDataLoader
    from shardkeep.offline.browsing import open as open
    from shardkeep.offline.copying import copy
    from shardkeep.offline.exporting import export
    from shardkeep.offline.loading import checkpoints, load, verify
    from shardkeep.offline.pins import follow, pin, unpin
    from shardkeep.offline.removal import remove, thin
    from shardkeep.one_shot import restore, save
    from shardkeep.restoring.averaging import average
    from shardkeep.state.markers import RNG, PerRank, Sharded, Stages, Trainable

# `open` is not listed, so that `import *` does not hide the built-in one.
__all__ = [
    "RNG",
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFoundError",
    "CheckpointWarning",
    "Checkpointer",
    "CorruptCheckpointError",
    "ElasticDataLoader",
    "NewerFormatError",
    "OutcomeUnknownError",
    "PerRank",
    "RankLostError",
    "Sharded",
    "Stages",
    "StateChangedError",
    "StateMismatchError",
    "StorageError",
    "SupersededError",
    "Trainable",
    "UnsupportedStateError",
    "UsageError",
    "average",
    "checkpoints",
    "copy",
    "export",
    "follow",
    "load",
    "pin",
    "remove",
    "restore",
    "save",
    "thin",
    "unpin",
    "verify",
]

# Most of these import torch, which the command line seldom needs, so they load on first use.
_HOMES = {
    "Checkpointer": "checkpointer",
    "ElasticDataLoader": "data.loader",
    **dict.fromkeys(["restore", "save"], "one_shot"),
    **dict.fromkeys(["checkpoints", "load", "verify"], "offline.loading"),
    "open": "offline.browsing",
    "average": "restoring.averaging",
    "copy": "offline.copying",
    "export": "offline.exporting",
    **dict.fromkeys(["follow", "pin", "unpin"], "offline.pins"),
    **dict.fromkeys(["remove", "thin"], "offline.removal"),
    **dict.fromkeys(["RNG", "PerRank", "Sharded", "Stages", "Trainable"], "state.markers"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkeep' has no attribute {name!r}")
    with gc_paused():  # A full collection walks all of torch, and takes as long as our imports.
        return getattr(importlib.import_module(f"shardkeep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "open"]
