"""For an adapter that makes a collective call of its own, with no Checkpointer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from shardkeep.common import signals
from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import note_progress, start
from shardkeep.coordinator.comm.channel import Channel, join
from shardkeep.coordinator.comm.shared_warnings import announce

__all__ = ["announce", "call", "in_progress"]


@contextlib.contextmanager
def call() -> Iterator[Channel]:
    """A channel over the default process group, for the rounds of one call."""
    with (
        signals.deferred(),
        contextlib.closing(join(None, True, Deadline())) as channel,
        channel.call(),
    ):
        yield channel


@contextlib.contextmanager
def in_progress(deadline: Deadline) -> Iterator[None]:
    """Keep the other ranks waiting during another library's long call, such as a download."""
    done = threading.Event()

    def report_progress() -> None:
        while not done.wait(deadline.interval):
            note_progress(deadline)

    start(threading.Thread(target=report_progress, name="shardkeep-progress", daemon=True))
    try:
        with signals.interruptible():
            yield
    finally:
        done.set()
