"""Encodes plain values as msgpack, with their types. `decoding` turns them back.

A long container is encoded a batch at a time, and a batch of rows of one form a column at a time.
That leaves little for Python to do for each item, and gives the same bytes.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from shardkeep.common.placeholders import Coded, Refused, StoredTensor, Tagged
from shardkeep.common.schema import LARGE_BYTES, MAX_DEPTH, TENSOR_TAGS, Encoded, Key
from shardkeep.state import handlers
from shardkeep.state.markers import PerRank, Sharded, Stages, Trainable
from shardkeep.state.problems import Refusal
from shardkeep.state.values import buffer_list, containers, decoding
from shardkeep.state.values.codecs import fields_of, type_name
from shardkeep.state.values.containers import Classes

MAX_DICT_ENTRIES = 1024
"""A dict with no tensors that would take more manifest entries than this is one encoded value."""
MAX_ARRAY_ENTRIES = 256
"""A sequence with no tensor and more small NumPy arrays than this is one encoded value too."""

_SIMPLE = {type(None), bool, int, float, str}
_NOT_PLAIN = (torch.Tensor, StoredTensor, Refused, PerRank, Sharded, Stages, Trainable)
_BATCH = 1024
_MIN_ROWS = 8
_MAX_COLUMNS = 128
_MAX_LEVELS = 4
"""How deep rows within rows are taken apart into columns. A cycle is found below that."""


class NotPlain(Exception):
    """The value holds a tensor, or an object with state of its own."""


def descend(value: Any, above: list[int]) -> None:
    """Push a container onto the stack `above`. A cycle, or too deep a nesting, is refused."""
    if id(value) in above:
        raise Refusal(f"a {type_name(value)} that contains itself", "Break the cycle.")
    if len(above) >= MAX_DEPTH:
        raise Refusal(f"a {type_name(value)} nested more than {MAX_DEPTH} deep", "Flatten it.")
    above.append(id(value))


def dumps(value: Any, classes: Classes) -> bytes:
    return buffer_list.joined(Encoder(classes).tree(value))


def to_key(key: Any, classes: Classes) -> Key:
    if type(key) is str or (type(key) is int and abs(key) < 1 << 63):
        return key
    return buffer_list.joined(Encoder(classes).hashable(key))


@functools.lru_cache(maxsize=256)
def _description(dtype: np.dtype[Any]) -> str | None:
    """The `dtype.str` of a dtype that torch has too; None for any other."""
    return dtype.str if decoding.is_numeric_array(np.empty(0, dtype)) else None


class Encoder:
    """Encodes one value. With `inline`, small numeric arrays become a part of it."""

    def __init__(
        self, classes: Classes, above: Iterable[int] = (), *, inline: bool = False
    ) -> None:
        self.arrays: list[Any] = []
        """The numeric arrays that have become a part of the value."""
        self._classes = classes
        self._above = list(above)
        self._inline = inline
        self._numbers: dict[Hashable, int] = {}
        """Arrays that are the same view of the same memory have one number."""

    def encode(self, value: Any) -> bytes | Encoded:
        try:
            return buffer_list.encoded(self.tree(value))
        except ValueError as error:
            if "too large" not in str(error):  # msgpack has no class for this error.
                raise
            raise Refusal("a value with a str of 4 GiB or more", "Split it up.") from None

    def tree(self, value: Any) -> Any:
        """The value as nested tuples of primitives, which `buffer_list` packs."""
        kind = type(value)
        if kind in _SIMPLE:
            return value
        if kind is bytes:
            return _bin(value)
        if kind is bytearray:
            return "bytearray", _bin(value)
        if kind is np.ndarray and _description(value.dtype):
            return self._arrays([value])[0]
        if isinstance(value, enum.Enum):
            return "enum", containers.remember(kind, self._classes), self.tree(value.value)
        if isinstance(value, _NOT_PLAIN) or (kind is Tagged and value.tag in TENSOR_TAGS):
            raise NotPlain
        if kind is Coded and value.tag == "enum":
            name, member, module = value.fields
            return "enum", name, self.tree(member), module
        if coded := fields_of(value):
            return coded[0], Encoder(self._classes).tree(coded[1])
        if kind is TorchVersion:
            return str(value)
        if handlers.is_stateful(value):
            raise NotPlain
        descend(value, self._above)
        try:
            tree = self._container(value)
        except Refusal as refusal:
            refusal.remedy = _conversion_hint(value) or refusal.remedy
            raise
        self._above.pop()
        return tree

    def hashable(self, value: Any) -> Any:
        inline, self._inline = self._inline, False
        try:
            return self.tree(value)
        except NotPlain:
            raise Refusal(
                f"a key or set member of type {type_name(value)}",
                "Use a name or a number in its place.",
            ) from None
        finally:
            self._inline = inline

    def _container(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            # Sorted, because each process orders a set of strings differently.
            return type(value).__name__, sorted(map(self.hashable, value), key=buffer_list.joined)
        if (parts := containers.split(value, self._classes)) is None:
            raise Refusal(
                f"a {type_name(value)}",
                "Store its data as plain values and tensors, or give its class `state_dict` and "
                "`load_state_dict`.",
            )
        keyed = parts.tag not in containers.SEQUENCES
        is_as_split = isinstance(value, dict) == keyed and type(parts.items) is not list
        if not is_as_split or len(value) < _MIN_ROWS:
            return parts.tag, parts.detail, self._one_by_one(parts.items, keyed)
        keys = iter(value if keyed else ())
        items = iter(value.values() if keyed else value)
        segments: list[buffer_list.Segment] = []
        count = 0
        while batch := list(itertools.islice(items, _BATCH)):
            names = list(itertools.islice(keys, _BATCH)) if keyed else None
            flat = self._batch(names, batch, count)
            if len(batch) < _BATCH and not segments:
                return parts.tag, parts.detail, flat
            segments += buffer_list.segments_of(flat)
            count += len(flat)
        return (
            parts.tag,
            parts.detail,
            buffer_list.Packed([buffer_list.array_header(count), *segments]),
        )

    def _batch(self, keys: list[Any] | None, items: list[Any], start: int) -> Sequence[Any]:
        depth = len(self._above)
        try:
            flat = self._column(items, 0)
        except Refusal:  # Only a walk in order can tell where the refused item lies.
            del self._above[depth:]
            pairs = zip(keys or itertools.count(start), items, strict=False)
            return self._one_by_one(pairs, keys is not None)
        if keys is None:
            return flat
        if not set(map(type, keys)) <= _SIMPLE:
            keys = list(map(self.hashable, keys))
        return list(itertools.chain.from_iterable(zip(keys, flat, strict=True)))

    def _one_by_one(self, items: Iterable[tuple[Any, Any]], keyed: bool) -> list[Any]:
        flat, key = [], None
        try:
            for key, item in items:
                if keyed:
                    flat.append(key if type(key) is str else self.hashable(key))
                flat.append(item if type(item) in _SIMPLE else self.tree(item))
        except Refusal as refusal:
            refusal.keys.append(key)
            raise
        return flat

    def _column(self, items: Sequence[Any], level: int) -> Sequence[Any]:
        """The `tree` of each item. If all are primitives, it returns `items` itself."""
        kinds = set(map(type, items))
        if kinds <= _SIMPLE:
            return items
        if len(kinds) == 1:
            (kind,) = kinds
            if kind is np.ndarray and all(map(_description, {it.dtype for it in items})):
                return self._arrays(items)
            if issubclass(kind, np.number | np.bool_) and (scalars := _scalars(items)):
                return scalars
            has_room = level < _MAX_LEVELS and len(self._above) < MAX_DEPTH
            if has_room and (rows := self._rows(items, level)):
                return rows
        return [item if type(item) in _SIMPLE else self.tree(item) for item in items]

    def _rows(self, rows: Sequence[Any], level: int) -> list[Any] | None:
        """`_column` for containers of one type and length; None for anything else."""
        first = rows[0]
        if type(first) not in (list, dict) and not isinstance(first, tuple):
            return None
        if isinstance(first, enum.Enum) or handlers.is_stateful(first):
            return None
        parts = containers.split(first, self._classes)
        if not (parts and 0 < len(first) <= _MAX_COLUMNS and len(set(map(len, rows))) == 1):
            return None
        names: list[Iterable[Any]] = []
        if parts.tag == "dict":
            names = list(zip(*rows, strict=True))
            if not set(map(type, itertools.chain.from_iterable(names))) <= _SIMPLE:
                return None
        elif parts.tag == "namedtuple":
            names = [itertools.repeat(name) for name, _ in parts.items]
        given = list(zip(*(map(dict.values, rows) if parts.tag == "dict" else rows), strict=True))
        self._above.append(0)
        columns = [self._column(column, level + 1) for column in given]
        self._above.pop()
        flat: Iterable[Any] = rows
        if names:
            flat = zip(*itertools.chain(*zip(names, columns, strict=True)), strict=False)
        elif any(new is not old for new, old in zip(columns, given, strict=True)):
            flat = zip(*columns, strict=True)
        return list(zip(itertools.repeat(parts.tag), itertools.repeat(parts.detail), flat))

    def _arrays(self, arrays: Sequence[Any]) -> list[Any]:
        if not self._inline or any(array.nbytes >= LARGE_BYTES for array in arrays):
            raise NotPlain
        self.arrays += arrays
        numbers, trees = self._numbers, []
        for array in arrays:
            dtype, shape = _description(array.dtype), array.shape
            memory: Hashable = id(array)
            if array.base is not None:
                memory = array.ctypes.data, dtype, shape, array.strides
            fields = "tuple", (), (dtype, ("tuple", (), shape), array.tobytes())
            trees.append(("ndarray", fields, numbers.setdefault(memory, len(numbers))))
        return trees


def _conversion_hint(value: Any) -> str | None:
    """How to make a refused object plain, if it is of a kind that has a known way."""
    kind = type(value)
    if known := handlers.of(value).to_plain:
        call = known
    elif methods := [m for m in ("model_dump", "to_dict") if callable(getattr(kind, m, None))]:
        call = f"x.{methods[0]}()"
    elif containers.split(value, {}) or isinstance(value, set | frozenset):
        return None
    elif plain := [it for it in (Mapping, list, tuple, str, int, float) if isinstance(value, it)]:
        call = f"{'dict' if plain[0] is Mapping else plain[0].__name__}(x)"
    else:
        return None
    return f"In place of the {kind.__qualname__}, store `{call}`."


def _scalars(items: Sequence[Any]) -> list[Any] | None:
    """`Encoder.tree` of NumPy numbers of one type, if torch has that type too."""
    dtype = items[0].dtype
    if type(items[0]) is not dtype.type or not (name := _description(dtype)):
        return None
    data, size, shape = np.array(items, dtype).tobytes(), dtype.itemsize, ("tuple", (), ())
    return [
        ("scalar", ("tuple", (), (name, shape, data[at : at + size])))
        for at in range(0, len(data), size)
    ]


def _bin(data: bytes | bytearray) -> Any:
    if len(data) < LARGE_BYTES:
        return bytes(data)
    if len(data) > buffer_list.MOST_BYTES:
        raise Refusal(
            f"{len(data):,} bytes in one piece, where the format holds less than 4 GiB",
            "Split it up, or store it as a uint8 tensor or array.",
        )
    return buffer_list.large_bin(data)
