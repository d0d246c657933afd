"""What an adapter needs to take weights through another library's conversions, in bounded memory.

The library's code runs on a `MetaModel` and on `LazyTensor`s. Only then is anything
read: by each rank the boxes that it holds, or by an export one slab after another.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.deadline import Deadline
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import OURS, ReadItem, Source
from shardkeep.errors import UnsupportedStateError, UsageError, some
from shardkeep.formats import trees
from shardkeep.formats.safetensors import writer as safetensors_file
from shardkeep.formats.selection import Only, Selection
from shardkeep.launch._core import lazy_tensors
from shardkeep.launch._core.lazy_tensors import LazyTensor
from shardkeep.launch._core.meta_model import MetaModel, Slot
from shardkeep.launch._core.view_expressions import STEP_BYTES, Reader
from shardkeep.offline import exporting
from shardkeep.offline.casting import Cast, Dtype, floating
from shardkeep.restoring import sources
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state import shards
from shardkeep.state.names import without_wrappers
from shardkeep.state.problems import Refusal
from shardkeep.state.subclasses.flatten import only_part

__all__ = [
    "Dtype",
    "Folder",
    "LazyTensor",
    "MetaModel",
    "Only",
    "Saved",
    "Slot",
    "Targets",
    "floating",
    "newest",
    "open_weights",
    "read_file",
    "with_weights",
]

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Saved:
    """A state dict that has not been read. Tied tensors are one object. Names have no wrappers."""

    where: str
    tensors: Tensors
    cast: Cast
    reader: Reader
    composites: frozenset[str]
    """The names of the sparse and quantized tensors, which `tensors` lacks."""

    def require_dense(self, names: Iterable[str]) -> None:
        if odd := [name for name in names if name in self.composites]:
            raise UnsupportedStateError(
                f"{some(odd)} in {self.where} is sparse or quantized, and a Hugging Face folder "
                "holds only dense tensors. Use `shardkeep.restore` or `shardkeep.export`."
            )


def _saved(source: Source, wanted: Selection, dtype: Dtype) -> Saved:
    cast = Cast(dtype)
    tree = wanted.of(cast.of(sources.narrowed(source, wanted, lenient=False, streams=True)))
    # A cast holds the stored values too, on each of an export's threads.
    step_bytes = STEP_BYTES if dtype is None else STEP_BYTES // 8
    where = source.checkpoint.path
    reader = Reader(functools.partial(cast.fill, source.fill), step_bytes)
    if not isinstance(tree, dict):
        raise UsageError(f"That entry of {where} is not a model's state dict.")
    made = functools.cache(lambda stored: lazy_tensors.of(stored, reader))
    leaves = {
        without_wrappers(".".join(map(str, path))): leaf
        for path, leaf in trees.leaves(trees.mapped(tree, _dense))
    }
    tensors: Tensors = {
        name: made(it) for name, it in leaves.items() if isinstance(it, StoredTensor)
    }
    composites = frozenset(name for name, it in leaves.items() if it is Tagged)
    return Saved(where, tensors, cast, reader, composites)


def _dense(leaf: Any) -> Any:
    """The one tensor that a subclass wraps. Any other composite becomes the class `Tagged`."""
    if type(leaf) is not Tagged:
        return leaf
    return leaf[name] if (name := only_part(leaf)) else Tagged


def with_weights(
    source: exporting.Origin, step: Any, only: Only, dtype: Dtype, use: Callable[[Saved], None]
) -> None:
    """Call `use` on the state dict that `export` would write with these arguments."""
    wanted = Selection(only)
    with ordinary_tensors():
        exporting.with_origin(source, step, lambda opened: use(_saved(opened, wanted, dtype)))


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """A tensor that is made in inference mode could be no parameter, and could never train."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def newest(path: PathLike) -> str | None:
    """The checkpoint that `load` would read there, if that is one of Shardkeep's."""
    choice = CheckpointSelector(locate(path), None, falls_back=False).choose()
    return choice.folder.url if choice else None


def open_weights(path: PathLike, deadline: Deadline, stack: contextlib.ExitStack) -> Saved:
    """Another tool's state dict, or the "model" of a checkpoint. The stack closes it."""
    place = locate(path, deadline=deadline)
    choice = CheckpointSelector(place, None, falls_back=False).choose()
    source: Source = sources.CheckpointSource(*choice) if choice else sources.foreign(place)
    stack.callback(source.close)
    return _saved(source, Selection("model" if source.format == OURS else None), None)


def read_file(path: PathLike) -> bytes:
    return _read_whole(locate(path))


def _read_whole(place: StoragePath) -> bytes:
    return place.read(place.stat().size)


class Folder:
    """A Hugging Face folder, on any storage. Each of its files appears whole."""

    def __init__(self, path: PathLike) -> None:
        self._place = locate(path)
        with contextlib.suppress(FileNotFoundError):
            if not self._place.stat().is_folder:
                raise UsageError(f"{self._place} is a file. Name a folder.")

    def write(
        self,
        weights: dict[str, Tensors],
        small: dict[str, bytes],
        saved: Saved,
        *,
        seals: Collection[str],
        splits: bool,
    ) -> None:
        """Replace files of weights and small files, by their paths in the folder.

        `seals` are those small files without which the folder does not open. They are written
        last, and are absent while new weights would lie beside other settings. If it `splits`,
        a large file of weights becomes several.
        """
        changes = any(self._read(name) != data for name, data in small.items())

        def unseal(done: int, total: int) -> None:
            for name in seals if changes and done == total else ():
                (self._place / name).remove(durable=True)

        for name, tensors in weights.items():
            tree = {
                key: StoredTensor(trees.dtype_name(it), tuple(it.shape), lazy_tensors.recipe_of(it))
                for key, it in tensors.items()
            }
            place = self._place / name
            safetensors_file.replace(tree, saved.reader.fill, place, unseal, splits=splits)
        for name in sorted(small, key=seals.__contains__):
            (self._place / name).write(small[name])
        saved.cast.warn()

    def _read(self, name: str) -> bytes | None:
        try:
            return _read_whole(self._place / name)
        except FileNotFoundError:
            return None

    def has(self, name: str) -> bool:
        return name in self._place.list()


class Targets:
    """The memory that a model's tensors are loaded into.

    One that is on `meta` stays there until `commit`.
    """

    def __init__(self, names: dict[torch.Tensor, str], world_size: int) -> None:
        cutter, device = shards.Cutter(world_size), _device_for(list(names))
        self._replacements = {
            live: torch.empty_like(live.detach(), device=device) for live in names if live.is_meta
        }
        self._pieces: dict[torch.Tensor, shards.LocalShard] = {}
        for live, name in names.items():
            try:
                self._pieces[live] = cutter.piece(self._replacements.get(live, live))
            except Refusal as it:
                raise UnsupportedStateError(f"Cannot load {name}: it is {it.what}.") from None

    def fill(self, values: dict[torch.Tensor, torch.Tensor]) -> None:
        """Give each of the model's tensors its boxes of a whole one, which may be deferred."""
        reads: dict[Reader, list[ReadItem]] = {}
        devices.finish_callers_work()
        for live, value in values.items():
            piece = self._pieces[live]
            for box, view in zip(piece.boxes, piece.views, strict=True):
                if isinstance(value, LazyTensor):
                    recipe = lazy_tensors.recipe_of(value.to(piece.dtype))
                    reads.setdefault(value.reader, []).append(ReadItem(recipe, box, view))
                else:
                    tensor_bytes.copy(view, value[boxes.slices(box)])
        for reader, wanted in reads.items():
            reader.fill(wanted)

    def commit(self) -> None:
        """The tensors keep their identity, and so their ties and their places in FSDP's groups."""
        for live, made in self._replacements.items():
            if isinstance(live, torch.nn.Parameter):
                made = torch.nn.Parameter(made, live.requires_grad)
            vars(made).update(vars(live) | vars(made))
            torch.utils.swap_tensors(live, made)


def _device_for(tensors: Sequence[torch.Tensor]) -> torch.device:
    """That of the model's mesh, or else of its other tensors, or else torch's default."""
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            return torch.device(tensor.device_mesh.device_type)
    real = [tensor.device for tensor in tensors if not tensor.is_meta]
    found = next((it for it in real if it != devices.HOST), torch.get_default_device())
    return devices.HOST if found.type == "meta" else found
