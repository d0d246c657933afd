"""The names that the unpickler resolves: dense tensors, and Python's basic values and containers.

A function on the allow-list maps to a stand-in defined here, which takes the budget and then the
pickle's arguments. Any other name becomes a `Pickled`, which `objects` converts to data if it can.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep.common.placeholders import Refused
from shardkeep.common.schema import ITEM_SIZES
from shardkeep.formats import limits
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import costs
from shardkeep.formats.unpickling.pickled import Made, Pickled

STORAGE_CLASSES = {
    "float64": "DoubleStorage", "float32": "FloatStorage", "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage", "int64": "LongStorage", "int32": "IntStorage",
    "int16": "ShortStorage", "int8": "CharStorage", "uint8": "ByteStorage", "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage", "complex128": "ComplexDoubleStorage",
}  # fmt: skip
"""The storage class for each dtype. Newer dtypes have none, and use untyped storage."""

QUANTIZED_CLASSES = {
    "qint8": "QInt8Storage", "quint8": "QUInt8Storage", "qint32": "QInt32Storage",
    "quint4x2": "QUInt4x2Storage", "quint2x4": "QUInt2x4Storage",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Storage:
    """A storage as a pickle refers to it. `key` names its data in the file."""

    key: str
    dtype: str
    count: int
    quantized: str | None = None
    """The quantized dtype, if `dtype` is that of its integers."""
    offset: int = 0
    """Added to each tensor's offset. Before torch 0.4, a storage could be a part of another."""

    @property
    def nbytes(self) -> int:
        return self.count * ITEM_SIZES[self.dtype]


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as a pickle describes it. It lies inside its storage; counts are in elements."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def view(budget: Budget, args: Any, *, dtype: Any = None, has_lazy_bits: bool = False) -> Any:
    """A `View`, or a `Refused`, from the storage, offset, shape and strides that begin `args`."""
    storage, offset, shape, strides = args[:4]
    if unknown := next((x for x in (storage, dtype) if isinstance(x, Pickled)), None):
        return Refused(unknown.name)
    if has_lazy_bits:
        return Refused("a conjugated or negated view")
    if not isinstance(dtype, torch.dtype | None):
        raise ValueError("a tensor has an unknown dtype")
    name = storage.dtype if dtype is None else str(dtype).removeprefix("torch.")
    if name not in ITEM_SIZES:
        raise ValueError("a tensor has an unknown dtype")
    offset = budget.counts([offset])[0] + storage.offset
    made = View(storage, name, offset, budget.shape(shape), budget.counts(strides))
    last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if 0 not in shape and (last + 1) * ITEM_SIZES[name] > storage.nbytes:
        raise ValueError("a tensor lies outside its storage")
    return made


def _tensor_v2(budget: Budget, *args: Any) -> Any:
    return view(budget, args, has_lazy_bits=any(args[6:]))


def _tensor_v3(budget: Budget, *args: Any) -> Any:
    return view(budget, args, dtype=args[6], has_lazy_bits=any(args[7:]))


def tensor_with_attributes(call: Any, rebuild: Any, kind: Any, args: Any, state: Any) -> Any:
    """This stand-in calls another one, so in place of a budget it takes the unpickler's `call`."""
    if rebuild is tensor_with_attributes:
        raise ValueError("a tensor is rebuilt in an unknown way")
    if not isinstance(kind, Pickled):
        raise ValueError("a tensor is of an unknown class")
    if kind.name == "torch.Tensor":
        return call(rebuild, args)
    made = kind.applied(Made.TENSOR, (call(rebuild, args),))
    made.state = state
    return made


def parameter_with_attributes(budget: Budget, data: Any, *_: Any) -> Any:
    return data


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    if encoding not in ("latin1", "latin-1") or type(data) not in (str, bytes):
        raise ValueError("bytes are pickled in an unknown way")
    return data.encode("latin1") if isinstance(data, str) else data


def _of_scalars(make: Callable[..., Any]) -> Callable[..., Any]:
    """The stand-in for a function that takes only scalars, and may copy or scan them."""

    def stand_in(budget: Budget, *args: Any) -> Any:
        if not all(type(arg) in (str, bytes, int, float) for arg in args):
            raise ValueError("a plain value is pickled in an unknown way")
        budget.spend(limits.TEXT, sum(map(costs.text_size, args)))
        return make(*args)

    return stand_in


QUANTIZED_INTEGERS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
_STORAGE_DTYPES = {f"torch.{kind}": dtype for dtype, kind in STORAGE_CLASSES.items()}
ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.complex": _of_scalars(complex),
    "builtins.bytes": _of_scalars(_bytes),
    "builtins.bytearray": _of_scalars(lambda *args: bytearray(_bytes(*args))),
    "_codecs.encode": _of_scalars(_bytes),
    "torch.Size": lambda budget, sizes: torch.Size(budget.counts(sizes)),
    "torch.device": _of_scalars(torch.device),
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda budget, data, *_: data,
    "torch._utils._rebuild_parameter_with_state": parameter_with_attributes,
    "torch._tensor._rebuild_from_type_v2": tensor_with_attributes,
    "torch.storage.UntypedStorage": "uint8",
    **_STORAGE_DTYPES,
    **{f"torch.{QUANTIZED_CLASSES[dtype]}": dtype for dtype in QUANTIZED_INTEGERS},
    **{f"torch.{name}": getattr(torch, name) for name in QUANTIZED_CLASSES},
    **{name.replace(".", ".cuda."): dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{f"torch.{name}": getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)},
}
