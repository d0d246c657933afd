"""The life of a save. `open_save` and `stage` are the pause, and `persist` runs behind training."""

from __future__ import annotations

import dataclasses
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardkeep.common import arguments, devices, records
from shardkeep.common.schema import BufferFingerprints, WriteBatch, WriteItem
from shardkeep.common.threads import ensuring, note_progress
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator import committing, plan, planner
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.commit import Proposal
from shardkeep.coordinator.committing import Landed, Vote
from shardkeep.coordinator.planner import Answer, Described, Digests, Opening
from shardkeep.coordinator.session import Job
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.write import arrangement, fingerprint, sinks, stager
from shardkeep.shard_io.write.arrangement import Bundle, Group
from shardkeep.shard_io.write.shard_writer import ChunkQueue, Staging, Written, write_shard
from shardkeep.shard_io.write.sinks import Sink
from shardkeep.state.buffer_fingerprints import noted
from shardkeep.state.capture import capture
from shardkeep.state.snapshot import (
    CopyList,
    Description,
    Snapshot,
    Structure,
    copy_list,
    describe,
    items_of,
    snapshot_of,
)


@dataclass(frozen=True)
class Routine:
    """What a rank worked out for one save, and uses again while its state has the same outline."""

    outline: Structure
    description: Description
    digests: Digests
    compared: CopyList
    """The leaves that other ranks may have too, which are fingerprinted at every save."""
    written: CopyList
    manifest: bytes


class Request(NamedTuple):
    """The arguments of `save`, once they are checked and the state has been walked."""

    step: int
    snapshot: Snapshot
    metrics: dict[str, Any]
    metadata: dict[str, Any]
    warnings: list[str]
    unsaved: BufferFingerprints


class Agreed(NamedTuple):
    """What the ranks have agreed on for one save. It holds none of the tensors."""

    attempt: Attempt
    proposal: Proposal | None
    """Only the coordinator has one."""
    is_clear: bool
    manifest: bytes
    nbytes: int
    """This rank's share."""


@dataclass(frozen=True)
class Opened:
    """A save that all ranks have agreed on. It refers to the tensors, and ends with the pause."""

    agreed: Agreed
    items: WriteBatch
    routine: Routine


def open_save(
    job: Job, last: Routine | None, given: tuple[Any, Any, Any, Any], timer: PhaseTimer
) -> Opened:
    """Agree on the attempt and the plan. If this raises, it does on every rank.

    `given` is the step, the state, the metrics and the metadata.
    """
    channel = job.channel

    def look() -> tuple[tuple[Request, Routine], Opening]:
        with timer.phase("walk"):
            return look_at(_request(*given, channel.size))

    def look_at(request: Request) -> tuple[tuple[Request, Routine], Opening]:
        # A new warning needs the rounds that come with a new plan.
        is_known = job.warned.issuperset(request.warnings)
        if last and is_known and last.outline == request.snapshot.outline:
            prints = _fingerprints(request.snapshot, last.compared)
            return (request, last), Opening(request.step, last.digests, prints)
        unplanned = _unplanned(request.snapshot.outline)
        return (request, unplanned), Opening(request.step, unplanned.digests, None)

    (request, routine), reply = channel.agree_keeping(
        "save", look, lambda messages: _with_notices(job, job.lead.planner.open(messages))
    )
    answer, warnings = Answer(*reply), request.warnings
    if answer.speakers:
        routine, answer = _describe(job, request.snapshot, routine, channel.rank in answer.speakers)
    if answer.manifest:
        manifest = records.decode_manifest(answer.manifest, "The new manifest", channel.size)
        duties = plan.duties(manifest, channel.rank, routine.description.entries)
        written = copy_list(routine.outline, duties)
        routine = dataclasses.replace(routine, written=written, manifest=answer.manifest)
        warnings = [*plan.warnings(manifest), *warnings]
    if answer.manifest or answer.notices:
        # Before anything is copied, so that a save which raises a warning does not commit.
        new = [message for message in (*answer.notices, *warnings) if message not in job.warned]
        shared_warnings.announce_or_stop(channel, new)
        job.warned.update(new)

    attempt, proposal = catalog.parse_attempt(answer.attempt or ""), None
    assert attempt is not None
    if job.coordinator:
        standing, notes = job.coordinator.standing, (request.metrics, request.metadata)
        proposal = Proposal(attempt, standing.run, standing.parent, routine.manifest, *notes)
    items = items_of(request.snapshot, routine.written)
    items = dataclasses.replace(items, unsaved=request.unsaved)
    agreed = Agreed(attempt, proposal, answer.is_clear, routine.manifest, int(items.sizes.sum()))
    return Opened(agreed, items, routine)


def _with_notices(job: Job, answer: Answer) -> Answer:
    return answer._replace(notices=job.new_notices(), is_clear=job.lead.is_clear)


def _request(step: Any, state: Any, metrics: Any, metadata: Any, world_size: int) -> Request:
    number = arguments.checked_step(step)
    notes = arguments.checked_metrics(metrics), records.checked_metadata(metadata)
    captured = capture(state, world_size)
    devices.finish_callers_work()
    return Request(
        number, snapshot_of(captured), *notes, captured.warnings, noted(captured.modules)
    )


def _unplanned(outline: Structure) -> Routine:
    description, nothing = describe(outline), copy_list(outline, ())
    digests = planner.digests_of(records.pack(description.entries), description.pieces)
    return Routine(outline, description, digests, nothing, nothing, b"")


def _describe(
    job: Job, snapshot: Snapshot, routine: Routine, speaks: bool
) -> tuple[Routine, Answer]:
    """The two further rounds that a save takes if the state of any rank is new."""
    entries, pieces = routine.description
    masks = job.channel.agree(
        "describe",
        lambda: Described(records.pack(entries) if speaks else None, pieces),
        lambda messages: job.lead.planner.describe(messages),
    )
    shared = planner.shared_nodes(masks, routine.digests)
    compared = copy_list(routine.outline, (WriteItem(entry, entry, None) for entry in shared))
    reply = job.channel.agree(
        "compare",
        lambda: _fingerprints(snapshot, compared),
        lambda messages: _with_notices(job, job.lead.planner.compare(messages)),
    )
    return dataclasses.replace(routine, compared=compared), Answer(*reply)


def _fingerprints(snapshot: Snapshot, compared: CopyList) -> bytes:
    numbers = fingerprint.of_items(items_of(snapshot, compared))
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def stage(job: Job, items: WriteBatch, chunk_queue: ChunkQueue) -> None:
    """Copy this rank's share into the pool, and hand it over. Afterwards the tensors may change."""
    pool, total = job.pool, int(items.sizes.sum())
    # Linked files bring their checksums along, so with reuse the block size must not change.
    block_size = pool.block_size if job.reuse else pool.block_for(total, len(items.sizes))
    order = arrangement.small_first(items.sizes, block_size)
    groups = job.reuse.groups(items, order, chunk_queue.patience) if job.reuse else [Group(order)]
    arranged = arrangement.arrange(items.entries, items.sizes, groups, block_size)

    fresh = [region for region in arranged.regions if not region.is_linked]
    is_for_disk = job.has_tier or job.root.is_local
    slots = pool.reserve(sum(r.size for r in fresh), len(fresh), local=is_for_disk)
    queued = devices.with_queues(items.devices)
    for device in queued:
        slots.buffer.pin_for(device)
    at_once = bool(queued) or pool.cores > 2
    chunk_queue.send(Staging(arranged, slots.size, slots.how_many(), at_once, items.unsaved))

    def hand_over() -> None:
        for chunk in stager.chunks(items, fresh, slots, queued, chunk_queue.wait_for_slot):
            chunk_queue.send(chunk)
            note_progress(job.root.deadline)

    # After a failure, copies that are still queued must not land in a later save's chunks.
    ensuring(lambda: devices.Marker(queued).wait(), hand_over)


def write(
    job: Job, sink: Sink, chunk_queue: ChunkQueue, timer: PhaseTimer, meanwhile: Callable[[], None]
) -> tuple[Written, RankStats]:
    """Write what is handed over, as this rank's shard."""
    began = time.monotonic()
    with timer.phase("write"):
        written = write_shard(sink, chunk_queue, job.pool, meanwhile)
    # The writer began beside the copy, which counts as writing only where it had to wait.
    overlap = max(0.0, chunk_queue.ended_at - began - chunk_queue.waited)
    timer.add("write", -min(overlap, timer.seconds["write"]))
    timer.add("copy", -chunk_queue.waited)
    spent = (timer.seconds[phase] for phase in ("walk", "copy", "write"))
    return written, RankStats(sum(written.shard.file_sizes), *spent)


def persist(job: Job, agreed: Agreed, chunk_queue: ChunkQueue, timer: PhaseTimer) -> Landed:
    """Write what is handed over to the root, and commit. A failure on any rank is raised on all."""
    sink = sinks.sink_for(job.root / str(agreed.attempt), job.channel.rank)
    bundles: list[Bundle] = []

    def vote(prepare: Callable[[], None]) -> Vote:
        written, effort = write(job, sink, chunk_queue, timer, prepare)
        bundles.extend(written.bundles)
        damaged = job.reuse.damaged if job.reuse else []
        return Vote({job.channel.rank: written.shard}, damaged, effort)

    try:
        if not agreed.is_clear:
            committing.clear_way(job, agreed.attempt)
        landed = committing.vote_and_commit(
            job, agreed.attempt, agreed.proposal, vote, sink.withdraw, timer
        )
    finally:
        chunk_queue.stop()
    if job.reuse:
        job.reuse.committed(bundles)
    return landed
