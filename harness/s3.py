"""A real S3 server on loopback: MinIO where it is installed, or else moto."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

from harness import loopback
from harness.proxy import Proxy as Proxy

KEY = loopback.SETTINGS["AWS_ACCESS_KEY_ID"]
SECRET = loopback.SETTINGS["AWS_SECRET_ACCESS_KEY"]


def minio():
    installed = Path(__file__).parents[1] / ".tools/bin/minio"
    return str(installed) if installed.exists() else shutil.which("minio")


def options(port):
    return {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}


@contextlib.contextmanager
def serve(folder):
    """Run a server that keeps its data in `folder`, and yield its `storage_options`."""
    port = loopback.free_port()
    if minio():
        command = [minio(), "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
        health = "/minio/health/cluster"
    elif os.environ.get("CI"):
        raise RuntimeError("CI must have MinIO")
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        health = "/moto-api/"
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, **quiet) as server:
        try:
            _wait_for(options(port)["endpoint_url"] + health, server)
            yield options(port)
        finally:
            server.kill()


def _wait_for(url, server):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2):
            return
        time.sleep(0.1)
    raise RuntimeError(f"the S3 server did not start: {server.args}")
