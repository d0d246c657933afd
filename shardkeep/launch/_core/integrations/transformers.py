"""Stores a transformers model's class and configs with its weights."""

from __future__ import annotations

import json
from typing import Any

from shardkeep.errors import redacted
from shardkeep.state import handlers
from shardkeep.state.names import without_wrappers

_OF_THIS_PROCESS = ("distributed_config", "_name_or_path", "runtime_config")
"""Keys that say how or from where one process loaded the model."""


def configs_of(model: Any, wrapper: Any = None) -> dict[str, Any]:
    """`wrapper` is the `PeftModel` around the model. The result is what JSON would give back."""
    # FSDP2 and torch's parametrizations give the model a subclass of their own.
    kind = next(it for it in type(model).__mro__ if not it.__module__.startswith("torch."))
    generation = getattr(model, "generation_config", None)
    configs = {
        "class": _path_of(kind),
        "config_class": _path_of(type(model.config)),
        "config": model.config.to_dict(),
        "dtype": next((it.dtype for it in model.parameters() if it.is_floating_point()), None),
        "generation_config": generation.to_diff_dict() if generation else None,
    }
    holder = model if wrapper is None else wrapper
    if adapters := getattr(holder, "peft_config", None):
        active = holder.active_adapters
        configs["peft"] = {
            "is_wrapped": wrapper is not None,
            "configs": {name: _adapter_config(it, model) for name, it in adapters.items()},
            "active": active() if callable(active) else active,
            "also_trained": [
                without_wrappers(name)
                for name, it in holder.named_parameters()
                if it.requires_grad and adapters.keys().isdisjoint(name.split("."))
            ],
        }
    plain: dict[str, Any] = json.loads(json.dumps(_plain(configs)))
    return plain


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _adapter_config(config: Any, model: Any) -> dict[str, Any]:
    base = config.base_model_name_or_path or model.name_or_path
    return {**config.to_dict(), "base_model_name_or_path": redacted(str(base)) if base else None}


def _plain(value: Any) -> Any:
    """A config may hold anything, and none of it may fail a save. Sets get one order everywhere."""
    if isinstance(value, dict):
        return {str(key): _plain(it) for key, it in value.items() if key not in _OF_THIS_PROCESS}
    if isinstance(value, list | tuple | set):
        return [*map(_plain, sorted(value, key=str) if isinstance(value, set) else value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value).removeprefix("torch.")


handlers.register(
    "transformers",
    "PreTrainedModel",
    handlers.Handler(configs=lambda model: json.dumps(configs_of(model))),
)
