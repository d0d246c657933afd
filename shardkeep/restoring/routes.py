"""Who reads each range that ranks want, and the way it takes to the others. All of it is pure.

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
"""Stands for the root, where a node's number could stand."""


class Range(NamedTuple):
    file: int
    """The rank whose shard it lies in, or -1 for the manifest."""
    start: int
    stop: int


Wants = Sequence[tuple[int, tuple[int, ...], bytes]]
"""A rank's ranges by file and by the nodes whose copies have failed it, with their ends packed."""


class Holdings(NamedTuple):
    """Which nodes have which files."""

    node_of: Sequence[int]
    holders: Sequence[Sequence[int]]
    """For each shard, and last for the manifest."""


class Plan(NamedTuple):
    """It leaves out the ranges that whoever wants them had best read alone."""

    teams: Sequence[Sequence[int]]
    routes: bytes
    """Rows of a range, the team that wants it, the rank that reads it, and from which node."""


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


def plan(wants: Sequence[Wants], holdings: Holdings | None, turn: int) -> Plan:
    """Another `turn` picks other nodes to read from, where there is a choice."""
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
    teams: dict[tuple[int, ...], int] = {}
    ways: dict[object, tuple[int, Iterator[tuple[int, int]]] | None] = {}
    rows = []
    # By their starts, so that all shards, and so all nodes that hold one, are read side by side.
    for (start, file, stop, failed), who in sorted(wanters.items()):
        nodes = [n for n in holdings.holders[file] if n not in failed] if holdings else []
        if (key := (who, *nodes)) not in ways:
            team = tuple(sorted(rank for group in who for rank in groups[group]))
            readers = _readers(team, {node: members[node] for node in nodes}, file, turn)
            number = teams.setdefault(team, len(teams)) if readers else 0
            ways[key] = (number, itertools.cycle(readers)) if readers else None
        if way := ways[key]:
            rows.append((file, start, stop, way[0], *next(way[1])))
    return Plan(list(teams), np.array(rows, "<i8").tobytes())


def _readers(
    team: Sequence[int], holders: dict[int, list[int]], file: int, turn: int
) -> list[tuple[int, int]]:
    """The ranks that take turns to read for a team, each with its source. None if each can."""
    if not holders:
        first = file % len(team)
        return [(rank, ROOT) for rank in (*team[first:], *team[:first])] if team[1:] else []
    if turn:  # A link has failed, and one of the nodes may be out of reach.
        node = list(holders)[turn % len(holders)]
        is_at_home = set(team) <= {rank for ranks in holders.values() for rank in ranks}
        return [] if is_at_home else [(holders[node][team[0] % len(holders[node])], node)]
    wanting = set(team)
    inside = [(rank, node) for node, ranks in holders.items() for rank in ranks if rank in wanting]
    if len(inside) == len(team):
        return []
    return inside or [(ranks[team[0] % len(ranks)], node) for node, ranks in holders.items()]


def parts_of(rank: int, planned: Plan) -> list[Part]:
    rows = np.frombuffer(planned.routes, "<i8").reshape(-1, 6)
    mine = [number for number, team in enumerate(planned.teams) if _at(team, rank) is not None]
    tags = np.flatnonzero(np.isin(rows[:, 3], mine) | (rows[:, 4] == rank))
    parts = []
    for tag, (file, start, stop, number, reader, source) in zip(
        tags.tolist(), rows[tags].tolist(), strict=True
    ):
        team = planned.teams[number]
        position, top = _at(team, rank), _at(team, reader)
        parent: int | None = None
        if top is None:  # The reader does not want it, and hands it to one that does.
            top, parent = reader % len(team), reader
        if position is None:
            parent, children = None, [team[top]]
        else:
            depth = (position - top) % len(team)
            if depth:
                parent = team[position - (1 << depth.bit_length() - 1)]
            steps = (1 << power for power in range(depth.bit_length(), len(team).bit_length()))
            children = [team[(position + s) % len(team)] for s in steps if depth + s < len(team)]
        is_wanted = position is not None
        parts.append(Part(tag, Range(file, start, stop), is_wanted, source, parent, children))
    return parts


def _at(team: Sequence[int], rank: int) -> int | None:
    position = bisect.bisect_left(team, rank)
    return position if position < len(team) and team[position] == rank else None
