"""All that the adapters in `launch/` may use of the core, beyond its public names."""

from __future__ import annotations

from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.common import devices, signals
from shardkeep.common.deadline import DEFAULT_TIMEOUT, Deadline
from shardkeep.common.records import checked_metadata
from shardkeep.coordinator.comm.channel import Channel, join
from shardkeep.coordinator.comm.messages import Round
from shardkeep.formats.torch_file import writer as torch_writer
from shardkeep.formats.trees import format_path, leaves, map_leaves
from shardkeep.launch._core.entries import Entries, entries_of
from shardkeep.launch._core.replacing import (
    export_over,
    forget_listings,
    publish,
    remove_dcp,
    remove_if_uncommitted,
    remove_root,
    temp_path_for,
)
from shardkeep.restoring import restore
from shardkeep.restoring.select import RootCandidates
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state.names import without_wrappers

__all__ = [
    "DEFAULT_TIMEOUT",
    "Channel",
    "Entries",
    "Round",
    "checked_metadata",
    "entries_of",
    "export_over",
    "forget_listings",
    "format_path",
    "is_broken",
    "kind_of",
    "leaves",
    "load_with_types",
    "map_leaves",
    "name_launch",
    "publish",
    "remove",
    "remove_dcp",
    "remove_if_uncommitted",
    "remove_root",
    "side_channel",
    "temp_path_for",
    "without_wrappers",
    "world_size",
    "write_torch_file",
]


def world_size(checkpointer: Checkpointer) -> int:
    return checkpointer._session.channel.size


def is_broken(checkpointer: Checkpointer) -> bool:
    """Whether a rank has been lost, so that no collective call can succeed."""
    return bool(checkpointer._session.channel.broken)


def name_launch(checkpointer: Checkpointer, name: str) -> None:
    """Say that an earlier job which gave the same name is one that this job restarts."""
    if coordinator := checkpointer._session.coordinator:
        coordinator.launch = coordinator.launch.with_id(name)


def side_channel(checkpointer: Checkpointer) -> Channel:
    """Collective: another channel between the same ranks, which may outlive the Checkpointer."""
    session = checkpointer._session
    return session.channel.open_side_channel(Deadline(session.root.deadline.timeout))


def kind_of(
    path: PathLike, storage_options: Any = None, *, follow_link: bool = False
) -> str | None:
    """Either "folder" or "file", or None if nothing is there. A link not followed is a file."""
    location = locate(path, storage_options)
    try:
        is_folder = location.stat().is_folder
    except FileNotFoundError:
        return None
    return "folder" if is_folder and (follow_link or not location.is_link()) else "file"


def remove(path: PathLike) -> None:
    """Remove a file, a link, or what Shardkeep or DCP wrote in a folder. No name is a pattern."""
    if kind_of(path) == "folder":
        remove_dcp(path)
        remove_root(path)
    else:
        locate(path).remove()


def load_with_types(source: PathLike, moves: devices.Moves, *, without: str) -> dict[Any, Any]:
    """`load`, but with each value as it was saved instead of a plain equivalent."""
    location = locate(source)
    keys = [key for key in entries_of(source).keys if key != without]
    state, channel = dict.fromkeys(keys), join(None, False, location.deadline)
    options = restore.RestoreOptions(takes_foreign=True, moves=moves)
    with signals.deferred():
        restore.restore(channel, RootCandidates(channel, location, None), state, options)
    return state


def write_torch_file(
    tree: Any, path: PathLike, storage_options: Any, metadata: dict[str, Any]
) -> None:
    """Write what `torch.save` would, whole or not at all. A link at `path` is itself replaced."""
    location = locate(path, storage_options)
    location.follows_link = False
    torch_writer.write(tree, lambda reads: None, location, metadata=metadata)
