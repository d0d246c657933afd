"""The coordinator's side of the rounds that open a save, and the messages of those rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardkeep.common import records
from shardkeep.common.schema import Entry, LocalShards
from shardkeep.coordinator import plan
from shardkeep.errors import UnsupportedStateError, UsageError, some


class Digests(NamedTuple):
    structure: bytes
    """Of a rank's nodes."""
    pieces: bytes


class Opening(NamedTuple):
    """Every rank's first message."""

    step: int
    digests: Digests
    fingerprints: bytes | None
    """Of the leaves that other ranks may have too; None if the rank has no plan for this state."""


class Described(NamedTuple):
    """Every rank's second message, if the coordinator has asked for one."""

    structure: bytes | None
    """The rank's packed nodes, if it is one of the speakers."""
    pieces: LocalShards


class Answer(NamedTuple):
    """Either the attempt's name, or the ranks that must first describe their structure."""

    attempt: str | None = None
    manifest: bytes | None = None
    """None if it is the same as in the last save."""
    speakers: Sequence[int] = ()
    notices: Sequence[str] = ()
    """The coordinator's warnings, which every rank gives."""
    is_clear: bool = True
    """Whether the ranks may write at once. If not, a round behind training clears the way."""


def digests_of(structure: bytes, pieces: LocalShards) -> Digests:
    return Digests(xxhash.xxh3_128_digest(structure), xxhash.xxh3_128_digest(records.pack(pieces)))


def shared_nodes(masks: dict[bytes, bytes], digests: Digests) -> list[int]:
    """From the answer to `describe`, the nodes that a rank with this structure fingerprints."""
    return np.flatnonzero(np.unpackbits(np.frombuffer(masks[digests.structure], np.uint8))).tolist()


class Planner:
    """Each method takes every rank's message, and returns the answer.

    A save takes one round, `open`. If any rank's state is new, `describe` and `compare` follow.
    """

    def __init__(self, begin: Callable[[int], str]) -> None:
        """`begin` is given the step once the ranks agree on it, and names the attempt."""
        self._begin = begin
        self._step = 0
        self._digests: list[Digests] = []
        self._survey: plan.Survey | None = None
        self._planned_for: list[Digests] = []
        self._differ: frozenset[int] | None = None

    def open(self, messages: Sequence[Any]) -> Answer:
        openings = [Opening(*message) for message in messages]
        self._step = step = openings[0].step
        if odd := [
            f"rank {r} passed {it.step}" for r, it in enumerate(openings) if it.step != step
        ]:
            raise UsageError(
                f"Every rank must save the same step, but rank 0 passed {step} and "
                f"{some(odd)}. Nothing was written."
            )
        self._digests = [Digests(*opening.digests) for opening in openings]
        fingerprints = [it.fingerprints for it in openings if it.fingerprints is not None]
        if self._digests == self._planned_for and len(fingerprints) == len(openings):
            return self.compare(fingerprints)
        self._planned_for = []
        speakers: dict[bytes, int] = {}  # Only one rank is asked for each distinct structure.
        for rank, digests in enumerate(self._digests):
            speakers.setdefault(digests.structure, rank)
        return Answer(speakers=list(speakers.values()))

    def describe(self, messages: Sequence[Any]) -> dict[bytes, bytes]:
        """For each structure's digest, a bit mask of the nodes that need fingerprints."""
        described = [Described(*message) for message in messages]
        numbers: dict[bytes, int] = {}
        ranks = [
            plan.RankState(numbers.setdefault(digests.structure, len(numbers)), *it.pieces)
            for digests, it in zip(self._digests, described, strict=True)
        ]
        structures: list[Sequence[Entry]]
        structures = [records.unpack(it.structure) for it in described if it.structure]
        self._survey = survey = plan.survey(structures, ranks)
        self._differ = None
        masks = {}
        for digest, structure, shared in zip(numbers, structures, survey.shared, strict=True):
            mask = np.zeros(len(structure), dtype=bool)
            mask[shared] = True
            masks[digest] = np.packbits(mask).tobytes()
        return masks

    def compare(self, fingerprints: Sequence[bytes]) -> Answer:
        assert self._survey is not None
        attempt = self._begin(self._step)
        differ = plan.differing(self._survey, fingerprints)
        if differ == self._differ:
            return Answer(attempt)
        manifest = records.encode_manifest(plan.place(self._survey, differ))
        if len(manifest) > records.MAX_RECORD_BYTES:
            raise UnsupportedStateError(
                f"The state has too many parts: its manifest takes {len(manifest) >> 20} MiB. "
                "Nothing was written. Stack small tensors into larger ones."
            )
        self._differ, self._planned_for = differ, self._digests
        return Answer(attempt, manifest)
