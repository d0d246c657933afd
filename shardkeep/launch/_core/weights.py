"""Lets an adapter run another library's weight conversions in bounded memory.

The library's code runs on a `MetaModel` and on `LazyTensor`s, which only record operations. Data is
read afterwards: each rank reads its own shards, or an export reads one slab after another.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.deadline import Deadline
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import OURS, Box, ReadItem, Source
from shardkeep.common.torch_private import is_dtensor
from shardkeep.errors import UnsupportedStateError, UsageError, some
from shardkeep.formats import trees
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.launch._core import lazy_tensors
from shardkeep.launch._core.lazy_tensors import LazyTensor
from shardkeep.launch._core.meta_model import MetaModel, Slot
from shardkeep.launch._core.view_expressions import STEP_BYTES, Reader
from shardkeep.offline.casting import Cast, Dtype, floating
from shardkeep.restoring import sources
from shardkeep.restoring.sources import open_commit
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state import frozen_base, model_configs, shards
from shardkeep.state.names import without_wrappers
from shardkeep.state.problems import Refusal
from shardkeep.state.subclasses.flatten import only_part

__all__ = [
    "Dtype",
    "LazyStateDict",
    "LazyTensor",
    "MetaModel",
    "Only",
    "Selection",
    "Slot",
    "Targets",
    "floating",
    "lazy_state_dict",
    "newest",
    "open_commit",
    "open_weights",
    "read_file",
]

Tensors = dict[str, torch.Tensor]

_NOT_DENSE = object()


@dataclasses.dataclass(frozen=True)
class LazyStateDict:
    """A state dict that has not been read. Tied tensors are one object. Names have no wrappers."""

    where: str
    entry: str | None
    """Its path in the source."""
    tensors: Tensors
    reader: Reader
    not_dense: frozenset[str]
    """The names of the sparse and quantized tensors, which `tensors` lacks."""
    configs: dict[str, Any] | None
    """Those that were stored with the model."""
    frozen: frozen_base.SavedBase
    cast: Cast = dataclasses.field(default_factory=lambda: Cast(None))

    def with_tensors(self, tensors: Tensors) -> LazyStateDict:
        return dataclasses.replace(self, tensors=tensors, not_dense=frozenset())

    def cast_to(self, dtype: Dtype) -> LazyStateDict:
        """The same with `export`'s `dtype=`. Call `cast.warn` once it has been read."""
        if dtype is None:
            return self
        # With a cast, each of an export's threads also holds the values in their saved dtype.
        cast, reader = Cast(dtype), Reader(STEP_BYTES // 8)
        fill = functools.partial(cast.fill, self.reader.fill)
        stored = functools.cache(lambda it: lazy_tensors.as_stored({"": it})[""])
        made = functools.cache(lambda it: lazy_tensors.of(it, fill, reader))
        above = () if self.entry is None else (self.entry,)
        tensors: Tensors = {
            name: made(cast.apply(stored(it), (*above, name))) for name, it in self.tensors.items()
        }
        return dataclasses.replace(self, tensors=tensors, reader=reader, cast=cast)

    def mismatched_base_weights(self, tensors: Tensors) -> list[str]:
        """The names of those that differ from the frozen weights which a `Trainable` left out."""
        samples, reads = {}, []
        for name in (it for it in tensors if it in self.frozen):
            expression = lazy_tensors.expression_of(tensors[name])
            positions, one = frozen_base.positions(expression.shape), (1,) * len(expression.shape)
            samples[name] = torch.empty(
                (len(positions), *one), dtype=expression.dtype, device=devices.HOST
            )
            targets = zip(positions, samples[name], strict=True)
            reads += [ReadItem(expression, Box(at, one), target) for at, target in targets]
        self.reader.fill(reads)
        return [
            name
            for name, it in samples.items()
            if not self.frozen.matches(
                name, tuple(tensors[name].shape), it.dtype, [*enumerate(it.flatten().tolist())]
            )
        ]

    def require_dense(self, names: Iterable[str]) -> None:
        if refused := [name for name in names if name in self.not_dense]:
            raise UnsupportedStateError(
                f"{some(refused)} in {self.where} is sparse or quantized, and a Hugging Face "
                "folder holds only dense tensors. Use `shardkeep.restore` or `shardkeep.export`."
            )


def lazy_state_dict(source: Source, selection: Selection) -> LazyStateDict:
    """The state dict that `export` would write for this selection."""
    tree = selection.unwrap(plain_tree(source, selection, streams=True))
    where, reader = source.checkpoint.path, Reader()
    if not isinstance(tree, dict):
        raise UsageError(f"That entry of {where} is not a model's state dict.")
    made = functools.cache(lambda stored: lazy_tensors.of(stored, source.fill, reader))
    leaves = {
        without_wrappers(".".join(map(str, path))): leaf
        for path, leaf in trees.leaves(trees.map_leaves(tree, _dense))
    }
    tensors: Tensors = {
        name: made(it) for name, it in leaves.items() if isinstance(it, StoredTensor)
    }
    not_dense = frozenset(name for name, it in leaves.items() if it is _NOT_DENSE)
    configs, detail = model_configs.stored_at(source.manifest, selection.single)
    frozen = frozen_base.SavedBase(detail)
    return LazyStateDict(where, selection.single, tensors, reader, not_dense, configs, frozen)


def _dense(leaf: Any) -> Any:
    """Replace a subclass that only wraps a tensor with that, and any other with `_NOT_DENSE`."""
    if type(leaf) is not Tagged:
        return leaf
    return leaf[name] if (name := only_part(leaf)) else _NOT_DENSE


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Leave inference mode, because a tensor that is made in it could never be trained."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def newest(path: PathLike) -> str | None:
    """The checkpoint that `load` would read there, if that is one of Shardkeep's."""
    choice = CheckpointSelector(locate(path), None, falls_back=False).choose()
    return choice.folder.url if choice else None


def open_weights(path: PathLike, deadline: Deadline, stack: contextlib.ExitStack) -> LazyStateDict:
    """Another tool's state dict, or the "model" of a checkpoint. The stack closes it."""
    location = locate(path, deadline=deadline)
    choice = CheckpointSelector(location, None, falls_back=False).choose_and_warn()
    source: Source = sources.CheckpointSource(*choice) if choice else sources.foreign(location)
    stack.callback(source.close)
    return lazy_state_dict(source, Selection("model" if source.format == OURS else None))


def read_file(path: PathLike) -> bytes:
    return read_whole(locate(path))


def read_whole(location: StoragePath) -> bytes:
    return location.read(location.stat().size)


class Targets:
    """The memory that a model's tensors are loaded into.

    One that is on `meta` stays there until `commit`.
    """

    def __init__(self, names: dict[torch.Tensor, str], world_size: int) -> None:
        shard_finder, device = shards.ShardFinder(world_size), _device_for(list(names))
        self._replacements = {
            live: torch.empty_like(live.detach(), device=device) for live in names if live.is_meta
        }
        self._shards: dict[torch.Tensor, shards.LocalShard] = {}
        for live, name in names.items():
            try:
                self._shards[live] = shard_finder.local_shard(self._replacements.get(live, live))
            except Refusal as it:
                raise UnsupportedStateError(f"Cannot load {name}: it is {it.what}.") from None

    def fill(self, values: dict[torch.Tensor, torch.Tensor]) -> None:
        """Fill each of the model's tensors with this rank's shard of a real or lazy value."""
        reads: dict[Reader, list[ReadItem]] = {}
        devices.finish_callers_work()
        for live, value in values.items():
            shard = self._shards[live]
            for box, view in zip(shard.boxes, shard.views, strict=True):
                if isinstance(value, LazyTensor):
                    expression = lazy_tensors.expression_of(value.to(shard.dtype))
                    reads.setdefault(value.reader, []).append(ReadItem(expression, box, view))
                else:
                    tensor_bytes.copy(view, value[boxes.slices(box)])
        for reader, wanted in reads.items():
            reader.fill(wanted)

    def commit(self) -> None:
        """Swap the filled memory into the `meta` tensors. That keeps ties and FSDP's groups."""
        for live, made in self._replacements.items():
            if isinstance(live, torch.nn.Parameter):
                made = torch.nn.Parameter(made, live.requires_grad)
            vars(made).update(vars(live) | vars(made))
            torch.utils.swap_tensors(live, made)


def _device_for(tensors: Sequence[torch.Tensor]) -> torch.device:
    """The device of the model's mesh, or else of its other tensors, or else torch's default."""
    for tensor in tensors:
        if is_dtensor(tensor):
            return torch.device(tensor.device_mesh.device_type)
    real = [tensor.device for tensor in tensors if not tensor.is_meta]
    found = next((it for it in real if it != devices.HOST), torch.get_default_device())
    return devices.HOST if found.type == "meta" else found
