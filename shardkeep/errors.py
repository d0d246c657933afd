"""What Shardkeep raises, and how it warns."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable

log = logging.getLogger("shardkeep")


class CheckpointError(Exception):
    """Base of every error that Shardkeep raises."""


class UsageError(CheckpointError, ValueError):
    """An argument or a sequence of calls cannot work."""


class UnsupportedStateError(CheckpointError, TypeError):
    """The state holds something that cannot be stored exactly."""


class StateMismatchError(CheckpointError, ValueError):
    """The state does not fit the checkpoint, or the ranks' states do not fit each other."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The source holds no checkpoint, or none of the step that was asked for."""


class CorruptCheckpointError(CheckpointError):
    """Stored bytes are missing, or are not the ones that were written."""


class NewerFormatError(CheckpointError):
    """An intact checkpoint was written by a later release, in a format that this one lacks."""


class StorageError(CheckpointError, OSError):
    """The storage refused or failed. That says nothing about the checkpoints on it."""


class RankLostError(CheckpointError, TimeoutError):
    """A rank died, stalled or never made the call. The Checkpointer cannot be used again."""


class SupersededError(CheckpointError):
    """A job that opened later now writes to this root, so this one must stop."""


class OutcomeUnknownError(CheckpointError):
    """The save may or may not have committed. Nothing was deleted."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but not everything is as it was saved or asked for."""


def warn(message: str) -> None:
    """Warn the caller, and the log too where the program keeps one."""
    if log.hasHandlers():
        log.warning("%s", message)
    warnings.warn(message, CheckpointWarning, stacklevel=2)


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names for a message, and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
