"""`export`: any source as a file that needs no Shardkeep."""

from __future__ import annotations

import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Callable
from typing import Any

from shardkeep.common import records, signals
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import Checkpoint, ProgressCallback, Source
from shardkeep.errors import UnsupportedStateError, UsageError, some, warn
from shardkeep.formats import hub_layout, trees, writing
from shardkeep.formats.foreign_source import ForeignSource
from shardkeep.formats.plain_tree import plain_tree
from shardkeep.formats.selection import Only, Selection
from shardkeep.offline import overwriting
from shardkeep.offline.casting import Cast, Dtype, checked_dtype
from shardkeep.offline.loading import report_progress, with_source
from shardkeep.restoring import sources
from shardkeep.restoring.renaming import Rename, Rule, rule_for
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import EXPORT_TEMP_SUFFIX, StoragePath
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.state.names import without_wrappers
from shardkeep.state.subclasses.flatten import only_part

Origin = PathLike | Checkpoint | dict[Any, Any]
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
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    progress: ProgressCallback | None = None,
) -> None:
    """Write what `load` would give, in constant memory. It appears only when it is complete.

    Args:
        source: Anything that `load` takes, or an unsharded state in memory.
        destination: A name that ends in `.safetensors` gets such a file. A folder, or a name that
            ends in `/`, gets Hugging Face's sharded layout. Any other gets a torch file.
        step: As for `load`.
        only, rename: As for `load`.
        dtype: Cast floating tensors to this. A function is given each one's path in the
            checkpoint, and returns a dtype, or None to spare it.
        metadata: JSON to add to the checkpoint's own.
        overwrite: Replace even a read-only file, a model in a folder that Shardkeep did not write,
            or the source itself with an export that lacks some of it.
        storage_options: For the fsspec file systems that the URLs name.
        filesystem: An fsspec or pyarrow file system that both paths lie on, unless one of them
            begins with `file://`.
        progress: Is called with the bytes done so far, and the total.

    Raises:
        CheckpointError: Any that `load` raises. The destination is then as it was.
        UnsupportedStateError: The format of the destination cannot hold some value.
        UsageError: The destination needs `overwrite`. Nothing was written.
    """
    selection = Selection(only)
    request = _Request(
        selection=selection,
        metadata=records.checked_metadata(metadata),
        rule=rule_for(rename, selection.single),
        dtype=checked_dtype(dtype),
        destination=_locate_destination(destination, storage_options, filesystem),
        overwrite=overwrite,
        progress=progress,
    )
    with_origin(source, step, functools.partial(_export, request), storage_options, filesystem)


@dataclasses.dataclass(frozen=True)
class _Request:
    """The validated arguments of one export."""

    selection: Selection
    metadata: dict[str, Any]
    rule: Rule | None
    dtype: Dtype
    destination: StoragePath
    overwrite: bool
    progress: ProgressCallback | None


def _export(request: _Request, opened: Source) -> None:
    selection, cast = request.selection, Cast(request.dtype)
    target = writing.main_file(request.destination)
    is_in_place = bool(overwriting.among([target], overwriting.files_of(opened)))
    if not request.overwrite:
        _require_replaceable(request, opened, target)
    source = sources.for_export(opened, selection=selection, rule=request.rule)
    # The cast comes before the unwrapping, because a `dtype` function is given full paths.
    tree = selection.unwrap(cast.apply(plain_tree(source, selection, streams=True)))
    if writing.is_safetensors(target):
        tree = trees.map_leaves(tree, _dense)
    if target.name in hub_layout.MODEL_FILES:
        _warn_of_names(tree, request.destination)
    # Records that were added to a torch file go along, unless a part of it goes to another file.
    keeps_extras = is_in_place or not selection.paths
    zip_extras = opened.zip_extras if isinstance(opened, ForeignSource) and keeps_extras else None
    writing.write(
        tree,
        functools.partial(cast.fill, source.fill),
        target,
        metadata=source.checkpoint.metadata | request.metadata,
        progress=functools.partial(_after_slab, cast, target, request.progress),
        zip_extras=zip_extras,
    )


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


def with_origin(
    source: Origin,
    step: Any,
    use: Callable[[Source], None],
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> None:
    """`with_source` for all that `export` takes, which includes a live state."""
    source = source.path if isinstance(source, Checkpoint) else source
    if isinstance(source, str | os.PathLike):
        with_source(_locate(source, storage_options, filesystem), step, use)
    elif step is None:
        with signals.deferred(), gc_paused():
            use(sources.MemorySource(source))
    else:
        raise UsageError("`step` chooses among a root's checkpoints. Leave it out for a state.")


def _require_replaceable(request: _Request, source: Source, target: StoragePath) -> None:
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


def _loss(request: _Request, source: Source) -> str | None:
    """How the export differs from its source. None if it has everything, unchanged."""
    if request.selection.paths or request.rule or request.dtype:
        return "selects, renames or casts entries"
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
    if os.fspath(destination).endswith(("/", os.sep)):
        location /= hub_layout.INDEX
    if catalog.is_ours(location.name):
        raise UsageError(f"{location.name} is the name of a checkpoint's own file. Choose another.")
    return location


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
