"""A job's connection to the c10d Store: messages of any size, and a deadline on every call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from shardkeep.common.deadline import Deadline
from shardkeep.common.lazy import dist
from shardkeep.common.threads import DaemonThreadPool, StalledError, Task
from shardkeep.errors import RankLostError, UsageError

T = TypeVar("T")

_PART_BYTES = 4 << 20  # A value over 8 MiB ends the connection.
_KEYS_PER_REQUEST = 256  # The Store's time for one request grows with the square of its keys.
_ABSENT = b"\xffabsent"
_CLOSED = object()


class StoreClient:
    """One connection to the Store, with a thread that makes its calls.

    The thread is needed because a Store's own timeout does not fire when its host is frozen. The
    connection is private because a blocking call would hold up training's calls on a shared one.
    """

    def __init__(self, store: Any, deadline: Deadline) -> None:
        # If this process hosts the Store, holding the original keeps it up for the clones, even
        # after `destroy_process_group`.
        self._original = store
        # Waiting for the Store is no sign of life, so it gets a deadline of its own.
        self._workers = DaemonThreadPool("store", 1, Deadline(deadline.timeout, deadline.clock))
        self._client: Any = None
        try:
            self._client = self.call(lambda _: _cloned(store))
        except BaseException:
            self.close()
            raise

    def clone(self) -> StoreClient:
        """A further connection to the same Store."""
        return StoreClient(self._original, self._workers.deadline)

    def call(self, function: Callable[[Any], T]) -> T:
        """Call `function` with the Store."""
        return self.result(self.begin(function))

    def set(self, key: str, value: bytes = b"") -> None:
        self.call(lambda store: store.set(key, value))

    def begin(self, function: Callable[[Any], T]) -> Task[T]:
        """Start a call. It has no deadline until someone asks for its `result`."""
        if self._client is _CLOSED or self._workers.is_abandoned:
            raise self.lost("does not answer")
        return self._workers.submit(function, self._client)

    def result(self, task: Task[T]) -> T:
        try:
            return self._workers.result(task, "calling the Store")
        except (StalledError, RuntimeError) as error:
            why = "does not answer" if isinstance(error, StalledError) else "has gone"
            raise self.lost(why) from error

    @property
    def address(self) -> tuple[str, int] | None:
        """The host and the port, if it is a TCPStore."""
        store = _innermost(self._original)
        return (store.host, store.port) if hasattr(store, "host") else None

    def lost(self, why: str) -> RankLostError:
        at = " at {}:{}".format(*self.address) if self.address else ""
        return RankLostError(
            f"The job's c10d Store{at} {why}. Its host, usually that of rank 0, has died, is "
            "cut off, or has no file descriptor left (`shardkeep doctor` checks that). Restart the "
            "job: it will resume from the newest commit."
        )

    def cap_timeout(self, seconds: float) -> None:
        """From now on, wait no longer than this for the Store."""
        self._workers.deadline.timeout = min(seconds, self._workers.deadline.timeout)

    def give_up(self) -> None:
        """Make no further call, and do not wait for the one under way."""
        self._workers.is_abandoned = True

    def close(self) -> None:
        self._client = _CLOSED
        self._workers.close()
        self._original = None


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _cloned(store: Any) -> Any:
    try:
        return store.clone()
    except dist.DistError:
        raise
    except (RuntimeError, AttributeError) as error:
        raise UsageError(
            f"The process group's Store ({type(_innermost(store)).__name__}) has no `clone`, and "
            "Shardkeep needs connections of its own, which never hold up training. Start the job "
            "on a TCPStore or a FileStore, as `torchrun --rdzv-backend=c10d` does."
        ) from error


def peek(store: Any, key: str) -> bytes | None:
    """A key's value, or None. Unlike `get`, it takes one request and never waits."""
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return None if value == _ABSENT else value


def set_all(store: Any, values: Mapping[str, bytes]) -> None:
    """Set many small values in few requests.

    A key may be set a second time after someone has seen it, though not once the next request has
    begun: a TCPStore carries out the part of a request that it has, and later starts over.
    """
    pairs = list(values.items())
    for at in range(0, len(pairs), _KEYS_PER_REQUEST):
        store.multi_set(*map(list, zip(*pairs[at : at + _KEYS_PER_REQUEST], strict=True)))


def post(store: Any, key: str, data: bytes) -> int:
    """Set a message, and return its number of parts. `key` appears last."""
    parts = [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)] or [b""]
    for number, part in enumerate(parts[1:], 1):
        store.set(f"{key}/{number}", part)
    store.set(key, len(parts).to_bytes(2, "big") + parts[0])
    return len(parts)


def _whole(store: Any, key: str, head: bytes) -> bytes:
    count = int.from_bytes(head[:2], "big")
    return b"".join([head[2:], *(store.get(f"{key}/{number}") for number in range(1, count))])


def fetch(store: Any, key: str) -> bytes:
    """A message that is known to exist."""
    return _whole(store, key, peek(store, key) or b"")


def collect(store: Any, keys: Sequence[str]) -> list[bytes]:
    """The messages at keys that are known to exist."""
    batches = (keys[at : at + _KEYS_PER_REQUEST] for at in range(0, len(keys), _KEYS_PER_REQUEST))
    heads = [value for batch in batches for value in store.multi_get(list(batch))]
    return [_whole(store, key, head) for key, head in zip(keys, heads, strict=True)]


def keys_of(key: str, parts: int) -> list[str]:
    return [*(f"{key}/{number}" for number in range(1, parts)), key]


def retract(store: Any, key: str, parts: int) -> None:
    """Delete a message."""
    for name in keys_of(key, parts):
        store.delete_key(name)
