"""Which tensors are checked for NaNs, and which of those count towards divergence."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from shardkeep.common.schema import CONTAINER, PARAMETER, TENSOR, Entry
from shardkeep.shard_io.write.non_finite import FLOAT_TYPES, Check
from shardkeep.state.optimizers import live_parameters


class Watchlist:
    """Parameters must be finite, and an optimizer's state free of NaNs.

    Buffers, other tensors and infinite second moments do not count. Training survives those, and a
    false alarm would throw work away. All is worked out when first used, behind training.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._counts: dict[int, bool] = {}
        """By entry, where it is known."""

    @functools.cached_property
    def checks(self) -> dict[int, Check]:
        """By entry. Every float tensor has one, since any may turn out to be a parameter."""
        states, checks = _optimizer_states(self._entries), {}
        for index, entry in enumerate(self._entries):
            is_state = entry.parent in states
            if entry.kind == CONTAINER and is_state:
                states.add(index)
            elif entry.kind == TENSOR and entry.type in FLOAT_TYPES:
                stored_in = index if entry.tie < 0 else entry.tie
                checks[stored_in] = Check(entry.type, counts_infinity=not is_state)
                if is_state or entry.flags & PARAMETER:
                    self._counts[stored_in] = True
        return checks

    def counting(self, failed: Mapping[int, int]) -> set[int]:
        """Of the entries that have failed their check, each with its address, those that count.

        In a plain `state_dict()` a parameter is detached, and looks like a buffer. Only the memory
        that it shares with a live optimizer's parameter tells them apart.
        """
        if unknown := failed.keys() - self._counts.keys():
            trained = live_parameters.addresses()
            self._counts.update((entry, failed[entry] in trained) for entry in unknown)
        return {entry for entry in failed if self._counts[entry]}


def _optimizer_states(entries: Sequence[Entry]) -> set[int]:
    """The containers named `state` beside a `param_groups`, as torch's optimizers have them."""
    optimizers = {entry.parent for entry in entries if entry.key == "param_groups"}
    return {i for i, it in enumerate(entries) if it.key == "state" and it.parent in optimizers}
