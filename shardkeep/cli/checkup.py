"""What `doctor` measures on one rank: the bare hardware, and then a save and a restore."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from shardkeep.checkpointer import Checkpointer
from shardkeep.common import devices
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.errors import UsageError
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.markers import RNG, PerRank, Sharded

MIB = 1 << 20
_CHUNK_BYTES = 8 * MIB
ROUNDS = 2
"""The better one counts. The first pays for fresh memory, as only a job's first save does."""


class Checkup:
    """Every rank makes the same calls. Each timed step begins on all of them together."""

    def __init__(
        self, channel: Channel, scratch: StoragePath, device: torch.device, mebibytes: int
    ) -> None:
        self._channel, self._scratch, self._device = channel, scratch, device
        self._count = mebibytes
        self._tensors: list[torch.Tensor] = []
        self.facts: dict[str, Any] = {"pinned": None, "direct_io": None}
        """With the seconds that each step took."""

    def _expected(self, number: int) -> torch.Tensor:
        first = (self._channel.rank * self._count + number) % (1 << 12) << 18
        return torch.arange(first, first + MIB // 4, dtype=torch.int32, device=self._device)

    def timed(self, name: str, step: Callable[[], object]) -> None:
        devices.finish_callers_work()
        began = time.perf_counter()
        step()
        seconds = time.perf_counter() - began
        self.facts[name] = min(seconds, self.facts.get(name, seconds))

    def together(self, name: str, step: Callable[[], object]) -> None:
        with self._channel.all_or_none(name):
            self.timed(name, step)

    def _allocate(self) -> Buffer:
        try:
            buffer = Buffer(self._count * MIB)
            self._tensors = [self._expected(number) for number in range(self._count)]
        except (OSError, MemoryError, RuntimeError) as error:
            raise UsageError(
                f"Cannot make a state of {self._count:,} MiB on {self._device}: {error}. "
                "Free some memory, or pass a smaller --size."
            ) from error
        return buffer

    def measure_hardware(self) -> None:
        """A copy into warm memory, a write with fsync and a read, with no checksums."""
        with self._channel.all_or_none("allocate"):
            buffer = self._allocate()
        for device in devices.asynchronous([self._device]):
            buffer.pin_for(device)
            self.facts["pinned"] = buffer.is_pinned
        starts = range(0, buffer.size, _CHUNK_BYTES)
        files = {at: self._scratch / f"raw-{self._channel.rank}-{at}" for at in starts}

        def copy() -> None:
            for number, tensor in enumerate(self._tensors):
                buffer.take(number * MIB, tensor, 0, MIB)
            devices.finish_callers_work()

        def write(at: int) -> None:
            data = buffer.view[at : at + _CHUNK_BYTES]
            if not self._scratch.is_on_disk:
                return files[at].write_nonatomic(data)
            with files[at].open_atomic(len(data)) as writer:
                writer.write_at(data, 0)

        def read(at: int) -> None:
            files[at].read_into(buffer.view[at : at + _CHUNK_BYTES], 0)

        def each(move: Callable[[int], None]) -> None:
            with DaemonThreadPool(
                "doctor", self._scratch.writes_at_once, self._scratch.deadline
            ) as workers:
                workers.map(move, starts, f"trying {self._scratch}")

        for _ in range(ROUNDS):
            self.together("copy", copy)
            self.together("write", functools.partial(each, write))
            self.together("read", functools.partial(each, read))
        if self._scratch.is_on_disk:
            self.facts["direct_io"] = _reads_directly(files[0].path, buffer)
        with self._channel.all_or_none("remove"):
            each(lambda at: files[at].remove())

    def state(self) -> dict[str, Any]:
        rank, size = self._channel.rank, self._channel.size
        shape, offset = (size * MIB // 4,), (rank * MIB // 4,)
        return {
            "sharded": [Sharded(tensor, shape, offset) for tensor in self._tensors],
            "replicated": torch.arange(999, device=self._device),
            "own": PerRank(rank),
            "rng": RNG(),
        }

    def save_and_restore(self, checkpointer: Checkpointer) -> None:
        state = self.state()
        for step in range(ROUNDS):

            def save(step: int = step) -> None:
                self.timed("pause", lambda: checkpointer.save(step, state))
                checkpointer.wait()

            self.timed("durable", save)
            self.restore(state, lambda: self.timed("restore", lambda: checkpointer.resume(state)))

    def restore(self, state: dict[str, Any], resume: Callable[[], object]) -> None:
        """Empty the state, and note whether `resume` brings it back."""
        for tensor in (*self._tensors, state["replicated"]):
            tensor.zero_()
        state["own"].value = None
        self._channel.barrier("ready")
        resume()
        self.facts["exact"] = self.facts.get("exact", True) and (
            all(torch.equal(it, self._expected(n)) for n, it in enumerate(self._tensors))
            and state["replicated"].tolist() == list(range(999))
            and state["own"].value == self._channel.rank
        )
        self._channel.barrier("ready")


def _reads_directly(path: str, buffer: Buffer) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            return os.preadv(descriptor, [buffer.view[:4096]], 0) > 0
        finally:
            os.close(descriptor)
    return False
