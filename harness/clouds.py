"""S3, GCS and Azure on loopback, each with fsspec's client and with pyarrow's."""

import base64
import contextlib
import os
import sys
import urllib.parse
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec

from harness import loopback, needs, proxy, s3

CLIENTS = ["s3", "gs", "az", "pyarrow s3", "pyarrow gs", "pyarrow az"]
_ACCOUNT, _ACCOUNT_KEY = "shardkeep", base64.b64encode(b"a key for tests").decode()
_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_TOOLS = Path(__file__).parents[1] / ".tools"
AZURITE = _TOOLS / "azurite/node_modules/.bin/azurite-blob"
# The emulator answers one request at a time, and by default lets only five wait.
_GCS_EMULATOR = """
import http.server, runpy
http.server.HTTPServer.request_queue_size = 256
runpy.run_module("gcp_storage_emulator", run_name="__main__")
"""


@contextlib.contextmanager
def serve_gcs():
    """Run the GCS emulator, and yield its port."""
    needs.module("gcp_storage_emulator")
    port = loopback.free_port()
    options = ["start", "--host", "127.0.0.1", "--port", str(port), "--in-memory", "--quiet"]
    with loopback.server([sys.executable, "-c", _GCS_EMULATOR, *options], port):
        yield port


@contextlib.contextmanager
def serve_azure():
    """Run Azurite, and yield its port."""
    if not AZURITE.exists():
        needs.missing("Azurite, which `make azurite` installs")
    port = loopback.free_port()
    command = [str(AZURITE), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    settings = {
        "AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_ACCOUNT_KEY}",
        "PATH": f"{_TOOLS / 'node/bin'}{os.pathsep}{os.environ['PATH']}",
    }
    with loopback.server(command, port, settings):
        yield port


@dataclass(frozen=True)
class Bucket:
    """A bucket on one of the servers, and the client through which Shardkeep is to reach it."""

    protocol: str
    port: int
    name: str
    through_pyarrow: bool = False
    tls: bool = False

    @classmethod
    def new(cls, client, request):
        """An empty bucket for one of the `CLIENTS`."""
        protocol = client.removeprefix("pyarrow ")
        needs.module(_LIBRARIES[protocol])
        port = request.getfixturevalue(f"{protocol}_server")
        if protocol == "s3":
            port = urllib.parse.urlsplit(port["endpoint_url"]).port
        bucket = cls(protocol, port, f"test-{uuid.uuid4().hex[:12]}", client != protocol)
        bucket.fsspec().mkdir(bucket.name)
        return bucket

    @property
    def url(self):
        return self.name if self.through_pyarrow else f"{self.protocol}://{self.name}"

    @property
    def options(self):
        """The arguments for Shardkeep that go with `url`."""
        if self.through_pyarrow:
            return {"filesystem": self.pyarrow()}
        return {"storage_options": self.storage_options}

    @property
    def storage_options(self):
        endpoint = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        if self.protocol == "s3":
            trust = {"client_kwargs": {"verify": proxy.certificate()}} if self.tls else {}
            return s3.options(self.port) | {"endpoint_url": endpoint} | trust
        if self.protocol == "gs":
            return {"token": "anon", "project": "tests", "endpoint_url": endpoint}
        account = f"AccountName={_ACCOUNT};AccountKey={_ACCOUNT_KEY}"
        return {"connection_string": f"{account};BlobEndpoint={endpoint}/{_ACCOUNT}"}

    def fsspec(self):
        return fsspec.filesystem(self.protocol, **self.storage_options)

    def pyarrow(self):
        arrow, address = needs.module("pyarrow.fs"), f"127.0.0.1:{self.port}"
        where = {"scheme": "http", "endpoint_override": address}
        if self.protocol == "s3":
            keys = {"access_key": s3.KEY, "secret_key": s3.SECRET}
            return arrow.S3FileSystem(region="us-east-1", **keys, **where)
        if self.protocol == "gs":
            return arrow.GcsFileSystem(anonymous=True, **where)
        return arrow.AzureFileSystem(
            _ACCOUNT,
            account_key=_ACCOUNT_KEY,
            blob_storage_authority=address,
            blob_storage_scheme="http",
            dfs_storage_authority=address,
            dfs_storage_scheme="http",
        )

    @contextlib.contextmanager
    def behind(self, fault=None, *, tls=False, **options):
        """Yield this bucket as it is reached through a `Proxy`. pyarrow gets no TLS."""
        tls = tls and not self.through_pyarrow
        if tls:  # gcsfs and adlfs have no option for a certificate.
            trusted = needs.module("aiohttp.connector")._SSL_CONTEXT_VERIFIED
            trusted.load_verify_locations(proxy.certificate())
        with proxy.Proxy(s3.options(self.port), fault, tls=tls, **options) as server:
            yield replace(self, port=server.server_port, tls=tls)
