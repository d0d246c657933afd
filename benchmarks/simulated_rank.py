"""A rank that takes part in the real rounds of saves and a resume, and has no tensors.

`install` replaces only the code that touches a rank's own tensors, files and links. Every message,
and all of rank 0's work on the messages, is the library's own.
"""

import functools
import math
import os
import random
import struct
import threading
import time
from pathlib import Path
from types import SimpleNamespace as Stub
from typing import NamedTuple

import numpy as np

from shardkeep.common import records, threads
from shardkeep.common.deadline import Clock, Deadline
from shardkeep.common.schema import CONTAINER, SHARDED, TENSOR, Box, Entry, LocalShards, Shard
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator.comm import connections, endpoint, heartbeats
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.coordinator.commit import WriteResult
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.coordinator.session import Session
from shardkeep.local_tier import backend as tier
from shardkeep.local_tier import commit as fast_commit
from shardkeep.open_root import SaveOptions, _start_coordinator
from shardkeep.restoring import comparison, restore, routes
from shardkeep.saving import backend, prepare
from shardkeep.shard_io import catalog
from shardkeep.shard_io.read.ranges import WINDOW_BYTES
from shardkeep.shard_io.storage.paths import locate
from shardkeep.state.snapshot import Description

TENSORS = 3000
SHAPES = [(16384 + 1000 * i, 64) for i in range(16)] + [(16384 + 1000 * i,) for i in range(4)]
RANKS_ON_A_NODE = 8
_KINDS = [i // 4 % len(SHAPES) if i % 4 else None for i in range(TENSORS)]
"""Each tensor's shape. Every fourth is an optimizer's `step`, which all ranks have."""
_STATE_BYTES = sum(4 * math.prod(SHAPES[kind]) for kind in _KINDS if kind is not None)
_PRINTS = [random.Random(number).getrandbits(64) for number in range(TENSORS)]
_INDEX_BYTES = 20_000
_NEVER = 3600.0


class Job(NamedTuple):
    folder: Path
    size: int
    shards: int
    """Tensors are cut over this many ranks, and replicated over the rest."""


class Rank:
    """It is also the state that it saves."""

    def __init__(self, job, rank, store):
        self.job, self.rank, self._store = job, rank, store
        self.peers = set()
        """The links that it would have made."""
        self._step = 0
        self._deadline = Deadline(10 * _NEVER, Clock(math.inf))
        self._deadline.interval = _NEVER if rank else 0.5

    def open(self):
        _own.rank, self._channel = self, Channel(self.rank, self.job.size, self._deadline)
        self._channel.host = f"node-{self.rank // RANKS_ON_A_NODE}"
        self._channel.links.peers = self.peers
        self._channel.connect(self._store)
        root = locate(self.job.folder / "root", None, None, self._deadline)
        coordinator = _start_coordinator(self._channel, root, SaveOptions(RetentionPolicy()))
        self._session = Session(root, self._channel, coordinator)
        self._preparer = prepare.SavePreparer(self._session, check_finite=True, overlap=False)
        self._backend = backend.DirectBackend(self._session, Stub(reuse=None))

    def save(self, *, durable=True):
        self._step += 1
        flush = self._backend.plan_flush(self._step, durable, {})
        save, _ = self._preparer.prepare(
            self._step, self, metrics={}, metadata=None, timer=PhaseTimer("save")
        )
        result = self._backend.persist(save, flush, Stub(stop=_nothing))
        result.after_commit and result.after_commit()
        self._session.coordinator and self._session.coordinator.retention.wait()

    def resume(self):
        candidates = self._backend.begin_resume(None)
        found = restore.restore(self._channel, candidates, {}, restore.RestoreOptions())
        assert found.step == self._step

    def open_local_tier(self):
        """This includes a first fast save, which gives the node leaders the manifest."""
        host, root = self._channel.host, self._session.root
        node = Stub(token=lambda: host, local=root, folder=root, begin=_nothing, vacate=_nothing)
        self._backend = tier.LocalTierBackend(self._session, None, node, root, 0)
        self._backend._commits._has_claimed_nodes, self._backend._flushes.is_owed = True, False
        self.fast_save()

    def fast_save(self):
        self.save(durable=False)

    def close(self):
        self._backend.close()
        self._channel.close()

    def local_shards(self):
        pieces = []
        for rows, *rest in SHAPES:
            chunk = -(-rows // self.job.shards)
            start = min(rows, chunk * (self.rank % self.job.shards))
            box = Box((start, *(0 for _ in rest)), (min(chunk, rows - start), *rest))
            pieces.append(((box,) if box.size[0] else (), True))
        return LocalShards(pieces if self.job.shards > 1 else (), _shard_of(self.job.shards), ())

    def fingerprints(self, count):
        """Three of them differ from rank to rank, as a loader's position or a buffer may."""
        prints = _PRINTS[:count]
        for at in (0, 400, 700):
            prints[at] = self.rank
        return prints


_own = threading.local()
_relay_lock = threading.Lock()


def _nothing(*_, **__):
    return ()


@functools.cache
def _entries(shards):
    entries = [Entry(-1, "", CONTAINER, "dict")]
    for i, kind in enumerate(_KINDS):
        shape = () if kind is None else SHAPES[kind]
        flags = SHARDED if shape and shards > 1 else 0
        entries.append(Entry(0, f"model.layers.{i // 36}.{i}", TENSOR, "float32", shape, flags))
    return entries


@functools.cache
def _shard_of(shards):
    numbers = [-1, *(-1 if kind is None or shards == 1 else kind for kind in _KINDS)]
    return struct.pack(f"<{len(numbers)}i", *numbers)


class _Shard:
    """Stands for a `StagedShard`. Its file is sparse."""

    def __init__(self, rank, sink, chunks, stager, save):
        job, self._rank = _own.rank.job, rank
        size, seed = _STATE_BYTES // job.size + _INDEX_BYTES, f"{rank} {save.attempt}"
        shard = Shard((size,), _INDEX_BYTES, random.Random(seed).getrandbits(64))
        self.written = Stub(shard=shard, non_finite=())
        self._path = stager and job.folder / f"root/{save.attempt}" / catalog.shard_name(rank, 0)

    start = close = _nothing

    def finish(self):
        (size,) = self.written.shard.file_sizes
        if self._path:
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch()
            os.truncate(self._path, size)
        return WriteResult({self._rank: self.written.shard}, RankStats(size, 0.1, 0.1, 0.1))


def _relay(links, delivery, from_store):
    """An answer spreads through a file."""
    if delivery.parent is None and not delivery.children:
        return from_store()
    links.peers.update(("relay", peer) for peer in (delivery.parent, *delivery.children) if peer)
    path = _own.rank.job.folder / str(delivery.checksum)
    if delivery.parent is None:
        path.with_suffix(".new").write_bytes(from_store())
        path.with_suffix(".new").rename(path)
    with _relay_lock:
        while not path.exists():
            time.sleep(0.1)
        return _read_once(path)


_read_once = functools.lru_cache(4)(Path.read_bytes)


@functools.cache
def _wants(job, shard):
    """What a rank asks for, one list after another: the manifest, indexes and then blocks."""
    end, files = _STATE_BYTES // job.size, range(shard, job.size, job.shards)
    blocks = [(at, min(end, at + WINDOW_BYTES)) for at in range(0, end, WINDOW_BYTES)]
    index = [(end, end + _INDEX_BYTES)]
    asked = [
        {-1: [(0, 1 << 20)]},
        {0: index},
        dict.fromkeys(sorted({0, *files}), index),
        {0: blocks[:1]} | dict.fromkeys(files, blocks),
    ]
    return [[(file, (), np.array(it, "<i8").tobytes()) for file, it in by.items()] for by in asked]


_peers_in_plans = {}


def _ask(reader, numbers):
    me = _own.rank
    for number in numbers:
        _own.wants = _wants(me.job, me.rank % me.job.shards)[number]
        if number == 1 and me.rank:  # For its own plain values.
            _own.wants = [*_own.wants, (me.rank, *_own.wants[0][1:])]
        plan = reader._request_plan({}, is_done=False)
        # Where many ranks take turns to read, each has as many links as any other.
        key = records.checksum(plan.routes), me.rank * (len(plan.routes) < 4000)
        if key not in _peers_in_plans:
            linked = {p for it in routes.parts_of(me.rank, plan) for p in (it.parent, *it.children)}
            _peers_in_plans[key] = [(peer - me.rank) % me.job.size for peer in linked - {None}]
        me.peers.update(("read", distance) for distance in _peers_in_plans[key])
    _own.wants = []


class _Source(restore.CheckpointSource):
    def __init__(self, folder, commit, reader):
        self.folder, self.commit, self.shared = folder, commit, reader
        self.checkpoint, self.manifest = _describe_once(folder, commit), None
        _ask(reader, [0, 1])

    close = _nothing


def _describe_once(folder, commit, described={}):  # noqa: B006
    if commit.name not in described:
        described[commit.name] = catalog.describe(folder, commit)
    return described[commit.name]


def _match(restoring, live, source):
    report = Stub(missing=(), unexpected=(), unused=(), mismatched=())
    read = functools.partial(_ask, source.shared, [2, 3])
    return Stub(read=read, apply=_nothing, warnings=list, report=report, tree=Stub(source=source))


def _comparison(matched):
    none = bytes(-(-(TENSORS + 1) // 8))
    masks = comparison.Masks(b"\xff" * len(none), *[none] * 4)
    return comparison.RankComparison(*[()] * 7, ["model", "optimizer"], True, masks)


def install():
    """Call it once, in a process that holds nothing but simulated ranks."""
    # The machine runs thousands of ranks, so a round takes far longer than in a job. What ranks do
    # for each second that they wait is therefore turned off.
    heartbeats.USUAL_INTERVAL, connections.LONGEST_PAUSE = _NEVER, 1.0
    endpoint.HeartbeatSender = lambda _: Stub(wake=_nothing, stop=_nothing, join=_nothing)
    threads._SIGNAL_POLL_SECONDS = connections._SIGNAL_POLL_SECONDS = _NEVER
    connections._UNBLOCK_SECONDS = connections._LINGER_SECONDS = _NEVER

    prepare.capture = lambda rank, size: Stub(warnings=(), modules=(), changed_frozen=tuple)
    prepare.snapshot_of = lambda captured: Stub(structure=_own.rank, table=Stub(addresses=()))
    prepare.describe = lambda rank: Description(_entries(rank.job.shards), rank.local_shards())
    prepare.copy_list = lambda rank, items: sum(1 for _ in items)
    prepare.items_of = lambda snapshot, count: prepare.WriteBatch(count, np.zeros(1), *[()] * 4)
    prepare.fingerprint = Stub(of_items=lambda batch: _own.rank.fingerprints(batch.entries))
    prepare.Watchlist = prepare.fingerprints_of = _nothing
    backend.StagedShard = fast_commit.StagedShard = _Shard
    backend.sinks, fast_commit.SpareSink = Stub(sink_for=_nothing), _nothing

    leader = Stub(**dict.fromkeys(["occupy", "store_manifest", "store_record"], _nothing))
    leader.remove_obsolete = _nothing
    tier.NodeLeader = Stub(of_rank=lambda rank, *_: None if rank % RANKS_ON_A_NODE else leader)
    topologies = {}
    discover = tier.discover_topology
    tier.discover_topology = lambda *given: topologies.setdefault(0, discover(*given))
    fast_commit.Replicator.run = lambda *_: {}
    PeerLinks.relay = _relay

    restore.records = Stub(decode_commit=functools.lru_cache(1)(records.decode_commit))
    restore.CheckpointSource, restore.capture, restore._Restore._match = _Source, _nothing, _match
    comparison.of_rank, comparison._takes_all = _comparison, lambda *_: True
    routes.wants_of = lambda ranges: _own.wants
