"""The cases in which `thin` and `remove` refuse, because the run or a reader needs the checkpoint.

`force` overrides each of them but a pin or a lease.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from shardkeep.common.schema import ABANDONED
from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import ListedAttempt, history, leases, marks, trainer_folders
from shardkeep.shard_io.read import read_back
from shardkeep.shard_io.storage.base import StoragePath

_FORCE = "Nothing was changed. To go ahead all the same, pass force=True, or --force."


def refuse_if_protected(folder: StoragePath) -> None:
    """Refuse a checkpoint that has a pin or a lease, in the root or in its Trainer folder."""
    for place in filter(None, (folder, trainer_folders.inner_of(folder))):
        names = leases.await_thinning(place)
        if marks.PIN in names:
            raise UsageError(
                f"{place} is pinned, so nothing was changed. `shardkeep unpin` removes the pin."
            )
        if (held := marks.leases_among(names)) and marks.is_protected(place, held):
            raise UsageError(
                f"{place} has a lease, so nothing was changed: `follow`, `cp` or another process "
                f"relies on it. Try again when that is done. If it was killed, delete {held[0]} "
                "from that directory."
            )


def refuse_if_resume_changes_course(folder: StoragePath) -> None:
    """Refuse to remove the root's newest commit if the next `resume` would take another course.

    Fast commits may depend on it, or the next newest may be abandoned or of another run.
    """
    root, attempt = folder.parent, catalog.parse_attempt(folder.name)
    newest = catalog.commits(root, lambda window: sum(it.committed for it in window) > 1)
    if attempt is None or not newest or newest[0].location.name != folder.name:
        return
    if catalog.last_to_use_nodes(root, [it for it in catalog.claims(root) if it >= attempt.job]):
        raise UsageError(
            f"A job may have fast saves on its nodes that continue {folder}, and no resume would "
            f"take them without it. {_FORCE}"
        )
    lineage = history.current_lineage(root, newest)
    if len(newest) > 1 and (below := newest[1].location).name not in lineage.members:
        what = ABANDONED if below.name in lineage.abandoned else "of another run"
        raise UsageError(
            f"Without {folder}, `resume` would go on from {below.name}, which is {what}. Remove "
            f"that one first. {_FORCE}"
        )


def check_nodes(target: ListedAttempt, *, force: bool) -> str | None:
    """Refuse a checkpoint that a resume may bring back. Under `force`, return a warning instead."""
    if not _may_be_on_nodes(target):
        return None
    warning = (
        f"The nodes of the job that saved {target.location} may still hold that step or a later "
        "one, which a resume with the same `local` would bring back. `shardkeep clean LOCAL "
        "--delete --idle 0` on each node prevents that."
    )
    if not force:
        raise UsageError(f"{warning} {_FORCE}")
    return warning


def _may_be_on_nodes(target: ListedAttempt) -> bool:
    """A job that ends on an error leaves its last save on its nodes, even if the root has it too.

    The next job flushes that again, unless the root has a later usable checkpoint of the run.
    """
    root, attempt = target.location.parent, catalog.parse_attempt(target.location.name)
    saved = history.original_attempt(target)
    claim = catalog.read_claim(root, saved.job) if attempt and saved else None
    # `uses_nodes` is None if the job had no `local`. False means that all was flushed, but the
    # nodes may still hold a copy.
    if not (attempt and claim) or claim.uses_nodes is None:
        return False
    for listed in catalog.scan(root, among=lambda it: it > attempt):
        is_of_run = listed.commit and (not target.commit or listed.commit.run == target.commit.run)
        if is_of_run and _is_usable(listed):
            return False
    return True


def _is_usable(listed: ListedAttempt) -> bool:
    """By its record and its marks."""
    recorded = catalog.recorded_marks(listed.intact_commit())
    return not (recorded or marks.has(listed.location, marks.DAMAGED))


@contextlib.contextmanager
def holding_survivor(target: ListedAttempt, *, force: bool) -> Iterator[StoragePath | None]:
    """Yield another checkpoint that the run can resume from, and refuse if there is none.

    It yields None if none is needed. A survivor that is older than the target gets a lease, because
    retention may be about to delete it.
    """
    if force or (target.commit and target.commit.thinned):
        yield None
        return
    found = catalog.commits(target.location.parent)
    if (survivor := next(filter(_is_resumable, _others_of_run(target, found)), None)) is None:
        raise UsageError(f"{target.location} {_why_it_is_needed(target, found)}. {_FORCE}")
    newest_first = [it.location.name for it in found]
    newer_than_survivor = newest_first[: newest_first.index(survivor.location.name)]
    with contextlib.ExitStack() as stack:
        if target.location.name in newer_than_survivor:
            lease = leases.Lease(survivor.location, survivor.intact_commit())
            stack.callback(lease.release)
            # If it has just been deleted, the caller's last check of the survivor notices.
            with contextlib.suppress(CheckpointNotFoundError):
                lease.take()
        yield survivor.location


def _others_of_run(target: ListedAttempt, found: Sequence[ListedAttempt]) -> list[ListedAttempt]:
    """Newest first. A checkpoint of the current lineage needs a survivor of that lineage."""
    name = target.location.name
    if not catalog.parse_attempt(name):  # It is not in a root.
        return []
    members = set(history.current_lineage(target.location.parent, found).members)
    others = [it for it in found if it.commit and it.location.name != name]
    if name in members or not target.commit:
        return [it for it in others if it.location.name in members]
    return [it for it in others if it.commit and it.commit.run == target.commit.run]


def _is_resumable(listed: ListedAttempt) -> bool:
    """Whether it is usable, and a sample of its data reads back."""
    if not _is_usable(listed):
        return False
    try:
        read_back.check_sample(listed.location, listed.intact_commit(), 0)
    except CorruptCheckpointError:
        return False
    return True


def _why_it_is_needed(target: ListedAttempt, found: Sequence[ListedAttempt]) -> str:
    if not catalog.parse_attempt(target.location.name):
        return "is not in a root, so nothing shows that its run has another checkpoint"
    runs = [it.commit.run for it in found if it.commit]
    if target.commit and not target.commit.parent and runs.count(target.commit.run) == 1:
        return "is the only checkpoint of its run there (each copy by `shardkeep cp` begins a run)"
    return "is the last checkpoint that its run could resume from"
