"""`doctor`: tries a cluster's devices, ranks and storage, and says what is wrong or slow."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardkeep.checkpointer import Checkpointer
from shardkeep.cli import store_checkup, terminal, tier_checkup, torchrun
from shardkeep.cli.checkup import MIB, Checkup
from shardkeep.cli.tier_checkup import TierCheckup
from shardkeep.common import devices
from shardkeep.common.deadline import Deadline
from shardkeep.coordinator.comm.channel import Channel, join
from shardkeep.coordinator.comm.messages import Round
from shardkeep.errors import CheckpointError, CorruptCheckpointError, StorageError, UsageError
from shardkeep.local_tier.node import Node
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import locate

Report = dict[str, Any]
Facts = Sequence[dict[str, Any]]

TIMEOUT = 60.0
_VISIBLE_WITHIN = 5.0
_SLOW_FACTOR, _SLOW_SECONDS = 3, 0.5
"""Something is slow if it takes this many times as long as it should, and this much longer."""
_MEASURES = {
    "pause": ("copy",),
    "durable": ("copy", "write"),
    "restore": ("read",),
    "safe": ("copy", "local_write", "exchange"),
}
"""Each with the bare steps that it cannot beat. The last is measured only with `--local`."""
_STEPS = {
    "copy": "copy",
    "write": "write",
    "read": "read",
    "local_write": "write to `local`",
    "exchange": "exchange",
}

_NAME = Round[bool, str]("name")
"""From whether each rank has `--local`, to the name of the scratch folder."""
_UNSEEN = Round[Sequence[int], str]("see")
_FACTS = Round[dict[str, Any], Facts]("facts")


def run(
    root: str,
    options: dict[str, Any],
    mebibytes: int,
    show: Callable[[Report], None],
    local: str | None = None,
) -> Report:
    """Every rank gets the report, and rank 0 shows it before any rank can leave."""
    location = locate(root, options, None, Deadline(TIMEOUT))
    with (
        torchrun.process_group(5 * TIMEOUT),
        contextlib.closing(join(None, True, location.deadline)) as channel,
    ):
        report = _report(channel, location, root, options, mebibytes, local)
        if channel.rank == 0:
            show(report)
            sys.stdout.flush()
        channel.barrier("shown")
        return report


def _device() -> torch.device:
    if not torch.accelerator.is_available():
        return devices.HOST
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    return devices.current() or devices.HOST


def _report(
    channel: Channel,
    location: StoragePath,
    root: str,
    options: dict[str, Any],
    size: int,
    local: str | None,
) -> Report:
    with channel.round(_NAME) as naming:
        if have_local := naming.gather(local is not None):
            if len(set(have_local)) > 1:
                raise UsageError("Pass --local on every node, or on none. The paths may differ.")
            naming.broadcast(f"shardkeep-doctor-{secrets.token_hex(4)}")
    store = store_checkup.check(channel)
    scratch, device = location / naming.answer, _device()
    checkup, tier, error = Checkup(channel, scratch, device, size), None, None
    # No rank makes a folder until this round has shown that all have seen which ones were there.
    with channel.all_or_none("look"):
        absent = list(_absent_folders(location))
        if local is not None:
            Node(local, location)  # It refuses what a job with this root could not use.
            tier = TierCheckup(channel, checkup, Node(local, scratch / "fast"), size)

    url = f"{root.rstrip('/')}/{naming.answer}"
    open_run = functools.partial(
        Checkpointer, keep_last=1, timeout=TIMEOUT, storage_options=options
    )
    try:
        _check_is_shared(channel, scratch)
        checkup.measure_hardware()
        with open_run(f"{url}/run") as checkpointer:
            checkup.save_and_restore(checkpointer)
        if tier:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This job has one node")  # The report says so.
                tier.measure_hardware()
                with open_run(f"{url}/fast", local=local) as checkpointer:
                    tier.save_and_restore(checkpointer)
            channel.barrier("closed")  # Until then, another rank's close may need the files.
    except CheckpointError as failure:
        if channel.broken:
            raise
        error = failure
    finally:
        _remove(scratch, absent, tier)
    with channel.round(_FACTS) as sharing:
        if facts := sharing.gather(checkup.facts | {"host": channel.host, "device": str(device)}):
            sharing.broadcast(facts)
    ranks = sharing.answer
    with channel.all_or_none("left"):
        _remove(scratch, absent, tier)  # Once more, since another rank may have been writing.
    if error is None and (wrong := [r for r, it in enumerate(ranks) if not it["exact"]]):
        error = CorruptCheckpointError(
            f"What {channel.name(wrong)} restored is not what was saved, though every checksum "
            "was right. Test that host's memory and device."
        )
    return {
        "root": location.url,
        "bytes_per_rank": size * MIB,
        "ranks": ranks,
        "store": store and store._asdict(),
        "nodes": tier.nodes if tier else [],
        "seconds": {} if error else _seconds(ranks),
        "error": error and {"kind": type(error).__name__, "message": str(error)},
        "slow": [] if error else list(_slow(ranks, channel.name)),
    }


def _absent_folders(location: StoragePath) -> Iterator[StoragePath]:
    """Those that a scratch folder in a new root would leave behind, innermost first."""
    while location.is_on_disk and not os.path.lexists(location.path):
        yield location
        location = location.parent


def _check_is_shared(channel: Channel, scratch: StoragePath) -> None:
    """Rank 0 must see every rank's file, and every rank its file."""
    with channel.all_or_none("mark"):
        (scratch / f"seen-{channel.rank}").write(b"1")
    with channel.round(_UNSEEN) as looking:
        if reports := looking.gather(_ranks_apart(channel, scratch)):
            ranks = sorted({rank for report in reports for rank in report})
            looking.broadcast(channel.name(ranks) if ranks else "")
    if apart := looking.answer:
        raise StorageError(
            f"{scratch.parent} is not shared: rank 0 and {apart} do not see each "
            "other's files there. Use a file system that all nodes mount, or an object store."
        )


def _ranks_apart(channel: Channel, scratch: StoragePath) -> list[int]:
    """On rank 0, the ranks whose file it cannot see. Any other rank checks rank 0's file."""
    wanted, now = range(1 if channel.rank else channel.size), scratch.deadline.clock.now
    give_up = now() + _VISIBLE_WITHIN
    while True:
        names = scratch.list()
        if not (absent := [r for r in wanted if f"seen-{r}" not in names]) or now() > give_up:
            return [channel.rank] if absent and channel.rank else absent
        time.sleep(scratch.deadline.interval)


def _remove(scratch: StoragePath, made: Sequence[StoragePath], tier: TierCheckup | None) -> None:
    """Each rank removes what it sees, since they may not see the same."""
    if tier:
        tier.remove()
    for run in ("run", "fast"):
        with contextlib.suppress(CheckpointError):
            catalog.delete_root(scratch / run)
    with contextlib.suppress(CheckpointError):
        for name, entry in scratch.list().items():
            if not entry.is_folder:
                (scratch / name).remove()
        for folder in (scratch, *made):
            folder.remove_folder()


def _seconds(ranks: Facts) -> dict[str, dict[str, float]]:
    """On the slowest rank."""
    return {
        name: {
            "measured": max(it[name] for it in ranks),
            "limit": sum(max(it[step] for it in ranks) for step in steps),
        }
        for name, steps in _MEASURES.items()
        if name in ranks[0]
    }


def _is_slow(seconds: float, usual: float) -> bool:
    return seconds > max(_SLOW_FACTOR * usual, usual + _SLOW_SECONDS)


def _slow(ranks: Facts, name: Callable[[Sequence[int]], str]) -> Iterator[str]:
    if lacking := [r for r, it in enumerate(ranks) if it["direct_io"] is False]:
        yield (
            f"There is no direct I/O on {name(lacking)}. Saves go through the page cache, which is "
            "slower and evicts training data. Use another file system if you can."
        )
    if lacking := [r for r, it in enumerate(ranks) if it["pinned"] is False]:
        yield (
            f"Memory cannot be pinned on {name(lacking)}, so copies from the device are slower. "
            "Raise `ulimit -l`, or the container's memlock limit."
        )
    for step in filter(ranks[0].__contains__, _STEPS):
        usual = statistics.median_low(it[step] for it in ranks)
        if slow := [r for r, it in enumerate(ranks) if _is_slow(it[step], usual)]:
            yield (
                f"The {_STEPS[step]} takes up to {max(it[step] for it in ranks):.2f} s on "
                f"{name(slow)}, and {usual:.2f} s on most ranks. Every save or restore waits for "
                "the slowest. Check that host."
            )
    for measure, it in _seconds(ranks).items():
        if _is_slow(it["measured"], it["limit"]):
            what = "time of a fast save" if measure == "safe" else f"{measure} time"
            yield (
                f"The {what} is {it['measured']:.2f} s where the hardware needs "
                f"{it['limit']:.2f} s. Check that each rank has a core to itself, and that the "
                "storage is quick to create and list small files."
            )


def print_report(report: Report) -> None:
    ranks = report["ranks"]
    kinds = sorted({it["device"].partition(":")[0] for it in ranks})
    hosts = terminal.counted(len({it["host"] for it in ranks}), "host")
    terminal.table(
        [
            ("root", report["root"]),
            ("ranks", f"{len(ranks):,} on {hosts}, with tensors on {' and '.join(kinds)}"),
            ("state", f"{terminal.size(report['bytes_per_rank'])} on each rank"),
            *([("store", store_checkup.describe(report["store"]))] if len(ranks) > 1 else []),
        ]
    )
    if report["nodes"]:
        terminal.print_line()
        tier_checkup.print_nodes(report["nodes"])
    titles = {
        "pause": "Pause",
        "durable": "Until durable",
        "restore": "Restore",
        "safe": "Fast save, until safe",
    }
    rows = [
        (
            titles[name],
            f"{it['measured']:.3f} s",
            f"{it['limit']:.3f} s",
            " and ".join(", ".join(_STEPS[step] for step in _MEASURES[name]).rsplit(", ", 1)),
        )
        for name, it in report["seconds"].items()
    ]
    if rows:
        terminal.print_line()
        terminal.table([("", "MEASURED", "LIMIT", "OF A BARE"), *rows], right=[1, 2])
    terminal.print_line()
    if report["error"]:
        terminal.print_line(f"wrong: {report['error']['message']}")
    else:
        terminal.print_line(
            "The state came back exactly." + ("" if report["slow"] else " Nothing is slow.")
        )
    for finding in report["slow"]:
        terminal.print_line(f"slow: {finding}")
    for note in tier_checkup.notes(report["nodes"]):
        terminal.print_line(f"note: {note}")
