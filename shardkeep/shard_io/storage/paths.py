"""From a path as someone typed it to a `StoragePath`."""

from __future__ import annotations

import os
import pathlib
import posixpath
import re
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.cached import CachingFileSystem, WholeFileCacheFileSystem
from fsspec.implementations.local import LocalFileSystem

from shardkeep.common.deadline import Deadline
from shardkeep.errors import UsageError, redacted
from shardkeep.shard_io.storage.arrow import arrow_place
from shardkeep.shard_io.storage.azure import AzurePath
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.gcs import GcsPath
from shardkeep.shard_io.storage.generic import GenericPath, protocols_of
from shardkeep.shard_io.storage.local import LocalPath
from shardkeep.shard_io.storage.s3 import S3Path

PathLike = str | os.PathLike[str]

_URL = re.compile(r"(?:\w+::)*([a-zA-Z][\w+.-]+)://")
_COLLAPSED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|memory|hdfs|file):/[^/]")
_EXTRAS = {
    **dict.fromkeys(["s3", "s3a"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gcs"),
    **dict.fromkeys(["az", "abfs", "abfss"], "azure"),
}
_CLIENTS: dict[str, Any] = {"s3fs": S3Path, "gcsfs": GcsPath, "adlfs": AzurePath}
_BUCKET = re.compile(rf"(?:\w+::)*(?:{'|'.join(_EXTRAS)}|memory)://[^/]*")
"""A URL as far as its bucket. What follows is a name, though clients would parse `#` or `?`."""
_SCHEME_AND_BUCKET = re.compile(r"(?:\w+::|[\w+.-]+://)+[^/]*")
_VERSION = re.compile(r"\?(versionid|generation)=[^/]+$", re.IGNORECASE)
_FILE_METHODS = {
    "cat_file", "pipe_file", "open", "ls", "info", "rm_file", "cp_file", "split_path",
    "strip_protocol",
}  # fmt: skip


def locate(
    path: PathLike,
    storage_options: dict[str, Any] | None = None,
    filesystem: Any = None,
    deadline: Deadline | None = None,
) -> StoragePath:
    """Resolve `path` now, so that a later `chdir` changes nothing."""
    deadline = deadline or Deadline()
    given: Any = path
    if hasattr(given, "filesystem") and isinstance(getattr(given, "path", None), str):
        return locate(given.path, None, given.filesystem, deadline)  # Ray Train's Checkpoint.
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"Expected a path or a URL, as a str or a PathLike, but got {path!r}.")
    if filesystem is not None and storage_options:
        raise UsageError("Pass `filesystem` or `storage_options`, not both.")
    if _COLLAPSED_URL.match(text):
        raise UsageError(
            f"{text!r} looks like a URL that pathlib has shortened. Pass it as a str, with '://'."
        )
    fs, inner = filesystem, text
    if fs is None and (url := _URL.match(text)):
        fs, inner = _from_url(text, url[1], storage_options or {})
    if fs is not None:
        fs, prefix = _innermost(fs)
        inner = posixpath.join(prefix, inner.lstrip("/")) if prefix else inner
    if fs is None or type(fs) is LocalFileSystem:
        bare = re.sub(r"^(file|local)://(localhost(?=/))?", "", inner)
        local = _absolute(bare if bare == inner else _unquoted(bare))
        return LocalPath(local, local if filesystem is None else text.rstrip("/"), deadline)
    shown = text if text.endswith("://") else text.rstrip("/")
    return _remote(fs, inner, shown, deadline)


def _remote(fs: Any, path: str, url: str, deadline: Deadline) -> StoragePath:
    if not isinstance(fs, fsspec.AbstractFileSystem):
        return arrow_place(fs, path, url, deadline)
    names_version = getattr(fs, "version_aware", False) and _VERSION.search(path)
    if names_version or not (kind := _place_for_client(fs)):
        return GenericPath(fs, fs._strip_protocol(path).rstrip("/"), url, deadline)
    if bucket := _SCHEME_AND_BUCKET.match(path):
        path = fs._strip_protocol(bucket[0]).rstrip("/") + path[bucket.end() :]
    return kind(fs, path.strip("/"), url, deadline)


def _place_for_client(fs: Any) -> Any:
    """Those classes make their own requests, which would bypass a subclass that, say, encrypts."""
    for base in type(fs).__mro__:
        if kind := _CLIENTS.get(base.__module__.partition(".")[0]):
            return kind
        if _FILE_METHODS & {name.lstrip("_") for name in vars(base)}:
            break
    return None


def _unquoted(path: str) -> str:
    """`Path.as_uri` escapes names and f"file://{path}" does not, so a name that exists wins."""
    escaped = re.match(r".*%[0-9a-fA-F]{2}[^/]*", path)
    return path if not escaped or os.path.lexists(escaped[0]) else unquote(path)


def _absolute(path: str) -> str:
    """A link is followed only as far as a `..` needs it: that does not undo a link's name."""
    parts = pathlib.PurePath(os.path.expanduser(path)).parts
    resolved = max((at + 1 for at, part in enumerate(parts) if part == os.pardir), default=0)
    start = os.path.realpath(os.path.join(*parts[:resolved])) if resolved else ""
    return os.path.abspath(os.path.join(start, *parts[resolved:]))


def _from_url(url: str, protocol: str, options: dict[str, Any]) -> tuple[Any, str]:
    if url.startswith(("file://", "local://")):
        return None, url
    end = bucket.end() if (bucket := _BUCKET.match(url)) else len(url)
    try:
        fs, path = fsspec.core.url_to_fs(url[:end], **options)
    except (ImportError, ValueError, TypeError) as error:
        is_known = protocol in fsspec.available_protocols() or protocol in fsspec.registry
        if isinstance(error, ImportError) or not is_known:
            extra = _EXTRAS.get(protocol)
            remedy = f"Install shardkeep with its `{extra}` extra." if extra else str(error)
            raise UsageError(f"No library for {protocol}:// is installed. {remedy}") from error
        # A client that cannot parse a URL quotes pieces of it, which `redacted` would not know.
        reason = error if redacted(url) == url else "its client rejects the URL or an option."
        raise UsageError(f"Cannot open {url}: {reason}") from (error if reason is error else None)
    return fs, path + url[end:]


def _innermost(fs: Any) -> tuple[Any, str]:
    """Look through wrappers, and keep their prefix.

    They would hide fsync and atomic uploads, and a cache would serve files that have changed.
    """
    kind, prefix = type(fs).__name__, ""
    if kind == "DirFileSystem":
        fs, prefix = fs.fs, fs.path
    elif kind == "AsyncFileSystemWrapper":
        fs = fs.sync_fs
    elif isinstance(fs, WholeFileCacheFileSystem) and "http" in protocols_of(fs.fs):
        return fs, ""  # A web server may ignore byte ranges, and holds no root.
    elif isinstance(fs, ArrowFSWrapper | CachingFileSystem):
        fs = fs.fs
    elif isinstance(fs, fsspec.AbstractFileSystem):
        return fs, ""
    elif not type(fs).__module__.startswith("pyarrow"):
        raise UsageError(f"`filesystem` must be an fsspec or pyarrow file system, not {kind}.")
    elif kind == "SubTreeFileSystem":
        fs, prefix = fs.base_fs, fs.base_path
    elif kind == "PyFileSystem" and hasattr(fs.handler, "fs"):
        fs = fs.handler.fs
    elif kind == "LocalFileSystem":
        return LocalFileSystem(), ""
    else:
        return fs, ""
    inner, outer = _innermost(fs)
    return inner, posixpath.join(outer, prefix.lstrip("/")) if outer else prefix
