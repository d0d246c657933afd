"""The ranks that make one export together, and how they all open the same source."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep.common import arguments, signals
from shardkeep.common.deadline import Deadline
from shardkeep.common.schema import Source, Step
from shardkeep.coordinator.comm import channel as channels
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UsageError,
    some,
)
from shardkeep.offline import loading
from shardkeep.restoring import sources
from shardkeep.restoring.averaging import LocatedAverage
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath

_CHOOSE = Round[Step, str | None]("choose")


class ExportRanks:
    """Lets the ranks of an export agree. One process has no rounds, so its errors stay its own."""

    def __init__(self, channel: channels.Channel) -> None:
        self._channel = channel
        self.rank, self.size, self.deadline = channel.rank, channel.size, channel.deadline

    @classmethod
    def alone(cls, deadline: Deadline) -> ExportRanks:
        return cls(channels.join(None, False, deadline))

    def all_or_none(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Collective: the block succeeds on every rank, or raises on every rank."""
        return self._channel.all_or_none(name) if self.size > 1 else contextlib.nullcontext()

    def agree(self, name: str, report: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Collective: rank 0 calls `decide` with all the reports, and all get its result."""
        if self.size == 1:
            return decide([report])
        with self._channel.round(Round[Any, Any](name)) as agreeing:
            if reports := agreeing.gather(report):
                agreeing.broadcast(decide(reports))
        return agreeing.answer

    def with_source(self, location: StoragePath, step: Step, use: Callable[[Source], None]) -> None:
        """Collective `loading.with_source`: every rank reads the checkpoint that rank 0 chose."""
        if self.size == 1:
            return loading.with_source(location, step, use)
        selector = None
        while True:
            with self._channel.round(_CHOOSE) as choosing:
                if steps := choosing.gather(step):
                    selector = selector or _selector(location, steps)
                    choosing.broadcast(selector.choose_directory_name())
            try:
                with contextlib.ExitStack() as stack:
                    with self.all_or_none("open"):
                        source = sources.open_chosen(location, choosing.answer)
                        stack.callback(source.close)
                    return use(source)
            except CorruptCheckpointError as error:
                if choosing.answer is None:
                    raise
                with self.all_or_none("reject"):
                    if selector:
                        selector.reject(str(error))

    def with_average(self, average: LocatedAverage, use: Callable[[Source], None]) -> None:
        """Collective: the same for an average. It starts over if retention changes an input.

        A thinned input then gives what is left of it, and a deleted one ends in an error.
        """
        for restarts_left in reversed(range(len(average.locations) + 1)):
            names = self.agree("choose", average.summary(), average.choose)
            try:
                with contextlib.ExitStack() as stack:
                    with self.all_or_none("open"):
                        source = average.open(names, self.rank, self.size)
                        stack.callback(source.close)
                    return use(source)
            except CheckpointNotFoundError:
                if not restarts_left:
                    raise


@contextlib.contextmanager
def join(collective: bool) -> Iterator[ExportRanks]:
    """All ranks of the default process group, or this process alone."""
    collective = arguments.checked_flag("collective", collective)
    with (
        signals.deferred(),
        contextlib.closing(channels.join(None, collective, Deadline())) as channel,
        channel.call(),
    ):
        yield ExportRanks(channel)


def _selector(location: StoragePath, steps: list[Step]) -> CheckpointSelector:
    if len(set(steps)) > 1:
        raise UsageError(f"The ranks passed different steps: {some(dict.fromkeys(steps))}.")
    return CheckpointSelector(location, arguments.wanted_step(steps[0]), falls_back=False)
