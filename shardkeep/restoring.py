"""The life of a restore: the coordinator picks, all ranks check, read and agree, then apply."""

from __future__ import annotations

import dataclasses
import functools
import operator
import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from shardkeep import records, sources
from shardkeep.coordinator.channel import Channel
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    UsageError,
    log,
    some,
    warn,
)
from shardkeep.schema import Checkpoint, Commit
from shardkeep.shard_io import catalog
from shardkeep.shard_io.shard_reader import MissingFileError, check_files
from shardkeep.shard_io.storage.place import Place
from shardkeep.sources import Opened
from shardkeep.state.capture import Capture
from shardkeep.state.restore import Restore


class _Chooser:
    """The coordinator's walk from the newest commit towards the oldest."""

    def __init__(self, place: Place, step: int | None) -> None:
        self._place = place
        self._step = step
        self._damage: dict[str, str] = {}
        self._last: catalog.Listed | None = None
        self._overtaken = 0

    def choose(self, reports: Sequence[Any]) -> Any:
        """The next checkpoint to try and the damage passed over, or None if there is no commit."""
        if any(step != self._step for step, _, _ in reports):
            raise UsageError("Every rank must ask for the same step. Nothing was changed.")
        if failure := reports[0][1]:
            self._judge(failure, unseen=any(unseen for _, _, unseen in reports))
        while found := catalog.candidates(self._place, self._step):
            untried = [listed for listed in found if listed.place.url not in self._damage]
            if not untried:
                raise CorruptCheckpointError(
                    f"No intact checkpoint{'' if self._step is None else ' of that step'} is left "
                    f"in {self._place}. {' '.join(list(self._damage.values())[:3])}"
                )
            self._last = listed = untried[0]
            try:
                commit = listed.intact_commit()
                check_files(listed.place, commit)
            except CorruptCheckpointError as error:
                self._judge(str(error), unseen=False)
                continue
            name = "" if listed.place.url == self._place.url else listed.place.name
            return name, records.encode_commit(commit), list(self._damage.values())
        return None

    def _judge(self, failure: str, *, unseen: bool) -> None:
        """It is damage only if the commit still stands: a live job may have deleted it."""
        assert self._last is not None
        place, commit = self._last.place, self._last.commit
        seen_here = unseen and catalog.MANIFEST in place.list()
        whole_here = seen_here and commit and not catalog.absent_files(place, commit.shards)
        if not catalog.look(place).committed:
            self._overtaken += 1
            catalog.check_overtaken(self._place, self._overtaken)
        elif whole_here:
            raise StorageError(
                f"{self._place} is not shared: rank 0 sees files there that other ranks do "
                f"not. {failure} Use a file system that all nodes mount, or an object store."
            )
        else:
            self._damage[place.url] = failure


class Restoring:
    """One collective restore. `run` returns None only if the place holds no commit."""

    def __init__(self, channel: Channel, place: Place, state: Any, strict: bool) -> None:
        self._channel = channel
        self._place = place
        self._state = state
        self._strict = strict
        self._opened: Opened | None = None
        self._unseen = False
        self._overwritten: set[Hashable] = set()
        self.resumed: tuple[str, Commit] | None = None
        """The directory's name and the record of what was restored, if it was one of ours."""

    def run(self, step: int | None, *, foreign: bool) -> Checkpoint | None:
        began = time.monotonic()
        chooser, failure = _Chooser(self._place, step), None
        while True:
            report = (step, failure, self._unseen)
            choice = self._channel.agree("restore", lambda r=report: r, chooser.choose)  # type: ignore[misc]
            if choice is None and failure:
                raise CheckpointNotFoundError(f"{self._place} was emptied while it was being read.")
            if choice is None and not foreign:
                return None
            try:
                checkpoint, warnings = self._attempt(choice)
                break
            except CorruptCheckpointError as error:
                if choice is None:
                    raise
                failure = str(error)
            finally:
                if self._opened:
                    self._opened.close()
        del self._capture, self._restore, self._opened  # While the collector is still paused.
        for message in warnings:
            warn(message)
        if self._channel.rank == 0:
            log.info(
                "Restored step %d from %s: %.1f MB in %.2f s",
                *(checkpoint.step, checkpoint.path, checkpoint.nbytes / 1e6),
                time.monotonic() - began,
            )
        return checkpoint

    def _attempt(self, choice: Any) -> tuple[Checkpoint, list[str]]:
        channel = self._channel
        self._opened, self._unseen = None, False
        missing, unexpected, mismatched = channel.agree(
            "check", lambda: self._check(choice), self._compare
        )
        assert self._opened is not None
        checkpoint, restore = self._opened.checkpoint, self._restore
        where = f"step {checkpoint.step}" if choice else checkpoint.path
        problems = _explain(where, missing, unexpected, mismatched)
        if problems and self._strict:
            changed = "The state is undefined." if self._overwritten else "Nothing was changed."
            raise StateMismatchError(f"{problems} {changed} Pass strict=False to restore the rest.")
        channel.agree("read", self._read)
        channel.agree("apply", restore.apply)
        self.resumed = self._chosen if choice else None
        warnings = restore.warnings()
        if problems:
            warnings.append(f"{problems} The rest was restored.")
        if choice and choice[2]:
            warnings.append(f"Fell back to {where}, past damage: {' '.join(choice[2][:3])}")
        names = tuple(path for path, _ in mismatched)
        return dataclasses.replace(
            checkpoint, missing=missing, unexpected=unexpected, mismatched=names
        ), warnings

    @functools.cached_property
    def _capture(self) -> Capture:
        return Capture(self._state, self._channel.size, bare=True)

    def _check(self, choice: Any) -> Any:
        capture = self._capture
        try:
            if choice is None:
                entries = self._state if isinstance(self._state, dict) else None
                self._opened = sources.open_foreign(self._place, None, entries)
            else:
                folder = self._place / choice[0] if choice[0] else self._place
                commit = records.decode_commit(choice[1], folder.url)
                self._chosen = (folder.name, commit)
                self._opened = sources.open_checkpoint(folder, commit)
            source = self._opened.source
            self._restore = Restore(capture, source, self._channel.rank, self._channel.size)
        except MissingFileError:
            self._unseen = self._channel.rank != 0
            raise
        found, count = self._restore.findings, len(source.manifest.nodes)
        mismatched = list(found.mismatched.items())
        return found.missing, mismatched, _mask(found.taken, count), _mask(found.passed_over, count)

    def _compare(self, reports: Sequence[Any]) -> Any:
        """What no rank has a place for is unexpected. Pipeline stages pass over each other's."""
        taken, passed_over = (
            functools.reduce(operator.or_, (np.frombuffer(r[i], np.uint8) for r in reports))
            for i in (2, 3)
        )
        unexpected = np.flatnonzero(np.unpackbits(passed_over & ~taken)).tolist()
        return (
            list(dict.fromkeys(path for report in reports for path in report[0])),
            list(dict.fromkeys(map(self._restore.tree.path, unexpected))),
            list(dict(item for report in reversed(reports) for item in report[1]).items()),
        )

    def _read(self) -> None:
        before, self._overwritten = self._overwritten, self._restore.overwritten()
        if before - self._overwritten:
            raise StateMismatchError(
                "Part of the state was filled from a damaged checkpoint, and the older one does "
                "not replace all of it. Build the state again, and restore with `step=`."
            )
        try:
            self._restore.read()
        except MissingFileError:
            self._unseen = self._channel.rank != 0
            raise


def _mask(indexes: set[int], count: int) -> bytes:
    mask = np.zeros(count, dtype=bool)
    mask[list(indexes)] = True
    return np.packbits(mask).tobytes()


def _explain(where: str, missing: Any, unexpected: Any, mismatched: Any) -> str:
    sentences = []
    if mismatched:
        (path, (there, here)), *others = mismatched
        more = f" (and {len(others)} more: {some(path for path, _ in others)})" if others else ""
        sentences.append(f"{path} {there} in {where} but {here} here{more}.")
    if missing:
        sentences.append(f"Missing from {where}: {some(missing, 10)}.")
    if unexpected:
        sentences.append(f"Unexpected in {where}: {some(unexpected, 10)}.")
    return " ".join(sentences)
