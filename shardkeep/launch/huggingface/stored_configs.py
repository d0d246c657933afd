"""Builds a model from the configs that a checkpoint stores, or checks a caller's against them.

`launch/_core/integrations/transformers.py` writes them. They are data: only a class that
transformers or PEFT exports is ever built, and no key that could name code reaches it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from shardkeep.common import versions
from shardkeep.errors import CheckpointError, StateMismatchError, UnsupportedStateError, some
from shardkeep.launch._core.integrations.transformers import configs_of
from shardkeep.launch._core.weights import LazyStateDict, floating
from shardkeep.launch.huggingface.meta_models import has_default_generation_config, is_peft_model

_NAMES_CODE = re.compile(
    r"auto_map|custom_pipelines|_implementation|kernel|remote_code|use_pretrained_backbone"
    r"|^megatron_config$|^tokenizer_kwargs$"
)
"""Keys whose text can make a library import or download code. A number, or False, is harmless."""
_SET_BY_TRAINING = re.compile(
    r"(use_cache|_token_id|problem_type|loss_type|dropout|dropout_prob|dropout_rate|pdrop"
    r"|inference_mode|init_lora_weights|rank_pattern)$"
)
"""Keys that a training script or the Trainer sets, so that a model built afterwards lacks them."""
_OF_THE_EXPORT = re.compile(
    r"dtype|architectures|\w+_version|auto_map\w*|base_model_name_or_path|revision"
)
"""Keys that say nothing of what was trained."""
_ABSENT: Any = object()
_PASS_A_MODEL = "Pass such a model, which may be on `meta`, to `export_pretrained`."


def build(saved: LazyStateDict) -> Any:
    """The model of a checkpoint, on `meta`."""
    if not (stored := saved.configs):
        raise UnsupportedStateError(
            f"{saved.where} stores no config at that entry. Only a transformers model or a "
            f"PeftModel has one, and not its `state_dict()`. {_PASS_A_MODEL}"
        )
    try:
        with torch.device("meta"):
            model = _base_model(stored, saved.where)
            return _with_adapters(model, stored["peft"]) if "peft" in stored else model
    except CheckpointError:
        raise
    except Exception as error:
        raise UnsupportedStateError(
            f"The model of {saved.where} cannot be built from its config with the libraries here: "
            f"{type(error).__name__}: {error}. {_PASS_A_MODEL}"
        ) from error


def _base_model(stored: dict[str, Any], where: str) -> Any:
    kind = _exported_class(stored["class"], transformers.PreTrainedModel, where)
    config_kind = _exported_class(stored["config_class"], transformers.PreTrainedConfig, where)
    config = _without_code(stored["config"])
    if "peft" in stored:  # An adapter is the same whether or not its base was quantized.
        config.pop("quantization_config", None)
    model = kind(config_kind.from_dict(config))
    return model.to(floating(stored["dtype"])) if stored["dtype"] else model


def _exported_class(path: str, base: type, where: str) -> Any:
    module, _, name = path.rpartition(".")
    kind = getattr(transformers, name, None) if module.startswith("transformers.") else None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UnsupportedStateError(
            f"The model of {where} needs the class {path}, which transformers "
            f"{transformers.__version__} lacks, and no code that a checkpoint names is run. "
            f"{_PASS_A_MODEL}"
        )
    return kind


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_without_code, value)]
    if not isinstance(value, dict):
        return value
    kept = (k for k, it in value.items() if not it or _is_numeric(it) or not _NAMES_CODE.search(k))
    return {key: _without_code(value[key]) for key in kept}


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else type(value) in (int, float)


def _with_adapters(model: Any, stored: dict[str, Any]) -> Any:
    versions.require("peft", "peft")
    import peft

    for name, fields in stored["configs"].items():
        # Other initialisers would read the base model's weights, or load a tokenizer.
        untrained = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}
        fields = _without_code(fields) | {k: it for k, it in untrained.items() if k in fields}
        config = peft.PeftConfig.from_peft_type(**fields)
        if is_peft_model(model):
            model.add_adapter(name, config)
            continue
        model.name_or_path = config.base_model_name_or_path
        model.config.name_or_path = model.name_or_path or ""
        if stored["is_wrapped"]:
            model = peft.get_peft_model(model, config, name, revision=config.revision)
        else:
            model.add_adapter(config, name)
    active = stored["active"]
    if len(stored["configs"]) > 1:
        holder = model.base_model if stored["is_wrapped"] and len(active) > 1 else model
        holder.set_adapter(active if len(active) > 1 else active[0])
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in stored["also_trained"]
    return model


def apply(saved: LazyStateDict, top: Any, base: Any, *, merge: bool, is_given: bool) -> None:
    """Give a meta model the stored configs. Refuse one that `is_given` and contradicts them."""
    if not (stored := saved.configs):
        return
    if stored["generation_config"] and base.can_generate() and has_default_generation_config(base):
        kind = type(base.generation_config)
        base.generation_config = kind.from_dict(stored["generation_config"])
    given = configs_of(base, top if top is not base else None)
    pairs = []
    if merge or "peft" not in given:
        pairs.append(("", base.config, stored["config"], given["config"]))
    if "peft" in given and "peft" in stored:
        there, here = stored["peft"]["configs"], given["peft"]["configs"]
        for name in here.keys() & there.keys():
            pairs.append((f"{name}/", top.peft_config[name], there[name], here[name]))
            named = here[name]["base_model_name_or_path"] or there[name]["base_model_name_or_path"]
            top.peft_config[name].base_model_name_or_path = named

    contradictions = []
    for path, config, key, was, now in (it for pair in pairs for it in _differences(*pair)):
        if not is_given or _SET_BY_TRAINING.search(key):
            vars(config)[key] = was  # The model is built, so now the value is only written out.
        elif now is not _ABSENT:
            contradictions.append(f"{path}{key} ({was!r:.60} there, {now!r:.60} here)")
    if contradictions:
        raise StateMismatchError(
            f"The model contradicts the config that {saved.where} was trained with, in "
            f"{some(contradictions)}. Nothing was written. Leave out `model`, or build it as it "
            "was trained, and edit the exported config if the change is meant."
        )


def _differences(
    path: str, config: Any, stored: dict[str, Any], given: dict[str, Any]
) -> Iterator[tuple[str, Any, str, Any, Any]]:
    """Each config and stored key for which `given` has another value, or none."""
    for key in sorted(stored):
        was, now, inner = stored[key], given.get(key, _ABSENT), getattr(config, key, None)
        if was == now or _OF_THE_EXPORT.fullmatch(key):
            continue
        if isinstance(inner, transformers.PreTrainedConfig) and type(was) is type(now) is dict:
            yield from _differences(f"{path}{key}/", inner, was, now)
        else:
            yield path, config, key, was, now
