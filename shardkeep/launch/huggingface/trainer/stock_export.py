"""`export_stock_checkpoint`: the way back from ShardkeepTrainer to transformers' own Trainer."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME

import shardkeep
from shardkeep.errors import UsageError
from shardkeep.launch._core import runs
from shardkeep.launch._core.checkpoint_folders import MARKER, marker_of
from shardkeep.launch.huggingface.trainer import stock_folders
from shardkeep.launch.huggingface.trainer.finding import METADATA
from shardkeep.offline import loading

_FILES = {"optimizer": OPTIMIZER_NAME, "scheduler": SCHEDULER_NAME, "scaler": SCALER_NAME}


def export_stock_checkpoint(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Copy one of ShardkeepTrainer's `checkpoint-N` folders into one that stock Trainer resumes.

    Args:
        source: The folder. It stays as it is.
        destination: A new folder on a disk, which appears only when it is complete.
        root, storage_options: Those of `checkpointer_options`, if the run had another `root`.

    Raises:
        UsageError: `source` is no such folder or has no weights, or `destination` exists.
        CheckpointError: Any that `shardkeep.export` raises.
    """
    source, destination = Path(source), Path(destination)
    if (marker := marker_of(source)) is None:
        raise UsageError(f"{source} is no `checkpoint-N` folder that ShardkeepTrainer has written.")
    if not stock_folders.weight_files(source):
        raise UsageError(
            f"{source} has no weights in the hub's format, as under `hub_files=False`. Add them "
            "with `export_pretrained` first."
        )
    if os.path.lexists(destination):
        raise UsageError(f"{destination} exists. Name a new folder.")
    if root is None and marker.root:
        raise UsageError(f"The run of {source} had another root. Pass `root={marker.root!r}`.")
    if root is None:
        root = source if (source / str(marker.attempt)).exists() else source.resolve().parent
    path = f"{os.fspath(root).rstrip('/')}/{marker.attempt}"
    loading.check_hub_files(runs.locate(source))
    entries = shardkeep.verify(path, storage_options=storage_options).metadata[METADATA]["entries"]

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="_", dir=destination.parent) as temporary:
        folder = Path(temporary, destination.name)
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(MARKER, str(marker.attempt)))
        for entry in _FILES.keys() & entries:
            file = folder / _FILES[entry]
            shardkeep.export(path, file, only=entry, storage_options=storage_options)
        if "rng" in entries:
            by_rank = shardkeep.load(path, only="rng", storage_options=storage_options)
            for rank, generators in enumerate(by_rank):
                name = f"rng_state_{rank}.pth" if len(by_rank) > 1 else "rng_state.pth"
                torch.save(_as_stock(generators, rank, len(by_rank)), folder / name)
        folder.rename(destination)


def _as_stock(generators: dict[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    """One rank's `RNG()`, as `Trainer._save_rng_state` writes it."""
    numpy = generators["numpy"]
    numpy["state"]["key"] = np.array(numpy["state"]["key"].tolist(), dtype=np.uint32)
    stock = {"python": generators["python"], "numpy": numpy, "cpu": generators["torch"]}
    if (own := generators.get("device")) is not None:
        # With several ranks the Trainer wants one for each GPU of the node, and uses only its own.
        gpus = max(torch.cuda.device_count(), rank + 1)
        stock["cuda"] = [own] * gpus if world_size > 1 else own
    return stock
