"""Reads a folder with one `torch.save` for each rank and item, as of verl or torch_checkpointing.

The ranks' trees are merged into one. The shards of a DTensor are joined, equal copies become one,
and whatever differs between the ranks becomes a list with an item for each.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from shardkeep.common import boxes
from shardkeep.common.placeholders import Refused, StoredTensor, Tagged
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedStateError,
    UsageError,
    some,
    warn,
)
from shardkeep.formats import limits, trees
from shardkeep.formats.contents import Contents
from shardkeep.formats.files import COPY_AGAIN, FileSet, StoredBox, parsing
from shardkeep.formats.folders import views
from shardkeep.formats.folders.folder import Folder
from shardkeep.formats.unpickling import costs, dtensors
from shardkeep.formats.unpickling.dtensors import DTensorShard
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state import shards

FORMAT = "torch files by rank"
_NAME = re.compile(
    r"(?P<stem>rank[-_]?|(?P<item>.+?)(_world_size_(?P<size>[0-9]{1,9}))?[-_](rank[-_]?)?)"
    r"(?P<rank>0|[1-9][0-9]{0,8})(?P<suffix>\.(pt|pth|bin))"
)
_TORCH_CHECKPOINTING_FILE = "metadata.pkl"
_VERL_ENTRIES = {"optim": "optimizer", "lr_scheduler": "scheduler"}


def recognizes(folder: Folder) -> bool:
    return any(map(_NAME.fullmatch, folder.names))


def require_whole(contents: Contents, location: StoragePath) -> None:
    """Refuse a file that is one rank's piece of such a folder."""
    for path, leaf in trees.leaves(contents.tree) if dtensors.NAME in contents.simplified else ():
        if _shard(leaf):
            raise UnsupportedStateError(
                f"{location} holds only one rank's shard of {trees.format_path(path)}, a DTensor. "
                "Name the folder that has every rank's file, as in model_0.pt and model_1.pt."
            )


def read(folder: Folder) -> Contents:
    found = [match for match in map(_NAME.fullmatch, folder.names) if match]
    items: dict[str, re.Match[str]] = {}
    for match in found:
        first = items.setdefault(match["item"] or "", match)
        if first.group("stem", "suffix") != match.group("stem", "suffix"):
            raise UsageError(
                f"{folder} holds {first[0]} and {match[0]}, which are of different saves. Move "
                "one save's files to another folder."
            )
    _require_ranks(folder, found, [it[0] for it in items.values()])
    size = max(max(int(it["rank"]) + 1, int(it["size"] or 0)) for it in found)
    tree = {item: read_item(folder, it["stem"], it["suffix"], size) for item, it in items.items()}
    if any(it["size"] for it in found):  # verl keeps a scheduler and generators in `extra_state`.
        if isinstance(tree.get("extra_state"), dict):
            extra = tree.pop("extra_state")
            tree |= {key: value for key, value in extra.items() if key not in tree}
        tree = {_VERL_ENTRIES.get(key, key): value for key, value in tree.items()}
    return folder.contents(FORMAT, tree[""] if tree.keys() == {""} else tree)


def _require_ranks(folder: Folder, found: list[re.Match[str]], samples: list[str]) -> None:
    """Raise unless something shows that the numbers are ranks. They could be epochs."""
    if _TORCH_CHECKPOINTING_FILE in folder.names or all(map(_says_rank, found)):
        return
    if all(it["rank"] == "0" for it in found):
        return
    for name in samples:
        if any(_shard(leaf) for _, leaf in trees.leaves(folder.read([name])[0])):
            return
    raise CheckpointNotFoundError(
        f"{folder} holds {some(it[0] for it in found)}, and none has a rank's shard of a tensor. "
        "Name one file."
    )


def _says_rank(name: re.Match[str]) -> bool:
    """`model_rank_1.pt` does, and `reranker_1.pt` does not."""
    return "rank" in name["stem"].removeprefix(name["item"] or "")


def read_item(folder: Folder, stem: str, suffix: str, size: int) -> Any:
    """Merge the files `{stem}{rank}{suffix}` of a job that had at least `size` ranks."""
    by_rank = folder.read(names_of_ranks(folder, stem, suffix, size))
    held = (_shard(leaf) for tree in by_rank for _, leaf in trees.leaves(tree))
    names_of_ranks(folder, stem, suffix, max((it.world_size for it in held if it), default=0))
    merger = _Merger(folder.files)
    with parsing(folder.location):
        tree = merger.merge(by_rank, ())
        costs.charge_tree(tree, folder.files.budget)
    if merger.taken_from_first:
        warn(
            f"{some(merger.taken_from_first)} differed between the ranks that saved "
            f"{folder.location / stem}*{suffix}. The first rank's values are read."
        )
    return tree


def names_of_ranks(folder: Folder, stem: str, suffix: str, size: int) -> list[str]:
    """The name of each rank's file. It is an error if one is missing."""
    for rank in range(size):
        if (name := f"{stem}{rank}{suffix}") not in folder.names:
            raise CorruptCheckpointError(
                f"{folder.location / name} is missing, and {size} ranks saved this checkpoint. If "
                f"each node wrote to its own disk, gather their files in one folder. {COPY_AGAIN}"
            )
    return [f"{stem}{rank}{suffix}" for rank in range(size)]


def _shard(value: Any) -> DTensorShard | None:
    return value.shard if type(value) is Refused else None


def identity(leaf: Any) -> Hashable:
    """Equal for equal leaves. For a tensor it has the zip's CRC, so that no data is read."""
    if type(leaf) is StoredTensor:
        extent, skip, strides = leaf.handle[0].locate()
        content = extent if extent.crc is None else (extent.crc, extent.stop - extent.start)
        return leaf.dtype, leaf.shape, leaf.nbytes and (content, skip, strides)
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.tobytes()
    if isinstance(leaf, set | frozenset):
        return frozenset(leaf)
    return leaf if type(leaf) is int or _shard(leaf) else repr(leaf)


def _are_equal(values: Sequence[Any]) -> bool:
    if len(values) == 1:
        return True
    identities = ([(path, identity(leaf)) for path, leaf in trees.leaves(it)] for it in values)
    first = next(identities)
    return all(other == first for other in identities)


class _Merger:
    def __init__(self, files: FileSet) -> None:
        self.taken_from_first: list[str] = []
        self._files = files
        self._joined: dict[tuple[int, ...], StoredTensor | Refused] = {}
        """By the `id` of each rank's local tensor, so that tied DTensors stay tied."""
        self._differences = 0

    def merge(self, values: Sequence[Any], path: trees.Path, *, is_buffer: bool = False) -> Any:
        """One value for those that the ranks have at a path."""
        first = values[0]
        if any(map(_shard, values)):
            return self._tensor(values)
        if all(isinstance(it, dict) and type(it) is type(first) for it in values):
            return self._dict(values, path)
        if _are_equal(values):
            return first
        if all(type(it) in (list, tuple) and len(it) == len(first) for it in values) and any(
            _shard(leaf) for _, leaf in trees.leaves(first)
        ):
            columns = enumerate(zip(*values, strict=True))
            return type(first)(self.merge(column, (*path, at)) for at, column in columns)
        if is_buffer and path[-1] == "step":  # An optimizer's counter is the same on all ranks.
            raise CorruptCheckpointError(
                f"The files in {self._files.location} are of different saves: "
                f"{trees.format_path(path)} differs between the ranks. {COPY_AGAIN}"
            )
        if is_buffer and len({(it.dtype, it.shape) for it in values}) == 1:
            self.taken_from_first.append(trees.format_path(path))
            return first
        self._differences += 1
        return list(values)

    def _dict(self, values: Sequence[dict[Any, Any]], path: trees.Path) -> Any:
        by_key: dict[Any, list[Any]] = {}
        hard_keys = {repr(k): k for value in values for k in value if costs.may_collide(k)}
        self._files.budget.spend(limits.STEPS, len(values) * costs.collisions(hard_keys.values()))
        for value in values:  # Pipeline stages have different keys.
            for key, item in value.items():
                by_key.setdefault(key, []).append(item)
        # Beside DTensors, as in a sharded model's state dict, a plain tensor is no one's shard.
        has_shards = any(_shard(it) for column in by_key.values() for it in column)
        before = self._differences
        items = []
        for key, column in by_key.items():
            is_buffer = has_shards and all(type(it) is StoredTensor for it in column)
            items.append((key, self.merge(column, (*path, key), is_buffer=is_buffer)))
        if self._differences > before and type(values[0]) is Tagged:
            return list(values)
        if self._differences > before and by_key.keys() >= {"state", "param_groups"}:
            return Refused("an optimizer whose ranks' states differ, as under FSDP1 or a pipeline")
        return trees.rebuilt(values[0], items)

    def _tensor(self, values: Sequence[Any]) -> StoredTensor | Refused:
        """Join the shards of a DTensor. If it is short, one rank may have all of it."""
        held = [shard for shard in map(_shard, values) if shard]
        whole = [it for it in values if not _shard(it)]
        if whole:
            is_only = type(whole[0]) is StoredTensor and not any(it.local.nbytes for it in held)
            return whole[0] if is_only and _are_equal(whole) else _DISAGREEING
        key = tuple(id(it.local) for it in held)
        if key not in self._joined:
            self._joined[key] = self._join([it for it in held if it.cuts is not None])
        return self._joined[key]

    def _join(self, held: list[DTensorShard]) -> StoredTensor | Refused:
        layouts = {(it.local.dtype, it.shape, *(cut[:2] for cut in it.cuts or ())) for it in held}
        if len(layouts) != 1:
            return _DISAGREEING
        copies: dict[Any, list[StoredTensor]] = {}
        for shard in held:
            copies.setdefault(shard.cuts, []).append(shard.local)
        if not all(map(_are_equal, copies.values())):
            return _DISAGREEING
        shape, budget = held[0].shape, self._files.budget
        counts = [max(cut.coordinate for cut in along) + 1 for along in zip(*copies, strict=True)]
        cost = math.prod(cut.split_factor for cut in held[0].cuts or ()) ** 2
        budget.check(limits.CUTS, len(counts))
        budget.spend(limits.STEPS, len(copies) * cost << len(counts))
        stored: list[StoredBox] = []
        for cuts, (local, *_) in copies.items():
            ranges = [[(0, n)] for n in shape]
            for (dim, factor, coordinate), count in zip(cuts, counts, strict=True):
                ranges[dim] = shards.shard_ranges(ranges[dim], count, coordinate, factor)
            size = tuple(sum(n for _, n in row) for row in ranges)
            if size != local.shape and (local.nbytes or 0 not in size):
                return _INCOMPLETE
            stored += (views.part_of(local, at.offset, box) for box, at in shards.boxes_in(ranges))
        if not boxes.tiles([it.box for it in stored], shape):
            return _INCOMPLETE
        return StoredTensor(held[0].local.dtype, shape, stored)


_DISAGREEING = Refused("a DTensor whose replicas differ, or that is another one on each stage")
_INCOMPLETE = Refused("a DTensor whose shards do not add up to it")
