"""Which checkpoints a job's next commit continues, and what the job knows to be damaged."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from shardkeep.common.schema import AbandonedRange, BranchPoint, Commit, NamedResume
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ancestry, history
from shardkeep.shard_io.storage.base import StoragePath

_MAX_BRANCH_POINTS = 4


@dataclasses.dataclass(frozen=True)
class Lineage:
    """What a job records in each commit about its history.

    It is frozen, so that each background thread can work from a consistent copy.
    """

    run: str
    """Names the training run: the id of the job that began it without resuming."""
    parent: str | None = None
    """The newest checkpoint in the root that the job has saved or resumed."""
    branch_points: tuple[BranchPoint, ...] = ()
    """For each time that the job opened or resumed: its next attempt, and what that abandons."""
    damaged: frozenset[str] = frozenset()
    """The checkpoints that this job has found damaged, even if it could not mark them."""
    skipped: frozenset[str] = frozenset()
    """Those that it has recovered from the nodes, and does not continue. No record says so yet."""
    resumed: Commit | None = None
    named_resume: NamedResume | None = None
    needs_branch_point: bool = True
    """Whether the job has opened or resumed since it last recorded a branch point."""
    wants_newest: bool = False
    """Whether the job asked for the newest checkpoint, and so must not abandon a newer one."""
    newest_seen: Attempt | None = None
    """The highest commit that its resume saw, whether intact or not."""

    @property
    def abandoned_ranges(self) -> tuple[AbandonedRange, ...]:
        """Those of the job's latest attempt."""
        return self.branch_points[-1][1]

    def is_damaged(self, name: str) -> bool:
        return name in self.damaged

    def unseen(self, attempts: Iterable[Attempt], job: JobId) -> list[Attempt]:
        """The attempts of jobs before `job` that it must not abandon, if they have committed."""
        others = (it for it in attempts if self.wants_newest and it.job < job)
        return [it for it in others if self.newest_seen is None or it > self.newest_seen]

    def branched(self, root: StoragePath, first: Attempt, attempts: list[Attempt]) -> Lineage:
        """With the branch point that holds from the attempt `first` on.

        It leaves out checkpoints that have been deleted, so it does not grow as the run goes on.
        """
        ranges = ancestry.abandoned_ranges_of(first, self._ancestors(root, attempts), attempts)
        branch_points = (*self.branch_points, (first.number, tuple(ranges)))
        return dataclasses.replace(
            self, branch_points=branch_points[-_MAX_BRANCH_POINTS:], needs_branch_point=False
        )

    def _ancestors(self, root: StoragePath, attempts: list[Attempt]) -> set[Attempt]:
        """The resumed checkpoint, and those of the attempts that it continues."""
        tip = catalog.parse_attempt(self.resumed.name) if self.resumed else None
        if not (tip and self.resumed):
            return set()
        if self.resumed.abandoned_ranges is None:  # Format 1 recorded only each commit's parent.
            known = history.descents(root, catalog.read_commits(root, attempts))
        else:
            known = dict.fromkeys(attempts, ancestry.Descent())
        ancestors = set(ancestry.follow(tip, known | {tip: history.descent_of(tip, self.resumed)}))
        parent = catalog.parse_attempt(self.parent or "")
        if parent and parent > tip:  # A recovery job has flushed an ancestor under a higher name.
            flushed = history.descents(root, [catalog.read_commit(root / str(parent))])
            ancestors.update(ancestry.follow(parent, known | flushed) if flushed else ())
        return {it for it in ancestors if it == tip or str(it) not in self.skipped}
