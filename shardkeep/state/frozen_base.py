"""The fingerprint of the frozen weights that a `Trainable` leaves out.

It consists of each weight's values at a few fixed positions of the whole tensor, so it means the
same under any layout and after a cast. Each rank gives the positions that it holds, as an item of
the state dict's `detail`, and the manifest has the union of the ranks' items.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from shardkeep.common import records, tensor_bytes
from shardkeep.common.schema import Shape
from shardkeep.state.modules import ModuleState, stepped_tensor
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import LocalShard, ShardFinder
from shardkeep.state.values.containers import FROZEN

_POSITIONS = 16
_GOLDEN = 0x9E3779B97F4A7C15
"""2**64 divided by the golden ratio. Its multiples spread evenly, and line up with no dimension."""

Samples = list[tuple[int, float]]
"""Values, each after the number of its position."""
_SavedValues = dict[tuple[Shape, int], list[tuple[str, float]]]
"""Of one weight, by shape and position: each dtype and value that some rank had."""


def frozen_shards(module: ModuleState, finder: ShardFinder) -> Iterator[tuple[str, LocalShard]]:
    """The frozen weights that are left out and have floating-point values in memory."""
    for name, value in module.frozen.items():
        try:
            shard = value if isinstance(value, LocalShard) else finder.local_shard(value)
        except Refusal:  # It is quantized, or offloaded to the meta device.
            continue
        if shard.dtype.is_floating_point and shard.dtype != torch.float4_e2m1fn_x2:
            yield name, shard


@functools.lru_cache(maxsize=1024)
def positions(shape: Shape) -> list[Shape]:
    count = math.prod(shape)
    flat = [(n * _GOLDEN % (1 << 64)) * count >> 64 for n in range(1, _POSITIONS + 1)]
    chosen = flat if count > _POSITIONS else range(count)
    return [tuple(map(int, np.unravel_index(at, shape))) for at in chosen]


def _samples(shard: LocalShard) -> Samples:
    held = {}
    for box, view in zip(shard.boxes, shard.views, strict=True):
        for number, position in enumerate(positions(shard.shape)):
            inside = tuple(at - start for at, start in zip(position, box.offset, strict=True))
            if all(0 <= at < size for at, size in zip(inside, box.size, strict=True)):
                held[number] = view[inside]
    values = torch.stack(list(held.values())).cpu().double().tolist() if held else []
    return list(zip(held, values, strict=True))


def fingerprint(module: ModuleState, finder: ShardFinder) -> list[tuple[str, bytes]]:
    """This rank's items for the `detail` of the module's entry."""
    items = []
    for name, shard in frozen_shards(module, finder):
        baseline = module.baselines.of(stepped_tensor(module.parameters[name]))
        cache, key = baseline.fingerprints if baseline else {}, (name, shard.shape, shard.boxes)
        if key not in cache:
            samples, dtype = _samples(shard), tensor_bytes.DTYPE_NAMES[shard.dtype]
            packed = records.pack((name, dtype, shard.shape, samples))
            cache[key] = [(f"{FROZEN}{records.checksum(packed):x}", packed)] if samples else []
        items += cache[key]
    return items


class SavedBase:
    """The fingerprint in a saved entry's `detail`. It is empty if the entry has none."""

    def __init__(self, detail: tuple[Any, ...]) -> None:
        self._values: dict[str, _SavedValues] = {}
        for packed in (packed for key, packed in detail if str(key).startswith(FROZEN)):
            name, dtype, shape, samples = records.unpack(packed)
            values = self._values.setdefault(name, defaultdict(list))
            for number, value in samples:
                values[tuple(shape), number].append((dtype, value))

    def differs(self, name: str, shard: LocalShard) -> bool:
        return name in self and not self.matches(name, shard.shape, shard.dtype, _samples(shard))

    def matches(self, name: str, shape: Shape, dtype: torch.dtype, samples: Samples) -> bool:
        return all(
            any(
                _is_same(value, dtype, saved, tensor_bytes.dtype_of(saved_dtype))
                for saved_dtype, saved in self._values[name][shape, number]
            )
            for number, value in samples
        )

    def differences_from(self, other: SavedBase) -> list[str]:
        """The names of the weights that both have, with other values."""
        names = self._values.keys() & other._values.keys()
        return sorted(it for it in names if not _agree(self._values[it], other._values[it]))

    def __contains__(self, name: str) -> bool:
        return name in self._values


def _agree(one: _SavedValues, two: _SavedValues) -> bool:
    dtype_of = tensor_bytes.dtype_of
    return one.keys() == two.keys() and all(
        any(
            _is_same(first, dtype_of(first_dtype), second, dtype_of(second_dtype))
            for (first_dtype, first), (second_dtype, second) in itertools.product(one[at], two[at])
        )
        for at in one
    )


def _is_same(one: float, one_dtype: torch.dtype, two: float, two_dtype: torch.dtype) -> bool:
    """Whether the values are equal, or one is the other cast to its dtype."""
    if repr(one) == repr(two):
        return True
    both = torch.tensor([one, two], dtype=torch.float64, device="cpu")
    return both[0].to(two_dtype).item() == two or both[1].to(one_dtype).item() == one
