"""Keeps the plan of who writes what from save to save, and makes a new one when a state changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardkeep.common import records
from shardkeep.common.schema import Entry, LocalShards
from shardkeep.coordinator import plan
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
    fingerprints: bytes | None
    """Of the leaves that other ranks may have too. None if the rank has no plan for this state."""
    changed_frozen: Sequence[str] = ()
    """The frozen weights of a `Trainable` in which the rank has just found a change."""


class StateDescription(NamedTuple):
    """Every rank's second report, if any rank's structure is new."""

    entries: bytes | None
    """The rank's packed entries. Only one representative of each distinct structure sends them."""
    local_shards: tuple[Any, ...]
    """The fields of a `LocalShards`, left as plain tuples because there can be very many."""


def entries_in(mask: bytes) -> list[int]:
    """The entries that an answer of `Planner.describe` names."""
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8))).tolist()


class Planner:
    """Runs on rank 0. Each method takes every rank's report.

    A save calls `check_requests`, then `describe` if a structure is new, and then `compare`.
    """

    def __init__(self) -> None:
        self._digests: list[Digests] = []
        self._merged: plan.MergedState | None = None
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
        all_have_plan = all(request.fingerprints is not None for request in requests)
        if all_have_plan and self._digests == self._planned_for:
            return []
        self._planned_for = []
        representatives: dict[bytes, int] = {}
        for rank, digests in enumerate(self._digests):
            representatives.setdefault(digests.entries, rank)
        return list(representatives.values())

    def describe(self, descriptions: Sequence[StateDescription]) -> list[bytes]:
        """Returns, for each rank, a bit mask of those of its entries that it must fingerprint."""
        numbers: dict[bytes, int] = {}
        ranks = [
            plan.RankState(numbers.setdefault(digests.entries, len(numbers)), *it.local_shards)
            for digests, it in zip(self._digests, descriptions, strict=True)
        ]
        structures = [records.unpack(it.entries) for it in descriptions if it.entries]
        self._merged, self._differing = plan.merge(structures, ranks), None
        masks = []
        for structure, shared in zip(structures, self._merged.shared, strict=True):
            mask = np.zeros(len(structure), dtype=bool)
            mask[shared] = True
            masks.append(np.packbits(mask).tobytes())
        return [masks[rank.structure] for rank in ranks]

    def compare(self, fingerprints: Sequence[bytes]) -> bytes | None:
        """Find the replicas that differ. Returns the manifest, or None if it is the last save's."""
        assert self._merged is not None
        differing = plan.differing(self._merged, fingerprints)
        if differing == self._differing:
            return None
        manifest = records.encode_manifest(plan.assign_writers(self._merged, differing))
        if len(manifest) > records.MAX_RECORD_BYTES:
            raise UnsupportedStateError(
                f"The state has too many parts: its manifest takes {len(manifest) >> 20} MiB. "
                "Nothing was written. Stack small tensors into larger ones."
            )
        self._differing, self._planned_for = differing, self._digests
        return manifest
