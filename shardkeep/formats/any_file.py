"""Detects the format of one file by its content, and calls the reader for it."""

from __future__ import annotations

from typing import Any

from shardkeep.errors import CorruptCheckpointError, some
from shardkeep.formats import json_text, limits
from shardkeep.formats.contents import Contents
from shardkeep.formats.files import COPY_AGAIN, File, FilePart, FileSet, is_file_name, parsing
from shardkeep.formats.safetensors import reader as safetensors_reader
from shardkeep.formats.torch_file import reader as torch_reader
from shardkeep.shard_io.storage.base import StoragePath

_HEAD_BYTES = 64
"""How much of a file it takes to detect its format."""


def _head(file: File) -> bytes:
    return FilePart(file, 0, file.size).read_at(0, _HEAD_BYTES)


def read(files: FileSet, location: StoragePath) -> Contents:
    """Read a torch file, a safetensors file, or an index with the files that it lists."""
    file = files.open(location)
    head = _head(file)
    if head.lstrip().startswith(b"{") and not safetensors_reader.recognizes(head):
        files.budget.check(limits.JSON_BYTES, file.size)
        text = FilePart(file, 0, file.size).read()
        if b'"weight_map"' in text:
            return _read_index(files, file.location, text)
    return _read_file(files, file, head)


def _read_file(files: FileSet, file: File, head: bytes) -> Contents:
    if safetensors_reader.recognizes(head):
        return safetensors_reader.read(file, files.budget)
    if torch_reader.recognizes(head):
        return torch_reader.read(file, head, files.budget)
    if head.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    elif file.size < 16:
        problem = f"is truncated: it has {file.size} bytes. {COPY_AGAIN}"
    else:
        problem = (
            "is not a torch file or a safetensors file, or its first bytes are damaged. "
            "For a Shardkeep or DCP checkpoint, name the directory."
        )
    raise CorruptCheckpointError(f"{file.location} {problem}")


def _read_index(files: FileSet, index: StoragePath, text: bytes) -> Contents:
    """Read the files that a Hugging Face index lists, as one state dict."""
    with parsing(index):
        file_of = json_text.parse(text, files.budget)["weight_map"]
        keys_in: dict[str, list[str]] = {}
        for key, name in file_of.items():
            keys_in.setdefault(name, []).append(key)
        if not all(map(is_file_name, keys_in)):
            raise ValueError("it names a file outside its folder")
        parts: list[Contents] = []
        tree: dict[str, Any] = {}
        for name, keys in keys_in.items():
            file = files.open(index.parent / name)
            parts.append(part := _read_file(files, file, _head(file)))
            # A file could give other keys equal hashes, and merging them would be quadratic.
            if not isinstance(part.tree, dict) or not all(type(key) is str for key in part.tree):
                raise ValueError(f"{name} does not hold entries by name")
            if absent := [key for key in keys if key not in part.tree]:
                raise ValueError(f"{name} lacks {some(absent)}")
            tree |= {key: it for key, it in part.tree.items() if file_of.get(key, name) == name}
    return Contents(
        format=f"sharded {parts[-1].format if parts else safetensors_reader.FORMAT}",
        tree=tree,
        metadata={key: value for part in parts for key, value in part.metadata.items()},
        other_extents=[find for part in parts for find in part.other_extents],
        verify_warnings=[message for part in parts for message in part.verify_warnings],
    )
