"""`follow`: print each checkpoint, and run a command on it while a lease protects it."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator

from shardkeep.cli import terminal
from shardkeep.common.schema import Checkpoint
from shardkeep.errors import UsageError


def show_and_run(checkpoints: Iterator[Checkpoint], command: list[str], *, as_json: bool) -> int:
    """Stop at the first command that fails, and return its exit status. Otherwise return 0."""
    for checkpoint in checkpoints:
        fields = {"step": checkpoint.step, "path": checkpoint.path, "pinned": checkpoint.pinned}
        if as_json:
            terminal.print_json(fields, indent=None)
        else:
            terminal.print_line(fields["path"])
        sys.stdout.flush()
        try:
            status = subprocess.call([*command, checkpoint.path]) if command else 0
        except OSError as error:
            raise UsageError(f"Cannot run {command[0]}: {error.strerror}.") from error
        if status:
            terminal.print_error("error", f"{command[0]} failed on step {checkpoint.step}.")
            return status if status > 0 else 128 - status
    return 0
