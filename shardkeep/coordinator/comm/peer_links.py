"""Bytes between ranks, over gloo groups of two that are private to one job or one restore."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Protocol

from shardkeep.common import records
from shardkeep.common.deadline import Deadline
from shardkeep.common.lazy import dist, torch
from shardkeep.common.threads import bounded, note_progress
from shardkeep.coordinator.comm.endpoint import UNLINKED, Delivery, Endpoint
from shardkeep.errors import RankLostError, log

ADVICE = (
    "If that rank lives, check the network between the nodes, or name the interface in "
    "GLOO_SOCKET_IFNAME."
)
_GAVE_UP, _DID_NOT_COME = "this rank gave up", "the other rank did not come to connect"
CONSEQUENCES = (_GAVE_UP, _DID_NOT_COME)
"""The reasons for which a link fails only because another one has."""
_LONGEST_TO_CONNECT = 20.0
_UNUSED_TAG = (1 << 31) - 1
_SOURCE_LINE = re.compile(r"^\[[^\]]*\]\s*|\. This is typically.*", re.DOTALL)


class _Channel(Protocol):
    rank: int
    deadline: Deadline

    @property
    def endpoint(self) -> Endpoint | None: ...


class PeerLinks:
    """One rank's links. Several threads may send and receive at once, under different tags.

    No call raises because a peer has died or is cut off. It returns False, as does every later
    call on that link. What that means is for the next round to say, which can name a lost rank.
    """

    def __init__(self, channel: _Channel, name: str = "link") -> None:
        """Links that are made after the same round need different names."""
        self.failures: dict[int, str] = {}
        """Why each link that has failed did so."""
        self._channel, self._name = channel, name
        self._pairs: dict[int, Any] = {}
        # A round follows a link's failure, and the two together must not take much over a timeout.
        self._timeout = channel.deadline.timeout / 4

    def connect(self, peers: Iterable[int]) -> None:
        """Make the links that are missing. Each peer does so too, after the same round."""
        rank, endpoint = self._channel.rank, self._channel.endpoint

        def order(peer: int) -> tuple[int, int, int]:
            """All ranks connect in this order, in which few wait for one another."""
            distance, low = abs(peer - rank), min(peer, rank)
            return distance, low // distance % 2, low

        for peer in sorted(set(peers) - self._pairs.keys() - self.failures.keys(), key=order):
            assert endpoint is not None
            if self.failures:  # Each further link could take as long to fail.
                self.failures[peer] = _GAVE_UP
                continue
            prefix = endpoint.key_of_round(self._name, *sorted((rank, peer)))
            client = endpoint.connections.link_client()
            client.cap_timeout(2 * self._timeout)
            try:
                made = client.call(functools.partial(self._pair, prefix, peer))
            except RankLostError:
                # gloo retries beyond its own deadline. If the Store has gone, the next round tells.
                made = TimeoutError("no connection could be made")
                endpoint.connections.drop_link_client()
            if isinstance(made, Exception):
                self._fail(peer, made)
            else:
                self._pairs[peer] = made
            note_progress(self._channel.deadline)

    def _pair(self, prefix: str, peer: int, store: Any) -> Any:
        """The group, or why there is none. It may return long after it was given up."""
        mine, keys = int(self._channel.rank > peer), dist.PrefixStore(prefix, store)
        timeout = timedelta(seconds=min(self._timeout, _LONGEST_TO_CONNECT))
        try:
            made: Any = dist.ProcessGroupGloo(keys, mine, 2, timeout)
        except dist.DistStoreError:
            made = RuntimeError(_DID_NOT_COME)
        except (RuntimeError, AttributeError) as error:
            made = RuntimeError(str(error))
        if keys.add("done", 1) == 2:  # Each end reads both of gloo's addresses.
            for key in ("0/0", "0/1", "done"):
                keys.delete_key(key)
        return made

    def send(self, peers: Iterable[int], data: memoryview, tag: int) -> bool:
        """Returns once each of the peers has asked for the bytes, and they are on their way."""
        begun = [(peer, self._begin("send", peer, data, tag)) for peer in peers]
        # Every send must end before `data` may change, so this does not stop at the first failure.
        succeeded = [self._wait(peer, work) for peer, work in begun]
        return all(succeeded)

    def receive(self, peer: int, buffer: memoryview, tag: int) -> bool:
        return self._wait(peer, self._begin("recv", peer, buffer, tag))

    def _begin(self, verb: str, peer: int, data: memoryview, tag: int) -> Any:
        """Start a transfer, and return gloo's handle for it. None if the link has failed."""
        pair = self._pairs.get(peer)
        if pair is None or peer in self.failures:
            return None
        tensor = torch.frombuffer(data, dtype=torch.uint8)
        try:
            return getattr(pair, verb)([tensor], int(peer > self._channel.rank), tag)
        except RuntimeError as error:
            self._fail(peer, error)
            return None

    def _wait(self, peer: int, work: Any) -> bool:
        if work is None:
            return False
        try:
            work.wait(timedelta(seconds=self._timeout))
        except RuntimeError as error:
            self._fail(peer, error)
            return False
        note_progress(self._channel.deadline)
        return True

    def _fail(self, peer: int, error: Exception) -> None:
        self.failures.setdefault(peer, _SOURCE_LINE.sub("", str(error)).rstrip("."))

    def closed(self) -> list[int]:
        """The peers whose link has failed, or was closed at their end, as it is when they die."""
        found = list(self.failures)
        for peer, pair in list(self._pairs.items()):
            try:  # gloo refuses a transfer at once if it has seen the connection close.
                self._receive_nothing(peer, pair)
            except RuntimeError:
                found.append(peer)
        return sorted(set(found))

    def _receive_nothing(self, peer: int, pair: Any) -> Any:
        nothing = [torch.empty(1, dtype=torch.uint8)]
        return pair.recv(nothing, int(peer > self._channel.rank), _UNUSED_TAG)

    def relay(self, delivery: Delivery, from_store: Callable[[], bytes]) -> bytes:
        """Get a round's answer from this rank's parent, and send it to its children.

        The Store has the answer too, so a link that fails costs only time.
        """
        if delivery.parent is None and not delivery.children:
            return from_store()
        # In another thread, since gloo's waits do not end for a signal.
        deadline = self._channel.deadline.dependent()
        relay = functools.partial(self._relay, delivery, from_store)
        try:
            return bounded(relay, deadline, "passing on an answer")
        except BaseException:
            self.cut()
            raise

    def _relay(self, delivery: Delivery, from_store: Callable[[], bytes]) -> bytes:
        parent, endpoint = delivery.parent, self._channel.endpoint
        self.connect(peer for peer in (parent, *delivery.children) if peer is not None)
        data = bytearray(delivery.size)
        has_come = parent is not None and self.receive(parent, memoryview(data), 0)
        if not (has_come and records.checksum(data) == delivery.checksum):
            data = bytearray(from_store())
        self.send(delivery.children, memoryview(data), 0)
        if self.failures and endpoint:
            peer, why = next(iter(self.failures.items()))
            log.warning(
                "The link between ranks %d and %d failed: %s. Large records go by the Store. %s",
                *(self._channel.rank, peer, why, ADVICE),
            )
            endpoint.client.set(endpoint.key(UNLINKED))
        return bytes(data)

    def cut(self) -> None:
        """End every transfer on this rank's links, at both ends. Safe to call again."""
        for peer, pair in list(self._pairs.items()):
            self.failures.setdefault(peer, _GAVE_UP)
            # A gloo group has no call that closes it, but a wait that runs out does so.
            with contextlib.suppress(RuntimeError):
                self._receive_nothing(peer, pair).wait(timedelta(milliseconds=1))

    def reset(self) -> None:
        """Drop all links. Every rank does so, after a round has told of a failure."""
        self._pairs, self.failures = {}, {}

    def close(self) -> None:
        """Safe to call again."""
        self._pairs = {}
