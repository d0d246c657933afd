"""Resumes a Trainer from a checkpoint of Shardkeep's.

The live objects are restored in place. The checkpoint's small files are written to a temporary
folder, from which the Trainer reads them as it would from a `checkpoint-N` of its own.
"""

from __future__ import annotations

import functools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

import shardkeep
from shardkeep.errors import CorruptCheckpointError, UsageError, some
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface.trainer import (
    data_position,
    folder_draft,
    saved_state,
    subclasses,
)
from shardkeep.launch.huggingface.trainer.call import TrainCall
from shardkeep.launch.huggingface.trainer.finding import METADATA, ResumePoint


def write_early_files(trainer: Any, call: TrainCall, start: ResumePoint) -> None:
    """Write the files that are read before there is an optimizer to restore into."""
    # `auto_find_batch_size` reads the batch size from this file.
    state = transformers.TrainerState(train_batch_size=start.batch_size)
    state.save_to_json(str(call.resume_folder / TRAINER_STATE_NAME))
    if subclasses.may_read_early(type(trainer)):
        call.early_files = call.run.files_of(start)
        call.early_files.pop(TRAINER_STATE_NAME, None)
        saved_state.write_files(call.resume_folder, call.early_files)


def resume(trainer: Any, call: TrainCall, start: ResumePoint) -> str | None:
    """Restore the live objects, write the small files, and return the best checkpoint's path."""
    files: dict[str, bytes] = {}
    needed = saved_state.weights(trainer, start.frozen) | {"files": files}
    training_state = saved_state.training_state(trainer)
    check = functools.partial(data_position.check, trainer, call.loader)
    checkpoint = call.run.restore(
        start.path, needed, training_state, step=start.step, continues=True, check=check
    )
    if "rng" in checkpoint.metadata[METADATA]["entries"]:
        call.rng_state = shardkeep.RNG().state_dict()

    files = call.run.merge_files(files, checkpoint)
    _check_files(trainer, call, files, checkpoint)
    saved = json.loads(files[TRAINER_STATE_NAME])
    recorded_best, saved["best_model_checkpoint"] = saved["best_model_checkpoint"], None
    saved_state.write_files(
        call.resume_folder, files | {TRAINER_STATE_NAME: json.dumps(saved).encode()}
    )
    best = call.run.best(recorded_best, saved["best_global_step"], checkpoint)
    draft = functools.partial(call.drafter.draft, trainer)
    folder = call.run.ensure_folder(checkpoint.path, draft)
    if real_folder := call.run.finder.folder_of(checkpoint.path):
        _link_other_files(Path(real_folder), call.resume_folder)
    if best == checkpoint.path:
        best = folder
    elif best and folder_draft.can_stream(trainer):  # Else only the live weights can be written.
        best = call.run.ensure_folder(best, draft)

    warnings = _warnings(checkpoint, training_state)
    if recorded_best and not best:
        warnings.append(f"The best checkpoint so far, {recorded_best}, is gone.")
    runs.announce(call.run.checkpointer, warnings)
    return best


def _link_other_files(folder: Path, resume_folder: Path) -> None:
    """Let a subclass find what it has written straight into `checkpoint-N`, as under stock."""
    for file in folder.iterdir():
        link = resume_folder / file.name
        if file.name not in (OPTIMIZER_NAME, SCHEDULER_NAME) and not link.exists():
            link.symlink_to(file.absolute())


def reseed_at_another_size(trainer: Any, folder: str) -> None:
    """Start new random streams if a stock folder has generators, but none for this rank.

    The Trainer would keep the script's seed, and replay the draws of the first steps.
    """
    args = trainer.args
    own = f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"
    if any(Path(folder).glob("rng_state*.pth")) and not Path(folder, own).is_file():
        source = random.Random(f"{args.seed} {trainer.state.global_step} {args.world_size}")
        transformers.set_seed(source.getrandbits(32))


def _check_files(
    trainer: Any, call: TrainCall, files: dict[str, bytes], checkpoint: shardkeep.Checkpoint
) -> None:
    # The early files are from another checkpoint if the restore fell back to an older one.
    if stale := [name for name, data in call.early_files.items() if files.get(name) != data]:
        raise CorruptCheckpointError(
            f"{type(trainer).__name__} may have read {some(stale)} from a checkpoint that then "
            f"proved damaged. Resume again, with `resume_from_checkpoint={checkpoint.path!r}`."
        )
    if TRAINER_STATE_NAME not in files:
        raise UsageError(
            f"{checkpoint.path} holds no {TRAINER_STATE_NAME}. The `_save_checkpoint` of the "
            "class that saved it must call that of `super()`."
        )


def _warnings(checkpoint: shardkeep.Checkpoint, wanted: Iterable[str]) -> list[str]:
    """Describe why training will not continue exactly as the saved run would have."""
    metadata, warnings = checkpoint.metadata[METADATA], []
    if lacking := [name for name in wanted if name not in metadata["entries"]]:
        warnings.append(
            f"{checkpoint.path} was saved without {', '.join(lacking)}, as `save_only_model` "
            "does, so training goes on with fresh ones."
        )
    return warnings
