"""A tensor as the bytes of its logical value, and copies that keep every bit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import torch

from shardkeep.common import boxes, devices
from shardkeep.common.schema import ITEM_SIZES, Shape
from shardkeep.errors import CheckpointError, UnsupportedStateError

DTYPE_NAMES = {getattr(torch, name): name for name in ITEM_SIZES if hasattr(torch, name)}

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_USUAL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
"""Every device has the kernels to copy and join these, and those keep every bit."""


def dtype_of(name: str) -> torch.dtype:
    """The dtype for a name in `schema.ITEM_SIZES`."""
    if (dtype := getattr(torch, name, None)) is None:
        raise UnsupportedStateError(
            f"The checkpoint is intact, but has a tensor of {name}, which this torch lacks. "
            "Upgrade torch, or leave that entry out."
        )
    return dtype


def allocated(
    make: Callable[[], torch.Tensor], nbytes: int, where: Callable[[], str]
) -> torch.Tensor:
    """What `make` allocates. If it cannot, the error names the tensor and its size."""
    try:
        return make()
    except RecursionError:
        raise
    except (RuntimeError, MemoryError) as error:
        raise CheckpointError(
            f"Cannot allocate {nbytes:,} bytes for {where()}. The checkpoint is not at fault, and "
            "nothing was changed. Free some memory, use a larger host, or leave that entry out."
        ) from error


def empty(
    shape: Shape, name: str, device: torch.device, where: Callable[[], str], order: Shape = ()
) -> torch.Tensor:
    """A tensor that is yet to be filled, of the dtype with that name."""
    if not hasattr(torch, name):
        raise UnsupportedStateError(
            f"{where()} is intact, but this torch lacks its dtype, {name}. Nothing was changed. "
            "Upgrade torch, or leave that entry out."
        )
    dtype, nbytes = dtype_of(name), math.prod(shape) * ITEM_SIZES[name]
    if order:
        strides = boxes.strides_in(order, shape)
        make = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
        return allocated(make, nbytes, where)
    return allocated(lambda: torch.empty(shape, dtype=dtype, device=device), nbytes, where)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the memory from `data_ptr()` on holds exactly the tensor's logical value."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether it is dense and in host memory, so that its bytes can be copied by address."""
    return tensor.is_cpu and is_dense(tensor)


def order_of(tensor: torch.Tensor) -> Shape:
    return () if tensor.is_contiguous() else boxes.order_of(tuple(tensor.shape), tensor.stride())


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The logical value as a flat byte tensor: a view if the strides allow, or else a copy."""
    if not is_dense(tensor):
        tensor = _as_integers(tensor.resolve_conj().resolve_neg()).contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The logical values of tensors on one device, one after another, as a flat byte tensor."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 and dtypes <= _USUAL_DTYPES:  # This spares two calls for each tensor.
        return as_bytes(torch.ops.aten.flatten_dense_tensors(tensors))
    return torch.cat([as_bytes(tensor) for tensor in tensors])


def to_bytes(tensor: torch.Tensor) -> bytes:
    """A copy of the logical value. NumPy is kept out, because it makes a tensor unresizable."""
    flat = as_bytes(tensor).cpu()
    return ctypes.string_at(flat.data_ptr(), flat.numel())


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Every device can copy integers, and no NaN payload is lost on the way."""
    return tensor.view(_SAME_WIDTH.get(tensor.itemsize, tensor.dtype))


def _is_transfer(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether CUDA copies between these, which have one dtype, as bytes and with no kernel."""
    crosses = (target.is_cuda and source.is_cpu) or (source.is_cuda and target.is_cpu)
    return crosses and target.is_contiguous() and source.is_contiguous()


def copy(target: torch.Tensor, source: torch.Tensor, *, non_blocking: bool = False) -> None:
    """`copy_` that keeps every bit, NaN payloads too, and needs no kernel for the dtype."""
    lazy = source.is_conj() or source.is_neg() or target.is_conj() or target.is_neg()
    if target.requires_grad or source.requires_grad:
        target, source = target.detach(), source.detach()
    if source.dtype == target.dtype and not lazy:
        if _is_transfer(target, source) and not target.is_inference():
            target.copy_(source, non_blocking=non_blocking)
            return
        target, source = _as_integers(target), _as_integers(source)
    mode = torch.inference_mode() if target.is_inference() else contextlib.nullcontext()
    with mode, devices.one_at_a_time(target, source):
        # torch conjugates or negates on the host, without waiting for a queued copy.
        target.copy_(source, non_blocking=non_blocking and not lazy)
