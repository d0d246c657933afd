"""Which ranks share a node, and where each rank's second copy goes."""

from __future__ import annotations

import dataclasses
import functools
import socket
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardkeep.common.machine import machine
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import UsageError, some
from shardkeep.local_tier.node import Node


class RankLocation(NamedTuple):
    """What a rank knows of where it runs."""

    token: str
    """The same for all ranks that share one `local` directory."""
    machine: str
    host: str
    local: str


@dataclasses.dataclass(frozen=True)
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
        """Each node's ranks. The first is its leader, which stores its records and cleans up."""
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

    def is_leader(self, rank: int) -> bool:
        return self.members[self.node_of[rank]][0] == rank

    def held_by(self, node: int) -> list[int]:
        """The ranks whose shards a node holds."""
        return [r for r, own in enumerate(self.node_of) if node in (own, self.partners[own])]


_DISCOVER = Round[RankLocation, tuple[Any, ...]]("nodes")


def discover_topology(channel: Channel, node: Node) -> Topology:
    """Collective: learn which ranks share a node."""
    with channel.round(_DISCOVER) as discovering:
        location = RankLocation(node.token(), machine(), socket.gethostname(), node.local.url)
        if locations := discovering.gather(location):
            discovering.broadcast(dataclasses.astuple(topology_of(locations)))
    topology = Topology(*discovering.answer)
    if len(topology.partners) == 1:
        warning = (
            f"This job has one node ({topology.names[0]}), so a fast save has no second copy. It "
            "survives the loss of the job's processes, but not that of `local` or of the machine."
        )
        shared_warnings.announce_or_stop(channel, [warning])
    return topology


def topology_of(locations: Sequence[RankLocation]) -> Topology:
    by_token: dict[str, list[RankLocation]] = defaultdict(list)
    for it in locations:
        by_token[it.token].append(it)
    for sharers in by_token.values():
        if len(hosts := {it.machine: it.host for it in sharers}) > 1:
            raise UsageError(
                f"`local` ({sharers[0].local}) is shared by the machines {some(hosts.values())}, "
                "so one loss could take both copies of a save. Choose a directory on each "
                "machine's own disk or tmpfs. If it was copied from one to the others, empty it."
            )
    numbers = {token: number for number, token in enumerate(by_token)}
    firsts = [sharers[0] for sharers in by_token.values()]
    return Topology(
        [numbers[it.token] for it in locations],
        partners_of([it.machine for it in firsts]),
        [f"{it.local} on {it.host}" for it in firsts],
    )


def partners_of(machines: Sequence[str]) -> list[int]:
    """Pair each node with the one half-way round. If their number is odd, three form a ring.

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
