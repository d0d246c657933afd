"""The Checkpointer: the collective calls over the steps of a run."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (Its exit hook must be older than ours.)
import contextlib
import functools
import os
import secrets
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

from shardkeep.common import arguments, signals
from shardkeep.common.deadline import DEFAULT_TIMEOUT, Deadline
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.schema import Checkpoint, Step, WriteBatch
from shardkeep.common.threads import ensuring
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.comm.channel import Channel, join
from shardkeep.coordinator.retention import RetentionPolicy
from shardkeep.coordinator.session import Coordinator, Job
from shardkeep.errors import CheckpointError, UsageError, log
from shardkeep.local_tier.backend import Course, Tier, survey_cluster
from shardkeep.local_tier.node import Node
from shardkeep.restoring import restore
from shardkeep.restoring.renaming import Rename
from shardkeep.saving import prepare
from shardkeep.saving.failure_policy import Tolerance
from shardkeep.saving.pending import Save
from shardkeep.saving.queue import Lane
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.shard_io.write.pool import LEAST_BYTES, StagingPool
from shardkeep.shard_io.write.reuse import Reuse
from shardkeep.shard_io.write.shard_writer import ChunkQueue

T = TypeVar("T")

_open: set[Checkpointer] = set()


class Checkpointer:
    """Saves and resumes the steps of one run. Every rank makes the same calls, in the same order.

    Args:
        root: A directory or an fsspec URL that every rank can reach.
        keep_last: Keep this many of the newest checkpoints.
        keep_every: Keep the steps that are multiples of this.
        keep_best: `(metric, "min" or "max", count)`, by rank 0's metrics. What any rule keeps is
            kept, and so is the newest checkpoint. With no rule, nothing is deleted.
        staging_bytes: The most memory that this rank copies state into. If its share of the state
            is larger, `save` waits for the storage to make room.
        timeout: Seconds that a rank or the storage may be absent or make no progress.
        max_failures: So many saves in a row may fail on the storage with a warning, instead of an
            error. While one waits for storage that is down, further saves are skipped.
        reuse_unchanged: Link tensors that have not changed, rather than write them again.
            Checkpoints that are linked share any damage to those bytes.
        local: A directory on each node's own disk or tmpfs. Every save commits there first, with a
            copy on another node, and `save(durable=False)` stops at that.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `root` lies on.
        process_group: The ranks that make up the job; by default, all.
        collective: If False, this process alone is the job.

    Raises:
        UsageError: An argument is wrong, or `root` is a file.
        RankLostError: Some rank did not open one within `timeout`.
        StorageError: The root cannot be listed, or `local` cannot be written.
    """

    _fixed = False

    def __init__(
        self,
        root: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, Literal["min", "max"], int] | None = None,
        staging_bytes: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        max_failures: int = 0,
        reuse_unchanged: bool = False,
        local: PathLike | None = None,
        storage_options: dict[str, Any] | None = None,
        filesystem: Any = None,
        process_group: Any = None,
        collective: bool = True,
    ) -> None:
        rules = RetentionPolicy(keep_last, keep_every, keep_best)
        if staging_bytes is not None and not arguments.is_number(staging_bytes, LEAST_BYTES):
            raise UsageError(f"`staging_bytes` must be at least {LEAST_BYTES}, or None.")
        max_failures = arguments.checked_count("max_failures", max_failures)
        if local is not None and reuse_unchanged:
            raise UsageError("`local` cannot be combined with `reuse_unchanged`. Leave one out.")
        # With a tier, the root is the flushes' business, and fast saves must not hide its stalls.
        root_watch = deadline = Deadline(arguments.checked_timeout(timeout))
        if local is not None:
            deadline = root_watch.dependent()
        place = locate(root, storage_options, filesystem, deadline)
        node = None if local is None else Node(local, place)
        channels: list[Channel] = []
        coordinator = None

        def another_channel(its_watch: Deadline) -> Channel:
            channels.append(join(process_group, collective, its_watch))
            return channels[-1]

        def take_standing(reports: list[Any]) -> None:
            nonlocal coordinator
            limits, have_nodes = map(set, zip(*reports, strict=True))
            if len(limits) > 1:
                raise UsageError("Every rank must pass the same `max_failures`.")
            if len(have_nodes) > 1:
                raise UsageError("Every rank must pass `local`, or none. The paths may differ.")
            is_eager = self._fixed or (place.is_local and not max_failures and not node)
            home = place.with_deadline(root_watch)
            coordinator = Coordinator(home, rules, fixed=self._fixed, is_eager=is_eager)

        try:
            channel, tolerance = another_channel(deadline), None
            channel.agree("open", lambda: (max_failures, node is not None), take_standing)
            if max_failures:
                beside = another_channel(deadline.dependent())
                tolerance = Tolerance(max_failures, beside, deadline)
            pool = StagingPool(staging_bytes and int(staging_bytes), channel.ranks_on_host)
            reuse = Reuse() if reuse_unchanged else None
            job = Job(place, channel, process_group, pool, reuse, coordinator, node is not None)
            self._tier: Tier | None = None
            if node:
                cluster, home = survey_cluster(channel, node), place.with_deadline(root_watch)
                behind = Job(home, another_channel(root_watch), None, pool, None, coordinator)
                self._tier = Tier(job, behind, node, cluster, max_failures)
        except BaseException:
            for opened in reversed(channels):
                opened.close()
            raise
        self._job = job
        self._lane: Lane[Save] = Lane(job, tolerance)
        self._pid = os.getpid()
        self._mark = f"_shardkeep_{secrets.token_hex(8)}"
        self._disregard_exception()
        self._caller: dict[None, object] = {}
        self._routine: prepare.Routine | None = None
        _open.add(self)

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
        durable: bool = True,
    ) -> Future[Checkpoint]:
        """Copy the state and return; it is written and committed in the background.

        The save before this one is waited for first. If that failed, its error is raised here,
        once, and this one is not begun, unless `max_failures` allows for it.

        Args:
            step: An int of at least 0, the same on every rank.
            state: A dict of modules, optimizers, tensors, plain values and other objects that
                have `state_dict` and `load_state_dict`.
            metrics: Single numbers or strings by name, for `keep_best` and for listings.
            metadata: Any dict that JSON can hold. Of this and `metrics`, rank 0's is stored.
            durable: If False, the save commits on the nodes, where it survives the loss of any one
                of them, and never waits for the root. That needs `local`.

        Returns:
            A future that gets the checkpoint once it has committed, or else the error.

        Raises:
            UnsupportedStateError: The state holds something that cannot be stored exactly.
            StateMismatchError: The ranks' states do not fit each other.
            UsageError: An argument is wrong, or the ranks passed different steps.
            SupersededError: Another job writes to this root, or has committed since the resume.
            RankLostError: Some rank has died, or did not make the call.
            CheckpointError: The save before this one failed, or a `state_dict` raised.
        """
        job, lane, tier, timer = self._job, self._lane, self._tier, PhaseTimer("save")

        def open_flight(course: Course | None) -> tuple[Save, WriteBatch]:
            # If opening fails half-way, other ranks may have a newer plan than this one's.
            last, self._routine = self._routine, None
            with timer.phase("open"):
                opened = prepare.open_save(job, last, (step, state, metrics, metadata), timer)
            self._routine, agreed = opened.routine, opened.agreed
            chunk_queue = lane.tolerance.chunk_queue() if lane.tolerance else ChunkQueue()
            work = functools.partial(prepare.persist, job, agreed, chunk_queue, timer)
            if tier and course:
                work = functools.partial(tier.persist, course, agreed, chunk_queue, timer)
            lane.flight = Save(job, agreed.attempt.step, work, chunk_queue, timer)
            return lane.flight, opened.items

        def pause(course: Course | None) -> Future[Checkpoint]:
            try:
                flight, items = job.channel.run_call(lambda: open_flight(course))
                flight.begin(items)
            except (KeyboardInterrupt, SystemExit) as interrupt:
                if lane.flight:
                    lane.flight.abandon(interrupt)
                raise
            return (course and course.future) or flight.future

        def wait_then_pause() -> Future[Checkpoint]:
            if not (tier or arguments.checked_flag("durable", durable)):
                raise UsageError("`durable=False` saves to the nodes. Pass `local=` when you open.")
            with timer.phase("wait"):
                if skipped := lane.skipped(step):
                    return skipped
                lane.take_outcome()
                course = tier.course_of(step, durable) if tier else None
            with gc_paused():
                return pause(course)

        return self._call(wait_then_pause)

    def resume(
        self,
        state: Mapping[Any, Any],
        *,
        step: Step = None,
        strict: bool = True,
        rename: Rename = None,
    ) -> Checkpoint | None:
        """Restore the newest intact checkpoint into `state`, and continue its run.

        Args:
            state: A dict such as `save` takes. Its tensors are filled in place, its objects are
                given their state, and its plain values are replaced.
            step: Restore the newest commit of this step, or the `"best"`, and never another.
            strict: If False, restore what fits. The result and a warning list the rest.
            rename: A dict from the beginning of a saved path to its replacement, as in
                `{"model/old.": "model/new."}`, or a function from a saved path to a new one. None
                drops the entry. An optimizer's state follows its parameter.

        Returns:
            The checkpoint that was restored, or None if the root holds no commit.

        Raises:
            StateMismatchError: The state does not fit the checkpoint.
            CheckpointNotFoundError: The root has no checkpoint of `step`.
            CorruptCheckpointError: No checkpoint is intact, or that of `step` is not.
            StorageError: The storage failed. That never leads to an older checkpoint.
            RankLostError: Some rank has died, or did not make the call.
            CheckpointError: The last save failed, or a `load_state_dict` raised.
        """
        job, tier = self._job, self._tier

        def wait_then_restore() -> Checkpoint | None:
            self._wait()
            wanted = arguments.wanted_step(step)
            given = job.channel, job.root, state, wanted, strict, False, job, rename
            finder = tier.finder(wanted) if tier else None
            return restore.run(restore.Request(*given, finder=finder))

        return self._call(wait_then_restore)

    def wait(self) -> None:
        """Finish the save in flight, if there is one, and the flush and retention that follow it.

        Under `max_failures`, the next save is then neither skipped nor given up.

        Raises:
            CheckpointError: That save failed, and `max_failures` does not allow for it. Each
                failure is raised by one call only.
        """
        if self in _open:
            if self._lane.tolerance:
                self._lane.tolerance.insists = True
            self._call(self._wait)

    def close(self) -> None:
        """Finish the save in flight, and let go of threads and memory. Safe to call again.

        While an exception is on its way out, a rank that has died is waited for only briefly.
        With `local`, the newest save then stays on the nodes, with a warning if the root lacks it.
        Otherwise the ranks flush it, and then remove their local files.

        Raises:
            CheckpointError: The last save failed or was skipped, whatever `max_failures` is. The
                Checkpointer is closed all the same.
        """
        if self not in _open or os.getpid() != self._pid:
            return
        if _is_failure(self._exception()):
            self._hurry()
        job, tolerance, tier = self._job, self._lane.tolerance, self._tier

        def release() -> None:
            self._routine = None
            job.pool.release()
            if job.coordinator:
                job.coordinator.janitor.close()
            if tier:
                tier.release()
            if tolerance:
                tolerance.close(hurries=job.channel.deadline.is_leaving)
            job.channel.close()
            _open.discard(self)

        def report() -> None:
            try:
                self._lane.take_outcome(is_last=True)
                if tolerance and tolerance.unreported:
                    raise tolerance.unreported
            finally:
                if tier:
                    tier.conclude()

        def wait_then_release() -> None:
            self._finish_all()  # If this is interrupted, the save goes on, and the exit waits.
            ensuring(release, report)

        self._call(wait_then_release)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._disregard_exception()
        else:
            vars(error).pop(self._mark, None)
        try:
            self.close()
        except CheckpointError as failure:
            # Another error goes on, unless it is an exit that would report success.
            if not _is_failure(error):
                raise
            if failure is not error:
                log.error("The last save failed as well: %s", failure)

    def _disregard_exception(self) -> None:
        """A whole run may be inside an `except`. To hold its exception would keep its frames."""
        if (error := sys.exc_info()[1]) is not None:
            vars(error)[self._mark] = True

    def _exception(self) -> BaseException | None:
        """The one that is on its way out of this job, as far as can be told."""
        error = sys.exc_info()[1]
        return None if error is None or self._mark in vars(error) else error

    def _hurry(self) -> None:
        self._job.channel.hurry()
        if self._tier:
            self._tier.hurry()

    def _finish(self) -> None:
        self._lane.finish()
        if self._tier:
            self._tier.flushes.lane.finish()
        if self._job.coordinator:
            self._job.coordinator.janitor.finish()

    def _finish_all(self) -> None:
        """`_finish`, at the job's end."""
        self._finish()
        if self._tier:
            self._tier.flush_last()
            self._finish()

    def _wait(self) -> None:
        self._finish()
        self._lane.take_outcome()
        if self._tier:
            self._tier.flushes.take_outcome()

    def _call(self, call: Callable[[], T]) -> T:
        """Make one of this Checkpointer's calls, unless another is under way."""
        if os.getpid() != self._pid:
            raise UsageError("This Checkpointer belongs to the process that forked this one.")
        if self not in _open:
            raise UsageError("This Checkpointer is closed. Open another.")
        ticket = object()

        def enter() -> T:
            lanes = (self._lane, *([self._tier.flushes.lane] if self._tier else ()))
            in_callback = any(lane.is_current_thread() for lane in lanes)
            if in_callback or self._caller.setdefault(None, ticket) is not ticket:
                raise UsageError(
                    "This Checkpointer is in the middle of another call. Call it from the training "
                    "loop, not from a signal handler, a future's callback or a second thread."
                )
            return call()

        def leave() -> None:
            if self._caller.get(None) is ticket:
                self._caller.clear()

        with signals.deferred():
            return ensuring(leave, enter)


def _is_failure(error: BaseException | None) -> bool:
    """Whether the program would end in failure if this exception went on."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _finish_saves() -> None:
    """A script that ends without `close` still commits its last save, or hears why not."""
    for checkpointer in list(_open):
        if checkpointer._pid == os.getpid():
            # An uncaught exception has ended the program, unless that has a prompt.
            if _is_failure(getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
                checkpointer._hurry()
            checkpointer._finish()
            if checkpointer._tier:
                with contextlib.suppress(CheckpointError):  # `close` tries again, and reports it.
                    checkpointer._call(checkpointer._finish_all)


def _close_all() -> None:
    for checkpointer in list(_open):
        try:
            checkpointer.close()
        except CheckpointError as error:
            log.error("The last save to %s failed: %s", checkpointer._job.root, error)


# The last save finishes in threading's exit hook. An `atexit` hook would be too late, since
# fsspec's executors refuse work by then, and multiprocessing's children do not run one at all.
with contextlib.suppress(RuntimeError):
    getattr(threading, "_register_atexit", atexit.register)(_finish_saves)
atexit.register(_close_all)
