"""`export`: any source as a file that needs no Shardkeep."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
import posixpath
import re
from collections.abc import Callable
from typing import Any

from shardkeep.common import arguments, records
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import Checkpoint, ProgressCallback, Source
from shardkeep.errors import StateMismatchError, UnsupportedStateError, UsageError, some, warn
from shardkeep.formats import hub_layout, trees, writing
from shardkeep.formats.contents import ZipExtras
from shardkeep.formats.foreign_source import ForeignSource
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.offline import export_ranks, overwriting, sharded_folder
from shardkeep.offline.casting import Cast, Dtype, checked_dtype
from shardkeep.offline.export_ranks import ExportRanks
from shardkeep.offline.loading import report_progress
from shardkeep.offline.memory_source import MemorySource
from shardkeep.restoring import sources
from shardkeep.restoring.averaged_source import AveragedSource
from shardkeep.restoring.averaging import Average, LocatedAverage
from shardkeep.restoring.renaming import Rename, Rule, rule_for
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import EXPORT_TEMP_SUFFIX, StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state import model_configs
from shardkeep.state.names import without_wrappers
from shardkeep.state.subclasses.flatten import only_part

Origin = PathLike | Checkpoint | Average | dict[Any, Any]
_HUGGING_FACE_ADAPTER = "shardkeep.launch.huggingface.exporting"
_ADAPTER_NAMES = re.compile(r"^base_model\.|\.(base_layer|lora_[AB]|modules_to_save)\.")


def export(
    source: Origin,
    destination: PathLike,
    *,
    step: int | str | None = None,
    only: Only = None,
    rename: Rename = None,
    dtype: Dtype = None,
    metadata: dict[str, Any] | None = None,
    overwrite: bool = False,
    collective: bool = False,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    progress: ProgressCallback | None = None,
) -> None:
    """Write what `load` would give, in constant memory. It appears only when it is complete.

    Args:
        source: Anything that `load` takes, or an unsharded state in memory.
        destination: A name that ends in `.safetensors` gets such a file. A folder, or a name that
            ends in `/`, gets Hugging Face's layout, with the configs if `only` names a transformers
            or PEFT model. Any other gets a torch file.
        step: As for `load`.
        only, rename: As for `load`.
        dtype: Cast floating tensors to this. A function is given each one's path in the
            checkpoint, and returns a dtype, or None to spare it.
        metadata: JSON to add to the checkpoint's own and its step.
        overwrite: Replace even a read-only file, a model in a folder that Shardkeep did not write,
            or the source itself with an export that lacks some of it.
        collective: All ranks of the default process group make this call, and share the work on a
            folder's files. Rank 0 writes any other destination.
        storage_options: For the fsspec file systems that the URLs name.
        filesystem: An fsspec or pyarrow file system that both paths lie on, unless one of them
            begins with `file://`.
        progress: Is called with the bytes that this process has written so far, and its total.

    Raises:
        CheckpointError: Any that `load` raises. The destination is then as it was.
        UnsupportedStateError: The format of the destination cannot hold some value.
        UsageError: The destination needs `overwrite`. Nothing was written.
    """
    with export_ranks.join(collective) as ranks:
        with ranks.all_or_none("export"):
            selection = Selection(only)
            location = _locate_destination(destination, storage_options, filesystem)
            request = ExportRequest(
                ranks=ranks,
                selection=selection,
                destination=location.with_deadline(ranks.deadline),
                dtype=checked_dtype(dtype),
                overwrite=overwrite,
                metadata=records.checked_metadata(metadata),
                rule=rule_for(rename, selection.single),
                progress=progress,
            )
            origin = locate_origin(source, step, request, storage_options, filesystem)
        is_folder = ranks.agree("folder", None, lambda _: _is_folder(destination, location))
        with_origin(ranks, origin, step, functools.partial(_export, request, is_folder))


@dataclasses.dataclass(frozen=True)
class ExportRequest:
    """The validated arguments of one export."""

    ranks: ExportRanks
    selection: Selection
    destination: StoragePath
    dtype: Dtype = None
    overwrite: bool = False
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    rule: Rule | None = None
    progress: ProgressCallback | None = None

    def metadata_for(self, source: Source) -> dict[str, Any]:
        step = None if isinstance(source, MemorySource) else source.checkpoint.step
        return ({} if step is None else {"step": step}) | source.checkpoint.metadata | self.metadata


def _export(request: ExportRequest, is_folder: bool, opened: Source) -> None:
    ranks, selection, cast = request.ranks, request.selection, Cast(request.dtype)
    if is_folder and _export_with_configs(request, opened):
        return
    target = request.destination / hub_layout.INDEX if is_folder else request.destination
    with ranks.all_or_none("plan"):
        if ranks.rank == 0 and not request.overwrite:
            _require_replaceable(request, opened, target)
        source = sources.for_export(opened, selection=selection, rule=request.rule)
        # The cast comes before the unwrapping, because a `dtype` function is given full paths.
        tree = selection.unwrap(cast.apply(plain_tree(source, selection, streams=True)))
        if writing.is_safetensors(target):
            tree = trees.map_leaves(tree, _dense)
        if ranks.rank == 0 and target.name in hub_layout.MODEL_FILES:
            _warn_of_names(tree, request.destination)

    fill, metadata = functools.partial(cast.fill, source.fill), request.metadata_for(opened)
    progress = functools.partial(_after_slab, cast, target, request.progress)
    if target.name.lower().endswith(hub_layout.INDEX_SUFFIX):
        sharded_folder.write(ranks, tree, fill, target, metadata=metadata, progress=progress)
        return
    with ranks.all_or_none("write"):
        if ranks.rank == 0:
            extras = _zip_extras(opened, target, selection)
            writing.write(
                tree, fill, target, metadata=metadata, progress=progress, zip_extras=extras
            )


def _export_with_configs(request: ExportRequest, source: Source) -> bool:
    """Write a model that was stored with its configs as `export_pretrained` does, if that can be.

    The adapter is a plugin here: it is imported by name, and only for such a model.
    """
    stored = model_configs.stored_at(source.manifest, request.selection.single)
    if request.rule or not stored.configs:
        return False
    try:
        with request.ranks.all_or_none("import"):
            adapter = _import_adapter()
        adapter.export_as_stored(request, source)
    except (UnsupportedStateError, StateMismatchError) as error:
        message = f"{request.destination} gets the saved tensors and no config. {error}"
        warn(message, speaks=request.ranks.rank == 0)
        return False
    return True


def _import_adapter() -> Any:
    try:
        return importlib.import_module(_HUGGING_FACE_ADAPTER)
    except ImportError as error:
        raise UnsupportedStateError(str(error)) from error


def _zip_extras(source: Source, target: StoragePath, selection: Selection) -> ZipExtras | None:
    """Records that were added to a torch file go along, unless a part of it goes to another."""
    is_in_place = bool(overwriting.among([target], overwriting.files_of(source)))
    keeps_extras = is_in_place or not selection.paths
    return source.zip_extras if isinstance(source, ForeignSource) and keeps_extras else None


def _after_slab(
    cast: Cast, target: StoragePath, progress: ProgressCallback | None, done: int, total: int
) -> None:
    if done == total:  # The file has not appeared yet, so a warning that raises still prevents it.
        cast.warn()
        if not posixpath.splitext(target.name)[1]:
            warn(
                f"{target} has no suffix, and is written as one torch file. For a Hugging "
                f'Face folder, pass a str that ends in a slash, as in "{target.name}/".'
            )
    report_progress(progress, done, total)


def locate_origin(
    source: Origin,
    step: Any,
    request: ExportRequest,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> StoragePath | LocatedAverage | Source:
    """Where the source of an export lies; or the source itself, if it is a live state."""
    arguments.wanted_step(step)

    def find(path: PathLike) -> StoragePath:
        return _locate(path, storage_options, filesystem).with_deadline(request.ranks.deadline)

    if isinstance(source, Average):
        return source.located(find, step, request.selection, request.rule)
    source = source.path if isinstance(source, Checkpoint) else source
    if isinstance(source, str | os.PathLike):
        return find(source)
    if step is not None:
        raise UsageError("`step` chooses among a root's checkpoints. Leave it out for a state.")
    with gc_paused():
        return MemorySource(source)


def with_origin(
    ranks: ExportRanks,
    origin: StoragePath | LocatedAverage | Source,
    step: Any,
    use: Callable[[Source], None],
) -> None:
    """Collective: call `use` on what `locate_origin` has returned, once it is open."""
    with gc_paused():
        if isinstance(origin, StoragePath):
            ranks.with_source(origin, step, use)
        elif isinstance(origin, LocatedAverage):
            ranks.with_average(origin, use)
        else:
            use(origin)


def _require_replaceable(request: ExportRequest, source: Source, target: StoragePath) -> None:
    """Raise if the export would destroy something that the caller may not have meant to lose."""
    model: list[StoragePath] = []
    if target.name.lower().endswith(hub_layout.INDEX_SUFFIX):
        model = overwriting.model_files(target.parent, target.name[: -len(hub_layout.INDEX_SUFFIX)])
    elif target.name in hub_layout.MODEL_FILES and writing.is_safetensors(target):
        model = overwriting.model_files(target.parent, target.name.removesuffix(hub_layout.SUFFIX))
    source_files, replaced = overwriting.files_of(source), [target, *model]
    overwriting.require_source_kept(source_files, replaced, _loss(request, source))
    rewritten = overwriting.among(model, source_files)
    overwriting.require_ours([file for file in model if file not in rewritten])
    overwriting.require_writable(replaced)


def _loss(request: ExportRequest, source: Source) -> str | None:
    """How the export differs from its source. None if it has everything, unchanged."""
    if request.selection.paths or request.rule or request.dtype:
        return "selects, renames or casts entries"
    if isinstance(source, AveragedSource):
        return "is an average"
    if isinstance(source, ForeignSource) and source.simplified:
        return f"has plain data in place of {some(source.simplified)}"
    return None


def _warn_of_names(tree: Any, target: StoragePath) -> None:
    """Warn of unexpected names, since transformers gives random values to weights it lacks."""
    paths = [path for path, leaf in trees.leaves(tree) if isinstance(leaf, StoredTensor)]
    names = [".".join(map(str, path)) for path in paths]
    if unknown := [name for name in names if _ADAPTER_NAMES.search(name)]:
        cause = "an adapter's names"
    elif unknown := [name for name in names if without_wrappers(name) != name]:
        cause = "a wrapper's names"
    elif any(len(path) > 1 and "." in str(path[-1]) for path in paths):
        unknown, cause = names, "the name of a state's entry before each of the model's"
    else:
        return
    warn(
        f"{target} gets {cause}, as in {some(unknown, 2)}. `from_pretrained` would not know them, "
        "and would make up random weights. Use `shardkeep.launch.huggingface.export_pretrained`."
    )


def _locate(path: PathLike, storage_options: dict[str, Any] | None, filesystem: Any) -> StoragePath:
    """`filesystem` applies to the source and the destination, except to a `file://` URL."""
    is_on_disk = isinstance(path, str) and path.startswith("file://")
    return locate(path, storage_options, None if is_on_disk else filesystem)


def _locate_destination(
    destination: PathLike, storage_options: dict[str, Any] | None, filesystem: Any
) -> StoragePath:
    location = _locate(destination, storage_options, filesystem)
    location.temp_suffix = EXPORT_TEMP_SUFFIX
    if catalog.is_ours(location.name):
        raise UsageError(f"{location.name} is the name of a checkpoint's own file. Choose another.")
    return location


def _is_folder(destination: PathLike, location: StoragePath) -> bool:
    if os.fspath(destination).endswith(("/", os.sep)):
        return True
    try:
        return location.stat().is_folder
    except FileNotFoundError:
        return False


def _dense(leaf: Any) -> Any:
    """Replace a subclass that only wraps one tensor with that tensor, and refuse any other."""
    if type(leaf) is not Tagged:
        return leaf
    if name := only_part(leaf):
        return leaf[name]
    kind = leaf.detail[2] if len(leaf.detail) > 2 else leaf.tag
    raise UnsupportedStateError(
        f"safetensors holds only dense tensors, and there is a {kind} tensor. Export to a torch "
        "file, or choose other entries with `only=`."
    )
