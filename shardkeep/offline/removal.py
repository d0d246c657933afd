"""`thin` and `remove`: delete a part or the whole of one checkpoint, beside any running job."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardkeep.common import arguments, signals
from shardkeep.common.schema import ABANDONED, Checkpoint, ProgressCallback, Step
from shardkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UsageError,
    some,
    warn,
)
from shardkeep.shard_io import catalog, thinning
from shardkeep.shard_io.catalog import (
    ListedAttempt,
    cautions,
    history,
    leases,
    marks,
    thinned_commit,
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
                if not (keys := thinning.keys_to_drop(folder, commit, kept)):
                    if commit.thinned:  # A process may have been killed before it had done this.
                        thinned_commit.remove_unused(folder, commit, folder.list())
                    return catalog.describe(folder, commit, marks.stored_in(folder))
            except CorruptCheckpointError:
                if catalog.read_commit(folder).committed:
                    raise
                continue
            _refuse_if_protected(folder)
            caution = _check_nodes(listed, force=force)
            with _holding_survivor(listed, force=force) as survivor:
                if thinned := thinning.thin(folder, commit, keys, survivor, progress):
                    if caution:
                        warn(caution)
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
        if left := _half_deleted(location, arguments.wanted_step(step)):
            _delete(left, committed=False)
            _remove_trainer_folder(left, location, left.parent / f"checkpoint-{_step_of(left)}")
            return left.url
        folder = _find(location, step, "removed", force=force)
        for listed in _tries(folder):
            _refuse_if_protected(folder)
            if not force:
                _refuse_if_resume_changes_course(folder)
            caution = _check_nodes(listed, force=force)
            inner = trainer_folders.inner_of(folder)
            is_mere_link = folder.is_link() and not catalog.parse_attempt(folder.name)
            with _holding_survivor(listed, force=force or is_mere_link) as survivor:
                if not _delete(folder, committed=True, survivor=survivor):
                    continue
            _remove_trainer_folder(folder, location, inner.parent if inner else None)
            if caution:
                warn(caution)
            return folder.url
        raise _busy(folder)


def _delete(folder: StoragePath, *, committed: bool, survivor: StoragePath | None = None) -> bool:
    """Delete the directory. Returns False if the checkpoint stays.

    `may_commit=True` removes the deletion marker last, so that `_half_deleted` can recognize a
    removal that was interrupted.
    """
    try:
        return catalog.delete(folder, committed=committed, may_commit=True, survivor=survivor)
    except StorageError as error:
        # Only the directory is left. Another process has just put a lease or a marker into it.
        if error.errno != errno.ENOTEMPTY:
            raise
        return True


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


def _step_of(folder: StoragePath) -> int | None:
    return ListedAttempt(folder).step


def _half_deleted(location: StoragePath, step: Step) -> StoragePath | None:
    """The directory that a killed deletion has left of the checkpoint that is named, if any.

    By now "best" or "the newest" would name another checkpoint, so those are refused.
    """
    if step is None and _is_half_deleted(location):
        return location
    is_numbered = isinstance(step, int)
    attempts = (it for it in catalog.attempts(location) if not is_numbered or it.step == step)
    left = next(filter(_is_half_deleted, (location / str(it) for it in attempts)), None)
    if left and not is_numbered and trainer_folders.read_marker(location) is None:
        raise UsageError(
            f"The removal of step {_step_of(left)} from {location} is unfinished, so nothing was "
            "changed. Finish it by naming that step with step= or --step."
        )
    return left


def _is_half_deleted(folder: StoragePath) -> bool:
    return bool(marks.deletion_markers(folder.list())) and not catalog.read_commit(folder).committed


def _find(location: StoragePath, step: Step, done: str, *, force: bool) -> StoragePath:
    """The checkpoint's directory, at the place where its pins and leases are. It may be damaged."""
    selector = CheckpointSelector(location, arguments.wanted_step(step), falls_back=False)
    if not (found := selector.candidates()):
        raise none_of_ours(location, done)
    if step is None and not force and len(several := catalog.commits(location)) > 1:
        raise UsageError(
            f"{location} has several checkpoints, so none was {done}. Name one with step= or "
            f"--step: it has steps {some((it.step for it in several), 20)}. Or pass force=True, or "
            "--force, for the newest."
        )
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
def _holding_survivor(target: ListedAttempt, *, force: bool) -> Iterator[StoragePath | None]:
    """Yield another checkpoint that the run can resume from, or None if none is needed.

    If the survivor is older than the target, lease it, because retention may be about to delete it.
    """
    if force or (target.commit and target.commit.thinned):
        yield None
        return
    found = catalog.commits(target.location.parent)
    if (other := next(filter(_reads_back, _others_of_run(target, found)), None)) is None:
        raise UsageError(f"{target.location} {_why_it_is_needed(target, found)}. {_FORCE}")
    newest_first = [it.location.name for it in found]
    newer_than_survivor = newest_first[: newest_first.index(other.location.name)]
    with contextlib.ExitStack() as stack:
        if target.location.name in newer_than_survivor:
            lease = leases.Lease(other.location, other.intact_commit())
            stack.callback(lease.release)
            with contextlib.suppress(CheckpointNotFoundError):
                lease.take()
        yield other.location


def _why_it_is_needed(target: ListedAttempt, found: Sequence[ListedAttempt]) -> str:
    if not catalog.parse_attempt(target.location.name):
        return "is not in a root, so nothing shows that its run has another checkpoint"
    runs = [it.commit.run for it in found if it.commit]
    if target.commit and not target.commit.parent and runs.count(target.commit.run) == 1:
        return "is the only checkpoint of its run there (each copy by `shardkeep cp` begins a run)"
    return "is the last checkpoint that its run could resume from"


def _others_of_run(target: ListedAttempt, found: Sequence[ListedAttempt]) -> list[ListedAttempt]:
    """Newest first. A checkpoint of the current lineage needs a survivor of that lineage."""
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


def _check_nodes(target: ListedAttempt, *, force: bool) -> str | None:
    """Refuse a checkpoint that a resume may bring back from the nodes, or return the warning.

    A job that ends on an error leaves its last save there, even if the root has it too. The next
    job flushes that again, unless the root has a later checkpoint of the run.
    """
    root, attempt = target.location.parent, catalog.parse_attempt(target.location.name)
    saved = history.saved_as(target)
    claim = catalog.read_claim(root, saved.job) if attempt and saved else None
    # None means that the job had no `local`. With False, its nodes may still hold a flushed save.
    if not (attempt and claim) or claim.uses_nodes is None:
        return None
    for later in catalog.scan(root, among=attempt.__lt__):
        commit = later.commit
        is_usable = commit and not (commit.thinned or commit.diverged)
        if is_usable and commit and (not target.commit or commit.run == target.commit.run):
            return None
    caution = (
        f"The nodes of the job that saved {target.location} may still hold that step or a later "
        "one, which a resume with the same `local` would bring back. `shardkeep clean LOCAL "
        "--delete --idle 0` on each node prevents that."
    )
    if not force:
        raise UsageError(f"{caution} {_FORCE}")
    return caution


def _refuse_if_resume_changes_course(folder: StoragePath) -> None:
    """Refuse to remove the root's newest commit if the next `resume` would take another course.

    Fast commits may depend on it, or the next newest may be abandoned or of another run.
    """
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
