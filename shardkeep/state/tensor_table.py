"""All of a state's tensors as columns, so that thousands cost a few cheap calls for each.

A model has many tensors and few forms. Whatever is costly to work out is worked out once for each
form, and the form itself is read from the tensor at every call, so it is never out of date.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardkeep.common import tensor_bytes, torch_private
from shardkeep.common.schema import Box, Shape
from shardkeep.errors import CheckpointError
from shardkeep.state import shards
from shardkeep.state.shards import LocalShard
from shardkeep.state.subclasses.flatten import is_composite

_BARE = (torch.Tensor, torch.nn.Parameter)
_ABOVE_ANY_OFFSET = 1 << 40
_NOTHING = LocalShard(torch.uint8, (0,), (), ())


class TensorMetadata(NamedTuple):
    """All that there is to know about a piece, except its address and its values."""

    dtype: str
    shape: Shape
    boxes: tuple[Box, ...]
    sharded: bool
    trusted: bool
    device: torch.device | None
    """None if this rank has no element."""
    is_flat: bool
    """Whether it is one box, whose bytes lie in order in host memory."""
    is_fillable: bool
    reach: int
    """The distance in bytes from its first element to the end of its last."""
    order: Shape
    """That of its dimensions in memory."""
    may_overlap_itself: bool = False


def _is_freed(tensor: torch.Tensor) -> bool:
    """The address of a tensor whose memory has been freed is just its offset."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def form_of(piece: LocalShard) -> TensorMetadata:
    name = tensor_bytes.DTYPE_NAMES[piece.dtype]
    facts = name, piece.shape, piece.boxes, piece.sharded, piece.trusted
    if not piece.views:
        return TensorMetadata(
            *facts, None, False, True, 0, piece.stored.order if piece.stored else ()
        )
    first, last = piece.views[0], piece.views[-1]
    steps = zip(last.shape, last.stride(), strict=True)
    end = last.data_ptr() + (1 + sum((n - 1) * stride for n, stride in steps)) * last.itemsize
    is_flat = len(piece.views) == 1 and tensor_bytes.is_flat(first)
    reach, order = end - first.data_ptr(), tensor_bytes.order_of(first)
    return TensorMetadata(
        *facts, first.device, is_flat, piece.is_fillable(), reach, order, piece.may_overlap_itself()
    )


class Columns:
    """A tensor's number is its position in `form_numbers` and `addresses`."""

    def __init__(self, world_size: int, *, restoring: bool) -> None:
        self.composites: list[int] = []
        """The numbers of the tensors that are made of others. Here they have no elements."""
        self._restoring = restoring
        self.forms: list[TensorMetadata] = []
        self.form_numbers: list[int] = []
        self.addresses: list[int] = []
        """Where the first element lies; 0 if this rank has none."""
        self.cutter = shards.Cutter(world_size)
        self._memory: list[torch.Tensor | LocalShard] = []
        self._storages: list[Any] = []
        """They keep the addresses valid, even if someone gives a parameter other `data`."""
        self._numbers: dict[TensorMetadata, int] = {}
        self._by_looks: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.addresses)

    def extend(self, values: Iterable[Any]) -> None:
        """Add tensors, DTensors, `Sharded`s or pieces. A `Refusal` is for number `len(self)`."""
        by_looks, unwrapped = self._by_looks, torch_private.unwrapped
        numbers, addresses, memory = self.form_numbers, self.addresses, self._memory
        keep = self._storages.append
        for value in values:
            local, placed = unwrapped(value) if type(value) is DTensor else (value, None)
            looks = None
            if type(local) in _BARE:
                try:
                    address = local.data_ptr()
                    looks = (
                        placed,
                        local.dtype,
                        local.shape,
                        local.is_contiguous() or local.stride(),
                        local.is_cpu or local.device,
                        local.is_conj(),
                        local.is_neg(),
                    )
                except RuntimeError:  # A sparse or nested tensor, which is dealt with below.
                    pass
            number = by_looks.get(looks)
            if number is None or (address < _ABOVE_ANY_OFFSET and _is_freed(local)):
                self._add_slowly(value, looks)
            else:
                numbers.append(number)
                addresses.append(address)
                memory.append(local)
                keep(local.untyped_storage())

    def _add_slowly(self, value: Any, looks: Hashable) -> None:
        if isinstance(value, LocalShard):
            piece = value
        elif is_composite(value):
            piece, looks = _NOTHING, None
            self.composites.append(len(self))
        elif self._restoring and torch.nn.parameter.is_lazy(value):
            piece = _NOTHING
        else:
            piece = self.cutter.piece(value)
        form = form_of(piece)
        number = self._numbers.setdefault(form, len(self.forms))
        if number == len(self.forms):
            self.forms.append(form)
        if looks is not None and len(piece.boxes) <= 1:
            self._by_looks[looks] = number
        self.form_numbers.append(number)
        self.addresses.append(piece.views[0].data_ptr() if piece.views else 0)
        self._memory.append(piece)
        self._storages += (view.untyped_storage() for view in piece.views[:1])

    def accelerators(self) -> list[torch.device]:
        """The devices that the tensors are on, apart from the host, by their numbers."""
        found = {it.device for it in self.forms if it.device and it.device.type != "cpu"}
        return sorted(found, key=lambda device: device.index or 0)

    def form(self, number: int) -> TensorMetadata:
        return self.forms[self.form_numbers[number]]

    def first_views(self, numbers: Iterable[int]) -> list[Any]:
        """The memory of each tensor's first box. It may require a gradient."""
        memories = map(self._memory.__getitem__, numbers)
        return [memory.views[0] if type(memory) is LocalShard else memory for memory in memories]

    def piece(self, number: int) -> LocalShard:
        memory, form = self._memory[number], self.form(number)
        if isinstance(memory, LocalShard):
            return memory
        if form.boxes and memory.data_ptr() != self.addresses[number]:
            raise CheckpointError(
                "A tensor of the state was given other memory in the middle of the call. Keep "
                "other threads and signal handlers away from the state until the call returns."
            )
        views = (memory.detach() if memory.requires_grad else memory,) if form.boxes else ()
        return LocalShard(memory.dtype, form.shape, form.boxes, views, form.sharded, form.trusted)
