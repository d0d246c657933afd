"""The Checkpointer: the collective calls that save and resume the steps of a run."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (Its exit hook must be registered before ours.)
import contextlib
import ctypes
import functools
import multiprocessing
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal

from shardkeep.common import arguments, signals
from shardkeep.common.deadline import DEFAULT_TIMEOUT, Deadline
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.schema import Checkpoint, Step
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.errors import CheckpointError, UsageError, log
from shardkeep.open_root import OpenRoot, SaveOptions, open_root
from shardkeep.restoring.renaming import Rename
from shardkeep.restoring.restore import RestoreOptions, restore
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state.restore.paths import Paths

_open: set[Checkpointer] = set()
_failed_at_exit: list[CheckpointError] = []


class Checkpointer:
    """Saves and resumes the steps of one run. Every rank makes the same calls, in the same order.

    Args:
        root: A directory or an fsspec URL that every rank can reach.
        keep_last: Keep this many of the newest checkpoints.
        keep_every: Keep the steps that are multiples of this.
        keep_best: `(metric, "min" or "max", count)`, by rank 0's metrics. What any rule keeps is
            kept, and so is the newest checkpoint. With no rule, nothing is deleted. Only rank 0's
            rules are applied.
        keep_only: Top-level keys of the state, such as `"model"`. A checkpoint that only
            `keep_every` or `keep_best` keeps is thinned to these. It needs `keep_last`.
        staging_bytes: The most memory that this rank copies state into. If its share of the state
            is larger, `save` waits for the storage to make room.
        timeout: Seconds that a rank may show no sign of life, or a call make no progress. A live
            rank that is late for a call is waited for as long as its process group would wait.
        max_failures: So many saves in a row may fail on the storage with a warning, instead of an
            error. While one waits for storage that is down, further saves are skipped.
        reuse_unchanged: Link tensors that have not changed, rather than write them again.
            Checkpoints that are linked share any damage to those bytes.
        local: A directory on each node's own disk or tmpfs. Every save goes there first, with a
            copy on another node, and only durable ones must go on to the root. It cannot be
            combined with `reuse_unchanged`.
        check_finite: Mark a save as diverged if a parameter has turned NaN or infinite, or an
            optimizer's state NaN. It then takes no healthy checkpoint's place, and is not resumed.
        share_reads: In a resume, one rank reads what several need, and sends it to the others. If
            False on any rank, each reads the root for itself, which is faster where the network
            between the ranks is slower than the storage.
        overlap: Let `save` return before the parameters and the state of the state's optimizers
            have left a CUDA device. Their copy runs beside the next forward and backward pass, and
            `optimizer.step()` waits for it. Any other change to them meanwhile fails that save.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `root` lies on.
        process_group: The ranks that make up the job; by default, all.
        collective: If False, this process alone is the job.

    Raises:
        UsageError: An argument is wrong, or `root` is a file.
        RankLostError: Some rank did not open one.
        StorageError: The root cannot be listed, or `local` cannot be written.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, Literal["min", "max"], int] | None = None,
        keep_only: str | int | Iterable[str | int] | None = None,
        staging_bytes: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        max_failures: int = 0,
        reuse_unchanged: bool = False,
        local: PathLike | None = None,
        check_finite: bool = True,
        share_reads: bool = True,
        overlap: bool = False,
        storage_options: dict[str, Any] | None = None,
        filesystem: Any = None,
        process_group: Any = None,
        collective: bool = True,
    ) -> None:
        only = None if keep_only is None else arguments.checked_keys("keep_only", keep_only)
        options = SaveOptions(
            retention=RetentionPolicy(keep_last, keep_every, keep_best, only),
            staging_bytes=staging_bytes,
            max_failures=arguments.checked_count("max_failures", max_failures),
            reuse_unchanged=reuse_unchanged,
            local=local,
            check_finite=arguments.checked_flag("check_finite", check_finite),
            share_reads=arguments.checked_flag("share_reads", share_reads),
            overlap=arguments.checked_flag("overlap", overlap),
        )
        deadline = Deadline(arguments.checked_timeout(timeout))
        with signals.deferred():
            path = locate(root, storage_options, filesystem, deadline)
            self._take_over(open_root(path, options, process_group, collective))

    @classmethod
    def _from_open_root(cls, opened: OpenRoot) -> Checkpointer:
        """A Checkpointer for a root that is already open, as `shardkeep.save` needs."""
        checkpointer = cls.__new__(cls)
        checkpointer._take_over(opened)
        return checkpointer

    def _take_over(self, opened: OpenRoot) -> None:
        self._session, self._queue, self._backend = opened.session, opened.queue, opened.backend
        self._preparer, self._stager = opened.preparer, opened.stager
        self._resources = opened.resources
        self._pid = os.getpid()
        self._call_lock = threading.Lock()
        self._exception_mark = f"_shardkeep_{secrets.token_hex(8)}"
        self._disregard_exception()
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
        once, and this one is not begun, unless `max_failures` allows for it. An error during this
        save's copy counts as its failure too, so that all ranks learn of it in the same call.

        Args:
            step: An int of at least 0, the same on every rank.
            state: A dict of modules, optimizers, tensors, plain values and other objects that
                have `state_dict` and `load_state_dict`.
            metrics: Single numbers or strings by name, for `keep_best` and for listings.
            metadata: Any dict that JSON can hold. Of this and `metrics`, rank 0's is stored.
            durable: If False, the save commits on the nodes, where it survives the loss of any one
                of them, and does not wait for the root. That needs `local`. A save that
                `keep_every` or `keep_best` would keep is durable in any case, and a job's first
                save, or its first after a resume, needs the root.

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
        timer = PhaseTimer("save")
        with self._call():
            with timer.phase("wait"):
                if skipped := self._queue.skip_if_storage_is_down(step):
                    return skipped
                self._queue.wait_and_report()
                with self._session.channel.checking_arguments():
                    step = arguments.checked_step(step)
                    metrics = arguments.checked_metrics(metrics)
                    durable = arguments.checked_flag("durable", durable)
                flush = self._backend.plan_flush(step, durable, metrics)
            with gc_paused():
                with self._session.channel.call(), timer.phase("prepare"):
                    save, batch = self._preparer.prepare(
                        step, state, metrics=metrics, metadata=metadata, timer=timer
                    )
                # `submit` starts `persist` in the save's thread, and `stage` feeds it the chunks.
                persist = functools.partial(self._backend.persist, save, flush)
                with self._queue.submit(save.attempt.step, persist) as (future, chunks):
                    with timer.phase("copy"):
                        self._stager.stage(batch, chunks, future)
                    timer.add("pause", timer.elapsed())
            result = flush.future or future  # With `local`, a durable save ends with its flush.
            if coordinator := self._session.coordinator:
                is_durable = durable or flush.future is not None
                note = functools.partial(coordinator.job_log.note_save, is_durable=is_durable)
                result.add_done_callback(note)
            return result

    def resume(
        self,
        state: Mapping[Any, Any],
        *,
        step: Step = None,
        strict: bool = True,
        rename: Rename = None,
        skip: Paths = None,
        grow: Paths = None,
    ) -> Checkpoint | None:
        """Restore the newest intact checkpoint into `state`, and continue its run.

        Even if there is none, this gets the memory ready that the first save will copy into.

        Args:
            state: A dict such as `save` takes. Its tensors are filled in place, its objects are
                given their state, and its plain values are replaced.
            step: Restore this step, or the `"best"`, and never fall back. But if a launcher has
                restarted a job that began there and has committed since, restore the newest.
            strict: If False, restore what fits. The result and a warning list the rest.
            rename: A dict from the beginning of a saved path to its replacement, as in
                `{"model/old.": "model/new."}`, or a function from a saved path to a new one. None
                drops the entry. An optimizer's state follows its parameter.
            skip: Paths whose live values stay as they are, and need not match, such as
                `["scheduler", "optimizer/param_groups"]`.
            grow: Paths of tensors that may be larger than they were saved. The saved one fills the
                leading corner, and an optimizer's state for it is padded with zeros.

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
        with self._call():
            self._wait()
            channel = self._session.channel
            with channel.call(), channel.all_or_none("resume"):
                step = arguments.wanted_step(step)
            candidates = self._backend.begin_resume(step)
            if self._stager.reuse:
                self._stager.reuse.forget_files()  # They may be the very files that are damaged.
            options = RestoreOptions(strict=strict, rename=rename, skip=skip, grow=grow)
            resumed = restore(channel, candidates, state, options)
            is_whole = strict and not (rename or skip)
            self._stager.warm_up(state, resumed.nbytes if resumed and is_whole else 0, channel.size)
            return resumed

    def wait(self) -> None:
        """Finish the save in flight, if there is one, and the flush and retention that follow it.

        Under `max_failures`, the next save is then neither skipped nor given up.

        Raises:
            CheckpointError: That save failed, and `max_failures` does not allow for it. Each
                failure is raised by one call only.
        """
        if self in _open:
            with self._call():
                self._queue.policy.must_wait = True
                self._wait()

    def close(self) -> None:
        """Finish the save in flight, and let go of threads and memory. Safe to call again.

        With `local`, the ranks also flush the newest save, and then remove their local files.
        While an exception is on its way out, a rank that has died is waited for only briefly, and
        the local files stay for the restart.

        Raises:
            CheckpointError: The last save failed or was skipped, whatever `max_failures` is. The
                Checkpointer is closed all the same.
        """
        if self not in _open or os.getpid() != self._pid:
            return
        if _is_failure(self._exception()):
            self._session.channel.mark_leaving()
        is_deliberate = isinstance(self._exception(), SystemExit)  # As after a preemption.
        has_crashed = self._session.channel.is_leaving and not is_deliberate
        with self._call():
            self._join_and_flush()  # If this is interrupted, the save goes on, and the exit waits.
            _open.discard(self)
            with self._resources:
                try:
                    if coordinator := self._session.coordinator:
                        root, end = self._session.root, "failed" if has_crashed else "closed"
                        coordinator.job_log.write(root, coordinator.lineage.run, end=end)
                    self._queue.wait_and_report(is_last=True)
                    if self._queue.policy.unreported:
                        raise self._queue.policy.unreported
                finally:
                    self._backend.finish(expects_restart=has_crashed)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._disregard_exception()
        else:
            vars(error).pop(self._exception_mark, None)
        try:
            self.close()
        except CheckpointError as failure:
            # The block's own error goes on, unless it is an exit that would report success.
            if not _is_failure(error):
                raise
            if failure is not error:
                log.error("The last save failed as well: %s", failure)

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        """Guard one public call: only one runs at a time, and signal handlers are deferred."""
        if os.getpid() != self._pid:
            raise UsageError("This Checkpointer belongs to the process that forked this one.")
        if self not in _open:
            raise UsageError("This Checkpointer is closed. Open another.")
        with signals.deferred():
            in_callback = self._queue.is_background_thread() or self._backend.is_background_thread()
            if in_callback or not self._call_lock.acquire(blocking=False):
                raise UsageError(
                    "This Checkpointer is in the middle of another call. Call it from the training "
                    "loop, not from a signal handler, a future's callback or a second thread."
                )
            try:
                yield
            finally:
                self._call_lock.release()

    def _join(self) -> None:
        """Wait for all background work: the save, then its flush, then retention."""
        self._queue.join()
        self._backend.join()
        if self._session.coordinator:
            self._session.coordinator.retention.wait()

    def _wait(self) -> None:
        self._join()
        self._queue.wait_and_report()
        self._backend.wait_and_report()

    def _join_and_flush(self) -> None:
        """Wait for pending saves, then flush the newest one to the root."""
        self._join()
        self._backend.flush_for_close()
        self._join()

    def _exception(self) -> BaseException | None:
        """The exception that is ending this job, if any."""
        error = sys.exc_info()[1]
        return None if error is None or self._exception_mark in vars(error) else error

    def _disregard_exception(self) -> None:
        """A whole run may sit inside an `except` block, whose exception does not end this job.

        It is marked and not stored, because storing it would keep its frames alive.
        """
        if (error := sys.exc_info()[1]) is not None:
            vars(error)[self._exception_mark] = True


def _is_failure(error: BaseException | None) -> bool:
    """Whether the program would end in failure if this exception went on."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _finish_saves() -> None:
    """Commit the last save of a script that ends without `close`."""
    # An uncaught exception has ended the program, unless the program has an interactive prompt.
    has_failed = _is_failure(getattr(sys, "last_value", None)) and not hasattr(sys, "ps1")
    for checkpointer in [it for it in _open if it._pid == os.getpid()]:
        if has_failed:
            checkpointer._session.channel.mark_leaving()
        checkpointer._join()
        with contextlib.suppress(CheckpointError), checkpointer._call():  # `close` reports it.
            checkpointer._join_and_flush()
    if _open and multiprocessing.parent_process():
        # A child that multiprocessing has forked ends in `os._exit`, whatever `atexit` has done.
        os._exit = functools.partial(_close_all_and_exit, os._exit)  # type: ignore[assignment]


def _close_all_and_exit(exit_now: Callable[[int], object], status: int) -> None:
    has_saved = False
    try:
        has_saved = _close_all()
    finally:
        exit_now(status if status or has_saved else 1)


def _close_all_at_exit() -> None:
    if not _close_all():
        _set_exit_status(1)


def _close_all() -> bool:
    """Returns False if a last save has failed, in this call or in that of another exit hook."""
    for checkpointer in list(_open):
        try:
            checkpointer.close()
        except CheckpointError as error:
            log.error("The last save to %s failed: %s", checkpointer._session.root, error)
            _failed_at_exit.append(error)
    return not _failed_at_exit


def _set_exit_status(status: int) -> None:
    """Make a process that is already exiting end with this status.

    Python ignores `sys.exit` in an exit hook, and `os._exit` would skip the other hooks and leave
    files unflushed. So the C library is asked to call `_exit` once Python has shut down.
    """
    if os.name == "posix":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)


# The last save finishes in threading's exit hook. An `atexit` hook would be too late, since
# fsspec's executors refuse work by then, and multiprocessing's children do not run one at all.
with contextlib.suppress(RuntimeError):
    getattr(threading, "_register_atexit", atexit.register)(_finish_saves)
atexit.register(_close_all_at_exit)
