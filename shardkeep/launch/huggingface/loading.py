"""`load_pretrained`: a published model's weights into one that may be sharded, or on `meta`.

transformers loads lazy tensors into a meta model, which settles every name, conversion and tie.
Each rank then reads its own boxes of what the meta model was given.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from shardkeep import Checkpoint
from shardkeep.common.deadline import Deadline
from shardkeep.errors import StateMismatchError, UnsupportedStateError, UsageError, some
from shardkeep.launch._core import Channel, Round, collective, weights
from shardkeep.launch._core.weights import LazyTensor, Slot, Targets
from shardkeep.launch.huggingface import hub, initialising
from shardkeep.launch.huggingface.initialising import Adapters
from shardkeep.launch.huggingface.meta_models import (
    configs_in,
    has_default_generation_config,
    is_quantized,
    meta_model_of,
    without_progress_bars,
)

_UNCHANGED = "Nothing was changed."
_RESOLVE = Round[None, tuple[hub.ResolvedSource, bytes]]("pretrained")
"""Rank 0 answers with the source's revision, and the generator state for new weights."""


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What one rank will do. Making it changes nothing in the model."""

    base: Any
    """The transformers model on `meta`. What it has not been given is still on `meta`."""
    live: Any
    adapters: Adapters
    tensors: dict[Slot, torch.Tensor]
    """The tensor that each of the model's slots is to have: its own, unless a tie changes."""
    warnings: list[str]


def load_pretrained(source: str | os.PathLike[str] | Checkpoint, model: nn.Module) -> None:
    """Give a model the weights that `from_pretrained` would. Every rank calls it.

    Each rank reads only its own part. The model keeps its dtypes and its training mode. Tensors
    on `meta` get memory, non-persistent buffers are computed, and a weight that the source lacks
    is initialised, alike on all ranks and with a warning.

    Args:
        source: A model's name on the hub, a folder or its fsspec URL, or a file of weights.
        model: A transformers model, which may be wrapped, sharded, on `meta`, or have new LoRA
            adapters.

    Raises:
        CheckpointNotFoundError: There is no such folder or model, or it has no weights.
        StateMismatchError: The weights do not fit the model.
        UnsupportedStateError: The source or the model is quantized, or nothing can give a value
            to one of the model's tensors.
        CheckpointError: Any other that `shardkeep.restore` raises.
    """
    with collective.call() as channel, weights.ordinary_tensors(), contextlib.ExitStack() as stack:
        with channel.round(_RESOLVE) as resolving:
            name = _name_of(source)
            if resolving.gather(None):
                with collective.in_progress(channel.deadline):
                    revision = hub.resolve(name)
                resolving.broadcast((revision, torch.get_rng_state().numpy().tobytes()))
        revision, seed = resolving.answer

        with channel.all_or_none("check"):
            plan, files = _open_and_plan(name, revision, model, channel, stack)
            named = {tensor: slot.name for slot, tensor in plan.tensors.items()}
            targets = Targets(named, channel.size)

        with channel.all_or_none("read"):
            with collective.in_progress(channel.deadline), initialising.using_rng_state(seed):
                unset = initialising.initialise(plan.base, plan.adapters, plan.tensors, targets)
            targets.fill({it: slot.value for slot, it in plan.tensors.items() if _is_loaded(slot)})
            plan.warnings.extend(unset)

        with channel.all_or_none("apply"):
            _apply(plan, files, targets, name)
        collective.announce(channel, plan.warnings)


def _open_and_plan(
    name: str,
    revision: hub.ResolvedSource,
    model: nn.Module,
    channel: Channel,
    stack: contextlib.ExitStack,
) -> tuple[_Plan, hub.Files]:
    """Fetch and open the source's files, and match them against the model."""
    meta_model, base = meta_model_of(model, to_load=True)
    with collective.in_progress(channel.deadline):
        files = hub.fetch(name, revision, type(base.config))
    if is_quantized(base):
        raise _quantized_error("The model")
    return _plan(meta_model, base, open_files(name, files, channel.deadline, stack), name), files


def open_files(
    name: str, files: hub.Files, deadline: Deadline, stack: contextlib.ExitStack
) -> dict[str, torch.Tensor]:
    """The lazy tensors of a published model, under the names that its files have."""
    if files.config.get("quantization_config"):
        raise _quantized_error(name)
    stored: dict[str, torch.Tensor] = {}
    for path in files.weights:
        stored |= weights.open_weights(path, deadline, stack).tensors
    return stored


def convert_into(base: Any, stored: dict[str, torch.Tensor]) -> Any:
    """Have transformers rename and convert lazy tensors into a meta model. Returns its report."""
    conversions: Any = get_model_conversion_mapping(base)
    config = LoadStateDictConfig(weight_mapping=conversions)
    with without_progress_bars():
        return convert_and_load_state_dict_in_model(base, stored, config)[0]


def _quantized_error(what: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{what} is quantized, and only its quantizer can load it. {_UNCHANGED} "
        "Use `from_pretrained`."
    )


def _name_of(source: Any) -> str:
    path = source.path if isinstance(source, Checkpoint) else source
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a model's name or a folder, not {type(source).__name__}.")
    return os.fspath(path)


def _is_loaded(slot: Slot) -> bool:
    return isinstance(slot.value, LazyTensor)


def _plan(
    meta_model: weights.MetaModel, base: Any, stored: dict[str, torch.Tensor], name: str
) -> _Plan:
    adapters = initialising.unwrap_adapters(meta_model, base)
    slots = meta_model.slots(base)
    report = convert_into(base, stored)
    new_head = _check(report, base, slots, stored, name)
    base.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    base._adjust_missing_and_unexpected_keys(report)
    tensors, warnings = _ties(base, slots, name)
    new = [it.name for it in slots if it.name in report.missing_keys and not _is_loaded(it)]
    if new:
        warnings.append(f"{name} lacks {some(new, 10)}. That was newly initialised: train it.")
    if new_head:
        warnings.append(
            f"{name} has {some(new_head, 10)} in another shape. That was newly initialised: "
            "train it."
        )
    if report.unexpected_keys:
        warnings.append(
            f"{name} has {some(sorted(report.unexpected_keys))}, which the model lacks. That was "
            "not loaded."
        )
    if trained := [it.name for it in adapters.slots if not it.live.is_meta]:
        warnings.append(f"The adapters were initialised again, as in {some(trained, 2)}.")
    tensors |= {slot: slot.live for slot in adapters.slots}
    for slot, original in adapters.copies.items():
        slot.put(original.value)
        tensors[slot] = slot.live
    return _Plan(base, meta_model.originals[base], adapters, tensors, warnings)


def _check(report: Any, base: Any, slots: list[Slot], stored: Any, name: str) -> list[str]:
    """Raise unless the source is of this model. The result names a head of another size."""
    if report.conversion_errors:
        key, trace = next(iter(report.conversion_errors.items()))
        raise StateMismatchError(
            f"transformers cannot make {key} from the weights of {name}. {_UNCHANGED}\n{trace}"
        )
    body = "" if base.base_model is base else f"{base.base_model_prefix}."
    mismatched = sorted(report.mismatched_keys)
    if wrong := [it for it in mismatched if it[0].startswith(body)]:
        key, theirs, ours = wrong[0]
        more = (
            f" (and {len(wrong) - 1} more: {some(it[0] for it in wrong[1:])})" if wrong[1:] else ""
        )
        raise StateMismatchError(
            f"{key} has shape {tuple(theirs)} in {name} but {tuple(ours)} here{more}. "
            f"{_UNCHANGED} Build the model from that one's config, and resize it afterwards."
        )
    if not any(_is_loaded(it) for it in slots if it.name.startswith(body)):
        raise StateMismatchError(
            f"{name} has none of the weights of this {type(base).__name__}. It has "
            f"{some(stored, 3)}, and the model {some((it.name for it in slots), 3)}. {_UNCHANGED}"
        )
    return [key for key, _, _ in mismatched]


def _ties(base: Any, slots: list[Slot], name: str) -> tuple[dict[Slot, torch.Tensor], list[str]]:
    """Tie the model as transformers has tied the meta model, as far as its sharding allows."""
    tensors: dict[Slot, torch.Tensor] = {}
    first: dict[torch.Tensor, Slot] = {}
    for slot in sorted(slots, key=lambda it: not _is_loaded(it)):
        other = first.setdefault(slot.live, slot)
        tensors[slot] = slot.live
        if not _is_loaded(slot):
            slot.put(other.value)
        elif slot.value is other.value or torch.equal(slot.value, other.value):
            pass
        elif isinstance(slot.live, DTensor):
            raise StateMismatchError(
                f"{slot.name} and {other.name} differ in {name}, but are one sharded tensor here. "
                f"{_UNCHANGED} Give {slot.name} a parameter of its own before you shard the model."
            )
        else:
            tensors[slot] = copy.deepcopy(slot.live)
    by_name = {slot.name: slot for slot in slots}
    apart = []
    for pair in base.all_tied_weights_keys.items():
        slot, other = (by_name[it] for it in pair)
        mine, theirs = tensors[slot], tensors[other]
        if any(isinstance(it, DTensor) for it in (mine, theirs)) or mine.device != theirs.device:
            apart += [] if mine is theirs else [f"{slot.name} to {other.name}"]
        else:
            tensors[slot] = theirs
    warning = (
        f"The config ties {some(apart)}, but they were sharded or placed apart. Both were loaded, "
        "and training will not keep them equal. Tie them first, and shard them in one group."
    )
    return tensors, [warning] if apart else []


def _apply(plan: _Plan, files: hub.Files, targets: Targets, name: str) -> None:
    """Besides the tensors, leave what `from_pretrained` leaves for later calls to find."""
    targets.commit()
    for slot, tensor in plan.tensors.items():
        if tensor is not slot.live:
            setattr(slot.owner, slot.attribute, tensor)
        vars(tensor)["_is_hf_initialized"] = True
    live = plan.live
    live._weight_conversions = plan.base._weight_conversions
    live.all_tied_weights_keys = plan.base.all_tied_weights_keys
    live.name_or_path = live.config.name_or_path = name
    if files.generation_config and live.can_generate() and has_default_generation_config(live):
        live.generation_config = type(live.generation_config).from_dict(files.generation_config)
    for config in configs_in(live.config):
        config.dtype = live.dtype
