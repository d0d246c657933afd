"""The round in which the ranks vote and the coordinator commits, and what they hear of it."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from shardkeep.common import timings
from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Checkpoint, Commit, Shard
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator import commit
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.commit import Proposal, Verdict
from shardkeep.coordinator.session import Job
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.storage.base import StoragePath

_PHASES = ("pause", "wait", "walk", "copy", "write")
_PHASES_OF_THE_TIER = ("send", "flush")


class Vote(NamedTuple):
    shards: Mapping[int, Shard]
    """Those that this rank has made durable, by the rank that saved each."""
    damaged: Sequence[str]
    """The checkpoints whose files this rank meant to link, and found damaged."""
    effort: RankStats


class Receipt(NamedTuple):
    """What the ranks hear of a commit. The record itself grows with their number."""

    step: int
    world_size: int
    created: float
    nbytes: int
    parent: str | None
    metrics: dict[str, Any]
    metadata: str
    slowest_rank: int

    @classmethod
    def of(cls, folder: StoragePath, record: Commit, efforts: Sequence[RankStats]) -> Receipt:
        nbytes = catalog.describe(folder, record).nbytes
        notes = record.parent, record.metrics, json.dumps(record.metadata)
        slowest = timings.slowest([effort.seconds for effort in efforts])
        return cls(record.step, len(record.shards), record.created, nbytes, *notes, slowest)

    def checkpoint(self, folder: StoragePath, timer: PhaseTimer, voted_at: float) -> Checkpoint:
        seconds = timer.seconds
        spent = {name: seconds.get(name, 0.0) for name in _PHASES}
        spent |= {name: seconds[name] for name in _PHASES_OF_THE_TIER if name in seconds}
        spent |= {"commit": time.monotonic() - voted_at, "total": timer.elapsed()}
        return Checkpoint(
            step=self.step,
            path=folder.url,
            metrics=self.metrics,
            metadata=json.loads(self.metadata),
            world_size=self.world_size,
            nbytes=self.nbytes,
            created=datetime.fromtimestamp(self.created, timezone.utc),
            parent=self.parent,
            timings=spent | {"slowest_rank": self.slowest_rank},
        )


class Landed(NamedTuple):
    """The outcome of a save that has committed."""

    checkpoint: Checkpoint
    afterwards: Callable[[], None] | None
    """What follows once the caller has been told."""


def clear_way(job: Job, attempt: Attempt) -> None:
    """The round in which the coordinator claims the root and makes room, before anyone writes."""

    def clear(_: object) -> list[str]:
        job.lead.clear_way(attempt)
        return job.new_notices()

    if notices := job.channel.agree("clear", decide=clear):
        shared_warnings.announce_or_stop(job.channel, notices)
        job.warned.update(notices)


def vote_and_commit(
    job: Job,
    attempt: Attempt,
    proposal: Proposal | None,
    write: Callable[[Callable[[], None]], Vote],
    withdraw: Callable[[], None],
    timer: PhaseTimer,
    *,
    prunes: bool = True,
) -> Landed:
    """Commit an attempt in the root. Only the coordinator has a `proposal`.

    `write` makes this rank's files durable, and at some point calls the function that it is given.
    `withdraw` removes them again.
    """
    channel, folder = job.channel, job.root / str(attempt)
    bound = False
    record: Commit | None = None
    voted_at = 0.0

    def bind() -> None:
        nonlocal bound
        bound = True

    def prepare() -> None:
        if proposal:
            commit.prepare(job.lead.standing, proposal)

    def vote() -> Vote:
        nonlocal voted_at
        mine = write(prepare)
        if not proposal:
            bind()
        voted_at = time.monotonic()
        return mine

    def decide(messages: Sequence[Any]) -> Receipt:
        nonlocal record
        assert proposal is not None
        votes = [Vote(shards, damaged, RankStats(*it)) for shards, damaged, it in messages]
        for name in {name for it in votes for name in it.damaged}:
            job.lead.standing.found(name, damaged=True)
        by_rank = {rank: Shard(*shard) for it in votes for rank, shard in it.shards.items()}
        shards, efforts = [by_rank[r] for r in range(len(by_rank))], [it.effort for it in votes]
        warn_of_stragglers(job, attempt, efforts)
        with timer.phase("record"):
            record = commit.commit(job.lead.standing, proposal, shards, channel.name, bind)
        return Receipt.of(folder, record, efforts)

    def abort(error: CheckpointError) -> CheckpointError:
        job.lead.aborted(attempt, error)
        return commit.abort(job.lead.standing, attempt, error, begun=bound)

    try:
        receipt = Receipt(*channel.agree("commit", vote, decide, abort))
    except CheckpointError as error:
        verdict = commit.verdict(error, bound=bound, answered=channel.was_answered)
        if verdict is Verdict.UNKNOWN:
            raise commit.unknown_outcome(folder, error) from error
        if verdict is Verdict.WITHDRAW and not folder.deadline.has_expired:
            withdraw()
        raise
    retention = None
    if record:
        retention = functools.partial(job.lead.committed, attempt, record, prunes=prunes)
    return Landed(receipt.checkpoint(folder, timer, voted_at), retention)


def warn_of_stragglers(job: Job, attempt: Attempt, efforts: Sequence[RankStats]) -> None:
    """A rank that stays slow is named once, and again if it has been well in between."""
    slow = timings.straggler(efforts)
    now = {(rank, slow.phase) for rank in slow.ranks} if slow else set()
    is_news = not now <= job.stragglers
    job.stragglers.clear()
    job.stragglers.update(now)
    if slow and is_news:
        others = f" Also slow: {job.channel.name(slow.ranks[1:])}." if slow.ranks[1:] else ""
        warn_or_log(
            f"The save of step {attempt.step} waited for {job.channel.name(slow.ranks[:1])}, which "
            f"spent {slow.seconds:.1f} s {slow.phase}, where most ranks took {slow.usual:.1f} s."
            f"{others} Check that host's disk, network and load."
        )
