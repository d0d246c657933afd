"""Chooses a format by the name of the destination, and calls the writer for it."""

from __future__ import annotations

from typing import Any

from shardkeep.common.schema import Fill, ProgressCallback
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
    """Write a plain tree as one file, atomically. `fill` reads its `StoredTensor`s.

    `*.safetensors` gets such a file. Any other name gets a torch file, with `zip_extras`.
    """
    destination.require_regular_if_present()
    if destination.name.lower().endswith(hub_layout.SUFFIX):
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


def is_safetensors(file: StoragePath) -> bool:
    """Whether it names a safetensors file, or the index of several."""
    return file.name.lower().endswith((hub_layout.SUFFIX, hub_layout.INDEX_SUFFIX))
