"""Small records that many ranks need: one rank reads each, and the Store hands it round."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from shardkeep.common.threads import ensuring
from shardkeep.coordinator.comm import store_client
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.errors import RankLostError


def share(
    channel: Channel,
    wanted: Callable[[], Collection[int]],
    fetch: Callable[[Sequence[int]], Mapping[int, bytes]],
    take: Callable[[int, bytes], None],
) -> None:
    """Records have numbers. Each that several ranks want is fetched once, and given to `take`.

    One that only a single rank wants, or that `fetch` leaves out, is left to whoever needs it.
    """
    if (end := channel.end) is None:
        return

    def want() -> tuple[Collection[int], bytes]:
        numbers = wanted()
        return numbers, _packed(numbers)

    def popular(reports: Sequence[bytes]) -> bytes:
        counts = np.bincount(np.concatenate([_unpacked(report) for report in reports]))
        return _packed(np.flatnonzero(counts > 1).tolist())

    mine, answer = channel.agree_keeping("want", want, popular)
    if not len(numbers := _unpacked(answer)):
        return
    posted: dict[int, int] = {}

    def post() -> list[int]:
        for number, data in fetch(numbers[channel.rank :: channel.size].tolist()).items():
            posted[number] = end.link.call(_posting(end.key("shared", number), data))
        # A reply shows that the Store has taken all that was sent before.
        end.link.call(lambda store: store.check([end.key("shared")]))
        return list(posted)

    def receive(there: bytes) -> None:
        ours = sorted(set(_unpacked(there).tolist()).intersection(mine))
        keys = [end.key("shared", number) for number in ours]
        found = end.link.call(lambda store: store_client.collect(store, keys))
        for number, data in zip(ours, found, strict=True):
            take(number, data)

    def rounds() -> None:
        there = channel.agree("post", post, lambda it: _packed([n for r in it for n in r]))
        channel.agree("receive", lambda: receive(there))

    def retract(store: Any) -> None:
        for number, parts in posted.items():
            store_client.retract(store, end.key("shared", number), parts)

    def clear_up() -> None:
        with contextlib.suppress(RankLostError):
            if not channel.broken:  # Otherwise a rank might wait for a key that has gone.
                end.link.call(retract)

    ensuring(clear_up, rounds)


def _posting(key: str, data: bytes) -> Callable[[Any], int]:
    return lambda store: store_client.post(store, key, data)


def _packed(numbers: Collection[int]) -> bytes:
    """As runs, since a rank mostly wants neighbours or everything."""
    order = np.array(sorted(numbers), dtype="<i4")
    starts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
    return np.stack([order[starts], np.diff(starts, append=len(order))], 1).astype("<i4").tobytes()


def _unpacked(data: bytes) -> Any:
    runs = np.frombuffer(data, "<i4").reshape(-1, 2)
    return np.concatenate([np.empty(0, int), *(np.arange(at, at + n) for at, n in runs.tolist())])
