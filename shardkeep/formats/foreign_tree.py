"""Another tool's tree as an export holds it, with plain equivalents of what has a class."""

from __future__ import annotations

import functools
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from shardkeep.common import boxes, tensor_bytes, torch_private
from shardkeep.common.placeholders import Coded, Inline, Refused, StoredTensor, Tagged
from shardkeep.common.schema import COMPOSITES, PIECES, Fill
from shardkeep.errors import CheckpointError, warn
from shardkeep.state import problems
from shardkeep.state.subclasses import saved
from shardkeep.state.values import codecs, containers


class Exporter:
    """A lenient one leaves a `Refused` where it cannot convert."""

    def __init__(self, fill: Fill, *, lenient: bool) -> None:
        self._fill = fill
        self._lenient = lenient
        self._path: list[Any] = []
        self._arrays: dict[int, StoredTensor] = {}

    def _where(self) -> str:
        return "/".join(map(str, self._path)) or "state"

    def plain(self, item: Any) -> Any:
        kind = type(item)
        if kind is Coded or kind is np.ndarray or (kind is Tagged and item.tag == PIECES):
            try:
                return problems.built(functools.partial(self._leaf, item), self._where)
            except CheckpointError:
                if self._lenient:
                    return Refused(getattr(item, "tag", "array"))
                raise
        if kind in (list, tuple):
            return kind(it for _, it in self._items(enumerate(item)))
        if kind in (set, frozenset):
            return set(map(self._key, item))
        if not isinstance(item, dict) or (isinstance(item, Tagged) and item.tag in COMPOSITES):
            return item
        items = [(self._key(key), it) for key, it in self._items(item.items())]
        if not self._lenient and len(dict(items)) < len(items):
            warn(
                f"Keys in {self._where()} that differ only in type become one as plain data, and "
                "only the last item is kept. `restore` keeps them all."
            )
        if isinstance(item, Tagged):
            return containers.plain(item.tag, item.detail, items)
        made = kind(dict(items))
        if kind is OrderedDict and (versions := torch_private.module_versions(item)):
            torch_private.set_module_versions(made, self.plain(versions))
        return made

    def _items(self, items: Any) -> list[tuple[Any, Any]]:
        made = []
        for key, item in items:
            self._path.append(key)
            made.append((key, self.plain(item)))
            self._path.pop()
        return made

    def _key(self, key: Any) -> Any:
        if type(key) in (tuple, frozenset):
            parts = tuple(map(self._key, key))
            return parts if type(key) is tuple else tuple(sorted(parts, key=repr))
        return self.plain(key)

    def _leaf(self, item: Any) -> Any:
        if type(item) is Tagged:
            return saved.of_chunks(item, self._fill, self._where)
        if type(item) is Coded and item.tag == "enum":
            return self.plain(item.fields[1])
        if id(item) in self._arrays:
            return self._arrays[id(item)]
        tag, fields = codecs.fields_of(item) or ("", None)
        made = codecs.CODECS[tag].plain(fields)
        if not isinstance(made, torch.Tensor):
            return made
        name, shape = tensor_bytes.DTYPE_NAMES[made.dtype], tuple(made.shape)
        order = boxes.order_of(shape, item.strides) if type(item) is np.ndarray else ()
        stored = StoredTensor(name, shape, Inline(name, shape, tensor_bytes.to_bytes(made)), order)
        return self._arrays.setdefault(id(item), stored)
