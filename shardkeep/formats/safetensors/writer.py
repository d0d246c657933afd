"""Writes safetensors: one file, or Hugging Face's folder of several with an index."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import secrets
import struct
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES, Fill
from shardkeep.errors import CheckpointError, UnsupportedStateError, UsageError, some, warn
from shardkeep.formats import json_text, limits, slabs, trees
from shardkeep.formats.slabs import Content, ProgressCallback
from shardkeep.formats.trees import AnyTensor
from shardkeep.shard_io.storage.base import StoragePath

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
FILE_BYTES = 5 * 10**9
"""The size at which a folder's next file begins."""
SINGLE_BYTES = 50 * 10**9
"""The size up to which `save_pretrained` writes one file."""
MAX_HEADER_BYTES = 100_000_000
NOTES = "shardkeep"
"""The header's metadata holds only strings. This one is JSON: the metadata, and the ties."""
PACKED = "float4_e2m1fn_x2"
"""torch counts pairs of these elements, and safetensors single ones."""
CODES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32",
    "int32": "I32", "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16",
    "float32": "F32", "float64": "F64", "complex64": "C64", "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2": "F8_E5M2", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0", PACKED: "F4",
}  # fmt: skip

_SURROGATE = re.compile("[\ud800-\udfff]")
_REMEDY = 'Choose what to export, as with only="model", or export to a torch file.'


def _is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and "_extra_state" in key


def _some(paths: list[trees.Path], most: int = 5) -> str:
    """Only the paths that the message shows are spelled, since a long list has very many."""
    return some([*map(trees.spelled, paths[:most]), *[""] * (len(paths) - most)], most)


def _named(tree: Any) -> tuple[dict[str, AnyTensor], dict[str, str]]:
    """Each tensor under the first of its dotted paths, and the name that stands for each other."""
    tensors: dict[str, AnyTensor] = {}
    ties: dict[str, str] = {}
    first: dict[Hashable, str] = {}
    values: list[trees.Path] = []
    for path, leaf in trees.leaves(tree):
        if not isinstance(leaf, StoredTensor | torch.Tensor):
            values += [] if trees.children(leaf) == [] else [path]
            continue
        name, dtype = ".".join(map(str, path)) or "tensor", trees.dtype_name(leaf)
        if dtype not in CODES or (dtype == PACKED and not leaf.shape):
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
            f"Cannot export {trees.spelled(path)}: safetensors does not allow {problem}. {_REMEDY}"
        )
    if refused := [path for path in values if not any(map(_is_extra_state, path))]:
        raise UnsupportedStateError(
            f"safetensors holds only tensors, but there are also {_some(refused)}. {_REMEDY}"
        )
    if values:
        warn(f"safetensors holds only tensors, so these are left out: {_some(values)}.")
    return tensors, ties


def _parts(
    tensors: dict[str, AnyTensor], ties: dict[str, str], metadata: dict[str, Any]
) -> list[Content]:
    notes = {
        key: value
        for key, value in metadata.items()
        if isinstance(value, str) and not _SURROGATE.search(key + value)
    }
    notes["format"] = "pt"
    ties = {name: kept for name, kept in ties.items() if kept in tensors}
    if metadata or ties:
        notes[NOTES] = json.dumps({"metadata": metadata, "ties": ties})
    header: dict[str, Any] = {"__metadata__": notes, **dict.fromkeys(tensors)}
    # No gaps are allowed, so the widest dtypes go first to keep every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -ITEM_SIZES[trees.dtype_name(item[1])])
    end = 0
    for name, tensor in ordered:
        dtype, shape = trees.dtype_name(tensor), list(tensor.shape)
        if dtype == PACKED:
            shape[-1] *= 2
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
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
    slabs.write(_parts(*_named(tree), metadata), fill, destination, progress)


def _grouped(tensors: dict[str, AnyTensor]) -> list[dict[str, AnyTensor]]:
    groups: list[dict[str, AnyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > FILE_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def _listed_in(index: StoragePath) -> set[str]:
    try:
        listing = json_text.parse(index.read(limits.JSON_BYTES.base), limits.Budget(index))
        return {name for name in listing["weight_map"].values() if isinstance(name, str)}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def _remove(folder: StoragePath, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(CheckpointError):
            (folder / name).remove()


def write_folder(
    tree: Any,
    fill: Fill,
    index: StoragePath,
    *,
    metadata: dict[str, Any],
    progress: ProgressCallback | None = None,
) -> None:
    """The files take names that are free, and the index then switches to them in one step."""
    folder, stem = index.parent, index.name[: -len(INDEX_SUFFIX)]
    if stem + SUFFIX in folder.list():
        raise UsageError(
            f"{folder} already holds {stem}{SUFFIX}, which `from_pretrained` would open instead of "
            "this export. Export to that file to replace it, or choose another folder."
        )
    _write_files(tree, fill, index, metadata, progress)


def replace(
    tensors: dict[str, StoredTensor],
    fill: Fill,
    single: StoragePath,
    progress: ProgressCallback,
    *,
    splits: bool,
) -> None:
    """Write one file, or if it `splits` and is large several, in place of either older form."""
    index = single.parent / (single.name.removesuffix(SUFFIX) + INDEX_SUFFIX)
    if splits and sum(tensor.nbytes for tensor in tensors.values()) > SINGLE_BYTES:
        _write_files(tensors, fill, index, {}, progress)
        single.remove()
    else:
        older = _listed_in(index)
        write(tensors, fill, single, metadata={}, progress=progress)
        index.remove()
        _remove_parts(index, older)


def _remove_parts(index: StoragePath, names: Iterable[str]) -> None:
    """An index may name any file. Only those that are named as its parts are removed."""
    stem = re.escape(index.name[: -len(INDEX_SUFFIX)])
    ours = re.compile(rf"{stem}(-[0-9a-f]{{8}})?-\d+-of-\d+\{SUFFIX}")
    _remove(index.parent, filter(ours.fullmatch, names))


def _write_files(
    tree: Any,
    fill: Fill,
    index: StoragePath,
    metadata: dict[str, Any],
    progress: ProgressCallback | None,
) -> None:
    folder, stem = index.parent, index.name[: -len(INDEX_SUFFIX)]
    present, older = folder.list(), _listed_in(index)
    tensors, ties = _named(tree)
    groups = _grouped(tensors)
    names = [f"{stem}-{n + 1:05d}-of-{len(groups):05d}{SUFFIX}" for n in range(len(groups))]
    if not present.keys().isdisjoint(names):
        tag = secrets.token_hex(4)
        names = [f"{stem}-{tag}{name[len(stem) :]}" for name in names]
    files = [_parts(group, ties, metadata) for group in groups]
    sizes = [sum(map(slabs.size_of, parts)) for parts in files]
    done = 0

    def report(count: int, _: int) -> None:
        if progress:
            progress(done + count, sum(sizes))

    try:
        for name, parts, size in zip(names, files, sizes, strict=True):
            slabs.write(parts, fill, folder / name, report)
            done += size
    except BaseException:
        _remove(folder, names)
        raise
    listing = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: name for name, keys in zip(names, groups, strict=True) for key in keys},
    }
    index.write(json.dumps(listing, indent=2).encode() + b"\n")
    _remove_parts(index, older & present.keys())
