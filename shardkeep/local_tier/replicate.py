"""The second copy: each rank sends its shard to the partner node, which checks every block."""

from __future__ import annotations

import contextlib
import functools
import queue
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardkeep.common.schema import Shard
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.peer_links import PeerLinks
from shardkeep.errors import CheckpointError
from shardkeep.local_tier.node import Node, SpareSink
from shardkeep.local_tier.topology import Topology
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.arrangement import File
from shardkeep.shard_io.write.shard_writer import WrittenShard

_CHUNK_BYTES = 4 << 20
_THREADS = 2
"""In each direction, so that the disk and the network work side by side."""
_HEADER = struct.Struct("<3Q")
_HEADER_TAG, _INDEX_TAG, _FIRST_TAG = range(3)


def _tag_at(offset: int) -> int:
    return _FIRST_TAG + offset // _CHUNK_BYTES


class LinkError(CheckpointError):
    """A link has failed, perhaps because the rank at its other end had an error of its own."""

    def __init__(self, peer: int, why: str) -> None:
        self.peer, self.why = peer, why


class _Incoming(NamedTuple):
    """A shard that this rank is receiving."""

    sender: int
    shard: Shard
    encoded_index: bytes
    stream: ShardStream
    sink: SpareSink
    file: File


class Replicator:
    """One rank's part. Its links and its buffers last from save to save."""

    def __init__(self, channel: Channel, node: Node, topology: Topology) -> None:
        self.links = PeerLinks(channel)
        channel.watch(self.links)
        self._rank, self._deadline, self._node = channel.rank, channel.deadline, node
        self._receiver = topology.receivers.get(channel.rank)
        self._senders = [rank for rank, to in topology.receivers.items() if to == channel.rank]
        self._buffers: queue.SimpleQueue[Buffer] = queue.SimpleQueue()
        self._errors: list[Exception] = []

    def run(self, folder: StoragePath, own: WrittenShard) -> dict[int, Shard]:
        """Send this rank's shard, and make those that it receives durable. Returns those.

        All ranks call it after the same round. After a failure on any, all must reset their links.
        """
        if self._receiver is None:
            return {}
        try:
            with contextlib.ExitStack() as stack, self._cutting_links_on_error():
                incoming = self._exchange(self._receiver, folder, own, stack)
            if self._errors:  # A link's error is most likely a consequence of the others.
                raise min(self._errors, key=lambda error: isinstance(error, LinkError))
        finally:
            self._errors.clear()
        return {it.sender: it.shard for it in incoming}

    def _exchange(
        self, receiver: int, folder: StoragePath, own: WrittenShard, stack: contextlib.ExitStack
    ) -> list[_Incoming]:
        doing = f"copying {folder} between nodes"
        sinks = stack.enter_context(
            contextlib.ExitStack()
        )  # Discarded once the threads have ended.
        sending = stack.enter_context(DaemonThreadPool("send", _THREADS, self._deadline))
        receiving = stack.enter_context(DaemonThreadPool("receive", _THREADS, self._deadline))
        sends: list[Task[None]] = []
        receives: list[Task[None]] = []
        stack.callback(sending.drain, sends)
        stack.callback(receiving.drain, receives)

        self.links.connect([receiver, *self._senders])
        sends.extend(sending.submit(self._guarded, it) for it in self._sends(receiver, folder, own))
        incoming = [self._receive_header(sender, folder) for sender in self._senders]
        for it in incoming:
            sinks.callback(it.sink.discard)
        # By offset, so that no sender waits for another's whole shard.
        for offset in range(0, max((it.stream.size for it in incoming), default=0), _CHUNK_BYTES):
            for it in incoming:
                if offset < it.stream.size:
                    receive = functools.partial(self._receive_chunk, it, offset)
                    receives.append(receiving.submit(self._guarded, receive))
        for task in receives:
            receiving.result(task, doing)
        if not self._errors:
            for it in incoming:
                it.sink.finish(it.encoded_index, receiving)
        for task in sends:
            sending.result(task, doing)
        return incoming

    @contextlib.contextmanager
    def _cutting_links_on_error(self) -> Iterator[None]:
        """Keep the error for `run` to raise. Cutting the links ends the waits at both ends."""
        try:
            yield
        except Exception as error:
            self._errors.append(error)
            self.links.cut()

    def _guarded(self, step: Callable[[], None]) -> None:
        if not self._errors:
            with self._cutting_links_on_error():
                step()

    def _sends(
        self, receiver: int, folder: StoragePath, written: WrittenShard
    ) -> Iterator[Callable[[], None]]:
        """The steps that send a shard. What the pool no longer holds is read from its file."""
        shard = written.shard
        index = Record.index(folder, shard, self._rank).read()
        stream = ShardStream(folder, shard, self._rank, index)
        in_pool = {
            start + at: chunk[at : at + _CHUNK_BYTES]
            for start, chunk in written.in_pool.items()
            for at in range(0, len(chunk), _CHUNK_BYTES)
        }
        header = _HEADER.pack(*shard.file_sizes, shard.index_size, shard.index_checksum)
        yield functools.partial(self._send, receiver, memoryview(bytearray(header)), _HEADER_TAG)
        yield functools.partial(self._send, receiver, memoryview(bytearray(index)), _INDEX_TAG)
        for offset in range(0, stream.size, _CHUNK_BYTES):
            if len(in_pool.get(offset, b"")) == min(_CHUNK_BYTES, stream.size - offset):
                yield functools.partial(self._send, receiver, in_pool[offset], _tag_at(offset))
            else:
                yield functools.partial(self._send_from_file, receiver, stream, offset)

    def _send_from_file(self, receiver: int, stream: ShardStream, offset: int) -> None:
        with self._buffer(stream.size - offset) as data:
            stream.read_blocks(data, offset)
            self._send(receiver, data, _tag_at(offset))

    def _receive_header(self, sender: int, folder: StoragePath) -> _Incoming:
        header = self._receive(sender, memoryview(bytearray(_HEADER.size)), _HEADER_TAG)
        size, index_size, checksum = _HEADER.unpack(header)
        shard = Shard((size,), index_size, checksum)
        index = self._receive(sender, memoryview(bytearray(index_size)), _INDEX_TAG)
        Record.index(folder, shard, sender).check_blocks(index, 0)
        stream = ShardStream(folder, shard, sender, bytes(index))
        sink = SpareSink(self._node, folder, sender)
        return _Incoming(sender, shard, bytes(index), stream, sink, sink.add(stream.size))

    def _receive_chunk(self, incoming: _Incoming, offset: int) -> None:
        with self._buffer(incoming.stream.size - offset) as data:
            self._receive(incoming.sender, data, _tag_at(offset))
            incoming.stream.check_blocks(data, offset)
            incoming.sink.write(incoming.file, offset, data)

    @contextlib.contextmanager
    def _buffer(self, at_most: int) -> Iterator[memoryview]:
        """Memory for one chunk. After a failure gloo may still use it, so it is not recycled."""
        try:
            buffer = self._buffers.get_nowait()
        except queue.Empty:
            buffer = Buffer(_CHUNK_BYTES)
        yield buffer.view[:at_most]
        self._buffers.put(buffer)

    def _send(self, receiver: int, data: memoryview, tag: int) -> None:
        if not self.links.send([receiver], data, tag):
            raise self._link_error(receiver)

    def _receive(self, sender: int, into: memoryview, tag: int) -> memoryview:
        if not self.links.receive(sender, into, tag):
            raise self._link_error(sender)
        return into

    def _link_error(self, peer: int) -> LinkError:
        """Blame the first link that failed, since it takes this rank's others with it."""
        return LinkError(*next(iter(self.links.failures.items()), (peer, "it is closed")))

    def close(self) -> None:
        self._buffers = queue.SimpleQueue()
        self.links.close()
