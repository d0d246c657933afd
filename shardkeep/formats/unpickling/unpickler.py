"""Runs a pickle's instructions within a budget. It imports nothing that the pickle names."""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, ClassVar

from shardkeep.common.schema import ITEM_SIZES
from shardkeep.formats import limits
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import allow_list, costs
from shardkeep.formats.unpickling.allow_list import Storage
from shardkeep.formats.unpickling.pickled import Made, Pickled

_BATCH = 1024
"""How many instructions, or steps, may pass before the budget hears of them."""
_CONTAINER_STEPS = {
    **dict.fromkeys(pickle.MARK + pickle.EMPTY_LIST + pickle.EMPTY_DICT + pickle.REDUCE, 9),
    **dict.fromkeys(pickle.EMPTY_SET + pickle.FROZENSET, 20),
}
"""These take one byte and allocate up to 220. Real pickles pay with the instructions between."""
_STEPS = [_CONTAINER_STEPS.get(code, 1) for code in range(256)]
_UNSET = object()

_MARKS = {"_is_param", "_is_buffer", "persistent", "_is_hf_initialized"}
"""Attributes that torch and transformers set on tensors, and that no one would miss."""


def _has_users_attributes(args: Any) -> bool:
    return not (args and type(args[-1]) is dict and args[-1].keys() <= _MARKS)


class Unpickler(pickle._Unpickler):
    """Python's own unpickler, because the one in C gives no say over how objects are built.

    Every instruction that allocates, copies or hashes more than it reads is replaced here.
    `size` is where `file` ends. A pickle that was `inflated` does not raise the budget's limits.
    """

    stack: list[Any]
    metastack: list[list[Any]]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self, file: IO[bytes], size: int, budget: Budget, *, inflated: bool = False
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Storage] = {}
        self.left_out: dict[str, None] = {}
        """What the pickle has, and its tree will not."""
        self.stack, self.metastack = [], []
        self.read, self.readline, self.append = file.read, file.readline, self.stack.append
        self._file, self._size, self._budget, self._inflated = file, size, budget, inflated
        self._memo: list[Any] = []
        self._hashes: Counter[int] = Counter()
        self._unpaid = 0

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
            self._budget.earn(instructions=0 if self._inflated else count)
            self._budget.spend(limits.STEPS, self._unpaid + steps)
            self._unpaid = 0
            if code == stop:
                self._memo, self._hashes = [], Counter()
                return self.stack.pop()

    def _pay(self, steps: int) -> None:
        self._unpaid += steps
        if self._unpaid > _BATCH:
            self._budget.spend(limits.STEPS, self._unpaid)
            self._unpaid = 0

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
        quantized, dtype = (
            dtype if dtype in allow_list.INTEGERS else None,
            allow_list.INTEGERS.get(dtype, dtype),
        )
        if dtype not in ITEM_SIZES:
            raise ValueError("a storage is of an unknown kind")
        self._pay(costs.text_size(key))
        count, first = self._budget.counts([count, window[0][1] if any(window) else 0])
        storage = Storage(str(key), dtype, count, quantized, first)
        if self.storages.setdefault(storage.key, storage).nbytes != storage.nbytes:
            raise ValueError("a storage has two sizes")
        return storage

    def _number(self, width: int) -> int:
        return int.from_bytes(self.read(width), "little")

    def _length(self, width: int) -> int:
        """A declared length, once the file is known to hold so many bytes."""
        length = self._number(width)
        if length > _BATCH and length > self._size - self._file.tell():
            self._budget.check(limits.TEXT, length)
            self._file.seek(self._size)
            raise EOFError(f"its pickle declares {length:,} bytes, and ends before them")
        return length

    def _data(self, width: int) -> bytes:
        return self.read(self._length(width))

    def _decimal(self) -> int:
        """An int in digits, which take quadratic time to convert. Two spellings mean a bool."""
        text = self.readline().rstrip(b"L\n")
        self._budget.check(limits.DIGITS, len(text))
        return text == b"01" if text in (b"00", b"01") else int(text, 0)

    def _put(self, index: int) -> None:
        """The memo is a list, since picklers count upwards, so that no index is hashed."""
        if index == len(self._memo):
            self._memo.append(self.stack[-1])
            return
        if (gap := index + 1 - len(self._memo)) > 0:
            self._pay(gap)
            self._memo += [_UNSET] * gap
        self._memo[index] = self.stack[-1]

    def _get(self, index: int) -> None:
        if not 0 <= index < len(self._memo) or self._memo[index] is _UNSET:
            raise ValueError("its pickle refers to a value that it has not made")
        self.append(self._memo[index])

    def _admit(self, target: Any, keys: Iterable[Any]) -> None:
        """Pay for putting keys into a dict or a set: for each hash, and for each comparison."""
        for key in keys:
            if costs.may_collide(key):
                steps = costs.key_steps(key, self._budget)
                slot = hash(key) ^ id(target)
                self._pay(steps + steps * self._hashes[slot] // 4)
                self._hashes[slot] += 1
            elif type(key) in (str, bytes) and len(key) >> 8:
                self._pay(len(key) >> 8)

    def _set_items(self, target: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
        if isinstance(target, dict):
            self._admit(target, keys)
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
            self._admit(target, members)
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
        """What `kind(content)` makes, by the same paid steps as the instructions take."""
        self._pay(4 * len(content))
        if kind is set:
            return self._add_items(set(), content)
        if kind is Counter and content and not isinstance(content, dict):
            raise ValueError("a Counter is spelled in an unknown way")
        pairs = content.items() if isinstance(content, dict) else content
        return self._set_items(kind(), [key for key, _ in pairs], [value for _, value in pairs])

    def _call(self, function: Any, args: Any) -> Any:
        if isinstance(function, Pickled):
            return function.making(Made.CALLED, args)
        self._pay(len(args))
        if function is allow_list.parameter_with_attributes and _has_users_attributes(args):
            self.left_out["a parameter with attributes"] = None
        if function is allow_list.tensor_with_attributes:
            made = function(self._call, *args)
            is_subclass = isinstance(made, Pickled) and made.made is Made.TENSOR
            if not is_subclass and _has_users_attributes(args):
                self.left_out["a tensor with attributes"] = None
            return made
        if function is OrderedDict or function is Counter or function is set:
            return self._collection(function, *args)
        return function(self._budget, *args)

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], args)

    def _instantiate(self, kind: Any, args: Any) -> None:
        is_object = isinstance(kind, Pickled)  # Python 2's classic instances are made so.
        self.append(kind.making(Made.NEW, tuple(args)) if is_object else self._call(kind, args))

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
                self.left_out["an OrderedDict with attributes"] = None

    def _new(self, operands: int) -> None:
        kind = self.stack[-operands]
        if not isinstance(kind, Pickled):
            raise ValueError("it makes a plain value in an unknown way")
        made = kind.making(Made.NEW, self.stack[1 - operands])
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
        pickle.BINUNICODE[0]: lambda self: self.append(_text(self._data(4))),
        pickle.BINUNICODE8[0]: lambda self: self.append(_text(self._data(8))),
        pickle.LONG4[0]: lambda self: self.append(_signed(self._data(4))),
        **dict.fromkeys(pickle.INT + pickle.LONG, lambda self: self.append(self._decimal())),
        pickle.PUT[0]: lambda self: self._put(self._decimal()),
        pickle.BINPUT[0]: lambda self: self._put(self.read(1)[0]),
        pickle.LONG_BINPUT[0]: lambda self: self._put(self._number(4)),
        pickle.MEMOIZE[0]: lambda self: self._memo.append(self.stack[-1]),
        pickle.GET[0]: lambda self: self._get(self._decimal()),
        pickle.BINGET[0]: lambda self: self._get(self.read(1)[0]),
        pickle.LONG_BINGET[0]: lambda self: self._get(self._number(4)),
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


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
