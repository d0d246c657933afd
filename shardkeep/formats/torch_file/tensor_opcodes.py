"""Describes how `torch.save` pickles sparse, quantized and subclassed tensors.

Each description is a tree of the steps below, which the writer turns into opcodes. No class is
needed for that, so such a tensor can be exported without the library that defines it.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from shardkeep.common import boxes, tensor_bytes
from shardkeep.common.placeholders import Coded, StoredTensor, Tagged
from shardkeep.common.schema import OWN_MEMORY, QUANTIZED, SPARSE, SUBCLASS
from shardkeep.errors import UnsupportedStateError


class Global(NamedTuple):
    """A reference to a class or a function."""

    name: str
    module: str


class Call(NamedTuple):
    function: Global
    args: tuple[Any, ...]


class Instance(NamedTuple):
    """An object that is made by `__new__`, and then given its state."""

    kind: Global
    args: tuple[Any, ...]
    state: dict[str, Any]


class StorageOf(NamedTuple):
    """The persistent id of a tensor's storage."""

    tensor: StoredTensor
    dtype: str
    """The dtype that the storage declares, which may be a quantized one."""


class Rebuilt(NamedTuple):
    """The function that rebuilds a dense tensor, or with `gives_args` the arguments for that."""

    tensor: StoredTensor
    gives_args: bool


def checked(named: Global) -> Global:
    if not all(part.isidentifier() for part in f"{named.module}.{named.name}".split(".")):
        raise UnsupportedStateError(
            f"A tensor needs the class {named.module}.{named.name}, which no pickle can name. "
            "Define it at the top of a module, or leave that entry out with `only=`."
        )
    return named


def _utility(name: str, *args: Any) -> Call:
    return Call(Global(name, "torch._utils"), args)


def _layout(name: str) -> Call:
    return Call(Global("_get_layout", "torch.serialization"), (f"torch.{name}",))


def reduced(value: Tagged | Coded) -> Global | Call | Instance:
    """The step that rebuilds such a tensor, or an object among its attributes."""
    if isinstance(value, Coded):
        if value.tag == "named":
            return Global(*value.fields)
        if value.tag == "enum":
            name, member, module = value.fields
            return Call(Global(name, module), (member,))
    elif value.tag in _WRITERS_BY_TAG:
        return _WRITERS_BY_TAG[value.tag](value)
    elif value.tag == "namedtuple":
        return Instance(Global(*value.detail), tuple(value.values()), {})
    elif value.tag == "dataclass":
        return Instance(Global(*value.detail), (), dict(value))
    raise TypeError(f"a tensor has an attribute of the kind {value.tag}")


def _subclass(value: Tagged) -> Call:
    dtype, shape, *named = value.detail
    kind, state = Global(*named), dict(value)
    how: tuple[Any, Any]
    if memory := state.pop(OWN_MEMORY, None):
        how = Rebuilt(memory, False), Rebuilt(memory, True)
    else:
        placed = boxes.strides_in((), shape), 0, _layout("strided"), torch.device("cpu"), False
        how = _utility(
            "_rebuild_wrapper_subclass", kind, tensor_bytes.dtype_of(dtype), shape, *placed
        )
    return Call(Global("_rebuild_from_type_v2", "torch._tensor"), (how[0], kind, how[1], state))


def _sparse(value: Tagged) -> Call:
    _, shape, layout = value.detail
    data = value["indices"], value["values"], torch.Size(shape)
    whole = (*data, value["coalesced"]) if layout == "sparse_coo" else (value["compressed"], *data)
    return _utility("_rebuild_sparse_tensor", _layout(layout), whole)


def _quantized(value: Tagged) -> Call:
    (dtype, shape), integers = value.detail, value["integers"]
    scheme = Global(f"per_{'channel' if 'axis' in value else 'tensor'}_affine", "torch")
    settings = (scheme, *(value[it] for it in ("scale", "zero_point", "axis") if it in value))
    view = StorageOf(integers, dtype), 0, shape, boxes.strides_in(integers.order, shape)
    return _utility("_rebuild_qtensor", *view, settings, False, OrderedDict())


_WRITERS_BY_TAG = {SUBCLASS: _subclass, SPARSE: _sparse, QUANTIZED: _quantized}
