"""Which tensors are checked for NaNs, and which of those count towards divergence."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardkeep.common import signals
from shardkeep.common.lazy import tensor_bytes, torch
from shardkeep.common.schema import CONTAINER, PARAMETER, TENSOR, Entry
from shardkeep.shard_io.write.non_finite import FLOAT_TYPES, Check

_PIECE_BYTES = 4 << 20


class Watchlist:
    """Parameters must be finite, and an optimizer's state free of NaNs.

    Buffers, other tensors and infinite second moments do not count. Training survives those, and a
    false alarm would throw work away. All is worked out when first used, behind training.
    """

    def __init__(self, entries: Sequence[Entry], stored_in: Sequence[int] | None = None) -> None:
        """For one rank's entries, `stored_in` has the manifest's entry with each one's bytes."""
        self._entries, self._given = entries, stored_in
        self._is_trained: dict[int, bool] = {}
        """By entry, for those that a search of the heap has had to decide."""

    @functools.cached_property
    def checks(self) -> dict[int, Check]:
        """By entry. Every float tensor has one, since any may turn out to be a parameter."""
        states, checks, shared = _optimizer_states(self._entries), {}, functools.cache(Check)
        for index, entry in enumerate(self._entries):
            is_state = entry.parent in states
            if entry.kind == CONTAINER and is_state:
                states.add(index)
            elif entry.kind == TENSOR and entry.type in FLOAT_TYPES:
                checks[self._stored_in(index)] = shared(entry.type, not is_state)
        return checks

    @functools.cached_property
    def entries_by_dtype(self) -> dict[str, NDArray[np.int64]]:
        found = defaultdict(list)
        for entry, check in self.checks.items():
            found[check.dtype].append(entry)
        return {dtype: np.array(entries) for dtype, entries in found.items()}

    def trained_among(self, failed: Mapping[int, int]) -> set[int]:
        """The parameters and optimizer state among failed entries, which come with their addresses.

        In a plain `state_dict()` a parameter is detached, and looks like a buffer. Only the memory
        that it shares with a live optimizer's parameter tells them apart.
        """
        flagged = {self._stored_in(i) for i, it in enumerate(self._entries) if it.flags & PARAMETER}
        certain = {it for it in failed if it in flagged or not self.checks[it].counts_infinity}
        if undecided := failed.keys() - certain - self._is_trained.keys():
            from shardkeep.state.optimizers import live_parameters

            addresses = live_parameters.addresses()
            self._is_trained.update((entry, failed[entry] in addresses) for entry in undecided)
        return {entry for entry in failed if entry in certain or self._is_trained[entry]}

    def _stored_in(self, index: int) -> int:
        if self._given:
            return self._given[index]
        return index if self._entries[index].tie < 0 else self._entries[index].tie


def _optimizer_states(entries: Sequence[Entry]) -> set[int]:
    """The containers named `state` beside a `param_groups`, as torch's optimizers have them."""
    optimizers = {entry.parent for entry in entries if entry.key == "param_groups"}
    return {i for i, it in enumerate(entries) if it.key == "state" and it.parent in optimizers}


def fails(check: Check, tensor: torch.Tensor) -> bool:
    """Apply a check to a tensor on any device. It is copied to the host a few MiB at a time."""
    if tensor.numel() and not tensor.is_meta:
        for piece in tensor_bytes.as_bytes(tensor.detach()).split(_PIECE_BYTES):
            signals.deliver()
            if check.fails(np.frombuffer(tensor_bytes.to_bytes(piece), np.uint8)):
                return True
    return False
