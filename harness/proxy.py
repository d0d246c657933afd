"""Stands before an emulator of S3, GCS or Azure, and behaves as the real service does."""

import contextlib
import functools
import http.client
import http.server
import random
import re
import socket
import ssl
import struct
import subprocess
import tempfile
import threading
import time
import urllib.parse
import weakref

REAL = {"tls": True, "latency": 0.05, "speed": 20e6}
"""The arguments for a store as it is seen from a machine in the same region."""
FAULTS = ("hang", "reset", 503, "expired")
_PIECE_BYTES = 256 << 10
_writes = set()
"""An event for each request that a proxy with `keeps_order` is passing on, and that may write."""


@functools.cache
def _certificate_folder():
    folder = tempfile.TemporaryDirectory(prefix="shardkeep-tls-")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -days 2"
    command += " -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder.name, check=True, capture_output=True)
    return folder


def certificate():
    """The path of the certificate that this process's proxies show."""
    return f"{_certificate_folder().name}/cert.pem"


def seeded(seed, share, faults=FAULTS):
    """A `fault` that gives that share of the requests one of the faults, but none two in a row."""
    draws, last = random.Random(seed), {}

    def decide(*request):
        is_hit = draws.random() < share and not last.get(request)
        last[request] = fault = draws.choice(faults) if is_hit else None
        return fault

    return decide


def wait_for_writes():
    """Return once those that have reached a proxy, and are not held up by a fault, have ended."""
    for ended in _writes.copy():
        ended.wait()


class Proxy(http.server.ThreadingHTTPServer):
    """Does to each request what `fault(method, path)` says. It serves inside `with`.

    | None | Passes it on. |
    | An int | Answers with that status. |
    | "expired" | Answers that the credentials have expired. |
    | "hang" | Neither reads the body nor answers. |
    | "hang afterwards" | Passes it on, and does not answer. |
    | "reset" | Resets the connection in the middle of the request's body, or else the reply's. |
    | "drop", "lose" | Hangs up before the server has heard of it, or afterwards. |
    | An Event | Takes all of it, and passes it on once that is set, even if the client has gone. |

    Each request takes `latency` seconds more, and a connection carries `speed` bytes a second.
    `by_header` gives a fault to the requests that have a certain text in their headers.
    With `keeps_order`, a deletion overtakes no write that is only slow on a busy machine.
    """

    request_queue_size = 256

    def __init__(
        self,
        server_options,
        fault=None,
        *,
        tls=False,
        latency=0.0,
        speed=None,
        by_header=None,
        keeps_order=False,
    ):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _PIECE_BYTES)
        self.upstream = urllib.parse.urlsplit(server_options["endpoint_url"]).netloc
        self.fault = fault or (lambda method, path: None)
        self.latency, self.speed, self.by_header = latency, speed, by_header or {}
        self.keeps_order = keeps_order
        self._connections = weakref.WeakSet()
        self.injected = 0
        self.reply_sizes = []
        self.closed = threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.options = server_options | {"endpoint_url": self.url}
        """The `storage_options` for S3."""
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate(), f"{_certificate_folder().name}/key.pem")
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
            self.options["client_kwargs"] = {"verify": certificate()}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()
        for connection in list(self._connections):  # fsspec keeps its clients, and they these.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RD)

    def verify_request(self, request, client_address):
        self._connections.add(request)
        return True

    def handle_error(self, request, client_address):
        """A client that has gone away is no news here."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        fault = proxy.fault(self.command, urllib.parse.unquote(self.path))
        fault = next((v for k, v in proxy.by_header.items() if k in str(self.headers)), fault)
        proxy.injected += fault is not None
        self.close_connection |= fault in ("drop", "lose", "hang", "hang afterwards", "reset")
        if self.command == "DELETE" or re.search(r"\?delete|batch", self.path):
            wait_for_writes()
        ended = threading.Event()
        if proxy.keeps_order and fault is None and self.command in ("PUT", "POST"):
            _writes.add(ended)
        try:
            self._carry_out(fault)
        finally:
            ended.set()
            _writes.discard(ended)

    def _carry_out(self, fault):
        proxy = self.server
        time.sleep(proxy.latency)
        if fault == "hang":
            return proxy.closed.wait()
        if fault == "reset" and (size := int(self.headers["Content-Length"] or 0)):
            self._read(size // 2)
            return self._reset()
        body = self._body()
        if isinstance(fault, int) or fault == "expired":
            return self._answer(*self._refusal(fault))
        if isinstance(fault, threading.Event):
            fault.wait(120)
        if fault != "drop":
            reply = self._pass_on(body)
            if fault == "hang afterwards":
                proxy.closed.wait()
            elif fault != "lose":
                self._answer(*reply, is_cut=fault == "reset")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _pass_on(self, body):
        headers = _without(self.headers.items(), "expect", "transfer-encoding")
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            data = reply.read()
        headers = _without(reply.getheaders(), "connection", "content-length", "transfer-encoding")
        if "Location" in headers:  # The GCS emulator names itself in the address of an upload.
            where = urllib.parse.urlsplit(headers["Location"])
            headers["Location"] = f"{self.server.url}{where.path}?{where.query}"
        length = reply.getheader("Content-Length", len(data))
        return reply.status, headers | {"Content-Length": length}, data

    def _refusal(self, fault):
        codes = {403: "AccessDenied", 501: "NotImplemented", 503: "SlowDown"}
        status, code = fault, codes.get(fault, "InternalError")
        if fault == "expired":
            is_s3 = "AWS4" in self.headers.get("Authorization", "")
            status, code = (400, "ExpiredToken") if is_s3 else (401, "InvalidAuthenticationInfo")
        text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return status, {"Content-Length": len(text)}, text

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self._read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self._read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _read(self, size):
        data = memoryview(bytearray(size))
        for piece in self._paced(data):
            if self.rfile.readinto(piece) < len(piece):
                raise ConnectionResetError("the client has not sent all of the body")
        return data

    def _answer(self, status, headers, data, is_cut=False):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if is_cut and not data:
            return self._reset()
        self.end_headers()
        size = 0 if self.command == "HEAD" else len(data) // 2 if is_cut else len(data)
        self.server.reply_sizes.append(size)
        for piece in self._paced(memoryview(data)[:size]):
            self.wfile.write(piece)
        if is_cut:
            self._reset()

    def _paced(self, data):
        began = time.monotonic()
        for at in range(0, len(data), _PIECE_BYTES):
            piece = data[at : at + _PIECE_BYTES]
            if speed := self.server.speed:
                time.sleep(max(0.0, began + (at + len(piece)) / speed - time.monotonic()))
            yield piece

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()

    def log_message(self, *_):
        """Keep quiet."""


def _without(headers, *names):
    return {name: value for name, value in headers if name.lower() not in names}
