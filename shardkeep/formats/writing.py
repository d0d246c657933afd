"""Chooses a format by the name of the destination, and calls the writer for it."""

from __future__ import annotations

import os
from typing import Any

from shardkeep.common.schema import Fill, ProgressCallback
from shardkeep.errors import UsageError
from shardkeep.formats import hub_layout
from shardkeep.formats.contents import ZipExtras
from shardkeep.formats.safetensors import writer as safetensors_writer
from shardkeep.formats.torch_file import writer as torch_writer
from shardkeep.shard_io.storage.base import StoragePath


def write(
    tree: Any,
    fill: Fill,
    destination: StoragePath,
    *,
    metadata: dict[str, Any],
    progress: ProgressCallback | None = None,
    zip_extras: ZipExtras | None = None,
) -> None:
    """Write a plain tree atomically. `fill` reads the tensors that its `StoredTensor`s stand for.

    `*.safetensors` gets one such file. A folder that exists, or a `*.safetensors.index.json` in any
    folder, gets Hugging Face's sharded layout. Any other name gets a torch file, with `zip_extras`.
    """
    destination = main_file(destination)
    name, path = destination.name.lower(), destination.path
    if destination.is_on_disk and os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{destination} is not a regular file, and an export would replace it.")
    if name.endswith(hub_layout.INDEX_SUFFIX):
        safetensors_writer.write_folder(
            tree, fill, destination, metadata=metadata, progress=progress
        )
    elif name.endswith(hub_layout.SUFFIX):
        safetensors_writer.write(tree, fill, destination, metadata=metadata, progress=progress)
    else:
        torch_writer.write(
            tree,
            fill,
            destination,
            metadata=metadata,
            progress=progress,
            weights_only=True,
            zip_extras=zip_extras,
        )


def main_file(destination: StoragePath) -> StoragePath:
    """The destination itself; or if it is a folder that exists, the index to write in it."""
    try:
        return destination / hub_layout.INDEX if destination.stat().is_folder else destination
    except FileNotFoundError:
        return destination


def is_safetensors(file: StoragePath) -> bool:
    """Whether `write` uses safetensors for this `main_file`."""
    return file.name.lower().endswith((hub_layout.SUFFIX, hub_layout.INDEX_SUFFIX))
