"""The life of a restore: the coordinator chooses, then all ranks check, read and apply."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from shardkeep.common import records, timings
from shardkeep.common.devices import Moves
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.schema import Checkpoint, Commit, Source, Step
from shardkeep.common.threads import ensuring
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.session import Job
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    log,
)
from shardkeep.formats.selection import Only, Selection
from shardkeep.restoring import comparison, indexes, sources
from shardkeep.restoring.comparison import Checked, Differences
from shardkeep.restoring.renaming import Rename, rule_for, selecting
from shardkeep.restoring.select import Finder, Offer
from shardkeep.shard_io.catalog import MissingFileError
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state import handlers
from shardkeep.state.capture import Captured, capture
from shardkeep.state.restore.match import Match, match

T = TypeVar("T")


class Restored(NamedTuple):
    checkpoint: Checkpoint | None
    """None if the root holds no commit."""
    warnings: list[str]


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of one restore."""

    channel: Channel
    place: StoragePath
    state: Any
    step: Step
    strict: bool
    takes_foreign: bool
    """Whether a place with no commit is opened as another tool's checkpoint."""
    job: Job | None = None
    """The job that resumes, which goes on from the checkpoint and remembers any damage."""
    rename: Rename = None
    only: Only = None
    moves: Moves = (None, None)
    entries: Callable[[Commit], tuple[Any, ...]] | None = None
    """The keys of `state` to restore, where that depends on the checkpoint that is tried."""
    finder: Finder | None = None
    """By default, one that looks in `place` alone."""


def run(request: Request) -> Checkpoint | None:
    """The whole call, with its warnings."""

    def rounds() -> Checkpoint | None:
        with gc_paused():
            restored = _restore(request)
        shared_warnings.announce(request.channel, restored.warnings)
        return restored.checkpoint

    # Modules are loaded under `no_grad`, and Ctrl-C could land just where that is left.
    keep_grad_mode = functools.partial(torch.set_grad_enabled, torch.is_grad_enabled())
    return ensuring(keep_grad_mode, lambda: request.channel.run_call(rounds))


def _restore(request: Request) -> Restored:
    """Restore the newest checkpoint, or if that is damaged the newest intact one on its line."""
    channel, timer = request.channel, PhaseTimer("restore")
    if request.job and request.job.reuse:
        request.job.reuse.forget_files()  # They may be the very files that turn out damaged.
    handlers.before_restore(request.state)  # Even if there turns out to be nothing to restore.
    finder = request.finder or Finder(channel, request.place, request.step, request.job)

    # The state is walked once, inside a round, so that an error in it reaches every rank.
    @functools.cache
    def live(keys: tuple[Any, ...] | None) -> Captured:
        state = request.state if keys is None else {key: request.state[key] for key in keys}
        return capture(state, channel.size, restoring=True)

    failure, missed = None, False
    spoiled: set[int] = set()
    while True:
        with timer.phase("choose"):
            offer = finder.ask(failure, missed_a_file=missed)
        if offer is None and failure:
            raise CheckpointNotFoundError(
                f"{request.place} was pruned or emptied while it was being read. `shardkeep.pin` "
                "and `shardkeep.follow` keep a checkpoint from retention."
            )
        if offer is None and not request.takes_foreign:
            warnings = channel.agree("look", decide=lambda _: finder.of_other_tools())
            finder.finish()
            return Restored(None, [*finder.notices, *warnings])
        try:
            restored = _restore_from(request, finder, offer, live, spoiled, timer)
            break
        except CorruptCheckpointError as error:
            if offer is None:
                raise
            missed = channel.rank != 0 and channel.failed_with is MissingFileError
            failure = str(error)
    finder.finish()
    if channel.rank == 0 and (checkpoint := restored.checkpoint):
        log.info(
            "Restored step %d from %s: %.1f MB in %.2f s",
            *(checkpoint.step, checkpoint.path, checkpoint.nbytes / 1e6),
            checkpoint.timings["total"],
            extra=timings.attributes(checkpoint),
        )
    return restored


def _restore_from(
    request: Request,
    finder: Finder,
    offer: Offer | None,
    live: Callable[[Any], Captured],
    spoiled: set[int],
    timer: PhaseTimer,
) -> Restored:
    """One try. `spoiled` has the addresses of the tensors that damaged checkpoints have filled."""
    channel = request.channel
    relay = finder.relay(offer) if offer else None
    opened: list[Source] = []
    matched: list[Match] = []

    own: list[float] = []
    """The seconds of this rank's own work."""

    def timed(work: Callable[[], T]) -> T:
        began = time.monotonic()
        try:
            return work()
        finally:
            own.append(time.monotonic() - began)

    def agree_on_reads(topic: str, work: Callable[[], Any], *decide: Any) -> Any:
        report = functools.partial(timed, work)
        return channel.agree(topic, relay.together(report) if relay else report, *decide)

    def source_of_offer() -> Any:
        if not opened:
            opened.append(finder.open(offer, relay) if offer else sources.foreign(request.place))
        return opened[0]

    def check() -> Checked:
        keys = None
        if request.entries and offer:
            keys = request.entries(records.decode_commit(offer.record, request.place.url))
        captured = live(keys)
        source = _as_asked(source_of_offer(), request)
        matched.append(match(captured, source, channel.rank, channel.size, moves=request.moves))
        return comparison.checked(matched[0])

    def compare(reports: list[Any]) -> Differences:
        return comparison.compare(matched[0], reports)

    def read() -> None:
        _read(matched[0], spoiled)
        if relay and relay.has_copies:  # The warnings need this index, which a peer may hold.
            opened[0].unsaved(matched[0].tree.rank)

    def apply() -> float:
        timed(matched[0].apply)
        return sum(own)

    def rounds() -> Restored:
        shares = offer is not None and not offer.on_nodes and indexes.are_shared(channel)
        with timer.phase("match"):
            if shares:
                indexes.share_for_values(channel, source_of_offer)
            answer = agree_on_reads("check", check, compare)
        (source,), (mine,), differences = opened, matched, Differences(*answer)
        where = f"step {source.checkpoint.step}" if offer else source.checkpoint.path
        problems = comparison.explain(where, differences)
        changed = "The state is undefined." if spoiled else "Nothing was changed."
        if differences.hint and not differences.is_excusable:
            raise StateMismatchError(f"{problems} {changed} {differences.hint}")
        if problems and request.strict:
            advice = f"{differences.hint} Pass strict=False to restore the rest."
            raise StateMismatchError(f"{problems} {changed} {advice.lstrip()}")
        if differences.order:
            mine.changes.follow(differences.order)
        if differences.elsewhere is not None:
            channel.agree("settle", lambda: comparison.settle(mine, differences))

        try:
            with timer.phase("read"):
                if shares:
                    indexes.share_for_tensors(channel, source_of_offer(), mine)
                agree_on_reads("read", read)
        except CorruptCheckpointError:
            spoiled.update(mine.overwritten())
            raise
        with timer.phase("apply"):
            slowest = channel.agree("apply", apply, timings.slowest)
        if offer:
            finder.restored(
                offer, source_of_offer(), in_full=differences.takes_all and not problems
            )

        warnings = [*finder.notices, *mine.warnings(channel.size)]
        warnings += relay.warnings() if relay else []
        if problems:
            warnings.append(
                f"{problems} {'The rest' if differences.fills else 'Nothing'} was restored."
            )
        if offer and offer.damage:
            warnings.append(f"Fell back to {where}, past damage: {' '.join(offer.damage[:3])}")
        checkpoint = dataclasses.replace(
            source.checkpoint,
            missing=differences.missing,
            unexpected=differences.unexpected,
            mismatched=tuple(path for path, _ in differences.mismatched),
            pinned=offer is not None and offer.is_pinned,
            timings=timer.seconds | {"total": timer.elapsed(), "slowest_rank": slowest},
        )
        return Restored(checkpoint, warnings)

    def close() -> None:
        for source in opened:
            source.close()
        if relay:
            relay.close()

    return ensuring(close, rounds)


def _as_asked(source: Source, request: Request) -> Source:
    wanted = Selection(request.only)
    source = sources.renamed(source, rule_for(request.rename, wanted.single))
    if wanted.paths is None:
        return source
    rule = selecting(wanted.paths, unwraps=wanted.is_single)
    return sources.RenamedSource(source, rule, drops_state=False)


def _read(mine: Match, spoiled: set[int]) -> None:
    if spoiled and spoiled - mine.overwritten():
        raise StateMismatchError(
            "Part of the state was filled from a damaged checkpoint, and the older one does "
            "not replace all of it. Build the state again, and restore with `step=`."
        )
    mine.read()
