"""What an export may replace when the caller has not passed `overwrite`."""

from __future__ import annotations

from collections.abc import Sequence

from shardkeep.common.schema import Source
from shardkeep.errors import UsageError
from shardkeep.formats import hub_layout
from shardkeep.formats.safetensors import writer as safetensors_writer
from shardkeep.offline import sharded_folder
from shardkeep.restoring.averaged_source import foreign_parts
from shardkeep.shard_io.storage.base import StoragePath


def files_of(source: Source) -> list[StoragePath]:
    """The files of a source that an export could replace. Our own checkpoints have none."""
    return [it.location for part in foreign_parts(source) for it in part.files.opened]


def model_files(folder: StoragePath, stem: str) -> list[StoragePath]:
    """The files in a folder that hold, or list, the weights which are named `stem`."""
    index = folder / (stem + hub_layout.INDEX_SUFFIX)
    names = [stem + hub_layout.SUFFIX, index.name, *sharded_folder.files_listed_in(index)]
    names += hub_layout.MODEL_FILES if index.name == hub_layout.INDEX else [f"{stem}.bin"]
    return [folder / name for name in sorted(folder.list().keys() & names)]


def among(files: Sequence[StoragePath], others: Sequence[StoragePath]) -> list[StoragePath]:
    """Those of the files that are also in `others`, under any name."""
    identities = {other.identity() for other in others}
    return [file for file in files if file.identity() in identities]


def require_source_kept(
    source_files: Sequence[StoragePath], replaced: Sequence[StoragePath], loss: str | None
) -> None:
    """Refuse to replace the source, unless all of it is replaced and nothing is lost.

    `loss` says what the export lacks, or is None if it has everything that the source has.
    """
    if not (hit := among(source_files, replaced)):
        return
    if len(hit) < len(source_files):
        raise refusal(f"{hit[0]} is one of the files that the source is made of")
    if loss:
        raise refusal(f"The export {loss}, and would replace its source, {hit[0]}")


def require_ours(files: Sequence[StoragePath]) -> None:
    """Refuse to replace weights that another tool wrote. An index holds no weights."""
    for file in files:
        is_index = file.name.endswith(hub_layout.INDEX_SUFFIX)
        if not (is_index or safetensors_writer.has_written(file)):
            raise refusal(
                f"{file.parent} holds a model in {file.name} that Shardkeep did not write, or that "
                "is a torch file and so does not say who wrote it"
            )


def require_writable(files: Sequence[StoragePath]) -> None:
    """An export renames a new file into place, which the old file's mode would not prevent."""
    for file in files:
        if file.is_read_only():
            raise refusal(f"{file} is read-only")


def refusal(problem: str) -> UsageError:
    return UsageError(
        f"{problem}. Nothing was changed. Export under another name, or pass `overwrite=True` "
        "(`--force` on the command line) to replace it."
    )
