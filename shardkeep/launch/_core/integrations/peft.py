"""Stores a `PeftModel`'s configs, and those of the transformers model in it, with its weights."""

from __future__ import annotations

import json
from typing import Any

from transformers import PreTrainedModel

from shardkeep.launch._core.integrations.transformers import configs_of
from shardkeep.state import handlers


def _configs(model: Any) -> str:
    base = model.get_base_model()
    return json.dumps(configs_of(base, model) if isinstance(base, PreTrainedModel) else {})


handlers.register("peft", "PeftModel", handlers.Handler(configs=_configs))
