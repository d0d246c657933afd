"""Checksums of evenly spaced elements, to notice at little cost that a tensor is another."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep.common import records, tensor_bytes


def can_sample(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.dtype in tensor_bytes.DTYPE_NAMES
        and not tensor.is_nested
        and bool(tensor.is_meta or tensor.untyped_storage().nbytes() or not tensor.numel())
    )


def _sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    steps = _steps(tensor.shape, most)
    return tensor_bytes.as_bytes(tensor.detach()[steps])


@functools.lru_cache(maxsize=1024)
def _steps(shape: tuple[int, ...], most: int) -> tuple[slice, ...]:
    steps, lengths = [1] * len(shape), list(shape)
    while math.prod(lengths) > most:
        longest = lengths.index(max(lengths))
        steps[longest] = 2 * steps[longest] + 1
        lengths[longest] = -(-shape[longest] // steps[longest])
    return tuple(slice(None, None, step) for step in steps)


def checksums(tensors: Sequence[torch.Tensor], most: int) -> list[int]:
    """Checksum up to `most` elements of each, with one transfer to the host for each device."""
    numbers, by_device = [0] * len(tensors), defaultdict(list)
    for at, tensor in enumerate(tensors):
        by_device[tensor.device].append(at)
    for device, positions in by_device.items():
        samples = [] if device.type == "meta" else [_sample(tensors[at], most) for at in positions]
        data, start = tensor_bytes.to_bytes(torch.cat(samples)) if samples else b"", 0
        for at, sample in zip(positions, samples, strict=False):
            shape, content = tuple(tensors[at].shape), data[start : start + len(sample)]
            numbers[at] = records.checksum(records.pack((shape, content)))
            start += len(sample)
    return numbers
