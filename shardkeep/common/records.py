"""Encodes and decodes the stored records: claims, logs, commit records, manifests and indexes.

The decoders validate every field, so that readers may trust the structure of what they return.

`docs/format.md` is the specification.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import operator
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import msgpack
import xxhash

from shardkeep.common import boxes
from shardkeep.common.schema import (
    CONTAINER,
    DIFFERS,
    FORMAT_VERSION,
    ITEM_SIZES,
    MAX_DEPTH,
    PARTIAL,
    TENSOR,
    VALUE,
    AbandonedRange,
    Box,
    Claim,
    Commit,
    Entry,
    Index,
    JobLog,
    Layout,
    LoggedResume,
    LoggedSave,
    Manifest,
    NamedResume,
    RecordedPolicy,
    Shard,
)
from shardkeep.errors import CorruptCheckpointError, NewerFormatError, UsageError

T = TypeVar("T")

MAX_RECORD_BYTES = 1 << 28
MAX_BLOCK_BYTES = 1 << 23
MAX_DIMENSIONS = 64
_TRAILER = struct.Struct(">BQ")
"""The checksum that ends a record. It is a msgpack uint64, so the whole record is valid msgpack."""
_MAX_METADATA_BYTES = 16 << 20
_MAX_TIMESTAMP = 2.5e11
_PARENT = re.compile(rb"\xa6parent\xd9(.)(step-[-0-9a-f]+)", re.DOTALL)
_PART = re.compile(r"[0-9]{1,18}(-[0-9]{1,9}-[0-9a-f]{8})?")
_STORED_KEYS = {"abandoned_ranges": "gaps", "branch_points": "turns", "one_shot": "fixed"}

checksum = xxhash.xxh3_64_intdigest


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")


def unpack(data: bytes) -> Any:
    """Decode msgpack, with tuples for arrays. No declared length may exceed that of the data."""
    if len(data) > 512:
        # msgpack allocates an array at its declared length, and each of many nested arrays can
        # declare the whole input. Skipping allocates nothing, and proves that the items exist.
        walker = msgpack.Unpacker(max_buffer_size=len(data))
        walker.feed(data)
        try:
            walker.skip()
        except msgpack.OutOfData:
            raise ValueError("it declares more than it holds") from None
    return msgpack.unpackb(
        data, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
    )


def encode_record(record: str, fields: dict[str, Any]) -> bytes:
    body = pack({"record": record, **fields, "format": FORMAT_VERSION})
    return body + _TRAILER.pack(0xCF, checksum(body))


def decode_record(record: str, data: bytes, where: str, build: Callable[[dict[str, Any]], T]) -> T:
    body, trailer = data[: -_TRAILER.size], data[-_TRAILER.size :]
    try:
        _require(trailer == _TRAILER.pack(0xCF, checksum(body)), "its checksum is wrong")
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
    """Validate each value as `_count` does, without a Python call for each."""
    if _typed(values, tuple):
        _require(_types(values) == {int}, "a number is out of range")
        _require(min(values) >= 0 and max(values) < 1 << 63, "a number is out of range")
    return values


def _types(values: Iterable[Any]) -> set[type]:
    return set(map(type, values))


def _time(value: Any) -> float:
    _require(0 <= _typed(value, float) < _MAX_TIMESTAMP, "a time is out of range")
    return value


def _names(values: Any) -> tuple[str, ...]:
    return tuple(_typed(name, str) for name in _typed(values, tuple))


def _abandoned_ranges(values: Any) -> tuple[AbandonedRange, ...]:
    pairs = (_typed(pair, tuple) for pair in _typed(values, tuple))
    return tuple((_typed(after, str, type(None)), _typed(before, str)) for after, before in pairs)


def _retention_policy(value: Any) -> RecordedPolicy:
    last, every, best, only = (*_typed(value, tuple), None)[:4]
    _require(only is None or (_names(only) and last), "the retention policy is malformed")
    for count in (last, every):
        if count is not None:
            _count(count, least=1)
    if best is not None:
        metric, mode, count = _typed(best, tuple)
        _require(mode in ("min", "max"), "the retention policy is malformed")
        best = _typed(metric, str), mode, _count(count, least=1)
    return RecordedPolicy(last, every, best, only)


def _named_resume(value: Any) -> NamedResume:
    step, launch = _typed(value, tuple)
    return NamedResume(step if step == "best" else _count(step), _names(launch))


def _with_stored_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {_STORED_KEYS.get(name, name): value for name, value in fields.items()}


def encode_claim(claim: Claim) -> bytes:
    fields = _with_stored_keys(asdict(claim))
    if claim.uses_nodes is None:
        del fields["uses_nodes"]
    for flag in ("recovery", "copy"):
        if not fields[flag]:
            del fields[flag]
    return encode_record("claim", fields)


def decode_claim(data: bytes, where: str) -> Claim:
    def build(f: dict[str, Any]) -> Claim:
        pairs = (_typed(pair, tuple) for pair in _typed(f.get("turns", ()), tuple))
        return Claim(
            host=_typed(f["host"], str),
            pid=_count(f["pid"]),
            created=_time(f["created"]),
            one_shot=_typed(f["fixed"], bool),
            branch_points=tuple((_count(n), _abandoned_ranges(ranges)) for n, ranges in pairs),
            uses_nodes=_typed(f["uses_nodes"], bool) if "uses_nodes" in f else None,
            recovery=_typed(f.get("recovery", False), bool),
            copy=_typed(f.get("copy", False), bool),
        )

    return decode_record("claim", data, where, build)


def encode_job_log(log: JobLog) -> bytes:
    return encode_record("log", log._asdict())


def _logged_save(value: Any) -> LoggedSave:
    name, step, time, metrics, is_durable, is_diverged = _typed(value, tuple)
    return LoggedSave(
        name=_typed(name, str),
        step=_count(step),
        time=_time(time),
        metrics={_typed(key, str): _typed(it, float) for key, it in _typed(metrics, dict).items()},
        is_durable=_typed(is_durable, bool),
        is_diverged=_typed(is_diverged, bool),
    )


def _logged_resume(value: Any) -> LoggedResume:
    time, source, reached = _typed(value, tuple)
    return LoggedResume(time=_time(time), source=_logged_save(source), reached=_count(reached))


def decode_job_log(data: bytes, where: str) -> JobLog:
    def build(f: dict[str, Any]) -> JobLog:
        return JobLog(
            run=_typed(f["run"], str),
            world_size=_count(f["world_size"]),
            end=_typed(f["end"], str),
            written=_time(f["written"]),
            save_count=_count(f["save_count"]),
            failed_count=_count(f["failed_count"]),
            pause_seconds=_typed(f["pause_seconds"], float),
            longest_pause=_typed(f["longest_pause"], float),
            resumes=tuple(map(_logged_resume, _typed(f["resumes"], tuple))),
            saves=tuple(map(_logged_save, _typed(f["saves"], tuple))),
        )

    return decode_record("log", data, where, build)


def checked_metadata(metadata: Any) -> dict[str, Any]:
    """Validate a save's `metadata`, and return it as a round trip through JSON leaves it."""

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
        if len(text) > _MAX_METADATA_BYTES:
            raise ValueError(f"it takes more than {_MAX_METADATA_BYTES >> 20} MiB")
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"`metadata` must be a dict that JSON can hold, but {error}. Put the rest in the state."
        ) from error
    return json.loads(text)


def encode_commit(commit: Commit) -> bytes:
    fields = _with_stored_keys(vars(commit)) | {"metadata": json.dumps(commit.metadata)}
    fields["shards"] = [it if it.parts or it.holes else it[:3] for it in commit.shards]
    for name in ("must_flush", "recovered_from", "thinned"):
        if not fields[name]:
            del fields[name]
    return encode_record("commit", fields)


def decode_commit(data: bytes, where: str) -> Commit:
    def shard(
        sizes: Any, index_size: Any, index_checksum: Any, parts: Any = (), holes: Any = ()
    ) -> Shard:
        size = _count(index_size, below=min(MAX_RECORD_BYTES, _counts(sizes)[-1]) + 1, least=1)
        if parts != () or holes != ():
            is_named = all(map(_PART.fullmatch, _names(parts))) and len(set(parts)) == len(parts)
            _require(is_named and len(parts) in (0, len(sizes)), "a file is misnamed")
            edges = [edge for hole in _typed(holes, tuple) for edge in _counts(hole)]
            _require(set(map(len, holes)) <= {2}, "a hole is malformed")
            _require(all(map(operator.lt, edges, edges[1:])), "a hole is out of place")
        return Shard(sizes, size, _count(index_checksum, 1 << 64), parts, holes)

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
            one_shot=_typed(f["fixed"], bool),
            created=_time(f["created"]),
            metrics=f["metrics"],
            metadata=_typed(json.loads(_typed(f["metadata"], str)), dict),
            manifest_size=_count(f["manifest_size"], MAX_RECORD_BYTES + 1),
            manifest_checksum=_count(f["manifest_checksum"], 1 << 64),
            shards=tuple(shard(*entry) for entry in _typed(f["shards"], tuple)),
            abandoned_ranges=None if f.get("gaps") is None else _abandoned_ranges(f["gaps"]),
            rules=None if f.get("rules") is None else _retention_policy(f["rules"]),
            damaged=_names(f.get("damaged", ())),
            non_finite=None if f.get("non_finite") is None else _names(f["non_finite"]),
            diverged=_names(f.get("diverged", ())),
            named_resume=None
            if f.get("named_resume") is None
            else _named_resume(f["named_resume"]),
            must_flush=_typed(f.get("must_flush", False), bool),
            recovered_from=_typed(f.get("recovered_from"), str, type(None)),
            thinned=_names(f.get("thinned", ())),
        )

    return decode_record("commit", data, where, build)


def legible_parent(data: bytes) -> str | None:
    """Search a damaged commit record for its parent's name. No checksum covers the result."""
    match = _PARENT.search(data, 0, 1024)
    return match[2][: match[1][0]].decode() if match else None


def encode_index(index: Index) -> bytes:
    extents = [0] * (3 * len(index.entries))
    extents[::3], extents[1::3], extents[2::3] = index.entries, index.offsets, index.lengths
    fields = {
        "block_size": index.block_size,
        "checksums": _pack_uint64s(index.checksums),
        "extents": extents,
    }
    optional = {"unsaved": index.unsaved_buffers, "cuts": index.section_offsets}
    return encode_record("index", fields | {key: it for key, it in optional.items() if it})


def begins_index(data: bytes) -> bool:
    """Whether these are the first bytes of an encoded index."""
    return data[1:].startswith(pack("record") + pack("index"))


def decode_index(data: bytes, where: str, data_size: int) -> Index:
    """`data_size` is the length of the stream before the index."""

    def build(f: dict[str, Any]) -> Index:
        block_size = _count(f["block_size"], MAX_BLOCK_BYTES + 1, least=1)
        sums = _typed(f["checksums"], bytes)
        _require(len(sums) == 8 * -(-data_size // block_size), "its checksums do not fit the data")
        flat = _counts(f["extents"])
        entries, offsets, lengths = flat[::3], flat[1::3], flat[2::3]
        _require(len(flat) % 3 == 0, "an extent is cut short")
        ends = map(operator.add, offsets, lengths)
        _require(all(map(operator.le, ends, (*offsets[1:], data_size))), "a leaf is out of place")
        _require(not functools.reduce(operator.or_, offsets, 0) % 16, "a leaf is not aligned")
        checksums = struct.unpack(f"<{len(sums) // 8}Q", sums)
        pairs = (_typed(pair, tuple) for pair in _typed(f.get("unsaved", ()), tuple))
        unsaved_buffers = tuple(
            (_typed(name, str), _count(number, 1 << 64)) for name, number in pairs
        )
        section_offsets = _counts(f.get("cuts", ()))
        _require(
            not any(at % block_size for at in section_offsets), "a section begins inside a block"
        )
        return Index(
            block_size, checksums, entries, offsets, lengths, unsaved_buffers, section_offsets
        )

    return decode_record("index", data, where, build)


def _pack_uint64s(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def encode_manifest(manifest: Manifest) -> bytes:
    masks: dict[int, int] = {}
    entries = [
        (*entry[:6], masks.setdefault(entry.holders, len(masks)), entry.layout, entry.tie)
        for entry in manifest.entries
    ]
    return encode_record(
        "manifest",
        {
            "world_size": manifest.world_size,
            "holders": [mask.to_bytes((mask.bit_length() + 7) // 8, "little") for mask in masks],
            "layouts": [[(rank, *box) for rank, box in layout] for layout in manifest.layouts],
            "nodes": entries,
        },
    )


def world_size_in(manifest: bytes, where: str) -> int:
    return decode_record("manifest", manifest, where, lambda f: _count(f["world_size"], least=1))


def decode_manifest(data: bytes, where: str, world_size: int) -> Manifest:
    def build(f: dict[str, Any]) -> Manifest:
        _require(f["world_size"] == world_size, "its world size is not the commit's")
        masks = [int.from_bytes(_typed(mask, bytes), "little") for mask in f["holders"]]
        _require(all(0 < mask < 1 << world_size for mask in masks), "it names an unknown rank")
        layouts = [
            tuple((_count(r, world_size), Box(_counts(o), _counts(n))) for r, o, n in layout)
            for layout in f["layouts"]
        ]
        _require(set(map(len, f["nodes"])) == {len(Entry._fields)}, "a node is malformed")
        columns = list(zip(*f["nodes"], strict=True))
        columns[6] = tuple(map(masks.__getitem__, _counts(columns[6])))
        _check_tree(*columns)
        entries = list(map(tuple.__new__, itertools.repeat(Entry), zip(*columns, strict=True)))
        _check_leaves(entries, columns, layouts)
        return Manifest(world_size, entries, layouts)

    return decode_record("manifest", data, where, build)


def _check_tree(*columns: tuple[Any, ...]) -> None:
    """Validate the tree's structure, column by column since a manifest may have many entries."""
    parents, keys, kinds, names, details, flags, holders, layouts, ties = columns
    _require(
        _types(keys) <= {str, int, bytes}
        and _types(names) == {str}
        and _types(details) == {tuple}
        and _types(itertools.chain(parents, kinds, flags, layouts, ties)) == {int}
        and set(kinds) <= {CONTAINER, VALUE, TENSOR},
        "a node is malformed",
    )
    _require(parents[0] == -1 and kinds[0] == CONTAINER, "it has no root")
    above = parents[1:]
    _require(all(map(operator.le, above, itertools.count())), "a node comes before its parent")
    for parent, mask in set(zip(above, holders[1:], strict=True)):
        fits = parent >= 0 and kinds[parent] == CONTAINER and mask & holders[parent] == mask
        _require(fits, "a node does not fit its parent")
    depths = {-1: -1}
    for parent in sorted(set(above)):
        depths[parent] = depths[parents[parent]] + 1
    _require(max(depths.values()) < MAX_DEPTH, f"it nests deeper than {MAX_DEPTH}")


def _check_leaves(
    entries: Sequence[Entry], columns: Sequence[tuple[Any, ...]], layouts: Sequence[Layout]
) -> None:
    kinds, details = columns[2], columns[4]  # CONTAINER is 0, so `kinds` selects the leaves.
    sizes = itertools.chain.from_iterable(itertools.compress(details, kinds))
    _require(_types(sizes) <= {int}, "a number is out of range")
    # Most leaves differ only in their parent and key, so one can be checked for all of them.
    leaves = set(itertools.compress(zip(*columns[2:], strict=True), kinds))
    containers = itertools.compress(entries, map(operator.not_, kinds))
    tiled = set()
    for entry in [*(Entry(0, "", *fields) for fields in leaves), *containers]:
        if entry.tie != -1:
            other = entries[_count(entry.tie, len(entries))]
            _require(
                entry.kind == TENSOR and other[2:5] == entry[2:5] and other.tie == -1,
                "a tie leads nowhere",
            )
            _require(other.holders == entry.holders, "a tie leads to other ranks")
            continue
        if entry.kind == CONTAINER:
            _require(entry.layout == -1, "a container has a layout")
            continue
        shape = _counts(entry.detail)
        if entry.kind == TENSOR:
            _require(entry.type in ITEM_SIZES, f"{entry.type!r} is not a dtype")
            _require(len(shape) <= MAX_DIMENSIONS, "a tensor has too many dimensions")
            _require(math.prod(n or 1 for n in shape) < 1 << 58, "a tensor is too large")
        else:
            _require(not shape, "a value has a shape")
        cover = entry.layout, shape, entry.flags & (DIFFERS | PARTIAL)
        if entry.layout != -1 and cover not in tiled:
            tiled.add(cover)
            written = [box for _, box in layouts[_count(entry.layout, len(layouts))]]
            distinct = list(set(written)) if entry.flags & DIFFERS else written
            is_inside = entry.flags & PARTIAL and all(boxes.inside(it, shape) for it in distinct)
            _require(
                is_inside or boxes.tiles(distinct, shape), "a tensor is not covered exactly once"
            )
