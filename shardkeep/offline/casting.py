"""What `dtype=` does to an export, and the warning for values that the cast destroys."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from shardkeep.common import signals, tensor_bytes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import ITEM_SIZES, Fill, ReadItem
from shardkeep.errors import UsageError, some, warn
from shardkeep.formats import handles, trees
from shardkeep.formats.safetensors.header import PACKED
from shardkeep.shard_io.buffers import Buffer
from shardkeep.state.subclasses.flatten import only_part

Name = torch.dtype | str
Dtype = Name | Callable[[str], Name | None] | None

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_CASTABLE = {"float16", "bfloat16", "float32", "float64"}
"""Narrower floats are quantized, and mean nothing without their scales."""
_WIDEST_BYTES = ITEM_SIZES["float64"]
_BATCH_ELEMENTS = 1 << 20
"""Each thread holds the saved values of so many elements at a time."""
_MAX_UNDERFLOW_SHARE = 0.1
"""Any weights have a few values that become 0 in float16. A larger share gets a warning."""


def floating(dtype: Name) -> torch.dtype:
    return tensor_bytes.dtype_of(_floating_name(dtype))


def checked_dtype(dtype: Dtype) -> Dtype:
    """Validate `dtype=`, so that a wrong one is refused before anything is opened."""
    return dtype if dtype is None or callable(dtype) else _floating_name(dtype)


def _floating_name(dtype: Name) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    found = vars(torch).get(_SHORT_NAMES.get(name, name))
    name = str(found).removeprefix("torch.")
    if not (isinstance(found, torch.dtype) and found.is_floating_point) or (
        name not in ITEM_SIZES or name == PACKED
    ):
        raise UsageError(f"`dtype` must be a floating dtype, such as bfloat16, not {dtype!r}.")
    return name


@dataclasses.dataclass(eq=False)
class _Narrowed:
    """The handle of a tensor that is cast to a smaller range. Threads only append to `counts`."""

    saved: StoredTensor
    path: str
    counts: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)
    """For each read: the elements that are too large, that become 0, and that were not 0."""


class Cast:
    """Changes the dtypes in a plain tree. The values are converted as `fill` reads them."""

    def __init__(self, dtype: Dtype) -> None:
        self._dtype = checked_dtype(dtype)
        self._narrowed: list[_Narrowed] = []
        self._converted_tensors: dict[tuple[StoredTensor, str], StoredTensor] = {}
        """By saved tensor and new dtype, so that tied tensors stay tied."""

    def apply(self, item: Any, path: trees.Path = ()) -> Any:
        """A copy of the tree whose floating tensors have their new dtypes."""
        if self._dtype is None:
            return item
        if type(item) is Tagged:
            name = only_part(item)
            if not name:  # The parts of other subclasses fit together only in their own dtypes.
                return item
            part = self.apply(item[name], path)
            return Tagged(item.tag, (part.dtype, *item.detail[1:]), item | {name: part})
        if (items := trees.children(item)) is not None:
            return trees.rebuilt(item, [(key, self.apply(it, (*path, key))) for key, it in items])
        if not isinstance(item, StoredTensor) or item.dtype not in _CASTABLE:
            return item
        if path[-1:] == ("step",) and not item.shape:  # bfloat16 counts only to 256.
            return item
        dtype = self._dtype_for(path)
        return item if dtype is None else self._converted(item, dtype, path)

    def _dtype_for(self, path: trees.Path) -> str | None:
        if not callable(self._dtype):
            return str(self._dtype)
        with signals.interruptible():
            chosen = self._dtype(trees.format_path(path))
        return None if chosen is None else _floating_name(chosen)

    def _converted(self, tensor: StoredTensor, dtype: str, path: trees.Path) -> StoredTensor:
        if (tensor, dtype) not in self._converted_tensors:
            handle = tensor.handle
            if _largest(dtype) < _largest(tensor.dtype):
                self._narrowed.append(handle := _Narrowed(tensor, trees.format_path(path)))
            self._converted_tensors[tensor, dtype] = dataclasses.replace(
                tensor, dtype=dtype, handle=handle
            )
        return self._converted_tensors[tensor, dtype]

    def fill(self, fill: Fill, reads: Sequence[ReadItem]) -> None:
        """Read through the source's `fill`, and count the values that a narrowing cast loses.

        From float32 to bfloat16, the commonest cast, values only overflow. So it is made as they
        are read, and the saved values are needed only where the result is not finite.
        """
        direct = [read for read in reads if not _needs_saved_values(read)]
        fill(
            [
                it._replace(handle=it.handle.saved.handle) if type(it.handle) is _Narrowed else it
                for it in direct
            ]
        )
        doubtful = [
            read
            for read in reads
            if type(read.handle) is _Narrowed
            and (_needs_saved_values(read) or not _is_finite(read.target))
        ]
        for batch in handles.batches(doubtful, _BATCH_ELEMENTS):
            _fill_and_count(fill, batch)

    def warn(self) -> None:
        """Warn of the values that were lost. Call this once everything has been read."""
        losses = []
        for it in self._narrowed:
            overflowed, underflowed, nonzero = map(sum, zip((0, 0, 0), *it.counts, strict=True))
            if overflowed:
                losses.append(f"{it.path} ({overflowed:,} too large)")
            elif underflowed > _MAX_UNDERFLOW_SHARE * nonzero:
                losses.append(f"{it.path} ({underflowed:,} of {nonzero:,} become 0)")
        self._narrowed = []
        if losses:
            warn(
                f"The cast destroys values in {some(losses, 10)}. Use bfloat16, or spare those "
                "keys: `dtype=` may be a function from a path to a dtype, or to None."
            )


def _needs_saved_values(read: ReadItem) -> bool:
    """Whether values may become 0, which the result of the cast alone does not show."""
    if type(read.handle) is not _Narrowed:
        return False
    return (read.handle.saved.dtype, read.target.dtype) != ("float32", torch.bfloat16)


def _is_finite(values: torch.Tensor) -> bool:
    return not values.numel() or all(map(math.isfinite, values.aminmax()))


def _fill_and_count(fill: Fill, reads: Sequence[ReadItem]) -> None:
    # Many threads may come here. Each one's heap would keep this memory, but a `Buffer` frees it.
    buffer, at = Buffer(_WIDEST_BYTES * max(1, sum(read.box.volume for read in reads))), 0
    wide = []
    for handle, box, _ in reads:
        values = buffer.typed(at, box.volume, tensor_bytes.dtype_of(handle.saved.dtype))
        wide.append(ReadItem(handle.saved.handle, box, values.view(box.size)))
        at += values.nbytes + -values.nbytes % _WIDEST_BYTES
    fill(wide)
    for (handle, _, target), (_, _, values) in zip(reads, wide, strict=True):
        tensor_bytes.copy(target, values)
        limits, as_array = torch.finfo(target.dtype), torch.promote_types(values.dtype, torch.float)
        sizes = values.to(as_array).numpy()  # NumPy compares faster, and starts no threads.
        overflowed, too_large = 0, _first_too_large(limits)
        if not np.abs(sizes, out=sizes).max() < too_large:
            sizes[~np.isfinite(sizes)] = 0
            overflowed = int(np.count_nonzero(sizes >= too_large))
        nonzero = int(np.count_nonzero(sizes > 0))
        still_nonzero = int(np.count_nonzero(sizes > limits.smallest_normal * limits.eps / 2))
        handle.counts.append((overflowed, nonzero - still_nonzero, nonzero))


def _first_too_large(limits: torch.finfo) -> float:
    """The smallest magnitude that rounds to infinity: half a step above the largest finite one."""
    return limits.max + limits.eps * 2.0 ** (math.frexp(limits.max)[1] - 2)


@functools.cache
def _largest(dtype: str) -> float:
    return float(torch.finfo(tensor_bytes.dtype_of(dtype)).max)
