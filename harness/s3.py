"""A real S3 server on loopback: MinIO where it is installed, or else moto."""

import contextlib
import http.client
import http.server
import os
import shutil
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

from harness import loopback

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


class Proxy(http.server.ThreadingHTTPServer):
    """Stands before an S3 server, and does to each request what `fault(method, path)` says.

    None passes it on. An int is answered as that status. "drop" hangs up before the server has
    heard of it, and "lose" afterwards. The port is bound at once, and served inside `with`.
    """

    request_queue_size = 128

    def __init__(self, server_options, fault=lambda method, path: None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = urllib.parse.urlsplit(server_options["endpoint_url"]).netloc
        self.fault = fault
        self.injected = 0
        # Without botocore's own retries, so that ours are what is tried.
        retries = {"retries": {"total_max_attempts": 1}}
        self.options = options(self.server_port) | {"config_kwargs": retries}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has gone away is no news here."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self._body()
        fault = self.server.fault(self.command, urllib.parse.unquote(self.path))
        self.server.injected += fault is not None
        self.close_connection = fault in ("drop", "lose")
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self._answer(fault, {"Content-Length": len(text)}, text)
        elif fault != "drop":
            headers = _without(self.headers.items(), "expect", "transfer-encoding")
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, headers)
                reply = upstream.getresponse()
                data = reply.read()
            length = reply.getheader("Content-Length", len(data))
            headers = _without(
                reply.getheaders(), "connection", "content-length", "transfer-encoding"
            )
            if fault is None:
                self._answer(reply.status, headers | {"Content-Length": length}, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def log_message(self, *_):
        """Keep quiet."""


def _without(headers, *names):
    return {name: value for name, value in headers if name.lower() not in names}
