"""`verify`: a verdict on each checkpoint, so that damage to one does not hide the others."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from shardkeep.cli import local_folders, terminal
from shardkeep.cli.local_folders import LocalContents
from shardkeep.common.schema import ProgressCallback, Shard, Source, Step
from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from shardkeep.offline import loading
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import ListedAttempt
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath

Row = dict[str, Any]


def _verify(progress: ProgressCallback | None, source: Source) -> Row:
    status = "intact" if source.verify(progress) else "complete"
    return {"path": source.checkpoint.path, "status": status, "problem": None}


def _check_choice(step: Step, *, every: bool) -> None:
    if every and step is not None:
        raise UsageError("Pass --all or --step, not both.")


def of(source: StoragePath, step: Step, *, every: bool) -> Iterator[Row]:
    """Verify one checkpoint, or with `every` all of a root's, and yield a row for each."""
    _check_choice(step, every=every)
    committed = [listed.location for listed in catalog.commits(source)] if every else []
    for location in reversed(committed or [source]):
        try:
            with terminal.progress("Verifying") as progress:
                row = loading.with_source(location, step, functools.partial(_verify, progress))
                loading.check_hub_files(location)
        except CorruptCheckpointError as error:
            row = {"path": location.url, "status": "damaged", "problem": str(error)}
        except CheckpointNotFoundError:
            if not committed:
                raise
            continue  # A live job's retention has deleted it since the listing.
        yield row


def on_node(source: StoragePath, found: LocalContents, step: Step, *, every: bool) -> Iterator[Row]:
    """Verify the shards that a node's `local` directory holds of each root's fast commits."""
    _check_choice(step, every=every)
    if step == "best":
        raise UsageError(f"{source} is a `local` directory, and only a root has a best step.")
    count = 0
    for folder in found.folders:
        commits = [it for it in found.attempts(folder) if it.committed and step in (None, it.step)]
        for listed in commits if every else commits[-1:]:
            ranks, problems = _check_local_copy(listed)
            # A live job removes the record before it writes over the shards.
            if catalog.read_commit(listed.location).committed:
                count += 1
                verdict = {"status": "damaged" if problems else "intact", "ranks": ranks}
                yield {
                    "path": listed.location.url,
                    "problem": "\n".join(problems) or None,
                } | verdict
    if not count:
        which = "" if step is None else f" of step {step}"
        raise CheckpointNotFoundError(
            f"{source} holds no fast commit{which}, or a running job has just replaced it."
        )


def _check_local_copy(listed: ListedAttempt) -> tuple[list[int], list[str]]:
    """The ranks whose shards are here, and what is wrong with each file."""
    if not (commit := listed.commit):
        return [], [str(listed.damage)]
    folder, problems = listed.location, []
    complete, wrong_size = local_folders.ranks_in(listed)
    try:
        Record.manifest(folder, commit).read()
    except CorruptCheckpointError as error:
        problems.append(str(error))
    for rank in complete:
        try:
            _check_shard(folder, commit.shards[rank], rank)
        except CorruptCheckpointError as error:
            problems.append(str(error))
    problems += [f"The shard of rank {rank} in {folder} has the wrong size." for rank in wrong_size]
    if not (complete or wrong_size):
        problems.append(f"{folder} has a commit record, but no shard.")
    return sorted(complete + wrong_size), problems


def _check_shard(folder: StoragePath, shard: Shard, rank: int) -> None:
    stream = ShardStream(folder, shard, rank, Record.index(folder, shard, rank).read())
    buffer = memoryview(bytearray(min(stream.block_size, stream.size)))
    for offset in range(0, stream.size, stream.block_size):
        block = buffer[: stream.size - offset]
        stream.read_blocks(block, offset)
        stream.check_blocks(block, offset)


def print_verdict(row: Row) -> None:
    note = ""
    if row["status"] == "complete":
        note = " (it has no checksums, so a changed value would go unnoticed)"
    elif row.get("ranks"):
        note = f" (the shards on this node: {terminal.spans(row['ranks'])})"
    terminal.print_line(f"{row['status']}  {row['path']}{note}")
    if row["problem"]:
        terminal.print_error("error", row["problem"])
