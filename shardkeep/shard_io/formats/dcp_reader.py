"""Opens a directory that `torch.distributed.checkpoint` wrote.

`.metadata` is a pickle that gives each tensor's boxes and a byte range for each box and each
other value. Every such range is a small torch file.
"""

from __future__ import annotations

import functools
import io
from typing import Any

from shardkeep import boxes
from shardkeep.errors import UnsupportedStateError
from shardkeep.schema import ITEM_SIZES, MAX_DEPTH, Box, Stored
from shardkeep.shard_io.formats import pickles, trees
from shardkeep.shard_io.formats.foreign import (
    Extent,
    FilePart,
    ForeignReader,
    Located,
    StoredBox,
    parsing,
)
from shardkeep.shard_io.formats.pickles import counts
from shardkeep.shard_io.formats.torch_reader import Archive

METADATA = ".metadata"


def _load(item: Extent) -> Any:
    return Archive(item.file, item.start, item.stop - item.start).tree


def _find(item: Extent, name: str, dtype: str, box: Box) -> Located:
    inner = _load(item)
    with parsing(item.file.place):
        if not isinstance(inner, Stored) or (inner.dtype, inner.shape) != (dtype, box.size):
            raise ValueError(f"it does not agree with {METADATA} on {name}")
    located: Located = inner.handle[0].find()
    return located


def _items(foreign: ForeignReader, storage_data: dict[Any, Any]) -> dict[tuple[str, Any], Extent]:
    """Where each value and each box lies, by name and offset."""
    names = sorted({info.state["relative_path"] for info in storage_data.values()})
    if not all(map(is_plain_name, names)):
        raise ValueError("it names a file outside its directory")
    opened = foreign.each(lambda name: foreign.open(foreign.place / name), names)
    files, items = dict(zip(names, opened, strict=True)), {}
    for index, info in storage_data.items():
        offset = index.state.get("offset")
        start, size = counts([info.state["offset"], info.state["length"]])
        key = (index.state["fqn"], None if offset is None else tuple(offset))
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
    return items


def is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and not set(name) & set("/\\\0")


def _tensor(name: str, fields: dict[str, Any], items: dict[tuple[str, Any], Extent]) -> Any:
    properties, shape = fields["properties"].state, counts(fields["size"])
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if (dtype := str(kind).removeprefix("torch.")) not in ITEM_SIZES:
        return pickles.Refused(f"a tensor of {kind}")
    stored = [Box(counts(c.state["offsets"]), counts(c.state["sizes"])) for c in fields["chunks"]]
    stored = [box for box in dict.fromkeys(stored) if box.volume]
    if not boxes.tiles(stored, shape):
        raise ValueError(f"the pieces of {name} do not cover it exactly once")
    pieces = [
        StoredBox(box, dtype, functools.partial(_find, items[name, box.offset], name, dtype, box))
        for box in stored
    ]
    return Stored(dtype, shape, pieces)


def _nested(leaves: list[tuple[trees.Path, Any]], depth: int = 0) -> Any:
    """Undo DCP's flattening. A path has an int for an item of a list, and a str for any key."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH}")
    if len(leaves) == 1 and len(leaves[0][0]) == depth:
        return leaves[0][1]
    groups: dict[Any, list[tuple[trees.Path, Any]]] = {}
    for leaf in leaves:
        groups.setdefault(leaf[0][depth], []).append(leaf)
    inside = {key: _nested(group, depth + 1) for key, group in groups.items()}
    if inside and all(type(key) is int and key < len(leaves) + 4096 for key in inside):
        return [inside.get(i, {}) for i in range(max(inside) + 1)]  # DCP drops empty dicts.
    if isinstance(inside.get("param_groups"), list):
        # A stock optimizer state: DCP spelled its parameters' numbers as text, if it had any.
        state = inside.get("state", {})
        params = (p for group in inside["param_groups"] for p in group.get("params", ()))
        numbers = {str(p): p for p in params if type(p) is int}
        inside["state"] = {numbers.get(key, key): value for key, value in state.items()}
    return inside


def open_folder(foreign: ForeignReader) -> Any:
    file = foreign.open(foreign.place / METADATA)
    with parsing(file.place):
        data = FilePart(file, 0, file.size).at(0, file.size)
        fields = pickles.Unpickler(io.BytesIO(data)).load().state
        entries, paths = fields["state_dict_metadata"], fields.get("planner_data") or {}
        items = _items(foreign, fields["storage_data"])
        plain = [name for name, e in entries.items() if e.name.endswith(".BytesStorageMetadata")]
        found = dict(zip(plain, foreign.each(_load, [items[n, None] for n in plain]), strict=True))
        return _nested(
            [
                (
                    tuple(paths.get(name, [name])),
                    found[name] if name in found else _tensor(name, entry.state, items),
                )
                for name, entry in entries.items()
            ]
        )
