"""The second copy: each rank sends its shard to the partner node, which checks every block."""

from __future__ import annotations

import contextlib
import queue
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardkeep.common.schema import Shard
from shardkeep.common.threads import DaemonThreadPool, Task, ensuring
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.errors import CheckpointError
from shardkeep.local_tier.node import Node, SpareSink
from shardkeep.local_tier.topology import Topology
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.arrangement import File
from shardkeep.shard_io.write.shard_writer import Written

_CHUNK_BYTES = 4 << 20
_THREADS = 2
"""In each direction, so that the disk and the network work side by side."""
_HEAD = struct.Struct("<3Q")
_HEAD_TAG, _INDEX_TAG, _FIRST_TAG = range(3)


def _tag_at(offset: int) -> int:
    return _FIRST_TAG + offset // _CHUNK_BYTES


class CutOffError(CheckpointError):
    """A link has failed, perhaps because the rank at its other end had an error of its own."""

    def __init__(self, peer: int, why: str) -> None:
        self.peer, self.why = peer, why


class _Incoming(NamedTuple):
    sender: int
    shard: Shard
    encoded_index: bytes
    stream: ShardStream
    sink: SpareSink
    file: File


class Exchange:
    """One rank's part. Its links and its buffers last from save to save."""

    def __init__(self, channel: Channel, node: Node, cluster: Topology) -> None:
        self.links = PeerLinks(channel)
        self._rank, self._watch, self._node = channel.rank, channel.deadline, node
        self._receiver = cluster.receivers.get(channel.rank)
        self._senders = [rank for rank, to in cluster.receivers.items() if to == channel.rank]
        self._buffers: queue.SimpleQueue[Buffer] = queue.SimpleQueue()

    def run(self, folder: StoragePath, own: Written) -> dict[int, Shard]:
        """Send this rank's shard, and make those that it is sent durable. Returns those.

        All ranks call it after the same round. After a failure on any, all drop their links.
        """
        if (receiver := self._receiver) is None:
            return {}
        doing = f"copying {folder} between nodes"
        sending, receiving = (
            DaemonThreadPool(name, _THREADS, self._watch) for name in ("send", "receive")
        )
        sends: list[Task[None]] = []
        receipts: list[Task[None]] = []
        incoming: list[_Incoming] = []
        failures: list[BaseException] = []

        def guarded(step: Callable[..., None], *arguments: Any) -> None:
            """A failure must end the waits of the other steps, here and at the peers."""
            try:
                if not failures:
                    step(*arguments)
            except Exception as error:
                failures.append(error)
                self.links.cut()

        def move_all() -> None:
            self.links.connect([receiver, *self._senders])
            sends.extend(sending.submit(guarded, *it) for it in self._sends(receiver, folder, own))
            incoming.extend(self._greet(sender, folder) for sender in self._senders)
            # By offset, so that no sender waits for another's whole shard.
            for offset in range(
                0, max((it.stream.size for it in incoming), default=0), _CHUNK_BYTES
            ):
                unfinished = (it for it in incoming if offset < it.stream.size)
                receipts.extend(
                    receiving.submit(guarded, self._take, it, offset) for it in unfinished
                )
            for task in receipts:
                receiving.result(task, doing)
            for it in () if failures else incoming:
                it.sink.finish(it.encoded_index, receiving)
            for task in sends:
                sending.result(task, doing)

        def stop() -> None:
            for workers, tasks in ((sending, sends), (receiving, receipts)):
                workers.drain(tasks)
                workers.close()
            for it in incoming:
                it.sink.discard()

        ensuring(stop, lambda: guarded(move_all))
        try:
            if failures:
                raise min(failures, key=lambda error: isinstance(error, CutOffError))
        finally:
            failures.clear()
        return {it.sender: it.shard for it in incoming}

    def _sends(
        self, receiver: int, folder: StoragePath, written: Written
    ) -> Iterator[tuple[Any, ...]]:
        """The steps that send a shard. What the pool no longer holds is read from its file."""
        own = written.shard
        index = Record.index(folder, own, self._rank).read()
        stream = ShardStream(folder, own, self._rank, index)
        in_pool = {
            start + at: chunk[at : at + _CHUNK_BYTES]
            for start, chunk in written.in_pool.items()
            for at in range(0, len(chunk), _CHUNK_BYTES)
        }

        def send(data: bytes | memoryview, tag: int) -> None:
            view = data if isinstance(data, memoryview) else memoryview(bytearray(data))
            self._require(receiver, self.links.send([receiver], view, tag))

        def send_from_file(offset: int) -> None:
            with self._chunk(stream, offset) as (data, tag):
                stream.read_blocks(data, offset)
                send(data, tag)

        yield send, _HEAD.pack(*own.file_sizes, own.index_size, own.index_checksum), _HEAD_TAG
        yield send, index, _INDEX_TAG
        for offset in range(0, stream.size, _CHUNK_BYTES):
            if len(in_pool.get(offset, b"")) == min(_CHUNK_BYTES, stream.size - offset):
                yield send, in_pool[offset], _tag_at(offset)
            else:
                yield send_from_file, offset

    def _greet(self, sender: int, folder: StoragePath) -> _Incoming:
        def receive(size: int, tag: int) -> memoryview:
            data = memoryview(bytearray(size))
            self._require(sender, self.links.receive(sender, data, tag))
            return data

        size, index_size, checksum = _HEAD.unpack(receive(_HEAD.size, _HEAD_TAG))
        shard, index = Shard((size,), index_size, checksum), receive(index_size, _INDEX_TAG)
        Record.index(folder, shard, sender).check_blocks(index, 0)
        stream = ShardStream(folder, shard, sender, bytes(index))
        sink = SpareSink(self._node, folder, sender)
        return _Incoming(sender, shard, bytes(index), stream, sink, sink.add(stream.size))

    def _take(self, it: _Incoming, offset: int) -> None:
        with self._chunk(it.stream, offset) as (data, tag):
            self._require(it.sender, self.links.receive(it.sender, data, tag))
            it.stream.check_blocks(data, offset)
            it.sink.write(it.file, offset, data)

    @contextlib.contextmanager
    def _chunk(self, stream: ShardStream, offset: int) -> Iterator[tuple[memoryview, int]]:
        """Room for the chunk at that offset, and its tag. After a failure it is not used again."""
        try:
            buffer = self._buffers.get_nowait()
        except queue.Empty:
            buffer = Buffer(_CHUNK_BYTES)
        yield buffer.view[: stream.size - offset], _tag_at(offset)
        self._buffers.put(buffer)

    def _require(self, peer: int, has_worked: bool) -> None:
        if not has_worked:
            # The first link to fail takes this rank's others with it.
            raise CutOffError(*next(iter(self.links.trouble.items()), (peer, "it is closed")))

    def close(self) -> None:
        self._buffers = queue.SimpleQueue()
        self.links.close()
