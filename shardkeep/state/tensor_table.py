"""A table of all a state's tensors, built with only a few cheap calls for each tensor.

A model has many tensors and few distinct `TensorMetadata`. That is costly to work out, so it is
cached. The cache key is read from the tensor at every save, so it is never out of date.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from shardkeep.common import tensor_bytes, torch_private
from shardkeep.common.schema import Box, Shape
from shardkeep.errors import CheckpointError
from shardkeep.state import shards
from shardkeep.state.shards import PLAIN_TENSORS, LocalShard
from shardkeep.state.subclasses.flatten import is_subclass

_ABOVE_ANY_OFFSET = 1 << 40
_NOTHING = LocalShard(torch.uint8, (0,), (), ())


class TensorMetadata(NamedTuple):
    """Everything about a local shard except its address and its values."""

    dtype: str
    shape: Shape
    boxes: tuple[Box, ...]
    sharded: bool
    declares_replicas: bool
    device: torch.device | None
    """None if this rank has no element."""
    is_flat: bool
    """Whether it is one box, whose bytes lie in order in host memory."""
    is_fillable: bool
    span: int
    """The distance in bytes from its first element to the end of its last."""
    order: Shape
    """The order of its dimensions in memory."""
    may_overlap_itself: bool = False


def _is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage has been resized to nothing. Its address is then just its offset."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def metadata_of(shard: LocalShard) -> TensorMetadata:
    empty = TensorMetadata(
        dtype=tensor_bytes.DTYPE_NAMES[shard.dtype],
        shape=shard.shape,
        boxes=shard.boxes,
        sharded=shard.sharded,
        declares_replicas=shard.declares_replicas,
        device=None,
        is_flat=False,
        is_fillable=True,
        span=0,
        order=(),
    )
    if not shard.views:
        return empty
    first, last = shard.views[0], shard.views[-1]
    return empty._replace(
        device=first.device,
        is_flat=len(shard.views) == 1 and tensor_bytes.is_flat(first),
        is_fillable=shard.is_fillable(),
        span=shards.end_address(last) - first.data_ptr(),
        order=tensor_bytes.order_of(first),
        may_overlap_itself=shard.may_overlap_itself(),
    )


class TensorTable:
    """Parallel lists with one row for each tensor. A tensor's *number* is its row."""

    def __init__(self, world_size: int, *, restoring: bool) -> None:
        self.subclasses: list[int] = []
        """The numbers of the tensor subclasses.

        Their rows are empty; inner tensors get their own.
        """
        self.restoring = restoring
        self.distinct_metadata: list[TensorMetadata] = []
        self.metadata_ids: list[int] = []
        self.addresses: list[int] = []
        """The address of each tensor's first element; 0 if this rank has none."""
        self.shard_finder = shards.ShardFinder(world_size)
        self._memory: list[torch.Tensor | LocalShard] = []
        self._storages: list[Any] = []
        """These references keep the addresses valid, even if a parameter is given other `data`."""
        self._numbers: dict[TensorMetadata, int] = {}
        self._cached_ids: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.addresses)

    def extend(self, values: Iterable[Any]) -> None:
        """Add tensors, DTensors, `Sharded`s or local shards.

        If this raises a `Refusal`, the refused tensor is number `len(self)`.
        """
        cached_ids, unwrapped = self._cached_ids, torch_private.unwrapped
        numbers, addresses, memory = self.metadata_ids, self.addresses, self._memory
        keep, dtensor_class = self._storages.append, torch_private.dtensor_class()
        for value in values:
            local, placed = unwrapped(value) if type(value) is dtensor_class else (value, None)
            cache_key = None
            if type(local) in PLAIN_TENSORS and not hasattr(local, "global_offsets"):
                try:
                    address = local.data_ptr()
                    cache_key = (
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
            number = cached_ids.get(cache_key)
            if number is None or (address < _ABOVE_ANY_OFFSET and _is_freed(local)):
                self._add_slowly(value, cache_key)
            else:
                numbers.append(number)
                addresses.append(address)
                memory.append(local)
                keep(local.untyped_storage())

    def _add_slowly(self, value: Any, cache_key: Hashable) -> None:
        if isinstance(value, LocalShard):
            shard = value
        elif is_subclass(value) and not shards.declares_shards(value):
            shard, cache_key = _NOTHING, None
            self.subclasses.append(len(self))
        elif self.restoring and torch.nn.parameter.is_lazy(value):
            shard = _NOTHING
        else:
            shard = self.shard_finder.local_shard(value)
        metadata = metadata_of(shard)
        number = self._numbers.setdefault(metadata, len(self.distinct_metadata))
        if number == len(self.distinct_metadata):
            self.distinct_metadata.append(metadata)
        if cache_key is not None and len(shard.boxes) <= 1:
            self._cached_ids[cache_key] = number
        self.metadata_ids.append(number)
        self.addresses.append(shard.views[0].data_ptr() if shard.views else 0)
        self._memory.append(shard)
        self._storages += (view.untyped_storage() for view in shard.views[:1])

    def accelerators(self) -> list[torch.device]:
        """The devices other than the host that the tensors are on, sorted by index."""
        found = {
            it.device for it in self.distinct_metadata if it.device and it.device.type != "cpu"
        }
        return sorted(found, key=lambda device: device.index or 0)

    def metadata(self, number: int) -> TensorMetadata:
        return self.distinct_metadata[self.metadata_ids[number]]

    def first_views(self, numbers: Iterable[int]) -> list[Any]:
        """The memory of each tensor's first box. It may require a gradient."""
        memories = map(self._memory.__getitem__, numbers)
        return [memory.views[0] if type(memory) is LocalShard else memory for memory in memories]

    def local_shard(self, number: int) -> LocalShard:
        memory, metadata = self._memory[number], self.metadata(number)
        if isinstance(memory, LocalShard):
            return memory
        if metadata.boxes and memory.data_ptr() != self.addresses[number]:
            raise CheckpointError(
                "A tensor of the state was given other memory in the middle of the call. Keep "
                "other threads and signal handlers away from the state until the call returns."
            )
        views = (memory.detach() if memory.requires_grad else memory,) if metadata.boxes else ()
        return LocalShard(
            memory.dtype,
            metadata.shape,
            metadata.boxes,
            views,
            metadata.sharded,
            metadata.declares_replicas,
        )
