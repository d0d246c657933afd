"""Judges whether a save has diverged, from the NaNs that the ranks have found in it.

A save has diverged if a tensor of its `Watchlist` has turned non-finite since the last healthy
checkpoint of its lineage. So a parameter that is infinite by design, as a mask is, raises no alarm.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import Commit, Entry, path_of
from shardkeep.coordinator.watchlist import Watchlist
from shardkeep.errors import CorruptCheckpointError, log, some
from shardkeep.shard_io.storage.base import StoragePath


def mask_of(entries: Iterable[int]) -> bytes:
    """A set of entries as a bit mask, which stays small in a vote even if it holds them all."""
    mask = sum(1 << entry for entry in entries)
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def _entries_of(manifest: bytes) -> Sequence[Entry]:
    where = "The manifest"
    return records.decode_manifest(manifest, where, records.world_size_in(manifest, where)).entries


class Health(NamedTuple):
    """The fields of a commit record that have these names."""

    non_finite: tuple[str, ...] | None = None
    diverged: tuple[str, ...] = ()

    @classmethod
    def of(cls, commit: Commit) -> Health:
        return cls(commit.non_finite, commit.diverged)


class DivergenceCheck:
    """On rank 0: compares each save with the last healthy one."""

    def __init__(self, *, is_on: bool) -> None:
        self.is_on = is_on
        self._tolerated: set[str] | None = None
        """What was not finite in the last healthy checkpoint. None if the lineage has none."""
        self._manifest: bytes | StoragePath | None = None
        self._has_warned = False

    def continue_from(
        self, non_finite: Collection[str] | None, manifest: bytes | StoragePath | None = None
    ) -> None:
        """`manifest` tells which tensors that checkpoint had. It is read only if that matters."""
        self._tolerated = None if non_finite is None else set(non_finite)
        self._manifest, self._has_warned = manifest, False

    def note_manifest(self, manifest: bytes) -> None:
        self._manifest = manifest

    def judge(self, masks: Sequence[bytes], manifest: bytes) -> Health:
        """`masks` has, from each rank, the `mask_of` the entries that have failed their check."""
        if not self.is_on:
            return Health()
        entries = _entries_of(manifest) if any(masks) else ()
        union = functools.reduce(operator.or_, (int.from_bytes(it, "little") for it in masks))
        failed = {path_of(entries, i): i for i in range(len(entries)) if union >> i & 1}
        # An optimizer's state appears after its first step, and is never NaN by design.
        checks = Watchlist(entries).checks
        parameters = {path for path, index in failed.items() if checks[index].counts_infinity}
        health = self.compare(list(failed), added=self._added(parameters))
        if not health.diverged:
            self._manifest = manifest
        return health

    def _added(self, paths: set[str]) -> set[str]:
        """Those that the last healthy checkpoint did not have, and so cannot have turned NaN."""
        if not (paths := paths.difference(self._tolerated or ())) or self._manifest is None:
            return set()
        try:
            if isinstance(self._manifest, StoragePath):
                self._manifest = self._manifest.read(records.MAX_RECORD_BYTES)
            entries = _entries_of(self._manifest)
        except (FileNotFoundError, CorruptCheckpointError):
            return set()
        return paths.difference(path_of(entries, index) for index in range(len(entries)))

    def compare(self, non_finite: Sequence[str], added: Collection[str] = ()) -> Health:
        """`non_finite` has the paths of a save that have failed their check."""
        tolerated = self._tolerated
        if tolerated is None and non_finite:
            log.warning(
                "The run's first checkpoint has NaN or infinity in %s. That is taken to be "
                "intended, so those tensors will not count as diverged.",
                some(non_finite),
            )
        elif tolerated is not None:
            diverged = tuple(it for it in non_finite if it not in tolerated and it not in added)
            if diverged:
                return Health(tuple(sorted(tolerated)), diverged)
        self.continue_from(non_finite)
        return Health(tuple(non_finite))

    def warning_for(self, commit: Commit) -> str | None:
        """The warning for the first of a series of diverged commits."""
        if self._has_warned or not (self.is_on and commit.diverged):
            return None
        self._has_warned = True
        return (
            f"Step {commit.step} has diverged: {some(commit.diverged)} turned NaN or infinite. It "
            "is saved and marked, but takes no healthy checkpoint's place, and a resume goes back "
            "to the last healthy one. If such values are intended, pass `check_finite=False`."
        )
