"""For an adapter that runs a Checkpointer on behalf of another framework's training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.deadline import Deadline
from shardkeep.common.launcher import Launch, this_launch
from shardkeep.common.schema import Checkpoint, Commit, Source
from shardkeep.common.threads import note_progress
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.retention_policy import CheckpointInfo, RetentionPolicy
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedStateError,
    UsageError,
    some,
)
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Selection
from shardkeep.launch._core import health
from shardkeep.restoring import sources
from shardkeep.restoring.restore import RestoreOptions
from shardkeep.restoring.restore import restore as restore_from
from shardkeep.restoring.select import RootCandidates, SelectRequest
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import ancestry, history
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.local import make_folders
from shardkeep.shard_io.storage.paths import locate
from shardkeep.state.markers import trainable_with
from shardkeep.state.names import without_wrappers

__all__ = [
    "StoragePath",
    "locate",
    "make_folders",
    "this_launch",
    "trainable_with",
    "without_wrappers",
]
"""What the adapters take from here, beside the functions below."""
Listing = list[tuple[int | None, Checkpoint | None]]


def agree(
    checkpointer: Checkpointer, topic: str, report: Any, decide: Callable[[list[Any]], Any]
) -> Any:
    """Call `decide` on rank 0 with every rank's report, and return its result on all of them.

    No save may be in flight. Reports and the result are what msgpack can carry.
    """
    channel = checkpointer._session.channel
    with checkpointer._call(), channel.call():
        with channel.round(Round[Any, Any](topic)) as agreeing:
            if reports := agreeing.gather(report):
                agreeing.broadcast(decide(reports))
        return agreeing.answer


def announce(checkpointer: Checkpointer, warnings: Sequence[str]) -> None:
    """Give this rank's warnings, so that each is shown once. No save may be in flight."""
    channel = checkpointer._session.channel
    with checkpointer._call(), channel.call():
        shared_warnings.announce(channel, warnings)


def subchannel(checkpointer: Checkpointer, name: str) -> Channel:
    """Rounds among the job's ranks, for a background thread. It closes with the Checkpointer."""
    session = checkpointer._session
    return session.channel.open_subchannel(name, Deadline(session.root.deadline.timeout))


def note_waiting(checkpointer: Checkpointer) -> None:
    """Keep the other ranks waiting while this one waits for background work of its own."""
    note_progress(checkpointer._session.root.deadline)


def note_leaving(checkpointer: Checkpointer) -> None:
    """The program is ending on an error, so no rank waits long for one that has died."""
    checkpointer._session.channel.mark_leaving()


def wait_for_retention(checkpointer: Checkpointer) -> None:
    """Wait for the last save and the deletions that follow it. Any thread may call this."""
    checkpointer._join()


def read_entry(source: Source, key: str) -> Any:
    """A top-level entry that holds no tensor, with what any rank has saved in it."""
    selection = Selection(key)
    return selection.unwrap(plain_tree(source, selection))


def locate_for(
    checkpointer: Checkpointer, path: str | None, storage_options: Any = None
) -> StoragePath:
    """The root, or a path. One in the root, or a link to one, is reached as the root is."""
    root = checkpointer._session.root
    if path is None or path.rstrip("/") == root.url:
        return root
    above, _, name = path.rstrip("/").rpartition("/")
    if above == root.url and (catalog.parse_attempt(name) or not root.is_on_disk):
        return root / name
    protocol, is_url, _ = path.partition("://")
    is_alike = is_url and root.url.startswith(f"{protocol}://")
    location = locate(path, storage_options if is_alike else None, None, root.deadline)
    if not location.is_on_disk:
        return location
    real, home = os.path.realpath(location.path), root.is_on_disk and os.path.realpath(root.path)
    if os.path.dirname(real) == home:
        return root / os.path.basename(real)
    return root if real == home else locate(real, deadline=root.deadline)


def local_path(location: StoragePath) -> str | None:
    return location.path if location.is_on_disk else None


def listed(location: StoragePath) -> Listing:
    """The commits in a root, or the one at a path, newest first, each with its step.

    One whose record is damaged is None.
    """
    with contextlib.suppress(FileNotFoundError):
        if not location.stat().is_folder:
            return []
    found = catalog.commits(location)
    return [
        (it.step, catalog.describe(it.location, it.commit) if it.commit else None) for it in found
    ]


def note_resume_wanted(checkpointer: Checkpointer) -> None:
    """On rank 0: refuse the first save if another job commits to the root between now and then.

    A resume from the root does this itself. This is for one from elsewhere, or from nothing.
    """
    session = checkpointer._session
    session.require_coordinator().note_newest_wanted(catalog.newest_commit(session.root))


def attempt_of(location: StoragePath) -> catalog.Attempt:
    attempt = catalog.parse_attempt(location.name)
    assert attempt is not None
    return attempt


def step_in_name(location: StoragePath) -> int | None:
    """The step of a checkpoint's path, whether or not it still exists."""
    attempt = catalog.parse_attempt(location.name)
    return attempt.step if attempt else None


def note_named_resume(checkpointer: Checkpointer, step: int, launches: Sequence[Any]) -> list[str]:
    """On rank 0: record that the job begins at a checkpoint which the script names, wherever it is.

    `launches` has each rank's `this_launch`. The result is empty, unless a launcher has restarted
    a job that began there too. It then has the warning, and the job must resume its own newest.
    """
    session = checkpointer._session
    coordinator = session.require_coordinator()
    candidates = RootCandidates(session.channel, session.root, step, coordinator)
    candidates.begin([SelectRequest(step, None, Launch(*launch)) for launch in launches])
    assert candidates.named_resume is not None
    coordinator.note_named_resume(candidates.named_resume)
    return candidates.warnings() if candidates.step is None else []


def note_finite_start(checkpointer: Checkpointer, state: dict[str, Any]) -> None:
    """Collective, before training: if the state is finite, even the first save can have diverged.

    After a resume from the root, the job compares with that checkpoint instead.
    """

    def note(found: list[list[str]]) -> None:
        coordinator = checkpointer._session.require_coordinator()
        if not (coordinator.lineage.resumed or any(found)):
            coordinator.divergence.set_baseline(())

    agree(checkpointer, "finite", health.non_finite_paths(state), note)


def restore(
    checkpointer: Checkpointer,
    location: StoragePath,
    state: dict[str, Any],
    entries: Callable[[dict[str, Any]], Iterable[str]],
    *,
    step: int | None = None,
    continues: bool,
) -> Checkpoint:
    """Restore those entries of the state that `entries` names, given a checkpoint's metadata.

    If it `continues`, and the checkpoint is in the Checkpointer's root, this is a `resume`.
    """
    session = checkpointer._session
    is_root = location.url == session.root.url
    is_in_root = location.parent.url == session.root.url and bool(
        catalog.parse_attempt(location.name)
    )
    is_resume = continues and (is_root or is_in_root)
    coordinator = session.coordinator if is_resume else None
    candidates = RootCandidates(
        session.channel,
        location,
        step,
        coordinator,
        is_checkpoint=is_in_root,
        share_reads=session.share_reads,
    )

    def keys_for(commit: Commit) -> tuple[str, ...]:
        keys = tuple(entries(dict(commit.metadata)))
        if dropped := [key for key in keys if key in commit.thinned]:
            raise UsageError(
                f"Step {commit.step} in {location} was thinned, which dropped {some(dropped, 10)}. "
                "Resume from a checkpoint that is whole. To begin a new run from its weights, pass "
                'it to `shardkeep.restore` with only="model" before training.'
            )
        return keys

    options = RestoreOptions(keys_for=keys_for)
    checkpointer.wait()
    with checkpointer._call():
        if is_resume and checkpointer._stager.reuse:
            checkpointer._stager.reuse.forget_files()
        checkpoint = restore_from(session.channel, candidates, state, options)
    if checkpoint is None:
        raise catalog.nothing_at(location)
    return checkpoint


def warm_up(checkpointer: Checkpointer, state: dict[str, Any]) -> None:
    """Get the memory for the first save ready, as `resume` does."""
    with checkpointer._call():
        checkpointer._stager.warm_up(state, 0, checkpointer._session.channel.size)


def lineage_of(checkpointer: Checkpointer, tip: StoragePath | None = None) -> list[Checkpoint]:
    """On rank 0: a checkpoint, by default the job's last, and those it continues, newest first."""
    session = checkpointer._session
    root, name = (
        (tip.parent, tip.name)
        if tip
        else (session.root, session.require_coordinator().lineage.parent)
    )
    if not (attempt := catalog.parse_attempt(name or "")):
        return []
    found = {it.location.name: it for it in catalog.scan(root)}
    followed = (
        found[str(a)] for a in ancestry.follow(attempt, history.descents(root, found.values()))
    )
    return [catalog.describe(it.location, it.commit) for it in followed if it.commit]


def damage_in(checkpointer: Checkpointer, path: str) -> str | None:
    """What is wrong with another tool's file or folder, as far as its format can show."""
    try:
        location = locate(path, deadline=checkpointer._session.root.deadline)
        with contextlib.closing(sources.foreign(location)) as source:
            if "safetensors" not in source.format:  # Those have no checksums.
                source.verify(None)
    except (CorruptCheckpointError, CheckpointNotFoundError) as error:
        return str(error)
    except UnsupportedStateError:
        pass  # The tool that wrote it may still read it.
    return None


@dataclasses.dataclass(frozen=True)
class _BestCounts(RetentionPolicy):
    """The best checkpoint counts towards `last`, though the newest is always kept."""

    def expired(self, checkpoints: Sequence[CheckpointInfo]) -> list[int]:
        intact = [i for i, it in enumerate(checkpoints) if it.is_usable]
        last, best = self.last, self.ranked(checkpoints, intact)[:1]
        if last and best and best[0] not in intact[-last:]:
            last = max(last - 1, 1)
        return RetentionPolicy(last, self.every, self.best, self.only).expired(checkpoints)


def count_the_best(checkpointer: Checkpointer) -> None:
    """Let `keep_last` count the best checkpoint too, and expect saves that have no score."""
    if coordinator := checkpointer._session.coordinator:
        policy = coordinator.policy
        pruner = coordinator.retention.borrow(checkpointer._session.root, coordinator.lineage)
        pruner.replace_policy(_BestCounts(policy.last, policy.every, policy.best, policy.only))


def keep_only_the_best(checkpointer: Checkpointer) -> None:
    """On rank 0, after the job's last save: let the newest go too, if there is a better one."""
    root, coordinator = checkpointer._session.root, checkpointer._session.require_coordinator()
    policy = coordinator.policy

    def expired(checkpoints: list[CheckpointInfo]) -> list[int]:
        intact = [i for i, it in enumerate(checkpoints) if it.is_usable]
        best = policy.ranked(checkpoints, intact)[:1]
        others = (i for i in intact if best and i != best[0])
        return [i for i in others if not policy.every or checkpoints[i].step % policy.every]

    coordinator.claim.check(root)
    coordinator.retention.borrow(root, coordinator.lineage).prune(expired)
