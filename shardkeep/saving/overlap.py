"""`overlap=True`: runs a save's device copy beside the next step, and holds optimizers back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future

from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardkeep.common import devices
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import Checkpoint
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import CheckpointError, StateChangedError, describe_error
from shardkeep.shard_io.write.chunk_queue import PendingCopy
from shardkeep.shard_io.write.deferred_copy import DeferredCopy
from shardkeep.shard_io.write.pool import StagingPool


class Overlap:
    """Owns the thread of the deferred copy, and the hook that makes every optimizer wait for it.

    A thread queues the copies, because CUDA blocks a caller once its queue of launches is full.
    The hook waits on the host, so it does not matter on which stream the optimizer runs.
    """

    def __init__(self, pool: StagingPool, deadline: Deadline) -> None:
        self._pool, self._deadline = pool, deadline
        self._is_on = True
        self._last_save: Future[Checkpoint] | None = None
        self._copier: DaemonThreadPool | None = None
        self._streams = devices.SideStreams()
        self._pid = os.getpid()
        self._hook = register_optimizer_step_pre_hook(self.wait)

    def begin_save(self, future: Future[Checkpoint]) -> bool:
        """Returns whether this save may defer its copy. The one before it must have ended."""
        self.wait()  # If that save's storage failed at once, its copy may still fill the pool.
        if self._last_save and isinstance(self._last_save.exception(), StateChangedError):
            self._is_on = False  # All ranks have had this error.
        self._last_save = future
        return self._is_on

    def start(self, copy: DeferredCopy) -> PendingCopy:
        """Fingerprint the tensors, and start their copy."""
        with self._turning_off_on_failure():
            copy.fingerprint(self._streams)
        self._copier = DaemonThreadPool("copy", 1, self._deadline)
        return PendingCopy(self._copier, self._copier.submit(self._run, copy))

    def _run(self, copy: DeferredCopy) -> None:
        with self._turning_off_on_failure():
            copy.run(self._streams)

    @contextlib.contextmanager
    def _turning_off_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # Most likely, the device has no room for the scratch memory.
            self._is_on = False
            raise CheckpointError(
                "The copy of `overlap=True` failed, so that save was dropped. This rank's later "
                f"saves copy everything before they return. {describe_error(error)}"
            ) from error

    def wait(self, *_hook_arguments: object) -> None:
        """Return once the copy has ended or timed out. If it has failed, the save reports that."""
        if (copier := self._copier) is None or os.getpid() != self._pid:
            return
        copier.close()
        self._copier = None
        if copier.is_abandoned:  # It may yet write into the buffer.
            self._pool.retire()

    def close(self) -> None:
        self._hook.remove()
        self.wait()
