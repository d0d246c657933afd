"""Works out the files that `save_pretrained` would write, by running it on lazy tensors."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
)

from shardkeep.errors import StateMismatchError, UnsupportedStateError, UsageError, some
from shardkeep.launch._core.model_folder import MODEL, FolderContents
from shardkeep.launch._core.weights import LazyStateDict, MetaModel, Tensors
from shardkeep.launch.huggingface.meta_models import (
    base_of,
    configs_in,
    has_adapters,
    is_peft_model,
    is_quantized,
    without_progress_bars,
)


def of(meta_model: MetaModel, base: Any, saved: LazyStateDict) -> FolderContents:
    """The folder of a meta model that had these weights. Of one with adapters, only those."""
    if has_adapters(meta_model.model):
        return _adapters(meta_model, saved)
    return _whole_model(meta_model, base, saved)


def files_written_by(write: Callable[[str], object]) -> dict[str, bytes]:
    """Small files by name, of a function that can write them only to a local folder."""
    with tempfile.TemporaryDirectory(prefix="shardkeep-") as scratch:
        write(scratch)
        files = [it for it in Path(scratch).rglob("*") if it.suffix != ".safetensors"]
        return {it.relative_to(scratch).as_posix(): it.read_bytes() for it in files if it.is_file()}


def _ties(meta_model: MetaModel) -> dict[str, int]:
    """Map each name in the state dict to an id, which tied names have in common."""
    ties = {name: id(it) for name, it in meta_model.model.state_dict(keep_vars=True).items()}
    # `to_empty` unties a model, but its config still says what is tied.
    declared = vars(meta_model.model).get("all_tied_weights_keys", {}).items()
    return ties | {name: ties[first] for name, first in declared if first in ties}


def install(meta_model: MetaModel, saved: LazyStateDict) -> Tensors:
    """Put the checkpoint's lazy tensors into the meta model, and return its state dict.

    A tensor that the checkpoint lacks stays on `meta`.
    """
    ties = _ties(meta_model)
    state: Tensors = meta_model.model.state_dict(keep_vars=True)
    state = {name: it for name, it in state.items() if isinstance(it, torch.Tensor)}
    by_tie = {ties[name]: saved.tensors[name] for name in state if name in saved.tensors}
    found = {k: saved.tensors.get(k, by_tie.get(ties[k], it)) for k, it in state.items()}
    for slot in meta_model.slots(meta_model.model):
        if slot.name in found:
            slot.put(found[slot.name])
    return found


def require(
    names: Collection[str], found: Tensors, shapes: dict[str, torch.Size], saved: LazyStateDict
) -> None:
    """Refuse a missing or misshapen weight, which `from_pretrained` would initialise at random."""
    saved.require_dense(names)
    if absent := [name for name in names if found[name].is_meta]:
        others = [name for name in saved.tensors if name not in found]
        instead = f" It has {some(others, 3)}, which the model lacks." if others else ""
        raise StateMismatchError(
            f"{saved.where} lacks {some(absent)}.{instead} Nothing was written. Pass a model that "
            "is built like the one that was saved, with its adapters if it had any, and name "
            "its entry with `only=`."
        )
    if mismatched := [name for name in names if found[name].shape != shapes[name]]:
        more = (
            f" (and {len(mismatched) - 1} more: {some(mismatched[1:])})" if mismatched[1:] else ""
        )
        raise StateMismatchError(
            f"{mismatched[0]} has shape {tuple(found[mismatched[0]].shape)} in {saved.where} but "
            f"{tuple(shapes[mismatched[0]])} in the model{more}. Nothing was written. Build the "
            "model from the config that was trained."
        )


def unexpected(found: Tensors, saved: LazyStateDict) -> list[str]:
    """The saved tensors that the model lacks, except a weight's quantization scales."""
    others = (name for name in saved.tensors if name not in found)
    return [name for name in others if found.keys().isdisjoint(_prefixes(name))]


def _warning_of_unexpected(found: Tensors, saved: LazyStateDict) -> list[str]:
    if not (others := unexpected(found, saved)):
        return []
    return [f"{saved.where} has {some(others)}, which the model lacks. That is left out."]


def _prefixes(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


def shapes_of(meta_model: MetaModel) -> dict[str, torch.Size]:
    return {
        name: it.shape for name, it in meta_model.model.state_dict().items() if torch.is_tensor(it)
    }


def _whole_model(meta_model: MetaModel, base: Any, saved: LazyStateDict) -> FolderContents:
    if is_quantized(base):
        raise UnsupportedStateError(
            "The model is quantized, and only its quantizer knows how to store it. Restore the "
            "checkpoint into it, and call its `save_pretrained`."
        )
    shapes, ties = shapes_of(meta_model), _ties(meta_model)
    found = install(meta_model, saved)
    state = {name: it for name, it in found.items() if name not in base._keys_to_ignore_on_save}
    require(state, found, shapes, saved)
    state = revert_weight_conversion(base, _without_ties(state, ties, base))
    small = files_written_by(lambda path: _write_configs(base, path))
    return FolderContents(saved, {MODEL: state}, small, _warning_of_unexpected(found, saved))


def _without_ties(state: Tensors, ties: dict[str, int], base: Any) -> Tensors:
    """Drop the duplicates of tied weights, as `save_pretrained` does.

    transformers detects ties by shared memory, so it is given a small placeholder for each weight.
    Weights that the model ties are kept apart if they differ in the checkpoint.
    """
    first: dict[int, str] = {}
    tokens: Tensors = {}
    for name, tensor in state.items():
        other = first.setdefault(ties[name], name)
        is_tied = other != name and torch.equal(tensor, state[other])
        tokens[name] = tokens[other] if is_tied else torch.empty(1, device="cpu")
    try:
        return {name: state[name] for name in remove_tied_weights_from_state_dict(tokens, base)}
    except RuntimeError:  # The class does not declare this tie, so every name must be stored.
        return state


def _write_configs(base: Any, path: str) -> None:
    """Let `save_pretrained` write the configs and a custom model's code, on any rank."""
    for config in configs_in(base.config):
        config.dtype = config.dtype and base.dtype
    base.should_save_on_this_rank = lambda is_main_process: True
    with without_progress_bars():
        base.save_pretrained(path, state_dict={})


def _adapters(meta_model: MetaModel, saved: LazyStateDict) -> FolderContents:
    """A `PeftModel` writes all its adapters. After `add_adapter`, a model writes the active one."""
    from peft import get_peft_model_state_dict

    top: Any = meta_model.model
    shapes, found = shapes_of(meta_model), install(meta_model, saved)
    is_wrapped = is_peft_model(top)
    active = top.active_adapters if is_wrapped else top.active_adapters()
    if not is_wrapped and len(active) > 1:
        raise UsageError(f"The model has the active adapters {some(active)}. Call `set_adapter`.")
    for adapter, tokens in vars(top).get("prompt_tokens", {}).items():  # They may be on `meta`.
        top.prompt_tokens[adapter] = torch.arange(len(tokens), device="cpu")
        top.prompt_encoder[adapter].eval()  # PEFT runs it, and its dropout must draw nothing.
    prefix = "" if is_wrapped else "base_model.model."
    files: dict[str, Tensors] = {}
    subfolders: dict[str, str] = {}
    warnings = _warning_of_unexpected(found, saved)
    for adapter in top.peft_config if is_wrapped else active:
        own = _weights_of(top, adapter, found)
        if adapter not in active and all(found[name].is_meta for name in own):
            warnings.append(
                f"{saved.where} has nothing of the adapter {adapter!r}, so that is left out."
            )
            continue
        require(own, found, shapes, saved)
        subfolders[adapter] = f"{adapter}/" if is_wrapped and adapter != "default" else ""
        state = get_peft_model_state_dict(top, dict(found), adapter)
        if frozen := [name for name, it in state.items() if it.is_meta]:
            warnings.append(
                f"PEFT would store {some(frozen)} with the adapter, but {saved.where} lacks that, "
                "so the base model's will be used. If you changed it, save the whole model."
            )
        files[subfolders[adapter] + ADAPTER_SAFE_WEIGHTS_NAME] = {
            prefix + name: it for name, it in state.items() if not it.is_meta
        }
    if lost := _trained_outside_adapters(meta_model, found, files, saved):
        warnings.append(
            f"The model also trains {some(lost)}, which an adapter does not hold. That is left "
            "out. Name such modules in `modules_to_save`, or export with `merge=True`."
        )
    small = files_written_by(lambda path: _write_adapter_configs(top, subfolders, path))
    return FolderContents(saved, files, small, warnings)


def _trained_outside_adapters(
    meta_model: MetaModel, found: Tensors, files: dict[str, Tensors], saved: LazyStateDict
) -> list[str]:
    top: Any = meta_model.model
    written = {id(it) for tensors in files.values() for it in tensors.values()}
    trained = [
        it.name for it in meta_model.slots(top) if it.live.requires_grad and it.name in found
    ]
    others = [name for name in trained if top.peft_config.keys().isdisjoint(name.split("."))]
    return [it for it in others if it in saved.tensors and id(found[it]) not in written]


def _weights_of(top: Any, adapter: str, found: Tensors) -> list[str]:
    """Return the names in the model's state dict of the tensors that make up an adapter."""
    from peft import get_peft_model_state_dict

    prompt = [name for name in found if name.startswith(f"prompt_encoder.{adapter}.")]
    if any(found[name].is_meta for name in prompt):
        return prompt
    state = get_peft_model_state_dict(top, dict(found), adapter, save_embedding_layers=False)
    taken = set(map(id, state.values()))
    # A tensor that PEFT computes, as when AdaLoRA drops ranks, can be traced only by its name.
    if {id(it) for it in state.values() if it.is_meta} - set(map(id, found.values())):
        return [name for name in found if adapter in name.split(".")]
    own = [name for name, it in found.items() if id(it) in taken]
    # With `bias="all"`, PEFT also takes the frozen bias of a module that it has replaced.
    return prompt + [name for name in own if "original_module" not in name.split(".")]


def _write_adapter_configs(top: Any, subfolders: dict[str, str], path: str) -> None:
    base = base_of(top)
    if base is not top:
        top.create_or_update_model_card(path)
    elif base.can_generate():
        base.generation_config.save_pretrained(path)
    for adapter, subfolder in subfolders.items():
        config, kind = top.peft_config[adapter], None
        if base is not top:
            config.inference_mode = True
            if config.task_type is None:  # `AutoPeftModel` then has no other way to find the class.
                kind = {"base_model_class": type(base).__name__, "parent_library": base.__module__}
        config.save_pretrained(os.path.join(path, subfolder), auto_mapping_dict=kind)
