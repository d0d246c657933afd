"""Compares the tensors of two sources, in bounded memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from shardkeep.common import batching, boxes, devices, tensor_bytes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ReadItem, Source
from shardkeep.restoring.sources import noting_damage

_BATCH_ELEMENTS = 4 << 20

Pair = tuple[StoredTensor, StoredTensor]


def first_unequal(
    sources: tuple[Source, Source], pairs: Sequence[Pair], rank: int, world_size: int
) -> int | None:
    """The position of a pair that differs. Each rank of a job reads only its share of them."""
    for at, (one, two) in enumerate(pairs):
        if (one.dtype, one.shape) != (two.dtype, two.shape):
            return at
    batches = batching.batches((math.prod(it.shape) for it, _ in pairs), _BATCH_ELEMENTS)
    for batch in itertools.islice(batches, rank, None, world_size):
        parts = [
            (it.item, box)
            for it in batch
            for box in boxes.flat_range(pairs[it.item][0].shape, it.start, it.stop)
        ]
        reads: tuple[list[ReadItem], list[ReadItem]] = [], []
        for side, source in enumerate(sources):
            for at, box in parts:
                stored = pairs[at][side]
                dtype = tensor_bytes.dtype_of(stored.dtype)
                target = torch.empty(box.size, dtype=dtype, device=devices.HOST)
                reads[side].append(ReadItem(stored.handle, box, target))
            with noting_damage(source):
                source.fill(reads[side])
        for (at, _), first, second in zip(parts, *reads, strict=True):
            if not torch.equal(first.target, second.target):
                return at
    return None
