"""Reading in one process, with no ranks: load, export, verify and list."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardkeep import boxes, sources
from shardkeep.errors import CorruptCheckpointError, some, warn
from shardkeep.schema import Checkpoint, Read, Stored
from shardkeep.shard_io import buffers, catalog, formats
from shardkeep.shard_io.formats import trees
from shardkeep.shard_io.paths import PathLike, locate
from shardkeep.shard_io.shard_reader import check_files
from shardkeep.shard_io.storage import Place
from shardkeep.sources import Opened
from shardkeep.state.saved import plain_tree

T = TypeVar("T")


def with_source(place: Place, step: int | None, use: Callable[[Opened], T]) -> T:
    """Call `use` on the newest checkpoint; again on another, if a live job deletes that one."""
    while found := catalog.candidates(place, step):
        newest = found[0]
        try:
            commit = newest.intact_commit()
            check_files(newest.place, commit)
            with contextlib.closing(sources.open_checkpoint(newest.place, commit)) as opened:
                return use(opened)
        except CorruptCheckpointError as error:
            if not catalog.look(newest.place).committed:
                continue
            older = some(listed.place for listed in found[1:])
            hint = f" Older checkpoints, newest first: {older}." if older else ""
            raise CorruptCheckpointError(f"{error}{hint}") from error
    with contextlib.closing(sources.open_foreign(place, step)) as opened:
        return use(opened)


def _tree(opened: Opened, only: str | None) -> Any:
    tree, warnings = plain_tree(opened.source, None if only is None else [only])
    for message in warnings:
        warn(message)
    return tree if only is None else tree[only]


def load(
    source: PathLike,
    *,
    step: int | None = None,
    only: str | None = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Any:
    """Read a checkpoint into a plain dict of whole CPU tensors, as `export` would write it."""

    def read(opened: Opened) -> Any:
        made: dict[Stored, torch.Tensor] = {}

        def allocate(leaf: Any) -> Any:
            if isinstance(leaf, Stored) and leaf not in made:
                dtype = buffers.dtype_of(leaf.dtype)
                made[leaf] = torch.empty(leaf.shape, dtype=dtype, device="cpu")
            return made[leaf] if isinstance(leaf, Stored) else leaf

        tree = trees.mapped(_tree(opened, only), allocate)
        opened.source.fill([Read(s.handle, boxes.whole(s.shape), t) for s, t in made.items()])
        return tree

    return with_source(locate(source, storage_options, filesystem), step, read)


def export(
    source: PathLike,
    destination: PathLike,
    *,
    step: int | None = None,
    only: str | None = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> None:
    """Write a checkpoint as one file that stock `torch.load` opens."""
    target = locate(destination, storage_options, filesystem)

    def write(opened: Opened) -> None:
        tree, metadata = _tree(opened, only), opened.checkpoint.metadata
        formats.write(tree, opened.source.fill, target, metadata=metadata)

    with_source(locate(source, storage_options, filesystem), step, write)


def verify(
    source: PathLike, *, storage_options: dict[str, Any] | None = None, filesystem: Any = None
) -> Checkpoint:
    """Read every byte of a checkpoint, and raise `CorruptCheckpointError` on any damage."""

    def check(opened: Opened) -> Checkpoint:
        opened.verify(None)
        return opened.checkpoint

    return with_source(locate(source, storage_options, filesystem), None, check)


def checkpoints(
    root: PathLike, *, storage_options: dict[str, Any] | None = None, filesystem: Any = None
) -> list[Checkpoint]:
    """The checkpoints in a root, oldest commit first. One whose record is damaged is a warning."""
    found = catalog.survey(locate(root, storage_options, filesystem))
    for listed in found:
        if listed.damage:
            warn(str(listed.damage))
    return [catalog.describe(listed.place, listed.commit) for listed in found if listed.commit]
