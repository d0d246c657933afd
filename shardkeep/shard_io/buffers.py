"""Page-aligned host memory, and copies between it and tensors."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Iterable

import torch

from shardkeep import boxes
from shardkeep.errors import log

_PARALLEL_COPY_BYTES = 1 << 20


class Buffer:
    """Anonymous memory, seen as a memoryview and as a byte tensor. Untouched pages cost nothing."""

    def __init__(self, size: int) -> None:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        memory = mmap.mmap(-1, size, **private)
        # A forked child, such as a DataLoader worker, gets none of it. Otherwise the next save
        # would copy each page before writing it, and direct I/O could land in the child's copy.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(getattr(mmap, advice))
        self.size = size
        self.view = memoryview(memory)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self.address = self.tensor.data_ptr()
        self._pin_tried = self._pinned = False

    def pin(self) -> None:
        """Let CUDA copy to and from this memory without staging. Copies work either way."""
        if self._pin_tried:
            return
        self._pin_tried = True
        runtime = torch.cuda.cudart()
        portable = 1
        if int(runtime.cudaHostRegister(self.address, self.size, portable)) != 0:
            log.warning("Cannot pin %d MiB of memory; copies will be slower.", self.size >> 20)
            with contextlib.suppress(RuntimeError):  # The next kernel launch reports the failure.
                torch.zeros(1, device="cuda")
            return
        self._pinned = True
        weakref.finalize(self, _unpin, self.tensor).atexit = False

    def typed(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """`count` elements that begin at byte `offset`, which is a multiple of their size."""
        return self.tensor[offset : offset + count * dtype.itemsize].view(dtype)

    def take(self, offset: int, tensor: torch.Tensor, start: int, stop: int) -> None:
        """Copy in bytes `start` to `stop` of the tensor's logical value, in row-major order.

        If the buffer is pinned, a copy from CUDA is only queued, on the current stream.
        """
        if is_flat(tensor):
            if stop - start < _PARALLEL_COPY_BYTES or torch.get_num_threads() == 1:
                ctypes.memmove(self.address + offset, tensor.data_ptr() + start, stop - start)
            else:
                self.tensor[offset : offset + stop - start].copy_(as_bytes(tensor)[start:stop])
            return
        item = tensor.element_size()
        for box in boxes.flat_range(tuple(tensor.shape), start // item, stop // item):
            target = self.typed(offset, box.volume, tensor.dtype).view(box.size)
            copy(target, tensor[boxes.slices(box)], non_blocking=self._pinned and tensor.is_cuda)
            offset += box.volume * item


def _unpin(memory: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether host memory from `data_ptr()` on holds exactly the tensor's logical value."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The logical value as a flat byte tensor: a view if the strides allow, or else a copy."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy(target: torch.Tensor, source: torch.Tensor, *, non_blocking: bool = False) -> None:
    """`copy_` that keeps every bit, NaN payloads too, and needs no kernel for the dtype."""
    lazy = source.is_conj() or source.is_neg() or target.is_conj() or target.is_neg()
    with torch.inference_mode():
        if source.dtype == target.dtype and not lazy and source.element_size() in _SAME_WIDTH:
            bits = _SAME_WIDTH[source.element_size()]
            target, source = target.view(bits), source.view(bits)
        # torch conjugates or negates on the host, without waiting for a queued copy.
        target.copy_(source, non_blocking=non_blocking and not lazy)


def cuda_devices(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


def dtype_of(name: str) -> torch.dtype:
    """The dtype for a name in `schema.ITEM_SIZES`."""
    return getattr(torch, name)
