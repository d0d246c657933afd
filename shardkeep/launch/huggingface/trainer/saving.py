"""Saves one checkpoint of a Trainer: its live objects, and the small files that it writes."""

from __future__ import annotations

import copy
import functools
import json
import math
import os
from collections.abc import Callable
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from shardkeep.launch._core import runs
from shardkeep.launch.huggingface.trainer import data_position, saved_state
from shardkeep.launch.huggingface.trainer.best import BEST
from shardkeep.launch.huggingface.trainer.call import TrainCall


def save(trainer: Any, call: TrainCall, write_files: Callable[[], None]) -> None:
    """Start a background save. `write_files` calls the Trainer's own `_save_checkpoint`."""
    run, state, step = call.run, trainer.state, trainer.state.global_step
    run.wait_for_earlier_folders()
    files = _collect_files(trainer, call, write_files)

    if call.frozen is None:
        stored = runs.agree(
            run.checkpointer, "peft", None, lambda _: saved_state.stored_by_peft(trainer)
        )
        call.frozen = sorted({*stored, *(call.start.frozen if call.start else ())})
    entries = saved_state.weights(trainer, call.frozen)
    if not trainer.args.save_only_model:
        entries |= saved_state.training_state(trainer)
    metadata = {
        "entries": list(entries),
        "frozen": call.frozen,
        "batch_size": trainer._train_batch_size,
    } | data_position.describe(trainer, call.loader)

    if run.may_lose_saves and (call.was_preempted or trainer.control.should_training_stop):
        # Under `max_failures` a save may be skipped behind a slow one, and the last must not be.
        run.checkpointer.wait()
    set_best_path = functools.partial(setattr, state, "best_model_checkpoint")
    run.save(
        step,
        entries | {"files": files},
        functools.partial(call.drafter.draft, trainer),
        metrics=_metrics(trainer, may_lose_best=run.may_lose_saves or bool(run.diverged_steps)),
        metadata=metadata,
        on_best=set_best_path if state.best_global_step == step else None,
    )


def _collect_files(
    trainer: Any, call: TrainCall, write_files: Callable[[], None]
) -> dict[str, bytes]:
    """Let the Trainer write its checkpoint, without tensors, and return the files by name."""
    # The Trainer may set `best_model_checkpoint` to the temporary folder, while a pending save sets
    # it to a real checkpoint from another thread. So the Trainer works on a copy of its state.
    state = trainer.state
    trainer.state = copy.copy(state)
    try:
        with call.temporary_output_dir(is_saving=True) as output_dir:
            folder = output_dir / f"checkpoint-{state.global_step}"
            folder.mkdir()
            write_files()
            files = saved_state.read_files(folder)
    finally:
        changed, trainer.state = vars(trainer.state), state
    vars(state).update({k: v for k, v in changed.items() if k != "best_model_checkpoint"})

    if (text := files.pop(TRAINER_STATE_NAME, None)) and trainer.is_world_process_zero():
        saved = json.loads(text)
        if state.best_global_step == state.global_step:
            saved["best_model_checkpoint"] = os.path.join(call.run.output_dir, folder.name)
        files[TRAINER_STATE_NAME] = f"{json.dumps(saved, indent=2, sort_keys=True)}\n".encode()
    return files


def _metrics(trainer: Any, *, may_lose_best: bool) -> dict[str, float]:
    """Return this step's logged metrics, with `BEST` if the checkpoint competes for `keep_best`."""
    state, name = trainer.state, trainer.args.metric_for_best_model
    metrics = saved_state.metrics_of(state)
    metrics.pop(BEST, None)
    if name and state.best_global_step == state.global_step:
        metrics[BEST] = float(state.best_metric)
    elif name and may_lose_best:  # Without the best model's save, this one may be the best left.
        value = metrics.get(name if name.startswith("eval_") else f"eval_{name}")
        if value is not None and not math.isnan(value):
            metrics[BEST] = value
    return metrics
