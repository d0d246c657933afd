"""Streams the elements of stored tensors through a few buffers, for `diff` and `stats`."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from shardkeep.common import boxes, signals, tensor_bytes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES, Fill, ProgressCallback, ReadItem
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.pipeline import Pipeline
from shardkeep.shard_io.storage.base import StoragePath

_BATCH_BYTES = 16 << 20
_ALIGNMENT = max(ITEM_SIZES.values())
_CHUNK_ELEMENTS = 1 << 15
"""So many float64 values stay in the processor's cache through several passes."""


class Column(NamedTuple):
    """Tensors of one source. Those at one position of several columns have the same shape."""

    location: StoragePath
    fill: Fill
    tensors: Sequence[StoredTensor]


class _Run(NamedTuple):
    """Elements `start` to `stop` of the tensors at a position. They lie at `at` in a buffer."""

    position: int
    start: int
    stop: int
    at: int


def read(
    columns: Sequence[Column], progress: ProgressCallback | None
) -> Generator[tuple[int, tuple[torch.Tensor, ...]]]:
    """Yield a position and a flat chunk from each column, which is valid until the next yield.

    Other threads read ahead meanwhile, until the generator is closed.
    """
    done, total = 0, sum(tensor.nbytes for column in columns for tensor in column.tensors)
    locations, fill = [it.location for it in columns], functools.partial(_fill, columns)
    with Pipeline(locations, _BATCH_BYTES, 1, f"reading {locations[0]}") as pipeline:
        for batch, buffer in pipeline.read(_batches(columns), fill):
            for run in batch:
                flat = [_view(columns, number, run, buffer) for number in range(len(columns))]
                for chunks in zip(*(it.split(_CHUNK_ELEMENTS) for it in flat), strict=True):
                    yield run.position, chunks
                done += sum(it.nbytes for it in flat)
            pipeline.release(buffer)
            if progress:
                progress(done, total)
            signals.deliver()


def _share(columns: Sequence[Column]) -> int:
    """Each column has an equal part of a buffer."""
    return _BATCH_BYTES // _ALIGNMENT // len(columns) * _ALIGNMENT


def _batches(columns: Sequence[Column]) -> Iterator[list[_Run]]:
    batch: list[_Run] = []
    used, share = 0, _share(columns)
    for position, tensors in enumerate(zip(*(it.tensors for it in columns), strict=True)):
        start, count = 0, math.prod(tensors[0].shape)
        item = max(ITEM_SIZES[tensor.dtype] for tensor in tensors)
        while start < count:
            stop = min(count, start + (share - used) // item)
            batch.append(_Run(position, start, stop, used))
            used, start = used + (stop - start) * item, stop
            used += -used % _ALIGNMENT
            if used == share:
                yield batch
                batch, used = [], 0
    if batch:
        yield batch


def _view(columns: Sequence[Column], number: int, run: _Run, buffer: Buffer) -> torch.Tensor:
    dtype = tensor_bytes.dtype_of(columns[number].tensors[run.position].dtype)
    return buffer.typed(number * _share(columns) + run.at, run.stop - run.start, dtype)


def _fill(columns: Sequence[Column], batch: list[_Run], buffer: Buffer) -> None:
    for number, column in enumerate(columns):
        reads = []
        for run in batch:
            tensor, rest = column.tensors[run.position], _view(columns, number, run, buffer)
            for box in boxes.flat_range(tensor.shape, run.start, run.stop):
                reads.append(ReadItem(tensor.handle, box, rest[: box.volume].view(box.size)))
                rest = rest[box.volume :]
        column.fill(reads)
