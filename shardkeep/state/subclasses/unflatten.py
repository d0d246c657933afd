"""Rebuilds a tensor subclass around memory that may be filled afterwards.

A class comes from the live state, or from those that the program has registered as safe with torch.
As under `weights_only`, its attributes are set and none of its own code runs.
"""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardkeep.common import boxes, tensor_bytes, torch_private
from shardkeep.common.placeholders import Coded, StoredTensor, Tagged
from shardkeep.common.schema import OWN_MEMORY, QUANTIZED, SPARSE, SUBCLASS
from shardkeep.state.problems import Unbuildable, blaming_host
from shardkeep.state.subclasses.flatten import INTEGERS, flatten, name_of, only_part
from shardkeep.state.values import containers

Make = Callable[[StoredTensor], torch.Tensor]


def unflatten(value: Any, make: Make, classes: Mapping[str, Any], device: torch.device) -> Any:
    """Rebuild a flattened subclass, or any attribute of one. `make` allocates a `StoredTensor`."""
    kind = type(value)

    def built(part: Any) -> Any:
        return unflatten(part, make, classes, device)

    def each(items: Any) -> dict[Any, Any]:
        return {built(key): built(item) for key, item in items}

    if kind is StoredTensor:
        return make(value)
    if kind in (list, tuple):
        return kind(each(enumerate(value)).values())
    if kind in (dict, OrderedDict):
        return kind(each(value.items()))
    if kind is Coded and value.tag == "named":
        return _found(classes, *value.fields)
    if kind is Coded and value.tag == "enum":
        name, member, module = value.fields
        found = _found(classes, name, module, enum.Enum)
        with blaming_host(f"the enum {name}", "Give it the member that was saved."):
            return found(member)
    if kind is not Tagged:
        return value
    parts = each(value.items())
    if value.tag == SUBCLASS:
        return _subclass(value, parts, classes, device)
    if value.tag == SPARSE:
        return _sparse(value.detail, parts, check=False)
    if value.tag == QUANTIZED:
        return _quantized(value.detail, parts)
    if value.tag == "namedtuple":
        return tuple.__new__(
            _found(classes, value.detail[0], value.detail[1], tuple), parts.values()
        )
    if value.tag != "dataclass":
        return containers.exact(value.tag, value.detail, list(parts.items()), classes)
    instance = object.__new__(_found(classes, value.detail[0], value.detail[1], object))
    vars(instance).update(parts)
    return instance


def _found(classes: Mapping[str, Any], name: str, module: str, base: Any = None) -> Any:
    found = containers.named(classes, name, lambda it: it.__module__ == module)
    if found is None or (base and not (isinstance(found, type) and issubclass(found, base))):
        raise Unbuildable(
            f"it needs {module}.{name}, and no class is imported by name",
            "Import it, and pass it to `torch.serialization.add_safe_globals`.",
        )
    return found


def _subclass(
    saved: Tagged, parts: dict[str, Any], classes: Mapping[str, Any], device: torch.device
) -> torch.Tensor:
    dtype, shape, name, module = saved.detail
    kind = _found(classes, name, module, torch.Tensor)
    if OWN_MEMORY in parts:
        tensor = parts.pop(OWN_MEMORY).as_subclass(kind)
    else:
        only = only_part(saved)
        strides = parts[only].stride() if only else boxes.strides_in((), shape)
        tensor = torch_private.wrapper(kind, shape, strides, tensor_bytes.dtype_of(dtype), device)
    for key, part in parts.items():
        object.__setattr__(tensor, key, part)
    return tensor


def _sparse(detail: tuple[Any, ...], parts: dict[str, Any], *, check: bool) -> torch.Tensor:
    _, shape, layout = detail
    indices, values = parts["indices"], parts["values"]
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            indices, values, shape, check_invariants=check, is_coalesced=parts["coalesced"]
        )
    if not isinstance(known := vars(torch).get(layout), torch.layout):
        raise ValueError(f"{layout!r} is not a layout")
    return torch.sparse_compressed_tensor(
        parts["compressed"], indices, values, shape, layout=known, check_invariants=check
    )


def _quantized(detail: tuple[Any, ...], parts: dict[str, Any]) -> torch.Tensor:
    dtype, integers = {name_of(it): it for it in INTEGERS}[detail[0]], parts["integers"]
    if integers.dtype != INTEGERS[dtype]:
        raise ValueError("a quantized tensor has integers of another dtype")
    if "axis" in parts:
        channels = (integers.shape[parts["axis"]],)
        if not parts["scale"].shape == parts["zero_point"].shape == channels:
            raise ValueError("a quantized tensor has not one scale for each channel")
    return torch_private.quantized(dtype, integers.device, parts)


def check(tensor: Any) -> None:
    """After the read, raise if a sparse tensor's indices would lead outside its memory."""
    if type(tensor) is torch.Tensor and tensor.layout is not torch.strided:
        parts = flatten(tensor, {})
        _sparse(parts.detail, parts, check=True)
