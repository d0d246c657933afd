"""Converts the pickled values of Python, NumPy and torch that our own format also holds.

Each function takes a `Pickled` and returns the fields that `docs/format-values.md` lists. For an
unknown form it raises one of `pickled.UNREADABLE`, and then only that value is refused.
"""

from __future__ import annotations

import datetime as dt
import math
import pathlib
import re
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardkeep.common.placeholders import Coded
from shardkeep.formats.unpickling import costs
from shardkeep.formats.unpickling.pickled import Pickled, require

_DTYPE = re.compile(r"[biufcSUVMm][0-9]{1,7}")
_MAX_FIELDS = 4096
_MAX_INT_BITS = 1 << 14
_FIELD_TYPES = {type(None), bool, int, float, str, bytes, tuple, list, dict, dt.timedelta}


def coded(tag: str, fields: Any) -> Coded:
    """A value with these fields. They must be few and plain, since a file may repeat the value."""
    level, count, size = [fields], 0, 0
    while level:
        count += len(level)
        size += sum(map(costs.text_size, level))
        inner = [it for it in level if type(it) in (tuple, list, dict)]
        require(count + sum(map(len, inner)) <= _MAX_FIELDS)
        require(all(type(it) in _FIELD_TYPES for it in level))
        require(all(it.bit_length() <= _MAX_INT_BITS for it in level if type(it) is int))
        level = [x for it in inner for x in ([*it, *it.values()] if type(it) is dict else it)]
    return Coded(tag, fields, size + 8 * count)


def _as_bytes(data: Any) -> bytes:
    """Python 2 had one type for bytes and text. What was valid UTF-8 has been read as text."""
    require(type(data) in (str, bytes, bytearray))
    return data.encode() if type(data) is str else bytes(data)


def _dtype(it: Pickled, levels: int = 3) -> np.dtype[Any]:
    require(it.name == "numpy.dtype" and _DTYPE.fullmatch(it.args[0]) and levels)
    code, (_, order, subarray, names, fields, size, *rest) = it.args[0], it.state
    require(order in ("<", ">", "|", "="))
    if subarray is not None:
        require(len(subarray[1]) <= 8 and set(map(type, subarray[1])) <= {int})
        return np.dtype((_dtype(subarray[0], levels - 1), subarray[1]))
    if names is not None:
        require(len(names) <= 64 // (4 - levels) ** 2 and set(map(type, names)) <= {str})
        formats = [_dtype(fields[name][0], levels - 1) for name in names]
        offsets = [int(fields[name][1]) for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code[0] in "Mm":
        unit, count = rest[2][1][:2]
        require(type(count) is int)
        code += "" if _as_bytes(unit) == b"generic" else f"[{count}{_as_bytes(unit).decode()}]"
    return np.dtype(code).newbyteorder(order)


def _array_of(data: Any, dtype: Pickled, shape: Any, *, fortran_order: bool) -> Any:
    require(len(shape) <= 32 and all(type(n) is int and n >= 0 for n in shape))
    require(math.prod(filter(None, shape)) <= len(data) + (1 << 20))
    array = np.frombuffer(_as_bytes(data), _dtype(dtype))
    return array.reshape(shape, order="F" if fortran_order else "C")


def array(it: Pickled) -> Any:
    if it.qualname == "_frombuffer":
        data, dtype, shape, order, *axes = it.args  # With "K", NumPy 2.3 adds a transposition.
        made = _array_of(data, dtype, shape, fortran_order=order == "F")
        if order != "K":
            return made
        require(len(axes[0]) == made.ndim and set(map(type, axes[0])) <= {int})
        return made.transpose(axes[0])
    require(it.args[0].name == "numpy.ndarray")
    *_, shape, dtype, fortran_order, data = it.state
    return _array_of(data, dtype, shape, fortran_order=fortran_order is True or fortran_order == 1)


def _scalar(it: Pickled) -> Coded:
    dtype, data = _dtype(it.args[0]), _as_bytes(it.args[1])
    require(len(data) == dtype.itemsize)
    return coded("scalar", (np.lib.format.dtype_to_descr(dtype), (), data))


def _timedelta(it: Pickled) -> dt.timedelta:
    require(it.name == "datetime.timedelta" and len(it.args) == 3)
    return dt.timedelta(*it.args)


def _zone(it: Pickled | None) -> Any:
    if it is None:
        return None
    if it.name == "datetime.timezone":
        zone = dt.timezone(_timedelta(it.args[0]), *it.args[1:])
        return zone.utcoffset(None), zone.tzname(None)
    maker = it.maker.args[0].name if it.maker else it.name.removesuffix("._unpickle")
    require(maker == "zoneinfo.ZoneInfo" and type(it.args[0]) is str)
    return it.args[0]


def _datetime_or_time(it: Pickled) -> Coded:
    value = {"datetime": dt.datetime, "time": dt.time}[it.qualname](_as_bytes(it.args[0]))
    zone = _zone(it.args[1] if len(it.args) > 1 else None)
    return coded(it.qualname, (value.isoformat(), value.fold, zone))


def _path(tag: str, kind: type[pathlib.PurePath]) -> Callable[[Pickled], Coded]:
    return lambda it: coded(tag, str(kind(*coded(tag, it.args).fields)))


def _fraction(it: Pickled) -> Coded:
    numbers = it.args
    if len(numbers) == 1:  # Before Python 3.11 it was pickled as text.
        numbers = (*map(int, it.args[0][:4000].split("/")), 1)[:2]
    return coded("Fraction", numbers)


def _generator_state(state: Any, levels: int = 2) -> Any:
    if type(state) is dict and levels and len(state) < 16:
        return {key: _generator_state(it, levels - 1) for key, it in state.items()}
    if isinstance(state, Pickled):
        require((numbers := array(state)).size <= _MAX_FIELDS)
        return numbers.tolist()
    return state


def _seed_integers(seed: Any) -> Any:
    """An int or a list of ints, where the pickle may have NumPy's types."""
    if type(seed) in (list, tuple):
        require(len(seed) <= _MAX_FIELDS)
        return [_integer(it) for it in seed]
    return _generator_state(_integer(seed), levels=0)


def _integer(value: Any) -> Any:
    if isinstance(value, Pickled) and value.qualname == "scalar":
        return _array_of(value.args[1], value.args[0], (), fortran_order=False).tolist()
    return value


def _numpy_generator(it: Pickled) -> Coded:
    """NumPy 2 pickles the bit generator as an argument, with its seed sequence beside its state."""
    state = it.state or it.args[0].state
    state, seed = state if type(state) is tuple else (state, None)
    fields = _generator_state(state)
    if it.qualname != "__generator_ctor":
        return coded("numpy.RandomState", fields)
    if isinstance(seed, Pickled) and seed.qualname == "__pyx_unpickle_SeedSequence":
        entropy, children, _, pool_size, spawn_key = seed.state or seed.args[2]
        fields["seed_seq"] = {
            "entropy": _seed_integers(entropy),
            "spawn_key": _seed_integers(spawn_key),
            "pool_size": pool_size,
            "n_children_spawned": children,
        }
    return coded("numpy.Generator", fields)


def _constant(it: Pickled) -> Coded:
    return coded("constant", it.args[0].removeprefix("torch."))


def _text(it: Pickled) -> str:
    require(len(it.args) == 1 and type(it.args[0]) is str)
    return it.args[0]


VALUES: dict[str, Callable[[Pickled], Any]] = {
    "builtins.range": lambda it: coded("range", it.args),
    "builtins.xrange": lambda it: coded("range", it.args),
    "builtins.slice": lambda it: coded("slice", it.args),
    "_io.BytesIO": lambda it: coded("BytesIO", it.state[:2]),
    "datetime.date": lambda it: coded("date", dt.date(_as_bytes(it.args[0])).isoformat()),  # type: ignore[arg-type,call-arg]
    "datetime.datetime": _datetime_or_time,
    "datetime.time": _datetime_or_time,
    "datetime.timedelta": lambda it: coded("timedelta", it.args),
    "decimal.Decimal": lambda it: coded("Decimal", _text(it)),
    "fractions.Fraction": _fraction,
    "uuid.UUID": lambda it: coded("UUID", str(uuid.UUID(int=it.state["int"]))),
    "pathlib.PosixPath": _path("Path", pathlib.PurePosixPath),
    "pathlib.WindowsPath": _path("PureWindowsPath", pathlib.PureWindowsPath),
    "pathlib.PurePosixPath": _path("PurePosixPath", pathlib.PurePosixPath),
    "pathlib.PureWindowsPath": _path("PureWindowsPath", pathlib.PureWindowsPath),
    "random.Random": lambda it: coded("Random", it.state),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.multiarray._reconstruct": array,
    "numpy.core.numeric._frombuffer": array,
    "numpy.random._pickle.__generator_ctor": _numpy_generator,
    "numpy.random._pickle.__randomstate_ctor": _numpy_generator,
    "torch.serialization._get_layout": _constant,
    "torch.torch_version.TorchVersion": _text,
}
CONSTANTS = {
    f"torch.{name}": Coded("constant", name)
    for name, it in vars(torch).items()
    if isinstance(it, torch.qscheme)
}
