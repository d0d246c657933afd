"""Rounds between the ranks and the coordinator, over the c10d Store and never over collectives."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from shardkeep import errors
from shardkeep.common.deadline import Deadline
from shardkeep.common.records import pack, unpack
from shardkeep.coordinator.comm.endpoints import Hub, Spoke
from shardkeep.coordinator.comm.heartbeats import Listener
from shardkeep.errors import CheckpointError, RankLostError, StorageError, UsageError, some

T = TypeVar("T")

_IF_ABSENT = (
    "Either it has died or frozen, or it has not made the call, as happens when a call is under "
    "`if rank == 0`. See that rank's log."
)
_IF_UNDER_WAY = (
    "It had made the call, and has since died, been interrupted or cut off, or stood still, as in "
    "a `state_dict` that blocks or a call that holds the GIL. See that rank's log."
)


def join(process_group: Any, collective: bool, deadline: Deadline) -> Channel:
    """The channel of the job that this process belongs to."""
    import torch.distributed as dist

    if not collective:
        if process_group is not None:
            raise UsageError("Pass `process_group` or `collective=False`, not both.")
        return Channel(None, 0, 1, deadline)
    if process_group is None and dist.is_available() and dist.is_initialized():
        process_group = dist.group.WORLD
    if process_group is None:
        if os.environ.get("WORLD_SIZE", "1").strip() not in ("", "0", "1"):
            raise UsageError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so each "
                "process would take itself for rank 0. Call `init_process_group` first, or pass "
                "`collective=False` if this process is to act alone."
            )
        return Channel(None, 0, 1, deadline)
    if not isinstance(process_group, dist.ProcessGroup):
        raise UsageError(
            "`process_group` is not a group that this rank is in. Only its members make the call."
        )
    size = process_group.size()
    store = process_group.get_group_store() if size > 1 else None
    return Channel(store, process_group.rank(), size, deadline)


class Channel:
    """In a round every rank reports, rank 0 decides, and every rank gets the same answer.

    One thread uses a channel at a time. A rank that is working, or waiting on something with a
    deadline of its own, shows so in its heartbeat; the others wait for as long as that changes.
    """

    def __init__(self, store: Any, rank: int, size: int, deadline: Deadline) -> None:
        self.rank = rank
        self.size = size
        self.deadline = deadline
        self.host = socket.gethostname()
        self.ranks_on_host = 1
        self.broken: CheckpointError | None = None
        self.was_answered = False
        """Whether the last round reached its end, be it with an error."""
        self.failed_with: type[Exception] | None = None
        """The class of the error, if this rank's own report raised one in the last round."""
        self.end: Hub | Spoke | None = None
        self._hosts = {rank: self.host}
        """Only rank 0 knows them all."""
        self._all_have_come: bool | None = None
        """Whether every rank has joined the present call; None if nobody marks the calls."""
        if size == 1:
            return
        self.end = end = (
            Spoke(store, rank, size, deadline, self._listener)
            if rank
            else Hub(store, size, deadline, self._listener)
        )
        try:
            end.open()
            self._hosts[0], usual, others = self.agree("hello", lambda: self.host, self._count)
            self.ranks_on_host = others.get(self.host, usual)
        except BaseException:
            end.close()
            raise

    def _count(self, hosts: list[str]) -> tuple[str, int, dict[str, int]]:
        """Rank 0's host, the usual number of ranks on a host, and the hosts that have another."""
        self._hosts, counts = dict(enumerate(hosts)), Counter(hosts)
        ((usual, _),) = Counter(counts.values()).most_common(1)
        return self.host, usual, {host: count for host, count in counts.items() if count != usual}

    def run_call(self, call: Callable[[], T]) -> T:
        """Make the rounds of one collective call. If it is interrupted, the others hear at once."""
        self._all_have_come = False
        try:
            return call()
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._break(interrupt, None)
            raise

    def hurry(self) -> None:
        """The program is leaving on an error, perhaps because a rank has died.

        From now on, no rank waits long for one that shows no sign of life. A round with live ranks
        still takes as long as it needs.
        """
        self.deadline.is_leaving = True
        if self.end:
            self.end.hurry()

    def name(self, ranks: Sequence[int]) -> str:
        """For a message. Only rank 0 can add every rank's host."""
        named = some(f"{r} (on {self._hosts[r]})" if r in self._hosts else r for r in ranks)
        return f"rank {named}" if len(ranks) == 1 else f"ranks {named}"

    def agree(
        self,
        topic: str,
        report: Callable[[], Any] = lambda: None,
        decide: Callable[[list[Any]], Any] = lambda reports: None,
        rescue: Callable[[CheckpointError], CheckpointError] = lambda error: error,
    ) -> Any:
        """Run `report` on every rank, then `decide` on rank 0, and return its result everywhere.

        If any of them raises, every rank raises the same error, which `rescue` may first replace
        on rank 0. Reports and answers are what msgpack can carry; lists arrive as tuples.
        """
        if self.broken:
            raise type(self.broken)(f"This job's ranks have lost touch. Earlier: {self.broken}")
        cause: BaseException | None = None
        self.was_answered, self.failed_with = False, None
        end = self.end
        try:
            if end:
                end.in_round = True
            try:
                message = pack((topic, None, report()))
            except Exception as error:
                cause, message = error, pack((topic, _flatten(error), None))
                self.failed_with = type(error)
            if isinstance(end, Spoke):
                answer = end.ask(message)
            else:
                try:
                    messages = [unpack(data) for data in (message, *(end.gather() if end else ()))]
                    answer = pack((None, decide(self._reports(topic, messages))))
                except Exception as error:
                    cause = cause or error
                    answer = pack((_flatten(rescue(_revive(_flatten(error)))), None))
                if end:
                    end.tell(answer)
        except BaseException as error:  # The ranks are no longer in the same round.
            self._break(error, cause)
            raise
        if end:
            end.in_round = False
        self.was_answered = True
        if self._all_have_come is not None:
            self._all_have_come = True
        failure, result = unpack(answer)
        if failure is None:
            return result
        shared = _revive(failure)
        if isinstance(shared, RankLostError):
            self._break(shared, cause)
        raise shared from (cause.__cause__ if isinstance(cause, CheckpointError) else cause)

    def agree_keeping(
        self,
        topic: str,
        work: Callable[[], tuple[T, Any]],
        decide: Callable[[list[Any]], Any],
        rescue: Callable[[CheckpointError], CheckpointError] = lambda error: error,
    ) -> tuple[T, Any]:
        """`agree`, where `work` gives something that this rank keeps, and then its report."""
        kept: list[T] = []

        def report() -> Any:
            mine, message = work()
            kept.append(mine)
            return message

        answer = self.agree(topic, report, decide, rescue)
        return kept[0], answer

    def _reports(self, topic: str, messages: list[Any]) -> list[Any]:
        for rank, (theirs, _, _) in enumerate(messages):
            if theirs != topic:
                raise UsageError(
                    f"Rank 0 is at `{topic}` but {self.name([rank])} is at `{theirs}`. "
                    "Every rank must make the same calls in the same order."
                )
        failed = {rank: failure for rank, (_, failure, _) in enumerate(messages) if failure}
        if not failed:
            return [result for _, _, result in messages]
        # Damage leads to a fallback, which must not hide another rank's error of another kind.
        kind, text, number = min(failed.values(), key=lambda f: f[0] == "CorruptCheckpointError")
        alike = [rank for rank, failure in failed.items() if failure[1] == text]
        if len(alike) < self.size:
            others = [rank for rank in failed if rank not in alike]
            also = f" It also failed on {self.name(others)}." if others else ""
            text = f"On {self.name(alike)}: {text}{also}"
        raise _revive((kind, text, number))

    def _break(self, error: BaseException, cause: BaseException | None) -> None:
        if self.size > 1 and not self.broken:
            lost = isinstance(error, RankLostError)
            if lost and cause and not isinstance(cause, RankLostError):
                # This rank's own failure may be why the others are silent: it left a collective.
                error.args = (f"{error} Before that, this rank had failed: {cause}",)
            self.broken = RankLostError(str(error) if lost else f"{error!r} on rank {self.rank}.")
        if self.end and self.broken:
            self.end.fall_silent()

    def _listener(self) -> Listener:
        hint = _IF_UNDER_WAY if self._all_have_come else _IF_ABSENT
        return Listener(self.rank, self.deadline, self.name, hint)

    def close(self) -> None:
        """Leave. Safe to call again."""
        if self.end:
            self.end.close()


def _flatten(error: BaseException) -> tuple[str, str, int | None]:
    public = (k for k in type(error).__mro__ if k.__module__ == errors.__name__)
    if (kind := next(public, None)) is None:
        return CheckpointError.__name__, f"{type(error).__name__}: {error}", None
    number = getattr(error, "errno", None)
    return kind.__name__, getattr(error, "strerror", None) or str(error), number


def _revive(failure: Sequence[Any]) -> CheckpointError:
    kind, text, number = failure
    return StorageError(number, text) if number else getattr(errors, kind)(text)
