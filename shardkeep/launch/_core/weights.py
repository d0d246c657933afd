"""Lets an adapter run another library's weight conversions in bounded memory.

The library's code runs on a `MetaModel` and on `LazyTensor`s, which only record operations. Data is
read afterwards: each rank reads its own shards, or an export reads one slab after another.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.deadline import Deadline
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import OURS, ReadItem, Source
from shardkeep.errors import UnsupportedStateError, UsageError, some
from shardkeep.formats import hub_layout, trees
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.safetensors import writer as safetensors_writer
from shardkeep.formats.selection import Only, Selection
from shardkeep.launch._core import lazy_tensors
from shardkeep.launch._core.lazy_tensors import LazyTensor
from shardkeep.launch._core.meta_model import MetaModel, Slot
from shardkeep.launch._core.view_expressions import STEP_BYTES, Reader
from shardkeep.offline import exporting, overwriting
from shardkeep.offline.casting import Cast, Dtype, floating
from shardkeep.restoring import sources
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import EXPORT_TEMP_SUFFIX, StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state import shards
from shardkeep.state.names import without_wrappers
from shardkeep.state.problems import Refusal
from shardkeep.state.subclasses.flatten import only_part

__all__ = [
    "Dtype",
    "Folder",
    "LazyStateDict",
    "LazyTensor",
    "MetaModel",
    "Only",
    "Slot",
    "Targets",
    "floating",
    "newest",
    "open_weights",
    "read_file",
    "with_weights",
]

Tensors = dict[str, torch.Tensor]

_NOT_DENSE = object()


@dataclasses.dataclass(frozen=True)
class LazyStateDict:
    """A state dict that has not been read. Tied tensors are one object. Names have no wrappers."""

    where: str
    tensors: Tensors
    cast: Cast
    reader: Reader
    not_dense: frozenset[str]
    """The names of the sparse and quantized tensors, which `tensors` lacks."""
    source_files: Sequence[StoragePath]

    def require_dense(self, names: Iterable[str]) -> None:
        if refused := [name for name in names if name in self.not_dense]:
            raise UnsupportedStateError(
                f"{some(refused)} in {self.where} is sparse or quantized, and a Hugging Face "
                "folder holds only dense tensors. Use `shardkeep.restore` or `shardkeep.export`."
            )


def _lazy_state_dict(source: Source, selection: Selection, dtype: Dtype) -> LazyStateDict:
    cast = Cast(dtype)
    tree = selection.unwrap(cast.apply(plain_tree(source, selection, streams=True)))
    # With a cast, each of an export's threads also holds the values in their saved dtype.
    step_bytes = STEP_BYTES if dtype is None else STEP_BYTES // 8
    where = source.checkpoint.path
    reader = Reader(functools.partial(cast.fill, source.fill), step_bytes)
    if not isinstance(tree, dict):
        raise UsageError(f"That entry of {where} is not a model's state dict.")
    made = functools.cache(lambda stored: lazy_tensors.of(stored, reader))
    leaves = {
        without_wrappers(".".join(map(str, path))): leaf
        for path, leaf in trees.leaves(trees.map_leaves(tree, _dense))
    }
    tensors: Tensors = {
        name: made(it) for name, it in leaves.items() if isinstance(it, StoredTensor)
    }
    not_dense = frozenset(name for name, it in leaves.items() if it is _NOT_DENSE)
    return LazyStateDict(where, tensors, cast, reader, not_dense, overwriting.files_of(source))


def _dense(leaf: Any) -> Any:
    """Replace a subclass that only wraps a tensor with that, and any other with `_NOT_DENSE`."""
    if type(leaf) is not Tagged:
        return leaf
    return leaf[name] if (name := only_part(leaf)) else _NOT_DENSE


def with_weights(
    source: exporting.Origin,
    step: Any,
    only: Only,
    dtype: Dtype,
    use: Callable[[LazyStateDict], None],
) -> None:
    """Call `use` on the state dict that `export` would write with these arguments."""
    selection = Selection(only)
    with ordinary_tensors():
        exporting.with_origin(
            source, step, lambda opened: use(_lazy_state_dict(opened, selection, dtype))
        )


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
    return _lazy_state_dict(source, Selection("model" if source.format == OURS else None), None)


def read_file(path: PathLike) -> bytes:
    return _read_whole(locate(path))


def _read_whole(location: StoragePath) -> bytes:
    return location.read(location.stat().size)


class Folder:
    """A Hugging Face folder, on any storage. Each of its files appears whole."""

    def __init__(self, path: PathLike) -> None:
        self._location = locate(path)
        self._location.temp_suffix = EXPORT_TEMP_SUFFIX
        with contextlib.suppress(FileNotFoundError):
            if not self._location.stat().is_folder:
                raise UsageError(f"{self._location} is a file. Name a folder.")

    def require_replaceable(
        self, weights: Iterable[str], small: Iterable[str], saved: LazyStateDict
    ) -> None:
        """Raise unless `write` may replace these files without the caller's `overwrite`."""
        model = overwriting.model_files(self._location, "model")
        for file in (self._location / name for name in weights):
            model += overwriting.model_files(file.parent, file.name.removesuffix(hub_layout.SUFFIX))
        loss = "keeps only the weights that the model has"
        overwriting.require_source_kept(saved.source_files, model, loss)
        overwriting.require_ours(model)
        overwriting.require_writable([*model, *(self._location / name for name in small)])

    def write(
        self,
        weights: dict[str, Tensors],
        small: dict[str, bytes],
        saved: LazyStateDict,
        *,
        seals: Collection[str],
        splits: bool,
    ) -> None:
        """Replace files of weights and small files, by their paths in the folder.

        `seals` names the small files without which the folder does not open, such as the config.
        They are written last. If any small file changes, they are also removed before new weights
        appear, so that a crash cannot leave new weights with old settings. With `splits`, a large
        file of weights becomes several.
        """
        changes = any(self._read(name) != data for name, data in small.items())
        unseal = functools.partial(self._remove_when_done, seals if changes else ())
        for name, tensors in weights.items():
            tree = {
                key: StoredTensor(
                    trees.dtype_name(it), tuple(it.shape), lazy_tensors.expression_of(it)
                )
                for key, it in tensors.items()
            }
            location = self._location / name
            safetensors_writer.replace(tree, saved.reader.fill, location, unseal, splits=splits)
        for name in sorted(small, key=seals.__contains__):
            (self._location / name).write(small[name])
        saved.cast.warn()

    def _remove_when_done(self, names: Iterable[str], done: int, total: int) -> None:
        """A progress callback. Its last call comes just before the new weights appear."""
        for name in names if done == total else ():
            (self._location / name).remove(durable=True)

    def _read(self, name: str) -> bytes | None:
        try:
            return _read_whole(self._location / name)
        except FileNotFoundError:
            return None

    def has(self, name: str) -> bool:
        return name in self._location.list()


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
        if isinstance(tensor, DTensor):
            return torch.device(tensor.device_mesh.device_type)
    real = [tensor.device for tensor in tensors if not tensor.is_meta]
    found = next((it for it in real if it != devices.HOST), torch.get_default_device())
    return devices.HOST if found.type == "meta" else found
