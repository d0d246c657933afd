"""Finds the commit that `step=` names in a root, by its number or as the best."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardkeep.common.schema import ABANDONED, BEST
from shardkeep.errors import CheckpointNotFoundError, UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import ListedAttempt, history
from shardkeep.shard_io.storage.base import StoragePath


class Found(NamedTuple):
    """The result of a search."""

    commits: Sequence[ListedAttempt] = ()
    """Newest first. A search for a step or for the best finds exactly one."""
    scanned: Sequence[ListedAttempt] = ()
    """After a search for the newest: the last attempts, committed or not, oldest first."""
    marks: Mapping[str, set[str]] = {}
    """The marks that the search has come across, by the name of the checkpoint."""
    is_outside_lineage: bool = False
    """Whether the step was saved only in an abandoned branch, or by another run."""


def for_step(source: StoragePath, step: int) -> Found:
    """The newest commit of the step in the current lineage, or else the newest of all."""
    saves = catalog.saves_of(source, step)
    if saves[0].location.url == source.url:
        return Found(saves[:1])
    lineage = history.current_lineage(source, saves)
    members = [it for it in saves if it.location.name in lineage.members]
    marks = {name: {ABANDONED} for name in lineage.abandoned}
    return Found((members or saves)[:1], marks=marks, is_outside_lineage=not members)


def for_best(source: StoragePath) -> Found:
    oldest_first = [listed for listed in catalog.scan(source) if listed.committed]
    if oldest_first and oldest_first[0].location.url == source.url:
        raise UsageError(f'{source} is one checkpoint. For step="best", pass its root.')
    marks = history.marks_by_name(source, oldest_first)
    if best := [listed for listed in oldest_first if BEST in marks[listed.location.name]]:
        return Found(best, marks=marks)
    rules = next((it.commit.rules for it in reversed(oldest_first) if it.commit), None)
    why = "its last job had no `keep_best` rule" if oldest_first else "no Checkpointer saved there"
    if rules and rules.keep_best:
        why = f"none of its checkpoints has a number for the metric {rules.keep_best[0]!r}"
    raise CheckpointNotFoundError(f"{source} has no best checkpoint: {why}.")
