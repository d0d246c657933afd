"""`thin` and `remove`: delete a part or the whole of one checkpoint, beside any running job.

Both find the checkpoint, make the checks of `removal_checks.py`, and then change it. That last step
gives way if another process has pinned or changed anything since, and the checks are made again.
"""

from __future__ import annotations

import errno
import os
import random
import time
from collections.abc import Iterable, Iterator
from typing import Any

from shardkeep.common import arguments, signals
from shardkeep.common.schema import Checkpoint, ProgressCallback, Step
from shardkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UsageError,
    some,
    warn,
)
from shardkeep.offline import removal_checks
from shardkeep.shard_io import catalog, thinning
from shardkeep.shard_io.catalog import (
    ListedAttempt,
    cautions,
    history,
    marks,
    thinned_commit,
    trainer_folders,
)
from shardkeep.shard_io.catalog.selector import CheckpointSelector, none_of_ours
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate

_TRIES = 20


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
        step: Thin the newest commit of this step, or the `"best"`. A root with several needs it.
        force: Thin it even if its run has no other checkpoint to resume from, or nodes may still
            hold it. Without `step`, take the newest.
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
        folder = _find(locate(source, storage_options, filesystem), step, "thinned", force=force)
        if folder.is_link():
            raise UsageError(f"{folder} is a link. Name {os.path.realpath(folder.path)} itself.")
        for listed in _tries(folder):
            commit = listed.intact_commit()
            try:
                keys = thinning.keys_to_drop(folder, commit, kept)
            except CorruptCheckpointError:
                if catalog.read_commit(folder).committed:
                    raise
                continue  # It was deleted while its manifest was read.
            if not keys:
                if commit.thinned:  # A process may have been killed before it had done this.
                    thinned_commit.remove_unused(folder, commit, folder.list())
                return catalog.describe(folder, commit, marks.stored_in(folder))

            removal_checks.refuse_if_protected(folder)
            warning = removal_checks.check_nodes(listed, force=force)
            with removal_checks.holding_survivor(listed, force=force) as survivor:
                thinned = thinning.thin(folder, commit, keys, survivor, progress)
            if thinned:
                if warning:
                    warn(warning)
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

    A kill at any instant leaves the checkpoint whole or absent. Calling it again with that step's
    number deletes the rest.

    Args:
        source: A root, or one checkpoint in it.
        step: Remove the newest commit of this step, or the `"best"`. A root with several needs it.
        force: Remove it even if `resume` could then not continue its run, or nodes may still hold
            it. Without `step`, take the newest.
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
        if remnant := _find_interrupted_removal(location, arguments.wanted_step(step)):
            _delete(remnant, committed=False)
            sibling = remnant.parent / f"checkpoint-{ListedAttempt(remnant).step}"
            _remove_trainer_folder(remnant, location, sibling)
            return remnant.url

        folder = _find(location, step, "removed", force=force)
        for listed in _tries(folder):
            removal_checks.refuse_if_protected(folder)
            if not force:
                removal_checks.refuse_if_resume_changes_course(folder)
            warning = removal_checks.check_nodes(listed, force=force)
            in_trainer_folder = trainer_folders.inner_of(folder)
            # Removing a link such as `best -> step-...` takes nothing from the run.
            is_alias = folder.is_link() and not catalog.parse_attempt(folder.name)
            with removal_checks.holding_survivor(listed, force=force or is_alias) as survivor:
                is_deleted = _delete(folder, committed=True, survivor=survivor)
            if is_deleted:
                trainer_folder = in_trainer_folder.parent if in_trainer_folder else None
                _remove_trainer_folder(folder, location, trainer_folder)
                if warning:
                    warn(warning)
                return folder.url
        raise _busy(folder)


def _delete(folder: StoragePath, *, committed: bool, survivor: StoragePath | None = None) -> bool:
    """Delete the directory. Returns False if this call has not deleted the checkpoint.

    The deletion marker goes last, so that a later call can recognize an interrupted removal.
    """
    try:
        return catalog.delete(folder, committed=committed, marker_last=True, survivor=survivor)
    except StorageError as error:
        if error.errno == errno.ENOENT:  # Retention has just removed the directory.
            return False
        if error.errno == errno.ENOTEMPTY:  # All is gone but another process's new lease or marker.
            return True
        raise


def _remove_trainer_folder(
    deleted: StoragePath, source: StoragePath, sibling: StoragePath | None
) -> None:
    """Remove the Trainer's `checkpoint-N` that stood for a checkpoint which has been deleted.

    For `out/step-...`, that is its `sibling`, `out/checkpoint-N`. For a copied folder's
    `checkpoint-N/step-...`, it is the `source` that the caller named.
    """
    if sibling and trainer_folders.stands_for(sibling, deleted):
        inner = sibling / deleted.name
        if not inner.list() or _delete(inner, committed=True):
            trainer_folders.discard(sibling, deleted.name)
    elif source.url == deleted.parent.url and trainer_folders.stands_for(source, deleted):
        trainer_folders.discard(source, deleted.name)


def _find_interrupted_removal(location: StoragePath, step: Step) -> StoragePath | None:
    """The directory that a killed deletion has left of the checkpoint that is named, if any."""
    if step in (None, ListedAttempt(location).step) and _is_half_deleted(location):
        return location
    is_numbered = isinstance(step, int)
    attempts = (it for it in catalog.attempts(location) if not is_numbered or it.step == step)
    remnant = next(filter(_is_half_deleted, (location / str(it) for it in attempts)), None)
    # By now "best" or "the newest" would name another checkpoint. A Trainer's `checkpoint-N` has
    # only one, so its path is enough.
    if remnant and not is_numbered and trainer_folders.read_marker(location) is None:
        raise UsageError(
            f"The removal of step {ListedAttempt(remnant).step} from {location} is unfinished, so "
            "nothing was changed. Finish it by naming that step with step= or --step."
        )
    return remnant


def _is_half_deleted(folder: StoragePath) -> bool:
    return bool(marks.deletion_markers(folder.list())) and not catalog.read_commit(folder).committed


def _find(location: StoragePath, step: Step, done: str, *, force: bool) -> StoragePath:
    """The checkpoint's directory, at the place where its pins and leases are. It may be damaged.

    `done` is "thinned" or "removed", for the messages.
    """
    found = CheckpointSelector(location, arguments.wanted_step(step), falls_back=False).search()
    if not found.commits:
        raise none_of_ours(location, done)
    if step is None and not force and len(several := catalog.commits(location)) > 1:
        raise UsageError(
            f"{location} has several checkpoints, so none was {done}. Name one with step= or "
            f"--step: it has steps {some((it.step for it in several), 20)}. Or pass force=True, or "
            "--force, for the newest."
        )
    folder = found.commits[0].location
    if catalog.is_on_node(folder):
        raise UsageError(f"{folder} is one node's part of a fast save. Use `shardkeep clean`.")
    if found.is_outside_lineage:
        is_abandoned = history.is_abandoned(found.commits[0])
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
