"""Who reads each range that ranks want, and its route to the others. All of it is pure.

A range is read by one rank, from its own node or from the root. It then spreads through the ranks
that want it as a binomial tree, so a rank has a few links however many replicas there are.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

ROOT = -1
"""In place of a node's number: read from the root."""
_COLUMNS = 7
"""Of a row in `Plan.routes`."""
_RECEIVER_SET_COLUMN = 4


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


Runs = Sequence[tuple[int, int, int]]
"""Ranks in rising order, as the arguments of `range`s. Replicas mostly take one."""


class Plan(NamedTuple):
    """The routes of one round that concern one rank. A range that is best read alone has none."""

    receiver_sets: Mapping[int, Runs] = {}
    routes: bytes = b""
    """For each range: its tag, file, start, stop, receiver set and reader, and the node to read."""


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


def plan(wants: Sequence[Wants], holdings: Holdings | None, link_failures: int) -> list[Plan]:
    """Returns each rank's plan. Each further link failure picks other nodes to read from.

    Ranks that sent the same report share one `Wants` object. They count as one *kind*, known by
    that object's `id`, so replicas add no work. A *receiver set* is the ranks that want a range,
    and a range's *tag* is its row in the table of all routes.
    """
    ranks_of: dict[int, list[int]] = defaultdict(list)
    for rank, some in enumerate(wants):
        ranks_of[id(some)].append(rank)
    members: dict[int, list[int]] = defaultdict(list)
    for rank, node in enumerate(holdings.node_of if holdings else ()):
        members[node].append(rank)
    ranges, kinds_by_set = _wanted_ranges({kind: wants[it[0]] for kind, it in ranks_of.items()})
    receiver_sets = [{rank for kind in it for rank in ranks_of[kind]} for it in kinds_by_set]

    readers_for: dict[object, Iterator[tuple[int, int]]] = {}
    rows: list[tuple[int, ...]] = []
    tags_by_set: dict[int, list[int]] = defaultdict(list)
    served: dict[int, list[int]] = defaultdict(list)  # By rank, what it reads only for others.
    for start, file, stop, failed, number in ranges:
        nodes = [n for n in holdings.holders[file] if n not in failed] if holdings else []
        if (key := (number, *nodes)) not in readers_for:
            holders = {node: members[node] for node in nodes}
            readers = _readers(receiver_sets[number], holders, file, link_failures)
            readers_for[key] = itertools.cycle(readers)
        if chosen := next(readers_for[key], None):
            tags_by_set[number].append(len(rows))
            if chosen[0] not in receiver_sets[number]:
                served[chosen[0]].append(len(rows))
            rows.append((len(rows), file, start, stop, number, *chosen))

    table = np.array(rows, "<i8").reshape(-1, _COLUMNS)
    runs = {number: _runs(sorted(receiver_sets[number])) for number in tags_by_set}
    sets_by_kind: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for number in tags_by_set:
        for kind in kinds_by_set[number]:
            sets_by_kind[kind] += (number,)
    keys = [(sets_by_kind[id(it)], tuple(served.get(rank, ()))) for rank, it in enumerate(wants)]
    plans = {}
    for numbers, tags in set(keys):
        own = table[sorted(itertools.chain(tags, *(tags_by_set[it] for it in numbers)))]
        used = set(own[:, _RECEIVER_SET_COLUMN].tolist())
        plans[numbers, tags] = Plan({it: runs[it] for it in used}, own.tobytes())
    return [plans[key] for key in keys]


def _wanted_ranges(
    by_kind: Mapping[int, Wants],
) -> tuple[list[tuple[int, int, int, tuple[int, ...], int]], list[list[int]]]:
    """Each range's start, file, stop, failed nodes and receiver set; and the kinds in each set."""
    alike: dict[tuple[int, tuple[int, ...], bytes], list[int]] = defaultdict(list)
    for kind, some in by_kind.items():
        for want in some:
            alike[want].append(kind)
    groups: dict[tuple[int, ...], int] = {}
    wanters: dict[tuple[int, int, int, tuple[int, ...]], list[int]] = defaultdict(list)
    for (file, failed, ends), kinds in alike.items():
        group = groups.setdefault(tuple(kinds), len(groups))
        for start, stop in np.frombuffer(ends, "<i8").reshape(-1, 2).tolist():
            wanters[start, file, stop, failed].append(group)
    sets: dict[tuple[int, ...], int] = {}
    # By their starts, so that all shards, and so all nodes that hold one, are read side by side.
    ranges = [(*it, sets.setdefault(tuple(wanters[it]), len(sets))) for it in sorted(wanters)]
    kinds_of = list(groups)
    return ranges, [[kind for group in it for kind in kinds_of[group]] for it in sets]


def _runs(ranks: Sequence[int]) -> Runs:
    runs: list[tuple[int, int, int]] = []
    for rank in ranks:
        start, stop, step = runs[-1] if runs else (0, 0, 0)
        if runs and (stop == start + 1 or rank == stop - 1 + step):
            runs[-1] = start, rank + 1, rank - stop + 1
        else:
            runs.append((rank, rank + 1, 1))
    return runs


def _readers(
    receivers: set[int], holders: dict[int, list[int]], file: int, link_failures: int
) -> list[tuple[int, int]]:
    """The ranks that take turns to read, each with its source. Empty if all can read alone."""
    if not holders:
        ranks, first = sorted(receivers), file % len(receivers)
        return [(rank, ROOT) for rank in (*ranks[first:], *ranks[:first])] if ranks[1:] else []
    inside = [(r, node) for node, ranks in holders.items() for r in ranks if r in receivers]
    if len(inside) == len(receivers):
        return []
    turn = next(iter(receivers))
    if link_failures:  # A link has failed, and one of the nodes may be out of reach.
        node = list(holders)[link_failures % len(holders)]
        return [(holders[node][turn % len(holders[node])], node)]
    return inside or [(ranks[turn % len(ranks)], node) for node, ranks in holders.items()]


def parts_of(rank: int, planned: Plan) -> list[Part]:
    receiver_sets = {
        number: [receiver for run in runs for receiver in range(*run)]
        for number, runs in planned.receiver_sets.items()
    }
    parts = []
    rows = np.frombuffer(planned.routes, "<i8").reshape(-1, _COLUMNS)
    for tag, file, start, stop, number, reader, source in rows.tolist():
        receivers = receiver_sets[number]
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
