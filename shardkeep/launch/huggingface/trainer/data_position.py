"""Refuses a resume after which the Trainer would skip or repeat samples.

The Trainer saves no position in its data. It works one out from the step and the batch size.
"""

from __future__ import annotations

import math
from typing import Any

from transformers.trainer_utils import has_length

from shardkeep.errors import StateMismatchError
from shardkeep.launch._core import sample_order


def describe(trainer: Any, loader: Any) -> dict[str, Any]:
    """What decides the position, for a checkpoint's metadata. Outside `train`, `loader` is None."""
    args = trainer.args
    described = {
        "step": trainer.state.global_step,
        "total_batch_size": trainer.get_total_train_batch_size(args),
    }
    if loader is None:
        return described
    steps = math.ceil(len(loader) / args.gradient_accumulation_steps) if has_length(loader) else 0
    is_prepared = hasattr(loader, "base_dataloader")
    has_one_order = is_prepared and sample_order.global_batch(loader, args.world_size) is not None
    return described | {
        "steps_per_epoch": steps,
        "split": [args.world_size, trainer._train_batch_size],
        "has_one_order": has_one_order,
    }


def check(trainer: Any, loader: Any, saved: dict[str, Any]) -> None:
    """`saved` has what `describe` returned when the checkpoint was saved."""
    if trainer.args.ignore_data_skip:
        return
    if problem := _problem(saved, describe(trainer, loader)):
        raise StateMismatchError(
            f"The Trainer would skip or repeat samples. {problem} Or pass `ignore_data_skip=True`, "
            "to go on from the beginning of an epoch. Nothing was changed."
        )


def _problem(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    if saved["total_batch_size"] != now["total_batch_size"]:
        return (
            f"A step took {saved['total_batch_size']} samples, and takes {now['total_batch_size']} "
            "now. Change `per_device_train_batch_size` or `gradient_accumulation_steps` to match."
        )
    if "split" not in saved:
        return None
    epoch, steps_in_epoch = _position(saved["step"], saved["steps_per_epoch"])
    if (epoch, steps_in_epoch) != _position(saved["step"], now["steps_per_epoch"]):
        return (
            f"An epoch had {saved['steps_per_epoch']} steps, and has {now['steps_per_epoch']} now. "
            "Use the same data, and under `dataloader_drop_last` the same accumulation."
        )
    has_one_order = saved["has_one_order"] and now["has_one_order"]
    if steps_in_epoch and saved["split"] != now["split"] and not has_one_order:
        return (
            "The order of its data may depend on how a step is split, which was into {} ranks "
            "with batches of {}. Use those, or resume from the end of an epoch."
        ).format(*saved["split"])
    return None


def _position(step: int, steps_per_epoch: int) -> tuple[int, int]:
    """Data with no length is one long epoch."""
    return divmod(step, steps_per_epoch) if steps_per_epoch else (0, step)
