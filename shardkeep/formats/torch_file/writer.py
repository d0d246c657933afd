"""Writes the file that `torch.save` would, without ever holding a tensor whole."""

from __future__ import annotations

import codecs
import functools
import json
import pickle
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from shardkeep.common import boxes, tensor_bytes
from shardkeep.common.placeholders import Blob, Coded, Inline, StoredTensor, Tagged
from shardkeep.common.schema import ITEM_SIZES, LARGE_BYTES, Fill, ProgressCallback, Shape
from shardkeep.errors import CheckpointError, UnsupportedStateError, warn
from shardkeep.formats import slabs, trees
from shardkeep.formats.contents import ZipExtras
from shardkeep.formats.slabs import Content
from shardkeep.formats.torch_file import opcodes, tensor_opcodes, zip_layout
from shardkeep.formats.torch_file.archive import METADATA_RECORD
from shardkeep.formats.torch_file.pickle_stream import PickleStream, TooLong
from shardkeep.formats.torch_file.tensor_opcodes import Call, Global, Instance, Rebuilt, StorageOf
from shardkeep.formats.trees import AnyTensor
from shardkeep.formats.unpickling.allow_list import QUANTIZED_CLASSES, STORAGE_CLASSES
from shardkeep.shard_io.storage.base import StoragePath

_BATCH = 1000
_ALIGNMENT = 64
_POOL_BYTES = 64 << 10


def _storage_id(name: str | None, key: int, count: int) -> bytes:
    kind = ("torch", name) if name else ("torch.storage", "UntypedStorage")
    fields = opcodes.text("storage"), opcodes.named(*kind), opcodes.text(str(key))
    return opcodes.tuple_of(*fields, opcodes.text("cpu"), opcodes.numbers(count)) + pickle.BINPERSID


@functools.lru_cache(maxsize=1024)
def _around_storage(
    dtype: str, shape: Shape, order: Shape, requires_grad: bool
) -> tuple[bytes, bytes]:
    """The opcodes that come before a tensor's storage, and those that follow its offset there.

    They begin with the function and a mark, and end with the call.
    """
    has_class = dtype in STORAGE_CLASSES
    after = (
        opcodes.tuple_of(opcodes.numbers(*shape)),
        opcodes.tuple_of(opcodes.numbers(*boxes.strides_in(order, shape))),
        pickle.NEWTRUE if requires_grad else pickle.NEWFALSE,
        opcodes.named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
        b"" if has_class else opcodes.named("torch", dtype),
        pickle.TUPLE + pickle.REDUCE,
    )
    rebuild = opcodes.named("torch._utils", f"_rebuild_tensor_v{2 if has_class else 3}")
    return rebuild + pickle.MARK, b"".join(after)


class _Pickler(pickle._Pickler):
    """Extends the pure-Python pickler, because the C one has no hook for bytes and ints."""

    write: Any
    memo: Any

    def __init__(self, file: PickleStream, *, weights_only: bool) -> None:
        super().__init__(file, protocol=2)
        self._weights_only = weights_only
        self.storages: list[AnyTensor | bytearray] = []
        """The content of each storage record. Its position here is its key."""
        self._file = file
        self._pools: dict[str, tuple[bytearray, bytes]] = {}
        """By dtype, the storage that small arrays are being added to, and its opcodes."""
        self._inline: dict[StoredTensor, bytes] = {}
        self._keys: dict[Hashable, int] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        kind = type(obj)
        if id(obj) in self.memo:
            super().save(obj)  # type: ignore[misc]
        elif kind is Blob or (kind in (bytes, bytearray) and len(obj) >= LARGE_BYTES):
            self._file.add(obj)
            self.memoize(obj)  # type: ignore[attr-defined]
        elif kind is list and self._weights_only and len(obj) >= 8:
            self._save_rows(obj)
        elif kind is StoredTensor or (isinstance(obj, torch.Tensor) and self._is_dense(obj)):
            self._save_tensor(obj)
        elif kind is Tagged or kind is Coded:
            self.save(tensor_opcodes.reduced(obj))
            self.memoize(obj)  # type: ignore[attr-defined]
        elif kind in (Global, Call, Instance, StorageOf, Rebuilt):
            self._save_step(obj)
        elif kind in (torch.TypedStorage, torch.UntypedStorage):
            self._save_storage(obj)
        elif kind is bytes and not obj:  # Pickle would call `bytes`, which weights_only refuses.
            self.save_reduce(codecs.encode, ("", "latin1"))  # type: ignore[attr-defined]
        elif kind is int and self._weights_only and obj.bit_length() > opcodes.LONGEST_INT_BITS:
            warn(
                f"An int of {obj.bit_length()} bits is too long for `weights_only`, so it is "
                "exported as a hexadecimal str. `int(text, 16)` gives it back."
            )
            super().save(hex(obj))  # type: ignore[misc]
        else:
            super().save(obj)  # type: ignore[misc]

    def _save_step(self, step: Global | Call | Instance | StorageOf | Rebuilt) -> None:
        if isinstance(step, Global):
            outer, _, name = tensor_opcodes.checked(step).name.rpartition(".")
            inner = Call(Global("getattr", "__builtin__"), (Global(outer, step.module), name))
            if outer:  # Protocol 2 can name a nested class only through `getattr`.
                self.save(inner)
            else:
                self.write(opcodes.named(step.module, name))
        elif isinstance(step, StorageOf):
            item = ITEM_SIZES[step.tensor.dtype]
            self.write(self._storage(step.tensor, QUANTIZED_CLASSES[step.dtype], item))
        elif isinstance(step, Rebuilt):
            function, mark, rest = self._tensor(step.tensor).partition(b"\n" + pickle.MARK)
            self.write(mark[1:] + rest[:-1] if step.gives_args else function + mark[:1])
        else:
            self.save(step[0])
            self.save(step.args)
            self.write(pickle.REDUCE if isinstance(step, Call) else pickle.NEWOBJ)
            if isinstance(step, Instance) and step.state:
                self.save(step.state)
                self.write(pickle.BUILD)

    def _is_dense(self, tensor: torch.Tensor) -> bool:
        """Any other tensor pickles itself as dense tensors or storages, which stream as well."""
        if self._weights_only:
            bare = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        else:
            bare = type(tensor) is torch.Tensor and not vars(tensor)
        dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
        return bare and dense and trees.dtype_name(tensor) in ITEM_SIZES

    def _storage(self, tensor: AnyTensor, name: str | None, item: int) -> bytes:
        """The opcodes for a tensor's storage. Tied tensors get the same one."""
        key = self._keys.setdefault(trees.identity(tensor), len(self.storages))
        if key == len(self.storages):
            if isinstance(tensor, torch.Tensor) and (order := tensor_bytes.order_of(tensor)):
                self.storages.append(tensor.permute(order))  # This is its order in memory.
            else:
                self.storages.append(tensor)
        return _storage_id(name, key, tensor.nbytes // item if name else tensor.nbytes)

    def _save_rows(self, rows: list[Any]) -> None:
        """Pickle a long list in batches. It is not memoized, which a plain tree does not need."""
        self.write(pickle.EMPTY_LIST)
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            self.write(pickle.MARK)
            if (pickled := opcodes.column(batch, self._tensor)) is not None:
                self.write(b"".join(pickled))
            else:
                for row in batch:
                    self.save(row)
            self.write(pickle.APPENDS)

    def _save_tensor(self, tensor: AnyTensor) -> None:
        self.write(self._tensor(tensor))
        self.memoize(tensor)  # type: ignore[attr-defined]

    def _tensor(self, tensor: AnyTensor) -> bytes:
        if type(tensor) is StoredTensor:
            dtype, shape, handle, order = tensor.dtype, tensor.shape, tensor.handle, tensor.order
            is_small = type(handle) is Inline and 0 < len(handle.data) < LARGE_BYTES
            if is_small and handle.dtype == dtype and not order:
                return self._inline.get(tensor) or self._pooled(tensor)
        else:
            assert isinstance(tensor, torch.Tensor)
            dtype, shape = trees.dtype_name(tensor), tuple(tensor.shape)
            order = tensor_bytes.order_of(tensor)
        requires_grad = not self._weights_only and getattr(tensor, "requires_grad", False)
        before, after = _around_storage(dtype, shape, order, requires_grad)
        storage = self._storage(tensor, STORAGE_CLASSES.get(dtype), ITEM_SIZES[dtype])
        return before + storage + opcodes.numbers(0) + after

    def _pooled(self, tensor: StoredTensor) -> bytes:
        """Small arrays share storages, since a zip record for each would cost far more than it."""
        dtype, data = tensor.dtype, tensor.handle.data
        pool, storage = self._pools.get(dtype) or (None, b"")
        if pool is None or len(pool) + len(data) > _POOL_BYTES:
            pool, name = bytearray(), STORAGE_CLASSES.get(dtype)
            count = _POOL_BYTES // ITEM_SIZES[dtype] if name else _POOL_BYTES
            storage = _storage_id(name, len(self.storages), count)
            self.storages.append(pool)
            self._pools[dtype] = pool, storage
        before, after = _around_storage(dtype, tensor.shape, (), False)
        offset = opcodes.small_int(len(pool) // ITEM_SIZES[dtype])
        pool += data + bytes(-len(data) % _ALIGNMENT)
        self._inline[tensor] = pickled = b"".join((before, storage, offset, after))
        return pickled

    def _save_storage(self, storage: Any) -> None:
        name, item = None, 1
        if isinstance(storage, torch.TypedStorage):
            name = (STORAGE_CLASSES | QUANTIZED_CLASSES)[str(storage.dtype).removeprefix("torch.")]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "TypedStorage is deprecated")
                item, storage = storage.element_size(), storage.untyped()
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.write(self._storage(content, name, item))


def write(
    tree: Any,
    fill: Fill,
    destination: StoragePath,
    *,
    metadata: dict[str, Any],
    progress: ProgressCallback | None = None,
    weights_only: bool = False,
    zip_extras: ZipExtras | None = None,
) -> None:
    """Pickle any tree. Tensors load on the CPU, and share memory only if they are the same view.

    `weights_only` is for a plain tree, in which no container occurs twice. Parameters then become
    tensors, and an int that `torch.load(weights_only=True)` cannot parse becomes text.
    """
    file = PickleStream()
    pickler = _Pickler(file, weights_only=weights_only)
    try:
        pickler.dump(tree)
    except CheckpointError:
        raise
    except TooLong as error:
        paths = (path for path, leaf in trees.leaves(tree) if leaf is error.value)
        raise UnsupportedStateError(
            f"Cannot write {trees.format_path(next(paths, ()))} to {destination}: a torch file "
            f"spells these bytes as {error.size:,} of text, and holds less than 4 GiB in one "
            "piece. Split them up, store them as a uint8 tensor, or leave them out with `only=`."
        ) from None
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UnsupportedStateError(
            f"Cannot write {destination}: {error}. Leave that object out, or store its state."
        ) from error
    # No `.format_version`: with it, torch may compute offsets that hold only for its own layout.
    contents: list[tuple[str, Content]] = [
        ("data.pkl", file.content()),
        ("byteorder", b"little"),
        ("version", b"3\n"),
    ]
    if metadata:
        contents.append((METADATA_RECORD, json.dumps(metadata, indent=2).encode() + b"\n"))
    for key, held in enumerate(pickler.storages):
        content = bytes(held).ljust(_POOL_BYTES, b"\0") if isinstance(held, bytearray) else held
        contents.append((f"data/{key}", content))
    copied = zip_extras.records() if zip_extras else []
    # torch requires every record to lie in one folder, and the copied ones keep their names.
    folder = zip_extras.folder if zip_extras and copied else "archive/"
    parts = zip_layout.parts(((folder + name, content) for name, content in contents), copied)
    slabs.write(parts, fill, destination, progress)
