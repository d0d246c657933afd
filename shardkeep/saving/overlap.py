"""`overlap=True`: runs a save's device copy beside the next step, and holds optimizers back."""

from __future__ import annotations

import functools
import os
import threading
from concurrent.futures import Future

from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardkeep.common import devices, threads
from shardkeep.common.schema import Checkpoint
from shardkeep.errors import StateChangedError, StorageError
from shardkeep.shard_io.write.deferred_copy import DeferredCopy


class Overlap:
    """Owns the thread of the deferred copy, and the hook that makes every optimizer wait for it.

    A thread queues the copies, because CUDA blocks a caller who queues more than a few hundred.
    The hook waits on the host, so it does not matter on which stream the optimizer runs.
    """

    def __init__(self) -> None:
        self._is_on = True
        self._last_save: Future[Checkpoint] | None = None
        self._thread: threading.Thread | None = None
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

    def start(self, copy: DeferredCopy) -> threads.Task[None]:
        task = threads.Task(functools.partial(copy.run, self._streams))
        thread = threading.Thread(target=task.run, name="shardkeep-copy", daemon=True)
        try:
            threads.start(thread)
            self._thread = thread
        except StorageError:
            task.run()
        return task

    def wait(self, *_hook_arguments: object) -> None:
        """Return once the copy has ended. If it has failed, the save reports that."""
        if self._thread and os.getpid() == self._pid:
            self._thread.join()

    def close(self) -> None:
        self.wait()
        self._hook.remove()
