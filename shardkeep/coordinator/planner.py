"""Keeps the plan of who writes what from save to save, and makes a new one when a state changes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import xxhash

from shardkeep.common import records
from shardkeep.common.schema import Entry, LocalShards, Manifest
from shardkeep.coordinator import plan
from shardkeep.coordinator.replicas import Grouping, Groups
from shardkeep.errors import UnsupportedStateError, UsageError, some


class Digests(NamedTuple):
    """Hashes that show whether a rank's state still has the structure that was planned for."""

    entries: bytes
    local_shards: bytes

    @classmethod
    def of(cls, entries: Sequence[Entry], local_shards: LocalShards) -> Digests:
        return cls(*(xxhash.xxh3_128_digest(records.pack(it)) for it in (entries, local_shards)))


class SaveRequest(NamedTuple):
    """Every rank's first report in a save."""

    step: int
    digests: Digests
    group_digests: bytes | None
    """`Grouping.digests`, or None if the rank has no plan for this state."""
    changed_frozen: Sequence[str] = ()
    """The frozen weights of a `Trainable` in which the rank has just found a change."""
    warns: bool = False
    """Whether the rank has a warning that it has not given yet."""


class StateDescription(NamedTuple):
    """Every rank's second report, if any rank's structure is new."""

    entries: bytes | None
    """The rank's packed entries. Only one representative of each distinct structure sends them."""
    local_shards: tuple[Any, ...]
    """The fields of a `LocalShards`, left as plain tuples because there can be very many."""


class Instructions(NamedTuple):
    """What the ranks that have one structure do next, if the last save's plan does not hold."""

    grouping: Grouping
    placement: plan.Placement | None = None
    """None if they are to send their digests again, for these groups."""


class Planner:
    """Runs on rank 0. Each method takes every rank's report.

    A save calls `check_requests`, then `describe` if a structure is new, and then `compare` until
    that has a plan.
    """

    _merged: plan.MergedState
    _groups: Groups

    def __init__(self) -> None:
        self.manifest = b""
        self.warnings: Sequence[str] = ()
        """Those of the manifest."""
        self._own_boxes: list[plan.OwnBoxes] = []
        self._digests: list[Digests] = []
        self._planned_for: list[Digests] = []
        self._differing: frozenset[int] | None = None

    def check_requests(self, requests: Sequence[SaveRequest]) -> list[int]:
        """Returns the ranks that must describe their structure. None do if the plan still holds."""
        step = requests[0].step
        odd = [f"rank {r} passed {it.step}" for r, it in enumerate(requests) if it.step != step]
        if odd:
            raise UsageError(
                f"Every rank must save the same step, but rank 0 passed {step} and "
                f"{some(odd)}. Nothing was written."
            )
        self._digests = [request.digests for request in requests]
        all_have_plan = all(request.group_digests is not None for request in requests)
        if all_have_plan and self._digests == self._planned_for:
            return []
        self._planned_for = []
        representatives: dict[bytes, int] = {}
        for rank, digests in enumerate(self._digests):
            representatives.setdefault(digests.entries, rank)
        return list(representatives.values())

    def describe(self, descriptions: Sequence[StateDescription]) -> list[Instructions]:
        """Returns, for each rank, what it must fingerprint."""
        numbers: dict[bytes, int] = {}
        ranks = [
            plan.RankState(numbers.setdefault(digests.entries, len(numbers)), *it.local_shards)
            for digests, it in zip(self._digests, descriptions, strict=True)
        ]
        structures = [records.unpack(it.entries) for it in descriptions if it.entries]
        self._merged, self._differing = plan.merge(structures, ranks), None
        return self._regroup(())

    def compare(self, digests: Sequence[bytes]) -> list[Instructions] | None:
        """Find the replicas that differ. Returns None if the last save's plan still holds."""
        differing = self._groups.differing(digests)
        if not differing <= self._groups.singles:
            self._differing = None
            return self._regroup(differing | self._groups.singles)
        if differing == self._differing:
            return None
        manifest = plan.assign_writers(self._merged, differing)
        encoded = records.encode_manifest(manifest)
        if len(encoded) > records.MAX_RECORD_BYTES:
            raise UnsupportedStateError(
                f"The state has too many parts: its manifest takes {len(encoded) >> 20} MiB. "
                "Nothing was written. Stack small tensors into larger ones."
            )
        records.decode_manifest(encoded, "The new manifest", manifest.world_size)
        self.manifest, self.warnings = encoded, plan.warnings(manifest)
        self._differing, self._planned_for = differing, self._digests
        self._own_boxes = plan.boxes_by_rank(manifest)
        return self._regroup(differing, manifest)

    def _regroup(self, singles: Collection[int], new: Manifest | None = None) -> list[Instructions]:
        self._groups = Groups(self._merged, singles)
        by_structure = [
            Instructions(grouping, plan.placement(new, ids) if new else None)
            for grouping, ids in zip(self._groups.groupings(), self._merged.ids, strict=True)
        ]
        return [by_structure[structure] for structure in self._merged.structure_of]

    def take_boxes(self) -> list[plan.OwnBoxes]:
        """For each rank, what it writes under the plan that `compare` has just made."""
        boxes, self._own_boxes = self._own_boxes, []
        return boxes
