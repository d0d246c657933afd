"""Reads a directory that `torch.distributed.checkpoint` wrote.

`.metadata` is a pickle that lists the chunks of each tensor, and a byte range for each chunk and
each other value. Every such range, called an item here, is a small torch file.
"""

from __future__ import annotations

import dataclasses
import functools
import io
from collections.abc import Collection
from typing import Any

import torch

from shardkeep.common import boxes
from shardkeep.common.placeholders import Refused, StoredTensor, Tagged
from shardkeep.common.schema import ITEM_SIZES, SHARDED_SUBCLASS, TENSOR_TAGS, Box, Shape
from shardkeep.errors import CorruptCheckpointError, UnsupportedStateError
from shardkeep.formats import limits, trees
from shardkeep.formats.contents import Contents
from shardkeep.formats.dcp.unflatten import unflatten
from shardkeep.formats.files import (
    Extent,
    File,
    FilePart,
    FileSet,
    Location,
    StoredBox,
    is_file_name,
    parsing,
    require_disjoint,
)
from shardkeep.formats.limits import Budget
from shardkeep.formats.safetensors import reader as safetensors_reader
from shardkeep.formats.torch_file import reader as torch_reader
from shardkeep.formats.unpickling import costs
from shardkeep.formats.unpickling.pickled import Pickled
from shardkeep.formats.unpickling.unpickler import Unpickler
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.subclasses.layout import BOXES_KEY, CONTENT_KEY

FORMAT = "DCP"
METADATA = ".metadata"
_LIGHTNING_FILE = "meta.pt"
"""Lightning and Fabric keep everything but models and optimizers in this torch file."""
_END_BYTES = 2 << 10

_Items = dict[tuple[str, str | None], Extent]
"""Where each item lies, by its name and its chunk's offset. A plain value has None for that.

The offset is text, because a file could choose tuples of ints that all have the same hash.
"""


def read(files: FileSet, folder: StoragePath, file_names: Collection[str]) -> Contents:
    file, budget = files.open(folder / METADATA), files.budget
    with parsing(file.location):
        data = FilePart(file, 0, file.size).read()
        metadata = Unpickler(io.BytesIO(data), len(data), budget).load().state
        entries, paths = metadata["state_dict_metadata"], metadata.get("planner_data") or {}
        names = [_checked_name(name, budget) for name in entries]
        items = _locate_items(files, folder, metadata["storage_data"])

        plain = [name for name in names if entries[name].name.endswith(".BytesStorageMetadata")]
        read_item = functools.partial(torch_reader.read_embedded, budget=budget)
        values = files.map(read_item, [items[name, None] for name in plain])
        found = dict(zip(plain, values, strict=True))
        tensors = {
            name: _tensor(name, entries[name].state, items, budget)
            for name in names
            if name not in found
        }
        found |= tensors | _subclasses(files, tensors, items)

        leaves = [(_checked_path(paths.get(name, [name]), budget), found[name]) for name in names]
        tree = unflatten(leaves, budget)
        costs.charge_tree(tree, budget)
    keys = frozenset(tree if isinstance(tree, dict) else ())
    if _LIGHTNING_FILE in file_names:
        return _with_lightning_file(files, folder / _LIGHTNING_FILE, tree, keys)
    return Contents(FORMAT, tree, with_text_keys=keys)


def _with_lightning_file(
    files: FileSet, location: StoragePath, tree: Any, keys: frozenset[Any]
) -> Contents:
    file = files.open(location)
    with parsing(location):
        head = FilePart(file, 0, file.size).read_at(0, 64)
        if not torch_reader.recognizes(head):
            raise ValueError("it is not a torch file")
        extra = torch_reader.read(file, head, files.budget)
        if not isinstance(extra.tree, dict) or any(map(costs.may_collide, extra.tree)):
            raise ValueError("it does not hold entries by name")
        tree |= {key: value for key, value in extra.tree.items() if key not in tree}
    return dataclasses.replace(
        extra, format=FORMAT, tree=tree, with_text_keys=keys, simplified=(), zip_extras=None
    )


def _checked_name(value: Any, budget: Budget) -> str:
    """A name from the pickle, which is safe to hash, compare and print only if it is a str."""
    if type(value) is not str:
        raise ValueError("a name is not a string")
    if len(value) > 256:
        budget.spend(limits.TEXT, len(value))
    return value


def _checked_path(keys: Any, budget: Budget) -> trees.Path:
    budget.check(limits.DEPTH, len(keys))
    budget.spend(limits.STEPS, len(keys))
    return tuple(
        budget.counts([key])[0] if type(key) is int else _checked_name(key, budget) for key in keys
    )


def _locate_items(files: FileSet, folder: StoragePath, storage_data: dict[Any, Any]) -> _Items:
    """Open the data files, and find the byte range of each item."""
    budget, infos = files.budget, [info.state for info in storage_data.values()]
    names = sorted({_checked_name(info["relative_path"], budget) for info in infos})
    if not all(map(is_file_name, names)):
        raise ValueError("it names a file outside its directory")
    opened = files.map(lambda name: files.open(folder / name), names)
    by_name = dict(zip(names, opened, strict=True))
    items: _Items = {}
    for index, info in zip(storage_data, infos, strict=True):
        name, offset = _checked_name(index.state["fqn"], budget), index.state.get("offset")
        chunk = None if offset is None else str(budget.counts(offset))
        start, size = budget.counts([info["offset"], info["length"]])
        items[name, chunk] = by_name[info["relative_path"]].extent(start, size)
    if any(info.get("transform_descriptors") for info in infos) or _is_safetensors(items):
        raise UnsupportedStateError(
            f"{folder} was saved with a DCP extension, such as compression, or in DCP's "
            "safetensors layout. Load it with DCP, and save it with the default writer."
        )
    spans: dict[object, list[tuple[int, int]]] = {file: [] for file in opened}
    for item in items.values():
        spans[item.file].append((item.start, item.stop))
    for in_one_file in spans.values():
        require_disjoint(in_one_file)
    return items


def _is_safetensors(items: _Items) -> bool:
    """In DCP's safetensors layout, the range of every chunk begins at a safetensors header."""
    chunk = next((item for (_, offset), item in items.items() if offset is not None), None)
    if chunk is None:
        return False
    head = FilePart(chunk.file, 0, chunk.file.size).read_at(chunk.start, 9)
    return safetensors_reader.recognizes(head)


def _tensor(
    name: str, fields: dict[str, Any], items: _Items, budget: Budget
) -> StoredTensor | Refused:
    properties, shape = fields["properties"].state, budget.shape(fields["size"])
    declared = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(declared, torch.dtype | Pickled):
        raise ValueError(f"{name} has an unknown dtype")
    dtype = _checked_name(str(declared), budget).removeprefix("torch.")
    if dtype not in ITEM_SIZES:
        return Refused(f"a tensor of {declared}")
    tensor = StoredTensor(dtype, shape, [])
    # This comes before the boxes are hashed: in a vast tensor, a file could make them collide.
    budget.check(limits.TENSOR_BYTES, tensor.nbytes)
    for box in _chunk_boxes(name, fields["chunks"], shape, budget):
        item = items[name, str(box.offset)]
        locate = functools.partial(_locate_chunk, item, name, dtype, box, budget)
        tensor.handle.append(StoredBox(box, dtype, locate, functools.partial(_ends_of, item)))
    return tensor


def _chunk_boxes(name: str, chunks: Any, shape: Shape, budget: Budget) -> list[Box]:
    """The distinct boxes that have elements. They must cover the tensor exactly once."""
    budget.spend(limits.STEPS, len(chunks) * (8 + len(shape)))
    listed = [
        Box(budget.counts(chunk.state["offsets"]), budget.counts(chunk.state["sizes"]))
        for chunk in chunks
    ]
    stored = [box for box in listed if box.volume]
    if all(boxes.inside(box, shape) for box in stored):
        stored = list(dict.fromkeys(stored))
        cuts = sum(any(box.size[d] != n for box in stored) for d, n in enumerate(shape))
        budget.check(limits.CUTS, cuts)
        budget.spend(limits.STEPS, 8 * len(stored) << cuts)  # `tiles` counts every corner.
        if boxes.tiles(stored, shape):
            return stored
    raise ValueError(f"the chunks of {name} do not cover it exactly once")


def _ends_of(item: Extent) -> list[tuple[File, int, int]]:
    """A chunk's pickle comes before its data, and its zip directory after."""
    starts = item.start, max(item.start, item.stop - _END_BYTES)
    return [(item.file, start, start + _END_BYTES) for start in starts]


def _locate_chunk(item: Extent, name: str, dtype: str, box: Box, budget: Budget) -> Location:
    chunk = torch_reader.read_embedded(item, budget, is_located_now=True)
    with parsing(item.file.location):
        if not isinstance(chunk, StoredTensor) or (chunk.dtype, chunk.shape) != (dtype, box.size):
            raise ValueError(f"it does not agree with {METADATA} on {name}")
    location: Location = chunk.handle[0].locate()
    return location


def _subclasses(files: FileSet, tensors: dict[str, Any], items: _Items) -> dict[str, Any]:
    """The replacement for each tensor whose chunks turn out not to be dense tensors.

    `.metadata` does not say which tensors are subclasses; only the pickle of a chunk does. To open
    few of those, one chunk stands for all that have its dtype, its shape and its length in bytes.
    """
    peek = functools.partial(_read_unless_damaged, budget=files.budget)
    samples: dict[str, Extent] = {}
    names: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        for stored in tensor.handle if type(tensor) is StoredTensor else ():
            item = items[name, str(stored.box.offset)]
            signature = f"{stored.dtype} {stored.box.size} {item.stop - item.start}"
            samples[signature] = item
            names.setdefault(signature, []).append(name)
    replaced: dict[str, Any] = {}
    for signature, sample in zip(samples, files.map(peek, list(samples.values())), strict=True):
        for name in names[signature] if type(sample) is Refused or _is_subclass(sample) else ():
            if name not in replaced:
                extents = [items[name, str(it.box.offset)] for it in tensors[name].handle]
                replaced[name] = _from_chunks(tensors[name], files.map(peek, extents))
    return replaced


def _read_unless_damaged(item: Extent, budget: Budget) -> Any:
    try:
        return torch_reader.read_embedded(item, budget)
    except CorruptCheckpointError:
        return None  # The damage is reported if the tensor is ever read.


def _from_chunks(tensor: StoredTensor, chunks: list[Any]) -> Any:
    """A subclass in the form in which our own manifest lists the shards of one."""
    shards = {}
    for number, (stored, chunk) in enumerate(zip(tensor.handle, chunks, strict=True)):
        shape = chunk.detail[1] if _is_subclass(chunk) else getattr(chunk, "shape", None)
        if shape != stored.box.size:
            return chunk if type(chunk) is Refused else Refused("a damaged tensor")
        shards[number] = {BOXES_KEY: ((tuple(stored.box),), None), CONTENT_KEY: chunk}
    return (
        chunks[0]
        if len(chunks) == 1
        else Tagged(SHARDED_SUBCLASS, (tensor.dtype, tensor.shape), shards)
    )


def _is_subclass(value: Any) -> bool:
    return type(value) is Tagged and value.tag in TENSOR_TAGS
