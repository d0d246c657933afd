"""One restore, from top to bottom: choose a checkpoint, match it, read it, and apply it."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import records, timings
from shardkeep.common.devices import Moves
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.schema import DAMAGED, PINNED, Checkpoint, Commit, Source
from shardkeep.common.threads import reusing_call_thread
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    log,
    some,
)
from shardkeep.formats.selection import Only
from shardkeep.restoring import comparison, live_scan, select, shared_crcs, sources
from shardkeep.restoring.averaged_source import foreign_parts
from shardkeep.restoring.averaging import LocatedAverage
from shardkeep.restoring.comparison import Differences, RankComparison, Unrestored
from shardkeep.restoring.renaming import Rename
from shardkeep.restoring.select import Candidate, Candidates, Rejection
from shardkeep.restoring.shared_reads import SharedReader
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io.catalog import MissingFileError, cautions
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state import handlers
from shardkeep.state.capture import Captured, capture
from shardkeep.state.restore.match import Match, match
from shardkeep.state.restore.paths import Paths, checked


class _Ours(NamedTuple):
    """A Shardkeep checkpoint, and the candidates that it was selected from."""

    candidate: Candidate
    candidates: Candidates


class _Foreign(NamedTuple):
    """Another tool's checkpoint."""

    path: StoragePath


class _Averaged(NamedTuple):
    """An average, and the checkpoints that rank 0 has chosen for it."""

    average: LocatedAverage
    names: Sequence[str | None]


_Choice = _Ours | _Foreign | _Averaged


class _Scanned(NamedTuple):
    diverged: Sequence[str] = ()
    warnings: Sequence[str] = ()


class _Applied(NamedTuple):
    slowest_rank: int
    unrestored: Unrestored
    in_full: bool
    needs_scan: bool
    """Whether a job goes on from a checkpoint that was not scanned for NaNs."""


_EMPTY = Round[None, Sequence[str]]("empty")
_AVERAGE = Round[str, Sequence[str | None]]("average")
_MATCH = Round[RankComparison, Differences]("match")
_APPLY = Round[tuple[float, Unrestored], _Applied]("apply")
"""Each rank reports its seconds of work, and the paths that its loading code has not restored."""
_SCAN = Round[Sequence[str], _Scanned]("scan")
_SKIP = "What `skip=` names need not match, and keeps its live value."


@dataclasses.dataclass(frozen=True)
class RestoreOptions:
    strict: bool = True
    rename: Rename = None
    only: Only = None
    skip: Paths = None
    grow: Paths = None
    takes_foreign: bool = False
    """Whether a path that has no commit is opened as another tool's checkpoint."""
    moves: Moves = (None, None)
    keys_for: Callable[[Commit], tuple[Any, ...]] | None = None
    """The keys of the state to restore, where that depends on the checkpoint that is tried."""


def restore(
    channel: Channel, origin: Candidates | LocatedAverage, state: Any, options: RestoreOptions
) -> Checkpoint | None:
    """Collective: restore an average, or the first intact candidate. None if there is no commit."""
    # This puts the grad mode back, in case Ctrl-C leaves a `no_grad` in the user's code open.
    with torch.set_grad_enabled(torch.is_grad_enabled()), channel.call():
        with gc_paused(), reusing_call_thread():
            handlers.before_restore(state)  # Even if there turns out to be nothing to restore.
            checkpoint, warnings = _Restore(channel, state, options).run(origin)
        if checkpoint and channel.rank == 0:
            log.info(
                "Restored step %s from %s: %.1f MB in %.2f s",
                checkpoint.step,
                checkpoint.path,
                checkpoint.nbytes / 1e6,
                checkpoint.timings["total"],
                extra=timings.attributes(checkpoint),
            )
        shared_warnings.announce(channel, warnings)
    return checkpoint


class _Restore:
    """Every error in a round is raised on all ranks, so they all take the same path."""

    def __init__(self, channel: Channel, state: Any, options: RestoreOptions) -> None:
        self._channel, self._state, self._options = channel, state, options
        self._timer = PhaseTimer("restore")
        self._captured: dict[tuple[Any, ...] | None, Captured] = {}
        self._filled_from_damaged: set[int] = set()
        """The addresses of the tensors that a damaged checkpoint has overwritten."""
        self._own_seconds = 0.0
        self._missed_a_file = False

    def run(self, origin: Candidates | LocatedAverage) -> tuple[Checkpoint | None, list[str]]:
        """Returns the checkpoint and the warnings."""
        if isinstance(origin, LocatedAverage):
            return self._restore(self._choose_for(origin))
        return self._restore_first_intact(origin)

    def _choose_for(self, average: LocatedAverage) -> _Averaged:
        with self._timer.phase("choose"), self._channel.round(_AVERAGE) as choosing:
            if summaries := choosing.gather(average.summary()):
                choosing.broadcast(average.choose(summaries))
        return _Averaged(average, choosing.answer)

    def _restore_first_intact(self, candidates: Candidates) -> tuple[Checkpoint | None, list[str]]:
        rejection = None
        while True:
            with self._timer.phase("choose"):
                candidate, warnings = candidates.select(rejection)
            if candidate is None and rejection:
                raise CheckpointNotFoundError(
                    f"{candidates.path} was pruned or emptied while it was being read. "
                    "`shardkeep.pin` and `shardkeep.follow` keep a checkpoint from retention."
                )
            if candidate is None and not self._options.takes_foreign:
                return None, [*warnings, *self._start_afresh(candidates)]
            choice = _Ours(candidate, candidates) if candidate else _Foreign(candidates.path)
            self._own_seconds, self._missed_a_file = 0.0, False
            try:
                checkpoint, more_warnings = self._restore(choice)
                return checkpoint, [*warnings, *more_warnings]
            except CorruptCheckpointError as error:
                if isinstance(choice, _Foreign):
                    raise
                rejection = Rejection(str(error), self._missed_a_file and self._channel.rank != 0)

    def _restore(self, choice: _Choice) -> tuple[Checkpoint, list[str]]:
        channel, timer = self._channel, self._timer
        ours = choice if isinstance(choice, _Ours) else None
        reader = ours.candidates.shared_reader(ours.candidate) if ours else None
        with contextlib.ExitStack() as stack:
            if reader:
                stack.callback(reader.close)

            # Check: match the live state against the manifest. Nothing is changed yet.
            with timer.phase("match"), channel.round(_MATCH) as checking:
                with self._own_work(reader):
                    live = self._capture(choice)
                    source = stack.enter_context(contextlib.closing(_open(choice, reader, channel)))
                    matched = self._match(live, source)
                if reports := checking.gather(comparison.of_rank(matched)):
                    checking.broadcast(comparison.compare(matched, reports))
            differences = checking.answer
            where = f"step {source.checkpoint.step}" if ours else source.checkpoint.path
            mismatches = comparison.explain(where, differences)
            if mismatches and isinstance(source, CheckpointSource) and source.commit.thinned:
                mismatches += f" It was thinned, which dropped {some(source.commit.thinned, 10)}."
            self._raise_if_mismatched(mismatches, differences)
            self._align_ranks(matched, differences)

            # Read: fill the tensors. Each block is verified before it is copied.
            with timer.phase("read"), self._noting_damage(matched):
                with channel.all_or_none("read"), self._own_work(reader):
                    self._read(matched, source, reader)
                for part in foreign_parts(source):
                    shared_crcs.check(channel, part)

            # Apply: call `load_state_dict`, and put plain values in place.
            with timer.phase("apply"), channel.round(_APPLY) as applying:
                with self._own_work(None):
                    matched.apply()
                if results := applying.gather((self._own_seconds, comparison.reported(matched))):
                    applying.broadcast(_combine(results, choice, source, differences))
            slowest_rank, unrestored, in_full, needs_scan = applying.answer
            of_scan: Sequence[str] = ()
            if ours:
                assert isinstance(source, CheckpointSource)
                diverged, of_scan = self._set_baseline(ours, source, matched, needs_scan=needs_scan)
                ours.candidates.note_restored(
                    ours.candidate, source, in_full=in_full, diverged=diverged
                )

            warnings = [*of_scan, *matched.warnings(), *(reader.warnings() if reader else ())]
        if mismatches:
            what = "The rest" if differences.fills else "Nothing"
            warnings.append(f"{mismatches} {what} was restored.")
        marks = source.checkpoint.marks
        if ours:
            if damage := ours.candidate.damage:
                warnings.append(f"Fell back to {where}, past damage: {' '.join(damage[:3])}")
            warnings += ours.candidate.warnings
            marks = marks.union(ours.candidate.marks) - ({DAMAGED} if in_full else set())
            warnings += cautions.of_marks(source.checkpoint.path, marks)
        checkpoint = dataclasses.replace(
            source.checkpoint,
            missing=unrestored.missing,
            unexpected=unrestored.unexpected,
            mismatched=unrestored.mismatched,
            pinned=PINNED in marks,
            marks=marks,
            timings=timer.seconds | {"total": timer.elapsed(), "slowest_rank": slowest_rank},
        )
        return checkpoint, warnings

    def _set_baseline(
        self, ours: _Ours, source: CheckpointSource, matched: Match, *, needs_scan: bool
    ) -> _Scanned:
        """Tell the job which tensors it has resumed, and which are non-finite to begin with."""
        candidate, candidates = ours
        coordinator, renamed = candidates.coordinator, matched.tree.source
        if not needs_scan:
            if coordinator:
                saved = source.commit.non_finite
                non_finite = saved and sources.renamed_paths(renamed, saved)
                coordinator.divergence.set_baseline(non_finite, renamed.manifest)
            return _Scanned()
        state = self._part_of_state(self._keys_for(ours))
        with self._channel.round(_SCAN) as scanning:
            by_rank = scanning.gather(live_scan.non_finite_paths(state, self._channel.size))
            if coordinator:
                paths = {path for own in by_rank for path in own}
                root = candidates.path if candidate.name else candidates.path.parent
                warnings = (
                    live_scan.warnings_if_diverged(root, source.commit, paths) if paths else []
                )
                coordinator.divergence.set_baseline(() if warnings else paths, renamed.manifest)
                scanning.broadcast(_Scanned(sorted(paths) if warnings else (), warnings))
        return scanning.answer

    def _start_afresh(self, candidates: Candidates) -> Sequence[str]:
        with self._channel.round(_EMPTY) as looking:
            if looking.gather(None):
                looking.broadcast(select.warn_of_other_tools(candidates.path))
        candidates.note_empty()
        return looking.answer

    def _capture(self, choice: _Choice) -> Captured:
        """The live state. A fallback uses it again, so that each `state_dict` is called once."""
        if (keys := self._keys_for(choice)) not in self._captured:
            state = self._part_of_state(keys)
            self._captured[keys] = capture(state, self._channel.size, restoring=True)
        return self._captured[keys]

    def _keys_for(self, choice: _Choice) -> tuple[Any, ...] | None:
        if not (isinstance(choice, _Ours) and self._options.keys_for):
            return None
        commit = records.decode_commit(choice.candidate.record, choice.candidates.path.url)
        return self._options.keys_for(commit)

    def _part_of_state(self, keys: tuple[Any, ...] | None) -> Any:
        return self._state if keys is None else {key: self._state[key] for key in keys}

    def _match(self, live: Captured, source: Source) -> Match:
        options = self._options
        wanted = sources.for_restore(
            source, only=options.only, rename=options.rename, strict=options.strict
        )
        rank, size = self._channel.rank, self._channel.size
        skip, grow = checked("skip", options.skip), checked("grow", options.grow)
        return match(
            live,
            wanted,
            rank,
            size,
            moves=options.moves,
            strict=options.strict,
            skip=skip,
            grow=grow,
        )

    def _raise_if_mismatched(self, mismatches: str, differences: Differences) -> None:
        effect = "The state is undefined." if self._filled_from_damaged else "Nothing was changed."
        if not differences.is_excusable:
            raise StateMismatchError(f"{mismatches} {effect} {differences.hint}")
        if mismatches and self._options.strict:
            advice = f"{differences.hint} Pass strict=False to restore the rest. {_SKIP}"
            raise StateMismatchError(f"{mismatches} {effect} {advice.lstrip()}")

    def _align_ranks(self, matched: Match, differences: Differences) -> None:
        """Adopt the common order of loading, and leave out what belongs to other ranks' objects."""
        if differences.order:
            matched.changes.follow(differences.order)
        if differences.first_alike:
            first_alike = {
                name: ranks[self._channel.rank] for name, ranks in differences.first_alike
            }
            matched.resharder.share_streams(first_alike)
        if differences.elsewhere is not None:
            with self._channel.all_or_none("settle"):
                comparison.settle(matched, differences)

    def _read(self, matched: Match, source: Source, reader: SharedReader | None) -> None:
        if self._filled_from_damaged and self._filled_from_damaged - matched.overwritten():
            raise StateMismatchError(
                "Part of the state was filled from a damaged checkpoint, and the older one does "
                "not replace all of it. Build the state again, and restore with `step=`."
            )
        matched.read()
        if reader and reader.reads_from_nodes:
            # `apply` needs this rank's index, and only a peer may have it. So fetch it now.
            source.unsaved_buffers(matched.tree.rank)

    @contextlib.contextmanager
    def _noting_damage(self, matched: Match) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError:
            self._filled_from_damaged.update(matched.overwritten())
            raise

    @contextlib.contextmanager
    def _own_work(self, reader: SharedReader | None) -> Iterator[None]:
        """Time this rank's part of a round. With a `reader`, then serve the other ranks."""
        with reader.serving() if reader else contextlib.nullcontext():
            began = time.monotonic()
            try:
                yield
            except MissingFileError:
                self._missed_a_file = True
                raise
            finally:
                self._own_seconds += time.monotonic() - began


def _open(choice: _Choice, reader: SharedReader | None, channel: Channel) -> Source:
    if isinstance(choice, _Averaged):
        return choice.average.open(choice.names, channel.rank, channel.size)
    if isinstance(choice, _Foreign):
        return sources.foreign(choice.path)
    folder = choice.candidates.folder(choice.candidate)
    commit = records.decode_commit(choice.candidate.record, folder.url)
    return CheckpointSource(folder, commit, reader)


def _combine(
    results: Sequence[tuple[float, Unrestored]],
    choice: _Choice,
    source: Source,
    differences: Differences,
) -> _Applied:
    """On rank 0."""
    seconds, reported = zip(*results, strict=True)
    unrestored = comparison.union([differences.unrestored(), *reported])
    in_full = differences.takes_all and not any(unrestored)
    coordinator = choice.candidates.coordinator if isinstance(choice, _Ours) else None
    is_unscanned = isinstance(source, CheckpointSource) and source.commit.non_finite is None
    needs_scan = bool(coordinator and coordinator.divergence.is_on and is_unscanned)
    return _Applied(timings.slowest(seconds), unrestored, in_full, needs_scan)
