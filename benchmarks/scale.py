"""The coordinator at a thousand simulated ranks, and the channel with many real Store clients."""

import statistics
import struct
import time

import numpy as np

from benchmarks.timing import table, target
from shardkeep.common.records import pack, unpack
from shardkeep.common.schema import CONTAINER, SHARDED, TENSOR, Entry
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.commit import TwoPhaseCommit, WriteResult
from shardkeep.coordinator.commit_record import Proposal
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.coordinator.planner import SaveRequest, StateDescription
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.coordinator.session import Session
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.paths import locate

TENSORS = 3000
SHAPES = [(4096 + 1000 * i, 4096) for i in range(16)] + [(4096 + 1000 * i,) for i in range(4)]


def _pieces(rank, size, shards):
    """Rows cut over `shards` ranks, replicated over the rest. Every fourth tensor is a `step`."""
    pieces = []
    for rows, *rest in SHAPES:
        chunk = -(-rows // shards)
        start = min(rows, chunk * (rank % shards))
        box = ((start, *(0 for _ in rest)), (min(chunk, rows - start), *rest))
        pieces.append(((box,) if box[1][0] else (), True))
    piece_of = [-1] + [i // 4 % len(SHAPES) if i % 4 and shards > 1 else -1 for i in range(TENSORS)]
    return pieces, struct.pack(f"<{len(piece_of)}i", *piece_of), ()


def _structure(shards):
    nodes = [Entry(-1, "", CONTAINER, "dict")]
    for i in range(TENSORS):
        shape = SHAPES[i // 4 % len(SHAPES)] if i % 4 else ()
        flags = SHARDED if shape and shards > 1 else 0
        nodes.append(Entry(0, f"model.layers.{i // 36}.part.{i}", TENSOR, "float32", shape, flags))
    return pack(nodes)


def coordinate(folder, size, shards, saves):
    """Seconds that rank 0 spends on each save, from the ranks' messages to its answers."""
    structure = _structure(shards)
    pieces = [_pieces(rank, size, shards) for rank in range(size)]
    digests = [(b"structure", str(rank).encode()) for rank in range(size)]
    root = locate(folder)
    coordinator = Coordinator(root, RetentionPolicy(), one_shot=False, prepares_in_pause=True)
    session, planner = Session(root, Channel(0, 1, root.deadline), coordinator), coordinator.planner
    seconds, shared, manifest = [], None, None

    def round_(report_type, decide, reports):
        messages = list(map(pack, reports))
        began = time.perf_counter()
        answer = decide(Round[report_type, None]("").decode_reports(list(map(unpack, messages))))
        pack(answer)
        seconds[-1] += time.perf_counter() - began
        return answer

    def describe(descriptions):
        return list(dict.fromkeys(planner.describe(descriptions)))

    def compare(prints):
        return coordinator.begin_attempt(root, step), planner.compare(prints)

    def open_(requests):
        return (
            None
            if planner.check_requests(requests)
            else compare([it.fingerprints for it in requests])
        )

    def commit(votes):
        lineage = coordinator.lineage
        proposal = Proposal(attempt, lineage.run, lineage.parent, manifest, {}, {})
        coordinator.claim.confirm(root)
        (root / str(attempt) / catalog.MANIFEST).write(manifest)
        two_phases = TwoPhaseCommit(session, attempt, proposal, PhaseTimer("save"))
        two_phases._start_retention(two_phases._commit(proposal, votes), prunes=True)
        coordinator.retention.wait()

    def fingerprints(rank):  # One in a hundred differs from rank to rank.
        return (np.arange(shared, dtype="<u8") % 100 == 0).astype("<u8").__mul__(rank).tobytes()

    for step in range(saves):
        seconds.append(0.0)
        prints = [None if shared is None else fingerprints(rank) for rank in range(size)]
        requests = [(step, *both) for both in zip(digests, prints, strict=True)]
        if (decision := round_(SaveRequest, open_, requests)) is None:
            described = [(None if r else structure, pieces[r]) for r in range(size)]
            (mask,) = round_(StateDescription, describe, described)
            shared = int(np.unpackbits(np.frombuffer(mask, np.uint8)).sum())
            decision = round_(bytes, compare, list(map(fingerprints, range(size))))
        attempt, manifest = decision[0], decision[1] or manifest
        (folder / str(attempt)).mkdir()
        for rank in range(size):
            (folder / str(attempt) / catalog.shard_name(rank, 0)).write_bytes(b"stand-in")
        votes = [({rank: ((8,), 8, 0)}, (8, 0.0, 0.0, 0.0), ()) for rank in range(size)]
        round_(WriteResult, commit, votes)
    coordinator.retention.close()
    return seconds[0], statistics.median(seconds[1:]), len(manifest)


def ranks(folder, count):
    figures = {}
    layouts = {"FSDP2": lambda n: n, "HSDP, 8 replicas": lambda n: n // 8, "DDP": lambda n: 1}
    for name, shards in layouts.items():
        runs = {size: [] for size in (1024, 2048)}
        for i in range(count):
            for size, seen in runs.items():
                seen.append(coordinate(folder / f"{name}-{size}-{i}", size, shards(size), 4))
        for size, seen in runs.items():
            figures[name, size] = list(map(statistics.median, zip(*seen, strict=True)))
    table(
        f"The coordinator, with {TENSORS:,} tensors",
        ["Layout", "Ranks", "First save (s)", "Later saves (s)", "Manifest (MB)"],
        [[*key, f"{a:.2f}", f"{b:.3f}", f"{c / 1e6:.2f}"] for key, (a, b, c) in figures.items()],
    )
    first, later, manifest = (max(figures[name, 1024][i] for name in layouts) for i in range(3))
    growth = max(figures[n, 2048][i] / figures[n, 1024][i] for n in layouts for i in range(2))
    return [
        target("1,024 ranks: the coordinator's first save", first, 5, " s"),
        target("1,024 ranks: its later saves", later, 0.5, " s"),
        target("1,024 ranks: the manifest", manifest / 1e6, 5, " MB"),
        target("2,048 ranks / 1,024, the worst of those times", growth, 2.2),
    ]
