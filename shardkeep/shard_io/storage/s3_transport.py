"""Moves shards' bytes to and from S3 over blocking sockets. aiobotocore still signs and parses.

asyncio copies each byte several times on its way through TLS, all in one thread. A blocking socket
encrypts straight from the staging memory. This module needs the `s3` extra.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import copy
import ssl
import sys
import threading
from collections.abc import Callable
from typing import Any

from aiobotocore.awsrequest import AioAWSResponse
from aiobotocore.httpsession import AIOHTTPSession
from botocore.httpsession import URLLib3Session, get_cert_path

from shardkeep.common import threads
from shardkeep.shard_io.storage.resending import PIECE_BYTES, Body

_RECORD_BYTES = 16 << 10

receiver: contextvars.ContextVar[Callable[[bytes], None] | None]
receiver = contextvars.ContextVar("receiver", default=None)
"""If a task sets this, it is given the content of each successful reply, a piece at a time."""


class Session(AIOHTTPSession):
    def __init__(self, connector_args: Any = None, **options: Any) -> None:
        super().__init__(connector_args=connector_args, **options)
        # urllib3 would send a body under the timeout for connecting.
        timeouts = options["timeout"]
        timeout = timeouts[1] if isinstance(timeouts, tuple | list) else timeouts
        self._blocking = _BlockingSession(**options | {"timeout": timeout})

    async def __aexit__(self, *error: Any) -> None:
        self._blocking.close()
        await super().__aexit__(*error)

    async def send(self, request: Any) -> Any:
        take = receiver.get() if request.stream_output else None
        if isinstance(request.body, Body) and request.body.may_linger:
            request = copy.copy(request)  # botocore rewinds the body if it is redirected.
            request.body = request.body.views()
        elif not take:
            return await super().send(request)
        # A thread cannot be cancelled. It ends at its next piece, or at the socket's timeout.
        reply: concurrent.futures.Future[Any] = concurrent.futures.Future()
        reply.set_running_or_notify_cancel()
        job = request, take, reply
        threads.start(threading.Thread(None, self._exchange, "shardkeep-socket", job, daemon=True))
        return await asyncio.wrap_future(reply)

    def _exchange(self, request: Any, take: Any, outcome: concurrent.futures.Future[Any]) -> None:
        try:
            reply = self._blocking.send(request)
            try:
                is_streamed = take and reply.status_code < 300
                content = _stream(reply.raw, take) if is_streamed else reply.content
            except BaseException:
                reply.raw.close()
                raise
            finally:
                reply.raw.release_conn()
            headers = {name.lower(): value for name, value in reply.headers.items()}
            raw = _Reply(headers, content)
            outcome.set_result(AioAWSResponse(request.url, reply.status_code, headers, raw))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            del request, take, outcome  # An error's traceback holds this frame.


def _stream(raw: Any, take: Callable[[bytes], None]) -> bytes:
    raw.enforce_content_length = True
    while piece := raw.read(PIECE_BYTES):
        take(piece)
    return b""


class _Reply:
    """Stands for aiohttp's reply."""

    def __init__(self, headers: dict[str, str], content: bytes) -> None:
        self.raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._content = content

    async def read(self) -> bytes:
        return self._content


class _TlsSocket(ssl.SSLSocket):
    """Decrypts all that has arrived in one call, while the client's other sockets wait.

    Python gives up the GIL for each TLS record, of 16 KiB. If another thread wants it, handing it
    over and back costs several times as much as the decryption.
    """

    def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
        view = memoryview(buffer)[: nbytes or None]
        receive = super().recv_into
        count = receive(view, None, flags)
        turn, timeout = vars(self.context)["turn"], self.gettimeout()
        has_room = count and len(view) - count >= _RECORD_BYTES
        # The socket whose turn it is may be waiting for the GIL, behind the program's own threads.
        if not (has_room and turn.acquire(timeout=sys.getswitchinterval())):
            return count
        try:
            # The next call meets any error again, once the bytes before it have been delivered.
            with contextlib.suppress(OSError):
                self.setblocking(False)
                while count < len(view) and (more := receive(view[count:])):
                    count += more
        finally:
            turn.release()
        self.settimeout(timeout)
        return count


class _BlockingSession(URLLib3Session):
    """Loads the trusted certificates once. botocore would parse them for each new connection."""

    def _get_ssl_context(self) -> Any:
        context = super()._get_ssl_context()
        context.sslsocket_class, context.turn = _TlsSocket, threading.Lock()
        if self._verify:
            context.load_verify_locations(get_cert_path(self._verify))
            context.check_hostname = True
        return context

    def _setup_ssl_cert(self, conn: Any, url: str, verify: Any) -> None:
        conn.cert_reqs = "CERT_REQUIRED" if verify else "CERT_NONE"
