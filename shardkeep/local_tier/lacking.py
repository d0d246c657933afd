"""Tells which of the fast commits that earlier jobs have left must be flushed to the root.

"An earlier job's commit" in `docs/protocol.md` has the rules.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.local_tier import inventory
from shardkeep.local_tier.inventory import FastCommits
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ListedAttempt, history, marks
from shardkeep.shard_io.storage.base import StoragePath


class Lacking:
    """On rank 0: compares the nodes' commits with the root, as both are at one time.

    Args:
        ignored: Commits that are unusable, or have been dealt with.
        saves: Whether the job is about to save, and so to remove all that is not flushed.
    """

    def __init__(
        self,
        root: StoragePath,
        coordinator: Coordinator,
        found: FastCommits,
        ignored: Collection[Attempt],
        *,
        saves: bool,
    ) -> None:
        self._root, self._coordinator = root, coordinator
        self._ignored, self._saves = ignored, saves
        self.claims = catalog.claims(root)
        others = set(self.claims) - {coordinator.claim.id}
        found = {attempt: it for attempt, it in found.items() if attempt.job in others}
        self.top = next(iter(catalog.commits(root, catalog.has_commit)), None) if found else None
        self.commits = inventory.with_parent_in_root(root, found, self.top)

    def oldest(self, resumed: Attempt | None) -> Attempt | None:
        """The next to flush, or to warn of if it is not whole."""
        healthy = [
            attempt
            for attempt, it in self.commits.items()
            if attempt not in self._ignored and not self._has_diverged(it.header.diverged)
        ]
        whole = [it for it in healthy if self.commits[it].is_whole]
        in_lineage = inventory.whole_in_lineage(self.commits)
        top = history.original_attempt(self.top) if self.top else None
        for attempt in reversed(healthy):
            is_above_root = top is None or attempt > top
            if self._saves:  # A part is worth a warning only while no later job has moved on.
                matters = attempt in whole or is_above_root
            else:
                is_current = is_above_root or not self._is_abandoned_in_root(attempt)
                matters = attempt in in_lineage and (is_current or attempt == resumed)
            newer = (it for it in whole if it > attempt)
            is_replaced = (self._saves and attempt == resumed) or any(
                it.job == attempt.job or self.continues(it, attempt) for it in newer
            )
            must_flush = attempt in whole and self.commits[attempt].header.must_flush
            if matters and (must_flush or not is_replaced) and not self._is_in_root(attempt):
                return attempt
        return None

    def continues(self, later: Attempt, attempt: Attempt) -> bool:
        """Whether `later` is a fast commit that has `attempt` in its lineage."""
        if later not in self.commits or later < attempt:
            return False
        header = self.commits[later].header
        return header.run == self.commits[attempt].header.run and not history.excludes_fast_commit(
            self._root, later, header.abandoned_ranges, attempt
        )

    def _is_abandoned_in_root(self, attempt: Attempt) -> bool:
        if not (self.top and self.top.commit):
            return False
        tip, ranges = (
            catalog.parse_attempt(self.top.location.name),
            self.top.commit.abandoned_ranges,
        )
        return tip is not None and history.excludes_fast_commit(
            self._root, tip, ranges or (), attempt
        )

    def _has_diverged(self, paths: Sequence[str]) -> bool:
        """`check_finite=False` counts only in a job that saves."""
        return bool(paths) and (self._coordinator.divergence.is_on or not self._saves)

    def _is_in_root(self, attempt: Attempt) -> bool:
        """Whether the root has a usable checkpoint that is this commit, or continues it."""

        def replaces(listed: ListedAttempt) -> bool:
            record, folder = listed.commit, listed.location
            name = catalog.parse_attempt(folder.name)
            if not (record and name) or record.run != self.commits[attempt].header.run:
                return False
            return not (
                self._has_diverged(record.diverged)
                or record.thinned
                or history.excludes_fast_commit(
                    self._root, name, record.abandoned_ranges or (), attempt
                )
                or self._coordinator.lineage.is_damaged(folder.name)
                or marks.has(folder, marks.DAMAGED)
            )

        later = catalog.scan(
            self._root, among=attempt.__le__, enough=lambda it: any(map(replaces, it))
        )
        return any(map(replaces, later))
