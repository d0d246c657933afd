"""Writes Hugging Face's sharded layout: several safetensors files and their index.

The ranks write the files under unused names. Rank 0 then replaces the index, which is the one step
that switches readers over, and removes the files of the older index.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import Fill, ProgressCallback
from shardkeep.errors import CheckpointError, StorageError, UsageError, some
from shardkeep.formats import json_text, limits, slabs
from shardkeep.formats.hub_layout import INDEX_SUFFIX, SUFFIX
from shardkeep.formats.safetensors import writer
from shardkeep.formats.trees import AnyTensor
from shardkeep.offline.export_ranks import ExportRanks
from shardkeep.shard_io.storage.base import StoragePath

FILE_BYTES = 5 * 10**9
"""The size that no file exceeds, unless it has only one tensor."""
MIN_SHARE_BYTES = 16 << 20
"""Less than this is not worth a file and a rank of its own."""


class _File(NamedTuple):
    tensors: dict[str, AnyTensor]
    parts: list[slabs.Content]

    @property
    def nbytes(self) -> int:
        return sum(map(slabs.size_of, self.parts))


def split(tensors: dict[str, AnyTensor], rank_count: int) -> list[dict[str, AnyTensor]]:
    """The tensors of each file, in their order, and so that each rank gets about as many bytes."""
    share = max(sum(it.nbytes for it in tensors.values()) / rank_count, MIN_SHARE_BYTES)
    groups: list[dict[str, AnyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and tensor.nbytes and (size >= share or size + tensor.nbytes > FILE_BYTES):
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def write(
    ranks: ExportRanks,
    tree: Any,
    fill: Fill,
    index: StoragePath,
    *,
    metadata: dict[str, Any],
    progress: ProgressCallback | None = None,
    before_index: Callable[[], None] | None = None,
) -> None:
    """Collective. An older export stays intact until this one is whole.

    `progress` hears of this rank's files. Rank 0 calls `before_index` once all files are there.
    """
    folder = index.parent
    with ranks.all_or_none("split"):
        tensors, ties = writer.flatten(tree)
        groups = split(tensors, ranks.size)
        files = [_File(it, writer.file_parts(it, ties, metadata)) for it in groups]
        mine = range(ranks.rank, len(files), ranks.size)
        is_taken = bool(mine) and not folder.list().keys().isdisjoint(_names(index, "", len(files)))
    headers = records.checksum(records.pack([file.parts[0] for file in files]))
    names = _names(index, ranks.agree("names", (headers, is_taken), _name_tag), len(files))

    try:
        with ranks.all_or_none("write"):
            done, total = 0, sum(files[n].nbytes for n in mine)
            for n in mine:
                report = functools.partial(_report_overall, progress, done, total)
                slabs.write(files[n].parts, fill, folder / names[n], report)
                done += files[n].nbytes
        with ranks.all_or_none("check"):
            if ranks.rank == 0:
                _require_visible(folder, [it for n, it in enumerate(names) if n not in mine])
    except BaseException:
        _remove(folder, (names[n] for n in mine))
        raise

    with ranks.all_or_none("index"):
        if ranks.rank == 0:
            if before_index:
                before_index()
            _switch_index(index, dict(zip(names, files, strict=True)))


def _names(index: StoragePath, tag: str, count: int) -> list[str]:
    return [f"{_stem(index)}{tag}-{n + 1:05d}-of-{count:05d}{SUFFIX}" for n in range(count)]


def _stem(index: StoragePath) -> str:
    return index.name[: -len(INDEX_SUFFIX)]


def _name_tag(reports: Sequence[tuple[int, bool]]) -> str:
    """What to put into the files' names, if the usual ones are in use."""
    if differing := [rank for rank, it in enumerate(reports) if it[0] != reports[0][0]]:
        raise UsageError(
            f"Rank {some(differing)} would write other tensors or metadata than rank 0. Nothing "
            "was written. Pass the same arguments on every rank."
        )
    return f"-{secrets.token_hex(4)}" if any(is_taken for _, is_taken in reports) else ""


def _report_overall(
    progress: ProgressCallback | None, before: int, total: int, done: int, _file_total: int
) -> None:
    """Turn the progress of one file into that of all the rank's files."""
    if progress:
        progress(before + done, total)


def _require_visible(folder: StoragePath, names: Iterable[str]) -> None:
    for name in names:
        try:
            (folder / name).stat()
        except FileNotFoundError:
            raise StorageError(
                f"{folder} is not shared: rank 0 does not see {name}, which another rank wrote. "
                "Use a file system that all nodes mount, or export from one process."
            ) from None


def _switch_index(index: StoragePath, files: dict[str, _File]) -> None:
    older = files_listed_in(index) - files.keys()
    sizes = (tensor.nbytes for file in files.values() for tensor in file.tensors.values())
    listing = {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {key: name for name, file in files.items() for key in file.tensors},
    }
    index.write(json.dumps(listing, indent=2).encode() + b"\n")
    # `from_pretrained` would open a single file instead of the index.
    (index.parent / (_stem(index) + SUFFIX)).remove()
    _remove_shards(index, older)


def remove(index: StoragePath) -> None:
    """Remove an index and its files, which a single file has replaced."""
    older = files_listed_in(index)
    index.remove()
    _remove_shards(index, older)


def files_listed_in(index: StoragePath) -> set[str]:
    try:
        listing = json_text.parse(index.read(limits.JSON_BYTES.base), limits.Budget(index))
        return {name for name in listing["weight_map"].values() if isinstance(name, str)}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def _remove_shards(index: StoragePath, names: Iterable[str]) -> None:
    """Remove those of the files that are named like this index's shards. It may list any file."""
    ours = re.compile(rf"{re.escape(_stem(index))}(-[0-9a-f]{{8}})?-\d+-of-\d+\{SUFFIX}")
    _remove(index.parent, filter(ours.fullmatch, names))


def _remove(folder: StoragePath, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(CheckpointError):
            (folder / name).remove()
