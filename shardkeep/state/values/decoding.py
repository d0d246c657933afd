"""Plain values from msgpack, with their types. Decoding imports and calls nothing by name.

None, bool, 64-bit int, float, str and bytes stand for themselves. Anything else is an array that
begins with a tag.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardkeep.common.placeholders import Coded, Inline, StoredTensor, Tagged
from shardkeep.common.records import unpack
from shardkeep.common.schema import ITEM_SIZES, MAX_DEPTH, Key
from shardkeep.state.problems import Unbuildable, blaming_host, built
from shardkeep.state.values import containers
from shardkeep.state.values.codecs import CODECS as _CODECS

REFUSED = "refused"
"""The tag, and the entry's type, of a `Refused`. Only another tool's file can have one."""
_PRIMITIVES = {type(None), bool, int, float, str, bytes}
_MAX_INT_BITS = 2039  # `weights_only` reads ints of up to 255 bytes.
_MIN_ROWS = 8
_MAX_COLUMNS = 128
_DTYPES = {
    np.dtype(name).str: (np.dtype(name), name)
    for name in ITEM_SIZES
    if name in np.sctypeDict and np.dtype(name).kind in "biufc"
}
"""By its `dtype.str`, each dtype of native byte order that both NumPy and torch have."""

Newer = dict[int, tuple[Any, set[str]]]
"""By `id`: each decoded dataclass whose class has gained fields since the save, and their names."""


def is_numeric_array(value: Any) -> bool:
    """Whether it is a NumPy array that can be stored as a tensor."""
    return type(value) is np.ndarray and _is_numeric(value.dtype)


@functools.lru_cache(maxsize=256)
def _is_numeric(dtype: np.dtype[Any]) -> bool:
    """Cached, because NumPy is slow to work out a dtype's name."""
    return dtype.isnative and dtype.name in ITEM_SIZES


class Decoder:
    """Builds values as they were saved.

    If `classes` is None, it builds them as an export has them.
    """

    def __init__(
        self,
        classes: Mapping[str, Any] | None = None,
        newer: Newer | None = None,
        *,
        streams: bool = False,
        symbolic: bool = False,
    ) -> None:
        self.classes = classes
        self.symbolic = symbolic
        """Whether a `Tagged` or a `Coded` placeholder is returned for whatever needs a class."""
        self.streams = streams
        """Whether a `Blob` placeholder may be returned for large bytes."""
        self.arrays: dict[int, Any] = {}
        """By number, the small arrays of the value that is being decoded."""
        self.lacking: set[str] = set()
        """The names of the types that were not found, and were replaced by a plain equivalent."""
        self.collided: list[Any] = []
        """The keys or set members that became equal to another when they were made plain."""
        self._newer = {} if newer is None else newer

    def container(self, tag: str, detail: tuple[Any, ...], items: list[tuple[Any, Any]]) -> Any:
        if self.symbolic and tag in ("dataclass", "namedtuple"):
            return Tagged(tag, detail, items)
        if self.classes is not None:
            if (made := containers.exact(tag, detail, items, self.classes)) is not None:
                if tag == "dataclass" and (
                    new := containers.field_names(made) - dict(items).keys()
                ):
                    self._newer[id(made)] = made, new
                return made
            self.lacking.add(str(detail[0]))
        made = containers.plain(tag, detail, items)
        if len(made) < len(items):
            self._note_collisions(key for key, _ in items)
        return made

    def _note_collisions(self, keys: Iterable[Any]) -> None:
        self.collided += [key for key, count in Counter(keys).items() if count > 1]

    def key(self, key: Key) -> Any:
        if not isinstance(key, bytes):
            return key
        return built(lambda: _key(self.decode(unpack(key))), lambda: f"The key <{key.hex()}>")

    def decode(self, data: Any, depth: int = 0) -> Any:
        if type(data) in _PRIMITIVES:
            return data
        if type(data) is not tuple or depth > MAX_DEPTH + 8:
            raise ValueError("a value is malformed or nests too deep")
        tag, *rest = data
        if tag == "int":
            number = int.from_bytes(rest[0], "little", signed=True)
            if self.classes is None and number.bit_length() > _MAX_INT_BITS:
                self.lacking.add("int")
                return hex(number)
            return number
        if tag == REFUSED:
            raise Unbuildable(
                f"it is {rest[0]}, which only running the file's pickle could rebuild",
                "Drop it with `rename={path: None}`, or if you trust the file, use torch.load.",
            )
        if self.symbolic and tag == "enum":
            return Coded(tag, (rest[0], self.decode(rest[1], depth + 1), rest[2]))
        if tag == "named":
            return Coded(tag, self.decode(rest[0], depth + 1))
        if tag == "enum":
            return self._member(rest[0], self.decode(rest[1], depth + 1))
        if tag == "ndarray" and len(rest) == 2:
            return self._array(data)
        if tag in _CODECS:
            fields = Decoder({}).decode(rest[0], depth + 1)
            return (_CODECS[tag].plain if self.classes is None else _CODECS[tag].build)(fields)
        return self.flat_container(tag, rest[0], list(self.column(rest[-1], depth + 1)))

    def flat_container(self, tag: str, detail: Any, flat: list[Any]) -> Any:
        """A container from its decoded items, or from its keys and items in turn."""
        if tag in ("set", "frozenset"):
            frozen = tag == "frozenset" and self.classes is not None
            members = (frozenset if frozen else set)(map(_key, flat))
            if len(members) < len(flat):
                self._note_collisions(map(_key, flat))
            return members
        if tag == "deque" and self.classes is not None:
            return deque(flat, *detail)
        if tag in containers.SEQUENCES:
            return tuple(flat) if tag == "tuple" else flat
        keys = flat[::2]
        if not set(map(type, keys)) <= _PRIMITIVES:
            keys = list(map(_key, keys))
        if tag == "dict" and len(made := dict(zip(keys, flat[1::2], strict=True))) == len(keys):
            return made
        return self.container(tag, detail, list(zip(keys, flat[1::2], strict=True)))

    def column(self, items: Sequence[Any], depth: int) -> Sequence[Any]:
        """Decode each item.

        Rows of one form, as in a replay buffer, are decoded a column at a time.
        """
        kinds = set(map(type, items))
        if kinds <= _PRIMITIVES:
            return items
        if len(items) >= _MIN_ROWS and kinds == {tuple} and depth <= MAX_DEPTH:
            tags, *fields = zip(*items, strict=False)
            if len(set(map(len, items))) == 1 and _is_constant(tags):
                if tags[0] == "ndarray" and len(fields) == 2:
                    return list(map(self._array, items))
                if tags[0] == "scalar" and (scalars := self._scalars(fields[0])):
                    return scalars
                if len(fields) == 2 and (rows := self._rows(tags[0], *fields, depth=depth)):
                    return rows
        return [item if type(item) in _PRIMITIVES else self.decode(item, depth) for item in items]

    def _rows(
        self, tag: str, details: Sequence[Any], rows: Sequence[Any], *, depth: int
    ) -> Sequence[Any] | None:
        """Decode containers of one type and length with the same str keys; None for others."""
        if self.symbolic:
            return None
        if tag not in ("tuple", "list", "dict", "namedtuple") or set(map(type, rows)) != {tuple}:
            return None
        if not 0 < len(rows[0]) <= _MAX_COLUMNS or len(set(map(len, rows))) > 1:
            return None
        given, names = list(zip(*rows, strict=True)), rows[0][::2]
        if tag not in containers.SEQUENCES:
            alike = _is_constant(details) and all(map(_is_constant, given[::2]))
            if not alike or set(map(type, names)) != {str} or 2 * len(set(names)) != len(given):
                return None
            given = given[1::2]
        made = zip(*[self.column(column, depth + 1) for column in given], strict=True)
        if tag == "dict":
            return list(map(dict, map(zip, itertools.repeat(names), made)))
        if tag == "namedtuple":
            kind = type(self.container(tag, details[0], [(name, None) for name in names]))
            return list(map(tuple.__new__, itertools.repeat(kind), made))
        return list(made if tag == "tuple" else map(list, made))

    def _array(self, data: Any) -> Any:
        """Decode a small numeric array. Those with the same number were one array when saved."""
        _, (_, _, (description, (_, _, shape), content)), number = data
        if (array := self.arrays.get(number)) is None:
            dtype, name = _DTYPES[description]
            if len(content) != math.prod(shape) * dtype.itemsize:
                raise ValueError("an array's bytes do not fit its shape")
            array = np.ndarray(shape, dtype, content)
            if self.classes is None:
                array = StoredTensor(name, array.shape, Inline(name, shape, content))
            else:
                array = array.copy()
            self.arrays[number] = array
        return array

    def _scalars(self, fields: Sequence[Any]) -> list[Any] | None:
        """Decode NumPy numbers of one dtype together; None for anything else."""
        descriptions, shapes, contents = zip(*(row for _, _, row in fields), strict=True)
        if not (_is_constant(descriptions) and _is_constant(shapes)) or shapes[0][-1]:
            return None
        dtype, _ = _DTYPES.get(str(descriptions[0]), (None, None))
        if dtype is None or set(map(len, contents)) != {dtype.itemsize}:
            return None
        array = np.frombuffer(b"".join(contents), dtype)
        return array.tolist() if self.classes is None else list(array)

    def _member(self, name: str, value: Any) -> Any:
        if self.classes is None:
            return value

        def has_it(kind: Any) -> bool:
            return value in [member.value for member in getattr(kind, "__members__", {}).values()]

        with blaming_host(f"the enum {name}", "Give it the member that was saved."):
            kind = containers.named(self.classes, name, has_it)
            if isinstance(kind, enum.EnumMeta):
                with contextlib.suppress(ValueError):
                    return kind(value)
        self.lacking.add(name)
        return value


def _frozen(value: Any) -> Any:
    """Make a key hashable again, after its type has been replaced by a plain one."""
    if type(value) is dict:
        return tuple(_frozen(item) for item in value.items())
    if type(value) is set:
        return tuple(sorted(value, key=repr))
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


def _key(value: Any) -> Any:
    """A hashable key. A custom `__hash__` is tried here, so that its error is not called damage."""
    key = _frozen(value)
    if type(key) is tuple:
        return tuple(map(_key, key))
    if isinstance(key, enum.Enum | tuple) or dataclasses.is_dataclass(key):
        with blaming_host(f"hashing a {type(key).__qualname__}", "Make the class hashable again."):
            hash(key)
    return key


def _is_constant(column: Sequence[Any]) -> bool:
    return column.count(column[0]) == len(column)


def loads(data: bytes, decoder: Decoder, where: Callable[[], str] = lambda: "A value") -> Any:
    """Decode a value that is in memory. `where` gives its path, for an error."""
    return built(lambda: decoder.decode(unpack(data)), where)
