"""Which tensors are checked for NaNs, and whether a save has diverged.

A save has diverged if one of those tensors has turned non-finite since the last healthy checkpoint
of its lineage. So a parameter that is infinite by design, such as a mask, raises no alarm.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import CONTAINER, PARAMETER, TENSOR, Commit, Entry, path_of
from shardkeep.errors import log, some
from shardkeep.shard_io.write.non_finite import FLOAT_TYPES, Check


class Watchlist:
    """The checks for a list of entries. They are worked out when first used, behind training."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries

    @functools.cached_property
    def checks(self) -> dict[int, Check]:
        """By entry: parameters must be finite, and an optimizer's state free of NaNs.

        Buffers, other tensors and infinite second moments are left out. Training survives those,
        and a false alarm would throw work away.
        """
        entries = self._entries
        states = _optimizer_states(entries)
        # An optimizer's state is stored under its parameter's path. That tells the parameters
        # from the buffers in a plain `state_dict()`, whose tensors are all detached.
        stepped = {entry.key for entry in entries if entry.parent in states}
        checks: dict[int, Check] = {}
        for index, entry in enumerate(entries):
            if entry.kind == CONTAINER and entry.parent in states:
                states.add(index)
            if entry.kind != TENSOR or entry.type not in FLOAT_TYPES:
                continue
            stored_in = index if entry.tie < 0 else entry.tie
            if entry.parent in states:
                checks.setdefault(stored_in, Check(entry.type, counts_infinity=False))
            elif entry.flags & PARAMETER or (stepped and path_of(entries, index) in stepped):
                checks[stored_in] = Check(entry.type, counts_infinity=True)
        return checks


def _optimizer_states(entries: Sequence[Entry]) -> set[int]:
    """The containers named `state` beside a `param_groups`, as torch's optimizers have them."""
    optimizers = {entry.parent for entry in entries if entry.key == "param_groups"}
    return {i for i, it in enumerate(entries) if it.key == "state" and it.parent in optimizers}


def mask_of(entries: Iterable[int]) -> bytes:
    """A set of entries as a bit mask, which stays small in a vote even if it holds them all."""
    mask = sum(1 << entry for entry in entries)
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def _paths_in(masks: Sequence[bytes], manifest: bytes) -> list[str]:
    """The paths of the entries that are in any rank's mask."""
    if not any(masks):
        return []
    entries = records.decode_manifest(manifest, "The new manifest", len(masks)).entries
    union = functools.reduce(operator.or_, (int.from_bytes(it, "little") for it in masks))
    return list(dict.fromkeys(path_of(entries, i) for i in range(len(entries)) if union >> i & 1))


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
        self._has_warned = False

    def continue_from(self, non_finite: Collection[str] | None) -> None:
        self._tolerated = None if non_finite is None else set(non_finite)
        self._has_warned = False

    def judge(self, masks: Sequence[bytes], manifest: bytes) -> Health:
        """`masks` has, from each rank, the `mask_of` the entries that have failed their check."""
        return self.compare(_paths_in(masks, manifest)) if self.is_on else Health()

    def compare(self, non_finite: Sequence[str]) -> Health:
        """`non_finite` has the paths of a save that have failed their check."""
        tolerated = self._tolerated
        if tolerated is None and non_finite:
            log.warning(
                "The run's first checkpoint has NaN or infinity in %s. That is taken to be "
                "intended, so those tensors will not count as diverged.",
                some(non_finite),
            )
        elif tolerated is not None and not tolerated.issuperset(non_finite):
            diverged = tuple(path for path in non_finite if path not in tolerated)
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
