"""The twin of a transformers or PEFT model, on which those libraries' own functions run."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.logging import set_tqdm_hook

from shardkeep.errors import UsageError
from shardkeep.launch._core.weights import MetaModel


def is_peft_model(model: nn.Module) -> bool:
    """Until peft has been imported, its classes have no instances."""
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def twin_of(model: nn.Module, *, to_load: bool = False) -> tuple[MetaModel, Any]:
    """The twin, which has configs of its own, and the transformers model that it is or adapts."""
    if to_load and isinstance(model, nn.Module):
        model.state_dict()  # This makes FSDP2 put back its sharded parameters.
    twin = MetaModel(model)
    top: Any = twin.model
    base = base_of(top)
    if not isinstance(base, PreTrainedModel):
        raise UsageError(
            f"Expected a transformers model or a PeftModel of one, not {type(base).__name__}. If "
            "that only holds such a model, pass the one inside."
        )
    copied: dict[int, Any] = {}
    for module in top.modules():
        own = vars(module)
        for name in own.keys() & {"config", "generation_config", "peft_config", "_peft_config"}:
            own[name] = _copy(own[name], copied)
        own.pop("_tp_info", None)  # It would make PEFT gather from the other ranks.
    for config in getattr(top, "peft_config", {}).values():  # By this, PEFT sees a resize.
        config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
    return twin, base


def _copy(config: Any, copied: dict[int, Any]) -> Any:
    """Without its sharding, which would make transformers gather from the other ranks."""
    if (sharding := getattr(config, "distributed_config", None)) is not None:
        copied[id(sharding)] = None
    return copy.deepcopy(config, copied)


def configs_in(config: Any) -> Iterator[Any]:
    """The config, and those of its parts."""
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield inner


def is_quantized(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return bool(quantizer or getattr(model.config, "quantization_config", None))


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """On a twin no weight moves, so transformers' bars would report work that is not done."""
    before = set_tqdm_hook(lambda make, args, named: make(*args, **named | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)
