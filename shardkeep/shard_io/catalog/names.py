"""The names of the directories and files in a root. Pure functions."""

from __future__ import annotations

import re
from typing import NamedTuple

from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.storage.base import TEMP_NAME

CLAIMS = "writers"
JOB_LOGS = "history"
"""A folder among the claims."""
MANIFEST = "manifest.msgpack"
COMMIT = "commit.msgpack"
NODE_TOKEN = "node"
JOB = re.compile(r"([1-9][0-9]{0,17})-([0-9a-f]{22})")
_ATTEMPT = re.compile(rf"step-([0-9]{{8,19}})-{JOB.pattern}-(0|[1-9][0-9]{{0,17}})")
_SHARD = re.compile(r"rank-([0-9]{5,})-([0-9]+(?:-([0-9]{1,9})-[0-9a-f]{8})?)\.shard")
"""The rank and the *part*: a number, to which thinning adds a generation and a token."""


class JobId(NamedTuple):
    """Names a job and its claim. A higher tuple is a later job."""

    epoch: int
    """One more than that of any job already in the root. It is no epoch of training."""
    writer: str

    @property
    def opened(self) -> float:
        """When the job opened the root, in Unix seconds."""
        return int(self.writer[:14], 16) / 1e6

    def __str__(self) -> str:
        return f"{self.epoch}-{self.writer}"


class Attempt(NamedTuple):
    """One try at one save, and the name of its directory.

    Attempts are ordered by job and then by the job's own count, never by step or by time.
    """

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


def shard_name(rank: int, part: int | str) -> str:
    return f"rank-{rank:05d}-{part}.shard"


def part_of(shard_file: str) -> str:
    return shard_file.removesuffix(".shard").split("-", 2)[2]


def generation_of(name: str) -> int:
    """Of a shard file or its temporary file: 0 if a save wrote it. It is -1 for any other file.

    A file that thinning wrote has one more than the number of entries that were dropped before.
    """
    match = _SHARD.fullmatch(temp[1] if (temp := TEMP_NAME.fullmatch(name)) else name)
    return int(match[3] or 0) if match else -1


def rank_of(name: str) -> int | None:
    """The rank that a shard file belongs to. None if the name is not that of a shard file."""
    return int(match[1]) if (match := _SHARD.fullmatch(name)) else None


def is_ours(name: str) -> bool:
    """Whether a file in an attempt's directory is one that Shardkeep writes."""
    name = temp[1] if (temp := TEMP_NAME.fullmatch(name)) else name
    return name in (MANIFEST, COMMIT) or bool(_SHARD.fullmatch(name)) or marks.is_mark(name)
