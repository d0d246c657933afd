"""The first round of a restore, in which the coordinator selects a checkpoint for all ranks."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from shardkeep.common import launcher, records
from shardkeep.common.launcher import Launch
from shardkeep.common.schema import DAMAGED, NamedResume, Step
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.coordinator.session import Session
from shardkeep.errors import UsageError, some
from shardkeep.restoring import shared_reads
from shardkeep.restoring.shared_reads import SharedReader
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, damage, other_tools
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath


class OnNodes(NamedTuple):
    """Which nodes of the local tier have a checkpoint's files."""

    nodes_by_file: Sequence[Sequence[int]]
    """The nodes that have each shard, and last those that have the manifest."""
    record_holder: int | None
    """The node that supplies the commit record. None if the root has the checkpoint too."""
    parent: str | None
    """The newest checkpoint of its lineage in the root."""


class Candidate(NamedTuple):
    """A checkpoint that the ranks are to try."""

    name: str
    """Of its directory in the source. It is empty if the source is that directory."""
    record: bytes
    damage: Sequence[str]
    """What was wrong with the newer ones."""
    marks: Sequence[str]
    shares_reads: bool
    on_nodes: OnNodes | None = None
    warnings: Sequence[str] = ()


class Selected(NamedTuple):
    candidate: Candidate | None
    """None if there is no commit at all."""
    warnings: Sequence[str]


class Rejection(NamedTuple):
    """Why the last candidate could not be restored."""

    reason: str
    missed_a_file: bool
    """Whether this rank, which is not rank 0, could not find one of its files."""


class SelectRequest(NamedTuple):
    step: Step
    rejection: Rejection | None
    launch: Launch | None
    share_reads: bool = True


class Candidates(Protocol):
    """The checkpoints that one restore can choose from: a root's, or those and the nodes'."""

    @property
    def path(self) -> StoragePath: ...

    @property
    def coordinator(self) -> Coordinator | None:
        """On rank 0 in a resume: that of the job which goes on from the checkpoint."""

    def select(self, rejection: Rejection | None) -> Selected:
        """Collective: the first candidate, or the next one after a rejection."""

    def shared_reader(self, candidate: Candidate) -> SharedReader | None:
        """What the ranks read through, if they read together. The caller closes it."""

    def folder(self, candidate: Candidate) -> StoragePath: ...

    def note_restored(
        self,
        candidate: Candidate,
        source: CheckpointSource,
        *,
        in_full: bool,
        diverged: Sequence[str],
    ) -> None:
        """Every rank has applied all or part of the candidate.

        `diverged` has the paths that have turned non-finite, if its own job did not scan it.
        """

    def note_empty(self) -> None:
        """There was nothing to restore, so the job starts afresh."""


_CHOOSE = Round[SelectRequest, Selected]("restore")


class RootCandidates:
    """The checkpoints at one path. Rank 0's `CheckpointSelector` picks among them.

    In a resume, rank 0 passes the `coordinator` of the job that goes on from the checkpoint.
    """

    def __init__(
        self,
        channel: Channel,
        path: StoragePath,
        step: Step,
        coordinator: Coordinator | None = None,
        *,
        is_checkpoint: bool = False,
        share_reads: bool = True,
    ) -> None:
        """`is_checkpoint` says that `path` is one checkpoint in the job's root."""
        self.path, self.coordinator, self._channel = path, coordinator, channel
        self._root = path.parent if is_checkpoint else path
        self._asked_for, self._share_reads = step, share_reads
        self.all_share_reads = share_reads
        self._aim_at(path, step)
        self._newest_when_named: Attempt | None = None
        self.named_resume: NamedResume | None = None
        self._restart_warnings: list[str] = []

    @classmethod
    def of_session(cls, session: Session, step: Step) -> RootCandidates:
        channel, root = session.channel, session.root
        return cls(channel, root, step, session.coordinator, share_reads=session.share_reads)

    def _aim_at(self, path: StoragePath, step: Step) -> None:
        """Set what is selected: at first what was asked for, and after a restart the newest."""
        check_finite = self.coordinator is None or self.coordinator.divergence.is_on
        self.selector = CheckpointSelector(
            path,
            step,
            falls_back=True,
            check_finite=check_finite,
            resumes=self.coordinator is not None,
        )
        self.step, self._is_explicit = step, step is not None or path is not self._root

    def request(self, rejection: Rejection | None) -> SelectRequest:
        """This rank's report."""
        launch = launcher.this_launch() if self._is_explicit else None
        return SelectRequest(self._asked_for, rejection, launch, self._share_reads)

    def select(self, rejection: Rejection | None) -> Selected:
        with self._channel.round(_CHOOSE) as choosing:
            if requests := choosing.gather(self.request(rejection)):
                self.begin(requests)
                try:
                    self.reject(requests)
                    candidate = self.choose()
                finally:
                    self.record_damage()
                choosing.broadcast(Selected(candidate, self._warnings(candidate)))
        return choosing.answer

    def shared_reader(self, candidate: Candidate) -> SharedReader | None:
        return SharedReader(self._channel, self.path, None) if candidate.shares_reads else None

    def folder(self, candidate: Candidate) -> StoragePath:
        return self._root / candidate.name if candidate.name else self.path

    def note_restored(
        self,
        candidate: Candidate,
        source: CheckpointSource,
        *,
        in_full: bool,
        diverged: Sequence[str],
    ) -> None:
        if in_full and DAMAGED in candidate.marks and self._channel.rank == 0:
            damage.clear(source.folder)  # It has been repaired.
        if self.coordinator:
            if in_full:
                self.coordinator.note_damage(source.folder.name, is_damaged=False)
            self.coordinator.note_resume(source.folder.name, source.commit, source.commit.name)
        self.note_intent(catalog.parse_attempt(source.folder.name))

    def note_empty(self) -> None:
        self.note_intent(None)

    # The rest runs on rank 0. The local tier builds its own selection from these steps.

    def begin(
        self, requests: Sequence[SelectRequest], on_nodes: Mapping[Attempt, NamedResume | None] = {}
    ) -> None:
        """`on_nodes` has the fast commits of the current lineage, each with its `named_resume`."""
        if any(request.step != self._asked_for for request in requests):
            raise UsageError("Every rank must ask for the same step. Nothing was changed.")
        self.all_share_reads = all(request.share_reads for request in requests)
        if self.coordinator and self._is_explicit:  # The selector looks only at what was named.
            self._newest_when_named = catalog.newest_commit(self._root)
            if not self.coordinator.claim.exists:
                others = (request.launch for request in requests if request.launch)
                self._check_for_restart([self.coordinator.launch, *others], on_nodes)

    def _check_for_restart(
        self, launches: Sequence[Launch], on_nodes: Mapping[Attempt, NamedResume | None]
    ) -> None:
        """A script that names a step names it again when it is restarted. It then goes on."""
        attempt = catalog.parse_attempt(self.path.name) if self.path is not self._root else None
        if (step := attempt.step if attempt else self.step) is None:
            return
        self.named_resume = NamedResume(step, launcher.ids_of(launches))
        found = catalog.commits(self._root, lambda window: any(it.commit for it in window))
        in_root = {
            name: it.commit.named_resume
            for it in found
            if it.commit and (name := catalog.parse_attempt(it.location.name))
        }
        recorded = {**on_nodes, **in_root}
        newest = max(recorded, default=None)
        if not (newest and (earlier := recorded[newest]) and earlier.step == step):
            return
        story = f"began at step {step} too, and has reached step {newest.step} in {self._root}."
        if launcher.is_restart(launches, earlier.launch):
            self._aim_at(self._root, None)
            self._restart_warnings = [
                f"The launcher has restarted a job that {story} So this one does not go back "
                "again, and resumes the newest checkpoint."
            ]
        elif step != "best":
            self._restart_warnings = [
                f"An earlier job {story} This job's first save abandons that progress. If it is "
                "meant to go on, stop it and resume with no step."
            ]

    def reject(self, requests: Sequence[SelectRequest]) -> None:
        if rejection := requests[0].rejection:
            missed = any(it.rejection and it.rejection.missed_a_file for it in requests)
            self.selector.reject(rejection.reason, missing_elsewhere=missed)

    def choose(self) -> Candidate | None:
        if (choice := self.selector.choose()) is None:
            return None
        folder, commit = choice
        nbytes = self.selector.checkpoint.nbytes
        is_worthwhile = shared_reads.is_worthwhile(self._channel, self.path, nbytes)
        return Candidate(
            name="" if folder.url == self.path.url else folder.name,
            record=records.encode_commit(commit),
            damage=list(self.selector.damage.values()),
            marks=list(self.selector.checkpoint.marks),
            shares_reads=self.all_share_reads and is_worthwhile,
            warnings=self.selector.warnings(),
        )

    def record_damage(self) -> None:
        """Tell the job what the selector has found. It may go on after a resume that fails."""
        if self.coordinator:
            for url in self.selector.damage:
                self.coordinator.note_damage(posixpath.basename(url))

    def note_intent(self, resumed: Attempt | None, also_seen: Attempt | None = None) -> None:
        """Tell the job whether its next save may abandon newer commits.

        Only a rollback may: a resume that names a checkpoint, and passes over a newer one.
        """
        seen = (resumed, self.selector.newest_seen, self._newest_when_named, also_seen)
        newest = max(filter(None, seen), default=None)
        if self.coordinator and self.named_resume:
            self.coordinator.note_named_resume(self.named_resume)
        if self.coordinator and self._is_explicit and resumed != newest:
            self.coordinator.note_rollback()
        elif self.coordinator:
            self.coordinator.note_newest_wanted(newest)

    def warnings(self) -> list[str]:
        """Those that hold wherever the checkpoint is read from."""
        return self._restart_warnings

    def _warnings(self, candidate: Candidate | None) -> list[str]:
        has_saved = self.coordinator and self.coordinator.claim.exists
        of_claims = [] if has_saved else self.selector.warnings_of_claims()
        return [*self.warnings(), *of_claims, *(() if candidate else self.selector.warnings())]


def warn_of_other_tools(root: StoragePath) -> list[str]:
    """The warning for a root with no commit, if training seems to have saved there before."""
    if not (found := other_tools.checkpoints_in(root)):
        return []
    return [
        f"{root} holds no Shardkeep checkpoint, so nothing was resumed, but it seems to "
        f"hold another tool's: {some(found)}. To start from one, pass its path to "
        "`shardkeep.restore`."
    ]
