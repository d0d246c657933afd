"""Opens a directory that `torch.distributed.checkpoint` wrote.

`.metadata` is a pickle that gives each tensor's boxes and a byte range for each box and each
other value. Every such range is a small torch file.
"""

from __future__ import annotations

import contextlib
import functools
import io
from typing import Any

import torch

from shardkeep.common import boxes
from shardkeep.common.placeholders import Refused, StoredTensor, Tagged
from shardkeep.common.schema import COMPOSITES, ITEM_SIZES, PIECES, Box, Shape
from shardkeep.errors import CorruptCheckpointError, UnsupportedStateError
from shardkeep.formats import limits, trees
from shardkeep.formats.files import (
    Extent,
    FilePart,
    ForeignReader,
    Located,
    StoredBox,
    parsing,
    require_apart,
)
from shardkeep.formats.limits import Budget
from shardkeep.formats.torch_file.reader import Archive
from shardkeep.formats.unpickling import costs
from shardkeep.formats.unpickling.pickled import Pickled
from shardkeep.formats.unpickling.unpickler import Unpickler

METADATA = ".metadata"

WriteBatch = dict[tuple[str, str | None], Extent]
"""Where each value and each box lies, by name and offset. A value has no offset.

An offset is spelled out, because a file could choose tuples of ints that all have one hash.
"""


def _load(budget: Budget, item: Extent) -> Any:
    return Archive(item.file, item.start, item.stop - item.start, budget).tree


def _find(budget: Budget, item: Extent, name: str, dtype: str, box: Box) -> Located:
    inner = _load(budget, item)
    with parsing(item.file.place):
        if not isinstance(inner, StoredTensor) or (inner.dtype, inner.shape) != (dtype, box.size):
            raise ValueError(f"it does not agree with {METADATA} on {name}")
    located: Located = inner.handle[0].find()
    return located


def _name(value: Any, budget: Budget) -> str:
    """A name from the pickle, which is safe to hash, compare and print only if it is a str."""
    if type(value) is not str:
        raise ValueError("a name is not a string")
    if len(value) > 256:
        budget.spend(limits.TEXT, len(value))
    return value


def _items(foreign: ForeignReader, storage_data: dict[Any, Any]) -> WriteBatch:
    budget = foreign.budget
    names = sorted({_name(info.state["relative_path"], budget) for info in storage_data.values()})
    if not all(map(is_plain_name, names)):
        raise ValueError("it names a file outside its directory")
    opened = foreign.each(lambda name: foreign.open(foreign.place / name), names)
    files, items = dict(zip(names, opened, strict=True)), {}
    for index, info in storage_data.items():
        offset = index.state.get("offset")
        start, size = budget.counts([info.state["offset"], info.state["length"]])
        key = (
            _name(index.state["fqn"], budget),
            None if offset is None else str(budget.counts(offset)),
        )
        items[key] = files[info.state["relative_path"]].extent(start, size)
    transformed = any(info.state.get("transform_descriptors") for info in storage_data.values())
    # In the safetensors layout every box points at one header, which follows the file's values.
    box = next((item for (_, offset), item in items.items() if offset is not None), None)
    head = FilePart(box.file, 0, box.file.size).at(box.start, 9) if box else b""
    if transformed or head[4:] == b"\0\0\0\0{":
        raise UnsupportedStateError(
            f"{foreign.place} was saved with a DCP extension, such as compression, or in DCP's "
            "safetensors layout. Load it with DCP, and save it with the default writer."
        )
    ranges: dict[object, list[tuple[int, int]]] = {file: [] for file in opened}
    for item in items.values():
        ranges[item.file].append((item.start, item.stop))
    for in_one_file in ranges.values():
        require_apart(in_one_file)
    return items


def is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and not set(name) & set("/\\\0")


def _tiling(name: str, chunks: Any, shape: Shape, budget: Budget) -> list[Box]:
    """The distinct boxes that hold something, which must cover the tensor exactly once."""
    budget.spend(limits.STEPS, len(chunks) * (8 + len(shape)))
    listed = [
        Box(budget.counts(c.state["offsets"]), budget.counts(c.state["sizes"])) for c in chunks
    ]
    stored = [box for box in listed if box.volume]
    if all(boxes.inside(box, shape) for box in stored):
        stored = list(dict.fromkeys(stored))
        cuts = sum(any(box.size[d] != n for box in stored) for d, n in enumerate(shape))
        budget.check(limits.CUTS, cuts)
        budget.spend(limits.STEPS, 8 * len(stored) << cuts)  # `tiles` counts every corner.
        if boxes.tiles(stored, shape):
            return stored
    raise ValueError(f"the pieces of {name} do not cover it exactly once")


def _tensor(name: str, fields: dict[str, Any], items: WriteBatch, budget: Budget) -> Any:
    properties, shape = fields["properties"].state, budget.shape(fields["size"])
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(kind, torch.dtype | Pickled):
        raise ValueError(f"{name} has an unknown dtype")
    if (dtype := _name(str(kind), budget).removeprefix("torch.")) not in ITEM_SIZES:
        return Refused(f"a tensor of {kind}")
    tensor = StoredTensor(dtype, shape, [])
    # This comes before the boxes are hashed: in a vast tensor, a file could make them collide.
    budget.check(limits.TENSOR_BYTES, tensor.nbytes)
    for box in _tiling(name, fields["chunks"], shape, budget):
        find = functools.partial(_find, budget, items[name, str(box.offset)], name, dtype, box)
        tensor.handle.append(StoredBox(box, dtype, find))
    return tensor


def _with_composites(
    foreign: ForeignReader, found: dict[str, Any], items: WriteBatch
) -> dict[str, Any]:
    """`.metadata` does not say which tensors are subclasses, and only a piece's own pickle does.

    Pieces of one dtype, shape and length are of one kind, so one of each is opened.
    """

    def look(item: Extent) -> Any:
        with contextlib.suppress(CorruptCheckpointError):  # It is reported if it is ever read.
            return _load(foreign.budget, item)

    def kind(name: str, it: StoredBox) -> str:
        item = items[name, str(it.box.offset)]
        return f"{it.dtype} {it.box.size} {item.stop - item.start}"

    pieces = [(name, it) for name, t in found.items() if type(t) is StoredTensor for it in t.handle]
    samples = {kind(name, it): items[name, str(it.box.offset)] for name, it in pieces}
    looks = dict(zip(samples, foreign.each(look, list(samples.values())), strict=True))
    odd = {key for key, it in looks.items() if type(it) is Refused or _is_composite(it)}
    for name in {name for name, it in pieces if odd and kind(name, it) in odd}:
        tensor = found[name]
        held = foreign.each(look, [items[name, str(it.box.offset)] for it in tensor.handle])
        entries = {}
        for number, (it, piece) in enumerate(zip(tensor.handle, held, strict=True)):
            shape = piece.detail[1] if _is_composite(piece) else getattr(piece, "shape", None)
            if shape != it.box.size:
                found[name] = piece if type(piece) is Refused else Refused("a damaged tensor")
                break
            entries[number] = {"place": ((tuple(it.box),), None), "piece": piece}
        else:
            whole = Tagged(PIECES, (tensor.dtype, tensor.shape), entries)
            found[name] = held[0] if len(held) == 1 else whole
    return found


def _is_composite(value: Any) -> bool:
    return type(value) is Tagged and value.tag in COMPOSITES


def _path(keys: Any, budget: Budget) -> trees.Path:
    budget.check(limits.DEPTH, len(keys))
    budget.spend(limits.STEPS, len(keys))
    return tuple(budget.counts([k])[0] if type(k) is int else _name(k, budget) for k in keys)


def _nested(leaves: list[tuple[trees.Path, Any]], budget: Budget, depth: int = 0) -> Any:
    """Undo DCP's flattening. A path has an int for an item of a list, and a str for any key."""
    if len(leaves) == 1 and len(leaves[0][0]) == depth:
        return leaves[0][1]
    groups: dict[Any, list[tuple[trees.Path, Any]]] = {}
    for leaf in leaves:
        groups.setdefault(leaf[0][depth], []).append(leaf)
    inside = {key: _nested(group, budget, depth + 1) for key, group in groups.items()}
    if inside and all(type(key) is int and key < len(leaves) + 4096 for key in inside):
        budget.spend(limits.VALUES, max(inside) + 1 - len(inside))
        return [inside.get(i, {}) for i in range(max(inside) + 1)]  # DCP drops empty dicts.
    if _is_optimizer(inside, budget):
        # A stock optimizer state: DCP spelled its parameters' numbers as text, if it had any.
        state = inside.get("state", {})
        params = (p for group in inside["param_groups"] for p in group["params"])
        numbers = {str(p): p for p in params if type(p) is int and not costs.may_collide(p)}
        inside["state"] = {numbers.get(key, key): value for key, value in state.items()}
    return inside


def _is_optimizer(entries: dict[Any, Any], budget: Budget) -> bool:
    """A config may have a `param_groups` too."""
    if not isinstance(groups := entries.get("param_groups"), list):
        return False
    costs.charge(groups, budget)
    return isinstance(entries.get("state", {}), dict) and all(
        isinstance(group, dict) and type(group.get("params")) in (list, tuple) for group in groups
    )


def open_folder(foreign: ForeignReader) -> Any:
    file, budget = foreign.open(foreign.place / METADATA), foreign.budget
    with parsing(file.place):
        data = FilePart(file, 0, file.size).at(0, file.size)
        fields = Unpickler(io.BytesIO(data), len(data), budget).load().state
        entries, paths = fields["state_dict_metadata"], fields.get("planner_data") or {}
        items = _items(foreign, fields["storage_data"])
        plain = [name for name, e in entries.items() if e.name.endswith(".BytesStorageMetadata")]
        values = foreign.each(functools.partial(_load, budget), [items[n, None] for n in plain])
        found = dict(zip(plain, values, strict=True))
        names = [_name(name, budget) for name in entries]
        tensors = {n: _tensor(n, entries[n].state, items, budget) for n in names if n not in found}
        found |= _with_composites(foreign, tensors, items)
        leaves = [(_path(paths.get(name, [name]), budget), found[name]) for name in names]
        return _nested(leaves, budget)
