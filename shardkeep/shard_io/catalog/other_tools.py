"""Recognises other tools' checkpoints in a root, by their names alone."""

from __future__ import annotations

import contextlib
import re
from collections import deque

from shardkeep.errors import StorageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import StoragePath

_MOST_LISTINGS = 24
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|global_step)[-_]?[0-9]+|[^.].*\.ckpt")
_CHECKPOINT_FILE = re.compile(
    r"\.metadata|_CHECKPOINT_METADATA|[^.].*\.(ckpt|distcp)|(pytorch|adapter)_model.*\.bin"
)
_TENSOR_FILE = re.compile(r"[^.].*\.(pt|pth|pth\.tar|safetensors)")
"""Data is kept in such files too, so they count only in the root or in a likely folder."""
_LIKELY_FOLDER = re.compile(
    r"checkpoint|ckpt|step|epoch|iter|last|latest|best|final|model|weights|mp_rank"
    r"|^actor$|^critic$"
    r"|^lightning_logs$|^version_[0-9]+$|^[0-9]+$",
    re.IGNORECASE,
)


def checkpoints_in(root: StoragePath) -> list[str]:
    """The paths in a root, if any, that are plainly other tools'. It takes only a few listings."""
    waiting = deque([("", True)])
    for _ in range(_MOST_LISTINGS):
        if not waiting:
            break
        path, is_likely = waiting.popleft()
        files, folders = _names(root / path.rstrip("/") if path else root)
        found = [f"{name}/" for name in folders if _CHECKPOINT_FOLDER.fullmatch(name)]
        found += filter(_CHECKPOINT_FILE.fullmatch, files)
        found += filter(_TENSOR_FILE.fullmatch, files if is_likely else ())
        if found:
            return [path + name for name in sorted(found)]
        for name in folders:
            if _LIKELY_FOLDER.search(name):
                waiting.appendleft((f"{path}{name}/", True))
            elif not path:
                waiting.append((f"{name}/", False))
    return []


def _names(folder: StoragePath) -> tuple[list[str], list[str]]:
    """A folder's files, and its folders that are not Shardkeep's. Empty if it cannot be listed."""
    entries = {}
    with contextlib.suppress(StorageError):
        entries = folder.list()
    names = sorted(n for n in entries if n != catalog.CLAIMS and not catalog.parse_attempt(n))
    return [n for n in names if not entries[n].is_folder], [
        n for n in names if entries[n].is_folder
    ]
