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
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(system: Path = Path("/")) -> int:
    """The least of what the machine, each enclosing cgroup and the process's limits have left."""
    return max(0, min([_machine(system), *_cgroups(system), *_process(system)]))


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
        limit, usage, reclaimable = _CGROUP_FILES[controller]
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = system / "sys/fs/cgroup" / controller / level
            with contextlib.suppress(OSError, ValueError):  # No such level here, or "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield left + _table(folder / "memory.stat").get(reclaimable, 0)


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
