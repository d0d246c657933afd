"""Fingerprints of non-persistent buffers. No checkpoint holds one, but a restore can compare."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep.common import records, tensor_bytes
from shardkeep.common.schema import BufferFingerprints
from shardkeep.state.pending_tensors import Modules

_MAX_ELEMENTS = 4096
"""A larger buffer, such as a mask, is sampled at about this many evenly spaced elements."""


def _sample(buffer: torch.Tensor) -> torch.Tensor:
    steps = [1] * buffer.ndim
    lengths = list(buffer.shape)
    while buffer.ndim and torch.Size(lengths).numel() > _MAX_ELEMENTS:
        longest = lengths.index(max(lengths))
        steps[longest] = 2 * steps[longest] + 1
        lengths[longest] = -(-buffer.shape[longest] // steps[longest])
    return tensor_bytes.as_bytes(buffer.detach()[tuple(slice(None, None, n) for n in steps)])


def _fingerprints(buffers: Sequence[torch.Tensor]) -> list[int]:
    """Checksum a sample of each buffer, with one transfer to the host for each device."""
    numbers, by_device = [0] * len(buffers), defaultdict(list)
    for at, buffer in enumerate(buffers):
        by_device[buffer.device].append(at)
    for device, positions in by_device.items():
        samples = [] if device.type == "meta" else [_sample(buffers[at]) for at in positions]
        data, start = tensor_bytes.to_bytes(torch.cat(samples)) if samples else b"", 0
        for at, sample in zip(positions, samples, strict=False):
            shape, content = tuple(buffers[at].shape), data[start : start + len(sample)]
            numbers[at], start = (
                records.checksum(records.pack((shape, content))),
                start + len(sample),
            )
    return numbers


def _found(modules: Modules) -> list[tuple[tuple[Any, ...], str, int]]:
    named = [
        (path, name, buffer)
        for path, state in modules
        for name, buffer in state.unsaved_buffers().items()
        if type(buffer) is torch.Tensor
        and buffer.layout is torch.strided
        and buffer.dtype in tensor_bytes.DTYPE_NAMES
        and not buffer.is_nested
        and (buffer.is_meta or buffer.untyped_storage().nbytes() or not buffer.numel())
    ]
    numbers = _fingerprints([buffer for _, _, buffer in named])
    return [(path, name, number) for (path, name, _), number in zip(named, numbers, strict=True)]


def fingerprints_of(modules: Modules) -> BufferFingerprints:
    """The fingerprints to store, by each buffer's name within its model.

    The model's own path is left out, because the model may be restored under another key.
    """
    return tuple({(name, number): None for _, name, number in _found(modules)})


def differing(modules: Modules, saved: BufferFingerprints) -> list[str]:
    """The paths of the buffers that the saving job had too, with other values."""
    names, known = {name for name, _ in saved}, set(saved)
    return [
        "/".join(map(str, (*path, name)))
        for path, name, number in (_found(modules) if saved else ())
        if name in names and (name, number) not in known
    ]
