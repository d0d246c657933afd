"""The types that are stored as a tag and some simpler values, such as dates and generators."""

from __future__ import annotations

import datetime as dt
import functools
import io
import pathlib
import random
import re
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from shardkeep.common.lazy import devices, torch
from shardkeep.common.placeholders import Coded
from shardkeep.common.schema import ITEM_SIZES
from shardkeep.errors import StateMismatchError
from shardkeep.state.problems import Refusal, Unbuildable, blaming_host

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MAX_SEED_WORDS = 1 << 12
"""Seeding takes time that is quadratic in this number, which NumPy sets to 4 by default."""
_CONSTANTS = ("layout", "memory_format", "qscheme")
_AS_SAVED = "Use the version of {} that saved it, on the same kind of host."


def _zone_fields(zone: dt.tzinfo | None) -> Any:
    if zone is None:
        return None
    if type(zone) is zoneinfo.ZoneInfo and zone.key:
        return zone.key
    if type(zone) is dt.timezone:
        return zone.utcoffset(None), zone.tzname(None)
    raise Refusal(
        f"a time in a zone of type {type_name(zone)}", "Use `zoneinfo` or `datetime.timezone`."
    )


def _moment_fields(value: Any) -> Any:
    return value.replace(tzinfo=None).isoformat(), value.fold, _zone_fields(value.tzinfo)


def _moment(kind: Any) -> Callable[[Any], Any]:
    def build(fields: Any) -> Any:
        text, fold, zone = fields
        if isinstance(zone, str):
            with blaming_host(
                f"the time zone {zone!r}", "Install it, as with `pip install tzdata`."
            ):
                zone = zoneinfo.ZoneInfo(zone)
        elif zone is not None:
            unnamed = dt.timezone(zone[0])
            zone = unnamed if unnamed.tzname(None) == zone[1] else dt.timezone(*zone)
        return kind.fromisoformat(text).replace(fold=fold, tzinfo=zone)

    return build


def _array_fields(array: Any) -> Any:
    if array.dtype.hasobject or array.dtype.kind == "T":
        raise Refusal("a NumPy array of objects", "Store it as a list.")
    return np.lib.format.dtype_to_descr(array.dtype), array.shape, array.tobytes()


def _array(fields: Any) -> Any:
    description, shape, data = fields
    if type(description) not in (str, list):
        raise ValueError("an array has no dtype")
    with blaming_host(f"NumPy's dtype {description!r}", _AS_SAVED.format("NumPy")):
        dtype = np.lib.format.descr_to_dtype(description)
    if not dtype.itemsize:  # Only the empty string has no size.
        return np.zeros((), dtype).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _plain_array(array: Any) -> Any:
    if array.dtype.name in ITEM_SIZES:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    lists = array.astype(str) if array.dtype.kind in "Mmfc" else array
    return _plain_items(lists.tolist())


def _plain_items(item: Any) -> Any:
    """What `tolist` gave, as an export holds it. A structured array gives dates and arrays too."""
    if type(item) in (list, tuple):
        return type(item)(map(_plain_items, item))
    coded = fields_of(item)
    return CODECS[coded[0]].plain(coded[1]) if coded else item


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _torch_generator(fields: Any) -> torch.Generator:
    device, state = fields
    device = _torch_device(device).type  # This rank may be on another device than at the save.
    with blaming_host(f"a generator on {device}", _AS_SAVED.format("torch")):
        if devices.is_available(device):
            return torch.Generator(device).set_state(_byte_tensor(state))
    problem = f"it has a generator on {device}, and there is none"
    raise Unbuildable(problem, "Use a host with such a device.", StateMismatchError)


def _torch_device(name: str) -> torch.device:
    if type(name) is not str:
        raise ValueError("a device has no name")
    with blaming_host(f"the device {name!r}", "Import the package that adds that device to torch."):
        return torch.device(name)


def _python_generator(state: Any) -> random.Random:
    generator = random.Random(0)
    version, _, _ = state
    with blaming_host(f"a generator of version {version}", _AS_SAVED.format("Python")):
        generator.setstate(state)
    return generator


def _numpy_state(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _numpy_state(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class _UnsavedSeed(np.random.SeedSequence):
    """The seed of a generator that was stored without one, as all were before 0.3."""


def _numpy_generator_fields(generator: np.random.Generator) -> Any:
    """`spawn` derives its children from the seed sequence, which `state` leaves out."""
    fields = _numpy_state(generator.bit_generator.state)
    seed = getattr(generator.bit_generator, "seed_seq", None)  # It came with `spawn`, in 1.25.
    if isinstance(seed, np.random.SeedSequence) and seed.pool_size <= _MAX_SEED_WORDS:
        fields["seed_seq"] = {key: _integers(value) for key, value in seed.state.items()}
    return fields


def _integers(seed: Any) -> Any:
    """A seed may be any nested sequence of Python's or NumPy's integers."""
    if isinstance(seed, np.ndarray | np.generic):
        return seed.tolist()
    return seed if isinstance(seed, int | str) else [*map(_integers, seed)]


def _numpy_bits(state: Any) -> Any:
    name = state["bit_generator"]
    seed = state.get("seed_seq")
    if seed and seed["pool_size"] > _MAX_SEED_WORDS:
        raise ValueError("a generator's seed is too large")
    with blaming_host(f"NumPy's generator {name}", _AS_SAVED.format("NumPy")):
        kind = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(name)])
        bits = kind(np.random.SeedSequence(**seed) if seed else _UnsavedSeed(0))
        bits.state = state
    return bits


def _random_state(state: Any) -> Any:
    generator = np.random.RandomState(_numpy_bits(state))
    generator.set_state(state)
    return generator


def _torch_dtype(name: str) -> torch.dtype:
    import torch  # `vars` needs the module itself. Its `__getattr__` would import what is named.

    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        if not re.fullmatch(r"[a-z]+[0-9]\w*", name):  # Every dtype is named like `float8_e5m2`.
            raise ValueError(f"{name!r} is not a dtype")
        raise Unbuildable(f"torch has no dtype {name!r}", _AS_SAVED.format("torch"))
    return dtype


def _torch_constant(name: str) -> Any:
    import torch

    if type(name) is not str:
        raise ValueError("a constant has no name")
    if _tags().get(type(constant := vars(torch).get(name))) != "constant":
        raise Unbuildable(f"torch has no constant {name!r}", _AS_SAVED.format("torch"))
    return constant


def _buffer_fields(buffer: io.BytesIO) -> Any:
    if buffer.closed:
        raise Refusal("a BytesIO that is closed", "Store the bytes that it had.")
    return buffer.getvalue(), buffer.tell()


def _buffer(fields: Any) -> io.BytesIO:
    buffer = io.BytesIO(fields[0])
    buffer.seek(fields[1])
    return buffer


def _same(value: Any) -> Any:
    return value


class _Codec(NamedTuple):
    types: tuple[type | str, ...]
    """One of torch's is given by its name, so that this table needs no import of torch."""
    fields: Callable[[Any], Any]
    """The value as simpler plain values."""
    build: Callable[[Any], Any]
    plain: Callable[[Any], Any] = _same
    """From the fields to what an export holds."""


def _text(*types: type) -> _Codec:
    return _Codec(types, str, lambda text: types[0](str(text)))


def _exported_as_is(
    kind: type | str, fields: Callable[[Any], Any], build: Callable[[Any], Any]
) -> _Codec:
    return _Codec((kind,), fields, build, build)


CODECS = {
    "complex": _exported_as_is(complex, lambda z: (z.real, z.imag), lambda f: complex(*f)),
    "bytearray": _exported_as_is(bytearray, bytes, lambda data: bytearray(memoryview(data))),
    "dtype": _exported_as_is("dtype", lambda t: str(t).removeprefix("torch."), _torch_dtype),
    "device": _exported_as_is("device", str, _torch_device),
    "Size": _exported_as_is("Size", tuple, lambda sizes: torch.Size(sizes)),
    "range": _Codec((range,), lambda r: (r.start, r.stop, r.step), lambda f: range(*f)),
    "slice": _Codec((slice,), lambda s: (s.start, s.stop, s.step), lambda f: slice(*f)),
    "constant": _Codec(_CONSTANTS, lambda c: str(c).removeprefix("torch."), _torch_constant),
    "BytesIO": _Codec((io.BytesIO,), _buffer_fields, _buffer, lambda f: f[0]),
    "Path": _text(pathlib.Path, pathlib.PosixPath, pathlib.WindowsPath),
    "PurePosixPath": _text(pathlib.PurePosixPath),
    "PureWindowsPath": _text(pathlib.PureWindowsPath),
    "Decimal": _text(Decimal),
    "UUID": _text(UUID),
    "Fraction": _Codec((Fraction,), Fraction.as_integer_ratio, lambda f: Fraction(f[0], f[1])),
    "date": _Codec((dt.date,), dt.date.isoformat, dt.date.fromisoformat),
    **{
        kind.__name__: _Codec(
            (kind,),
            _moment_fields,
            _moment(kind),
            lambda f, k=kind: _moment(k)(f).isoformat(),  # type: ignore[misc]
        )
        for kind in (dt.datetime, dt.time)
    },
    "timedelta": _Codec(
        (dt.timedelta,),
        lambda t: (t.days, t.seconds, t.microseconds),
        lambda f: dt.timedelta(*f),
        lambda f: dt.timedelta(*f).total_seconds(),
    ),
    "ndarray": _Codec((np.ndarray,), _array_fields, _array, lambda f: _plain_array(_array(f))),
    "scalar": _Codec(
        tuple(set(np.sctypeDict.values()) - {np.object_}),
        lambda x: _array_fields(np.asarray(x)),
        lambda f: _array(f)[()],
        lambda f: a.item() if (a := _array(f)).dtype.name in ITEM_SIZES else _plain_array(a),
    ),
    "Generator": _Codec(
        ("Generator",),
        lambda g: (str(g.device), g.get_state().numpy().tobytes()),
        _torch_generator,
        lambda f: _byte_tensor(f[1]),
    ),
    "Random": _Codec((random.Random,), random.Random.getstate, _python_generator),
    "numpy.Generator": _Codec(
        (np.random.Generator,),
        _numpy_generator_fields,
        lambda state: np.random.Generator(_numpy_bits(state)),
    ),
    "numpy.RandomState": _Codec(
        (np.random.RandomState,), lambda g: _numpy_state(g.get_state(legacy=False)), _random_state
    ),
}


@functools.cache
def _tags() -> dict[type, str]:
    pairs = ((kind, tag) for tag, codec in CODECS.items() for kind in codec.types)
    return {getattr(torch, kind) if isinstance(kind, str) else kind: tag for kind, tag in pairs}


def type_name(value: Any) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def fields_of(value: Any) -> tuple[str, Any] | None:
    """The tag and the simpler values that stand for this one, if its type has a codec."""
    if type(value) is Coded:
        return value.tag, value.fields
    tag = _tags().get(type(value))
    return (tag, CODECS[tag].fields(value)) if tag else None
