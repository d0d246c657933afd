"""Adds LoRA adapters into their base weights, as lazy tensors: nothing is read until the export."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from shardkeep.errors import StateMismatchError, UnsupportedStateError, some
from shardkeep.launch._core import lazy_tensors, runs
from shardkeep.launch._core.weights import LazyStateDict, MetaModel
from shardkeep.launch.huggingface import folder_contents, hub, initialising, loading
from shardkeep.launch.huggingface.meta_models import is_quantized, meta_model_of
from shardkeep.offline import overwriting
from shardkeep.offline.exporting import ExportRequest


def merge(
    meta_model: MetaModel,
    base: Any,
    saved: LazyStateDict,
    request: ExportRequest,
    stack: contextlib.ExitStack,
) -> LazyStateDict:
    """Take the adapters out of `base`, and return its state dict with the active ones added in."""
    top: Any = meta_model.model
    active = top.active_adapters() if top is base else top.active_adapters
    config = top.peft_config[active[0]]
    kinds = {top.peft_config[name].peft_type.value for name in active}
    if kinds != {"LORA"} or is_quantized(base):
        raise UnsupportedStateError(
            "Only LoRA adapters of a model that is not quantized can be merged, and this has "
            f"{some(sorted(kinds))}. For a quantized one, leave out `model`: the adapters then go "
            "into the published weights. For other kinds, use PEFT's `merge_and_unload`."
        )
    shapes = folder_contents.shapes_of(meta_model)
    found = folder_contents.install(meta_model, saved)
    inactive = top.peft_config.keys() - set(active)
    unused = inactive | {"original_module"}  # That is a head which `modules_to_save` has replaced.
    needed = [name for name in found if unused.isdisjoint(name.split("."))]
    used = [name for name in found if inactive.isdisjoint(name.split("."))]
    if any(found[name].is_meta and name not in saved.not_dense for name in used):
        found |= _install_base(meta_model, saved, config, request, stack)
    folder_contents.require(needed, found, shapes, saved)
    if others := folder_contents.unexpected(found, saved):
        raise StateMismatchError(
            f"{saved.where} has {some(others)}, which the model lacks. Nothing was written. Pass "
            "a model that is built like the one that was saved."
        )

    _merge_children(base)
    vars(base).pop("peft_config", None)
    base._hf_peft_config_loaded = False
    state = base.state_dict(keep_vars=True)
    tied = base.all_tied_weights_keys.items()
    if not all(torch.equal(state[one], state[two]) for one, two in tied):
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    return saved.with_tensors({k: it for k, it in state.items() if isinstance(it, torch.Tensor)})


def _install_base(
    meta_model: MetaModel,
    saved: LazyStateDict,
    config: Any,
    request: ExportRequest,
    stack: contextlib.ExitStack,
) -> dict[str, torch.Tensor]:
    """Fill what the checkpoint lacks from the base model that the adapter names."""
    if not (name := config.base_model_name_or_path):
        raise StateMismatchError(
            f"{saved.where} holds only adapters, and does not name their base model. Nothing was "
            "written. Pass a `model` whose `base_model_name_or_path` names it."
        )
    plain, plain_base = meta_model_of(meta_model.model)
    initialising.strip_adapters(plain_base)
    files = hub.fetch(name, hub.resolve(name, config.revision), type(plain_base.config))
    base_folder = runs.locate(files.weights[0]).parent
    if not request.overwrite and overwriting.among([request.destination], [base_folder]):
        raise overwriting.refusal(f"{name} is the base model, which the adapters still need")
    report = loading.convert_into(
        plain_base, loading.open_files(name, files, request.ranks.deadline, stack)
    )
    plain_base.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)

    published = {(it.owner, it.attribute): it.value for it in plain.slots(plain_base)}
    installed = {}
    for slot in meta_model.slots(meta_model.model):
        value = published.get((slot.meta_owner, slot.attribute))
        if slot.is_persistent and slot.value.is_meta and value is not None and not value.is_meta:
            slot.put(value)
            installed[slot.name] = value
    if changed := saved.mismatched_base_weights(installed):
        raise StateMismatchError(
            f"{name} is not the base model that {saved.where} was trained on: it has other values "
            f"in {some(changed)}. Nothing was written. Pass a `model` whose "
            "`base_model_name_or_path` names the right one. PiSSA and OLoRA change the base, so "
            "merge those with PEFT's `merge_and_unload`."
        )
    return installed


def _merge_children(parent: nn.Module) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    child: Any
    for name, child in list(parent.named_children()):
        if isinstance(child, ModulesToSaveWrapper):
            copies = [
                it for key, it in child.modules_to_save.items() if key in child.active_adapters
            ]
            child = copies[0] if copies else child.original_module
        if isinstance(child, TrainableTokensWrapper):
            child = child.token_adapter
        if isinstance(child, BaseTunerLayer):
            child = _merged_layer(child)
        setattr(parent, name, child)
        _merge_children(child)


def _merged_layer(layer: Any) -> nn.Module:
    """The base layer with merged weights. Plain LoRA streams, and PEFT merges any other whole."""
    from peft.tuners import lora

    merged = MetaModel(layer.get_base_layer())
    is_plain = type(layer) is lora.Linear and not (
        layer.lora_variant or any(layer.lora_bias.values())
    )
    for slot in merged.slots(merged.model):
        value = slot.live
        if not is_plain:
            compute = functools.partial(_merge_with_peft, layer, slot.name)
            value = lazy_tensors.computed(value, compute) if slot.is_persistent else value
        elif slot.name == "weight":
            for name in (it for it in layer.active_adapters if it in layer.lora_A):
                up, down = layer.lora_B[name].weight, layer.lora_A[name].weight
                left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
                value = lazy_tensors.plus_product(value, left, right, layer.scaling[name])
        slot.put(value)
    return merged.model


def _merge_with_peft(layer: Any, name: str) -> torch.Tensor:
    """Read one layer into a copy of it, and return one of its base tensors after the merge."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    copy = MetaModel(layer)
    for slot in copy.slots(copy.model):
        slot.put(lazy_tensors.materialized(slot.live))
    real: Any = copy.model
    for inner in copy.model.modules():
        if isinstance(inner, BaseTunerLayer):
            inner.merge()
    tensor: torch.Tensor = real.get_base_layer().state_dict()[name]
    return tensor
