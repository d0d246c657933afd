"""Fingerprints of non-persistent buffers. No checkpoint holds one, but a restore can compare."""

from __future__ import annotations

from typing import Any

from shardkeep.common.schema import BufferFingerprints
from shardkeep.state import sampling
from shardkeep.state.pending_tensors import Modules

_MAX_ELEMENTS = 4096
"""A larger buffer, such as a mask, is sampled at about this many evenly spaced elements."""


def _found(modules: Modules) -> list[tuple[tuple[Any, ...], str, int]]:
    named = [
        (path, name, buffer)
        for path, state in modules
        for name, buffer in state.unsaved_buffers().items()
        if sampling.can_sample(buffer)
    ]
    numbers = sampling.checksums([buffer for _, _, buffer in named], _MAX_ELEMENTS)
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
