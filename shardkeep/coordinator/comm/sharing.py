"""Passes numbered records from rank to rank through the Store, outside a round's messages."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep.coordinator.comm import store_client
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.errors import RankLostError


class SharedRecords:
    """Numbered records in the Store. Each rank deletes its own when the `with` block ends."""

    def __init__(self, channel: Channel) -> None:
        assert channel.endpoint is not None
        self._channel, self._endpoint = channel, channel.endpoint
        self._posted: dict[int, int] = {}
        """By number, the count of a record's parts."""

    def post(self, records: Mapping[int, bytes]) -> None:
        """Other ranks may fetch them after the next round."""
        for number, data in records.items():
            post = functools.partial(store_client.post, key=self._key(number), data=data)
            self._posted[number] = self._endpoint.client.call(post)
        # A reply shows that the Store has taken all that was sent before it.
        self._endpoint.client.call(lambda store: store.check([self._endpoint.key("shared")]))

    def fetch(self, numbers: Sequence[int]) -> dict[int, bytes]:
        """Records that are known to have been posted."""
        keys = [self._key(number) for number in numbers]
        found = self._endpoint.client.call(lambda store: store_client.collect(store, keys))
        return dict(zip(numbers, found, strict=True))

    def _key(self, number: int) -> str:
        return self._endpoint.key("shared", number)

    def __enter__(self) -> SharedRecords:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # If the ranks are not in step, one of them might still wait for a key that has gone.
        is_interrupted = kind is not None and not issubclass(kind, Exception)
        if not (self._channel.broken or is_interrupted):
            with contextlib.suppress(RankLostError):
                self._endpoint.client.call(self._delete)

    def _delete(self, store: Any) -> None:
        for number, parts in self._posted.items():
            store_client.retract(store, self._key(number), parts)
