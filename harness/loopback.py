"""Settings that stop gloo, Ray and cloud clients from looking beyond this machine."""

import contextlib
import os
import socket
import subprocess
import sys
import time

SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "shardkeep",
    "AWS_SECRET_ACCESS_KEY": "shardkeep-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_REGION": "us-east-1",
    # torch looks up a name for each connection to a TCPStore, and a lost answer would cost 5 s.
    "RES_OPTIONS": "timeout:1",
    # bitsandbytes fetches a kernel when it is imported. `needs.hub` lets a test fetch a model.
    "HF_HUB_OFFLINE": "1",
    "NO_GCE_CHECK": "true",
    # Otherwise gcsfs asks Google's control service, over gRPC, what kind each bucket is.
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


def apply():
    os.environ.update(SETTINGS)


def free_port():
    """A port that nothing listens on, and that the system gives to no other test for a minute.

    A connection that was closed from the port's side keeps it in TIME_WAIT. Only a server that asks
    for it by number can then have it, with SO_REUSEADDR, which all of ours set.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
        with socket.create_connection(address):
            probe.accept()[0].close()
        return address[1]


@contextlib.contextmanager
def server(command, port, settings=None):
    """Run a server, and yield its process once it listens on the port."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | (settings or {}), **quiet) as process:
        try:
            deadline = time.monotonic() + 90
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {command}")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
