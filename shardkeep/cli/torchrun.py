"""The process group of a subcommand that torchrun has started on several ranks."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator

import torch.distributed as dist

from shardkeep.errors import UsageError


def rank() -> int | None:
    """This process's rank, if torchrun has started it as one of several.

    An `export` that a training script starts inherits the script's variables, and must stay alone.
    torchrun's own children can be told apart, because each one leads a session.
    """
    if _world_size() > 1 and os.getsid(0) == os.getpid():
        return int(os.environ.get("RANK") or 0)
    return None


def _world_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


@contextlib.contextmanager
def process_group(timeout: float) -> Iterator[None]:
    """Make the default group for the block, unless this process is alone or has one."""
    if _world_size() == 1 or dist.is_initialized():
        yield
        return
    try:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise UsageError(
            f"The ranks cannot reach each other: {error} Start all of them with torchrun, and if a "
            "host has several networks, name one in GLOO_SOCKET_IFNAME."
        ) from error
    try:
        yield
    finally:
        dist.destroy_process_group()
