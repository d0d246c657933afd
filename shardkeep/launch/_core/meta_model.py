"""A copy of a model on the meta device, with no wrapper and no sharding.

A library's own code can run on that meta model and change it freely, with no memory and no
collective.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from shardkeep.common import torch_private
from shardkeep.errors import UsageError


class Slot(NamedTuple):
    """One parameter or buffer of one module, in the live model and in the meta model."""

    name: str
    owner: nn.Module
    meta_owner: nn.Module
    attribute: str
    is_persistent: bool

    @property
    def live(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.owner, self.attribute)
        return tensor

    @property
    def value(self) -> torch.Tensor:
        """The meta model's tensor."""
        tensor: torch.Tensor = getattr(self.meta_owner, self.attribute)
        return tensor

    def put(self, value: torch.Tensor) -> None:
        if self.attribute in torch_private.own_parameters(self.meta_owner):
            value = value if isinstance(value, nn.Parameter) else nn.Parameter(value, False)
        setattr(self.meta_owner, self.attribute, value)


class MetaModel:
    """Builds the meta model, `model`, which has the tied weights of the original."""

    def __init__(self, original: nn.Module) -> None:
        if not isinstance(original, nn.Module):
            raise UsageError(f"Expected a model, not {type(original).__name__}.")
        if any(map(torch_private.is_fsdp1, original.modules())):
            raise UsageError(
                "FSDP1 has flattened this model's parameters. Pass one that it has not wrapped, "
                "or shard it with `fully_shard`."
            )
        tensors = (*original.parameters(), *original.buffers())
        on_meta = {id(tensor): _on_meta(tensor) for tensor in tensors}
        copy = torch_private.copy_modules(original, lambda tensor: on_meta[id(tensor)])
        self.originals = dict(zip(copy.modules(), original.modules(), strict=True))
        """For each module of the meta model, the corresponding live one."""
        for module in self.originals:
            if torch_private.is_a(module, "torch.distributed.fsdp", "FSDPModule"):
                object.__setattr__(module, "__class__", type(module).__bases__[-1])
            children = torch_private.children(module)
            children.update({k: _unwrapped(it) for k, it in children.items() if it is not None})
        self.model = _unwrapped(copy)

    def slots(self, module: nn.Module) -> list[Slot]:
        """The slots of a module of the meta model and its descendants, named relative to that
        module.
        """
        found = []
        for prefix, inner in module.named_modules(remove_duplicate=False):
            unsaved = torch_private.non_persistent_buffers(inner)
            held = torch_private.own_parameters(inner) | torch_private.own_buffers(inner) | unsaved
            found += [
                Slot(
                    f"{prefix}.{it}".lstrip("."),
                    self.originals[inner],
                    inner,
                    it,
                    it not in unsaved,
                )
                for it, tensor in held.items()
                if tensor is not None
            ]
        return found


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta")  # type: ignore[call-arg]
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, False) if torch_private.is_parameter(tensor) else empty


def _unwrapped(module: nn.Module) -> nn.Module:
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in torch_private.children(module).items():
        if name in torch_private.WRAPPER_ATTRIBUTES or (is_parallel and name == "module"):
            return _unwrapped(child)
    return module
