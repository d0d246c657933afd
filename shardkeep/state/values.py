"""Plain values to and from msgpack, with their types. Decoding imports and calls nothing by name.

None, bool, 64-bit int, float, str and bytes stand for themselves. Anything else is an array that
begins with a tag.
"""

from __future__ import annotations

import datetime as dt
import enum
import pathlib
import random
import zoneinfo
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch
from torch.torch_version import TorchVersion

from shardkeep import devices
from shardkeep.errors import CorruptCheckpointError, StateMismatchError
from shardkeep.records import pack, unpack
from shardkeep.schema import ITEM_SIZES, MAX_DEPTH, Key, Stored
from shardkeep.state import containers
from shardkeep.state.containers import Classes
from shardkeep.state.markers import PerRank, Sharded, Stages

_THEMSELVES = {type(None), bool, float, str, bytes}
_MOST_INT_BITS = 2039  # `weights_only` reads ints of up to 255 bytes.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

Newer = dict[int, tuple[Any, set[str]]]
"""By `id`, each decoded dataclass whose class has gained fields since the save, with those."""


class NotPlain(Exception):
    """The value holds a tensor, or an object with state of its own."""


class Refusal(Exception):
    """Something cannot be stored. Each container adds its key as this passes through it."""

    def __init__(self, what: str, remedy: str) -> None:
        self.what = what
        self.remedy = remedy
        self.keys: list[Any] = []


def is_stateful(value: Any) -> bool:
    return (
        not isinstance(value, type)
        and callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
    )


def is_numeric_array(value: Any) -> bool:
    """Whether it is a NumPy array that can be stored as a tensor."""
    return type(value) is np.ndarray and value.dtype.isnative and value.dtype.name in ITEM_SIZES


def _zone_fields(zone: dt.tzinfo | None) -> Any:
    if zone is None:
        return None
    if type(zone) is zoneinfo.ZoneInfo and zone.key:
        return zone.key
    if type(zone) is dt.timezone:
        return zone.utcoffset(None), zone.tzname(None)
    raise Refusal(
        f"a time in a zone of type {_name(zone)}", "Use `zoneinfo` or `datetime.timezone`."
    )


def _moment_fields(value: Any) -> Any:
    return value.replace(tzinfo=None).isoformat(), value.fold, _zone_fields(value.tzinfo)


def _moment(kind: Any) -> Callable[[Any], Any]:
    def build(fields: Any) -> Any:
        text, fold, zone = fields
        if isinstance(zone, str):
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
    dtype = np.lib.format.descr_to_dtype(description)
    if not dtype.itemsize:  # Only the empty string has no size.
        return np.zeros((), dtype).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _plain_array(array: Any) -> Any:
    if array.dtype.name in ITEM_SIZES:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    lists = array.astype(str) if array.dtype.kind in "Mmfc" else array
    return loads(dumps(lists.tolist(), {}), Decoder())


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _torch_generator(fields: Any) -> torch.Generator:
    device, state = fields
    device = torch.device(device).type  # This rank may have another device than it had then.
    if not devices.is_available(device):
        raise StateMismatchError(f"The checkpoint has a generator on {device}, and there is none.")
    return torch.Generator(device).set_state(_byte_tensor(state))


def _python_generator(state: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _numpy_state(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _numpy_state(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _numpy_bits(state: Any) -> Any:
    bits = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])])(0)
    bits.state = state
    return bits


def _random_state(state: Any) -> Any:
    generator = np.random.RandomState(_numpy_bits(state))
    generator.set_state(state)
    return generator


def _torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _same(value: Any) -> Any:
    return value


class _Codec(NamedTuple):
    types: tuple[type, ...]
    fields: Callable[[Any], Any]
    """The value as simpler plain values."""
    build: Callable[[Any], Any]
    plain: Callable[[Any], Any] = _same
    """From the fields to what an export holds."""


def _text(*types: type) -> _Codec:
    return _Codec(types, str, lambda text: types[0](str(text)))


def _exported_as_is(
    kind: type, fields: Callable[[Any], Any], build: Callable[[Any], Any]
) -> _Codec:
    return _Codec((kind,), fields, build, build)


_CODECS = {
    "complex": _exported_as_is(complex, lambda z: (z.real, z.imag), lambda f: complex(*f)),
    "bytearray": _exported_as_is(bytearray, bytes, lambda data: bytearray(memoryview(data))),
    "dtype": _exported_as_is(torch.dtype, lambda t: str(t).removeprefix("torch."), _torch_dtype),
    "device": _exported_as_is(torch.device, str, torch.device),
    "Size": _exported_as_is(torch.Size, tuple, torch.Size),
    "range": _Codec((range,), lambda r: (r.start, r.stop, r.step), lambda f: range(*f)),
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
        (torch.Generator,),
        lambda g: (str(g.device), g.get_state().numpy().tobytes()),
        _torch_generator,
        lambda f: _byte_tensor(f[1]),
    ),
    "Random": _Codec((random.Random,), random.Random.getstate, _python_generator),
    "numpy.Generator": _Codec(
        (np.random.Generator,),
        lambda g: _numpy_state(g.bit_generator.state),
        lambda state: np.random.Generator(_numpy_bits(state)),
    ),
    "numpy.RandomState": _Codec(
        (np.random.RandomState,), lambda g: _numpy_state(g.get_state(legacy=False)), _random_state
    ),
}
_TAGS = {kind: tag for tag, codec in _CODECS.items() for kind in codec.types}

RESEEDERS: dict[type, Callable[[Any, Any], object]] = {
    torch.Generator: lambda live, saved: live.set_state(saved.get_state()),
    random.Random: lambda live, saved: live.setstate(saved.getstate()),
    np.random.RandomState: lambda live, saved: live.set_state(saved.get_state(legacy=False)),
    np.random.Generator: lambda live, saved: setattr(
        live.bit_generator, "state", saved.bit_generator.state
    ),
}
"""A generator is restored in place, because whatever draws from it holds the object."""


def _name(value: Any) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def descend(value: Any, above: list[int]) -> None:
    """Note that a walk enters a container, or refuse to."""
    if id(value) in above:
        raise Refusal(f"a {_name(value)} that contains itself", "Break the cycle.")
    if len(above) >= MAX_DEPTH:
        raise Refusal(f"a {_name(value)} nested more than {MAX_DEPTH} deep", "Flatten it.")
    above.append(id(value))


def _encode(value: Any, classes: Classes, above: list[int]) -> Any:
    kind = type(value)
    if kind in _THEMSELVES or (kind is int and -(1 << 63) <= value < 1 << 64):
        return value
    if kind is int:
        return "int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if isinstance(value, enum.Enum):
        return "enum", containers.remember(kind, classes), _encode(value.value, classes, above)
    if isinstance(value, torch.Tensor | Stored | PerRank | Sharded | Stages):
        raise NotPlain
    if is_numeric_array(value):
        raise NotPlain
    if tag := _TAGS.get(kind):
        return tag, _encode(_CODECS[tag].fields(value), classes, [])
    if kind is TorchVersion:
        return str(value)
    if is_stateful(value):
        raise NotPlain
    descend(value, above)
    if kind is set or kind is frozenset:
        # Sorted, because each process orders a set of strings differently.
        members = sorted((_hashable(item, classes, above) for item in value), key=pack)
        above.pop()
        return kind.__name__, members
    if (parts := containers.split(value, classes)) is None:
        raise Refusal(
            f"a {_name(value)}",
            "Store its data as plain values and tensors, or give its class `state_dict` and "
            "`load_state_dict`.",
        )
    keyed = parts.tag not in containers.SEQUENCES
    flat, key = [], None
    try:
        for key, item in parts.items:
            if keyed:
                flat.append(key if type(key) is str else _hashable(key, classes, above))
            flat.append(item if type(item) in _THEMSELVES else _encode(item, classes, above))
    except Refusal as refusal:
        refusal.keys.append(key)
        raise
    above.pop()
    return parts.tag, parts.detail, flat


def _hashable(value: Any, classes: Classes, above: list[int]) -> Any:
    try:
        return _encode(value, classes, above)
    except NotPlain:
        raise Refusal(
            f"a key or set member of type {_name(value)}", "Use a name or a number in its place."
        ) from None


def dumps(value: Any, classes: Classes, above: list[int] | None = None) -> bytes:
    return pack(_encode(value, classes, list(above or ())))


def to_key(key: Any, classes: Classes) -> Key:
    if type(key) is str or (type(key) is int and abs(key) < 1 << 63):
        return key
    return pack(_hashable(key, classes, []))


class Decoder:
    """Builds values as they were saved; or, given no classes at all, as an export holds them."""

    def __init__(
        self, classes: Mapping[str, Any] | None = None, newer: Newer | None = None
    ) -> None:
        self.classes = classes
        self.lacking: set[str] = set()
        """Types for which a plain equivalent had to do."""
        self.collided: list[Any] = []
        """Plain equivalents that stand for several keys or members of one container."""
        self._newer = {} if newer is None else newer

    def container(self, tag: str, detail: tuple[Any, ...], items: list[tuple[Any, Any]]) -> Any:
        if self.classes is not None:
            if (built := containers.exact(tag, detail, items, self.classes)) is not None:
                if tag == "dataclass" and (
                    new := containers.field_names(built) - dict(items).keys()
                ):
                    self._newer[id(built)] = built, new
                return built
            self.lacking.add(str(detail[0]))
        built = containers.plain(tag, detail, items)
        if len(built) < len(items):
            self._note_collisions(key for key, _ in items)
        return built

    def _note_collisions(self, keys: Iterable[Any]) -> None:
        self.collided += [key for key, count in Counter(keys).items() if count > 1]

    def key(self, key: Key) -> Any:
        return _frozen(loads(key, self)) if isinstance(key, bytes) else key

    def decode(self, data: Any, depth: int = 0) -> Any:
        if type(data) in _THEMSELVES or type(data) is int:
            return data
        if type(data) is not tuple or depth > MAX_DEPTH + 8:
            raise ValueError("a value is malformed or nests too deep")
        tag, *rest = data
        if tag == "int":
            number = int.from_bytes(rest[0], "little", signed=True)
            if self.classes is None and number.bit_length() > _MOST_INT_BITS:
                self.lacking.add("int")
                return hex(number)
            return number
        if tag == "enum":
            return self._member(rest[0], self.decode(rest[1], depth + 1))
        if tag in _CODECS:
            fields = Decoder({}).decode(rest[0], depth + 1)
            return (_CODECS[tag].plain if self.classes is None else _CODECS[tag].build)(fields)
        flat = [self.decode(item, depth + 1) for item in rest[-1]]
        if tag in ("set", "frozenset"):
            frozen = tag == "frozenset" and self.classes is not None
            members = (frozenset if frozen else set)(map(_frozen, flat))
            if len(members) < len(flat):
                self._note_collisions(map(_frozen, flat))
            return members
        if tag in containers.SEQUENCES:
            return self.container(tag, rest[0], list(enumerate(flat)))
        items = list(zip(map(_frozen, flat[::2]), flat[1::2], strict=True))
        return self.container(tag, rest[0], items)

    def _member(self, name: str, value: Any) -> Any:
        if self.classes is None:
            return value

        def has_it(kind: Any) -> bool:
            return value in [member.value for member in getattr(kind, "__members__", {}).values()]

        kind = containers.named(self.classes, name, has_it)
        if isinstance(kind, enum.EnumMeta):
            try:
                return kind(value)
            except ValueError:
                pass
        self.lacking.add(name)
        return value


def _frozen(value: Any) -> Any:
    """A key stays hashable when its type had to give way to a plain one."""
    if type(value) is dict:
        return tuple(_frozen(item) for item in value.items())
    if type(value) is set:
        return tuple(sorted(value, key=repr))
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


MALFORMED = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, SyntaxError
)  # fmt: skip
"""What building a value from intact but meaningless bytes may raise."""


def loads(data: bytes, decoder: Decoder) -> Any:
    try:
        return decoder.decode(unpack(data))
    except StateMismatchError:
        raise
    except MALFORMED as error:
        raise CorruptCheckpointError(f"A stored value is damaged: {error!r}") from error
