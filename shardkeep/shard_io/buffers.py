"""Page-aligned host memory, and copies between it and tensors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from shardkeep.common import boxes
from shardkeep.common.lazy import devices, tensor_bytes, torch
from shardkeep.common.schema import Part, Shape
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import log

PARALLEL_COPY_BYTES = 1 << 20
"""From this size on, torch's threads copy faster than one thread does."""
PINNED_PIECE_BYTES = 1 << 30
"""Some kernels refuse to pin 2 GB in one call. CUDA refuses a copy that spans two pieces."""
_FAULT_BYTES = 16 << 20
_STRIDED_BYTES = 8 << 20
"""A device makes a strided tensor contiguous before it sends it, so that is done in parts."""
_BRIEF_COPY_BYTES = 64 << 10
_memmove_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)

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


def move(target: int, source: int, size: int) -> None:
    """Copy between host addresses. Handing over the GIL would cost more than a brief copy does."""
    (_memmove_with_gil if size < _BRIEF_COPY_BYTES else ctypes.memmove)(target, source, size)


def fault_in(memory: memoryview) -> None:
    """Write to each page. NumPy lets other threads run meanwhile."""
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0


class Buffer:
    """Anonymous memory, seen as a memoryview and as a byte tensor. Untouched pages cost nothing.

    Its owner may raise `size` as far as `capacity`. The pages in use then stay as they are.
    """

    def __init__(self, size: int, capacity: int = 0) -> None:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        self.size, self.capacity = size, max(size, capacity)
        memory = mmap.mmap(-1, self.capacity, **private)
        _alive.update((self, memory))
        # A forked child, such as a DataLoader worker, gets none of it. Otherwise the next save
        # would copy each page before writing it, and direct I/O could land in the child's copy.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(getattr(mmap, advice))
        self.view = memoryview(memory)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._unpin: list[Callable[[], None] | None] = []
        """For each piece that has been tried, how to unpin it. None if it was refused."""
        self._tried = 0
        """The size at the last call of `pin_for`."""
        self._elements: dict[torch.dtype, torch.Tensor] = {}

    @functools.cached_property
    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(self.view.obj, dtype=torch.uint8)

    @property
    def is_pinned(self) -> bool:
        return self._tried == self.size and all(self._unpin)

    def parts(self, start: int, stop: int) -> Iterator[memoryview]:
        """That range, cut up for `fault_in`."""
        return (
            self.view[at : min(stop, at + _FAULT_BYTES)] for at in range(start, stop, _FAULT_BYTES)
        )

    def pin_for(self, device: torch.device, workers: DaemonThreadPool | None = None) -> None:
        """Let devices copy to and from this memory directly. Each piece is tried only once.

        `workers` fault the pages in first, which destroys their contents. The driver would do that
        in one thread, and under a lock that holds up other calls to CUDA.
        """
        refused = 0
        while self._tried < self.size:
            start = self._tried - self._tried % PINNED_PIECE_BYTES
            stop = min(self.size, start + PINNED_PIECE_BYTES)
            if workers:
                workers.map(fault_in, self.parts(self._tried, stop), "allocating the staging pool")
            if start < self._tried and (unpin := self._unpin.pop()):  # The last piece has grown.
                unpin()
            self._unpin.append(self._pin(self.tensor[start:stop], device))
            refused += 0 if self._unpin[-1] else stop - start
            self._tried = stop
        if refused:
            log.warning("Cannot pin %d MiB of memory; copies will be slower.", refused >> 20)

    def _pin(self, piece: torch.Tensor, device: torch.device) -> Callable[[], None] | None:
        if not devices.pin(piece, device):
            return None
        unpin = weakref.finalize(self, devices.unpin, piece, device)
        unpin.atexit = False
        return unpin

    def strided(
        self, offset: int, dtype: torch.dtype, shape: Shape, strides: Shape
    ) -> torch.Tensor:
        """The elements that begin at byte `offset`, which is a multiple of their size."""
        if dtype not in self._elements:
            self._elements[dtype] = self.typed(0, self.capacity // dtype.itemsize, dtype)
        return self._elements[dtype].as_strided(shape, strides, offset // dtype.itemsize)

    def typed(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """`count` elements that begin at byte `offset`, which is a multiple of their size."""
        return self.tensor[offset : offset + count * dtype.itemsize].view(dtype)

    def take(self, offset: int, part: Part, start: int, stop: int) -> None:
        """Copy in bytes `start` to `stop` of the part's logical value, in row-major order.

        After `pin_for`, a copy from a device may only be queued, on the current stream. It must
        then stay within one pinned piece.
        """
        size = stop - start
        if isinstance(part, bytes):
            self.view[offset : offset + size] = memoryview(part)[start:stop]
        elif not isinstance(part, torch.Tensor):
            part.read_into(self.view[offset : offset + size], start)
        elif not tensor_bytes.is_dense(part):
            item, shape = part.itemsize, tuple(part.shape)
            for low in range(start, stop, _STRIDED_BYTES):
                high = min(stop, low + _STRIDED_BYTES)
                for box in boxes.flat_range(shape, low // item, high // item):
                    target = self.typed(offset, box.volume, part.dtype).view(box.size)
                    self._copy_in(target, part[boxes.slices(box)])
                    offset += box.volume * item
        elif part.is_cpu and (size < PARALLEL_COPY_BYTES or torch.get_num_threads() == 1):
            ctypes.memmove(self.address + offset, part.data_ptr() + start, size)
        else:
            flat = tensor_bytes.as_bytes(part)
            self._copy_in(self.tensor[offset : offset + size], flat[start:stop])

    def _copy_in(self, target: torch.Tensor, source: torch.Tensor) -> None:
        is_queued = source.is_cuda and bool(self._tried)
        tensor_bytes.copy(target, source, non_blocking=is_queued)
