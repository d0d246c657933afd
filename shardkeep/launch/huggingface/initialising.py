"""Values for what no file holds: a new head, non-persistent buffers and new adapters.

The libraries' own initialisers run on the twin, where only the tensors in question have memory.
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
"""New tensors are made whole on the host, so many at a time."""
_UNSET = 0xA5
"""Each byte of a tensor before its initialiser runs. One that keeps them all has none."""


class Adapters(NamedTuple):
    """What PEFT has added to a model."""

    slots: list[Slot]
    resets: list[Callable[[], None]]
    """These initialise the `slots`."""
    copies: dict[Slot, Slot]
    """For each tensor of a module in `modules_to_save`, the one that it starts as a copy of."""


def take_out_adapters(twin: MetaModel, base: Any) -> Adapters:
    """Put the layers that PEFT has wrapped back in the twin, under their published names."""
    if "peft" not in sys.modules:
        return Adapters([], [], {})
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    everything = twin.slots(twin.model)
    resets: list[Callable[[], None]] = []
    copies: dict[Slot, Slot] = {}
    plain: set[nn.Module] = set()

    def inner(module: Any) -> Any:
        if isinstance(module, ModulesToSaveWrapper):
            for copy in module.modules_to_save.values():
                pairs = zip(twin.slots(copy), twin.slots(module.original_module), strict=True)
                copies.update(pairs)
            return inner(module.original_module)
        if isinstance(module, LoraLayer) and not module.lora_variant:
            ways = {name: base.peft_config[name].init_lora_weights for name in module.r}
            if all(way in (True, "gaussian") for way in ways.values()):
                resets.extend(
                    functools.partial(module.reset_lora_parameters, *it) for it in ways.items()
                )
                plain.update(
                    it
                    for name in module.adapter_layer_names
                    for it in getattr(module, name).modules()
                )
        layer: Any = module
        return inner(layer.base_layer) if isinstance(module, BaseTunerLayer) else module

    def strip(module: nn.Module) -> None:
        for name, child in list(module.named_children()):
            setattr(module, name, inner(child))
            strip(getattr(module, name))

    strip(base)
    settled = {*base.modules(), *(slot.twin_owner for slot in copies)}
    added = [slot for slot in everything if slot.twin_owner not in settled]
    if others := [slot.name for slot in added if slot.twin_owner not in plain]:
        raise UnsupportedStateError(
            f"Only plain LoRA adapters can be initialised here, and the model has {some(others, 2)}"
            ". Nothing was changed. Call `load_pretrained` first, and add the adapter afterwards."
        )
    return Adapters(added, resets, copies)


@contextlib.contextmanager
def drawing_from(state: bytes) -> Iterator[None]:
    """Draw what rank 0 draws. A rank whose generator was in another state gets that back."""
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
    """Fill the model's tensors for which the twin has nothing. The result is any warning."""
    values = {slot: slot.value for slot in tensors}
    groups: dict[torch.Tensor, list[Slot]] = {}
    for slot, value in values.items():
        if not isinstance(value, LazyTensor):
            groups.setdefault(value, []).append(slot)
    hollow = {slot: _hollow(value) for slot, value in values.items()}
    unset: list[Slot] = []
    for batch in _batches(list(groups.values())):
        for slot, value in hollow.items():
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
    if hopeless := [slot.name for slot in unset if slot.live.is_meta]:
        raise UnsupportedStateError(
            f"Nothing gives a value to {some(hopeless)}: the source lacks that, and the model's "
            "`_init_weights` does not set it. Set it there, or assign it before this call."
        )
    if not unset:
        return []
    return [
        f"Neither the source nor the model's `_init_weights` has {some(it.name for it in unset)}. "
        "That was left as it is, which after `to_empty` is garbage."
    ]


def _hollow(like: torch.Tensor) -> torch.Tensor:
    """transformers' initialisers pass over a tensor with this mark."""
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
    """Tied slots are a group. As in `from_pretrained`, the one that others are tied to decides."""
    leaders = [min(group, key=lambda it: it.name in base.all_tied_weights_keys) for group in batch]
    for slot in leaders:
        made = torch.empty(slot.value.shape, dtype=slot.value.dtype, device="cpu")
        made.view(-1).view(torch.uint8).fill_(_UNSET)
        slot.put(made)
    for module in base.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.device("cpu"), torch.no_grad():
        base.initialize_weights()
        for reset in adapters.resets:
            reset()
    return [slot.value.detach() for slot in leaders]


def _is_set(value: torch.Tensor) -> bool:
    if value.is_meta or not value.numel():
        return not value.is_meta
    return any(end != _UNSET for end in value.reshape(-1).view(torch.uint8).aminmax())
