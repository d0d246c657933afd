"""What a Trainer's checkpoint holds: its live objects, its small files and its metrics."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from shardkeep import RNG
from shardkeep.errors import UnsupportedStateError
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface.meta_models import base_of, has_adapters, meta_model_of


def weights(trainer: Any, frozen: Iterable[str]) -> dict[str, Any]:
    """Return the model's entry for a save or a restore.

    With adapters, it covers only the trainable weights, all adapters and the names in `frozen`.
    """
    model = trainer.model
    if not has_adapters(unwrapped_model(trainer)):
        return {"model": model}
    return {"model": runs.trainable_with(model, [*_adapter_names(model), *frozen])}


def unwrapped_model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def _adapter_names(model: torch.nn.Module) -> list[str]:
    """Name all adapter weights. A frozen one must be saved too, as LoRA-FA's are random."""
    return [
        runs.without_wrappers(f"{path}.{name}")
        for path, layer in model.named_modules()
        if (own := getattr(type(layer), "adapter_layer_names", None))
        for name, _ in layer.named_parameters(remove_duplicate=False)
        if name.partition(".")[0] in own
    ]


def stored_by_peft(trainer: Any) -> list[str]:
    """Name the base model's frozen weights that PEFT stores with an adapter.

    The new rows of a resized embedding are random, and are in no base model. PEFT may ask the
    hub for the embedding's original size, so only one rank calls this, and only once.
    """
    model = unwrapped_model(trainer)
    if not has_adapters(model) or not isinstance(base_of(model), PreTrainedModel):
        return []
    from peft import LoraConfig, get_peft_model_state_dict

    top: Any = meta_model_of(model)[0].model
    state = top.state_dict()
    # PEFT selects these weights alike for all adapter types, but some types would also compute
    # with the tensors, which are on `meta`. So each adapter is presented to it as a LoRA.
    for adapter, config in top.peft_config.items():
        own = vars(config)
        top.peft_config[adapter] = LoraConfig(
            base_model_name_or_path=config.base_model_name_or_path,
            bias="all" if own.get("bias") == "all" else "none",
            target_modules=own.get("target_modules"),
            trainable_token_indices=own.get("trainable_token_indices", own.get("token_indices")),
        )
    stored = [get_peft_model_state_dict(top, dict(state), it) for it in top.peft_config]
    taken = {id(tensor) for it in stored for tensor in it.values()}
    live = model.named_parameters(remove_duplicate=False)
    frozen = {runs.without_wrappers(name) for name, it in live if not it.requires_grad}
    frozen -= set(_adapter_names(model))
    return [name for name, tensor in state.items() if id(tensor) in taken and name in frozen]


def training_state(trainer: Any) -> dict[str, Any]:
    """Return the entries that `save_only_model` leaves out."""
    entries = {
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": getattr(trainer.accelerator, "scaler", None),
        "rng": RNG(),
    }
    return {name: entry for name, entry in entries.items() if entry is not None}


def metrics_of(state: Any) -> dict[str, float]:
    """Return the scalar metrics that were logged at the current step."""
    metrics: dict[str, float] = {}
    for logged in reversed(state.log_history):
        if logged.get("step") != state.global_step:
            break
        numeric = {str(k): float(v) for k, v in logged.items() if isinstance(v, numbers.Real)}
        metrics = numeric | metrics
    metrics.pop("step", None)
    return metrics


def read_files(folder: Path) -> dict[str, bytes]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def require_inside(names: Iterable[str]) -> None:
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UnsupportedStateError(f"The checkpoint names a file outside itself: {name}.")


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    require_inside(files)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
