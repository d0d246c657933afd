"""Checks the CRCs of another tool's files where each rank has read only a part of what one covers.

The CRCs of adjacent parts can be combined, so only bytes that no rank has wanted are read for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.formats.files import PartCrc
from shardkeep.formats.foreign_source import ForeignSource


class _Parts(NamedTuple):
    extent: str
    """The same on all ranks that read the same bytes."""
    parts: Sequence[PartCrc]


_COLLECT = Round[Sequence[_Parts], Sequence[_Parts]]("crcs")


def check(channel: Channel, source: ForeignSource) -> None:
    """Collective, after the tensors have been filled. Damage is raised on every rank."""
    own = {f"{it.file.location} {it.start} {it.crc}": it for it in source.partly_read()}
    with channel.round(_COLLECT) as collecting:
        if reports := collecting.gather([_Parts(key, it.parts()) for key, it in own.items()]):
            collecting.scatter(_assign(reports))
    with channel.all_or_none("check crcs"):
        source.check_parts({own[it.extent]: it.parts for it in collecting.answer})


def _assign(reports: Sequence[Sequence[_Parts]]) -> list[list[_Parts]]:
    """Give all ranks' parts of each extent to one of the ranks that have read from it."""
    readers: dict[str, list[int]] = {}
    parts: dict[str, set[PartCrc]] = {}
    for rank, report in enumerate(reports):
        for key, some in report:
            readers.setdefault(key, []).append(rank)
            parts.setdefault(key, set()).update(some)
    assigned: list[list[_Parts]] = [[] for _ in reports]
    for turn, (key, ranks) in enumerate(readers.items()):
        assigned[ranks[turn % len(ranks)]].append(_Parts(key, list(parts[key])))
    return assigned
