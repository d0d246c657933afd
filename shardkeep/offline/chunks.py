"""Streams the elements of stored tensors through a few buffers, for `diff` and `stats`."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import torch

from shardkeep.common import batching, boxes, signals, tensor_bytes
from shardkeep.common.batching import Piece
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES, Fill, ProgressCallback, ReadItem
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.pipeline import Pipeline
from shardkeep.shard_io.storage.base import StoragePath

_BATCH_BYTES = 16 << 20
_ALIGNMENT = max(ITEM_SIZES.values())
_CHUNK_ELEMENTS = 1 << 15
"""So many float64 values stay in the processor's cache through several passes."""


class TensorList(NamedTuple):
    """Tensors of one source. Lists that are read together have the same shapes, in order."""

    location: StoragePath
    fill: Fill
    tensors: Sequence[StoredTensor]


def read(
    lists: Sequence[TensorList], progress: ProgressCallback | None
) -> Generator[tuple[int, tuple[torch.Tensor, ...]]]:
    """Yield an index into the lists, and a flat chunk of that tensor from each list.

    The chunks are valid until the next yield. Other threads read ahead until the generator is
    closed.
    """
    done, total = 0, sum(tensor.nbytes for it in lists for tensor in it.tensors)
    locations, fill = [it.location for it in lists], functools.partial(_fill, lists)
    with Pipeline(locations, _BATCH_BYTES, 1, f"reading {locations[0]}") as pipeline:
        for batch, buffer in pipeline.read(_batches(lists), fill):
            for piece in batch:
                flat = [_view(lists, number, piece, buffer) for number in range(len(lists))]
                for chunks in zip(*(it.split(_CHUNK_ELEMENTS) for it in flat), strict=True):
                    yield piece.item, chunks
                done += sum(it.nbytes for it in flat)
            pipeline.release(buffer)
            if progress:
                progress(done, total)
            signals.deliver()


def _share(lists: Sequence[TensorList]) -> int:
    """Each list has an equal part of a buffer."""
    return _BATCH_BYTES // _ALIGNMENT // len(lists) * _ALIGNMENT


def _widest(lists: Sequence[TensorList], index: int) -> int:
    """The bytes that each element of these tensors is given in a buffer."""
    return max(ITEM_SIZES[it.tensors[index].dtype] for it in lists)


def _batches(lists: Sequence[TensorList]) -> Iterator[list[Piece]]:
    """The pieces' `start` and `stop` count elements, and `at` counts bytes."""
    widths = [_widest(lists, index) for index in range(len(lists[0].tensors))]
    sizes = (math.prod(it.shape) * n for it, n in zip(lists[0].tensors, widths, strict=True))
    for batch in batching.batches(sizes, _share(lists), _ALIGNMENT):
        yield [
            Piece(index, start // widths[index], stop // widths[index], at)
            for index, start, stop, at in batch
        ]


def _view(lists: Sequence[TensorList], number: int, piece: Piece, buffer: Buffer) -> torch.Tensor:
    dtype = tensor_bytes.dtype_of(lists[number].tensors[piece.item].dtype)
    return buffer.typed(number * _share(lists) + piece.at, piece.stop - piece.start, dtype)


def _fill(lists: Sequence[TensorList], batch: list[Piece], buffer: Buffer) -> None:
    for number, (_, fill, tensors) in enumerate(lists):
        reads = []
        for piece in batch:
            tensor, rest = tensors[piece.item], _view(lists, number, piece, buffer)
            for box in boxes.flat_range(tensor.shape, piece.start, piece.stop):
                reads.append(ReadItem(tensor.handle, box, rest[: box.volume].view(box.size)))
                rest = rest[box.volume :]
        fill(reads)
