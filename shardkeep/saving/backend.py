"""Where saves go: straight to the root, or through the local tier (`local_tier/backend.py`)."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from shardkeep.common.schema import Checkpoint, Step
from shardkeep.coordinator.commit import TwoPhaseCommit
from shardkeep.coordinator.commit_record import SaveResult
from shardkeep.coordinator.session import Session
from shardkeep.errors import UsageError
from shardkeep.restoring.select import Candidates, RootCandidates
from shardkeep.saving.prepare import PreparedSave
from shardkeep.saving.stage import Stager
from shardkeep.saving.write import StagedShard
from shardkeep.shard_io.write import sinks
from shardkeep.shard_io.write.chunk_queue import ChunkQueue


class FlushPlan(NamedTuple):
    """Whether a flush to the root follows a save. Only the local tier has flushes."""

    is_flushed: bool = False
    future: Future[Checkpoint] | None = None
    """What a durable save returns in place of its own future. It has failed if it is skipped."""


class Backend(Protocol):
    """Every method but `persist` runs in the caller's thread."""

    def plan_flush(self, step: int, durable: bool, metrics: dict[str, Any]) -> FlushPlan:
        """Collective, before a save is prepared: act on its `durable` argument."""

    def persist(self, save: PreparedSave, flush: FlushPlan, chunks: ChunkQueue) -> SaveResult:
        """Collective, in the save's thread: write the chunks, and commit."""

    def begin_resume(self, step: Step) -> Candidates:
        """Collective: return the checkpoints that a resume can choose from."""

    def join(self) -> None:
        """Wait for the backend's own background work."""

    def wait_and_report(self) -> None:
        """Raise the failure of that work, if the caller has not had it."""

    def is_background_thread(self) -> bool:
        """Whether the current thread does that work, and so runs a future's callbacks."""

    def flush_for_close(self) -> None:
        """Collective: bring the newest save to the root. `finish` raises any failure."""

    def finish(self, *, expects_restart: bool) -> None:
        """The job is ending: clean up, and raise a failure that is still unreported.

        If it `expects_restart`, files that would speed up the next resume are left in place.
        """

    def close(self) -> None:
        """Release threads, locks and connections."""


class DirectBackend:
    """Writes each save to the root. It has no background work of its own."""

    def __init__(self, session: Session, stager: Stager) -> None:
        self._session, self._stager = session, stager

    def plan_flush(self, step: int, durable: bool, metrics: dict[str, Any]) -> FlushPlan:
        with self._session.channel.checking_arguments():
            if not durable:
                raise UsageError("`durable=False` saves to the nodes. Pass `local=` when you open.")
        return FlushPlan()

    def persist(self, save: PreparedSave, flush: FlushPlan, chunks: ChunkQueue) -> SaveResult:
        session, rank = self._session, self._session.channel.rank
        if not save.is_root_ready:
            session.prepare_root(save.attempt)
        sink = sinks.sink_for(session.root / str(save.attempt), rank)
        shard = StagedShard(rank, sink, chunks, self._stager, save)
        result = TwoPhaseCommit(session, save.attempt, save.proposal, save.timer).run(shard)
        if self._stager.reuse:
            self._stager.reuse.committed(shard.written.bundles)
        return result

    def begin_resume(self, step: Step) -> Candidates:
        session = self._session
        return RootCandidates.of_session(session, step)

    def join(self) -> None: ...

    def wait_and_report(self) -> None: ...

    def is_background_thread(self) -> bool:
        return False

    def flush_for_close(self) -> None: ...

    def finish(self, *, expects_restart: bool) -> None: ...

    def close(self) -> None: ...
