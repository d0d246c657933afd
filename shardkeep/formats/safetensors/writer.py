"""Writes safetensors: one file, or Hugging Face's folder of several with an index."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import re
import secrets
import struct
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES, Fill, ProgressCallback
from shardkeep.errors import CheckpointError, UnsupportedStateError, some, warn
from shardkeep.formats import json_text, limits, slabs, trees
from shardkeep.formats.hub_layout import INDEX_SUFFIX, SUFFIX
from shardkeep.formats.safetensors.header import DTYPE_CODES, PACKED, SHARDKEEP_KEY
from shardkeep.formats.slabs import Content
from shardkeep.formats.trees import AnyTensor
from shardkeep.shard_io.storage.base import StoragePath

FILE_BYTES = 5 * 10**9
"""The size at which a folder's next file begins."""
SINGLE_BYTES = 50 * 10**9
"""The size up to which `save_pretrained` writes one file."""
MAX_HEADER_BYTES = 100_000_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_REMEDY = 'Choose what to export, as with only="model", or export to a torch file.'


def _is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and "_extra_state" in key


def _some_paths(paths: list[trees.Path], most: int = 5) -> str:
    """`some` for paths. It formats only those that are shown, since there can be millions."""
    return some([*map(trees.format_path, paths[:most]), *[""] * (len(paths) - most)], most)


def _flatten(tree: Any) -> tuple[dict[str, AnyTensor], dict[str, str]]:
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


def _file_parts(
    tensors: dict[str, AnyTensor], ties: dict[str, str], metadata: dict[str, Any]
) -> list[Content]:
    """The header, and then the tensors in the order in which they are written."""
    strings = {
        key: value
        for key, value in metadata.items()
        if isinstance(value, str) and not _SURROGATE.search(key + value)
    }
    strings["format"] = "pt"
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
    slabs.write(_file_parts(*_flatten(tree), metadata), fill, destination, progress)


def has_written(file: StoragePath) -> bool:
    """Whether a file is safetensors whose header has the entry that this writer always adds."""
    try:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length, 8)) if length <= MAX_HEADER_BYTES else {}
        return SHARDKEEP_KEY in header["__metadata__"]
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _split_into_files(tensors: dict[str, AnyTensor]) -> list[dict[str, AnyTensor]]:
    groups: list[dict[str, AnyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > FILE_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def files_listed_in(index: StoragePath) -> set[str]:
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
    """Write several files and their index. An older export is intact until these are whole."""
    _write_shards(tree, fill, index, metadata, progress)
    # `from_pretrained` would open a single file instead of the index.
    (index.parent / (index.name[: -len(INDEX_SUFFIX)] + SUFFIX)).remove()


def replace(
    tensors: dict[str, StoredTensor],
    fill: Fill,
    single: StoragePath,
    progress: ProgressCallback,
    *,
    splits: bool,
) -> None:
    """Replace a model's weights, whether they were one file or several with an index.

    With `splits`, weights beyond `SINGLE_BYTES` are written as several files.
    """
    index = single.parent / (single.name.removesuffix(SUFFIX) + INDEX_SUFFIX)
    if splits and sum(tensor.nbytes for tensor in tensors.values()) > SINGLE_BYTES:
        _write_shards(tensors, fill, index, {}, progress)
        single.remove()
    else:
        older = files_listed_in(index)
        write(tensors, fill, single, metadata={}, progress=progress)
        index.remove()
        _remove_shards(index, older)


def _remove_shards(index: StoragePath, names: Iterable[str]) -> None:
    """Remove those of the files that are named like this index's shards. It may list any file."""
    stem = re.escape(index.name[: -len(INDEX_SUFFIX)])
    ours = re.compile(rf"{stem}(-[0-9a-f]{{8}})?-\d+-of-\d+\{SUFFIX}")
    _remove(index.parent, filter(ours.fullmatch, names))


def _write_shards(
    tree: Any,
    fill: Fill,
    index: StoragePath,
    metadata: dict[str, Any],
    progress: ProgressCallback | None,
) -> None:
    """Write the files under unused names, replace the index, and remove the older index's files."""
    folder, stem = index.parent, index.name[: -len(INDEX_SUFFIX)]
    present, older = folder.list(), files_listed_in(index)
    tensors, ties = _flatten(tree)
    groups = _split_into_files(tensors)
    names = [f"{stem}-{n + 1:05d}-of-{len(groups):05d}{SUFFIX}" for n in range(len(groups))]
    if not present.keys().isdisjoint(names):
        tag = secrets.token_hex(4)
        names = [f"{stem}-{tag}{name[len(stem) :]}" for name in names]
    files = [_file_parts(group, ties, metadata) for group in groups]
    sizes = [sum(map(slabs.size_of, parts)) for parts in files]
    done, total = 0, sum(sizes)
    try:
        for name, parts, size in zip(names, files, sizes, strict=True):
            report = functools.partial(_report_overall, progress, done, total)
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
    _remove_shards(index, older & present.keys())


def _report_overall(
    progress: ProgressCallback | None, before: int, total: int, done: int, _file_total: int
) -> None:
    """Turn the progress of one file into that of the whole folder."""
    if progress:
        progress(before + done, total)
