"""What the nodes hold: each one's listing, and the fast commits that those add up to."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import AbandonedRange
from shardkeep.errors import CorruptCheckpointError, StorageError
from shardkeep.local_tier.node import Node, locked, unlock
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, MissingFileError
from shardkeep.shard_io.read.shard_stream import MANIFEST_FILE
from shardkeep.shard_io.storage.base import StoragePath


class RecordHeader(NamedTuple):
    """What selection needs of a commit record. The record itself grows with the ranks."""

    run: str
    parent: str | None
    abandoned_ranges: Sequence[AbandonedRange]
    world_size: int


class AttemptOnNode(NamedTuple):
    name: str
    header: RecordHeader | None
    """None if the node has no intact record of it."""
    files: Sequence[int]
    """The ranks whose shards are there, and `MANIFEST_FILE`."""


class FastCommit(NamedTuple):
    """An attempt that has a record on some node."""

    header: RecordHeader
    record_holders: Sequence[int]
    nodes_by_file: Sequence[Sequence[int]]
    """The nodes that have each shard, and last those that have the manifest."""

    @property
    def is_whole(self) -> bool:
        return all(self.nodes_by_file)


def _name_of(file: int) -> str:
    return catalog.MANIFEST if file == MANIFEST_FILE else catalog.shard_name(file, 0)


def _files_in(folder: StoragePath) -> list[int]:
    files = (
        MANIFEST_FILE if it == catalog.MANIFEST else catalog.rank_of(it) for it in folder.list()
    )
    return [file for file in files if file is not None]


def list_node(node: Node) -> tuple[dict[str, bytes], list[AttemptOnNode]]:
    """A node's intact records by name, and its attempts. What cannot be read is left out."""
    encoded, attempts = {}, []
    with contextlib.suppress(StorageError):
        for name in map(str, node.attempts()):
            folder, header = node.folder / name, None
            with contextlib.suppress(StorageError):
                commit = catalog.read_commit(folder).commit
                if commit and commit.name == name:
                    encoded[name] = records.encode_commit(commit)
                    ranges = commit.abandoned_ranges or ()
                    header = RecordHeader(commit.run, commit.parent, ranges, len(commit.shards))
                attempts.append(AttemptOnNode(name, header, _files_in(folder)))
    return encoded, attempts


def combine(by_node: Sequence[Sequence[AttemptOnNode]]) -> dict[Attempt, FastCommit]:
    """The fast commits that the nodes' listings add up to, newest first."""
    headers: dict[str, dict[int, RecordHeader]] = defaultdict(dict)
    nodes_by_file: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for node, attempts in enumerate(by_node):
        for it in attempts:
            if it.header:
                headers[it.name][node] = it.header
            for file in it.files:
                nodes_by_file[it.name][file].append(node)
    commits = {}
    for name, header_by_node in headers.items():
        attempt, header = catalog.parse_attempt(name), next(iter(header_by_node.values()))
        assert attempt is not None
        files = (*range(header.world_size), MANIFEST_FILE)
        by_file = [nodes_by_file[name][file] for file in files]
        commits[attempt] = FastCommit(header, list(header_by_node), by_file)
    return dict(sorted(commits.items(), reverse=True))


class OpenFiles:
    """A node's files of one attempt, held open so that an earlier job cannot take them away."""

    def __init__(self, folder: StoragePath, files: Sequence[int]) -> None:
        self._paths: Mapping[int, StoragePath] = {file: folder / _name_of(file) for file in files}
        self._open: dict[int, int] = {}
        for file, path in self._paths.items():
            with contextlib.suppress(StorageError):
                if (descriptor := locked(path, is_shared=True)) is not None:
                    self._open[file] = descriptor

    def read(self, file: int, buffer: memoryview, offset: int) -> None:
        path, descriptor = self._paths[file], self._open.get(file)
        if descriptor is None:
            raise MissingFileError(f"{path} is missing, or cannot be opened.")
        count = path.call("read", lambda: os.preadv(descriptor, [buffer], offset), idempotent=True)
        if count < len(buffer):
            raise CorruptCheckpointError(f"{path} is truncated.")

    def close(self) -> None:
        while self._open:
            unlock(self._open.popitem()[1])
