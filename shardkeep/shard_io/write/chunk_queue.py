"""The queue between the caller's thread, which fills chunks, and the thread that writes them."""

from __future__ import annotations

import math
import queue
import time
from dataclasses import dataclass
from typing import NamedTuple

from shardkeep.common import signals
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import BufferFingerprints
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.errors import CheckpointError, StorageError
from shardkeep.shard_io.write.arrangement import Arrangement

_POLL_SECONDS = 0.05


class ShardHeader(NamedTuple):
    """What the writer must know before the first chunk."""

    arrangement: Arrangement
    chunk_size: int
    slot_count: int
    overlaps_copy: bool
    """Whether to write during the copy. That is so only if it does not slow the copy down."""
    unsaved_buffers: BufferFingerprints = ()


class PendingCopy(NamedTuple):
    """A deferred copy from a device, and the thread that runs it."""

    copier: DaemonThreadPool
    task: Task[None]


@dataclass(frozen=True)
class OutageLimits:
    """Under `max_failures`, how long one save's pause may wait for storage that is down."""

    wait_for_slot: float = math.inf
    """The stall of the storage, in seconds, at which a copy that waits for a slot gives up."""
    optional_call: float | None = None
    """The timeout for a storage call that the pause can do without."""
    follows_failure: bool = False


class WriterFailedError(CheckpointError):
    """No slot will come free. The writer's own error is the one to report."""


class ChunkQueue:
    """Carries a header, the chunks and an end marker to the writer, and free slots back."""

    def __init__(self, deadline: Deadline, limits: OutageLimits) -> None:
        self.limits = limits
        self.waited = 0.0
        """The seconds that the caller has waited for slots."""
        self.ended_at = 0.0
        self._deadline = deadline
        self._sent: queue.SimpleQueue[ShardHeader | memoryview | PendingCopy | BaseException | None]
        self._sent = queue.SimpleQueue()
        self._freed: queue.SimpleQueue[bool] = queue.SimpleQueue()

    # The caller's side.

    def put(self, message: ShardHeader | memoryview) -> None:
        self._sent.put(message)

    def hold_until(self, copy: PendingCopy) -> None:
        """The writer gets no more chunks until this has filled them. It raises the copy's error."""
        self._sent.put(copy)

    def end(self, error: BaseException | None = None) -> None:
        """Say that the copy is over. If it failed, the writer raises `error`."""
        self.ended_at = time.monotonic()
        self._sent.put(error)

    def wait_for_slot(self) -> None:
        """This needs no deadline of its own, because the writer's waits have one."""
        began, is_freed = time.monotonic(), None
        while is_freed is None:
            signals.deliver()
            try:
                is_freed = self._freed.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._deadline.stall_seconds() > self.limits.wait_for_slot:
                    raise StorageError(
                        "The storage makes no progress, and the state does not fit into "
                        "`staging_bytes`, so the save was given up to let training go on."
                    ) from None
        self.waited += time.monotonic() - began
        if not is_freed:
            raise WriterFailedError

    # The writer's side.

    def get_header(self) -> ShardHeader:
        header = self._get()
        assert isinstance(header, ShardHeader)
        return header

    def get_chunk(self) -> memoryview:
        chunk = self._get()
        assert isinstance(chunk, memoryview)
        return chunk

    def wait_for_end(self) -> None:
        self._get()

    def _get(self) -> ShardHeader | memoryview | None:
        while isinstance(message := self._sent.get(), PendingCopy):
            message.copier.result(message.task, "copying from the device")
        if isinstance(message, BaseException):
            raise message
        return message

    def free_slot(self) -> None:
        self._freed.put(True)

    def stop(self) -> None:
        """Take no more chunks, so that a caller who waits for a slot gives up."""
        self._freed.put(False)
