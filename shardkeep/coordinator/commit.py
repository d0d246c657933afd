"""The coordinator's acts on storage: claim, prepare, commit, abort, and tidy up afterwards.

`docs/protocol.md` says why each is in this order. Nothing here talks to other ranks.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from shardkeep import records
from shardkeep.coordinator.retention import Kept, Rules
from shardkeep.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    OutcomeUnknownError,
    StorageError,
    SupersededError,
    UsageError,
    log,
    warn,
)
from shardkeep.schema import Claim, Commit, Shard
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.storage.place import Place

_VISIBLE_WITHIN = 5.0

_earlier_saves: dict[tuple[int, str], Attempt] = {}
"""This process's last attempt at each fixed path, so that calls of `save` share one claim."""


class Job:
    """One job's standing in one root. Making it reads the root and writes nothing."""

    def __init__(self, root: Place, rules: Rules, *, fixed: bool) -> None:
        self.root = root
        self._rules = rules
        self._fixed = fixed
        _check_is_folder(root)
        claims = catalog.claims(root)
        jobs = [*claims, *(attempt.job for attempt in catalog.attempts(root))]
        writer = f"{time.time_ns() // 1000:014x}{secrets.token_hex(4)}"
        self.id = JobId(max((job.epoch for job in jobs), default=0) + 1, writer)
        self._number = 0
        earlier = _earlier_saves.pop((os.getpid(), root.url), None) if fixed else None
        if earlier and earlier.job in claims and earlier.job == max(jobs):
            self.id, self._number = earlier.job, earlier.number + 1
        self._claimed = self._secured = self.id in claims
        self._root_checked = False
        self._begun: Attempt | None = None
        self._superseded: SupersededError | None = None
        self._run = str(self.id)
        self._parent: str | None = None
        self._resumed: Attempt | None = None
        self._counted: dict[Attempt, Kept] = {}
        self._undeleted: set[Attempt] = set()
        self._untidy = True
        self._warned_of_metric = False
        self.notice: str | None = None
        """A warning for the caller, set by the first `begin`."""

    def resumed(self, name: str, commit: Commit) -> None:
        """Continue that checkpoint's run."""
        attempt = catalog.parse_attempt(name)
        if attempt is None or attempt.job != self.id:
            self._resumed, self._untidy, self._root_checked = attempt, True, False
            self._counted = {a: k for a, k in self._counted.items() if a.job == self.id}
        self._run, self._parent = commit.run, commit.name

    def begin(self, step: int) -> Attempt:
        """Name the next attempt. The claim comes before any file, or clean-up would not dare."""
        if self._superseded:
            raise self._superseded
        if not self._root_checked:
            self._check_root()
            self._root_checked = True
        if not self._claimed:
            self._claim()
        self._number += 1
        return Attempt(self.id, self._number - 1, step)

    def prepare(self, attempt: Attempt, manifest: bytes) -> None:
        if self.id not in self._check_claims():
            self._claim()  # Someone emptied the root. Without it, a later job would rank lower.
        if not self._secured:  # A job that was killed may have made these and never synced them.
            (self.root / catalog.CLAIMS).secure()
            self._secured = True
        (self.root / str(attempt) / catalog.MANIFEST).write(manifest)

    def commit(
        self,
        attempt: Attempt,
        manifest: bytes,
        shards: Sequence[Shard],
        notes: tuple[dict[str, Any], dict[str, Any]],
        name_ranks: Callable[[Sequence[int]], str],
    ) -> Commit:
        """Every rank has voted. `notes` are the metrics and the metadata."""
        folder = self.root / str(attempt)
        commit = Commit(
            str(attempt), attempt.step, self._run, self._parent, self._fixed, time.time(),
            *notes, len(manifest), records.checksum(manifest), tuple(shards),
        )  # fmt: skip
        record = records.encode_commit(commit)
        _check_readable(record)
        self._check_visible(folder, shards, name_ranks)
        self._check_claims()
        self._begun = attempt
        try:
            (folder / catalog.COMMIT).write(record)
            self._check_claims()
        except SupersededError:
            raise
        except Exception as error:
            raise unknown_outcome(folder, error) from error
        self._parent = commit.name
        self._count(attempt, commit)
        if self._fixed:
            _earlier_saves[os.getpid(), self.root.url] = attempt
        return commit

    def may_have_committed(self, attempt: Attempt) -> bool:
        return self._begun == attempt

    def abort(self, attempt: Attempt, error: CheckpointError) -> CheckpointError:
        """Remove a failed attempt, unless its commit record was begun. Return what to report."""
        self._untidy = True
        with contextlib.suppress(CheckpointError):
            self._check_claims()  # A successor's clean-up may be what made it fail.
        folder = self.root / str(attempt)
        if not self.may_have_committed(attempt):
            with contextlib.suppress(CheckpointError):
                catalog.delete(folder, committed=False)
        elif not isinstance(error, OutcomeUnknownError):
            error = unknown_outcome(folder, error)  # Any other error has the ranks withdraw.
        return self._superseded or error

    def tidy(self, newest: Attempt) -> None:
        """After an acknowledged commit: clean up, and apply retention. Failures only warn."""
        try:
            if self._untidy:
                self._take_stock(newest)
                self._untidy = False
            self._expire()
        except CheckpointError as error:
            _warn(f"Could not tidy {self.root}, and will try after the next commit: {error}")
        for attempt in sorted(self._undeleted):
            try:
                catalog.delete(self.root / str(attempt), committed=True)
                self._undeleted.remove(attempt)
            except CheckpointError as error:
                _warn(f"Could not delete {attempt}, and will try after the next commit: {error}")

    def _take_stock(self, newest: Attempt) -> None:
        """Find the commits that retention counts, and remove attempts that never committed."""
        claimed = set(catalog.claims(self.root))
        below = [a for a in catalog.attempts(self.root) if a < newest and a not in self._counted]
        failure = None
        for attempt, listed in zip(below, catalog.look_at_all(self.root, below), strict=True):
            if listed.commit and self._counts(attempt, listed.commit):
                # A damaged one stays, but must not take an intact one's place.
                if not catalog.absent_files(listed.place, listed.commit.shards):
                    self._count(attempt, listed.commit)
            elif not listed.committed and attempt.job in claimed:
                try:
                    catalog.delete(listed.place, committed=False)
                except CheckpointError as error:
                    failure = error
        if failure:
            self._expire()
            raise failure

    def _count(self, attempt: Attempt, commit: Commit) -> None:
        if not self._rules.keep_all:
            self._counted[attempt] = Kept(commit.step, commit.metrics)

    def _counts(self, attempt: Attempt, commit: Commit) -> bool:
        if self._rules.keep_all or commit.name != str(attempt):
            return False
        if self._fixed or attempt.job == self.id:
            return commit.fixed == self._fixed
        return self._resumed is not None and commit.run == self._run and attempt <= self._resumed

    def _expire(self) -> None:
        order = sorted(self._counted)
        if not self._rules.expired([self._counted[attempt] for attempt in order]):
            return
        # A checkpoint that someone has removed or renamed must not take a kept one's place.
        standing = set(catalog.attempts(self.root))
        order = [attempt for attempt in order[:-1] if attempt in standing] + order[-1:]
        kept = [self._counted[attempt] for attempt in order]
        for position in self._rules.expired(kept):
            del self._counted[order[position]]
            self._undeleted.add(order[position])
        unscored = self._rules.best and all(self._rules.score(k) is None for k in kept)
        if unscored and self._rules.best and not self._warned_of_metric:
            self._warned_of_metric = True
            _warn(
                f"`keep_best` has kept nothing: no save so far had a number for "
                f"{self._rules.best[0]!r}. Pass it in `metrics=` on rank 0."
            )

    def _claim(self) -> None:
        claim = Claim(socket.gethostname(), os.getpid(), time.time(), self._fixed)
        (self.root / catalog.CLAIMS / str(self.id)).write(records.encode_claim(claim))
        self._claimed = True

    def _check_claims(self) -> list[JobId]:
        claims = catalog.claims(self.root)
        highest = max(claims, default=self.id)
        if highest > self.id:
            claim = None
            with contextlib.suppress(CheckpointError):
                claim = catalog.read_claim(self.root, highest)
            who = f" (process {claim.pid} on {claim.host})" if claim else ""
            self._superseded = SupersededError(
                f"Job {highest}{who} opened {self.root} after this one ({self.id}) and has begun "
                "to save there. Stop this job, or give each job its own root."
            )
            raise self._superseded
        return claims

    def _check_root(self) -> None:
        """Refuse a path that is used for something else."""
        if {catalog.COMMIT, catalog.MANIFEST} & set(self.root.list()):
            raise UsageError(f"{self.root} is a checkpoint's own directory. Save to another path.")
        # In this order, because a live job's claim is older than its attempts.
        newest = catalog.attempts(self.root)[::-1]
        claims = catalog.claims(self.root)
        if newest and newest[0].job > self.id >= max(claims, default=self.id):
            raise UsageError(
                f"{newest[0]} was put into {self.root} after this job opened it, and would count "
                "as newer than all that the job saves. Nothing was written. Open the Checkpointer "
                "again, or use `shardkeep.restore` on the checkpoint where it was."
            )
        mark: Claim | Commit | None = catalog.read_claim(self.root, claims[-1]) if claims else None
        other = next(filter(None, (catalog.look(self.root / str(a)).commit for a in newest)), None)
        mark = other or mark
        if mark and mark.fixed != self._fixed:
            owner = "`shardkeep.save`" if mark.fixed else "a Checkpointer"
            raise UsageError(
                f"{self.root} belongs to {owner}, and the two would replace each other's "
                "checkpoints. Nothing was written. Save to another path."
            )
        if other and not self._fixed and self._parent is None:
            self.notice = (
                f"{self.root} already holds step {other.step} of another run, and this job did not "
                "resume. It starts a new run, which later resumes will continue; the old run's "
                "checkpoints stay. Call `resume` first to continue the old run."
            )

    def _check_visible(
        self, folder: Place, shards: Sequence[Shard], name_ranks: Callable[[Sequence[int]], str]
    ) -> None:
        give_up = time.monotonic() + min(_VISIBLE_WITHIN, self.root.watch.timeout / 2)
        while absent := catalog.absent_files(folder, shards):
            self._check_claims()
            if time.monotonic() > give_up:
                raise StorageError(
                    f"{self.root} is not shared, or something removes files from it: rank 0 cannot "
                    f"see what {name_ranks(sorted(set(absent.values())))} wrote there. Use a file "
                    "system that all nodes mount, or an object store."
                )
            time.sleep(0.2)


def _check_is_folder(root: Place) -> None:
    """Or a resume would take the root for a new one, and training would start afresh."""
    try:
        if not root.stat().is_folder:
            raise UsageError(
                f"{root} is a file. Save to a directory. To start from that file, pass it to "
                "`shardkeep.restore`."
            )
    except FileNotFoundError:
        if root.is_link():
            raise UsageError(f"{root} is a link to nothing. Check the mount.") from None


def unknown_outcome(folder: Place, error: BaseException) -> OutcomeUnknownError:
    return OutcomeUnknownError(
        f"{folder} may or may not have committed: {error} Nothing was deleted. "
        "Save again, or see whether `shardkeep.checkpoints` lists it."
    )


def _check_readable(record: bytes) -> None:
    try:
        records.decode_commit(record[: records.MAX_RECORD_BYTES], "The commit record")
    except CorruptCheckpointError as error:
        raise UsageError(
            f"The save is beyond the format's limits, and was not committed: its commit record and "
            f"each rank's index may take {records.MAX_RECORD_BYTES >> 20} MiB. Pass fewer "
            "`metrics`, or a larger `staging_bytes`."
        ) from error


def _warn(message: str) -> None:
    try:
        warn(message)
    except CheckpointWarning:  # A filter's error would reach no caller here.
        if not log.hasHandlers():
            log.warning("%s", message)
