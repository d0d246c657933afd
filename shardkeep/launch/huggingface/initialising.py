"""Initialises the tensors that no file holds: a new head, non-persistent buffers, new adapters.

The libraries' own initialisers run on the meta model, in which only those tensors get memory.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from shardkeep.errors import UnsupportedStateError, some
from shardkeep.launch._core.weights import LazyTensor, MetaModel, Slot, Targets

BATCH_BYTES = 128 << 20
"""New tensors are initialised unsharded on the host, in batches of about this many bytes."""
_UNSET = 0xA5
"""The byte that fills a new tensor. If all of them are left, no initialiser has set the tensor."""


class Adapters(NamedTuple):
    """What PEFT has added to a model."""

    slots: list[Slot]
    resets: list[Callable[[], None]]
    """The functions that initialise the `slots`."""
    copies: dict[Slot, Slot]
    """For each tensor of a module in `modules_to_save`, the one that it starts as a copy of."""


def unwrap_adapters(meta_model: MetaModel, base: Any) -> Adapters:
    """Remove PEFT's wrappers from the meta model, so that its layers have their published names."""
    if "peft" not in sys.modules:
        return Adapters([], [], {})
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    everything = meta_model.slots(meta_model.model)
    resets: list[Callable[[], None]] = []
    copies: dict[Slot, Slot] = {}
    plain: set[nn.Module] = set()

    for module in base.modules():
        if isinstance(module, ModulesToSaveWrapper):
            originals = meta_model.slots(module.original_module)
            for copy in module.modules_to_save.values():
                copies.update(zip(meta_model.slots(copy), originals, strict=True))
        elif isinstance(module, LoraLayer) and not module.lora_variant:
            methods = {name: base.peft_config[name].init_lora_weights for name in module.r}
            if all(method in (True, "gaussian") for method in methods.values()):
                resets.extend(
                    functools.partial(module.reset_lora_parameters, *it) for it in methods.items()
                )
                plain.update(
                    it
                    for name in module.adapter_layer_names
                    for it in getattr(module, name).modules()
                )

    strip_adapters(base)
    known = {*base.modules(), *(slot.meta_owner for slot in copies)}
    added = [slot for slot in everything if slot.meta_owner not in known]
    if others := [slot.name for slot in added if slot.meta_owner not in plain]:
        raise UnsupportedStateError(
            f"Only plain LoRA adapters can be initialised here, and the model has {some(others, 2)}"
            ". Nothing was changed. Call `load_pretrained` first, and add the adapter afterwards."
        )
    return Adapters(added, resets, copies)


def strip_adapters(parent: nn.Module) -> None:
    """Replace each of PEFT's wrappers with the layer that the base model had."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    child: Any
    for name, child in list(parent.named_children()):
        while isinstance(child, AuxiliaryTrainingWrapper | BaseTunerLayer):
            is_layer = isinstance(child, BaseTunerLayer)
            child = getattr(child, "base_layer" if is_layer else "original_module")
        setattr(parent, name, child)
        strip_adapters(child)


@contextlib.contextmanager
def using_rng_state(state: bytes) -> Iterator[None]:
    """Use rank 0's random state. A rank that had a different one gets it back afterwards."""
    own, shared = torch.get_rng_state(), torch.frombuffer(bytearray(state), dtype=torch.uint8)
    torch.set_rng_state(shared)
    try:
        yield
    finally:
        if not torch.equal(own, shared):
            torch.set_rng_state(own)


def initialise(
    base: Any, adapters: Adapters, tensors: dict[Slot, torch.Tensor], targets: Targets
) -> list[str]:
    """Initialise the tensors for which nothing was loaded, and return any warning."""
    values = {slot: slot.value for slot in tensors}
    groups: dict[torch.Tensor, list[Slot]] = {}
    for slot, value in values.items():
        if not isinstance(value, LazyTensor):
            groups.setdefault(value, []).append(slot)
    placeholders = {slot: _placeholder(value) for slot, value in values.items()}
    unset: list[Slot] = []
    for batch in _batches(list(groups.values())):
        for slot, value in placeholders.items():
            slot.put(value)
        made = _run_initialisers(base, adapters, batch)
        for group, value in zip(batch, made, strict=True):
            if _is_set(value):
                targets.fill({tensors[slot]: value for slot in group})
            else:
                unset += group
        del made, value
    for slot, value in values.items():
        slot.put(value)
    if on_meta := [slot.name for slot in unset if slot.live.is_meta]:
        raise UnsupportedStateError(
            f"Nothing gives a value to {some(on_meta)}: the source lacks that, and the model's "
            "`_init_weights` does not set it. Set it there, or assign it before this call."
        )
    if not unset:
        return []
    return [
        f"Neither the source nor the model's `_init_weights` has {some(it.name for it in unset)}. "
        "That was left as it is, which after `to_empty` is garbage."
    ]


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor with the attribute that makes transformers' initialisers skip it."""
    made = nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device="meta"), False)
    made = made if isinstance(like, nn.Parameter) else made.detach()  # type: ignore[assignment]
    vars(made)["_is_hf_initialized"] = True
    return made


def _batches(groups: list[list[Slot]]) -> list[list[list[Slot]]]:
    batches: list[list[list[Slot]]] = []
    size = 0
    for group in groups:
        nbytes = group[0].value.nbytes
        if not batches or size + nbytes > BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(group)
        size += nbytes
    return batches


def _run_initialisers(base: Any, adapters: Adapters, batch: list[list[Slot]]) -> list[torch.Tensor]:
    """Return one value for each group of tied slots.

    As in `from_pretrained`, it comes from the initialiser of the slot that the others are tied to.
    """
    primaries = [
        min(group, key=lambda it: it.name in base.all_tied_weights_keys) for group in batch
    ]
    for slot in primaries:
        made = torch.empty(slot.value.shape, dtype=slot.value.dtype, device="cpu")
        made.view(-1).view(torch.uint8).fill_(_UNSET)
        slot.put(made)
    for module in base.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.device("cpu"), torch.no_grad():
        base.initialize_weights()
        for reset in adapters.resets:
            reset()
    return [slot.value.detach() for slot in primaries]


def _is_set(value: torch.Tensor) -> bool:
    if value.is_meta or not value.numel():
        return not value.is_meta
    return any(end != _UNSET for end in value.reshape(-1).view(torch.uint8).aminmax())
