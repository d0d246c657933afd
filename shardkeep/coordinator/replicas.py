"""Finds the leaves on which ranks that should hold the same bytes do not. All of it is pure.

A fingerprint of each leaf from each rank would be most of a save's traffic. So leaves that have the
same replicas form groups, and a rank sends one digest for each. A group that differs is split into
single leaves, and compared again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.coordinator.plan import Geometry, MergedState

_LEAVES_IN_A_GROUP = 64
_NOT_COMPARED = -1
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Grouping(NamedTuple):
    """What the ranks that have one structure are told. Each field has an int32 for each entry."""

    shifts: bytes
    """What to add to its index to get that in the manifest. They repeat, and so compress well."""
    groups: bytes

    @property
    def ids(self) -> NDArray[Any]:
        shifts = np.frombuffer(self.shifts, "<i4")
        return shifts + np.arange(len(shifts))

    @property
    def compared(self) -> NDArray[np.intp]:
        """The entries that other ranks may have too, and that need fingerprints."""
        return np.flatnonzero(np.frombuffer(self.groups, "<i4") != _NOT_COMPARED)

    def digests(self, fingerprints: Sequence[int]) -> bytes:
        """One for each group. It is a sum, since ranks may have the leaves in different orders."""
        compared = self.compared
        names, positions = np.unique(
            np.frombuffer(self.groups, "<i4")[compared], return_inverse=True
        )
        terms = np.array(fingerprints, np.uint64) + self.ids[compared].astype(np.uint64) * _ODD
        for _ in range(2):  # Mix the bits, so that leaves which trade places change the sum.
            terms = (terms ^ terms >> np.uint64(32)) * _ODD
        sums = np.zeros(len(names), "<u8")
        np.add.at(sums, positions, terms)
        return sums.tobytes()


class Groups:
    """On rank 0. A group is named after its first entry, and each of `singles` is one alone."""

    def __init__(self, merged: MergedState, singles: Collection[int] = ()) -> None:
        self.singles = frozenset(singles)
        self._merged = merged
        self._group_of = np.full(len(merged.entries), _NOT_COMPARED, "<i4")
        numbers: dict[bytes, int] = {}
        replicas_of: dict[Geometry, int] = {}
        alike: dict[int, list[int]] = defaultdict(list)
        for index, geometry in merged.geometries.items():
            if geometry.reference_rank is None:
                continue
            if geometry not in replicas_of:
                key = geometry.reference_rank.tobytes()
                replicas_of[geometry] = numbers.setdefault(key, len(numbers))
            self._group_of[index] = index
            if index not in self.singles:
                alike[replicas_of[geometry]].append(index)
        for leaves in alike.values():
            for at in range(0, len(leaves), _LEAVES_IN_A_GROUP):
                self._group_of[leaves[at : at + _LEAVES_IN_A_GROUP]] = leaves[at]
        # Not by `np.unique`, whose first call imports `numpy.ma`, in a job's first pause.
        self._columns = [
            sorted(set(self._group_of[ids].tolist()) - {_NOT_COMPARED}) for ids in merged.ids
        ]
        """For each structure, the groups for which its ranks send digests."""

    def groupings(self) -> list[Grouping]:
        """For each structure."""
        shifts = ((ids - np.arange(len(ids))).astype("<i4") for ids in self._merged.ids)
        return [
            Grouping(shift.tobytes(), self._group_of[ids].tobytes())
            for shift, ids in zip(shifts, self._merged.ids, strict=True)
        ]

    def differing(self, digests: Sequence[bytes]) -> frozenset[int]:
        """All leaves of the groups whose digests differ between replicas."""
        merged = self._merged
        if len(self._columns) == 1 and len(set(digests)) == 1:
            return frozenset()
        names = np.array(sorted(set().union(*self._columns)), dtype=np.intp)
        positions = [np.searchsorted(names, columns) for columns in self._columns]
        table = np.zeros((len(digests), len(names)), dtype=np.uint64)
        for rank, data in enumerate(digests):
            table[rank, positions[merged.structure_of[rank]]] = np.frombuffer(data, dtype="<u8")
        by_geometry: dict[Geometry, list[int]] = defaultdict(list)
        for position in np.flatnonzero((table != table[0]).any(axis=0)).tolist():
            by_geometry[merged.geometries[int(names[position])]].append(position)
        found: list[int] = []
        for geometry, chosen in by_geometry.items():
            part = table[:, chosen]
            found += names[chosen][(part != part[geometry.reference_rank]).any(axis=0)].tolist()
        return frozenset(np.flatnonzero(np.isin(self._group_of, found)).tolist())
