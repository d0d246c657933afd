"""Writes one safetensors file."""

from __future__ import annotations

import dataclasses
import json
import re
import struct
from collections.abc import Hashable
from typing import Any

import torch

from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES, Fill, ProgressCallback
from shardkeep.errors import UnsupportedStateError, some, warn
from shardkeep.formats import limits, slabs, trees
from shardkeep.formats.safetensors.header import DTYPE_CODES, PACKED, SHARDKEEP_KEY
from shardkeep.formats.slabs import Content
from shardkeep.formats.trees import AnyTensor
from shardkeep.shard_io.storage.base import StoragePath

MAX_HEADER_BYTES = 100_000_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_REMEDY = 'Choose what to export, as with only="model", or export to a torch file.'


def _is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and "_extra_state" in key


def _some_paths(paths: list[trees.Path], most: int = 5) -> str:
    """`some` for paths. It formats only those that are shown, since there can be millions."""
    return some([*map(trees.format_path, paths[:most]), *[""] * (len(paths) - most)], most)


def flatten(tree: Any) -> tuple[dict[str, AnyTensor], dict[str, str]]:
    """Each tensor under its first dotted path, and a map from its other paths to the first."""
    tensors: dict[str, AnyTensor] = {}
    ties: dict[str, str] = {}
    first: dict[Hashable, str] = {}
    values: list[trees.Path] = []
    for path, leaf in trees.leaves(tree):
        if not isinstance(leaf, StoredTensor | torch.Tensor):
            values += [] if trees.children(leaf) == [] else [path]
            continue
        name, dtype = ".".join(map(str, path)) or "tensor", trees.dtype_name(leaf)
        if dtype not in DTYPE_CODES or (dtype == PACKED and not leaf.shape):
            problem = f"its dtype, {dtype}"
        elif name in tensors or name in ties:
            problem = f"two tensors named {name}"
        elif name == "__metadata__" or _SURROGATE.search(name):
            problem = "that name"
        else:
            if (kept := first.setdefault(trees.identity(leaf), name)) == name:
                tensors[name] = (
                    dataclasses.replace(leaf, order=()) if isinstance(leaf, StoredTensor) else leaf
                )
            else:
                ties[name] = kept
            continue
        raise UnsupportedStateError(
            f"Cannot export {trees.format_path(path)}: safetensors does not allow {problem}. "
            f"{_REMEDY}"
        )
    if refused := [path for path in values if not any(map(_is_extra_state, path))]:
        raise UnsupportedStateError(
            f"safetensors holds only tensors, but there are also {_some_paths(refused)}. {_REMEDY}"
        )
    if values:
        warn(f"safetensors holds only tensors, so these are left out: {_some_paths(values)}.")
    return tensors, ties


def file_parts(
    tensors: dict[str, AnyTensor], ties: dict[str, str], metadata: dict[str, Any]
) -> list[Content]:
    """The header, and then the tensors in the order in which they are written."""
    strings = {
        key: value
        for key, value in metadata.items()
        if isinstance(value, str) and not _SURROGATE.search(key + value)
    }
    strings["format"] = "pt"
    if type(metadata.get("step")) is int:
        strings["step"] = str(metadata["step"])
    ties = {name: kept for name, kept in ties.items() if kept in tensors}
    strings[SHARDKEEP_KEY] = json.dumps({"metadata": metadata, "ties": ties})
    header: dict[str, Any] = {"__metadata__": strings, **dict.fromkeys(tensors)}
    # No gaps are allowed, so the widest dtypes go first to keep every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -ITEM_SIZES[trees.dtype_name(item[1])])
    end = 0
    for name, tensor in ordered:
        dtype, shape = trees.dtype_name(tensor), list(tensor.shape)
        if dtype == PACKED:
            shape[-1] *= 2
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedStateError(f"The names and metadata exceed safetensors' limit. {_REMEDY}")
    if len(text) > limits.JSON_BYTES.base:
        warn(
            f"The names and metadata take {len(text):,} bytes. safetensors opens such a file, but "
            f"Shardkeep's own limit is {limits.JSON_BYTES.base:,}. {_REMEDY}"
        )
    return [struct.pack("<Q", len(text)) + text, *(tensor for _, tensor in ordered)]


def write(
    tree: Any,
    fill: Fill,
    destination: StoragePath,
    *,
    metadata: dict[str, Any],
    progress: ProgressCallback | None = None,
) -> None:
    slabs.write(file_parts(*flatten(tree), metadata), fill, destination, progress)


def has_written(file: StoragePath) -> bool:
    """Whether a file is safetensors whose header has the entry that this writer always adds."""
    try:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length, 8)) if length <= MAX_HEADER_BYTES else {}
        return SHARDKEEP_KEY in header["__metadata__"]
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return False
