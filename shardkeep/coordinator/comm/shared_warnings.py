"""Warnings in a collective call: every rank's filters see its own, and each is shown only once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shardkeep.common import records
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import warn

_WARN = Round[Sequence[int], Mapping[int, int]]("warn")
"""From each rank's warnings, as checksums, to the lowest rank that has each."""


def announce(channel: Channel, messages: Sequence[str]) -> None:
    """Give this rank's warnings. Every rank calls it, with or without any."""
    _give(messages, _is_shown_here(channel, messages))


def announce_or_stop(channel: Channel, messages: Sequence[str]) -> None:
    """Like `announce`. If a filter makes a warning an error on any rank, all ranks raise it."""
    is_shown = _is_shown_here(channel, messages)
    with channel.all_or_none("warned"):
        _give(messages, is_shown)


def _give(messages: Sequence[str], is_shown: Sequence[bool]) -> None:
    for message, shows in zip(messages, is_shown, strict=True):
        warn(message, speaks=shows)


def _is_shown_here(channel: Channel, messages: Sequence[str]) -> list[bool]:
    keys = [records.checksum(records.pack(message)) for message in messages]
    with channel.round(_WARN) as lowest:
        if reports := lowest.gather(keys):
            ranks = reversed(range(channel.size))
            lowest.broadcast({key: rank for rank in ranks for key in reports[rank]})
    return [lowest.answer[key] == channel.rank for key in keys]
