"""Warnings in a collective call: every rank's filters see its own, and each is shown only once."""

from __future__ import annotations

from collections.abc import Sequence

from shardkeep.common import records
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.errors import warn


def _speakers(channel: Channel, messages: Sequence[str]) -> list[bool]:
    """For each message, whether this is the lowest rank that has it."""

    def lowest(reports: Sequence[Sequence[int]]) -> dict[int, int]:
        return {key: rank for rank in reversed(range(len(reports))) for key in reports[rank]}

    keys = [records.checksum(records.pack(message)) for message in messages]
    speakers = channel.agree("warn", lambda: keys, lowest)
    return [speakers[key] == channel.rank for key in keys]


def announce(channel: Channel, messages: Sequence[str]) -> None:
    """Give this rank's warnings. Every rank calls it, with or without any."""
    for message, speaks in zip(messages, _speakers(channel, messages), strict=True):
        warn(message, speaks=speaks)


def announce_or_stop(channel: Channel, messages: Sequence[str]) -> None:
    """`announce`; and if a filter makes a warning an error on any rank, all of them raise it."""
    speakers = _speakers(channel, messages)

    def give() -> None:
        for message, speaks in zip(messages, speakers, strict=True):
            warn(message, speaks=speaks)

    channel.agree("warned", give)
