"""Checks that refuse an unsupported Trainer, or warn of it, before any training is done."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

import transformers
from torch.distributed.tensor import DTensor, Shard
from transformers.utils import is_sagemaker_mp_enabled

from shardkeep.checkpointer import Checkpointer
from shardkeep.errors import UsageError, some, warn

_REQUIRED_METHODS = {
    "_validate_args": (),
    "_get_output_dir": ("trial",),
    "_save_checkpoint": ("model", "trial"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_save_scaler": ("output_dir",),
    "_save_rng_state": ("output_dir",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_scaler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_load_best_model": (),
    "_init_training_state": (
        *("max_steps", "num_update_steps_per_epoch", "num_train_epochs"),
        *("resume_from_checkpoint", "trial"),
    ),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_finalize_training": ("trial", "num_train_samples", "start_time"),
    "save_model": ("output_dir", "_internal_call"),
    "set_initial_training_values": ("args", "dataloader"),
    "create_accelerator_and_postprocess": (),
}
"""The Trainer's methods that the mixin overrides or calls, with their parameters."""
_BYPASSED_METHODS = (
    *("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
    *("_load_from_checkpoint", "_load_best_model"),
)
_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def check_transformers() -> None:
    """Refuse a transformers whose Trainer has changed, or no longer calls, a required method.

    The mixin's override of such a method would silently do nothing.
    """
    methods = {
        name: inspect.unwrap(method)
        for name, method in inspect.getmembers(transformers.Trainer, inspect.isfunction)
    }
    used = {name for method in methods.values() for name in method.__code__.co_names}
    moved = [
        name
        for name, parameters in _REQUIRED_METHODS.items()
        if name not in used.intersection(methods)
        or tuple(inspect.signature(methods[name]).parameters)[1:] != parameters
    ]
    if "hf_api" not in used:
        moved.append("hf_api")
    if moved:
        raise UsageError(
            f"The Trainer of transformers {transformers.__version__} has moved or changed "
            f"{some(moved)}, so ShardkeepTrainer could not be trusted to save or resume. Upgrade "
            "Shardkeep, or install transformers 5.27."
        )


def check_class(cls: type, mixin: type) -> None:
    order = cls.__mro__
    if transformers.Trainer not in order[order.index(mixin) :]:
        raise UsageError(
            f"{cls.__name__} must have the mixin before a Trainer, as in "
            f"`class {cls.__name__}({mixin.__name__}, SFTTrainer)`."
        )
    after_mixin = order[order.index(mixin) + 1 : order.index(transformers.Trainer)]
    unused = [
        f"{it.__name__}.{n}" for it in after_mixin for n in _BYPASSED_METHODS if n in vars(it)
    ]
    subclasses = (it for it in order if it is not transformers.Trainer)
    unused += [f"{it.__name__}._save" for it in subclasses if "_save" in vars(it)]
    if unused:
        warn(
            f"A resume does not go through {some(unused)}. It restores the model, the optimizer, "
            "the scheduler, the scaler, the generators, and any file that `_save_checkpoint` "
            "writes, and nothing else."
        )


def check_options(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise UsageError(f"`checkpointer_options` must be a dict, not {type(options).__name__}.")
    known = inspect.signature(Checkpointer).parameters.keys() - {"keep_last", "keep_best", "local"}
    if unknown := sorted(map(str, set(options or ()) - known)):
        raise UsageError(
            f"`checkpointer_options` cannot hold {some(unknown)}. It takes "
            f"{', '.join(sorted(known))}. `save_total_limit` and `metric_for_best_model` say "
            "what is kept."
        )
    return dict(options or {})


def check_arguments(args: Any, options: Mapping[str, Any], hub_files: bool) -> None:
    """Check the `TrainingArguments`. This runs before Accelerate starts, `check_engine` after."""
    if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise _engine_error("DeepSpeed")
    if is_sagemaker_mp_enabled():
        raise _engine_error("SageMaker's model parallelism")
    strategy = args.hub_strategy if args.push_to_hub else "end"
    if strategy != "end" and not hub_files:
        raise UsageError(
            "With `hub_files=False` a save writes no weights that could be pushed to the Hub. Use "
            '`hub_strategy="end"`.'
        )
    if strategy in ("checkpoint", "all_checkpoints") and "root" in options:
        raise UsageError(
            "With another `root`, a `checkpoint-N` folder does not hold the state to resume, so "
            'pushing it would not help. Use `hub_strategy` "every_save" or "end".'
        )
    has_one_node = args.world_size <= int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size))
    if args.save_on_each_node and not has_one_node and "root" not in options:
        raise UsageError(
            "`save_on_each_node` cannot work: each rank writes only its share of a checkpoint, so "
            'all must see one folder. Leave it out, or pass `checkpointer_options={"root": ...}`.'
        )


def check_engine(accelerator: Any) -> None:
    if engine := _ENGINES.get(accelerator.distributed_type.name):
        raise _engine_error(engine)


def check_ties(model: Any, *, speaks: bool) -> None:
    """Warn of a tied weight that is sharded unevenly.

    FSDP2 pads such a weight once for each group that it is in, and only the last copy trains.
    """
    first: dict[int, str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        other = first.setdefault(id(weight), name)
        if other == name or not isinstance(weight, DTensor) or not weight.requires_grad:
            continue
        for size, placement in zip(weight.device_mesh.shape, weight.placements, strict=True):
            if isinstance(placement, Shard) and weight.shape[placement.dim] % size:
                warn(
                    f"{name} is tied to {other}, and its {weight.shape[placement.dim]} rows do not "
                    f"divide among {size} ranks. transformers then computes with stale rows of it, "
                    "with or without Shardkeep, so a resume changes the losses. Pad the vocabulary "
                    f"to a multiple of {size}.",
                    speaks=speaks,
                )
                return


def _engine_error(name: str) -> UsageError:
    return UsageError(
        f"ShardkeepTrainer cannot save a run under {name}, which keeps the training state in a "
        "form of its own. Use DDP or FSDP2, or transformers' own Trainer."
    )
