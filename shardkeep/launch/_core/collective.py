"""For an adapter that makes a collective call of its own, with no Checkpointer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import Task, ensuring, note_progress, start
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.channel import Channel, join
from shardkeep.launch._core.weights import ordinary_tensors


def collectively(call: Callable[[Channel, contextlib.ExitStack], list[str]]) -> None:
    """Run one collective call over the default group, and give the warnings that it returns."""
    channel = join(None, True, Deadline())

    def rounds() -> None:
        with ordinary_tensors(), contextlib.ExitStack() as stack:
            shared_warnings.announce(channel, call(channel, stack))

    ensuring(channel.close, lambda: channel.run_call(rounds))


@contextlib.contextmanager
def in_progress(deadline: Deadline) -> Iterator[None]:
    """Keep the other ranks waiting during a long call that has deadlines of its own."""
    done = Task(lambda: None)

    def tick() -> None:
        while not done.wait(deadline.interval):
            note_progress(deadline)

    try:
        start(threading.Thread(target=tick, name="shardkeep-tick", daemon=True))
        yield
    finally:
        done.run()
