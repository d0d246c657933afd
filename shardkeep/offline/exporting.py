"""`export`: any source as a file that needs no Shardkeep."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Callable
from typing import Any

from shardkeep import formats
from shardkeep.common import records, signals
from shardkeep.common.gc_pause import gc_paused
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import OURS, Checkpoint, ProgressCallback, Source
from shardkeep.errors import UnsupportedStateError, UsageError, some, warn
from shardkeep.formats import trees
from shardkeep.formats.safetensors.writer import INDEX_SUFFIX
from shardkeep.formats.selection import Only, Selection
from shardkeep.offline.casting import Cast, Dtype
from shardkeep.offline.loading import with_source
from shardkeep.restoring import sources
from shardkeep.restoring.renaming import Rename, rule_for
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import StoragePath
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
        storage_options: For the fsspec file systems that the URLs name.
        filesystem: An fsspec or pyarrow file system that both paths lie on, unless one of them
            begins with `file://`.
        progress: Is called with the bytes done so far, and the total.

    Raises:
        CheckpointError: Any that `load` raises. The destination is then as it was.
        UnsupportedStateError: The format of the destination cannot hold some value.
    """
    wanted, added = Selection(only), records.checked_metadata(metadata)
    rule = rule_for(rename, wanted.single)
    Cast(dtype)  # A wrong dtype is refused before anything is opened.
    target = _end(destination, storage_options, filesystem)
    if os.fspath(destination).endswith(("/", os.sep)):
        target /= formats.INDEX
    if catalog.is_ours(target.name):
        raise UsageError(f"{target.name} is the name of a checkpoint's own file. Choose another.")

    def write(opened: Source) -> None:
        part, cast = sources.renamed(opened, rule, wanted), Cast(dtype)
        original = opened.reader if isinstance(opened, sources.TreeSource) else None
        in_place = original is not None and _replaces(original, target)
        tree = wanted.of(cast.of(sources.narrowed(part, wanted, lenient=False, streams=True)))
        is_torch_file = not formats.holds_only_tensors(target)
        tree = tree if is_torch_file else trees.mapped(tree, _dense)
        if formats.is_for_transformers(target):
            _warn_of_names(tree, target)

        def report(done: int, total: int) -> None:
            if done == total:  # Before the file appears, so that a warning can still prevent that.
                cast.warn()
                if is_torch_file and not posixpath.splitext(target.name)[1]:
                    warn(
                        f"{target} has no suffix, and is written as one torch file. For a Hugging "
                        f'Face folder, pass a str that ends in a slash, as in "{target.name}/".'
                    )
            if progress:
                progress(done, total)

        formats.write(
            tree,
            functools.partial(cast.fill, part.fill),
            target,
            metadata=opened.checkpoint.metadata | added,
            progress=report,
            unshared=opened.format in (OURS, sources.MEMORY),
            original=original if in_place or only is None else None,
        )

    with_origin(source, step, write, storage_options, filesystem)


def with_origin(
    source: Origin,
    step: Any,
    use: Callable[[Source], None],
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
) -> None:
    """Call `use` on what an export reads from."""
    source = source.path if isinstance(source, Checkpoint) else source
    if isinstance(source, str | os.PathLike):
        with_source(_end(source, storage_options, filesystem), step, use)
    elif step is None:
        with signals.deferred(), gc_paused():
            use(sources.in_memory(source))
    else:
        raise UsageError("`step` chooses among a root's checkpoints. Leave it out for a state.")


def _replaces(original: formats.ForeignReader, target: StoragePath) -> bool:
    """Whether the export takes the place of its source. Raises if that would lose something."""
    if not any(file.place.is_same_file(target) for file in original.files):
        return False
    if len(original.files) > 1 and not target.name.endswith(INDEX_SUFFIX):
        problem = f"{target} is one of the files that {original.place} is made of"
    elif original.converted:
        problem = (
            f"An export has plain data in place of {some(original.converted)}, and {target} may "
            "be the only copy of those"
        )
    else:
        return True
    raise UsageError(f"{problem}. Nothing was changed. Export it under another name.")


def _warn_of_names(tree: Any, target: StoragePath) -> None:
    """transformers gives random values to each weight whose name it does not find."""
    paths = [path for path, leaf in trees.leaves(tree) if isinstance(leaf, StoredTensor)]
    names = [".".join(map(str, path)) for path in paths]
    if odd := [name for name in names if _ADAPTER_NAMES.search(name)]:
        cause = "an adapter's names"
    elif odd := [name for name in names if without_wrappers(name) != name]:
        cause = "a wrapper's names"
    elif any(len(path) > 1 and "." in str(path[-1]) for path in paths):
        odd, cause = names, "the name of a state's entry before each of the model's"
    else:
        return
    warn(
        f"{target} gets {cause}, as in {some(odd, 2)}. `from_pretrained` would not know them, and "
        "would make up random weights. Use `shardkeep.launch.huggingface.export_pretrained`."
    )


def _end(path: PathLike, storage_options: dict[str, Any] | None, filesystem: Any) -> StoragePath:
    """`filesystem` serves both ends of an export, except one that says it is local."""
    is_local = isinstance(path, str) and path.startswith("file://")
    return locate(path, storage_options, None if is_local else filesystem)


def _dense(leaf: Any) -> Any:
    if type(leaf) is not Tagged:
        return leaf
    if name := only_part(leaf):
        return leaf[name]
    kind = leaf.detail[2] if len(leaf.detail) > 2 else leaf.tag
    raise UnsupportedStateError(
        f"safetensors holds only dense tensors, and there is a {kind} tensor. Export to a torch "
        "file, or choose other entries with `only=`."
    )
