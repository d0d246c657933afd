"""Finds the files of a pretrained model, in a folder or on the hub."""

from __future__ import annotations

import json
import os
import posixpath
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors
from transformers import utils

from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError
from shardkeep.launch import _core
from shardkeep.launch._core import weights

_WEIGHTS = (
    utils.SAFE_WEIGHTS_NAME,
    utils.SAFE_WEIGHTS_INDEX_NAME,
    utils.WEIGHTS_NAME,
    utils.WEIGHTS_INDEX_NAME,
)
"""The names of weight files, in the order in which `from_pretrained` looks for them."""
_IF_ADAPTER = "If it is a PEFT adapter, load its base model, and then the adapter with PEFT."


class ResolvedSource(NamedTuple):
    """The version of a source that rank 0 chose, so that all ranks read the same one."""

    checkpoint: str | None = None
    """One file of weights, or a checkpoint of Shardkeep's."""
    revision: str | None = None


class Files(NamedTuple):
    weights: list[str]
    config: dict[str, Any]
    generation_config: dict[str, Any]


def resolve(source: str, revision: str | None = None) -> ResolvedSource:
    """Choose the checkpoint or the hub revision that `source` refers to at this moment."""
    if (kind := _core.kind_of(source, follow_link=True)) == "file":
        return ResolvedSource(checkpoint=source)
    if kind:
        # An `output_dir` may hold a model and checkpoints. Like `from_pretrained`, take the model.
        is_model = any(_core.kind_of(posixpath.join(source, name)) for name in _WEIGHTS)
        return ResolvedSource(checkpoint=None if is_model else weights.newest(source))
    if not (config := _download(source, utils.CONFIG_NAME, revision)):
        raise CheckpointNotFoundError(f"{source} has no {utils.CONFIG_NAME}. {_IF_ADAPTER}")
    return ResolvedSource(revision=Path(config).parent.name)


def fetch(source: str, pinned: ResolvedSource, config_class: type) -> Files:
    """Find or download the files. The config's class may name files with further weights."""
    if pinned.checkpoint:
        return Files([pinned.checkpoint], {}, {})

    def find(name: str) -> str | None:
        if pinned.revision:
            return _download(source, name, pinned.revision)
        path = posixpath.join(source, name)
        return path if _core.kind_of(path, follow_link=True) else None

    config = _json(find(utils.CONFIG_NAME))
    names = [config["transformers_weights"]] if config.get("transformers_weights") else _WEIGHTS
    if not all(isinstance(it, str) and ".." not in it and it[0] != "/" for it in names):
        raise CorruptCheckpointError(f"The config of {source} names weights outside its folder.")
    if not (entry := next(filter(None, map(find, names)), None)):
        raise CheckpointNotFoundError(f"{source} has no {' or '.join(names)}. {_IF_ADAPTER}")
    if pinned.revision and entry.endswith(".json"):
        for name in sorted(set(_json(entry).get("weight_map", {}).values())):
            find(name)
    extras = filter(None, map(find, getattr(config_class, "extra_files", ())))
    return Files([entry, *extras], config, _json(find(utils.GENERATION_CONFIG_NAME)))


def _json(path: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(weights.read_file(path))) if path else {}
    except (ValueError, TypeError) as error:
        raise CorruptCheckpointError(f"{path} is damaged: {error}.") from error


def _download(name: str, file: str, revision: str | None) -> str | None:
    """Return the file's path in the hub's cache, or None if the model has no such file."""
    try:
        return os.fspath(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except errors.HFValidationError:
        raise CheckpointNotFoundError(f"{name} does not exist.") from None
    except Exception as error:
        is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.RepositoryNotFoundError) or (is_uncached and not revision):
            raise CheckpointNotFoundError(
                f"{name} is neither a folder here nor a model that the hub will give: {error}"
            ) from error
        if _is_missing_file(error):
            return None
        remedy = " To use the cache alone, set HF_HUB_OFFLINE=1." if is_uncached else ""
        raise StorageError(f"Could not download {file} of {name}: {error}{remedy}") from error


def _is_missing_file(error: Exception) -> bool:
    """An unreachable hub must not pass for a missing file, or an optional one would be skipped."""
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return isinstance(error, errors.EntryNotFoundError)
    # huggingface_hub raises this error both for a failed connection and for a mirror's 404.
    response = getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None) == 404 or huggingface_hub.is_offline_mode()
