"""Writes the file that `torch.save` would, without ever holding a tensor whole."""

from __future__ import annotations

import codecs
import io
import json
import pickle
import struct
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from shardkeep import boxes
from shardkeep.errors import CheckpointError, UnsupportedStateError, warn
from shardkeep.schema import ITEM_SIZES, Fill, Stored
from shardkeep.shard_io.formats import slabs, trees, zip_layout
from shardkeep.shard_io.formats.slabs import Progress
from shardkeep.shard_io.formats.trees import AnyTensor
from shardkeep.shard_io.storage.place import Place

METADATA_RECORD = "metadata.json"
STORAGE_CLASSES = {
    "float64": "DoubleStorage", "float32": "FloatStorage", "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage", "int64": "LongStorage", "int32": "IntStorage",
    "int16": "ShortStorage", "int8": "CharStorage", "uint8": "ByteStorage", "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage", "complex128": "ComplexDoubleStorage",
}  # fmt: skip
"""Newer dtypes have no class of their own, and lie in untyped storage."""

_QUANTIZED_CLASSES = {
    "qint8": "QInt8Storage", "quint8": "QUInt8Storage", "qint32": "QInt32Storage",
    "quint4x2": "QUInt4x2Storage", "quint2x4": "QUInt2x4Storage",
}  # fmt: skip
_LONGEST_INT_BITS = 255 * 8 - 1


def _numbers(*numbers: int) -> bytes:
    return b"".join(
        pickle.BININT + struct.pack("<i", n)
        if n < 1 << 31
        else pickle.LONG1 + b"\x08" + struct.pack("<q", n)
        for n in numbers
    )


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _tuple(*items: bytes) -> bytes:
    return b"".join((pickle.MARK, *items, pickle.TUPLE))


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


class _Pickler(pickle._Pickler):
    """Python's own pickler, because the one in C gives no say over bytes and ints."""

    write: Any
    memo: Any

    def __init__(self, file: io.BytesIO, plain: bool) -> None:
        super().__init__(file, protocol=2)
        self.plain = plain
        self.tensors: list[AnyTensor] = []
        self._keys: dict[Hashable, int] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        kind = type(obj)
        if id(obj) in self.memo:
            super().save(obj)  # type: ignore[misc]
        elif kind is Stored or (isinstance(obj, torch.Tensor) and self._is_ordinary(obj)):
            self._save_tensor(obj)
        elif kind in (torch.TypedStorage, torch.UntypedStorage):
            self._save_storage(obj)
        elif kind is bytes and not obj:  # Pickle would call `bytes`, which weights_only refuses.
            self.save_reduce(codecs.encode, ("", "latin1"))  # type: ignore[attr-defined]
        elif kind is int and self.plain and obj.bit_length() > _LONGEST_INT_BITS:
            warn(
                f"An int of {obj.bit_length()} bits is too long for `weights_only`, so it is "
                "exported as a hexadecimal str. `int(text, 16)` gives it back."
            )
            super().save(hex(obj))  # type: ignore[misc]
        else:
            super().save(obj)  # type: ignore[misc]

    def _is_ordinary(self, tensor: torch.Tensor) -> bool:
        """Any other reduces itself to ordinary tensors or to storages, which stream as well."""
        if self.plain:
            bare = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        else:
            bare = type(tensor) is torch.Tensor and not vars(tensor)
        dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
        return bare and dense and trees.dtype_name(tensor) in ITEM_SIZES

    def _storage(self, tensor: AnyTensor, name: str | None, item: int) -> bytes:
        key = self._keys.setdefault(trees.identity(tensor), len(self.tensors))
        if key == len(self.tensors):
            self.tensors.append(tensor)
        kind = _global("torch", name) if name else _global("torch.storage", "UntypedStorage")
        count = _numbers(tensor.nbytes // item if name else tensor.nbytes)
        fields = _tuple(_text("storage"), kind, _text(str(key)), _text("cpu"), count)
        return fields + pickle.BINPERSID

    def _save_tensor(self, tensor: AnyTensor) -> None:
        dtype, shape = trees.dtype_name(tensor), tuple(tensor.shape)
        name = STORAGE_CLASSES.get(dtype)
        learns = not self.plain and getattr(tensor, "requires_grad", False)
        arguments = _tuple(
            self._storage(tensor, name, ITEM_SIZES[dtype]),
            _numbers(0),
            _tuple(_numbers(*shape)),
            _tuple(_numbers(*boxes.row_major_strides(tuple(n or 1 for n in shape)))),
            pickle.NEWTRUE if learns else pickle.NEWFALSE,
            _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
            b"" if name else _global("torch", dtype),
        )
        rebuild = _global("torch._utils", f"_rebuild_tensor_v{2 if name else 3}")
        self.write(rebuild + arguments + pickle.REDUCE)
        self.memoize(tensor)  # type: ignore[attr-defined]

    def _save_storage(self, storage: Any) -> None:
        name, item = None, 1
        if isinstance(storage, torch.TypedStorage):
            name = (STORAGE_CLASSES | _QUANTIZED_CLASSES)[str(storage.dtype).removeprefix("torch.")]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "TypedStorage is deprecated")
                item, storage = storage.element_size(), storage.untyped()
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.write(self._storage(content, name, item))


def write(
    tree: Any,
    fill: Fill,
    destination: Place,
    *,
    metadata: dict[str, Any],
    progress: Progress | None = None,
    plain: bool = False,
) -> None:
    """Pickle any tree. Tensors load on the CPU, and share memory only if they are the same view.

    With `plain`, parameters become tensors, and what `weights_only` cannot parse is respelled.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, plain)
    try:
        pickler.dump(tree)
    except CheckpointError:
        raise
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UnsupportedStateError(
            f"Cannot write {destination}: {error}. Leave that object out, or store its state."
        ) from error
    # No `.format_version`: with it, torch may compute offsets that hold only for its own layout.
    contents: list[tuple[str, bytes | AnyTensor]] = [
        ("data.pkl", file.getvalue()),
        ("byteorder", b"little"),
        ("version", b"3\n"),
    ]
    if metadata:
        contents.append((METADATA_RECORD, json.dumps(metadata, indent=2).encode() + b"\n"))
    contents += [(f"data/{key}", tensor) for key, tensor in enumerate(pickler.tensors)]
    parts = zip_layout.parts((f"archive/{name}", content) for name, content in contents)
    slabs.write(parts, fill, destination, progress)
