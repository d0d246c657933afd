"""Other tools' formats: streaming writers for export, and readers that run no code."""

from __future__ import annotations

import os
from typing import Any

from shardkeep.common.schema import DCP, Fill
from shardkeep.errors import CorruptCheckpointError, UsageError, some
from shardkeep.formats import json_text, limits
from shardkeep.formats.dcp import reader as dcp_reader
from shardkeep.formats.files import COPY_AGAIN, File, FilePart, ForeignReader, parsing
from shardkeep.formats.safetensors import reader as safetensors_reader
from shardkeep.formats.safetensors import writer as safetensors_file
from shardkeep.formats.safetensors.writer import INDEX_SUFFIX, SUFFIX
from shardkeep.formats.slabs import ProgressCallback
from shardkeep.formats.torch_file import reader as torch_reader
from shardkeep.formats.torch_file import writer as torch_file
from shardkeep.formats.torch_file.zip_layout import LOCAL_MAGIC
from shardkeep.formats.unpickling import costs
from shardkeep.formats.unpickling.allow_list import require_plain
from shardkeep.shard_io.storage.base import StoragePath

__all__ = [
    "INDEX",
    "ForeignReader",
    "Progress",
    "holds_only_tensors",
    "is_for_transformers",
    "open_foreign",
    "require_plain",
    "torch_file",
    "write",
]

INDEX = "model" + INDEX_SUFFIX
_BESIDE_DCP = "meta.pt"
_MODEL_FILES = ("model" + SUFFIX, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which `from_pretrained` looks for them."""


def write(
    tree: Any,
    fill: Fill,
    destination: StoragePath,
    *,
    metadata: dict[str, Any],
    progress: ProgressCallback | None = None,
    unshared: bool = False,
    original: ForeignReader | None = None,
) -> None:
    """Write a plain tree, whole or not at all, in the format that the destination asks for.

    `*.safetensors` is one such file. A folder that exists, or a `*.safetensors.index.json` in any
    folder, is Hugging Face's sharded layout. Any other name is a torch file. `unshared` says that
    no container is in the tree twice, which lets long lists be written faster. A torch file
    gets the records that were added to the `original`.
    """
    if _is_folder(destination):
        destination /= INDEX
    name, path = destination.name.lower(), destination.path
    if destination.is_local and os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{destination} is not a regular file, and an export would replace it.")
    if name.endswith(INDEX_SUFFIX):
        safetensors_file.write_folder(tree, fill, destination, metadata=metadata, progress=progress)
    elif name.endswith(SUFFIX):
        safetensors_file.write(tree, fill, destination, metadata=metadata, progress=progress)
    else:
        added = original.added() if original else []
        torch_file.write(
            tree,
            fill,
            destination,
            metadata=metadata,
            progress=progress,
            plain=True,
            unshared=unshared,
            top=original.top if original and added else "archive/",
            added=added,
        )


def holds_only_tensors(destination: StoragePath) -> bool:
    """Whether `write` gives that destination safetensors."""
    return destination.name.lower().endswith((SUFFIX, INDEX_SUFFIX)) or bool(
        _is_folder(destination)
    )


def is_for_transformers(destination: StoragePath) -> bool:
    """Whether `write` gives that destination a name that `from_pretrained` looks for."""
    return destination.name in _MODEL_FILES or bool(_is_folder(destination))


def _is_folder(place: StoragePath) -> bool | None:
    """None if nothing is there."""
    try:
        return place.stat().is_folder
    except FileNotFoundError:
        return None


def open_foreign(place: StoragePath) -> ForeignReader | None:
    """Open another tool's checkpoint; None if nothing is there, or a folder that holds none.

    What its pickle would have to run code for is a `Refused` in the tree: see `require_plain`.
    """
    is_folder = _is_folder(place)
    entry = _entry_of(place) if is_folder else place
    if is_folder is None or entry is None:
        return None
    foreign = ForeignReader(place)
    try:
        if is_folder and entry.name == dcp_reader.METADATA:
            foreign.format, foreign.tree = DCP, _open_dcp(foreign)
        else:
            foreign.format, foreign.tree = _open_file(foreign, foreign.open(entry), listed=False)
        costs.charge(foreign.tree, foreign.budget)
    except BaseException:
        foreign.close()
        raise
    return foreign


def _open_dcp(foreign: ForeignReader) -> Any:
    """Lightning and Fabric keep all that is no model and no optimizer in a torch file beside it."""
    tree, place = dcp_reader.open_folder(foreign), foreign.place / _BESIDE_DCP
    if _is_folder(place) is not False:
        return tree
    _, rest = _open_file(foreign, foreign.open(place), listed=True)
    with parsing(place):
        if not isinstance(rest, dict) or any(map(costs.may_collide, rest)):
            raise ValueError("it does not hold entries by name")
        return tree | {key: value for key, value in rest.items() if key not in tree}


def _entry_of(folder: StoragePath) -> StoragePath | None:
    """The file from which a folder's checkpoint is read."""
    names = [name for name, entry in folder.list().items() if not entry.is_folder]
    for name in (dcp_reader.METADATA, *_MODEL_FILES):
        if name in names:
            return folder / name
    if any(name.endswith(".distcp") for name in names):
        raise CorruptCheckpointError(
            f"{folder} holds DCP's data files but no {dcp_reader.METADATA}: the save did not "
            "finish, or a copy left out hidden files."
        )
    for suffix in (INDEX_SUFFIX, SUFFIX):
        found = sorted(name for name in names if name.endswith(suffix))
        if len(found) == 1 and "-of-" not in found[0]:
            return folder / found[0]
        if found:
            raise UsageError(f"{folder} holds {some(found)}, and no one index. Name one file.")
    return None


def _open_file(foreign: ForeignReader, file: File, *, listed: bool) -> tuple[str, Any]:
    head = FilePart(file, 0, file.size).at(0, 64)
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors", safetensors_reader.open_file(foreign, file)
    if head.startswith(LOCAL_MAGIC):
        return "torch", torch_reader.open_zip(foreign, file)
    is_legacy = head.startswith(b"\x80") and torch_reader.LEGACY_MAGIC in head
    if is_legacy or head.startswith(torch_reader.LEGACY_MAGIC_AS_TEXT):
        return "legacy torch", torch_reader.open_legacy(foreign, file)
    if not listed and head.lstrip().startswith(b"{"):
        foreign.budget.check(limits.JSON_BYTES, file.size)
        text = FilePart(file, 0, file.size).at(0, file.size)
        if b'"weight_map"' in text:
            return _open_index(foreign, file.place, text)
    if head.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    elif file.size < 16:
        problem = f"is truncated: it has {file.size} bytes. {COPY_AGAIN}"
    else:
        problem = (
            "is not a torch file or a safetensors file, or its first bytes are damaged. "
            "For a Shardkeep or DCP checkpoint, name the directory."
        )
    raise CorruptCheckpointError(f"{file.place} {problem}")


def _open_index(foreign: ForeignReader, index: StoragePath, text: bytes) -> tuple[str, Any]:
    with parsing(index):
        homes = json_text.parse(text, foreign.budget)["weight_map"]
        names: dict[str, list[str]] = {}
        for key, home in homes.items():
            names.setdefault(home, []).append(key)
        if not all(map(dcp_reader.is_plain_name, names)):
            raise ValueError("it names a file outside its folder")
        kind = "safetensors"
        tree: dict[str, Any] = {}
        for name, keys in names.items():
            kind, part = _open_file(foreign, foreign.open(index.parent / name), listed=True)
            # Merging the files would compare keys of one hash with no budget to stop it.
            if not isinstance(part, dict) or any(map(costs.may_collide, part)):
                raise ValueError(f"{name} does not hold entries by name")
            if absent := [key for key in keys if key not in part]:
                raise ValueError(f"{name} lacks {some(absent)}")
            tree |= {key: value for key, value in part.items() if homes.get(key, name) == name}
    return f"sharded {kind}", tree
