"""Mounts and networks that only one process and its children see. They need Linux, but not root."""

import ctypes
import fcntl
import os
import socket
import struct
import tempfile
from pathlib import Path

_USER, _MOUNTS, _NETWORK = 0x10000000, 0x20000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def isolate():
    """Give this process, which must have one thread, its own mounts and its own loopback.

    The result is False, and nothing has changed, where the system does not allow that.
    """
    if not are_allowed():
        return False
    own_mounts()
    os.close(new_network())
    return True


def are_allowed():
    """Tried in a child, since some systems give a process namespaces and then no rights in them."""
    if (child := os.fork()) == 0:
        try:
            own_mounts()
            new_network()
            mount_tmpfs(Path(tempfile.gettempdir()), 4096)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def own_mounts():
    maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
    _call("unshare", _USER | _MOUNTS)
    for name, line in maps.items():
        Path("/proc/self", name).write_text(line)


def new_network():
    """Move this process to a network that has only loopback, and return a descriptor of it."""
    _call("unshare", _NETWORK)
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return this_network()


def this_network():
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def enter_network(descriptor):
    _call("setns", descriptor, _NETWORK)


def mount_tmpfs(folder, size):
    options = f"size={size},mode=755".encode()
    _call("mount", b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), options)
