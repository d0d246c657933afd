"""Object stores and every other fsspec file system."""

from __future__ import annotations

import contextlib
import errno
import posixpath
from datetime import datetime
from typing import Any

from fsspec import AbstractFileSystem

from shardkeep.errors import CheckpointError
from shardkeep.shard_io.storage.place import Bytes, Draft, Entry, Place
from shardkeep.threads import Watch, check_wanted

_STAGES_UPLOADS = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}
"""These hold an upload back until `commit`; adlfs, which ignores `autocommit`, until `close`."""
_OBJECT_STORES = _STAGES_UPLOADS | {"memory"}
"""These have no folders, and `pipe_file` makes an object appear whole."""

_LASTING_ERRORS = (
    FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError,
    ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError,
    MemoryError,
)  # fmt: skip
_LASTING_NUMBERS = {errno.ENOSPC, errno.EROFS, errno.EINVAL, errno.ENOTEMPTY, errno.EDQUOT}
_LASTING_STATUSES = {400, 401, 403, 404, 405, 413}
_LASTING_WORDS = ("ACCESS_DENIED", "NO_SUCH_BUCKET", "Forbidden: ")  # pyarrow's and gcsfs's.
_PART_BYTES = 8 << 20
_MOST_PARTS = 9000


class RemotePlace(Place):
    is_local = False

    def __init__(self, fs: Any, path: str, url: str, watch: Watch) -> None:
        super().__init__(path, url, watch)
        self.fs = _without_listings_cache(fs)
        protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        # pyarrow publishes whatever a stream holds when it closes, even after an error.
        self.is_arrow = type(fs).__module__.endswith(".arrow")
        self.has_folders = not protocols & _OBJECT_STORES
        self.stages_uploads = not self.is_arrow and bool(protocols & _STAGES_UPLOADS)

    def _may_pass(self, error: Exception, tries: int, reading: bool) -> bool:
        # Clients share no class for a transient error, so any but these lasting ones is retried.
        return not (
            isinstance(error, _LASTING_ERRORS)
            or getattr(error, "errno", None) in _LASTING_NUMBERS
            or any(word in type(error).__name__ for word in ("Credential", "Auth", "Validation"))
            or any(word in str(error) for word in _LASTING_WORDS)
            or any(getattr(error, n, None) in _LASTING_STATUSES for n in ("code", "status_code"))
        )

    def _list(self) -> dict[str, Entry]:
        self.fs.invalidate_cache()
        try:
            found = self.fs.ls(self.path, detail=True)
        except NotADirectoryError:
            return {}
        return {
            posixpath.basename(name): _entry(info)
            for info in found
            if (name := info["name"].strip("/")) != self.path.strip("/")
        }

    def _stat(self) -> Entry:
        self.fs.invalidate_cache()
        return _entry(self.fs.info(self.path))

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        # For a read from 0, pyarrow's wrapper would open a stream that cannot seek, and then seek.
        options = {"seekable": True} if self.is_arrow else {}
        done, end = 0, offset + len(buffer)
        while done < len(buffer):  # Never an empty range: to s3fs that means the whole object.
            try:
                data = self.fs.cat_file(self.path, start=offset + done, end=end, **options)
            except FileNotFoundError:
                raise
            except Exception:
                if offset + done >= self._stat().size:
                    break  # Stores answer a range that begins past the end with an error.
                raise
            if len(data) > len(buffer) - done:
                raise ValueError("the storage ignores byte ranges")
            buffer[done : done + len(data)] = data
            done += len(data)
            if done < len(buffer) and offset + done >= self._stat().size:
                break
            if not data:
                raise OSError(errno.EIO, "the storage returned no bytes")
        return done

    def _write(self, data: Bytes) -> None:
        if not self.has_folders:
            # pyarrow too: given all the data in one call, it completes no upload that lacks a part.
            self.fs.pipe_file(self.path, bytes(data))
            return
        self._make_parent(self.path)
        draft = _RemoteDraft(self, len(data))
        try:
            draft.append(data)
            draft.finish()
        except BaseException:
            draft.drop()
            raise

    def _draft(self, size: int) -> Draft:
        self._make_parent(self.path)
        return _RemoteDraft(self, size)

    def _make_parent(self, path: str) -> None:
        if self.has_folders:  # On an object store this call would create a mistyped bucket.
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)

    def _duplicate(self, to: Place) -> None:
        self._make_parent(to.path)
        # The wrapper's `cp_file` would download the file and upload it again.
        (self.fs.fs.copy_file if self.is_arrow else self.fs.cp_file)(self.path, to.path)

    def _remove(self, durable: bool) -> None:
        self.fs.rm_file(self.path)

    def _remove_folder(self) -> None:
        # pyarrow leaves a marker for the folder even on an object store, and its `rmdir` recurses.
        if (self.has_folders or self.is_arrow) and not self._list():
            self.fs.rmdir(self.path)


class _RemoteDraft(Draft):
    """An upload. A file object publishes what it holds when it is closed or collected, so this
    one either is held back by the store or has a temporary name."""

    def __init__(self, place: RemotePlace, size: int) -> None:
        self._place = place
        self._end = 0
        self._part = max(_PART_BYTES, -(-size // _MOST_PARTS))
        staged = place.stages_uploads
        self._path = place.path if staged else place._draft_path()
        self._file = place.fs.open(self._path, "wb", block_size=self._part, autocommit=not staged)

    def write_at(self, data: Bytes, offset: int) -> None:
        assert offset == self._end, "an upload is written in order"
        # A file object's state after an error is unknown; its client has already retried.
        self._place.call("write", lambda: self.append(data), retry=False)

    def append(self, data: Bytes) -> None:
        view = memoryview(data)
        while view:  # One large write would be copied whole, several times over.
            part = view[: min(_PART_BYTES, self._part - self._end % self._part)]
            count = self._file.write(part)
            count = len(part) if count is None else count
            if not count:
                raise OSError(errno.EIO, "the storage accepted no bytes")
            self._end += count
            view = view[count:]

    def publish(self) -> None:
        self._place.call("write", self.finish, retry=False)

    def finish(self) -> None:
        fs, path = self._place.fs, self._place.path
        self._file.close()
        check_wanted()
        if self._place.stages_uploads:
            self._file.commit()
        elif self._place.is_arrow or (
            self._place.has_folders and type(fs).mv is not AbstractFileSystem.mv
        ):
            fs.mv(self._path, path)
        else:  # The generic `mv` does the same, but takes the names for patterns.
            fs.cp_file(self._path, path)
            fs.rm_file(self._path)

    def discard(self) -> None:
        with contextlib.suppress(CheckpointError):
            self._place.call("discard", self.drop, retry=False, clears_up=True)

    def drop(self) -> None:
        if self._place.stages_uploads:
            with contextlib.suppress(Exception):
                self._file.discard()
            self._file.closed = True
            return
        with contextlib.suppress(Exception):
            self._file.close()
        with contextlib.suppress(Exception):
            self._place.fs.rm_file(self._path)


def _without_listings_cache(fs: Any) -> Any:
    """Emptying a shared cache before each call is not enough: another thread may refill it."""
    library = type(fs).__module__.partition(".")[0]
    if library not in ("s3fs", "gcsfs", "adlfs") or not fs.dircache.use_listings_cache:
        return fs
    return type(fs)(*fs.storage_args, **{**fs.storage_options, "use_listings_cache": False})


def _entry(info: dict[str, Any]) -> Entry:
    keys = ("mtime", "LastModified", "last_modified", "created")
    modified = next((info[key] for key in keys if info.get(key) is not None), None)
    if isinstance(modified, datetime):
        modified = modified.timestamp()
    if not isinstance(modified, int | float):
        modified = None
    return Entry(info.get("size") or 0, info["type"] == "directory", modified)
