"""Pickles plain values quickly, with only the opcodes of protocol 2 that `weights_only` accepts."""

from __future__ import annotations

import functools
import itertools
import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import LARGE_BYTES

LONGEST_INT_BITS = 255 * 8 - 1
_MAX_COLUMNS = 128
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_BRACKETS = {
    tuple: (pickle.MARK, pickle.TUPLE),
    list: (pickle.EMPTY_LIST + pickle.MARK, pickle.APPENDS),
    dict: (pickle.EMPTY_DICT + pickle.MARK, pickle.SETITEMS),
}

small_int = functools.partial(struct.Struct("<ci").pack, pickle.BININT)
_float = functools.partial(struct.Struct(">cd").pack, pickle.BINFLOAT)


def numbers(*values: int) -> bytes:
    return b"".join(
        small_int(n) if n < 1 << 31 else pickle.LONG1 + b"\x08" + struct.pack("<q", n)
        for n in values
    )


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def tuple_of(*items: bytes) -> bytes:
    return b"".join((pickle.MARK, *items, pickle.TUPLE))


def named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def column(items: Sequence[Any], tensor: Callable[[StoredTensor], bytes]) -> Iterable[bytes] | None:
    """Each item's opcodes, made for all items at once; or None if they need the general pickler.

    This handles numbers, short strings, tensors, and containers of equal length that hold those,
    as in a replay buffer. Nothing is memoized, so an object that occurs twice is loaded as two.
    """
    kinds = set(map(type, items))
    if kinds <= {bool, type(None)}:
        return map(_CONSTANTS.__getitem__, items)
    if len(kinds) > 1:
        each = {kind: column([it for it in items if type(it) is kind], tensor) for kind in kinds}
        queues = {kind: iter(found) for kind, found in each.items() if found is not None}
        return (next(queues[type(it)]) for it in items) if len(queues) == len(kinds) else None
    (kind,) = kinds
    if kind is float:
        return map(_float, items)
    if kind is int and min(items) >= -(1 << 31) and max(items) < 1 << 31:
        return map(small_int, items)
    if kind is int and max(map(int.bit_length, items)) <= LONGEST_INT_BITS:
        return (pickle.dumps(number, 2)[2:-1] for number in items)
    if kind is str and max(map(len, items)) < LARGE_BYTES:
        return map({value: text(value) for value in set(items)}.__getitem__, items)
    if kind is StoredTensor:
        return map(tensor, items)
    if kind not in _BRACKETS or len(set(map(len, items))) > 1 or len(items[0]) > _MAX_COLUMNS:
        return None
    given: Iterable[Sequence[Any]] = zip(*items, strict=True)
    if kind is dict:
        held = zip(*map(dict.values, items), strict=True)
        given = itertools.chain.from_iterable(zip(given, held, strict=True))
    before, after = (itertools.repeat(bracket, len(items)) for bracket in _BRACKETS[kind])
    columns = []
    for cells in given:
        if (found := column(cells, tensor)) is None:
            return None
        columns.append(found)
    return map(b"".join, zip(before, *columns, after, strict=True))
