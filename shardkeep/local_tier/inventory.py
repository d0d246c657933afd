"""What the nodes hold: each one's listing, and the fast commits that those add up to.

"Which fast commit counts" in `docs/protocol.md` has the rules.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import AbandonedRange, Commit, NamedResume
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import CorruptCheckpointError, StorageError
from shardkeep.local_tier.node import Node, is_occupied, locked, unlock
from shardkeep.local_tier.topology import Topology
from shardkeep.restoring.select import OnNodes
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ListedAttempt, MissingFileError, ancestry, history
from shardkeep.shard_io.read.shard_stream import MANIFEST_FILE
from shardkeep.shard_io.storage.base import StoragePath


class RecordHeader(NamedTuple):
    """What selection needs of a commit record. The record itself grows with the ranks."""

    step: int
    run: str
    parent: str | None
    abandoned_ranges: Sequence[AbandonedRange]
    world_size: int
    diverged: Sequence[str]
    named_resume: NamedResume | None
    must_flush: bool

    @classmethod
    def of(cls, commit: Commit) -> RecordHeader:
        ranges, world_size = commit.abandoned_ranges or (), len(commit.shards)
        return cls(
            commit.step,
            commit.run,
            commit.parent,
            ranges,
            world_size,
            commit.diverged,
            commit.named_resume,
            commit.must_flush,
        )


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


FastCommits = dict[Attempt, FastCommit]
"""Newest first."""

_RECORD = Round[bytes | None, bytes]("record")


def _name_of(file: int) -> str:
    return catalog.MANIFEST if file == MANIFEST_FILE else catalog.shard_name(file, 0)


def _files_in(folder: StoragePath) -> list[int]:
    files = (
        MANIFEST_FILE if it == catalog.MANIFEST else catalog.rank_of(it) for it in folder.list()
    )
    return [file for file in files if file is not None]


def list_node(node: Node) -> tuple[dict[str, bytes], list[AttemptOnNode]]:
    """A node's intact records by name, and its attempts. What cannot be read is left out.

    That takes in other roots' attempts, which only this root's claims can tell from its own. Those
    of a live job at another address are left out, since this root may be a copy of that job's.
    """
    encoded, attempts, folders = {}, [], []
    with contextlib.suppress(StorageError):
        folders += [node.folder / str(it) for it in node.attempts()]
    with contextlib.suppress(StorageError):
        for other in node.other_folders():
            if not is_occupied(other):
                folders += [other / str(it) for it in catalog.attempts(other)]
    for folder in folders:
        with contextlib.suppress(StorageError):
            commit, header = catalog.read_commit(folder).commit, None
            if commit and commit.name == folder.name:
                encoded[commit.name] = records.encode_commit(commit)
                header = RecordHeader.of(commit)
            attempts.append(AttemptOnNode(folder.name, header, _files_in(folder)))
    return encoded, attempts


def combine(by_node: Sequence[Sequence[AttemptOnNode]]) -> FastCommits:
    """The fast commits that the nodes' listings add up to."""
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


def with_parent_in_root(
    root: StoragePath, commits: FastCommits, top: ListedAttempt | None
) -> FastCommits:
    """Those whose parent the root still has, or a later checkpoint of their run.

    The others follow a checkpoint that the user has deleted. `top` is the root's newest.
    """

    def counts(attempt: Attempt, commit: FastCommit) -> bool:
        if (parent := catalog.parse_attempt(commit.header.parent or "")) is None:
            return True
        has_parent = functools.partial(_has_parent, attempt, commit, parent)
        if top and has_parent([top]):
            return True
        return has_parent(catalog.scan(root, among=parent.__le__, enough=has_parent))

    return {attempt: commit for attempt, commit in commits.items() if counts(attempt, commit)}


def _has_parent(
    attempt: Attempt, commit: FastCommit, parent: Attempt, listed: list[ListedAttempt]
) -> bool:
    """Whether one of the listed is a fast commit's parent, or a later commit of its run or job."""
    for it in listed:
        other = catalog.parse_attempt(it.location.name)
        if other and other >= parent and it.committed:
            is_same_run = it.commit is not None and it.commit.run == commit.header.run
            if is_same_run or other == parent or other.job == attempt.job:
                return True
    return False


def whole_in_lineage(commits: FastCommits) -> list[Attempt]:
    """Those that are whole, and that no other has abandoned by a rollback. Newest first."""
    ranges = [it for commit in commits.values() for it in commit.header.abandoned_ranges]
    abandoned = ancestry.within(ranges, commits)
    return [attempt for attempt, it in commits.items() if it.is_whole and attempt not in abandoned]


def locate(
    root: StoragePath, attempt: Attempt, commit: FastCommit, top: ListedAttempt | None
) -> OnNodes:
    """Where to read a commit from the nodes alone, and which of the root's it continues."""
    header, newest = commit.header, catalog.parse_attempt(top.location.name if top else "")
    parent = header.parent
    # A flush may have ended since this commit began, and given it a newer parent in the root.
    is_same_run = top and top.commit and top.commit.run == header.run
    saved = history.original_attempt(top) if top else None
    is_ancestor = (
        saved and saved < attempt and not ancestry.within(header.abandoned_ranges, [saved])
    )
    # The root may have a damaged copy of this very commit, which a user may well delete. So
    # that copy serves as the parent only if the real parent has been pruned.
    is_orphan = newest == attempt and parent and not catalog.read_commit(root / parent).committed
    if is_orphan or (is_same_run and is_ancestor):
        parent = str(newest)
    return OnNodes(commit.nodes_by_file, commit.record_holders[0], parent)


def fetch_record(
    channel: Channel, topology: Topology, on_nodes: OnNodes, own_copy: bytes | None
) -> bytes:
    """Collective: one node gives all ranks a commit's record, as `list_node` has read it."""
    is_holder = on_nodes.record_holder == topology.node_of[channel.rank]
    with channel.round(_RECORD) as fetching:
        if found := fetching.gather(own_copy if is_holder else None):
            fetching.broadcast(next(filter(None, found)))
    return fetching.answer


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
