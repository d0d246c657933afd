"""Warnings from work that runs behind training."""

from __future__ import annotations

from shardkeep.errors import CheckpointWarning, log, warn


def warn_or_log(message: str) -> None:
    """Warn. If a filter makes that an error, log it, since this thread has no caller to stop."""
    try:
        warn(message)
    except CheckpointWarning:
        if not log.hasHandlers():
            log.warning("%s", message)
