"""`doctor`: whether the process that hosts the c10d Store may open enough file descriptors."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import UsageError

if sys.platform == "linux":
    import resource

_FOR_A_CHECKPOINTER = 3
_FOR_A_RANK = _FOR_A_CHECKPOINTER + 3
"""With room for its process groups. `doctor` uses as many, since it has a channel of its own."""
_LISTENING = "0A"


class StoreHost(NamedTuple):
    host: str
    pid: int
    limit: int
    in_use: int


_FIND = Round[StoreHost | None, StoreHost | None]("descriptors")


def check(channel: Channel) -> StoreHost | None:
    """Collective. Returns None if neither a rank nor its launcher hosts the Store, on Linux."""
    with channel.round(_FIND) as finding:
        if reports := finding.gather(_own_store(channel)):
            finding.broadcast(next(filter(None, reports), None))
    if (found := finding.answer) is None:
        return None
    if found.limit < (needed := found.in_use + _FOR_A_CHECKPOINTER * channel.size):
        raise UsageError(
            f"The c10d Store's process ({found.pid} on {found.host}) may open {found.limit:,} "
            f"files, and {channel.size:,} ranks need {needed:,}. Raise `ulimit -n` on that host, "
            "in the shell that starts torchrun."
        )
    return found


def describe(found: dict[str, Any] | None) -> str:
    if found is None:
        return "no rank or launcher hosts it, so its limit of file descriptors was not checked"
    most = found["limit"] // _FOR_A_RANK
    return (
        f"{found['limit']:,} file descriptors on {found['host']}, enough for about {most:,} ranks"
    )


def _own_store(channel: Channel) -> StoreHost | None:
    """If this process or its parent, as torchrun's agent is, listens on the Store's port."""
    if sys.platform != "linux" or not (channel.endpoint and channel.endpoint.client.address):
        return None
    _, port = channel.endpoint.client.address
    tables = filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6")))
    rows = (line.split() for table in tables for line in table.read_text().splitlines())
    sockets = {
        f"socket:[{row[9]}]"
        for row in rows
        if row[1].endswith(f":{port:04X}") and row[3] == _LISTENING
    }
    for pid in (os.getpid(), os.getppid()) if sockets else ():
        with contextlib.suppress(OSError):  # The parent may be another user's.
            if sockets.intersection(opened := _open_files(pid)):
                limit, _ = resource.prlimit(pid, resource.RLIMIT_NOFILE)
                return StoreHost(channel.host, pid, limit, len(opened))
    return None


def _open_files(pid: int) -> list[str]:
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets
