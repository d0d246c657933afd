"""Who reads each range that ranks want, and its route to the others. All of it is pure.

A range is read by one rank, from its own node or from the root. It then spreads through the ranks
that want it as a binomial tree, so a rank has a few links however many replicas there are.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

ROOT = -1
"""In place of a node's number: read from the root."""


class Range(NamedTuple):
    file: int
    """The rank whose shard it lies in, or -1 for the manifest."""
    start: int
    stop: int


Wants = Sequence[tuple[int, tuple[int, ...], bytes]]
"""A rank's ranges, as (file, nodes whose copy has failed, packed starts and stops)."""


class Holdings(NamedTuple):
    """Which nodes have which files."""

    node_of: Sequence[int]
    holders: Sequence[Sequence[int]]
    """For each shard, and last for the manifest."""


class Plan(NamedTuple):
    """The routes of one round. A range that is best read alone has none."""

    receiver_sets: Sequence[Sequence[int]]
    routes: bytes
    """For each range: its file, start and stop, its receiver set, its reader, and which node."""


class Part(NamedTuple):
    """What one rank does for one range. Every rank does its parts in the order of their tags."""

    tag: int
    range: Range
    is_wanted: bool
    source: int
    parent: int | None
    """The rank that sends it; None if this one reads it."""
    children: list[int]


def wants_of(ranges: Iterable[tuple[Range, tuple[int, ...]]]) -> Wants:
    ends: dict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    for (file, start, stop), failed in ranges:
        ends[file, failed] += start, stop
    return [(*key, np.array(numbers, "<i8").tobytes()) for key, numbers in ends.items()]


def plan(wants: Sequence[Wants], holdings: Holdings | None, link_failures: int) -> Plan:
    """Each further link failure picks other nodes to read from, where there is a choice."""
    alike: dict[tuple[int, tuple[int, ...], bytes], list[int]] = defaultdict(list)
    for rank, some in enumerate(wants):
        for want in some:
            alike[want].append(rank)
    groups = list(alike.values())
    wanters: dict[tuple[int, int, int, tuple[int, ...]], tuple[int, ...]] = defaultdict(tuple)
    for group, (file, failed, ends) in enumerate(alike):
        for start, stop in np.frombuffer(ends, "<i8").reshape(-1, 2).tolist():
            wanters[start, file, stop, failed] += (group,)

    members: dict[int, list[int]] = defaultdict(list)
    for rank, node in enumerate(holdings.node_of if holdings else ()):
        members[node].append(rank)
    receiver_sets: dict[tuple[int, ...], int] = {}
    readers_for: dict[object, tuple[int, Iterator[tuple[int, int]]] | None] = {}
    rows = []
    # By their starts, so that all shards, and so all nodes that hold one, are read side by side.
    for (start, file, stop, failed), who in sorted(wanters.items()):
        nodes = [n for n in holdings.holders[file] if n not in failed] if holdings else []
        if (key := (who, *nodes)) not in readers_for:
            receivers = tuple(sorted(rank for group in who for rank in groups[group]))
            readers = _readers(
                receivers, {node: members[node] for node in nodes}, file, link_failures
            )
            number = receiver_sets.setdefault(receivers, len(receiver_sets)) if readers else 0
            readers_for[key] = (number, itertools.cycle(readers)) if readers else None
        if chosen := readers_for[key]:
            rows.append((file, start, stop, chosen[0], *next(chosen[1])))
    return Plan(list(receiver_sets), np.array(rows, "<i8").tobytes())


def _readers(
    receivers: Sequence[int], holders: dict[int, list[int]], file: int, link_failures: int
) -> list[tuple[int, int]]:
    """The ranks that take turns to read, each with its source. Empty if all can read alone."""
    if not holders:
        first = file % len(receivers)
        return (
            [(rank, ROOT) for rank in (*receivers[first:], *receivers[:first])]
            if receivers[1:]
            else []
        )
    if link_failures:  # A link has failed, and one of the nodes may be out of reach.
        node = list(holders)[link_failures % len(holders)]
        is_at_home = set(receivers) <= {rank for ranks in holders.values() for rank in ranks}
        return [] if is_at_home else [(holders[node][receivers[0] % len(holders[node])], node)]
    wanting = set(receivers)
    inside = [(rank, node) for node, ranks in holders.items() for rank in ranks if rank in wanting]
    if len(inside) == len(receivers):
        return []
    return inside or [(ranks[receivers[0] % len(ranks)], node) for node, ranks in holders.items()]


def parts_of(rank: int, planned: Plan) -> list[Part]:
    rows = np.frombuffer(planned.routes, "<i8").reshape(-1, 6)
    mine = [
        number
        for number, receivers in enumerate(planned.receiver_sets)
        if _at(receivers, rank) is not None
    ]
    tags = np.flatnonzero(np.isin(rows[:, 3], mine) | (rows[:, 4] == rank))
    parts = []
    for tag, (file, start, stop, number, reader, source) in zip(
        tags.tolist(), rows[tags].tolist(), strict=True
    ):
        receivers = planned.receiver_sets[number]
        position, top = _at(receivers, rank), _at(receivers, reader)
        parent: int | None = None
        if top is None:  # The reader does not want it, and hands it to one that does.
            top, parent = reader % len(receivers), reader
        if position is None:
            parent, children = None, [receivers[top]]
        else:
            depth = (position - top) % len(receivers)
            if depth:
                parent = receivers[position - (1 << depth.bit_length() - 1)]
            steps = (1 << power for power in range(depth.bit_length(), len(receivers).bit_length()))
            children = [
                receivers[(position + s) % len(receivers)]
                for s in steps
                if depth + s < len(receivers)
            ]
        is_wanted = position is not None
        parts.append(Part(tag, Range(file, start, stop), is_wanted, source, parent, children))
    return parts


def _at(receivers: Sequence[int], rank: int) -> int | None:
    position = bisect.bisect_left(receivers, rank)
    return position if position < len(receivers) and receivers[position] == rank else None
