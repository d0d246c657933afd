"""The base of all storage that is reached through a client: which errors are worth a retry."""

from __future__ import annotations

import errno
import re
from abc import abstractmethod
from datetime import datetime
from typing import Any

from shardkeep.errors import StorageError
from shardkeep.shard_io.storage.base import Bytes, StoragePath

PIECE_BYTES = 1 << 20
"""The most that is copied at once. A copy holds the GIL, and so keeps training waiting."""

_PERMANENT_ERRORS = (
    FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError,
    ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError,
    MemoryError,
)  # fmt: skip
_PERMANENT_NUMBERS = {
    errno.ENOSPC, errno.EROFS, errno.EINVAL, errno.ENOTEMPTY, errno.EDQUOT, errno.ENAMETOOLONG,
}  # fmt: skip
_PERMANENT_KINDS = re.compile(r"Validation|Certificate")
_CREDENTIAL_KINDS = re.compile(r"Credential|Auth|Refresh|Token")
_CREDENTIAL_CODES = re.compile(
    r"\b(ExpiredToken|InvalidToken|TokenRefreshRequired|InvalidAccessKeyId|SignatureDoesNotMatch"
    r"|AuthenticationFailed)"
)
_BUSY = re.compile(
    r"\b(429|50[0234])\b|throttl|too ?many ?requests|temporarily|timed? ?out|could not connect"
    r"|connection (reset|refused|aborted|was closed)",
    re.IGNORECASE,
)
"""How a credential service fails for a while. Clients pass on only its words."""
_DENIED = re.compile(r"^Forbidden: |invalid_(grant|client)|AWS Error (ACCESS_DENIED|SIGNATURE_)")
_PERMANENT_WORDS = re.compile(
    rf"{_DENIED.pattern}|AWS Error (NO_SUCH_|INVALID_)|CERTIFICATE_VERIFY_FAILED|not fork-safe"
)
_STATUS_IN_WORDS = re.compile(r"(?:HTTP status|Azure Error: \[\w*\]) (\d{3})\b")
"""pyarrow raises a plain OSError for most things, and only its message has the status."""
_TRANSIENT_STATUSES = {408, 429, 499, 500, 502, 503, 504, *range(520, 530)}
_TRANSIENT_CODES = re.compile(
    r"\b(RequestTimeout|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch|SlowDown|Throttl"
    r"|RequestThrottled|TooManyRequests|RequestLimitExceeded|IDPCommunicationError|InternalError"
    r"|OperationAborted|LeaseAlreadyPresent|LeaseIdMissing|PendingCopyOperation)"
)
"""These come with a status, such as 400 or 409, that otherwise means that the request is wrong."""
_ADDRESSES = ("endpoint_url", "endpoint_override", "account_name", "host")


class RemotePath(StoragePath):
    is_on_disk = False
    copies_data = True
    fs: Any

    @property
    def service(self) -> str:
        options = self._client_options()
        given = (f"{key}={options[key]}" for key in _ADDRESSES if options.get(key))
        return " ".join([type(self.fs).__name__, *given])

    def _client_options(self) -> dict[str, Any]:
        options = vars(self.fs) | self.fs.storage_options
        return options | (options.get("client_kwargs") or {})

    def _is_transient(self, error: Exception, tries: int, idempotent: bool) -> bool:
        # Clients share no class for a transient error. So the store's answer decides, and if there
        # was none, any error is retried that is not known to last.
        status, words = status_of(error), words_of(error)
        if status in _TRANSIENT_STATUSES:
            return True
        if is_about_credentials(error):
            return bool(_BUSY.search(words)) or self._may_get_credentials(tries)
        if status:
            return status != 501 and bool(_TRANSIENT_CODES.search(words))
        return not (
            isinstance(error, _PERMANENT_ERRORS)
            or getattr(error, "errno", None) in _PERMANENT_NUMBERS
            or _PERMANENT_KINDS.search(type(error).__name__)
            or _PERMANENT_WORDS.search(str(error))
        )

    def _may_get_credentials(self, tries: int) -> bool:
        """Whether credentials that are missing or refused may be replaced by good ones."""
        return False

    def _failure(self, verb: str, error: Exception) -> StorageError:
        if is_denial(error) or is_about_credentials(error):
            reason = str(error).partition("\nRequest")[0].strip().rstrip(".")
            error = PermissionError(errno.EACCES, reason)
        return super()._failure(verb, error)

    def _write(self, data: Bytes) -> None:
        self._upload(memoryview(data))

    @abstractmethod
    def _upload(self, data: memoryview) -> None: ...

    def _no_bucket(self, bucket: str) -> StorageError:
        return StorageError(
            errno.ENOENT,
            f"Cannot reach {self}: the bucket or container {bucket!r} does not exist. Check its "
            "name, the account and the endpoint, or create it.",
        )


def seconds(time: object) -> float | None:
    """A time of modification, in whichever form a client gives it."""
    if isinstance(time, datetime):
        return time.timestamp()
    return time if isinstance(time, int | float) else None


def status_of(error: Exception) -> int | None:
    """The HTTP status with which the store refused a request, if it did."""
    in_words = _STATUS_IN_WORDS.search(str(error))
    found = [
        _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode"),
        *(getattr(error, name, None) for name in ("status_code", "status", "code")),
        in_words and int(in_words[1]),
    ]
    return next((it for it in found if isinstance(it, int) and 300 <= it < 600), None)


def is_denial(error: Exception) -> bool:
    return status_of(error) in (401, 403) or bool(_DENIED.search(str(error)))


def is_about_credentials(error: Exception) -> bool:
    """Whether there are none, or the store does not know them. A lack of rights does not count."""
    is_named_so = _CREDENTIAL_KINDS.search(type(error).__name__)
    return status_of(error) == 401 or bool(is_named_so or _CREDENTIAL_CODES.search(words_of(error)))


def words_of(error: BaseException) -> str:
    """The messages of an error and of its causes, which hold the store's code for it."""
    return f"{error} {words_of(error.__cause__)}" if error.__cause__ else str(error)


def _s3_response(error: Exception) -> dict[str, Any]:
    response = getattr(error.__cause__ or error, "response", None)  # s3fs wraps botocore's errors.
    return response if isinstance(response, dict) else {}
