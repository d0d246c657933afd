"""Finds the `checkpoint-N` folders in an `output_dir`, and checks those of stock Trainer."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import safetensors
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from shardkeep.launch._core.checkpoint_folders import is_link_to_attempt, step_of

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp*", "adapter_model.*")
_UNFINISHED = "checkpoint-is-incomplete.txt"

Check = Callable[[str], str | None]
"""A function that describes the damage in one file of tensors or one DCP directory, if any."""


def find_all(output_dir: str) -> list[Path]:
    """List the folders of either Trainer, whole or not, highest step first."""
    named = (it for it in Path(output_dir).glob("checkpoint-*") if step_of(it) is not None)
    folders = (it for it in named if it.is_dir() and not is_link_to_attempt(it))
    return sorted(folders, key=lambda it: step_of(it) or 0, reverse=True)


def written_at(folder: Path) -> float:
    """Return the time at which a Trainer finished the save, or 0 if it never did."""
    try:
        return (folder / TRAINER_STATE_NAME).stat().st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return 0


def damage_in(folder: Path, check: Check) -> str | None:
    """Say why a folder cannot be resumed. It has no commit marker, so every file is checked."""

    def find(*patterns: str) -> list[Path]:
        return sorted(it for pattern in patterns for it in folder.glob(pattern))

    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return f"{folder} has no whole {TRAINER_STATE_NAME}."
    if find(_UNFINISHED):
        return f"{folder} is marked as incomplete."
    weights = weight_files(folder)
    optimizer = find("optimizer.pt", "optimizer.bin", "optimizer_[0-9]*")
    scheduler, generators = find(SCHEDULER_NAME), find("rng_state*.pth")
    needed = {"weights": weights}
    if optimizer or scheduler or generators:  # `save_only_model` writes none of them.
        needed |= {"optimizer": optimizer, "scheduler": scheduler}
    if by_rank := find("rng_state_*.pth"):  # Rank 0 does not wait for the other ranks' files.
        for rank in range(max(len(by_rank), 2)):
            needed[f"generators of rank {rank}"] = find(f"rng_state_{rank}.pth")
    if lacking := [name for name, paths in needed.items() if not paths]:
        return f"{folder} lacks the {lacking[0]}."
    parts = (*generators, *scheduler, *find("scaler.pt"), *weights, *optimizer)
    return next(filter(None, (check(str(part)) for part in parts)), None)


def weight_files(folder: Path) -> list[Path]:
    patterns = (*_INDEXES, *_WEIGHTS, "*/adapter_model.*")
    return sorted(it for pattern in patterns for it in folder.glob(pattern))


def weight_names(folder: Path) -> set[str]:
    """Return the names of the tensors in a folder's safetensors files."""
    names: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names.update(file.keys())
    return names
