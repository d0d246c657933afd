"""Which machine this process runs on."""

import contextlib
import pathlib
import socket


def machine() -> str:
    """Tells machines apart. Containers on one machine have different host names, but one kernel."""
    with contextlib.suppress(OSError):
        return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()
