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
from shardkeep.common.schema import Commit, Entry, Manifest, path_of
from shardkeep.coordinator import stored_scan
from shardkeep.coordinator.watchlist import Watchlist
from shardkeep.errors import CorruptCheckpointError, log, some
from shardkeep.shard_io.read.shard_stream import Record
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.names import without_wrappers


def mask_of(entries: Iterable[int]) -> bytes:
    """A set of entries as a bit mask, which stays small in a vote even if it holds them all."""
    mask = sum(1 << entry for entry in entries)
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def _entries_of(manifest: Manifest | bytes) -> Sequence[Entry]:
    if isinstance(manifest, Manifest):
        return manifest.entries
    where = "The manifest"
    return records.decode_manifest(manifest, where, records.world_size_in(manifest, where)).entries


def _paths_of(entries: Sequence[Entry]) -> set[str]:
    return {path_of(entries, index) for index in range(len(entries))}


def _unwrapped(path: str) -> str:
    return "/".join(map(without_wrappers, path.split("/")))


class Health(NamedTuple):
    """The fields of a commit record that have these names."""

    non_finite: tuple[str, ...] | None = None
    diverged: tuple[str, ...] = ()

    @classmethod
    def of(cls, commit: Commit) -> Health:
        return cls(commit.non_finite, commit.diverged)


class DivergenceCheck:
    """On rank 0: compares each save with the *baseline*, which is the last healthy one."""

    def __init__(self, *, is_on: bool) -> None:
        self.is_on = is_on
        self._non_finite: set[str] | None = None
        """The baseline's non-finite paths. None if the lineage has no baseline yet."""
        self._manifest: Manifest | bytes | None = None
        """The baseline's, if it is known. It tells which tensors have been added since."""
        self._stored: tuple[StoragePath, Commit] | None = None
        self._has_warned = False

    def set_baseline(
        self, non_finite: Collection[str] | None, manifest: Manifest | bytes | None = None
    ) -> None:
        self._non_finite = None if non_finite is None else set(non_finite)
        self._manifest, self._stored, self._has_warned = manifest, None, False

    def set_stored_baseline(self, folder: StoragePath, commit: Commit) -> None:
        """A checkpoint that the job has not read. It is read only if a save has NaNs."""
        self._stored = folder, commit

    def judge(self, masks: Sequence[bytes], manifest: bytes) -> Health:
        """`masks` has, from each rank, the `mask_of` the entries in which it has found NaNs."""
        if not self.is_on:
            return Health()
        entries = _entries_of(manifest) if any(masks) else ()
        union = functools.reduce(operator.or_, (int.from_bytes(it, "little") for it in masks))
        found = {path_of(entries, i): i for i in range(len(entries)) if union >> i & 1}
        if found and self._stored:
            self._read_baseline(*self._stored, found)
        # An optimizer's state is added by its first step, and is never NaN by design.
        checks = Watchlist(entries).checks
        parameters = {path for path, index in found.items() if checks[index].counts_infinity}
        return self.judge_paths(list(found), self._added(parameters, entries), manifest)

    def judge_paths(
        self, found: Sequence[str], added: Collection[str] = (), manifest: bytes | None = None
    ) -> Health:
        """Judge a save by its non-finite paths. If it is healthy, it becomes the baseline."""
        if (baseline := self._non_finite) is not None:
            if diverged := tuple(it for it in found if it not in baseline and it not in added):
                return Health(tuple(sorted(baseline)), diverged)
        elif found:
            log.warning(
                "The run's first checkpoint has NaN or infinity in %s. That is taken to be "
                "intended, so those tensors will not count as diverged.",
                some(found),
            )
        self.set_baseline(found, manifest)
        return Health(tuple(found))

    def _read_baseline(self, folder: StoragePath, commit: Commit, found: Collection[str]) -> None:
        non_finite: Collection[str] | None = commit.non_finite
        if non_finite is None:  # It was saved with no scan, so read those tensors now.
            non_finite = () if stored_scan.has_finite(folder, commit, found) else found
        try:
            self.set_baseline(non_finite, Record.manifest(folder, commit).read())
        except CorruptCheckpointError:
            self.set_baseline(non_finite)

    def _added(self, paths: set[str], entries: Sequence[Entry]) -> set[str]:
        """Those that the baseline did not have, and so cannot have turned NaN.

        If some of its tensors have gone, a new path may be one of those under another name, as
        after a load hook. It is then excused only if it was non-finite under a wrapper's name.
        """
        non_finite = self._non_finite or set()
        if not (paths := paths - non_finite) or self._manifest is None:
            return set()
        before = _entries_of(self._manifest)
        watched = (index for index, it in Watchlist(before).checks.items() if it.counts_infinity)
        if _paths_of(entries).issuperset(path_of(before, index) for index in watched):
            return paths - _paths_of(before)
        unwrapped = set(map(_unwrapped, non_finite))
        return {path for path in paths if _unwrapped(path) in unwrapped}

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
