"""Copies device tensors into the pool after `save` has returned, and notices if they have changed.

The tensors are fingerprinted twice, slab by slab: in the pause, and during the copy. The second
time, a slab is first gathered into scratch memory on the device, and both the fingerprint and the
copy read that. So exactly the bytes that arrive are checked, however briefly a tensor was changed.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardkeep.common import devices, tensor_bytes
from shardkeep.common.batching import batches
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import WriteBatch
from shardkeep.common.threads import note_progress
from shardkeep.errors import StateChangedError, some
from shardkeep.shard_io.buffers import PINNED_PIECE_BYTES, Buffer
from shardkeep.shard_io.write import device_fingerprint
from shardkeep.shard_io.write.device_fingerprint import ROW_BYTES, RowSums, rows_for

_QUEUED_SLABS = 32
"""Enough to keep the link busy, and too few to fill CUDA's queue, which would block other calls."""


class _Segment(NamedTuple):
    """Some bytes of one item."""

    position: int
    """The item's, in the batch."""
    source: torch.Tensor
    address: int
    """Where `source` lay in the pause."""
    offset: int
    """Where it goes in the pool."""

    def part(self, start: int, stop: int) -> _Segment:
        if stop - start == self.source.nbytes:  # Most are whole, and slicing takes microseconds.
            return self
        source = self.source[start:stop]
        return _Segment(self.position, source, self.address + start, self.offset + start)


class _Transfer(NamedTuple):
    """Bytes `start` to `stop` of a gathered slab, and their `offset` in the pool."""

    start: int
    stop: int
    offset: int


class DeferredCopy:
    """Call `add` for each range of the deferred items and `fingerprint` in the pause, then `run`.

    It keeps the tensors' memory alive, so the caller may drop them meanwhile.
    """

    def __init__(self, batch: WriteBatch, buffer: Buffer, deadline: Deadline) -> None:
        self._path_of, self._buffer, self._deadline = batch.path_of, buffer, deadline
        self._sources: dict[int, torch.Tensor] = {}
        for position in batch.optimizer_positions:
            match batch.parts(position):
                # Any other item would first have to be copied on the device, in full.
                case [torch.Tensor(is_cuda=True) as tensor] if tensor_bytes.is_dense(tensor):
                    self._sources[position] = tensor_bytes.as_bytes(tensor)
        self.is_deferred = np.zeros(len(batch.sizes), dtype=bool)
        """For each item of the batch."""
        self.is_deferred[list(self._sources)] = True
        self._segments: dict[torch.device, list[_Segment]] = defaultdict(list)
        self._slabs: dict[torch.device, list[list[_Segment]]] = {}
        self._expected: dict[torch.device, torch.Tensor] = {}

    def add(self, position: int, start: int, stop: int, offset: int) -> None:
        """Bytes `start` to `stop` of this item are to go to `offset` in the pool."""
        source = self._sources[position][start:stop]
        self._segments[source.device].append(_Segment(position, source, source.data_ptr(), offset))

    def fingerprint(self, streams: devices.SideStreams) -> None:
        """The caller's stream must be idle. The side stream then keeps this scratch for `run`."""
        for device, segments in self._segments.items():
            self._slabs[device] = slabs = _in_slabs(segments)
            with streams.on(device):
                sums = RowSums((it.source.nbytes for it in segments), device)
                for slab in slabs:
                    sums.add([it.source for it in slab])
                self._expected[device] = sums.wait()

    def run(self, streams: devices.SideStreams) -> None:
        """Returns once all has arrived. Raises `StateChangedError` if any of it has changed."""
        for device, segments in self._segments.items():
            with streams.on(device):
                try:
                    found = self._copy(device)
                finally:  # Copies that are still queued must not land in a later save's chunks.
                    devices.Marker([device]).wait()
            ends = np.cumsum([rows_for(it.source.nbytes) for it in segments])
            rows = np.flatnonzero(found.numpy() != self._expected[device].numpy())
            self._refuse(segments[at] for at in np.unique(np.searchsorted(ends, rows, "right")))

    def _copy(self, device: torch.device) -> torch.Tensor:
        sums = RowSums((it.source.nbytes for it in self._segments[device]), device)
        queued: deque[devices.Marker] = deque()
        for slab in self._slabs[device]:
            # Offloading may have resized a storage to nothing. Reading it would crash the device.
            self._refuse(it for it in slab if it.source.data_ptr() != it.address)
            gathered = sums.add([it.source for it in slab])
            for start, stop, offset in _transfers(slab):
                self._buffer.take(offset, gathered, start, stop)
            del gathered  # The next slab can have its memory.
            queued.append(devices.Marker([device]))
            if len(queued) > _QUEUED_SLABS:
                queued.popleft().wait()
            note_progress(self._deadline)
        return sums.wait()

    def _refuse(self, changed: Iterable[_Segment]) -> None:
        if positions := sorted({it.position for it in changed}):
            raise StateChangedError(
                f"{some(map(self._path_of, positions))} changed after `save` had returned, while "
                "`overlap=True` was still copying the state. That save was dropped, and later ones "
                "copy everything before they return. Leave out `overlap`, or call `wait()` before "
                "anything but `optimizer.step()` changes a parameter or an optimizer's state."
            )


def _in_slabs(segments: Sequence[_Segment]) -> list[list[_Segment]]:
    """Cut the segments at whole rows, and pack them into slabs that fit the scratch memory."""
    sizes = (it.source.nbytes for it in segments)
    return [
        [segments[piece.item].part(piece.start, piece.stop) for piece in batch]
        for batch in batches(sizes, device_fingerprint.SLAB_BYTES, ROW_BYTES)
    ]


def _transfers(slab: Iterable[_Segment]) -> list[_Transfer]:
    """One for each run of segments that are neighbours in the slab and in one pinned piece."""
    transfers: list[_Transfer] = []
    start, end_in_pool = 0, None
    for segment in slab:
        stop = start + segment.source.nbytes
        follows = segment.offset == end_in_pool and transfers[-1].stop == start
        if follows and segment.offset % PINNED_PIECE_BYTES:
            transfers[-1] = transfers[-1]._replace(stop=stop)
        else:
            transfers.append(_Transfer(start, stop, segment.offset))
        start, end_in_pool = rows_for(stop) * ROW_BYTES, segment.offset + segment.source.nbytes
    return transfers
