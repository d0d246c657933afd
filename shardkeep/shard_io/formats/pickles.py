"""Reads other tools' pickles without importing or calling anything that they name.

A name on the allow-list maps to a stand-in defined here. Any other becomes a `Refused`, which
does nothing, so that the rest of a file stays readable.
"""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import torch

from shardkeep.errors import UnsupportedStateError, some
from shardkeep.schema import ITEM_SIZES, MAX_DEPTH
from shardkeep.shard_io.formats import trees
from shardkeep.shard_io.formats.torch_file import STORAGE_CLASSES


class Refused:
    """Stands for a class or function that is not on the allow-list, or for what it would make."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.state: Any = None

    def __call__(self, *_: Any) -> Refused:
        return Refused(self.name)

    def __setitem__(self, *_: Any) -> None:
        pass

    extend = append = add = __setitem__

    def __repr__(self) -> str:
        return f"<{self.name}>"


def require_plain(tree: Any, where: object) -> None:
    """Raise if the tree has a part that was not read."""
    refused = [
        f"{trees.spelled(path)} ({leaf.name})"
        for path, leaf in trees.leaves(tree)
        if isinstance(leaf, Refused)
    ]
    if refused:
        raise UnsupportedStateError(
            f"{where} holds objects that only running its pickle could rebuild: {some(refused)}. "
            "Ask for the other entries alone, as with `only=`, or, if you trust the file, open it "
            "with torch.load(weights_only=False)."
        )


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * ITEM_SIZES[self.dtype]


@dataclass(frozen=True)
class View:
    """A tensor as a pickle describes it. It lies inside its storage; counts are in elements."""

    storage: Storage
    dtype: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def counts(values: Any) -> tuple[int, ...]:
    if not all(type(n) is int and 0 <= n < 1 << 62 for n in values) or len(values) > 64:
        raise ValueError("a size or an offset is out of range")
    return tuple(values)


def _view(args: Any, dtype: Any, lazy: Any) -> Any:
    storage, first, shape, strides = args[:4]
    if refused := next((x for x in (storage, dtype) if isinstance(x, Refused)), None):
        return refused
    if lazy:
        return Refused("a conjugated or negated view")
    name = storage.dtype if dtype is None else str(dtype).removeprefix("torch.")
    view = View(storage, name, counts([first])[0], counts(shape), counts(strides))
    last = first + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if 0 not in shape and (last + 1) * ITEM_SIZES[name] > storage.nbytes:
        raise ValueError("a tensor lies outside its storage")
    return view


def _tensor_v2(*args: Any) -> Any:
    return _view(args, None, any(args[6:]))


def _tensor_v3(*args: Any) -> Any:
    return _view(args, args[6], any(args[7:]))


def _tensor_with_attributes(rebuild: Any, kind: Any, args: Any, _: Any) -> Any:
    plain = isinstance(kind, Refused) and kind.name == "torch.Tensor"
    return rebuild(*args) if plain else kind


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    if encoding not in ("latin1", "latin-1") or type(data) not in (str, bytes):
        raise ValueError("bytes are spelled in an unknown way")
    return data.encode("latin1") if isinstance(data, str) else data


_STORAGE_DTYPES = {f"torch.{kind}": dtype for dtype, kind in STORAGE_CLASSES.items()}
_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.complex": complex,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
    "_codecs.encode": _bytes,
    "torch.Size": lambda sizes: torch.Size(counts(sizes)),
    "torch.device": torch.device,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.storage.UntypedStorage": "uint8",
    **_STORAGE_DTYPES,
    **{name.replace(".", ".cuda."): dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{f"torch.{name}": getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)},
}


class Unpickler(pickle._Unpickler):
    """Python's own unpickler, because the one in C gives no say over how objects are built."""

    stack: list[Any]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        return _ALLOWED[path] if path in _ALLOWED else Refused(path)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # The oldest files keep the source of a pickled module here.
            return pid[1]
        _, dtype, key, _, count, *window = pid
        if isinstance(dtype, Refused):
            return dtype
        if dtype not in ITEM_SIZES or any(window):
            raise ValueError("a storage is of an unknown kind")
        storage = Storage(str(key), dtype, *counts([count]))
        if self.storages.setdefault(storage.key, storage).nbytes != storage.nbytes:
            raise ValueError("a storage has two sizes")
        return storage

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Refused):
            target.state = state
        elif type(target) is not OrderedDict:
            raise ValueError("it sets the attributes of a plain value")
        elif "_metadata" in state:
            vars(target)["_metadata"] = state["_metadata"]

    def _new(self, operands: int) -> None:
        kind = self.stack[-operands]
        if not isinstance(kind, Refused):
            raise ValueError("it makes a plain value in an unknown way")
        self.stack[-operands:] = [kind()]

    def _extension(self) -> None:
        raise ValueError("it uses the extension registry")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.BUILD[0]: _build,
        pickle.NEWOBJ[0]: lambda self: self._new(2),
        pickle.NEWOBJ_EX[0]: lambda self: self._new(3),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _extension),
    }


_SCALARS = {
    type(None), bool, int, float, complex, str, bytes, bytearray,
    torch.dtype, torch.device, torch.Size,
}  # fmt: skip


def _is_value(value: Any) -> bool:
    if type(value) in (tuple, set):
        return all(map(_is_value, value))
    return type(value) in _SCALARS


def finished(loaded: Any, tensor: Callable[[View], Any]) -> Any:
    """What was unpickled as a plain tree, with `tensor(view)` for each tensor."""
    done: dict[int, Any] = {}

    def finish(item: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it contains itself, or nests deeper than {MAX_DEPTH}")
        if isinstance(item, View):
            return tensor(item)
        if (inside := trees.children(item)) is None:
            known = isinstance(item, Refused) or _is_value(item)
            return item if known else Refused(type(item).__name__)
        if id(item) not in done:
            if not all(_is_value(key) for key, _ in inside):
                return Refused("a dict with objects for keys")
            if notes := getattr(item, "_metadata", None):
                item._metadata = finish(notes, depth + 1)
            done[id(item)] = trees.rebuilt(item, [(k, finish(v, depth + 1)) for k, v in inside])
        return done[id(item)]

    return finish(loaded, 0)
