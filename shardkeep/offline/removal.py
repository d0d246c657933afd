"""`thin` and `remove`: delete a part or the whole of one checkpoint, beside any running job."""

from __future__ import annotations

import contextlib
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardkeep.common import arguments, signals
from shardkeep.common.schema import ABANDONED, Checkpoint, ProgressCallback, Step
from shardkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
    warn,
)
from shardkeep.shard_io import catalog, thinning
from shardkeep.shard_io.catalog import (
    ListedAttempt,
    cautions,
    history,
    leases,
    marks,
    replacement,
    trainer_folders,
)
from shardkeep.shard_io.catalog.selector import CheckpointSelector, none_of_ours
from shardkeep.shard_io.read import read_back
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate

_TRIES = 20
_FORCE = "Nothing was changed. To go ahead all the same, pass force=True, or --force."


def thin(
    source: PathLike,
    *,
    only: str | int | Iterable[str | int],
    step: Step = None,
    force: bool = False,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    progress: ProgressCallback | None = None,
) -> Checkpoint:
    """Delete all of a checkpoint but some top-level entries. `resume` then passes over it.

    A kill at any instant leaves the checkpoint whole or thinned.

    Args:
        source: A root, or one checkpoint in it.
        only: The top-level entries that stay, such as `"model"` or `["model", "ema"]`.
        step: Thin the newest commit of this step, or the `"best"`, rather than the newest of all.
        force: Thin it even if its run has no other checkpoint to resume from.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `source` lies on.
        progress: Is called with the bytes done so far, and the total.

    Returns:
        The checkpoint. It has the mark `"thinned"`, unless `only` names all that was saved.

    Raises:
        UsageError: It lacks an entry of `only`, has a pin or a lease, or needs `force`.
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        CorruptCheckpointError: It lacks a file, or what had to be read is damaged.
        StorageError: The storage failed.
    """
    kept, force = arguments.checked_keys("only", only), arguments.checked_flag("force", force)
    with signals.deferred():
        folder = _find(locate(source, storage_options, filesystem), step, "thinned")
        if folder.is_link():
            raise UsageError(f"{folder} is a link. Name {os.path.realpath(folder.path)} itself.")
        for listed in _tries(folder):
            commit = listed.intact_commit()
            try:
                if not (keys := thinning.keys_to_drop(folder, commit, kept)):
                    if commit.thinned:  # A process may have been killed before it had done this.
                        replacement.remove_unused(folder, commit, folder.list())
                    return catalog.describe(folder, commit, marks.stored_in(folder))
            except CorruptCheckpointError:
                if catalog.read_commit(folder).committed:
                    raise
                continue
            _refuse_if_protected(folder)
            with _keeping_run_resumable(listed, force=force) as is_resumable:
                if thinned := thinning.thin(folder, commit, keys, is_resumable, progress):
                    return catalog.describe(folder, thinned, marks.stored_in(folder))
        raise _busy(folder)


def remove(
    source: PathLike,
    *,
    step: Step = None,
    force: bool = False,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> str:
    """Delete one checkpoint, and the Trainer's `checkpoint-N` folder that holds it, if any.

    A kill at any instant leaves the checkpoint whole or absent.

    Args:
        source: A root, or one checkpoint in it.
        step: Remove the newest commit of this step, or the `"best"`, rather than the newest of all.
        force: Remove it even if `resume` could then not continue its run.
        storage_options: For the fsspec file system that the URL names.
        filesystem: An fsspec or pyarrow file system that `source` lies on.

    Returns:
        The path that the checkpoint had.

    Raises:
        UsageError: It has a pin or a lease, or needs `force`.
        CheckpointNotFoundError: Nothing is there, or nothing of that step.
        StorageError: The storage failed.
    """
    force = arguments.checked_flag("force", force)
    with signals.deferred():
        location = locate(source, storage_options, filesystem)
        folder = _find(location, step, "removed")
        for listed in _tries(folder):
            _refuse_if_protected(folder)
            if not force:
                _refuse_if_resume_changes_course(folder)
            inner = trainer_folders.inner_of(folder)
            with _keeping_run_resumable(listed, force=force) as is_resumable:
                if not catalog.delete(folder, committed=True, provided=is_resumable):
                    continue
            if inner and catalog.delete(inner, committed=True):
                trainer_folders.discard(inner.parent)
            elif location.url == folder.parent.url and trainer_folders.stands_for(location, folder):
                trainer_folders.discard(location)
            return folder.url
        raise _busy(folder)


def _find(location: StoragePath, step: Step, done: str) -> StoragePath:
    """The checkpoint's directory, at the place where its pins and leases are. It may be damaged."""
    selector = CheckpointSelector(location, arguments.wanted_step(step), falls_back=False)
    if not (found := selector.candidates()):
        raise none_of_ours(location, done)
    folder = found[0].location
    if catalog.is_on_node(folder):
        raise UsageError(f"{folder} is one node's part of a fast save. Use `shardkeep clean`.")
    if isinstance(step, int) and selector.has_left_lineage:
        is_abandoned = history.is_abandoned(found[0])
        warn(cautions.of_abandoned(folder) if is_abandoned else cautions.of_another_run(folder))
    if trainer_folders.stands_for(folder.parent, folder):
        return trainer_folders.resolve(folder.parent) or folder
    return folder


def _tries(folder: StoragePath) -> Iterator[ListedAttempt]:
    """The checkpoint as it is now. Another try follows if some other process was in the way."""
    for count in range(_TRIES):
        time.sleep(0.01 * count * random.SystemRandom().random())
        signals.deliver()
        if not (listed := catalog.read_commit(folder)).committed:
            raise CheckpointNotFoundError(f"{folder} has been deleted just now.")
        yield listed


def _busy(folder: StoragePath) -> CheckpointError:
    return CheckpointError(f"Other processes keep using {folder} or its run. Try again later.")


def _refuse_if_protected(folder: StoragePath) -> None:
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


@contextlib.contextmanager
def _keeping_run_resumable(target: ListedAttempt, *, force: bool) -> Iterator[Callable[[], bool]]:
    """Find another checkpoint to resume. Yields the check, for the last moment, that it still is.

    Retention may be about to delete an older one in favour of the target, so that gets a lease.
    """
    if force or (target.commit and target.commit.thinned):
        yield lambda: True
        return
    found = catalog.commits(target.location.parent)
    if (other := next(filter(_reads_back, _others_of_run(target, found)), None)) is None:
        raise UsageError(
            f"{target.location} is the last checkpoint that its run could resume from. {_FORCE}"
        )
    order = [it.location.name for it in found]
    with contextlib.ExitStack() as stack:
        if target.location.name in order[: order.index(other.location.name)]:
            lease = leases.Lease(other.location, other.intact_commit())
            stack.callback(lease.release)
            with contextlib.suppress(CheckpointNotFoundError):
                lease.take()
        yield lambda: catalog.is_resumable(other.location)


def _others_of_run(target: ListedAttempt, found: Sequence[ListedAttempt]) -> list[ListedAttempt]:
    """Newest first. A checkpoint of the current lineage is replaced only by another of that."""
    name = target.location.name
    if not catalog.parse_attempt(name):  # No resume reads it where it lies.
        return []
    members = set(history.current_lineage(target.location.parent, found).members)
    others = [it for it in found if it.commit and it.location.name != name]
    if name in members or not target.commit:
        return [it for it in others if it.location.name in members]
    return [it for it in others if it.commit and it.commit.run == target.commit.run]


def _reads_back(listed: ListedAttempt) -> bool:
    folder, commit = listed.location, listed.intact_commit()
    if commit.thinned or commit.diverged or marks.has(folder, marks.DAMAGED):
        return False
    try:
        read_back.check_sample(folder, commit, 0)
    except CorruptCheckpointError:
        return False
    return True


def _refuse_if_resume_changes_course(folder: StoragePath) -> None:
    """The root's newest commit says which lineage is current, and fast commits rest on it."""
    root, attempt = folder.parent, catalog.parse_attempt(folder.name)
    found = catalog.commits(root, lambda window: sum(it.committed for it in window) > 1)
    if attempt is None or not found or found[0].location.name != folder.name:
        return
    if catalog.last_to_use_nodes(root, [it for it in catalog.claims(root) if it >= attempt.job]):
        raise UsageError(
            f"A job may have fast saves on its nodes that continue {folder}, and no resume would "
            f"take them without it. {_FORCE}"
        )
    lineage = history.current_lineage(root, found)
    if len(found) > 1 and (below := found[1].location).name not in lineage.members:
        what = ABANDONED if below.name in lineage.abandoned else "of another run"
        raise UsageError(
            f"Without {folder}, `resume` would go on from {below.name}, which is {what}. Remove "
            f"that one first. {_FORCE}"
        )
