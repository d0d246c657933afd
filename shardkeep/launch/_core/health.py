"""Finds the non-finite tensors of a live state, for an adapter that must know before it saves."""

from __future__ import annotations

from typing import Any

import torch

from shardkeep.common.torch_private import is_dtensor
from shardkeep.coordinator.divergence import DivergenceCheck
from shardkeep.formats import trees
from shardkeep.restoring import live_scan
from shardkeep.state.names import without_wrappers

__all__ = ["DivergenceCheck", "non_finite_paths"]

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def non_finite_paths(state: dict[Any, Any]) -> list[str]:
    """The parameters and optimizer state in this rank's shards that fail their check.

    It calls no `state_dict` and refuses nothing, so it suits a state that will be pickled.
    """
    suspects = _suspects(state, ())
    return live_scan.non_finite_paths(suspects, 1) if suspects else []


def _suspects(value: Any, above: tuple[int, ...]) -> Any:
    """The same tree with only the tensors that may not be finite, or None if there are none."""
    if isinstance(value, torch.Tensor):
        return _suspect_tensor(value, is_parameter=isinstance(value, torch.nn.Parameter))
    if id(value) in above:
        return None
    above = (*above, id(value))
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        value = value.module
    if isinstance(value, torch.nn.Module):
        # The prefix keeps a submodule that is called `module` from being taken for DDP's wrapper.
        value = {without_wrappers(f"_.{name}")[2:]: it for name, it in value.named_parameters()}
    elif isinstance(value, torch.optim.Optimizer):
        parameters = (it for group in value.param_groups for it in group["params"])
        value = {"state": [value.state.get(it) for it in parameters], "param_groups": None}
    children = {str(key): _suspects(it, above) for key, it in trees.children(value) or ()}
    # An optimizer's state is recognised by the `param_groups` beside it.
    kept = {key: it for key, it in children.items() if it is not None or key == "param_groups"}
    return kept if any(it is not None for it in kept.values()) else None


def _suspect_tensor(tensor: Any, *, is_parameter: bool) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    local: Any = (tensor.to_local() if is_dtensor(tensor) else tensor).detach()
    if hasattr(local, "__tensor_flatten__"):
        inner = {name: getattr(local, name) for name in local.__tensor_flatten__()[0]}
        parts = {k: _suspect_tensor(it, is_parameter=is_parameter) for k, it in inner.items()}
        return {name: it for name, it in parts.items() if it is not None} or None
    is_dense = type(local) is torch.Tensor and local.layout is torch.strided and not local.is_meta
    if not is_dense or not (local.is_floating_point() or local.is_complex()):
        return None
    # A finite sum clears a tensor on its own device, which spares the copy to the host.
    if local.dtype in _SUMMABLE and local.sum().isfinite():
        return None
    return torch.nn.Parameter(local, requires_grad=False) if is_parameter else local
