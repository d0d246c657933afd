"""For programs beside a job: `pin`, `unpin` and `follow`. None of them imports torch."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Generator, Iterator
from typing import Any

from shardkeep.common import arguments
from shardkeep.common.schema import Checkpoint, Step
from shardkeep.common.threads import reusing_call_thread
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UsageError,
    some,
    warn,
)
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import cautions, history, leases, marks
from shardkeep.shard_io.catalog.leases import Lease, UndecidedError
from shardkeep.shard_io.catalog.selector import CheckpointSelector, none_of_ours
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate

_LONGEST_SLEEP = 5.0


@reusing_call_thread()
def pin(
    source: PathLike,
    *,
    step: Step = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Checkpoint:
    """Keep a checkpoint, whatever the rules of its root's jobs say, until `unpin`.

    Args:
        source: A root, or one checkpoint in it.
        step: Pin the newest commit of this step, or the `"best"`, rather than the newest of all.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `source` lies on.

    Returns:
        The checkpoint, which nothing will now delete or thin.

    Raises:
        CheckpointNotFoundError: Nothing is there, or retention was quicker.
        CorruptCheckpointError: The checkpoint lacks a file, or its record is damaged.
        StorageError: The storage failed, or cannot be written.
        CheckpointError: A job stopped in the middle of deleting it, and might go on.
    """
    location = locate(source, storage_options, filesystem)
    selector = CheckpointSelector(location, arguments.wanted_step(step), falls_back=False)
    if (choice := selector.choose_and_warn()) is None:
        raise none_of_ours(location, "pinned")
    commit = leases.protect(choice.folder, choice.commit, marks.PIN, b"")
    if commit.thinned != choice.commit.thinned:
        warn(f"{choice.folder} was thinned just now, so the pin keeps only what is left of it.")
    for warning in cautions.of_marks(choice.folder.url, selector.checkpoint.marks):
        warn(warning)
    return catalog.describe(choice.folder, commit, selector.checkpoint.marks | {marks.PIN})


@reusing_call_thread()
def unpin(
    source: PathLike,
    *,
    step: Step = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Checkpoint:
    """Give a checkpoint back to retention, which may delete it after a job's next commit.

    The arguments are those of `pin`. If the step was saved several times, the newest commit of it
    that has a pin is meant. A checkpoint with no pin is left as it is. If that is the newest or the
    best, a warning names the steps that have one.

    Returns:
        The checkpoint.
    """
    location, wanted = locate(source, storage_options, filesystem), arguments.wanted_step(step)
    found = CheckpointSelector(location, wanted, falls_back=False).search().commits
    if isinstance(wanted, int):
        saves = catalog.saves_of(location, wanted)
        found = [it for it in saves if it.commit and marks.has(it.location, marks.PIN)] or found
    if not found:
        raise none_of_ours(location, "unpinned")
    if not (isinstance(wanted, int) or marks.has(found[0].location, marks.PIN)):
        # The newest and the best change, so this may not be the one that `pin` once found.
        steps = [it.step for it in history.described(location, catalog.scan(location)) if it.pinned]
        if steps:
            warn(
                f"Step {found[0].step} has no pin. {location} still has one on step {some(steps)}."
            )
    (found[0].location / marks.PIN).remove(durable=True)
    return catalog.describe(
        found[0].location, found[0].intact_commit(), marks.stored_in(found[0].location)
    )


def follow(
    root: PathLike,
    *,
    after: int | None = None,
    timeout: float | None = None,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> Iterator[Checkpoint]:
    """Yield each checkpoint in a root, oldest commit first, and then each new one.

    The one that was last yielded has a lease against retention, until the next is asked for or the
    iterator is closed. Those that retention deletes before their turn are passed over, and so are
    abandoned, diverged and damaged ones.

    Args:
        root: A directory or an fsspec URL. It need not exist yet.
        after: Start after this step, as a restarted evaluator does with the last that it finished.
            If the run is rolled back once the iterator has started, lower steps are yielded too.
        timeout: End after this many seconds of waiting for a new checkpoint; by default, never.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `root` lies on.

    Raises:
        StorageError: The root could not be listed at first, or still cannot be at `timeout`.
            Any failure in between is a warning.
        UsageError: An argument is wrong, or `root` is a file.
    """
    if timeout is not None and timeout != math.inf and not arguments.is_number(timeout, 0):
        raise UsageError(f"`timeout` must be a number of seconds, or None, not {timeout!r}.")
    after = -1 if after is None else arguments.checked_count("after", after, ", or None")
    location = locate(root, storage_options, filesystem)
    return _Follower(location, after, math.inf if timeout is None else timeout).checkpoints()


class _WatchedLineage:
    """Tells which of some checkpoints are abandoned by now, without listing the root for each.

    A job writes a branch point to its claim before it commits anything that abandons others. So
    once the newest commit lies past the last branch point, nothing changes until there is another.
    """

    def __init__(self, root: StoragePath, found: list[catalog.ListedAttempt]) -> None:
        self._root, self._found = root, found
        self._abandoned: set[str] = set()
        self._passed: tuple[catalog.JobId, int] | None = None

    @reusing_call_thread()
    def is_abandoned(self, listed: catalog.ListedAttempt) -> bool:
        if len(self._found) == 1:  # The root may be this checkpoint's own directory.
            return history.is_abandoned(listed)
        point = self._last_branch_point()
        if point is None or point != self._passed:
            members, self._abandoned = history.current_lineage(self._root, self._found)
            newest = catalog.parse_attempt(members[-1]) if members else None
            is_passed = point and newest and (newest.job, newest.number) >= point
            self._passed = point if is_passed else None
        return listed.location.name in self._abandoned

    def _last_branch_point(self) -> tuple[catalog.JobId, int] | None:
        jobs = catalog.claims(self._root)
        claim = catalog.read_claim(self._root, jobs[-1]) if jobs else None
        return (jobs[-1], claim.branch_points[-1][0]) if claim and claim.branch_points else None


class _Follower:
    def __init__(self, root: StoragePath, after: int, timeout: float) -> None:
        self._root, self._timeout = root, timeout
        self._after = after
        """It is -1 once a checkpoint has been yielded, or the run has been rolled back."""
        self._seen: set[str] = set()
        """The names of the attempts that have been yielded or skipped."""
        self._highest_step = -1
        """Of the commits that earlier listings have shown."""
        self._has_listed = self._has_warned = False

    def checkpoints(self) -> Iterator[Checkpoint]:
        idle_since, failure = time.monotonic(), None
        while True:
            looked = time.monotonic()
            try:
                with contextlib.closing(self._new_checkpoints()) as new:
                    for checkpoint in new:
                        yield checkpoint
                        idle_since = time.monotonic()
                failure = None
            except StorageError as error:
                if not self._has_listed:
                    raise
                if failure is None:
                    warn(f"Still following {self._root}, though it cannot be read now: {error}")
                failure = error
            self._root.deadline.reset()
            if (idle := looked - idle_since) < 0:
                continue  # More may have come while the caller was busy.
            if idle >= self._timeout:
                if failure:
                    raise failure
                return
            least = 0.05 if self._root.is_on_disk else 0.5
            time.sleep(min(max(least, idle / 10), _LONGEST_SLEEP, self._timeout - idle))

    def _new_checkpoints(self) -> Generator[Checkpoint, None, None]:
        if not self._has_listed:
            catalog.check_is_folder(self._root)
        found = catalog.scan(self._root, among=lambda it: str(it) not in self._seen)
        self._has_listed = True
        while found and not found[-1].committed:
            found.pop()  # It may yet commit. One that lies below a commit never will.
        lineage = _WatchedLineage(self._root, found)
        steps = [it.step for it in found if it.committed and it.step is not None]
        if any(step <= self._highest_step for step in steps):
            self._after = -1  # The run has gone back, so these steps are new ones.
        after = self._after  # It filters this whole listing, although `_offer` resets it.
        for listed in found:
            is_new = listed.committed and listed.location.name not in self._seen
            is_new &= listed.step is None or listed.step > after
            if is_new and not (listed.commit and lineage.is_abandoned(listed)):
                yield from self._offer(listed)
            self._seen.add(listed.location.name)
        self._highest_step = max([self._highest_step, *steps])

    def _offer(self, listed: catalog.ListedAttempt) -> Iterator[Checkpoint]:
        """Yield the checkpoint under a lease, unless it is of no use or gone."""
        folder, commit = listed.location, listed.commit
        if commit is None:
            return warn(f"Passed over a checkpoint: {listed.damage}")
        if commit.diverged:
            return warn(f"Passed over a checkpoint: {cautions.of_diverged(folder, commit)}")
        if marks.DAMAGED in (stored := marks.stored_in(folder)):
            return warn(f"Passed over a checkpoint: {folder} has been found damaged.")
        lease = Lease(folder, commit)
        try:
            if self._take_lease(listed, lease):
                self._after = -1  # What is committed from now on is new, whatever its step.
                yield catalog.describe(folder, lease.commit, stored)
        finally:
            lease.release()

    @reusing_call_thread()
    def _take_lease(self, listed: catalog.ListedAttempt, lease: Lease) -> bool:
        """Take the lease, if that can be done. False if the checkpoint is gone or incomplete."""
        if not catalog.read_commit(listed.location).committed:
            return False
        try:
            try:
                lease.take()
            except UndecidedError as error:
                warn(str(error))
            except StorageError as error:
                catalog.check_files(listed.location, listed.intact_commit())
                if not self._has_warned:
                    self._has_warned = True
                    warn(f"Retention may delete a checkpoint while it is in use. {error}")
        except CheckpointNotFoundError:
            return False
        except CorruptCheckpointError as error:
            if catalog.read_commit(listed.location).committed:
                warn(f"Passed over a checkpoint: {error}")
            return False
        return True
