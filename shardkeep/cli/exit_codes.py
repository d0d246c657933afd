"""The command's exit statuses, which `docs/cli.md` documents."""

from __future__ import annotations

from shardkeep import errors

DIFFERENT = SLOW = 1
INTERNAL_ERROR = 70
"""For an unexpected exception. Python's own status for one is 1, which here means "different"."""
PIPE_CLOSED = 141
"""What a shell reports for a program that SIGPIPE has ended."""

_BY_ERROR = {
    errors.UsageError: 2,
    errors.CheckpointNotFoundError: 3,
    errors.CorruptCheckpointError: 4,
    errors.StorageError: 5,
    errors.CheckpointError: 6,
}


def of_error(error_type: type[Exception]) -> int:
    return next(code for base, code in _BY_ERROR.items() if issubclass(error_type, base))
