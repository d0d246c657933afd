"""The types that the layers share. Importing this module does not import torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
MAX_DEPTH = 100
"""How deep containers may nest."""

ITEM_SIZES = {
    "bool": 1, "uint8": 1, "int8": 1, "uint16": 2, "int16": 2, "uint32": 4, "int32": 4,
    "uint64": 8, "int64": 8, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
    "complex32": 4, "complex64": 8, "complex128": 16, "float8_e4m3fn": 1, "float8_e4m3fnuz": 1,
    "float8_e5m2": 1, "float8_e5m2fnuz": 1, "float8_e8m0fnu": 1, "float4_e2m1fn_x2": 1,
}  # fmt: skip
"""Bytes for each element of every dtype that is stored, by its name in torch."""

Shape = tuple[int, ...]
Key = str | int | bytes
"""A child's name in its container. `bytes` is the encoding of a key of any other type."""


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offset: Shape
    size: Shape

    @property
    def volume(self) -> int:
        return math.prod(self.size)


CONTAINER, VALUE, TENSOR = range(3)

PER_RANK = 1
"""Flag: the node is a `PerRank`, or lies inside one."""
DIFFERS = 2
"""Flag: every rank that holds the leaf stored its own copy."""
SHARDED = 4
"""Flag: the ranks held the tensor in pieces."""
PARAMETER = 8
NUMPY = 16
ON_DEVICE = 32
"""Flag: the tensor lived on an accelerator."""


class Node(NamedTuple):
    """One place in the tree. A list of nodes starts with the root and has parents first.

    Where ranks disagree on what is at a place, several nodes have the same parent and key, and
    no holder in common.
    """

    parent: int
    key: Key
    kind: int
    type: str
    """A container's tag, a tensor's dtype, or for a value "none", "scalar" or "container"."""
    detail: tuple[Any, ...] = ()
    """A tensor's shape, or what else it takes to rebuild a container."""
    flags: int = 0
    holders: int = 1
    """Bit `r` is set if rank `r` had this node."""
    layout: int = -1
    """Index into the manifest's layouts; -1 if each holder stored the leaf whole."""
    tie: int = -1
    """The node that stores this tensor's bytes, if another does."""


Layout = tuple[tuple[int, Box], ...]
"""Which rank wrote which box."""


@dataclass(frozen=True)
class Manifest:
    """The tree of a checkpoint, and who wrote which part of it."""

    world_size: int
    nodes: Sequence[Node]
    layouts: Sequence[Layout] = ()


class Shard(NamedTuple):
    """One rank's vote: its files, which read as one stream that ends with the index."""

    file_sizes: tuple[int, ...]
    index_size: int
    index_checksum: int


@dataclass(frozen=True)
class Index:
    """Where each leaf lies in a shard's stream, and the checksum of each block of the stream."""

    block_size: int
    checksums: Sequence[int]
    extents: dict[int, tuple[int, int]]
    """Node -> (offset, length)."""


@dataclass(frozen=True)
class Claim:
    """A job's notice that it writes to a root."""

    host: str
    pid: int
    created: float
    fixed: bool
    """True if made by `save`, whose path holds one checkpoint; False for a Checkpointer."""


@dataclass(frozen=True)
class Commit:
    """The record that turns an attempt into a checkpoint."""

    name: str
    step: int
    run: str
    parent: str | None
    fixed: bool
    created: float
    metrics: dict[str, Any]
    metadata: dict[str, Any]
    manifest_size: int
    manifest_checksum: int
    shards: tuple[Shard, ...]


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint.

    `missing`, `unexpected` and `mismatched` are filled only by a restore with `strict=False`:
    the paths that the checkpoint lacks, that the state lacks, and that did not fit.
    """

    step: int
    path: str
    metrics: dict[str, Any] = field(hash=False)
    metadata: dict[str, Any] = field(hash=False)
    world_size: int
    nbytes: int
    created: datetime
    missing: tuple[str, ...] = field(default=(), compare=False)
    unexpected: tuple[str, ...] = field(default=(), compare=False)
    mismatched: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, eq=False)
class Stored:
    """Stands for a tensor that has not been read. One object in two places is a tie."""

    dtype: str
    shape: Shape
    handle: Any
    """What its source needs to find the bytes."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Read(NamedTuple):
    """A request to copy one box of a stored tensor into `target`, which has the box's size.

    The target may have any dtype, strides and device.
    """

    handle: Any
    box: Box
    target: Tensor


Fill = Callable[[Sequence[Read]], None]
"""Carries out reads, and returns when all are done. Several threads may call it at once."""


def ranks_in(holders: int) -> Iterator[int]:
    """The ranks of a holder mask, lowest first."""
    while holders:
        lowest = holders & -holders
        yield lowest.bit_length() - 1
        holders ^= lowest


def path_of(nodes: Sequence[Node], index: int) -> str:
    """A node's place as messages give it, such as `model/lm_head.weight`."""
    keys = []
    while index > 0:
        keys.append(nodes[index].key)
        index = nodes[index].parent
    return join_path(keys[::-1])


def join_path(keys: Sequence[Key]) -> str:
    return "/".join(f"<{k.hex()}>" if isinstance(k, bytes) else str(k) for k in keys) or "state"
