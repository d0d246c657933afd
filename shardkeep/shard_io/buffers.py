"""Page-aligned host memory, and copies between it and tensors."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref

import torch

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.schema import Part

PARALLEL_COPY_BYTES = 1 << 20
"""From this size on, torch's threads copy faster than one thread does."""

_alive: weakref.WeakSet[object] = weakref.WeakSet()
"""Every buffer and every mapping. Views can keep a mapping alive after its buffer has gone."""


def _never_free_inherited() -> None:
    """A forked child has the Python objects, but not the `MADV_DONTFORK` memory behind them.

    The child reuses those addresses, so freeing an object would unmap memory that is in use.
    """
    for inherited in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited)


class Buffer:
    """Anonymous memory, seen as a memoryview and as a byte tensor. Untouched pages cost nothing."""

    def __init__(self, size: int) -> None:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        memory = mmap.mmap(-1, size, **private)
        _alive.update((self, memory))
        # A forked child, such as a DataLoader worker, gets none of it. Otherwise the next save
        # would copy each page before writing it, and direct I/O could land in the child's copy.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(getattr(mmap, advice))
        self.size = size
        self.view = memoryview(memory)
        self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self.address = self.tensor.data_ptr()
        self._pin_tried = self.is_pinned = False

    def pin_for(self, device: torch.device) -> None:
        """Let devices copy to and from this memory directly. Only the first call does anything."""
        if not self._pin_tried:
            self._pin_tried = True
            self.is_pinned = devices.pin(self.tensor, device)
            if self.is_pinned:
                weakref.finalize(self, devices.unpin, self.tensor, device).atexit = False

    def typed(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """`count` elements that begin at byte `offset`, which is a multiple of their size."""
        return self.tensor[offset : offset + count * dtype.itemsize].view(dtype)

    def take(self, offset: int, part: Part, start: int, stop: int) -> None:
        """Copy in bytes `start` to `stop` of the part's logical value, in row-major order.

        If the buffer is pinned, a copy from a device is only queued, on the current stream.
        """
        size = stop - start
        if isinstance(part, bytes):
            self.view[offset : offset + size] = memoryview(part)[start:stop]
        elif not isinstance(part, torch.Tensor):
            part.read_into(self.view[offset : offset + size], start)
        elif not tensor_bytes.is_flat(part):
            item, queued = (
                part.itemsize,
                self.is_pinned and bool(devices.asynchronous([part.device])),
            )
            for box in boxes.flat_range(tuple(part.shape), start // item, stop // item):
                target = self.typed(offset, box.volume, part.dtype).view(box.size)
                tensor_bytes.copy(target, part[boxes.slices(box)], non_blocking=queued)
                offset += box.volume * item
        elif size < PARALLEL_COPY_BYTES or torch.get_num_threads() == 1:
            ctypes.memmove(self.address + offset, part.data_ptr() + start, size)
        else:
            flat = tensor_bytes.as_bytes(part)
            tensor_bytes.copy(self.tensor[offset : offset + size], flat[start:stop])
