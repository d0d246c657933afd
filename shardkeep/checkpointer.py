"""The collective calls: a Checkpointer over the steps of a run, and `save` and `restore`."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (Its exit hook must be older than ours.)
import contextlib
import gc
import math
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal

from shardkeep.coordinator.channel import join
from shardkeep.coordinator.commit import Job
from shardkeep.coordinator.planner import Planning
from shardkeep.coordinator.retention import Rules
from shardkeep.errors import CheckpointError, UsageError, log, warn
from shardkeep.restoring import Restoring
from shardkeep.saving import Save, checked_step, differing_parameters
from shardkeep.schema import Checkpoint
from shardkeep.shard_io.reuse import Reuse
from shardkeep.shard_io.staging import LEAST_BYTES, Pool
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.threads import DEFAULT_TIMEOUT, Watch, ensuring

_BLOCKING_STAGING_BYTES = 128 << 20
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
        reuse_unchanged: Link tensors that have not changed, rather than write them again.
            Checkpoints that are linked share any damage to those bytes.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `root` lies on.
        process_group: The ranks that make up the job; by default, all.
        collective: If False, this process alone is the job.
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
        reuse_unchanged: bool = False,
        storage_options: dict[str, Any] | None = None,
        filesystem: Any = None,
        process_group: Any = None,
        collective: bool = True,
    ) -> None:
        rules = Rules(keep_last, keep_every, keep_best)
        if staging_bytes is not None and not _is_number(staging_bytes, LEAST_BYTES):
            raise UsageError(f"`staging_bytes` must be at least {LEAST_BYTES}, or None.")
        watch = _watch(timeout)
        self._root = locate(root, storage_options, filesystem, watch)
        self._job: Job | None = None
        self._pid = os.getpid()
        self._save: Save | None = None
        self._busy = threading.Lock()
        self._warned: set[str] = set()
        self._reuse = Reuse() if reuse_unchanged else None
        self._group = process_group
        self._channel = channel = join(process_group, collective, watch)

        def take_standing(_: object) -> None:
            self._job = Job(self._root, rules, fixed=self._fixed)

        try:
            channel.agree("open", decide=take_standing)
        except BaseException:
            channel.close()
            raise
        neighbours = channel.hosts.count(channel.hosts[channel.rank])
        self._pool = Pool(staging_bytes and int(staging_bytes), neighbours)
        job = self._job
        self._planning = Planning(channel, lambda step: str(job.begin(step)) if job else "")
        _open.add(self)

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Future[Checkpoint]:
        """Copy the state and return; it is written and committed in the background.

        The save before this one is waited for first. If that failed, its error is raised here,
        once, and this one is not begun.
        """
        with self._exclusive():
            self._wait()
            earlier = self._planning.manifest
            save = Save(self._root, self._channel, self._job, self._planning)
            with _collector_paused():
                save.open(step, state, metrics, metadata)
                self._save = save
                ensuring(save.release, lambda: save.stage(self._pool, self._reuse))
            manifest = self._planning.manifest
            changed = manifest is not None and manifest is not earlier
            self._warn_once(differing_parameters(manifest) if manifest and changed else None)
            self._warn_once(self._job.notice if self._job else None)
            for message in save.warnings:
                self._warn_once(message)
            return save.future

    def resume(
        self, state: Mapping[Any, Any], *, step: int | None = None, strict: bool = True
    ) -> Checkpoint | None:
        """Restore the newest intact checkpoint into `state`. None means that the root has none.

        With `step`, restore the newest commit of that step, and never another. With
        `strict=False`, restore what fits; the result and a warning list the rest.
        """
        with self._exclusive():
            self._wait()
            restoring = Restoring(self._channel, self._root, state, strict)
            try:
                with _collector_paused():
                    wanted = None if step is None else checked_step(step)
                    return restoring.run(wanted, foreign=False)
            finally:
                if self._job and restoring.resumed:
                    self._job.resumed(*restoring.resumed)

    def wait(self) -> None:
        """Finish the save in flight, and raise its error if it failed."""
        if self in _open:
            with self._exclusive():
                self._wait()

    def close(self) -> None:
        """Finish the save in flight, and let go of threads and memory. Safe to call again."""
        if self not in _open or os.getpid() != self._pid:
            return
        with self._exclusive():
            self._join()  # If this is interrupted, the save goes on and the exit waits for it.
            try:
                self._wait()
            finally:
                _open.discard(self)
                self._pool.release()
                self._channel.close()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except CheckpointError as failure:
            # Another error goes on, unless it is an exit that would report success.
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
            if failure is not error:
                log.error("The last save failed as well: %s", failure)

    def _join(self) -> None:
        if self._save and self._save.thread:
            self._save.task.wait()  # Every wait inside it has a deadline.
            if self._save.thread.is_alive():
                self._save.thread.join()

    def _wait(self) -> None:
        self._join()
        self._root.watch.stalled = False
        save, self._save = self._save, None
        if save and save.thread and not save.was_reported:  # Ctrl-C's own save must go ahead.
            save.future.result(timeout=0)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise UsageError("This Checkpointer belongs to the process that forked this one.")
        if self not in _open:
            raise UsageError("This Checkpointer is closed. Open another.")
        in_callback = self._save and threading.current_thread() is self._save.thread
        if in_callback or not self._busy.acquire(blocking=False):
            raise UsageError(
                "This Checkpointer is in the middle of another call. Call it from the training "
                "loop, not from a signal handler, a future's callback or a second thread."
            )
        try:
            yield
        finally:
            self._busy.release()

    def _warn_once(self, message: str | None) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warn(message)


class _FixedPath(Checkpointer):
    _fixed = True


def save(
    state: Mapping[Any, Any],
    path: PathLike,
    *,
    step: int = 0,
    metadata: dict[str, Any] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    process_group: Any = None,
    collective: bool = True,
) -> Checkpoint:
    """Save to a fixed path such as `best`, and wait. Every rank calls it.

    What an earlier `save` put there is removed once the new checkpoint has committed.
    """
    with _FixedPath(
        path,
        keep_last=1,
        staging_bytes=_BLOCKING_STAGING_BYTES,
        timeout=timeout,
        storage_options=storage_options,
        filesystem=filesystem,
        process_group=process_group,
        collective=collective,
    ) as checkpointer:
        future = checkpointer.save(step, state, metadata=metadata)
    return future.result()


def restore(
    source: PathLike,
    state: Any,
    *,
    step: int | None = None,
    strict: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    process_group: Any = None,
    collective: bool = True,
) -> Checkpoint:
    """`Checkpointer.resume` from anywhere, and an error if nothing is there. Every rank calls it.

    `source` may also be a torch file, safetensors or a DCP directory, and `state` a bare module.
    """
    watch = _watch(timeout)
    place = locate(source, storage_options, filesystem, watch)
    wanted = None if step is None else checked_step(step)
    with contextlib.closing(join(process_group, collective, watch)) as channel, _collector_paused():
        checkpoint = Restoring(channel, place, state, strict).run(wanted, foreign=True)
    assert checkpoint is not None
    return checkpoint


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A large state makes many short-lived objects, which would set off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_number(value: Any, least: float) -> bool:
    return isinstance(value, int | float) and least <= value < math.inf


def _watch(timeout: float) -> Watch:
    if not _is_number(timeout, 1e-3):
        raise UsageError(f"`timeout` must be a number of seconds above 0, not {timeout!r}.")
    return Watch(timeout)


def _finish_saves() -> None:
    """A script that ends without `close` still commits its last save, or hears why not."""
    for checkpointer in list(_open):
        if checkpointer._pid == os.getpid():
            checkpointer._join()


def _close_all() -> None:
    for checkpointer in list(_open):
        try:
            checkpointer.close()
        except CheckpointError as error:
            log.error("The last save to %s failed: %s", checkpointer._root, error)


# The first hook runs while fsspec's executors still take work, and in multiprocessing's children
# too; `atexit` is later than the one and absent from the other.
with contextlib.suppress(RuntimeError):
    getattr(threading, "_register_atexit", atexit.register)(_finish_saves)
atexit.register(_close_all)
