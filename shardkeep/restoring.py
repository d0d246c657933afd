"""The life of a restore: the coordinator chooses, then all ranks check, read and apply."""

from __future__ import annotations

import dataclasses
import functools
import operator
import posixpath
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkeep import records, sources
from shardkeep.coordinator.channel import Channel
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    UsageError,
    log,
    some,
)
from shardkeep.job import Job
from shardkeep.schema import Checkpoint, Source
from shardkeep.shard_io import other_tools
from shardkeep.shard_io.catalog import MissingFileError
from shardkeep.shard_io.chooser import Chooser
from shardkeep.shard_io.storage.place import Place
from shardkeep.state.capture import Captured, capture
from shardkeep.state.matching.match import Match, match
from shardkeep.threads import ensuring


class Asking(NamedTuple):
    """Every rank's first message, and its message after each checkpoint that has failed."""

    step: int | None
    failure: str | None = None
    missed_a_file: bool = False


class Offer(NamedTuple):
    """The checkpoint that the coordinator has chosen."""

    name: str
    """Of its directory in the source; empty if the source is that directory."""
    record: bytes
    damage: Sequence[str]
    """What was wrong with the newer ones."""


class Checked(NamedTuple):
    """One rank's findings. The last two are bit masks of nodes."""

    missing: Sequence[str]
    mismatched: Sequence[tuple[str, tuple[str, str]]]
    taken: bytes
    passed_over: bytes


class Differences(NamedTuple):
    """How the whole job's state and the checkpoint differ."""

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    mismatched: Sequence[tuple[str, tuple[str, str]]]


class Restored(NamedTuple):
    checkpoint: Checkpoint | None
    """None if the root holds no commit."""
    warnings: list[str]


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of one restore."""

    channel: Channel
    place: Place
    state: Any
    step: int | None
    strict: bool
    takes_foreign: bool
    """Whether a place with no commit is opened as another tool's checkpoint."""
    job: Job | None = None
    """The job that resumes, which goes on from the checkpoint and remembers any damage."""


def restore(request: Request) -> Restored:
    """Restore the newest checkpoint, or if that is damaged the newest intact one on its line."""
    channel, began = request.channel, time.monotonic()
    if request.job and request.job.reuse:
        request.job.reuse.forget_files()  # They may be the very files that turn out damaged.
    chooser = Chooser(request.place, request.step, falls_back=True)
    # The state is walked once, inside a round, so that an error in it reaches every rank.
    live = functools.cache(lambda: capture(request.state, channel.size, restoring=True))
    asking = Asking(request.step)
    spoiled: set[int] = set()
    while True:
        offer = _ask(request, chooser, asking)
        if offer is None and asking.failure:
            raise CheckpointNotFoundError(f"{request.place} was emptied while it was being read.")
        if offer is None and not request.takes_foreign:
            warnings = channel.agree("look", decide=lambda _: _of_other_tools(request.place))
            return Restored(None, list(warnings))
        try:
            restored = _restore_from(request, offer, live, spoiled)
            break
        except CorruptCheckpointError as error:
            if offer is None:
                raise
            missed = channel.rank != 0 and channel.failed_with is MissingFileError
            asking = Asking(request.step, str(error), missed)
    if channel.rank == 0 and (checkpoint := restored.checkpoint):
        log.info(
            "Restored step %d from %s: %.1f MB in %.2f s",
            *(checkpoint.step, checkpoint.path, checkpoint.nbytes / 1e6, time.monotonic() - began),
        )
    return restored


def _of_other_tools(root: Place) -> list[str]:
    """The warning for a root with no commit, if training seems to have saved there before."""
    if not (found := other_tools.checkpoints_in(root)):
        return []
    return [
        f"{root} holds no Shardkeep checkpoint, so nothing was resumed, but it seems to hold "
        f"another tool's: {some(found)}. To start from one, pass its path to `shardkeep.restore`."
    ]


def _ask(request: Request, chooser: Chooser, asking: Asking) -> Offer | None:
    def choose(messages: Sequence[Any]) -> Offer | None:
        askings = [Asking(*message) for message in messages]
        if any(it.step != asking.step for it in askings):
            raise UsageError("Every rank must ask for the same step. Nothing was changed.")
        try:
            if asking.failure:
                missed = any(it.missed_a_file for it in askings)
                chooser.reject(asking.failure, missing_elsewhere=missed)
            choice = chooser.choose()
        finally:  # The job may go on after a resume that has failed.
            if request.job:
                for url in chooser.damage:
                    request.job.lead.standing.found(posixpath.basename(url), damaged=True)
        if choice is None:
            return None
        name = "" if choice.folder.url == request.place.url else choice.folder.name
        return Offer(name, records.encode_commit(choice.commit), list(chooser.damage.values()))

    answer = request.channel.agree("restore", lambda: asking, choose)
    return answer and Offer(*answer)


def _restore_from(
    request: Request, offer: Offer | None, live: Callable[[], Captured], spoiled: set[int]
) -> Restored:
    """One try. `spoiled` has the addresses of the tensors that damaged checkpoints have filled."""
    channel = request.channel
    opened: list[Source] = []
    matched: list[Match] = []

    def check() -> Checked:
        captured = live()
        opened.append(_open(request, offer))
        matched.append(match(captured, opened[0], channel.rank, channel.size))
        return _checked(matched[0])

    def rounds() -> Restored:
        answer = channel.agree("check", check, lambda messages: _compare(matched[0], messages))
        (source,), (mine,), differences = opened, matched, Differences(*answer)
        where = f"step {source.checkpoint.step}" if offer else source.checkpoint.path
        problems = _explain(where, differences)
        if problems and request.strict:
            changed = "The state is undefined." if spoiled else "Nothing was changed."
            raise StateMismatchError(f"{problems} {changed} Pass strict=False to restore the rest.")

        try:
            channel.agree("read", lambda: _read(mine, spoiled))
        except CorruptCheckpointError:
            spoiled.update(mine.overwritten())
            raise
        channel.agree("apply", mine.apply)
        if request.job and channel.rank == 0 and isinstance(source, sources.CheckpointSource):
            request.job.lead.resumed(source.folder.name, source.commit, in_full=not problems)

        warnings = mine.warnings(channel.size)
        if problems:
            warnings.append(f"{problems} The rest was restored.")
        if offer and offer.damage:
            warnings.append(f"Fell back to {where}, past damage: {' '.join(offer.damage[:3])}")
        checkpoint = dataclasses.replace(
            source.checkpoint,
            missing=differences.missing,
            unexpected=differences.unexpected,
            mismatched=tuple(path for path, _ in differences.mismatched),
        )
        return Restored(checkpoint, warnings)

    def close() -> None:
        for source in opened:
            source.close()

    return ensuring(close, rounds)


def _open(request: Request, offer: Offer | None) -> Source:
    if offer is None:
        return sources.foreign_state(request.place, request.state)
    folder = request.place / offer.name if offer.name else request.place
    return sources.CheckpointSource(folder, records.decode_commit(offer.record, folder.url))


def _checked(mine: Match) -> Checked:
    def mask(indexes: set[int]) -> bytes:
        bits = np.zeros(len(mine.tree.nodes), dtype=bool)
        bits[list(indexes)] = True
        return np.packbits(bits).tobytes()

    found = mine.findings
    return Checked(
        found.missing, list(found.mismatched.items()), mask(found.taken), mask(found.passed_over)
    )


def _compare(mine: Match, messages: Sequence[Any]) -> Differences:
    """A node is unexpected only if no rank takes it: pipeline stages pass over each other's."""

    def union(masks: Any) -> Any:
        return functools.reduce(operator.or_, (np.frombuffer(mask, np.uint8) for mask in masks))

    ranks = [Checked(*message) for message in messages]
    untaken = union(it.passed_over for it in ranks) & ~union(it.taken for it in ranks)
    unexpected = np.flatnonzero(np.unpackbits(untaken)).tolist()
    return Differences(
        tuple(dict.fromkeys(path for it in ranks for path in it.missing)),
        tuple(dict.fromkeys(map(mine.tree.path, unexpected))),
        list(dict(item for it in reversed(ranks) for item in it.mismatched).items()),
    )


def _read(mine: Match, spoiled: set[int]) -> None:
    if spoiled and spoiled - mine.overwritten():
        raise StateMismatchError(
            "Part of the state was filled from a damaged checkpoint, and the older one does "
            "not replace all of it. Build the state again, and restore with `step=`."
        )
    mine.read()


def _explain(where: str, differences: Differences) -> str:
    sentences = []
    if differences.mismatched:
        (path, (there, here)), *others = differences.mismatched
        more = f" (and {len(others)} more: {some(path for path, _ in others)})" if others else ""
        sentences.append(f"{path} {there} in {where} but {here} here{more}.")
    if differences.missing:
        sentences.append(f"Missing from {where}: {some(differences.missing, 10)}.")
    if differences.unexpected:
        sentences.append(f"Unexpected in {where}: {some(differences.unexpected, 10)}.")
    return " ".join(sentences)
