"""Runs a pickle's instructions within a budget. It imports nothing that the pickle names."""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, ClassVar

from shardkeep.common import signals
from shardkeep.common.schema import ITEM_SIZES
from shardkeep.formats import limits
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import allow_list, costs
from shardkeep.formats.unpickling.allow_list import Storage
from shardkeep.formats.unpickling.pickled import Made, Pickled

_BATCH = 1024
"""How many instructions, or steps, may run before they are charged to the budget."""
_CONTAINER_STEPS = {
    **dict.fromkeys(pickle.MARK + pickle.EMPTY_LIST + pickle.EMPTY_DICT + pickle.REDUCE, 9),
    **dict.fromkeys(pickle.EMPTY_SET + pickle.FROZENSET, 20),
}
"""These instructions take one byte and allocate up to 220, so they count as several steps.

An honest pickle earns that back with the instructions that fill its containers.
"""
_STEPS = [_CONTAINER_STEPS.get(code, 1) for code in range(256)]
_UNSET = object()

_INTERNAL_ATTRIBUTES = {"_is_param", "_is_buffer", "persistent", "_is_hf_initialized"}
"""Attributes that torch and transformers set on tensors, and that hold no data of the user's."""


def _has_user_attributes(args: Any) -> bool:
    return not (args and type(args[-1]) is dict and args[-1].keys() <= _INTERNAL_ATTRIBUTES)


class Unpickler(pickle._Unpickler):
    """Extends the pure-Python unpickler, because the C one has no hooks for building objects.

    Every instruction that allocates, copies or hashes more than it reads is replaced here.
    `size` is where `file` ends. A pickle that was `compressed` does not raise the budget's limits.
    """

    stack: list[Any]
    metastack: list[list[Any]]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self, file: IO[bytes], size: int, budget: Budget, *, compressed: bool = False
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Storage] = {}
        self.simplified: dict[str, None] = {}
        """Descriptions of the objects whose attributes were dropped."""
        self.stack, self.metastack = [], []
        self.read, self.readline, self.append = file.read, file.readline, self.stack.append
        self._file, self._size, self._budget, self._compressed = file, size, budget, compressed
        self._memo: list[Any] = []
        self._hashes: Counter[int] = Counter()
        self._uncharged = 0

    def load(self) -> Any:
        read, dispatch, stop = self.read, self.dispatch, pickle.STOP[0]
        while True:
            code = count = steps = 0
            while count < _BATCH and code != stop:
                if not (byte := read(1)):
                    raise EOFError("its pickle ends too soon")
                code = byte[0]
                count, steps = count + 1, steps + _STEPS[code]
                dispatch[code](self)
            self._budget.earn(instructions=0 if self._compressed else count)
            self._budget.spend(limits.STEPS, self._uncharged + steps)
            self._uncharged = 0
            signals.deliver()
            if code == stop:
                self._memo, self._hashes = [], Counter()
                return self.stack.pop()

    def _charge(self, steps: int) -> None:
        self._uncharged += steps
        if self._uncharged > _BATCH:
            self._budget.spend(limits.STEPS, self._uncharged)
            self._uncharged = 0

    def find_class(self, module: str, name: str) -> Any:
        self._budget.spend(limits.TEXT, costs.text_size(module) + costs.text_size(name))
        named = Pickled(module, name)
        return allow_list.ALLOWED.get(named.name, named)

    def _decode_string(self, data: bytes) -> str | bytes:
        """Python 2 had one type for text and for bytes, such as those of a NumPy array."""
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # The oldest files keep the source of a pickled module here.
            return pid[1]
        _, dtype, key, _, count, *window = pid[:6]
        if isinstance(dtype, Pickled):
            return dtype
        if type(dtype) is not str or type(key) not in (str, int):
            raise ValueError("a storage is of an unknown kind")
        quantized = dtype if dtype in allow_list.QUANTIZED_INTEGERS else None
        dtype = allow_list.QUANTIZED_INTEGERS.get(dtype, dtype)
        if dtype not in ITEM_SIZES:
            raise ValueError("a storage is of an unknown kind")
        self._charge(costs.text_size(key))
        count, offset = self._budget.counts([count, window[0][1] if any(window) else 0])
        storage = Storage(str(key), dtype, count, quantized, offset)
        if self.storages.setdefault(storage.key, storage).nbytes != storage.nbytes:
            raise ValueError("a storage has two sizes")
        return storage

    def _length(self, width: int) -> int:
        """A declared length, once the file is known to hold so many bytes."""
        length = int.from_bytes(self.read(width), "little")
        if length > _BATCH and length > self._size - self._file.tell():
            self._budget.check(limits.TEXT, length)
            self._file.seek(self._size)
            raise EOFError(f"its pickle declares {length:,} bytes, and ends before them")
        return length

    def _data(self, width: int) -> bytes:
        return self.read(self._length(width))

    def _text(self, width: int) -> None:
        self.append(self.read(self._length(width)).decode("utf-8", "surrogatepass"))

    def _decimal(self) -> int:
        """An int in digits, which take quadratic time to convert. `00` and `01` are bools."""
        text = self.readline().rstrip(b"L\n")
        self._budget.check(limits.DIGITS, len(text))
        return text == b"01" if text in (b"00", b"01") else int(text, 0)

    def _put(self, index: int) -> None:
        """The memo is a list, since picklers count upwards, so that no index is hashed."""
        if index == len(self._memo):
            self._memo.append(self.stack[-1])
            return
        if (gap := index + 1 - len(self._memo)) > 0:
            self._charge(gap)
            self._memo += [_UNSET] * gap
        self._memo[index] = self.stack[-1]

    def _long_binput(self) -> None:
        """`_put`, with fewer calls in the usual case. Each tensor takes eight of these."""
        index = int.from_bytes(self.read(4), "little")
        if index == len(self._memo):
            self._memo.append(self.stack[-1])
        else:
            self._put(index)

    def _get(self, index: int) -> None:
        if not 0 <= index < len(self._memo) or self._memo[index] is _UNSET:
            raise ValueError("its pickle refers to a value that it has not made")
        self.append(self._memo[index])

    def _charge_keys(self, target: Any, keys: Iterable[Any]) -> None:
        """Charge for putting keys into a dict or a set: for each hash, and for each comparison."""
        for key in keys:
            if costs.may_collide(key):
                steps = costs.key_steps(key, self._budget)
                slot = hash(key) ^ id(target)
                self._charge(steps + steps * self._hashes[slot] // 4)
                self._hashes[slot] += 1
            elif type(key) in (str, bytes) and len(key) >> 8:
                self._charge(len(key) >> 8)

    def _set_items(self, target: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
        if isinstance(target, dict):
            self._charge_keys(target, keys)
            for key, value in zip(keys, values, strict=True):
                target[key] = value
        elif isinstance(target, Pickled):
            target.pairs = target.pairs or []
            target.pairs.extend(zip(keys, values, strict=True))
        else:
            raise ValueError("it sets an item of something that is no dict")
        return target

    def _add_items(self, target: Any, members: Sequence[Any]) -> Any:
        if type(target) is set:
            self._charge_keys(target, members)
            target.update(members)
        elif not isinstance(target, Pickled):
            raise ValueError("it adds a member to something that is no set")
        return target

    def _setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set_items(self.stack[-1], [key], [value])

    def _setitems(self) -> None:
        items = self.pop_mark()
        self._set_items(self.stack[-1], items[::2], items[1::2])

    def _additems(self) -> None:
        members = self.pop_mark()
        self._add_items(self.stack[-1], members)

    def _dict(self) -> None:
        items = self.pop_mark()
        self.append(self._set_items({}, items[::2], items[1::2]))

    def _frozenset(self) -> None:
        members = self.pop_mark()
        self.append(frozenset(self._add_items(set(), members)))

    def _collection(self, kind: type, content: Any = ()) -> Any:
        """What `kind(content)` makes, charged as if the pickle's instructions had filled it."""
        self._charge(4 * len(content))
        if kind is set:
            return self._add_items(set(), content)
        if kind is Counter and content and not isinstance(content, dict):
            raise ValueError("a Counter is pickled in an unknown way")
        pairs = content.items() if isinstance(content, dict) else content
        return self._set_items(kind(), [key for key, _ in pairs], [value for _, value in pairs])

    def _call(self, function: Any, args: Any) -> Any:
        if isinstance(function, Pickled):
            return function.applied(Made.CALLED, args)
        self._charge(len(args))
        if function is allow_list.parameter_with_attributes and _has_user_attributes(args):
            self.simplified["a parameter with attributes"] = None
        if function is allow_list.tensor_with_attributes:
            made = function(self._call, *args)
            is_subclass = isinstance(made, Pickled) and made.made is Made.TENSOR
            if not is_subclass and _has_user_attributes(args):
                self.simplified["a tensor with attributes"] = None
            return made
        if function is OrderedDict or function is Counter or function is set:
            return self._collection(function, *args)
        return function(self._budget, *args)

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], args)

    def _instantiate(self, kind: Any, args: Any) -> None:
        is_object = isinstance(kind, Pickled)  # Python 2's classic instances are made so.
        self.append(kind.applied(Made.NEW, tuple(args)) if is_object else self._call(kind, args))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Pickled):
            target.state = state
        elif type(target) is not OrderedDict:
            raise ValueError("it sets the attributes of a plain value")
        elif isinstance(state, dict):
            if isinstance(state.get("_metadata"), dict):
                vars(target)["_metadata"] = state["_metadata"]
            if len(state) > ("_metadata" in state):
                self.simplified["an OrderedDict with attributes"] = None

    def _new(self, operands: int) -> None:
        kind = self.stack[-operands]
        if not isinstance(kind, Pickled):
            raise ValueError("it makes a plain value in an unknown way")
        made = kind.applied(Made.NEW, self.stack[1 - operands])
        if operands == 3 and self.stack[-1]:  # Only the class knows what its keywords become.
            made.maker = kind
        self.stack[-operands:] = [made]

    def _unknown(self) -> None:
        raise ValueError("its pickle has an instruction that no checkpoint uses")

    dispatch: ClassVar[dict[int, Callable[[Any], Any]]] = {
        **dict.fromkeys(range(256), _unknown),
        **pickle._Unpickler.dispatch,
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _unknown),
        **dict.fromkeys(pickle.NEXT_BUFFER + pickle.READONLY_BUFFER, _unknown),
        pickle.STOP[0]: lambda self: None,
        pickle.FRAME[0]: lambda self: self._length(8),  # A frame is only a hint to read ahead.
        pickle.BINBYTES[0]: lambda self: self.append(self._data(4)),
        pickle.BINBYTES8[0]: lambda self: self.append(self._data(8)),
        pickle.BYTEARRAY8[0]: lambda self: self.append(bytearray(self._data(8))),
        pickle.BINSTRING[0]: lambda self: self.append(self._decode_string(self._data(4))),
        pickle.BINUNICODE[0]: lambda self: self._text(4),
        pickle.BINUNICODE8[0]: lambda self: self._text(8),
        pickle.LONG4[0]: lambda self: self.append(_signed(self._data(4))),
        **dict.fromkeys(pickle.INT + pickle.LONG, lambda self: self.append(self._decimal())),
        pickle.PUT[0]: lambda self: self._put(self._decimal()),
        pickle.BINPUT[0]: lambda self: self._put(self.read(1)[0]),
        pickle.LONG_BINPUT[0]: _long_binput,
        pickle.MEMOIZE[0]: lambda self: self._memo.append(self.stack[-1]),
        pickle.GET[0]: lambda self: self._get(self._decimal()),
        pickle.BINGET[0]: lambda self: self._get(self.read(1)[0]),
        pickle.LONG_BINGET[0]: lambda self: self._get(int.from_bytes(self.read(4), "little")),
        pickle.SETITEM[0]: _setitem,
        pickle.SETITEMS[0]: _setitems,
        pickle.ADDITEMS[0]: _additems,
        pickle.DICT[0]: _dict,
        pickle.FROZENSET[0]: _frozenset,
        pickle.REDUCE[0]: _reduce,
        pickle.BUILD[0]: _build,
        pickle.NEWOBJ[0]: lambda self: self._new(2),
        pickle.NEWOBJ_EX[0]: lambda self: self._new(3),
    }


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
