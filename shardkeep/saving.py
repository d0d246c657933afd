"""The life of a save: open and copy inside the pause, then prepare and commit behind training."""

from __future__ import annotations

import functools
import operator
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from shardkeep import records, threads
from shardkeep.coordinator.channel import Channel
from shardkeep.coordinator.commit import Job, unknown_outcome
from shardkeep.coordinator.planner import Planning
from shardkeep.errors import (
    CheckpointError,
    OutcomeUnknownError,
    RankLostError,
    SupersededError,
    UsageError,
    log,
    some,
)
from shardkeep.schema import DIFFERS, PARAMETER, PER_RANK, Checkpoint, Manifest, Shard, path_of
from shardkeep.shard_io import catalog
from shardkeep.shard_io.fingerprint import fingerprints
from shardkeep.shard_io.reuse import Reuse
from shardkeep.shard_io.shard_writer import ShardWriter
from shardkeep.shard_io.staging import Item, Pool
from shardkeep.shard_io.storage.place import Place
from shardkeep.state.snapshot import Snapshot


class _State(Snapshot):
    def fingerprints(self, nodes: Sequence[int]) -> list[int]:
        return fingerprints([self.parts(node) for node in nodes])


class Save:
    """One attempt on one rank. After `open` and `stage`, it goes on in a thread of its own."""

    def __init__(self, root: Place, channel: Channel, job: Job | None, planning: Planning) -> None:
        self._root = root
        self._channel = channel
        self._job = job
        self._planning = planning
        self._began = time.monotonic()
        self._pause = 0.0
        self._interrupt = CheckpointError("The save was interrupted by KeyboardInterrupt().")
        self._staging_error: BaseException | None = self._interrupt
        self._voted = False
        self.was_reported = False
        """Whether its failure has already reached every rank's caller, as an interrupt."""
        self.task = threads.Task(self._run)
        """Done once the outcome is known and, on rank 0, retention has run."""
        self.thread: threading.Thread | None = None
        self.future: Future[Checkpoint] = Future()
        self.future.set_running_or_notify_cancel()

    def open(self, step: Any, state: Any, metrics: Any, metadata: Any) -> None:
        """Agree on the attempt. If this raises, it does on every rank, and nothing was written."""

        def prepare() -> tuple[int, _State]:
            number = checked_step(step)
            self._notes = _checked_metrics(metrics), records.checked_metadata(metadata)
            self._state = _State(state, self._channel.size)
            self.warnings = self._state.warnings
            return number, self._state

        name = self._planning.agree(prepare)
        attempt = catalog.parse_attempt(name)
        assert attempt is not None
        self._attempt, self._folder = attempt, self._root / name

    def stage(self, pool: Pool, reuse: Reuse | None) -> None:
        """Copy this rank's share. A failure here is reported through the vote, like any other."""
        self._writer = ShardWriter(self._folder, self._channel.rank, pool, reuse)
        try:
            items = []
            for local, node, boxes in self._planning.duties:
                parts = self._state.parts(local, boxes)
                size = sum(len(p) if isinstance(p, bytes) else p.nbytes for p in parts)
                items.append(Item(node, parts, size))
            self._writer.stage(items)
            self._staging_error = None
        except Exception as error:
            self._staging_error = error

    def release(self) -> None:
        """End the pause, however far `stage` has come. Safe to call again."""
        if hasattr(self, "_writer") and not self.task.has_begun:
            vars(self).pop("_state", None)
            self._pause = time.monotonic() - self._began
            self.was_reported = self._staging_error is self._interrupt and self._channel.size == 1
            self.thread = threading.Thread(target=self.task.run, name="shardkeep-save", daemon=True)
            try:
                threads.start(self.thread)
            except CheckpointError:
                self.task.run()  # The other ranks await a vote.

    def _run(self) -> None:
        try:
            checkpoint = self._commit()
        except BaseException as error:
            if self._job:
                log.error("The save of step %d failed: %s", self._attempt.step, error)
            self.future.set_exception(error)
            return
        if self._job:
            log.info(
                "Committed step %d to %s: %.1f MB, paused %.3f s, durable after %.2f s",
                *(checkpoint.step, checkpoint.path, checkpoint.nbytes / 1e6, self._pause),
                time.monotonic() - self._began,
            )
        self.future.set_result(checkpoint)
        if self._job:
            self._job.tidy(self._attempt)

    def _commit(self) -> Checkpoint:
        job, attempt = self._job, self._attempt
        rescue: Callable[[CheckpointError], CheckpointError] = (
            functools.partial(job.abort, attempt) if job else lambda error: error
        )
        try:
            record = self._channel.agree("commit", self._prepare, self._decide, rescue)
        except CheckpointError as error:
            undecided = job and not job.may_have_committed(attempt)
            if self._voted and not self._channel.was_answered and not undecided:
                raise unknown_outcome(self._folder, error) from error
            may_stand = isinstance(error, OutcomeUnknownError | SupersededError | RankLostError)
            if not (self._voted and may_stand):
                self._writer.withdraw()
            raise
        self._writer.committed()
        return catalog.describe(self._folder, records.decode_commit(record, self._folder.url))

    def _prepare(self) -> Shard:
        try:
            if self._staging_error:
                raise self._staging_error
            self._writer.flush()
            if self._job:
                self._job.prepare(self._attempt, self._planning.planner.manifest)
            shard = self._writer.finish()
        finally:
            self._writer.close()
        self._voted = True
        return shard

    def _decide(self, votes: Sequence[Any]) -> bytes:
        assert self._job is not None
        shards, manifest = [Shard(*vote) for vote in votes], self._planning.planner.manifest
        commit = self._job.commit(self._attempt, manifest, shards, self._notes, self._channel.name)
        return records.encode_commit(commit)


def differing_parameters(manifest: Manifest) -> str | None:
    """The warning for parameters that ranks should share, and do not."""
    seen: set[tuple[int, Any]] = set()
    names = []
    for index, node in enumerate(manifest.nodes):
        if node.flags & (PARAMETER | PER_RANK) == PARAMETER:
            if node.flags & DIFFERS or (node.parent, node.key) in seen:
                names.append(path_of(manifest.nodes, index))
            seen.add((node.parent, node.key))
    if not names:
        return None
    return (
        f"These parameters differ between ranks: {some(dict.fromkeys(names))}. Each rank's copy is "
        "saved, but cannot be exported or restored at another world size. If they are parts of "
        "larger tensors, return them from `state_dict` as shardkeep.Sharded."
    )


def checked_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 1 << 63:
            return number
    except TypeError:
        pass
    shown = repr(step) if isinstance(step, int | float | str) else f"a {type(step).__name__}"
    raise UsageError(f"`step` must be an int of at least 0, not {shown}.")


def _checked_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError(f"`metrics` must be a dict, not {type(metrics).__name__}.")
    checked = {}
    for name, value in (metrics or {}).items():
        if hasattr(value, "item") and all(n == 1 for n in getattr(value, "shape", ())):
            value = value.item()
        fits = type(value) in (float, bool, str, type(None))
        if type(name) is not str or not (fits or (type(value) is int and abs(value) < 1 << 63)):
            raise UsageError(
                f"The metric {name!r} is a {type(value).__name__}. `metrics` holds single numbers "
                "under str names; put anything else in `metadata` or in the state."
            )
        checked[name] = value
    return checked
