"""A flush: the files of a save go from the nodes to the root, and commit there as any save does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Shard
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator import committing
from shardkeep.coordinator.commit import Proposal
from shardkeep.coordinator.committing import Landed, Vote
from shardkeep.coordinator.session import Job
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.transfer import Transfer


@dataclass(frozen=True)
class StoredTensor:
    """A save on the nodes, as one rank would flush it. No later save changes any of this."""

    attempt: Attempt
    folder: StoragePath
    """On this rank's node."""
    proposal: Proposal | None
    """Only the coordinator has one."""
    duty: Mapping[int, Shard]
    standby: Mapping[int, Shard]
    """Second copies, for when the first is damaged."""
    is_adopted: bool = False
    """Whether an earlier job saved it."""


def flush(
    job: Job, stored: StoredTensor, timer: PhaseTimer, *, is_retry: bool, prunes: bool
) -> Landed:
    """`job` is the one for flushes, with a channel and a watch that no fast save touches.

    A name serves one try of one job, so a retry and an adopted save get a new one.
    """
    channel, source = job.channel, stored.folder.with_deadline(job.root.deadline)
    prunes = prunes and not stored.is_adopted
    transfers: list[Transfer] = []
    moved: dict[int, Shard] = {}
    failures: dict[int, CheckpointError] = {}

    def clear(_: object) -> str:
        standing, attempt = job.lead.standing, stored.attempt
        if is_retry or stored.is_adopted:
            attempt = standing.name_attempt(attempt.step)
        standing.check_claims()
        if stored.is_adopted:  # This job's rules apply from its own first save on.
            standing.begin(attempt)
            standing.write_claim()
        else:
            job.lead.clear_way(attempt)
        return str(attempt)

    attempt = catalog.parse_attempt(channel.agree("flush", decide=clear))
    assert attempt is not None
    proposal = stored.proposal and dataclasses.replace(
        stored.proposal, attempt=attempt, parent=job.lead.standing.parent
    )

    def move(rank: int, shard: Shard) -> None:
        transfers.append(Transfer(source, {rank: shard}, job.root / str(attempt)))
        with timer.phase("flush"):
            moved.update(transfers[-1].run())

    def move_duty() -> tuple[list[int], list[int]]:
        """The shards whose first copy cannot be read, and those whose second this rank has."""
        damaged = []
        for rank, shard in stored.duty.items():
            try:
                move(rank, shard)
            except CheckpointError as error:
                failures[rank] = error
                if not transfers[-1].source_has_failed:
                    break
                damaged.append(rank)
        return damaged, list(stored.standby)

    def replaceable(reports: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[int]:
        damaged, spare = (
            {rank for it in column for rank in it} for column in zip(*reports, strict=True)
        )
        return sorted(damaged & spare)

    again = channel.agree("moved", move_duty, replaceable)
    nbytes = sum(sum(shard.file_sizes) for shard in moved.values())
    effort = RankStats(nbytes, 0.0, 0.0, timer.seconds.get("flush", 0.0))

    def vote(prepare: Callable[[], None]) -> Vote:
        if hopeless := [rank for rank in failures if rank not in again]:
            raise failures.pop(hopeless[-1])
        while failures:
            warn_or_log(
                "A copy in `local` is bad, and the flush takes the partner's. Check that node's "
                f"disk and memory. {failures.popitem()[1]}"
            )
        for rank in stored.standby.keys() & set(again):
            move(rank, stored.standby[rank])
        prepare()
        return Vote(moved, (), effort)

    def withdraw() -> None:
        for transfer in transfers:
            transfer.withdraw()

    return committing.vote_and_commit(job, attempt, proposal, vote, withdraw, timer, prunes=prunes)
