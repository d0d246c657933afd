"""The names in a root: which attempts and claims there are, and which attempts committed."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple, TypeVar

from shardkeep.common import records
from shardkeep.common.schema import Checkpoint, Claim, Commit, Shard, describe_policy
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UsageError,
    some,
)
from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.storage.base import TEMP_NAME, FileInfo, StoragePath

T = TypeVar("T")

CLAIMS = "writers"
MANIFEST = "manifest.msgpack"
COMMIT = "commit.msgpack"
NODE_TOKEN = "node"

_JOB = re.compile(r"([1-9][0-9]{0,17})-([0-9a-f]{22})")
_ATTEMPT = re.compile(rf"step-([0-9]{{8,19}})-{_JOB.pattern}-(0|[1-9][0-9]{{0,17}})")
_SHARD = re.compile(r"rank-([0-9]{5,})-[0-9]+\.shard")
_ON_NODE = re.compile(r"/[0-9]+/[0-9a-f]{16}$")
_OF_A_NODE = (
    "It is one node's part of a fast save, which only `resume` reads, and only until the next "
    "save. To read a step in another way, save it with `durable=True`."
)
_THREADS = 16


class JobId(NamedTuple):
    """Jobs, and so their claims, compare as these tuples do."""

    epoch: int
    writer: str

    def __str__(self) -> str:
        return f"{self.epoch}-{self.writer}"


class Attempt(NamedTuple):
    """Attempts compare by job, then by the job's own count: never by step or by time."""

    job: JobId
    number: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:08d}-{self.job}-{self.number}"


def parse_attempt(name: str) -> Attempt | None:
    if not (match := _ATTEMPT.fullmatch(name)):
        return None
    attempt = Attempt(JobId(int(match[2]), match[3]), int(match[4]), int(match[1]))
    return attempt if str(attempt) == name else None


def shard_name(rank: int, number: int) -> str:
    return f"rank-{rank:05d}-{number}.shard"


def rank_of(name: str) -> int | None:
    """Whose shard a file of that name belongs to, if to any."""
    return int(match[1]) if (match := _SHARD.fullmatch(name)) else None


def attempts(root: StoragePath) -> list[Attempt]:
    """Every attempt in the root, committed or not, oldest first."""
    return attempts_in(root.list())


def attempts_in(listing: Mapping[str, FileInfo]) -> list[Attempt]:
    folders = (name for name, entry in listing.items() if entry.is_folder)
    return sorted(filter(None, map(parse_attempt, folders)))


def claims(root: StoragePath) -> list[JobId]:
    """Every job that has claimed the root, lowest first."""
    matches = filter(None, map(_JOB.fullmatch, (root / CLAIMS).list()))
    return sorted(JobId(int(match[1]), match[2]) for match in matches)


def read_claim(root: StoragePath, job: JobId) -> Claim | None:
    """What a claim says, or None if it is gone or damaged. Its name alone still counts."""
    place = root / CLAIMS / str(job)
    try:
        return records.decode_claim(place.read(1 << 16), place.url)
    except (FileNotFoundError, CorruptCheckpointError):
        return None


@dataclass(frozen=True)
class ListedAttempt:
    """A directory, and what its commit record says. With neither, it has not committed."""

    place: StoragePath
    commit: Commit | None = None
    damage: CorruptCheckpointError | None = None
    legible_parent: str | None = None
    """What a damaged record seems to name as its parent."""

    @property
    def committed(self) -> bool:
        return self.commit is not None or self.damage is not None

    @property
    def step(self) -> int | None:
        named = parse_attempt(self.place.name)
        return self.commit.step if self.commit else named and named.step

    def intact_commit(self) -> Commit:
        if self.commit is None:
            raise self.damage or CheckpointNotFoundError(f"{self.place} has not committed.")
        return self.commit


def describe(place: StoragePath, commit: Commit, *, pinned: bool = False) -> Checkpoint:
    return Checkpoint(
        step=commit.step,
        path=place.url,
        metrics=dict(commit.metrics),
        metadata=dict(commit.metadata),
        world_size=len(commit.shards),
        nbytes=commit.manifest_size + sum(sum(shard.file_sizes) for shard in commit.shards),
        created=datetime.fromtimestamp(commit.created, timezone.utc),
        parent=commit.parent,
        pinned=pinned,
    )


def read_commit(folder: StoragePath) -> ListedAttempt:
    """Read a directory's commit record. Only a definite "not found" means that there is none."""
    place = folder / COMMIT
    try:
        data = place.read(records.MAX_RECORD_BYTES)
    except FileNotFoundError:
        return ListedAttempt(folder)
    try:
        return ListedAttempt(folder, records.decode_commit(data, place.url))
    except CorruptCheckpointError as error:
        return ListedAttempt(folder, damage=error, legible_parent=records.legible_parent(data))


def for_each(
    root: StoragePath, function: Callable[[StoragePath], T], folders: Iterable[StoragePath]
) -> list[T]:
    """Ask about many directories of a root; on a store, side by side."""
    with DaemonThreadPool("list", 1 if root.is_local else _THREADS, root.deadline) as workers:
        return workers.map(function, folders, f"reading {root}")


def read_commits(root: StoragePath, which: Iterable[Attempt]) -> list[ListedAttempt]:
    return for_each(root, read_commit, [root / str(attempt) for attempt in which])


def described(root: StoragePath, found: Iterable[ListedAttempt]) -> list[Checkpoint]:
    """The checkpoints among these, each with whether it is pinned."""
    commits = [(listed.place, listed.commit) for listed in found if listed.commit]
    pins = for_each(root, marks.is_pinned, [place for place, _ in commits])
    return [describe(*it, pinned=pinned) for it, pinned in zip(commits, pins, strict=True)]


Enough = Callable[[list[ListedAttempt]], bool]


def has_commit(found: list[ListedAttempt]) -> bool:
    return any(listed.committed for listed in found)


def _read_newest(
    root: StoragePath,
    order: Sequence[Attempt],
    enough: Enough | None,
    known: dict[Attempt, ListedAttempt],
) -> Sequence[Attempt]:
    """Read records into `known` from the newest down, until they are `enough`. Returns those."""
    count = 1 if enough else len(order)
    while True:
        window = order[-count:]
        new = [attempt for attempt in window if attempt not in known]
        known.update(zip(new, read_commits(root, new), strict=True))
        if count >= len(order) or (enough and enough([known[attempt] for attempt in window])):
            return window
        count += max(1, count // 4)


def scan(
    source: StoragePath,
    *,
    among: Callable[[Attempt], bool] | None = None,
    enough: Enough | None = None,
) -> list[ListedAttempt]:
    """The attempts in a root, oldest first; or the source itself, if it is a checkpoint.

    `among` picks attempts by name. With `enough`, no more of the older ones are read than it needs.

    The result holds a commit at least as new as the newest one when the call began, even beside
    a job that commits and deletes. Such a job deletes an older commit only after making a newer
    one, so finding the older one absent and *then* asking for the newer cannot miss both, and a
    second listing shows any attempt that the first was too early for.
    """
    listing = source.list()
    if COMMIT in listing and (itself := read_commit(source)).committed:
        return [itself]
    now = source.deadline.clock.now
    give_up = now() + source.deadline.timeout
    known: dict[Attempt, ListedAttempt] = {}
    listed = list(filter(among, attempts_in(listing)))
    while now() < give_up:
        window = _read_newest(source, listed, enough, known)
        for attempt in window:
            if not known[attempt].committed:
                known[attempt] = read_commit(known[attempt].place)
        again = list(filter(among, attempts(source)))
        if set(again) <= set(listed):
            return [known[attempt] for attempt in window]
        listed = again
    raise StorageError(f"{source} changes faster than it can be listed. Name one checkpoint in it.")


def candidates(
    source: StoragePath, step: int | None, enough: Enough | None = None
) -> list[ListedAttempt]:
    """The commits to choose from, newest first. With a step, only its newest commit."""
    if step is None:
        return [listed for listed in reversed(scan(source, enough=enough)) if listed.committed]
    named = scan(source, among=lambda attempt: attempt.step == step, enough=has_commit)
    if exact := [listed for listed in named if listed.committed and listed.step == step]:
        return exact[-1:]
    found = candidates(source, None)  # A directory may have been given another step's name.
    if exact := [listed for listed in found if listed.step == step]:
        return exact[:1]
    steps = f"It has steps {some((f.step for f in found), 10)}." if found else "It has none."
    newest = found[0].commit if found and found[0].place.url != source.url else None
    pruned = newest and step < newest.step and _pruning(newest)
    why = f" If that step was saved, it has been pruned{pruned}" if pruned else ""
    raise CheckpointNotFoundError(f"{source} has no checkpoint of step {step}. {steps}{why}")


def _pruning(newest: Commit) -> str:
    """The end of a sentence on why checkpoints before this one are gone, if its job deletes any."""
    if newest.fixed:
        return ": a later `shardkeep.save` to that path has replaced it."
    if newest.rules and not any(newest.rules):
        return ""
    rules = f" ({describe_policy(newest.rules)})" if newest.rules else ""
    return f" by retention{rules}. `shardkeep.pin` and `shardkeep.follow` keep a checkpoint."


def last_to_use_nodes(root: StoragePath, jobs: Sequence[JobId]) -> Claim | None:
    """The claim of the highest of these jobs that may have saves which only its nodes hold."""
    found = (read_claim(root, job) for job in reversed(jobs))
    return next((claim for claim in found if claim and claim.uses_nodes), None)


def have_left_nodes(root: StoragePath, jobs: Sequence[JobId]) -> bool:
    """Whether each of these jobs says that it has no save in hand. One without `local` cannot.

    A claim that found no room is empty, and its job has written nothing else.
    """
    empty = {name for name, entry in (root / CLAIMS).list().items() if not entry.size}
    found = (read_claim(root, job) for job in reversed(jobs) if str(job) not in empty)
    return all(claim and claim.uses_nodes is False for claim in found)


def _is_on_node(folder: StoragePath) -> bool:
    """Whether it is an attempt's directory in the `local` of a fast tier."""
    is_named_so = parse_attempt(folder.name) and _ON_NODE.search(folder.parent.path)
    return bool(folder.is_local and is_named_so) and NODE_TOKEN in folder.parent.parent.list()


def nothing_at(source: StoragePath) -> CheckpointNotFoundError:
    if _is_on_node(source):
        return CheckpointNotFoundError(f"{source} has been replaced or removed. {_OF_A_NODE}")
    names = source.list()
    unfinished = MANIFEST in names and not marks.is_condemned(names)
    if unfinished or any(map(parse_attempt, names)):
        return CheckpointNotFoundError(f"{source} holds only a save that never committed.")
    attempt = parse_attempt(source.name)
    if attempt and attempt.job in claims(source.parent):
        found = candidates(source.parent, None, has_commit)
        newest = found[0].commit if found else None
        if newest and (pruned := _pruning(newest)):
            now = f"The newest checkpoint beside it is of step {newest.step}."
            return CheckpointNotFoundError(f"{source} has been pruned{pruned} {now}")
        return CheckpointNotFoundError(f"{source} has been deleted from its root.")
    return CheckpointNotFoundError(f"There is no checkpoint at {source}. Check the path.")


def check_is_folder(root: StoragePath) -> None:
    """A resume would take a file or a broken link for a new root, and training would restart."""
    try:
        if not root.stat().is_folder:
            raise UsageError(
                f"{root} is a file, and a root is a directory. To start from that file, pass it to "
                "`shardkeep.restore`."
            )
    except FileNotFoundError:
        if root.is_link():
            raise UsageError(f"{root} is a link to nothing. Check the mount.") from None


def absent_files(
    folder: StoragePath, shards: Iterable[Shard], listed: Mapping[str, FileInfo] | None = None
) -> dict[str, int]:
    """The shard files that are not there at the size their rank wrote, each with that rank."""
    listing = folder.list() if listed is None else listed

    def present(name: str, size: int) -> bool:
        try:  # A listing may be stale where a lookup by name is not.
            return (name in listing and listing[name].size == size) or (
                (folder / name).stat().size == size
            )
        except FileNotFoundError:
            return False

    return {
        shard_name(rank, number): rank
        for rank, shard in enumerate(shards)
        for number, size in enumerate(shard.file_sizes)
        if not present(shard_name(rank, number), size)
    }


class MissingFileError(CorruptCheckpointError):
    """A file is absent. That is damage only if the commit record still stands."""


def check_files(
    folder: StoragePath, commit: Commit, listing: Mapping[str, FileInfo] | None = None
) -> None:
    """Raise unless every shard file is there, at the size that was committed."""
    if absent := absent_files(folder, commit.shards, listing):
        if _is_on_node(folder):
            raise MissingFileError(f"{folder} lacks {some(absent)}. {_OF_A_NODE}")
        raise MissingFileError(
            f"{folder} is damaged: {some(absent)} {'is' if len(absent) == 1 else 'are'} missing, "
            "truncated or of the wrong size. If it is a copy, copy it again."
        )


def is_ours(name: str) -> bool:
    """Whether a file in an attempt's directory is one that Shardkeep writes."""
    name = draft[1] if (draft := TEMP_NAME.fullmatch(name)) else name
    return name in (MANIFEST, COMMIT) or bool(_SHARD.fullmatch(name)) or marks.is_mark(name)


def prevent_commit(folder: StoragePath) -> bool:
    """Stop an attempt of a job that has been replaced from committing. False if it is too late.

    A job that has passed its last check of the claims holds a draft of the record, and cannot
    rename a draft that is gone. What a link leads to belongs to another root, and is left alone.
    """
    if folder.is_link():
        return False
    for name in folder.list():
        if (draft := TEMP_NAME.fullmatch(name)) and draft[1] == COMMIT:
            (folder / name).remove()
    return not read_commit(folder).committed


def delete(
    folder: StoragePath,
    *,
    committed: bool,
    may_commit: bool = False,
    notices: set[str] | None = None,
) -> bool:
    """Remove an attempt. False if it stays, for its pin, a hold or a commit that has just landed.

    Its commit record goes first, so what is left never looks whole. Files that others put there
    stay, and then the directory does too. A link to a checkpoint that lies elsewhere is removed
    alone. `may_commit` is for an attempt whose job could still be writing its record. A caller that
    tries again after a failure passes the same `notices` each time.
    """
    if folder.is_link():
        if committed and marks.is_protected(folder, folder.list()):
            return False
        folder.remove()
        return True
    notice = folder / marks.new_notice()
    names: Collection[str] | None
    if committed or may_commit:
        names = marks.condemn(notice, heeds_marks=committed, final=notices or ())
    else:
        names = folder.list()
    if names is None:
        return False
    if committed:
        if notices is not None and notice.name in names:
            notices.add(notice.name)
        (folder / COMMIT).remove(durable=True)
    elif COMMIT in names:
        if may_commit:
            notice.remove()
        return False
    ours = {name for name in names if is_ours(name)}
    last = ours & {notice.name} if may_commit else set()  # While a record can land, it must show.
    folder.remove_files(ours - last - {COMMIT})
    folder.remove_folder(last) if len(ours) == len(names) else folder.remove_files(last)
    if notices:
        notices -= ours
    return True


def delete_root(root: StoragePath) -> bool:
    """Remove every attempt and claim in a root, and then the root if nothing else is in it.

    False if a pin or a hold has kept a checkpoint, and so the claims as well.
    """
    kept = [it for it in attempts(root) if not delete(root / str(it), committed=True)]
    if kept:
        return False
    (root / CLAIMS).remove_files(map(str, claims(root)))
    for folder in (root / CLAIMS, root):
        if not folder.list():
            folder.remove_folder()
    return True
