"""Copies a transformers or PEFT model to the meta device, without its wrappers and sharding.

Those libraries' own functions can then run on the copy, with no memory and no collective.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.logging import set_tqdm_hook

from shardkeep.common import versions
from shardkeep.errors import UsageError
from shardkeep.launch._core.weights import MetaModel


def is_peft_model(model: nn.Module) -> bool:
    """This does not import peft. If nothing else has, there can be no `PeftModel`."""
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def has_adapters(model: nn.Module) -> bool:
    """Whether `save_pretrained` would write adapters alone."""
    is_mixed = isinstance(model, getattr(sys.modules.get("peft"), "PeftMixedModel", ()))
    return is_peft_model(model) or is_mixed or getattr(model, "_hf_peft_config_loaded", False)


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def meta_model_of(model: nn.Module, *, to_load: bool = False) -> tuple[MetaModel, Any]:
    """Return a meta model with copies of the configs, and the transformers model inside it."""
    if to_load and isinstance(model, nn.Module):
        model.state_dict()  # This makes FSDP2 put back its sharded parameters.
    meta_model = MetaModel(model)
    top: Any = meta_model.model
    base = base_of(top)
    if not isinstance(base, PreTrainedModel):
        raise UsageError(
            f"Expected a transformers model or a PeftModel of one, not {type(base).__name__}. If "
            "that only holds such a model, pass the one inside."
        )
    if has_adapters(top):
        versions.require("peft", "peft")
    copied: dict[int, Any] = {}
    for module in top.modules():
        attributes = vars(module)
        for name in attributes.keys() & {
            "config",
            "generation_config",
            "peft_config",
            "_peft_config",
        }:
            attributes[name] = _copy_config(attributes[name], copied)
        attributes.pop("_tp_info", None)  # It would make PEFT gather from the other ranks.
    # PEFT detects a resized embedding by comparing with the base model that this name refers to.
    for config in getattr(top, "peft_config", {}).values():
        config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
    return meta_model, base


def _copy_config(config: Any, copied: dict[int, Any]) -> Any:
    """Leave out `distributed_config`, which would make transformers gather from other ranks."""
    if (sharding := getattr(config, "distributed_config", None)) is not None:
        copied[id(sharding)] = None
    return copy.deepcopy(config, copied)


def configs_in(config: Any) -> Iterator[Any]:
    """Yield the config, and the configs of its submodels."""
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield inner


def has_default_generation_config(model: Any) -> bool:
    own = model.generation_config
    return bool(own == type(own).from_model_config(model.config))


def is_quantized(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return bool(quantizer or getattr(model.config, "quantization_config", None))


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars, since no weight is read or written on a meta model."""
    before = set_tqdm_hook(lambda make, args, named: make(*args, **named | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)
