"""Runs saves in the background, one at a time, and reports each failure exactly once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from shardkeep.common import signals
from shardkeep.common.schema import Checkpoint
from shardkeep.coordinator.commit_record import SaveResult
from shardkeep.coordinator.session import Session
from shardkeep.errors import CheckpointError, StorageError
from shardkeep.saving.failure_policy import FailurePolicy
from shardkeep.saving.pending import PendingSave, SaveState, running_future
from shardkeep.shard_io.write.chunk_queue import ChunkQueue

Persist = Callable[[ChunkQueue], SaveResult]


class SaveQueue:
    """A Checkpointer has one for its saves, and the local tier has another for its flushes."""

    def __init__(self, session: Session, policy: FailurePolicy, noun: str = "save") -> None:
        self.policy = policy
        self.pending: PendingSave | None = None
        """The last save, until `wait_and_report` has dealt with its outcome."""
        self._session = session
        self._logs_as = noun if session.coordinator else None

    @contextlib.contextmanager
    def submit(
        self, step: int, persist: Persist
    ) -> Iterator[tuple[Future[Checkpoint], ChunkQueue]]:
        """Start `persist` in a thread, and let the block send it the chunks.

        An error in the block becomes the save's failure, which all ranks learn of in the commit.
        Only an interrupt is also raised here.
        """
        chunks = ChunkQueue(self._session.root.deadline, self.policy.begin_save())
        work = functools.partial(_persist_and_stop, persist, chunks)
        self.pending = save = PendingSave(step, work, running_future(), logs_as=self._logs_as)
        try:
            save.start()
        except StorageError as error:  # The other ranks wait for this one's vote.
            chunks.end(error)
            save.run_here()
        try:
            yield save.future, chunks
        except BaseException as error:
            if not signals.is_interrupt(error):
                chunks.end(error)
                return
            chunks.end(CheckpointError(f"The save was interrupted by {error!r}."))
            # Other ranks raise the failure in their next call. If there are any, this rank must
            # raise it then too, or it would go on alone.
            if self._session.channel.size == 1:
                save.mark_reported()
            raise
        else:
            chunks.end()

    def submit_flush(
        self, step: int, work: Callable[[], SaveResult], future: Future[Checkpoint]
    ) -> None:
        """Start work whose bytes are already stored, so that there is nothing to stage."""
        self.policy.begin_save()
        self.pending = PendingSave(step, work, future, logs_as=self._logs_as)
        try:
            self.pending.start()
        except StorageError:  # The other ranks wait for this one.
            self.pending.run_here()

    def skip_if_storage_is_down(self, step: int) -> Future[Checkpoint] | None:
        """Collective. Returns the failed future of a skipped save, or None if it can go ahead."""
        return self.policy.skip_if_storage_is_down(step, self.pending)

    def join(self) -> None:
        if self.pending:
            self.pending.join()

    def wait_and_report(self, *, is_last: bool = False) -> None:
        """Wait for the pending save, and raise its failure unless the policy tolerates it."""
        self.join()
        self._session.root.deadline.reset()
        save, self.pending = self.pending, None
        if save is None:
            return
        if save.state is SaveState.COMMITTED:
            self.policy.note_commit()
        elif save.state is SaveState.FAILED and save.error:
            can_go_on = not (is_last or self._session.channel.broken)
            if not (can_go_on and self.policy.tolerates(save.step, save.error)):
                raise save.error

    def is_background_thread(self) -> bool:
        return self.pending is not None and self.pending.is_current_thread()


def _persist_and_stop(persist: Persist, chunks: ChunkQueue) -> SaveResult:
    try:
        return persist(chunks)
    finally:
        chunks.stop()
