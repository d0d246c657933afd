"""Which ranks share a node, and where each rank's second copy goes. All of it is pure."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardkeep.errors import UsageError, some


class RankLocation(NamedTuple):
    """What a rank knows of where it runs."""

    token: str
    machine: str
    host: str
    local: str


@dataclass(frozen=True)
class Topology:
    """Nodes are numbered in the order of their lowest ranks."""

    node_of: Sequence[int]
    """For each rank."""
    partners: Sequence[int]
    """For each node, the one that keeps its second copy. The only node of a job has itself."""
    names: Sequence[str]
    """For each node, as messages give it."""

    @functools.cached_property
    def members(self) -> list[list[int]]:
        """Each node's ranks. The first is its keeper, which writes its records and clears up."""
        members: list[list[int]] = [[] for _ in self.partners]
        for rank, node in enumerate(self.node_of):
            members[node].append(rank)
        return members

    @functools.cached_property
    def receivers(self) -> dict[int, int]:
        """For each rank that has one, the rank that writes the second copy of its shard."""
        return {
            rank: self.members[partner][position % len(self.members[partner])]
            for node, partner in enumerate(self.partners)
            for position, rank in enumerate(self.members[node])
            if partner != node
        }

    def held_by(self, node: int) -> list[int]:
        """The ranks whose shards a node holds."""
        return [r for r, own in enumerate(self.node_of) if node in (own, self.partners[own])]


def topology_of(seats: Sequence[RankLocation]) -> Topology:
    by_token: dict[str, list[RankLocation]] = defaultdict(list)
    for seat in seats:
        by_token[seat.token].append(seat)
    for sharers in by_token.values():
        if len(hosts := {seat.machine: seat.host for seat in sharers}) > 1:
            raise UsageError(
                f"`local` ({sharers[0].local}) is shared by the machines {some(hosts.values())}, "
                "so one loss could take both copies of a save. Choose a directory on each "
                "machine's own disk or tmpfs. If it was copied from one to the others, empty it."
            )
    numbers = {token: number for number, token in enumerate(by_token)}
    firsts = [sharers[0] for sharers in by_token.values()]
    return Topology(
        [numbers[seat.token] for seat in seats],
        partners_of([seat.machine for seat in firsts]),
        [f"{seat.local} on {seat.host}" for seat in firsts],
    )


def partners_of(machines: Sequence[str]) -> list[int]:
    """Each node pairs with the one half-way round, and if their number is odd, three form a ring.

    A machine's nodes are put side by side first. So a partner is on another machine unless one
    machine has more than half of the nodes.
    """
    first: dict[str, int] = {}
    order = sorted(
        range(len(machines)),
        key=[first.setdefault(m, n) for n, m in enumerate(machines)].__getitem__,
    )
    partners = list(range(len(order)))
    if len(order) % 2 and len(order) > 1:
        ring = [order.pop(), order.pop(len(order) // 2), order.pop(0)][::-1]
        for node, partner in zip(ring, [*ring[1:], ring[0]], strict=True):
            partners[node] = partner
    half = len(order) // 2
    for low, high in zip(order[:half], order[half : 2 * half], strict=True):
        partners[low], partners[high] = high, low
    return partners
