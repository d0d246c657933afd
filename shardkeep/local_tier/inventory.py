"""What the nodes hold: each one's report, and the fast commits that the reports add up to."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import AbandonedRange
from shardkeep.errors import CorruptCheckpointError, StorageError
from shardkeep.local_tier.node import Node, locked, unlock
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, MissingFileError
from shardkeep.shard_io.read.shard_stream import MANIFEST_FILE
from shardkeep.shard_io.storage.base import StoragePath


class CommitSummary(NamedTuple):
    """What the choice needs of a commit record. The record itself grows with the ranks."""

    run: str
    parent: str | None
    abandoned_ranges: Sequence[AbandonedRange]
    world_size: int


class Found(NamedTuple):
    """An attempt that has a record on some node."""

    gist: CommitSummary
    tellers: Sequence[int]
    """The nodes that have its record."""
    holders: Sequence[Sequence[int]]
    """The nodes that have each shard, and last those that have the manifest."""

    @property
    def is_whole(self) -> bool:
        return all(self.holders)


def _name_of(file: int) -> str:
    return catalog.MANIFEST if file == MANIFEST_FILE else catalog.shard_name(file, 0)


def _files_in(folder: StoragePath) -> list[int]:
    files = (
        MANIFEST_FILE if it == catalog.MANIFEST else catalog.rank_of(it) for it in folder.list()
    )
    return [file for file in files if file is not None]


def report_of(node: Node) -> tuple[dict[str, bytes], list[Any]]:
    """A node's intact records by name, and its report. What it cannot read, it does not have."""
    kept, report = {}, []
    with contextlib.suppress(StorageError):
        for name in map(str, node.attempts()):
            folder, gist = node.folder / name, None
            with contextlib.suppress(StorageError):
                commit = catalog.read_commit(folder).commit
                if commit and commit.name == name:
                    kept[name] = records.encode_commit(commit)
                    gist = CommitSummary(
                        commit.run, commit.parent, commit.abandoned_ranges or (), len(commit.shards)
                    )
                report.append((name, gist, _files_in(folder)))
    return kept, report


def added_up(reports: Sequence[Sequence[Any]]) -> dict[Attempt, Found]:
    """From each node's report, newest first."""
    gists: dict[str, dict[int, CommitSummary]] = defaultdict(dict)
    files: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for node, report in enumerate(reports):
        for name, gist, held in report:
            if gist:
                gists[name][node] = CommitSummary(*gist)
            for file in held:
                files[name][file].append(node)
    found = {}
    for name, by_node in gists.items():
        attempt, gist = catalog.parse_attempt(name), next(iter(by_node.values()))
        assert attempt is not None
        holders = [files[name][file] for file in (*range(gist.world_size), MANIFEST_FILE)]
        found[attempt] = Found(gist, list(by_node), holders)
    return dict(sorted(found.items(), reverse=True))


class OpenFiles:
    """A node's files of one attempt, held open so that an earlier job cannot take them away."""

    def __init__(self, folder: StoragePath, files: Sequence[int]) -> None:
        self._places: Mapping[int, StoragePath] = {file: folder / _name_of(file) for file in files}
        self._open: dict[int, int] = {}
        for file, place in self._places.items():
            with contextlib.suppress(StorageError):
                if (descriptor := locked(place, is_shared=True)) is not None:
                    self._open[file] = descriptor

    def read(self, file: int, buffer: memoryview, offset: int) -> None:
        place, descriptor = self._places[file], self._open.get(file)
        if descriptor is None:
            raise MissingFileError(f"{place} is missing, or cannot be opened.")
        count = place.call("read", lambda: os.preadv(descriptor, [buffer], offset), reading=True)
        if count < len(buffer):
            raise CorruptCheckpointError(f"{place} is truncated.")

    def close(self) -> None:
        while self._open:
            unlock(self._open.popitem()[1])
