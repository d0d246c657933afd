"""Reads the folders of transformers' Trainer and of `Accelerator.save_state`, whole."""

from __future__ import annotations

import re
from typing import Any

from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError
from shardkeep.formats import hub_layout, json_text, limits
from shardkeep.formats.contents import Contents
from shardkeep.formats.dcp import reader as dcp_reader
from shardkeep.formats.files import COPY_AGAIN, FilePart, parsing
from shardkeep.formats.folders import by_rank, deepspeed
from shardkeep.formats.folders.folder import Folder
from shardkeep.formats.unpickling import costs
from shardkeep.shard_io.catalog import trainer_folders
from shardkeep.shard_io.catalog.trainer_folders import MARKER

_TRAINER_STATE = "trainer_state.json"
_ARGUMENTS = "training_args.bin"
_UNFINISHED = "checkpoint-is-incomplete.txt"
_WEIGHTS = (*hub_layout.MODEL_FILES, hub_layout.ADAPTER, "adapter_model.bin")
_ENTRIES = {
    "pytorch_model_fsdp": "model",
    "model": "model",
    "pytorch_model": "model",
    "optimizer": "optimizer",
    "scheduler": "scheduler",
    "scaler": "scaler",
    "dl_state_dict": "dataloader",
    "custom_checkpoint": "custom",
}
"""By the stem of a file or of a DCP folder, its entry. Accelerate numbers all but the first."""
_PART = re.compile(
    rf"(?P<stem>(?P<kind>{'|'.join(_ENTRIES)})(_(?P<number>[0-9]{{1,4}}))?)"
    r"(_rank(?P<rank>[0-9]{1,9}))?(?P<suffix>\.(safetensors|bin|pt|pkl))?"
)
_GENERATORS = re.compile(r"(?P<stem>rng_state_|random_states_)(?P<rank>[0-9]{1,9})(\.pth|\.pkl)")
_ONLY_GENERATORS = "rng_state.pth"


def recognizes(folder: Folder) -> bool:
    """Whether it has training state. A folder with weights alone is a model, not a checkpoint."""
    if _ONLY_GENERATORS in folder.names or any(map(_GENERATORS.fullmatch, folder.names)):
        return True
    if not folder.names.keys() & {_TRAINER_STATE, _ARGUMENTS}:
        return False
    has_optimizer = any(it["kind"] == "optimizer" for it in _parts(folder))
    return has_optimizer or deepspeed.tag_folder(folder, must_exist=False) is not None


def require_not_ours(folder: Folder) -> None:
    """Refuse a folder of ShardkeepTrainer's. It gets here only if its checkpoint is not in it."""
    marker = trainer_folders.read_marker(folder.location) if MARKER in folder.names else None
    if marker and not marker.is_stale:
        root = marker.root or folder.location.parent
        raise CheckpointNotFoundError(
            f"{folder} has only the files for inference. Name one file of weights, or else the "
            f"checkpoint, which was saved to {root}/{marker.attempt}."
        )


def read(folder: Folder) -> Contents:
    if _UNFINISHED in folder.names:
        raise CorruptCheckpointError(f"{folder} is marked as incomplete. Use an older checkpoint.")
    weights = next((name for name in _WEIGHTS if name in folder.names), None)
    try:
        return _read(folder, weights)
    except CorruptCheckpointError as error:
        if weights is None or weights.partition(".")[0] in str(error).replace(str(folder), ""):
            raise
        raise CorruptCheckpointError(f"{error} For the weights alone, name {weights}.") from None


def _parts(folder: Folder) -> list[re.Match[str]]:
    """The files and DCP folders that are entries, in the order of `_ENTRIES`."""
    files = (it for it in map(_PART.fullmatch, folder.names) if it and it["suffix"])
    folders = (it for it in map(_PART.fullmatch, folder.subfolders) if it and it["number"])
    return sorted((*files, *folders), key=lambda it: list(_ENTRIES).index(it["kind"]))


def _read(folder: Folder, weights: str | None) -> Contents:
    """Of two sources for an entry the first is used, since the Trainer resumes from that."""
    tree: dict[str, Any] = {}
    with_text_keys = set()
    if tag := deepspeed.tag_folder(folder, must_exist=False):
        tree |= folder.add(deepspeed.read(tag))
    parts = [it for it in _parts(folder) if it["stem"] not in ("model", "pytorch_model")]
    size = max((int(it["rank"]) + 1 for it in parts if it["rank"]), default=0)
    found: dict[str, Any] = {}
    for part in {(it["stem"], it["suffix"], bool(it["rank"])): it for it in parts}.values():
        number = int(part["number"] or 0)
        entry = _ENTRIES[part["kind"]] + (f"_{number}" if number else "")
        if part["rank"]:
            value = by_rank.read_item(folder, f"{part['stem']}_rank", part["suffix"], size)
        elif part["suffix"]:
            (value,) = folder.read([part[0]])
        else:
            inner = folder / part[0]
            value = folder.add(dcp_reader.read(inner.files, inner.location, inner.names))
            with parsing(inner.location):
                value = value[_ENTRIES[part["kind"]]]
            with_text_keys.add(entry)
        found.setdefault(entry, value)
    if weights:
        found = {"model": folder.read([weights])[0]} | found
    others = _other_weights(folder)
    tree |= {key: it for key, it in (others | found).items() if key not in tree}
    if "model" not in tree and not others:
        raise CorruptCheckpointError(f"{folder} lacks the model's weights. {COPY_AGAIN}")
    if generators := _generators(folder, size):
        tree["rng"] = folder.read(generators)
    if _TRAINER_STATE in folder.names:
        tree["trainer_state"] = _read_json(folder, _TRAINER_STATE)
    if _ARGUMENTS in folder.names:
        folder.read([_ARGUMENTS])  # Only `verify` needs it. Its objects would need their classes.
    is_accelerates = any(name.startswith("random_states_") for name in generators)
    expected = ["optimizer", *(() if is_accelerates else ("scheduler", "trainer_state"))]
    return folder.contents(
        "Accelerate" if is_accelerates else "Trainer",
        tree,
        with_text_keys=frozenset(with_text_keys) or None,
        verify_warnings=[
            f"{folder} has no {entry}, so training cannot go on from it."
            for entry in expected
            if entry not in tree
        ],
    )


def _other_weights(folder: Folder) -> dict[str, Any]:
    """Subfolders hold PEFT's named adapters, and the later modules of sentence-transformers."""
    found = {}
    for name in folder.subfolders:
        if not name.startswith(
            ("checkpoint-", "global_step", "step-", ".")
        ) and not _PART.fullmatch(name):
            inner = folder / name
            if weights := next((it for it in _WEIGHTS if it in inner.names), None):
                (found[name],) = folder.read([f"{name}/{weights}"])
    return found


def _generators(folder: Folder, size: int) -> list[str]:
    """The names of the ranks' files of random number generators."""
    found = [it for it in map(_GENERATORS.fullmatch, folder.names) if it]
    if not found:
        return [_ONLY_GENERATORS] if _ONLY_GENERATORS in folder.names else []
    stem, suffix = found[0]["stem"], found[0][3]
    least = 2 if suffix == ".pth" else 1  # The Trainer numbers them only if there are several.
    size = max(size, least, *(int(it["rank"]) + 1 for it in found))
    return by_rank.names_of_ranks(folder, stem, suffix, size)


def _read_json(folder: Folder, name: str) -> Any:
    file, budget = folder.files.open(folder.location / name), folder.files.budget
    budget.check(limits.JSON_BYTES, file.size)
    with parsing(file.location):
        value = json_text.parse(FilePart(file, 0, file.size).read(), budget)
    budget.earn(instructions=file.size // 16)
    costs.charge_tree(value, budget)
    return value
