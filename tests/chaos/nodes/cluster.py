"""Three nodes' `local` directories, and a MinIO of their own for the root."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import time
import urllib.request

import aiobotocore.session
import botocore.session

from harness import loopback, s3
from tests.chaos import namespaces
from tests.chaos.jobs import PATIENCE

NODES = (0, 1, 2)
BUCKET = "chaos"


def order(name):
    """Of a name such as `step-<step>-<epoch>-<writer>-<number>`."""
    epoch, writer, number = name.split("-")[2:]
    return int(epoch), writer, int(number)


@functools.cache
def warm_session():
    """A session that has read S3's description, which costs a forked rank more than its saves."""
    session = aiobotocore.session.AioSession()

    async def make_a_client():
        async with session.create_client("s3", endpoint_url="http://127.0.0.1"):
            pass

    asyncio.run(make_a_client())
    return session


class Root:
    """A bucket. The client here has no threads, so that the process can go on forking."""

    url = f"s3://{BUCKET}/run"

    def __init__(self, folder, address):
        self._command = [s3.minio(), "server", "--quiet", "--address", address, str(folder)]
        self._endpoint = f"http://{address}"
        self._server = None
        self._client = botocore.session.Session().create_client("s3", endpoint_url=self._endpoint)
        self.options = {"endpoint_url": self._endpoint, "session": warm_session()}
        # The endpoint is plain HTTP, yet each rank would spend a save's time loading certificates.
        self.options["client_kwargs"] = {"verify": False}
        self.start()
        self._client.create_bucket(Bucket=BUCKET)

    def start(self):
        """Return once the server answers, whether it was frozen, killed or well."""
        if self._server and self._server.poll() is None:
            self._server.send_signal(signal.SIGCONT)
            return
        settings = {"MINIO_ROOT_USER": s3.KEY, "MINIO_ROOT_PASSWORD": s3.SECRET}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._server = subprocess.Popen(self._command, env=os.environ | settings, **quiet)
        health, give_up = f"{self._endpoint}/minio/health/cluster", time.monotonic() + PATIENCE
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self._server.poll() is None and time.monotonic() < give_up:
            with contextlib.suppress(OSError), direct.open(health, timeout=2):
                return
            time.sleep(0.05)
        raise RuntimeError(f"MinIO did not start: {self._command}")

    def freeze(self):
        self._server.send_signal(signal.SIGSTOP)

    def kill(self):
        self._server.kill()
        self._server.wait()

    def sizes(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        return {it["Key"]: it["Size"] for page in pages for it in page.get("Contents", ())}

    def commits(self):
        """The names of the folders that have a commit record, oldest first."""
        names = (key.split("/")[-2] for key in self.sizes() if key.endswith("/commit.msgpack"))
        return sorted(names, key=order)

    def read(self, key):
        return self._client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write(self, key, data):
        self._client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def empty(self):
        if keys := [{"Key": key} for key in self.sizes()]:
            self._client.delete_objects(Bucket=BUCKET, Delete={"Objects": keys})

    def recreate(self):
        while self.sizes():  # A request of a job that has just been killed may still land.
            self.empty()
        self._client.delete_bucket(Bucket=BUCKET)
        self._client.create_bucket(Bucket=BUCKET)


class Cluster:
    """If the process `is_isolated`, each node is a tmpfs of `room` bytes, which can be filled."""

    def __init__(self, folder, room, is_isolated, host="127.0.0.1"):
        self.can_fill = is_isolated
        self._nodes = [folder / f"node-{node}" for node in NODES]
        for path, size in [(folder / "minio", 8 << 30), *((it, room) for it in self._nodes)]:
            path.mkdir()
            if is_isolated:
                namespaces.mount_tmpfs(path, size)
        # No client is given a low port by chance while the server is down.
        port = 9000 if is_isolated else loopback.free_port()
        self.root = Root(folder / "minio", f"{host}:{port}")

    def local(self, node):
        return self._nodes[node] / "local"

    def address(self, node):
        return "127.0.0.1"

    def enter(self, node):
        """Called by each rank as it starts. These nodes all share one network."""

    def wipe(self, node):
        shutil.rmtree(self.local(node), ignore_errors=True)

    def files(self, node):
        return sorted(path for path in self.local(node).rglob("*") if path.is_file())

    def fill(self, node):
        """Take all the room that is free on the node now."""
        with open(self._nodes[node] / "filler", "ab", 0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(bytes(1 << 20))

    def mend(self):
        self.root.start()
        for folder in self._nodes:
            (folder / "filler").unlink(missing_ok=True)

    def listing(self):
        lines = [f"{size:9} {key}" for key, size in self.root.sizes().items()]
        for path in (path for node in NODES for path in self.files(node)):
            with contextlib.suppress(FileNotFoundError):
                lines.append(f"{path.stat().st_size:9} {path.relative_to(self._nodes[0].parent)}")
        return "\n".join(lines)
