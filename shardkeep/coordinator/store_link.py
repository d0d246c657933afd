"""A job's connection to the c10d Store: messages of any size, and a deadline on every call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from shardkeep.errors import RankLostError
from shardkeep.threads import Crew, StalledError, Watch

T = TypeVar("T")

_PART_BYTES = 4 << 20  # A value over 8 MiB ends the connection.
_KEYS_PER_REQUEST = 128
_CLOSED = object()


class StoreLink:
    """Calls go through a thread of their own, because a Store's timeout does not fire when its
    host is frozen, and through a client of their own, because a call holds up others on the same.
    """

    def __init__(self, store: Any, watch: Watch) -> None:
        # If this process hosts the Store, holding the original keeps it up for the clones, even
        # after `destroy_process_group`.
        self._original = store
        # Waiting for the Store is no sign of life, so it is not counted on the job's watch.
        self._crew = Crew("store", 1, Watch(watch.timeout, watch.clock))
        self._client: Any = None
        try:
            self._client = self.call(lambda _: store.clone())
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[Any], T]) -> T:
        """Call `function` with the Store."""
        try:
            if self._client is _CLOSED or self._crew.stalled:
                raise StalledError
            return self._crew.result(self._crew.submit(function, self._client), "calling the Store")
        except (StalledError, RuntimeError) as error:
            why = "does not answer" if isinstance(error, StalledError) else "has gone"
            where = getattr(self._original, "underlying_store", self._original)
            while hasattr(where, "underlying_store"):
                where = where.underlying_store
            at = f" at {where.host}:{where.port}" if hasattr(where, "host") else ""
            raise RankLostError(
                f"The job's c10d Store{at} {why}. Its host, usually that of rank 0, has died or "
                "is cut off. Restart the job: it will resume from the newest commit."
            ) from error

    def hurry(self, seconds: float) -> None:
        """From now on, wait no longer than this for the Store."""
        self._crew.watch.timeout = min(seconds, self._crew.watch.timeout)

    def post(self, key: str, data: bytes) -> int:
        """Set a message, and return its number of parts. `key` appears last."""
        parts = [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)] or [b""]

        def send(store: Any) -> None:
            for number, part in enumerate(parts[1:], 1):
                store.set(f"{key}/{number}", part)
            store.set(key, len(parts).to_bytes(2, "big") + parts[0])

        self.call(send)
        return len(parts)

    def collect(self, keys: Sequence[str]) -> list[bytes]:
        """The messages at keys that are known to exist."""

        def whole(store: Any, key: str, head: bytes) -> bytes:
            count = int.from_bytes(head[:2], "big")
            return b"".join([head[2:], *(store.get(f"{key}/{n}") for n in range(1, count))])

        def receive(store: Any) -> list[bytes]:
            heads = get_all(store, keys)
            return [whole(store, key, head) for key, head in zip(keys, heads, strict=True)]

        return self.call(receive)

    def retract(self, key: str, parts: int) -> None:
        keys = [*(f"{key}/{number}" for number in range(1, parts)), key]
        self.call(lambda store: [store.delete_key(key) for key in keys])

    def close(self) -> None:
        self._client = _CLOSED
        self._crew.close()
        self._original = None


def get_all(store: Any, keys: Sequence[str]) -> list[bytes]:
    batches = (keys[at : at + _KEYS_PER_REQUEST] for at in range(0, len(keys), _KEYS_PER_REQUEST))
    return [value for batch in batches for value in store.multi_get(list(batch))]
