"""Makes the tensors that `load` returns."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import ReadItem
from shardkeep.formats import trees
from shardkeep.state import problems
from shardkeep.state.subclasses import unflatten
from shardkeep.state.values import containers


class Allocator:
    """Replaces the stand-ins of a plain tree with empty CPU tensors, which are then filled."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._classes = containers.safe_classes()
        self._dense: dict[StoredTensor, torch.Tensor] = {}
        self._subclasses: list[tuple[Tagged, torch.Tensor]] = []

    def allocate(self, leaf: Any) -> Any:
        if type(leaf) is StoredTensor:
            return self._allocate_dense(leaf)
        if type(leaf) is not Tagged:
            return leaf
        build = functools.partial(
            unflatten.unflatten, leaf, self._allocate_dense, self._classes, devices.HOST
        )
        tensor = problems.built(build, functools.partial(self._path_of, leaf))
        self._subclasses.append((leaf, tensor))
        return tensor

    def _allocate_dense(self, stored: StoredTensor) -> torch.Tensor:
        if stored not in self._dense:  # Tied tensors are one `StoredTensor`, and stay one tensor.
            path = functools.partial(self._path_of, stored)
            self._dense[stored] = tensor_bytes.empty(
                stored.shape, stored.dtype, devices.HOST, path, stored.order
            )
        return self._dense[stored]

    def reads(self) -> list[ReadItem]:
        return [
            ReadItem(stored.handle, boxes.whole(stored.shape), tensor)
            for stored, tensor in self._dense.items()
        ]

    def check_filled(self) -> None:
        """Raise if the indices of a sparse tensor lead outside its memory."""
        for leaf, tensor in self._subclasses:
            path = functools.partial(self._path_of, leaf)
            problems.built(functools.partial(unflatten.check, tensor), path)

    def _path_of(self, wanted: StoredTensor | Tagged) -> str:
        """Search the tree for a stand-in's path. This is slow, and only for an error's message."""
        # `leaves` descends into a `Tagged`, so it is found by way of its first dense part.
        inner, part = next(it for it in trees.leaves(wanted) if type(it[1]) is StoredTensor)
        path = next(path for path, leaf in trees.leaves(self._tree) if leaf is part)
        return trees.format_path(path[: len(path) - len(inner)])
