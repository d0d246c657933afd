"""How much more memory this process can really have."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

TIGHT_BYTES = 512 << 20
"""With less to spare, few threads are used. Each takes 72 MiB of address space under glibc."""
_UNKNOWN = 2 << 30
_CGROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
_CACHE = {
    "": ("active_file", "inactive_file"),
    "memory": ("total_active_file", "total_inactive_file"),
}
"""The page cache, without tmpfs. The kernel gives up all of it that is not yet to be written."""
_UNWRITTEN = {"": ("file_dirty", "file_writeback"), "memory": ("total_dirty", "total_writeback")}


def free_bytes(ranks_on_host: int, ranks_on_machine: int, system: Path = Path("/")) -> int:
    """This rank's share of the least that the machine, a cgroup or the process's limits have left.

    A container is a host of its own, so its limit is shared only among the ranks in it.
    """
    on_host = [left // ranks_on_host for left in (*_cgroups(system), *_process(system))]
    return max(0, min([_machine(system) // ranks_on_machine, *on_host]))


def address_space_left() -> float:
    return min(_process(Path("/")), default=math.inf)


def _process(system: Path) -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave, as a batch scheduler may set them."""
    with contextlib.suppress(OSError):
        limits = (system / "proc/self/limits").read_text()
        status = (system / "proc/self/status").read_text()
        for limit, usage in (("address space", "VmSize"), ("data size", "VmData")):
            most = re.search(rf"^Max {limit} +([0-9]+)", limits, re.MULTILINE)
            used = re.search(rf"^{usage}:\s+([0-9]+) kB", status, re.MULTILINE)
            if most and used:
                yield int(most[1]) - int(used[1]) * 1024


def _machine(system: Path) -> int:
    with contextlib.suppress(OSError, KeyError, ValueError):
        return _table(system / "proc/meminfo")["MemAvailable:"] * 1024
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8
    return _UNKNOWN


def _cgroups(system: Path) -> Iterator[int]:
    try:
        lines = (system / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller not in _CGROUP_FILES:
            continue
        limit, usage = _CGROUP_FILES[controller]
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = system / "sys/fs/cgroup" / controller / level
            with contextlib.suppress(OSError, ValueError):  # No such level here, or "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = _table(folder / "memory.stat")
                cache = sum(stat.get(name, 0) for name in _CACHE[controller])
                yield left + cache - sum(stat.get(name, 0) for name in _UNWRITTEN[controller])


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
