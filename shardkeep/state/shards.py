"""Finds a tensor's local shard: the boxes of it that this rank holds, and their memory.

A box is an offset and a size in each dimension of the global tensor.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import boxes, torch_private
from shardkeep.common.schema import Box, Shape
from shardkeep.common.tensor_bytes import DTYPE_NAMES
from shardkeep.state.markers import Sharded
from shardkeep.state.problems import Refusal

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
"""The types that are no tensor subclass. Compare `type(value)` with them."""

_ANNOTATIONS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")
_MEND_SHARDS = "Declare shards that lie inside both the local tensor and the whole."

Ranges = list[tuple[int, int]]
"""Along one dimension, the (start, length) of each global range that the local tensor holds."""


class LocalShard(NamedTuple):
    """What this rank has of a tensor: some boxes, and a view of the memory of each."""

    dtype: torch.dtype
    shape: Shape
    boxes: tuple[Box, ...]
    """None of them is empty."""
    views: Sequence[torch.Tensor]
    sharded: bool = False
    declares_replicas: bool = False
    """Whether the layout declares all the replicas equal, so that a save need not compare them."""

    def memory(self) -> Hashable:
        """A key that is equal for tied tensors; None if this rank has no element."""
        if not self.views:
            return None
        first = self.views[0]
        lazy = first.is_conj(), first.is_neg()
        # On other accelerators an "address" may be a handle plus an offset, and so be ambiguous.
        owner = 0 if first.is_cpu or first.is_cuda else torch_private.storage_id(first)
        return first.data_ptr(), owner, first.get_device(), first.stride(), lazy, self[:3]

    def is_fillable(self) -> bool:
        """False for an expanded tensor, which has fewer elements in memory than in its shape."""
        return not any(
            0 in (strides := view.stride())
            and any(s == 0 and n > 1 for s, n in zip(strides, view.shape, strict=True))
            for view in self.views
        )

    def may_overlap_itself(self) -> bool:
        """Whether two of its elements may be one in memory, as after `unfold`."""
        for view in self.views:
            span = 1
            for stride, n in sorted(zip(view.stride(), view.shape, strict=True)):
                if n > 1 and stride < span:
                    return True
                span += (n - 1) * stride
        return False

    def parts(self, wanted: tuple[Box, ...] | None) -> Sequence[torch.Tensor]:
        """Views of the wanted boxes, each of which lies inside one of this shard's.

        None means all.
        """
        if wanted is None or wanted == self.boxes:
            return self.views
        return [
            next(
                view[boxes.slices(box, held)]
                for held, view in zip(self.boxes, self.views, strict=True)
                if boxes.intersect(box, held) == box
            )
            for box in wanted
        ]


def declares_shards(value: Any) -> bool:
    """Whether it is sharded by one of DCP's protocols, and not by a DTensor's placements."""
    local = torch_private.local_tensor(value) if torch_private.is_dtensor(value) else value
    return is_annotated(value) or (
        hasattr(type(local), "__create_chunk_list__") and not torch_private.is_dtensor(local)
    )


def is_annotated(value: Any) -> bool:
    """Whether it is what DCP calls a `CheckpointableTensor`."""
    if not (isinstance(value, torch.Tensor) and hasattr(value, "global_offsets")):
        return False  # A shortcut, because each parameter is asked at every save.
    return all(hasattr(value, name) for name in _ANNOTATIONS)


def annotated(like: Any, local: torch.Tensor) -> LocalShard:
    """The local shard in a tensor that is laid out as the attributes of `like` say."""
    local = dense(local.as_subclass(torch.Tensor) if type(local) not in PLAIN_TENSORS else local)
    places = like.global_offsets, like.local_offsets, like.local_sizes
    if len(set(map(len, places))) > 1:
        raise Refusal("a tensor whose lists of shards differ in length", _MEND_SHARDS)
    pieces = []
    for offset, start, size in zip(*places, strict=True):
        if len(size) > local.ndim > 0:  # The leading dimensions are merged into rows.
            rows = math.prod(size[: len(size) - local.ndim + 1])
            view = local[start[0] : start[0] + rows]
            view = view.view(tuple(size)) if view.numel() == math.prod(size) else view
        else:
            view = local[boxes.slices(Box(tuple(start), tuple(size)))]
        pieces.append((Box(tuple(offset), tuple(size)), view))
    return _of_pieces(local.dtype, tuple(like.global_shape), pieces)


def _chunked(value: Any) -> LocalShard:
    """The local shard of what DCP calls `_Checkpointable`, such as a `LocalShardsWrapper`."""
    from torch.distributed.checkpoint.metadata import MetadataIndex  # Such a value has loaded it.

    pieces = []
    for number, chunk in enumerate(value.__create_chunk_list__()):
        if (box := Box(tuple(chunk.offsets), tuple(chunk.sizes))).volume:
            view = value.__get_tensor_shard__(MetadataIndex("", chunk.offsets, number))
            pieces.append((box, dense(view)))
    if items := value.__create_write_items__("", value):
        whole = items[0].tensor_data
        return _of_pieces(whole.properties.dtype, tuple(whole.size), pieces)
    return _of_pieces(value.dtype, tuple(value.shape), pieces)


def _of_pieces(dtype: torch.dtype, shape: Shape, pieces: list[tuple[Box, Any]]) -> LocalShard:
    pieces = [(box, view) for box, view in pieces if box.volume]
    for box, view in pieces:
        if tuple(view.shape) != box.size or not boxes.inside(box, shape):
            raise Refusal(
                f"a tensor of shape {shape} that declares a shard of shape {box.size} at "
                f"{box.offset}, and has {tuple(view.shape)} for it",
                _MEND_SHARDS,
            )
    return LocalShard(dtype, shape, tuple(it for it, _ in pieces), [it for _, it in pieces], True)


def fits_in(saved: Shape, live: Shape) -> bool:
    """Whether a tensor of the `live` shape could have grown from one of the `saved` shape."""
    return len(saved) == len(live) and all(a <= b for a, b in zip(saved, live, strict=True))


def leading_corner(shard: LocalShard, shape: Shape) -> LocalShard:
    """This rank's shard of the tensor's first `shape` elements along each dimension."""
    if shape == shard.shape:
        return shard
    overlaps = (boxes.intersect(box, boxes.whole(shape)) for box in shard.boxes)
    found = tuple(box for box in overlaps if box and box.volume)
    return shard._replace(shape=shape, boxes=found, views=shard.parts(found))


def _address(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def end_address(tensor: torch.Tensor) -> int:
    """The address just past the tensor's last element."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.data_ptr() + (1 + sum((n - 1) * stride for n, stride in steps)) * tensor.itemsize


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, detached. Anything but a plain strided tensor with real memory is refused."""
    kind = type(tensor)
    if kind is not torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise Refusal("a lazy parameter with no shape yet", "Run a forward pass first.")
        if tensor.is_nested:
            raise Refusal("a nested tensor", "Store its values and offsets, or `unbind()` it.")
        if torch.nn.Parameter not in kind.__mro__ or torch_private.overrides_dispatch(kind):
            raise Refusal(
                f"a tensor of the subclass {kind.__qualname__}",
                "Store the plain tensors that it is made of, or give it `__tensor_flatten__`.",
            )
        tensor = tensor.data.as_subclass(torch.Tensor) if kind is not torch.nn.Parameter else tensor
    if tensor.layout is not torch.strided or tensor.is_nested:
        what = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise Refusal(f"a {what} tensor", "Store its indices and values, or a dense copy.")
    if tensor.dtype not in DTYPE_NAMES:
        what = "a quantized tensor" if tensor.is_quantized else "a tensor"
        raise Refusal(f"{what} of {tensor.dtype}", "Store its integers and its scale separately.")
    if tensor.is_meta:
        raise Refusal(
            "a tensor on the meta device, which has no memory",
            "Give it some first, with `model.to_empty(device=...)`.",
        )
    if not (tensor.is_cpu or tensor.is_cuda) and tensor.numel() and not _address(tensor):
        raise Refusal(
            f"a tensor on the {tensor.device.type} device, which does not show its memory",
            "Keep a copy on the CPU in the state, and copy it back after a restore.",
        )
    if torch_private.is_only_zeros(tensor):
        raise Refusal("a zero tensor that has no memory", "Store a clone of it.")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Refusal("a tensor whose memory has been freed", "Pass the module that owns it.")
    return tensor.detach() if tensor.requires_grad else tensor


def whole(tensor: torch.Tensor) -> LocalShard:
    shape = tuple(tensor.shape)
    if 0 in shape:
        return LocalShard(tensor.dtype, shape, (), ())
    return LocalShard(tensor.dtype, shape, (Box((0,) * len(shape), shape),), (tensor,))


def by_hand(shard: Sharded) -> LocalShard:
    local = dense(shard.local)
    if not local.numel():
        return LocalShard(local.dtype, shard.shape, (), (), True)
    return LocalShard(
        local.dtype, shard.shape, (Box(shard.offset, tuple(local.shape)),), (local,), True
    )


def flat(local: torch.Tensor, shape: Shape, first: int) -> LocalShard:
    """The shard for a 1-D tensor that holds the flattened tensor's elements from `first` on."""
    found = tuple(boxes.flat_range(shape, first, first + len(local)))
    parts = local.split([box.volume for box in found]) if found else ()
    views = [part.view(box.size) for part, box in zip(parts, found, strict=True)]
    return LocalShard(local.dtype, shape, found, views, True)


def local_part(value: Any) -> Any:
    if isinstance(value, Sharded):
        return value.local
    return torch_private.local_tensor(value) if torch_private.is_dtensor(value) else value


def _take(ranges: Ranges, start: int, stop: int) -> Ranges:
    """The global ranges at the local positions `start` to `stop`."""
    taken, at = [], 0
    for origin, length in ranges:
        low, high = max(start, at), min(stop, at + length)
        if low < high:
            taken.append((origin + low - at, high - low))
        at += length
    return taken


def _share(ranges: Ranges, count: int, index: int) -> Ranges:
    size = -(-sum(length for _, length in ranges) // count)
    return _take(ranges, index * size, (index + 1) * size)


def shard_ranges(ranges: Ranges, count: int, index: int, split_factor: int) -> Ranges:
    """Cut into `split_factor` parts, and take share `index` of `count` from each."""
    joined: Ranges = []
    for part in range(split_factor):
        for start, length in _share(_share(ranges, split_factor, part), count, index):
            if joined and sum(joined[-1]) == start:
                joined[-1] = (joined[-1][0], joined[-1][1] + length)
            else:
                joined.append((start, length))
    return joined


def boxes_in(ranges: Sequence[Ranges]) -> Iterator[tuple[Box, Box]]:
    """Each box that these ranges of the dimensions span, and where it lies in the local tensor."""
    located = [
        list(zip(row, itertools.accumulate((n for _, n in row), initial=0), strict=False))
        for row in ranges
    ]
    for choice in itertools.product(*located):
        size = tuple(n for (_, n), _ in choice)
        yield Box(tuple(s for (s, _), _ in choice), size), Box(tuple(at for _, at in choice), size)


class _Placement(NamedTuple):
    """This rank's boxes of a DTensor, and where each lies in the local tensor."""

    local_shape: Shape
    boxes: tuple[Box, ...]
    indexes: list[tuple[slice, ...]]
    declares_replicas: bool


class ShardFinder:
    """Finds the local shards of one state's tensors.

    It caches the boxes of DTensors, since a model's are sharded in few distinct ways.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._known: dict[Hashable, _Placement] = {}

    def local_shard(self, value: Any) -> LocalShard:
        if declares_shards(value):
            return annotated(value, value) if is_annotated(value) else _chunked(value)
        if torch_private.is_dtensor(value):
            return self.of_dtensor(value, torch_private.local_tensor(value))
        if isinstance(value, Sharded):
            return by_hand(value)
        if type(value) is not torch.Tensor and torch_private.is_sharded_tensor(value):
            held = [shard for shard in value.local_shards() if shard.tensor.numel()]
            found = [Box(tuple(s.metadata.shard_offsets), tuple(s.tensor.shape)) for s in held]
            views = [dense(shard.tensor) for shard in held]
            return LocalShard(value.dtype, tuple(value.size()), tuple(found), views, True)
        return whole(dense(value))

    def _placement_of(self, dtensor: Any) -> _Placement:
        _, key = torch_private.unwrapped(dtensor)
        if key not in self._known:
            spec = torch_private.spec(dtensor)
            self._known[key] = self._cut(spec, tuple(spec.shape))
        return self._known[key]

    def boxes_of(self, dtensor: Any) -> tuple[Box, ...]:
        return self._placement_of(dtensor).boxes

    def of_dtensor(self, dtensor: Any, memory: torch.Tensor) -> LocalShard:
        """The DTensor's local shard. `memory` is its local tensor, or one of the same shape."""
        local, cut = dense(memory), self._placement_of(dtensor)
        shape = tuple(torch_private.spec(dtensor).shape)
        if local.shape != cut.local_shape and (cut.boxes or local.numel()):
            raise Refusal(
                f"a DTensor whose local shape is {tuple(local.shape)}, where its placements "
                f"imply {cut.local_shape}",
                "Give `from_local` the true `shape` and `stride`, or use shardkeep.Sharded.",
            )
        views = (local,) if len(cut.boxes) == 1 else [local[i] for i in cut.indexes]
        return LocalShard(local.dtype, shape, cut.boxes, views, True, cut.declares_replicas)

    def _cut(self, spec: Any, shape: Shape) -> _Placement:
        coordinate = spec.mesh.get_coordinate()
        if coordinate is None:
            return _Placement((0,), (), [], False)
        ranges = [[(0, n)] if n else [] for n in shape]
        for d, placement in enumerate(spec.placements):
            if placement.is_replicate():
                continue
            factor = torch_private.split_factor(placement)
            if factor is None or not torch_private.shards_in_mesh_order(spec):
                raise Refusal(
                    f"a DTensor with the placement {placement!r}",
                    "Redistribute it to Shard or Replicate first.",
                )
            dim, count = placement.dim, spec.mesh.size(d)
            ranges[dim] = shard_ranges(ranges[dim], count, coordinate[d], factor)
        found = dict(boxes_in(ranges))
        indexes = list(map(boxes.slices, found.values()))
        local_shape = tuple(sum(n for _, n in row) for row in ranges)
        # Ranks outside a submesh may hold the same boxes, and nothing says that those are equal.
        return _Placement(local_shape, tuple(found), indexes, spec.mesh.size() == self._world_size)
