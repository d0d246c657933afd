"""Writes a Hugging Face model folder, on any storage: weights from lazy tensors, and small files.

Without its config a folder does not open, so that is written last. If any small file changes, the
config is also removed before new weights appear. A crash then cannot leave new weights with old
settings.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence

from shardkeep.common.schema import Source
from shardkeep.errors import UsageError
from shardkeep.formats import hub_layout
from shardkeep.formats.safetensors import writer as safetensors_writer
from shardkeep.formats.selection import Only, Selection
from shardkeep.formats.trees import AnyTensor
from shardkeep.launch._core import lazy_tensors
from shardkeep.launch._core.weights import LazyStateDict, Tensors, read_whole
from shardkeep.offline import overwriting, sharded_folder
from shardkeep.offline.casting import Dtype, checked_dtype
from shardkeep.offline.export_ranks import ExportRanks
from shardkeep.offline.exporting import ExportRequest
from shardkeep.offline.loading import report_progress
from shardkeep.shard_io.storage.base import EXPORT_TEMP_SUFFIX, StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate

SINGLE_BYTES = 50 * 10**9
"""The size up to which `save_pretrained` writes one file."""
MODEL = "model" + hub_layout.SUFFIX
_MODEL_CARD = "README.md"
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"


@dataclasses.dataclass(frozen=True)
class FolderContents:
    saved: LazyStateDict
    """What the weights are read from."""
    weights: dict[str, Tensors]
    """The tensors of each file, by its path in the folder. Only `MODEL` may become several."""
    small: dict[str, bytes]
    warnings: Sequence[str] = ()
    """Of what the folder leaves out."""


def request_for(
    ranks: ExportRanks, folder: PathLike, only: Only, dtype: Dtype = None, *, overwrite: bool
) -> ExportRequest:
    location = locate(folder, deadline=ranks.deadline)
    location.temp_suffix = EXPORT_TEMP_SUFFIX
    with contextlib.suppress(FileNotFoundError):
        if not location.stat().is_folder:
            raise UsageError(f"{location} is a file. Name a folder.")
    return ExportRequest(ranks, Selection(only), location, checked_dtype(dtype), overwrite)


def write(request: ExportRequest, source: Source, contents: FolderContents) -> None:
    """Collective. The ranks share a whole model's weights, and rank 0 writes all else."""
    ranks, folder, saved = request.ranks, request.destination, contents.saved
    small, stale = dict(contents.small), []
    with ranks.all_or_none("replace"):
        if ranks.rank == 0:
            if _MODEL_CARD in folder.list():
                small.pop(_MODEL_CARD, None)
            other_kind = _files_of_other_kind(folder, small)
            if other_kind and not request.overwrite:
                raise overwriting.refusal(
                    f"{folder} holds {other_kind[0].name}. With a whole model and an adapter in "
                    "one folder, `from_pretrained` would apply the one to the other"
                )
            if not request.overwrite:
                _require_replaceable(folder, contents.weights, small, source)
            if any(_read(folder / name) != data for name, data in small.items()):
                stale = [folder / name for name in small if _is_config(name)]
            stale += other_kind

    metadata = request.metadata_for(source)
    files = {name: lazy_tensors.as_stored(it) for name, it in contents.weights.items()}
    if MODEL in files and _needs_several_files(files[MODEL], ranks):
        sharded_folder.write(
            ranks,
            files.pop(MODEL),
            saved.reader.fill,
            folder / hub_layout.INDEX,
            metadata=metadata,
            progress=functools.partial(_after_slab, request, saved, ()),
            before_index=functools.partial(_remove_all, stale),
        )
    with ranks.all_or_none("files"):
        if ranks.rank == 0:
            progress = functools.partial(_after_slab, request, saved, stale)
            for name, tensors in files.items():
                safetensors_writer.write(
                    tensors, saved.reader.fill, folder / name, metadata=metadata, progress=progress
                )
                sharded_folder.remove(folder / (_stem(name) + hub_layout.INDEX_SUFFIX))
            for name in sorted(small, key=_is_config):
                (folder / name).write(small[name])


def _needs_several_files(tensors: dict[str, AnyTensor], ranks: ExportRanks) -> bool:
    if ranks.size > 1:
        return len(sharded_folder.split(tensors, ranks.size)) > 1
    return sum(tensor.nbytes for tensor in tensors.values()) > SINGLE_BYTES


def _is_config(name: str) -> bool:
    return name.rpartition("/")[2] in (_CONFIG, _ADAPTER_CONFIG)


def _files_of_other_kind(folder: StoragePath, small: Collection[str]) -> list[StoragePath]:
    """The folder's adapter, if a whole model is being written; or else its whole model."""
    config, stem = (_ADAPTER_CONFIG, "adapter_model") if _CONFIG in small else (_CONFIG, "model")
    is_mixing = config not in small and (_CONFIG in small or _ADAPTER_CONFIG in small)
    weights = overwriting.model_files(folder, stem) if is_mixing else []
    return [folder / config, *weights] if weights else []


def _stem(name: str) -> str:
    return name.removesuffix(hub_layout.SUFFIX)


def _require_replaceable(
    folder: StoragePath, weights: Collection[str], small: Collection[str], source: Source
) -> None:
    """Raise unless these files may be replaced without the caller's `overwrite`."""
    model = overwriting.model_files(folder, "model")
    for file in (folder / name for name in weights):
        model += overwriting.model_files(file.parent, _stem(file.name))
    loss = "keeps only the weights that the model has"
    overwriting.require_source_kept(overwriting.files_of(source), model, loss)
    overwriting.require_ours(model)
    overwriting.require_writable([*model, *(folder / name for name in small)])


def _after_slab(
    request: ExportRequest,
    saved: LazyStateDict,
    stale: Sequence[StoragePath],
    done: int,
    total: int,
) -> None:
    """A progress callback. Its last call comes just before the new weights appear."""
    report_progress(request.progress, done, total)
    if done == total:
        saved.cast.warn()
        _remove_all(stale)


def _remove_all(files: Sequence[StoragePath]) -> None:
    for file in files:
        file.remove(durable=True)


def _read(file: StoragePath) -> bytes | None:
    try:
        return read_whole(file)
    except FileNotFoundError:
        return None
