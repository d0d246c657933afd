"""Records as bytes. Whatever is decoded here has been checked, so readers may trust its shape.

`docs/format.md` is the specification.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import msgpack
import xxhash

from shardkeep import boxes
from shardkeep.errors import CorruptCheckpointError, NewerFormatError, UsageError
from shardkeep.schema import (
    CONTAINER,
    DIFFERS,
    FORMAT_VERSION,
    ITEM_SIZES,
    MAX_DEPTH,
    TENSOR,
    VALUE,
    Box,
    Claim,
    Commit,
    Index,
    Layout,
    Manifest,
    Node,
    Shard,
)

T = TypeVar("T")

MAX_RECORD_BYTES = 1 << 28
MAX_BLOCK_BYTES = 1 << 23
MAX_DIMENSIONS = 64
_SEAL = struct.Struct(">BQ")  # A msgpack uint64, so that the whole record is msgpack.
_MOST_NOTE_BYTES = 16 << 20
_LAST_DATE = 2.5e11

checksum = xxhash.xxh3_64_intdigest


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    """Decode msgpack, with tuples for arrays. No declared length may exceed that of the data."""
    if len(data) > 512:
        # Arrays are allocated as declared, and nested ones can each declare all of the data.
        # Skipping allocates nothing, and proves that the items are really there.
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        try:
            walker.skip()
        except msgpack.OutOfData:
            raise ValueError("it declares more than it holds") from None
    return msgpack.unpackb(
        data, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _seal(record: str, fields: dict[str, Any]) -> bytes:
    body = pack({"record": record, "format": FORMAT_VERSION, **fields})
    return body + _SEAL.pack(0xCF, checksum(body))


def _unseal(record: str, data: bytes, where: str, build: Callable[[dict[str, Any]], T]) -> T:
    body, seal = data[: -_SEAL.size], data[-_SEAL.size :]
    try:
        _require(seal == _SEAL.pack(0xCF, checksum(body)), "its checksum is wrong")
        fields = unpack(body)
        _require(fields["record"] == record, f"it is not a {record} record")
        if _count(fields["format"], least=1) > FORMAT_VERSION:
            raise NewerFormatError(
                f"{where} is in format {fields['format']}, and this release reads formats up to "
                f"{FORMAT_VERSION}. Upgrade shardkeep."
            )
        return build(fields)
    except (ValueError, TypeError, LookupError, RecursionError, struct.error) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CorruptCheckpointError(f"{where} is damaged: {reason or 'malformed'}.") from error


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _typed(value: Any, *types: type) -> Any:
    _require(type(value) in types, "a field has the wrong type")
    return value


def _count(value: Any, below: int = 1 << 63, least: int = 0) -> int:
    _require(type(value) is int and least <= value < below, "a number is out of range")
    return value


def _counts(values: Any) -> tuple[int, ...]:
    return tuple(_count(value) for value in _typed(values, tuple))


def _time(value: Any) -> float:
    _require(0 <= _typed(value, float) < _LAST_DATE, "a time is out of range")
    return value


def encode_claim(claim: Claim) -> bytes:
    return _seal("claim", asdict(claim))


def decode_claim(data: bytes, where: str) -> Claim:
    def build(f: dict[str, Any]) -> Claim:
        host, fixed = _typed(f["host"], str), _typed(f["fixed"], bool)
        return Claim(host, _count(f["pid"]), _time(f["created"]), fixed)

    return _unseal("claim", data, where, build)


def checked_metadata(metadata: Any) -> dict[str, Any]:
    """A copy of the metadata as JSON will give it back."""

    def check_keys(value: Any, depth: int = 1) -> None:
        _require(depth <= MAX_DEPTH, f"it nests deeper than {MAX_DEPTH}")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict) and not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a str")
            if isinstance(item, dict | list | tuple):
                check_keys(item, depth + 1)

    try:
        if metadata is not None and not isinstance(metadata, dict):
            raise TypeError(f"it is a {type(metadata).__name__}")
        text = json.dumps(metadata or {})
        check_keys(metadata or {})
        if len(text) > _MOST_NOTE_BYTES:
            raise ValueError(f"it takes more than {_MOST_NOTE_BYTES >> 20} MiB")
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"`metadata` must be a dict that JSON can hold, but {error}. Put the rest in the state."
        ) from error
    return json.loads(text)


def encode_commit(commit: Commit) -> bytes:
    return _seal("commit", {**vars(commit), "metadata": json.dumps(commit.metadata)})


def decode_commit(data: bytes, where: str) -> Commit:
    def shard(sizes: Any, index_size: Any, index_checksum: Any) -> Shard:
        size = _count(index_size, below=min(MAX_RECORD_BYTES, _counts(sizes)[-1]) + 1, least=1)
        return Shard(sizes, size, _count(index_checksum, 1 << 64))

    def build(f: dict[str, Any]) -> Commit:
        for name, value in _typed(f["metrics"], dict).items():
            _typed(name, str)
            _typed(value, int, float, bool, str, type(None))
        _require(f["shards"], "it lists no shard")
        return Commit(
            name=_typed(f["name"], str),
            step=_count(f["step"]),
            run=_typed(f["run"], str),
            parent=_typed(f["parent"], str, type(None)),
            fixed=_typed(f["fixed"], bool),
            created=_time(f["created"]),
            metrics=f["metrics"],
            metadata=_typed(json.loads(_typed(f["metadata"], str)), dict),
            manifest_size=_count(f["manifest_size"], MAX_RECORD_BYTES + 1),
            manifest_checksum=_count(f["manifest_checksum"], 1 << 64),
            shards=tuple(shard(*entry) for entry in _typed(f["shards"], tuple)),
        )

    return _unseal("commit", data, where, build)


def encode_index(index: Index) -> bytes:
    extents = [n for node, extent in index.extents.items() for n in (node, *extent)]
    return _seal(
        "index",
        {"block_size": index.block_size, "checksums": _words(index.checksums), "extents": extents},
    )


def decode_index(data: bytes, where: str, data_size: int) -> Index:
    """`data_size` is the length of the stream before the index."""

    def build(f: dict[str, Any]) -> Index:
        block_size = _count(f["block_size"], MAX_BLOCK_BYTES + 1, least=1)
        sums = _typed(f["checksums"], bytes)
        _require(len(sums) == 8 * -(-data_size // block_size), "its checksums do not fit the data")
        flat, extents, end = _counts(f["extents"]), {}, 0
        for node, offset, length in zip(flat[::3], flat[1::3], flat[2::3], strict=True):
            _require(end <= offset <= data_size - length, "a leaf lies outside its place")
            _require(offset % 16 == 0, "a leaf is not aligned")
            extents[node], end = (offset, length), offset + length
        return Index(block_size, struct.unpack(f"<{len(sums) // 8}Q", sums), extents)

    return _unseal("index", data, where, build)


def _words(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def encode_manifest(manifest: Manifest) -> bytes:
    masks: dict[int, int] = {}
    nodes = [
        (*node[:6], masks.setdefault(node.holders, len(masks)), node.layout, node.tie)
        for node in manifest.nodes
    ]
    return _seal(
        "manifest",
        {
            "world_size": manifest.world_size,
            "holders": [mask.to_bytes((mask.bit_length() + 7) // 8, "little") for mask in masks],
            "layouts": [[(rank, *box) for rank, box in layout] for layout in manifest.layouts],
            "nodes": nodes,
        },
    )


def decode_manifest(data: bytes, where: str, world_size: int) -> Manifest:
    def build(f: dict[str, Any]) -> Manifest:
        _require(f["world_size"] == world_size, "its world size is not the commit's")
        masks = [int.from_bytes(_typed(mask, bytes), "little") for mask in f["holders"]]
        _require(all(0 < mask < 1 << world_size for mask in masks), "it names an unknown rank")
        layouts = [
            tuple((_count(r, world_size), Box(_counts(o), _counts(n))) for r, o, n in layout)
            for layout in f["layouts"]
        ]
        nodes = [
            Node(parent, key, kind, name, detail, flags, masks[_count(holders)], layout, tie)
            for parent, key, kind, name, detail, flags, holders, layout, tie in f["nodes"]
        ]
        _check_tree(nodes)
        _check_leaves(nodes, layouts)
        return Manifest(world_size, nodes, layouts)

    return _unseal("manifest", data, where, build)


def _check_tree(nodes: Sequence[Node]) -> None:
    _require(nodes[0].parent == -1 and nodes[0].kind == CONTAINER, "it has no root")
    depths: list[int] = []
    for i, node in enumerate(nodes):
        _require(
            type(node.key) in (str, int, bytes)
            and type(node.type) is str
            and type(node.detail) is tuple
            and type(node.kind) is type(node.flags) is type(node.layout) is type(node.tie) is int
            and node.kind in (CONTAINER, VALUE, TENSOR),
            "a node is malformed",
        )
        if i:
            parent = nodes[_count(node.parent, i)]
            _require(
                parent.kind == CONTAINER and node.holders & parent.holders == node.holders,
                "a node does not fit its parent",
            )
        depths.append(depths[node.parent] + 1 if i else 0)
    _require(max(depths) <= MAX_DEPTH, f"it nests deeper than {MAX_DEPTH}")


def _check_leaves(nodes: Sequence[Node], layouts: Sequence[Layout]) -> None:
    checked = set()
    for node in nodes:
        if node.tie != -1:
            other = nodes[_count(node.tie, len(nodes))]
            _require(
                node.kind == TENSOR and other[2:5] == node[2:5] and other.tie == -1,
                "a tie leads nowhere",
            )
            _require(other.holders == node.holders, "a tie leads to other ranks")
            continue
        if node.kind == CONTAINER:
            _require(node.layout == -1, "a container has a layout")
            continue
        facts = (node.kind, node.type, node.detail, node.layout, node.flags & DIFFERS)
        if facts in checked:
            continue
        checked.add(facts)
        shape = _counts(node.detail)
        if node.kind == TENSOR:
            _require(node.type in ITEM_SIZES, f"{node.type!r} is not a dtype")
            _require(len(shape) <= MAX_DIMENSIONS, "a tensor has too many dimensions")
            _require(math.prod(n or 1 for n in shape) < 1 << 58, "a tensor is too large")
        else:
            _require(not shape, "a value has a shape")
        if node.layout != -1:
            written = [box for _, box in layouts[_count(node.layout, len(layouts))]]
            distinct = list(set(written)) if node.flags & DIFFERS else written
            _require(boxes.tiles(distinct, shape), "a tensor is not covered exactly once")
