"""The two phases of a commit, and the abort, as the coordinator carries them out on storage.

`docs/protocol.md` says why each step is in this order. Nothing here talks to other ranks.
"""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardkeep.common import records
from shardkeep.common.schema import Commit, Shard
from shardkeep.coordinator.claim import Standing
from shardkeep.coordinator.retention import RetentionPolicy
from shardkeep.errors import (
    CheckpointError,
    CorruptCheckpointError,
    OutcomeUnknownError,
    RankLostError,
    StorageError,
    SupersededError,
    UsageError,
)
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.storage.base import StoragePath

_VISIBLE_WITHIN = 5.0


@dataclass(frozen=True)
class Proposal:
    """What a save will commit. It is fixed in the pause, so no later call can change it."""

    attempt: Attempt
    run: str
    parent: str | None
    manifest: bytes
    metrics: dict[str, Any]
    metadata: dict[str, Any]
    rules: RetentionPolicy | None = None
    """Those of the job that made the save, if that is another."""


def prepare(standing: Standing, proposal: Proposal) -> None:
    """The coordinator's part of the first phase, in which every rank makes its shard durable."""
    standing.uphold_claim()
    (standing.root / str(proposal.attempt) / catalog.MANIFEST).write(proposal.manifest)


def commit(
    standing: Standing,
    proposal: Proposal,
    votes: Sequence[Shard],
    name_ranks: Callable[[Sequence[int]], str],
    beginning: Callable[[], None],
) -> Commit:
    """The second phase. `beginning` is called just before the commit record can appear."""
    folder = standing.root / str(proposal.attempt)
    record, encoded = record_of(standing, proposal, votes)
    _check_visible(standing, folder, votes, name_ranks)
    if not standing.is_found:
        _until(lambda: proposal.attempt in catalog.attempts(standing.root), folder, "list")
    with _drafted(folder / catalog.COMMIT, encoded) as publish:
        standing.check_claims()
        beginning()
        try:
            publish()
            standing.check_claims()
            if not standing.is_found:
                _until(lambda: catalog.read_commit(folder).commit is not None, folder, "give back")
        except SupersededError:
            raise
        except Exception as error:
            raise unknown_outcome(folder, error) from error
    standing.committed(proposal.attempt)
    return record


@contextlib.contextmanager
def _drafted(place: StoragePath, data: bytes) -> Iterator[Callable[[], None]]:
    """Yield the call that makes a file appear. On a disk, removing its draft prevents that."""
    if not place.is_local:
        yield lambda: place.write(data)
        return
    place.follows_link = False
    draft = place.open_atomic(0)
    try:
        draft.write_at(data, 0)
        yield draft.publish
    except BaseException:
        draft.discard()
        raise


def abort(
    standing: Standing, attempt: Attempt, error: CheckpointError, *, begun: bool
) -> CheckpointError:
    """Remove a failed attempt, unless its commit record was begun. Return the error to report."""
    folder = standing.root / str(attempt)
    with contextlib.suppress(CheckpointError):
        standing.check_claims()  # A successor's clean-up may be what made the attempt fail.
    if not begun:
        with contextlib.suppress(CheckpointError):
            catalog.delete(folder, committed=False)
    elif not isinstance(error, OutcomeUnknownError):
        error = unknown_outcome(folder, error)  # On any other error the ranks would withdraw.
    return standing.superseded or error


class Verdict(enum.Enum):
    """What a rank does when the commit round has ended in an error."""

    WITHDRAW = "The attempt cannot commit: remove this rank's files, and raise the error."
    KEEP = "The attempt may stand, and the error allows for that: keep the files, and raise it."
    UNKNOWN = "The attempt may stand: keep the files, and raise OutcomeUnknownError."


def verdict(error: CheckpointError, *, bound: bool, answered: bool) -> Verdict:
    """`answered` says that the error is the coordinator's answer, and not the lack of one.

    A rank is `bound` once it can no longer prevent the commit: the coordinator when it has begun
    the commit record, and any other rank when it has voted.
    """
    if not bound:
        return Verdict.WITHDRAW
    if not answered:
        return Verdict.UNKNOWN
    may_stand = isinstance(error, OutcomeUnknownError | SupersededError | RankLostError)
    return Verdict.KEEP if may_stand else Verdict.WITHDRAW


def unknown_outcome(folder: StoragePath, error: BaseException) -> OutcomeUnknownError:
    return OutcomeUnknownError(
        f"{folder} may or may not have committed: {error} Nothing was deleted. "
        "Save again, or see whether `shardkeep.checkpoints` lists it."
    )


def record_of(
    standing: Standing, proposal: Proposal, votes: Sequence[Shard]
) -> tuple[Commit, bytes]:
    """The commit record and its bytes, which are known to read back."""
    record = Commit(
        name=str(proposal.attempt),
        step=proposal.attempt.step,
        run=proposal.run,
        parent=proposal.parent,
        fixed=standing.fixed,
        created=time.time(),
        metrics=proposal.metrics,
        metadata=proposal.metadata,
        manifest_size=len(proposal.manifest),
        manifest_checksum=records.checksum(proposal.manifest),
        shards=tuple(votes),
        abandoned_ranges=standing.abandoned_ranges,
        rules=(proposal.rules or standing.rules).recorded,
        damaged=standing.damaged,
    )
    encoded = records.encode_commit(record)
    try:
        records.decode_commit(encoded[: records.MAX_RECORD_BYTES], "The commit record")
    except CorruptCheckpointError as error:
        raise UsageError(
            f"The save is beyond the format's limits, and was not committed: its commit record and "
            f"each rank's index may take {records.MAX_RECORD_BYTES >> 20} MiB. Pass fewer "
            "`metrics`, or a larger `staging_bytes`."
        ) from error
    return record, encoded


def _check_visible(
    standing: Standing,
    folder: StoragePath,
    votes: Sequence[Shard],
    name_ranks: Callable[[Sequence[int]], str],
) -> None:
    for _ in _looks(folder):
        if not (absent := catalog.absent_files(folder, votes)):
            return
        standing.check_claims()
    raise StorageError(
        f"{standing.root} is not shared, or something removes files from it: rank 0 cannot "
        f"see what {name_ranks(sorted(set(absent.values())))} wrote there. Use a file "
        "system that all nodes mount, or an object store."
    )


def _until(is_found: Callable[[], bool], folder: StoragePath, verb: str) -> None:
    """A job's first commit counts only if a reader would find it. Some clients hide new names."""
    if not any(is_found() for _ in _looks(folder)):
        raise StorageError(
            f"The storage took {folder} but does not {verb} it, so no resume would find it. Reach "
            "the root through another file system, or turn off this one's caches."
        )


def _looks(folder: StoragePath) -> Iterator[None]:
    """Yield once for each look at what was just written, for as long as it may take to show."""
    now = folder.deadline.clock.now
    give_up = now() + min(_VISIBLE_WITHIN, folder.deadline.timeout / 2)
    yield
    while now() <= give_up:
        time.sleep(min(0.2, folder.deadline.interval))
        yield
