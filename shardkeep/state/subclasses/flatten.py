"""Flattens a tensor subclass into inner tensors and plain values. Nothing is copied.

A subclass is stored as `torch.save` stores it: its class by name, and its attributes. So one form
serves a restore, an export and another tool's file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
from collections import OrderedDict
from typing import Any

import torch

from shardkeep.common import torch_private
from shardkeep.common.placeholders import Coded, StoredTensor, Tagged
from shardkeep.common.schema import MAX_DEPTH, OWN_MEMORY, QUANTIZED, SPARSE, SUBCLASS, Shape
from shardkeep.state.problems import Refusal
from shardkeep.state.values import containers, encoding
from shardkeep.state.values.containers import Classes

INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_SCALARS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)


def local(tensor: Any) -> Any:
    return torch_private.local_tensor(tensor) if torch_private.is_dtensor(tensor) else tensor


def is_subclass(value: Any) -> bool:
    """Whether `flatten` can take this tensor, or the local tensor of this DTensor."""
    tensor = local(value)
    if not isinstance(tensor, torch.Tensor) or torch_private.is_sharded_tensor(tensor):
        return False
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return False
    if torch_private.overrides_dispatch(kind):
        return hasattr(kind, "__tensor_flatten__") and not tensor.is_nested
    if tensor.layout in (torch.sparse_coo, *BY_ROWS, *_BY_COLUMNS) or tensor.dtype in INTEGERS:
        return True
    return kind is not torch.Tensor and torch.nn.Parameter not in kind.__mro__


def name_of(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def shape_of(subclass: Tagged | StoredTensor) -> Shape:
    """The shape of a flattened subclass, whose `detail` begins with its dtype and its shape."""
    return subclass.detail[1] if isinstance(subclass, Tagged) else subclass.shape


def flatten(tensor: torch.Tensor, classes: Classes) -> Tagged:
    """The tensor's inner tensors and attributes. A placeholder names each class that they need."""
    kind, detail = type(tensor), (name_of(tensor.dtype), tuple(tensor.shape))
    if torch_private.overrides_dispatch(kind):
        return Tagged(SUBCLASS, (*detail, *_named(kind, classes)), _wrapped(tensor, classes))
    if tensor.is_quantized:
        return Tagged(QUANTIZED, detail, _quantized(tensor))
    if tensor.layout is not torch.strided:
        return Tagged(SPARSE, (*detail, name_of(tensor.layout)), _sparse(tensor.detach()))
    parts = {key: symbolic(it, classes) for key, it in torch_private.attributes(tensor).items()}
    memory = tensor.as_subclass(torch.Tensor).detach()
    return Tagged(SUBCLASS, (*detail, *_named(kind, classes)), {OWN_MEMORY: memory, **parts})


def _named(kind: Any, classes: Classes) -> tuple[str, str]:
    return containers.remember(kind, classes), kind.__module__


def _wrapped(tensor: Any, classes: Classes) -> dict[str, Any]:
    """The attributes of a wrapper subclass, as a state dict would hold them.

    A state dict has the detached parameter, which may have dropped what it only caches.
    """
    try:
        seen = tensor.detach() if torch_private.is_parameter(tensor) else tensor
    except Exception:  # A subclass need not support `detach`.
        seen = tensor
    seen = seen if type(seen) is type(tensor) else tensor
    parts = {key: symbolic(it, classes) for key, it in torch_private.attributes(seen).items()}
    return parts | {name: getattr(tensor, name) for name in seen.__tensor_flatten__()[0]}


def _quantized(tensor: torch.Tensor) -> dict[str, Any]:
    integers = torch.empty(0, dtype=INTEGERS[tensor.dtype], device=tensor.device)
    integers.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.qscheme() == torch.per_tensor_affine:
        scale, zero_point = tensor.q_scale(), tensor.q_zero_point()
        return {"integers": integers, "scale": scale, "zero_point": zero_point}
    return {
        "integers": integers,
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _sparse(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.layout is torch.sparse_coo:
        indices, values = torch_private.coordinates(tensor)
        return {"indices": indices, "values": values, "coalesced": tensor.is_coalesced()}
    if tensor.layout in BY_ROWS:
        compressed, indices = tensor.crow_indices(), tensor.col_indices()
    else:
        compressed, indices = tensor.ccol_indices(), tensor.row_indices()
    return {"compressed": compressed, "indices": indices, "values": tensor.values()}


def symbolic(value: Any, classes: Classes, depth: int = 0) -> Any:
    """The attribute, with a placeholder that gives the module and name of each class in it.

    An export can then write it without having those classes.
    """
    kind = type(value)
    if depth > MAX_DEPTH // 2:
        raise Refusal("a tensor with an attribute that contains itself", "Break the cycle.")

    def each(items: Any) -> list[tuple[Any, Any]]:
        return [(_key(key, classes), symbolic(item, classes, depth + 1)) for key, item in items]

    if kind in (list, tuple):
        return kind(item for _, item in each(enumerate(value)))
    if kind in (dict, OrderedDict):
        return kind(each(value.items()))
    if isinstance(value, enum.Enum):
        name, module = _named(kind, classes)
        return Coded("enum", (name, value.value, module))
    if isinstance(value, type) or inspect.isfunction(value):
        return Coded("named", _named(value, classes))
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return Tagged("namedtuple", _named(kind, classes), each(enumerate(value)))
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        return Tagged("dataclass", _named(kind, classes), each(vars(value).items()))
    return value if kind in _SCALARS else _without_classes(value)


def _key(key: Any, classes: Classes) -> Any:
    if isinstance(key, enum.Enum):
        return symbolic(key, classes)
    return key if type(key) in _SCALARS else _without_classes(key)


def _without_classes(value: Any) -> Any:
    """The value, unless it needs a class.

    Without its module's name, that could not be found again.
    """
    needed: Classes = {}
    if not isinstance(value, torch.Tensor):
        containers.split(value, needed)
        # `capture` reports a `Refusal`, with the path.
        with contextlib.suppress(encoding.NotPlain, Refusal):
            encoding.dumps(value, needed)
    if names := containers.needed_names(needed):
        raise Refusal(
            f"a tensor with an attribute that needs {names[0]} in a {type(value).__name__}",
            "Keep that in a plain dict, list or tuple.",
        )
    return value


def is_tensor(part: Any) -> bool:
    return isinstance(part, torch.Tensor | StoredTensor) or (
        isinstance(part, Tagged) and part.tag in (SUBCLASS, SPARSE, QUANTIZED)
    )


def only_part(subclass: Tagged | StoredTensor) -> str | None:
    """If the subclass wraps just one dense tensor of its own shape and dtype, that attribute's
    name.
    """
    if not isinstance(subclass, Tagged) or subclass.tag != SUBCLASS:
        return None
    names = [name for name, part in subclass.items() if is_tensor(part)]
    part = subclass[names[0]] if len(names) == 1 else None
    if not isinstance(part, torch.Tensor | StoredTensor) or is_subclass(part):
        return None
    here = str(part.dtype).removeprefix("torch."), tuple(part.shape)
    return names[0] if here == subclass.detail[:2] else None


def resized(subclass: Tagged, shape: Shape, parts: dict[str, Any]) -> Tagged:
    """A copy with another shape and these inner tensors. An attribute equal to its size follows."""
    old = torch.Size(shape_of(subclass))
    items = {
        name: torch.Size(shape) if type(part) is torch.Size and part == old else part
        for name, part in subclass.items()
    }
    return Tagged(SUBCLASS, (subclass.detail[0], shape, *subclass.detail[2:]), items | parts)
