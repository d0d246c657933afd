"""`follow`: a line for each checkpoint, and a command that runs while it is held."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator

from shardkeep.cli import terminal
from shardkeep.common.schema import Checkpoint
from shardkeep.errors import UsageError


def show_and_run(checkpoints: Iterator[Checkpoint], command: list[str], *, as_json: bool) -> int:
    """The exit status: that of the first command to fail, which ends the following."""
    for checkpoint in checkpoints:
        facts = {"step": checkpoint.step, "path": checkpoint.path, "pinned": checkpoint.pinned}
        terminal.say(json.dumps(facts) if as_json else checkpoint.path)
        sys.stdout.flush()
        try:
            status = subprocess.call([*command, checkpoint.path]) if command else 0
        except OSError as error:
            raise UsageError(f"Cannot run {command[0]}: {error.strerror}.") from error
        if status:
            terminal.complain("error", f"{command[0]} failed on step {checkpoint.step}.")
            return status if status > 0 else 128 - status
    return 0
