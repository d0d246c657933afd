"""Disks and mounted file systems: direct I/O where it works, and fsync before any name."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import pathlib
import re
import stat
import sys
import threading
import weakref
from collections.abc import Hashable
from typing import Any

from shardkeep.common.threads import raise_if_abandoned
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.storage import forks
from shardkeep.shard_io.storage.base import AtomicWriter, Bytes, FileInfo, StoragePath
from shardkeep.shard_io.storage.open_files import OpenFile

PAGE = 4096
_REFUSALS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY}
_TRANSIENT = {errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT}
_BINARY = getattr(os, "O_BINARY", 0)
_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "wekafs", "ceph", "cifs", "smb", "fuse.", "9p")
_OVER_OBJECTS = re.compile(r"fuse\b.*(gcsfuse|blobfuse|s3|rclone|goofys|geesefs)")
_MOUNT_TABLE = "/proc/self/mountinfo"
_WRITES_AT_ONCE = 4


def _mounts() -> dict[str, str]:
    """By device number, the type and the source of each mount that Linux lists."""
    with contextlib.suppress(OSError), open(_MOUNT_TABLE, errors="replace") as mounts:
        return {it.split()[2]: " ".join(it.partition(" - ")[2].split()[:2]) for it in mounts}
    return {}


def _mount_of(path: str) -> str:
    """The path need not exist yet."""
    for folder in (path, *map(str, pathlib.PurePath(path).parents)):
        with contextlib.suppress(OSError, AttributeError):
            device = os.stat(folder).st_dev
            return _mounts().get(f"{os.major(device)}:{os.minor(device)}", "")
    return ""


def is_networked(path: str) -> bool:
    """Whether Linux says that the path lies on a file system that other machines serve."""
    return _mount_of(path).startswith(_NETWORKED)


def open_descriptor(path: str, flags: int, mode: int = 0o666) -> int:
    """`os.open`, for a file that no forked child keeps. Close it with `close_descriptor`."""
    with forks.delayed():
        descriptor = os.open(path, flags, mode)
        forks.descriptors.add(descriptor)
    return descriptor


def close_descriptor(descriptor: int) -> None:
    with forks.delayed():
        forks.descriptors.discard(descriptor)
        os.close(descriptor)


class LocalPath(StoragePath):
    is_on_disk = True

    @property
    def writes_at_once(self) -> int:
        # A mount of an object store uploads a file as it is written, but only if that is in order.
        # Otherwise it first gathers the whole file on the local disk.
        if not any(map(_OVER_OBJECTS.match, _mounts().values())):
            return _WRITES_AT_ONCE
        mount = self.call("look up", lambda: _mount_of(self.path))
        return 1 if _OVER_OBJECTS.match(mount) else _WRITES_AT_ONCE

    def _is_transient(self, error: Exception, tries: int, idempotent: bool) -> bool:
        # After a failed write or fsync the kernel may have dropped the pages and will report
        # success the next time, so those are never tried again.
        return idempotent and tries < 4 and getattr(error, "errno", None) in _TRANSIENT

    def _list(self) -> dict[str, FileInfo]:
        entries = {}
        with contextlib.suppress(NotADirectoryError):
            with forks.delayed(), os.scandir(self.path) as scanning:
                found = list(scanning)
            for entry in found:
                try:
                    entries[entry.name] = _entry(entry.stat())
                except OSError:
                    # A broken link, a name that has just gone, or a fault. It may be a checkpoint,
                    # so it must not drop out of sight: whoever cares will ask for it by name.
                    entries[entry.name] = FileInfo(0, True, None)
        return entries

    def _stat(self) -> FileInfo:
        try:
            return _entry(os.stat(self.path))
        except NotADirectoryError:
            raise FileNotFoundError(self.path) from None

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        file = self.open_files.get(self.path) if self.open_files else OpenFile()
        try:
            done = self._read_directly(file, buffer[: _direct_part(buffer, offset)], offset)
            if done < len(buffer):
                done += self._read_buffered(file, buffer[done:], offset + done)
            return done
        except NotADirectoryError:
            raise FileNotFoundError(self.path) from None
        except OSError:
            if self.open_files:  # A descriptor that NFS calls stale stays so.
                self.open_files.close()
            raise
        finally:
            del file  # An error's traceback must not keep it open.

    def read_cached(self, buffer: memoryview, offset: int) -> bool:
        file = self.open_files.find(self.path) if self.open_files else None
        descriptor = file.descriptors.get(os.O_RDONLY) if file else None  # `open` could hang.
        if descriptor is None or not hasattr(os, "RWF_NOWAIT"):
            return False
        try:
            return os.preadv(descriptor, [buffer], offset, os.RWF_NOWAIT) == len(buffer)
        except (OSError, NotImplementedError):  # A real fault will meet the ordinary read too.
            return False

    def _descriptor(self, file: OpenFile, flags: int) -> Any:
        with file.lock:
            if flags not in file.descriptors:
                file.descriptors[flags] = descriptor = open_descriptor(self.path, flags)
                weakref.finalize(file, close_descriptor, descriptor).atexit = False
        return file.descriptors[flags]

    def _read_directly(self, file: OpenFile, buffer: memoryview, offset: int) -> int:
        """As much as one direct read gives, which is nothing where the file system refuses one."""
        if not buffer:
            return 0
        flags = os.O_RDONLY | os.O_DIRECT
        try:
            descriptor = self._descriptor(file, flags)
            return 0 if descriptor is None else os.preadv(descriptor, [buffer], offset)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            file.descriptors[flags] = None
            return 0

    def _read_buffered(self, file: OpenFile, buffer: memoryview, offset: int) -> int:
        descriptor, done = self._descriptor(file, os.O_RDONLY | _BINARY), 0
        while done < len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(descriptor, [buffer[done:]], offset + done)
            else:
                with file.lock, open(descriptor, "rb", buffering=0, closefd=False) as raw:
                    raw.seek(offset + done)
                    count = raw.readinto(buffer[done:])
            if not count:
                break
            done += count
        return done

    def _write(self, data: Bytes) -> None:
        with _LocalWriter(self, 0) as writer:
            writer.write_at(data, 0)

    def _open_atomic(self, size: int) -> AtomicWriter:
        path = os.path.realpath(self.path) if self.follows_link else self.path
        writer = _LocalWriter(self._moved(path, self.url), size)
        with contextlib.suppress(OSError):  # A private file that is replaced stays private.
            if stat.S_ISREG(mode := os.stat(self.path).st_mode):
                os.chmod(writer.path, mode & 0o777)
        return writer

    def open_atomic_over(self, spare: StoragePath, size: int) -> AtomicWriter:
        """`open_atomic`, in the blocks of a spare file, if it exists and no reader has locked it.

        On tmpfs, fresh pages cost several times as much as the write itself.
        """
        return self.call("create", lambda: _LocalWriter(self, size, spare.path))

    def _duplicate(self, to: StoragePath) -> None:
        make_folders(to.parent.path)
        raise_if_abandoned()
        try:
            os.link(os.path.realpath(self.path), to.path)
        except OSError:  # No hard links here, or no more of them for this file.
            with _LocalWriter(to, 0) as writer:
                source, buffer, offset = OpenFile(), memoryview(bytearray(4 << 20)), 0
                while count := self._read_buffered(source, buffer, offset):
                    writer.write_at(buffer[:count], offset)
                    offset += count
        _sync_folder(to.parent.path)

    def _remove(self, durable: bool) -> None:
        os.unlink(self.path)
        if durable:
            _sync_folder(self.parent.path)

    def _remove_folder(self) -> None:
        os.rmdir(self.path)

    def identity(self) -> Hashable:
        def look_up() -> Hashable:
            if not os.path.exists(self.path):
                return self.path
            status = os.stat(self.path)
            return status.st_dev, status.st_ino

        return self.call("look up", look_up)

    def is_link(self) -> bool:
        return self.call("look up", lambda: os.path.islink(self.path))

    def is_read_only(self) -> bool:
        def look_up() -> bool:
            if not os.path.exists(self.path):
                return False
            # `access` alone would let the superuser write any file.
            return not (os.stat(self.path).st_mode & 0o222 and os.access(self.path, os.W_OK))

        return self.call("look up", look_up)

    def sync_parents(self) -> None:
        def sync_parents() -> None:
            for folder in pathlib.Path(os.path.realpath(self.path)).parents:
                _sync_folder(str(folder))

        self.call("write", sync_parents)


class _LocalWriter(AtomicWriter):
    def __init__(self, location: StoragePath, size: int, spare: str | None = None) -> None:
        self._location = location
        self.path = location._temp_path()
        self._lock = threading.Lock()
        self._writing = 0
        self._end = 0
        self._direct: int | None = None
        self.writes_at_once = location.writes_at_once if size >= PAGE else 1
        make_folders(location.parent.path)
        raise_if_abandoned()
        taken = _take_over(spare, self.path) if spare else None
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
        self._plain = open_descriptor(self.path, flags) if taken is None else taken
        self._reserved = 0 if taken is None else os.fstat(taken).st_size
        self._open = [self._plain]
        if self.writes_at_once > 1 and hasattr(os, "O_DIRECT"):
            with contextlib.suppress(OSError):
                self._direct = open_descriptor(self.path, os.O_WRONLY | os.O_DIRECT)
                self._open.append(self._direct)
                self._reserved = max(size, self._reserved)
                _preallocate(self._plain, size)

    def write_at(self, data: Bytes, offset: int) -> None:
        self._location.call("write", lambda: self._write_at(memoryview(data), offset))

    def _write_at(self, data: memoryview, offset: int) -> None:
        with self._lock:
            if not self._open:
                raise OSError(errno.EBADF, "the file was discarded")
            self._writing += 1
            self._end = max(self._end, offset + len(data))
        try:
            while data:
                count = self._write_some(data, offset)
                if not count:
                    raise OSError(errno.EIO, "the file system accepted no bytes")
                data, offset = data[count:], offset + count
        finally:
            with self._lock:
                self._writing -= 1

    def _write_some(self, data: memoryview, offset: int) -> int:
        direct = self._direct
        if direct is not None and (size := _direct_part(data, offset)):
            try:
                return os.pwrite(direct, data[:size], offset)
            except OSError as error:
                if error.errno not in _REFUSALS:
                    raise
                self._direct = None
        if hasattr(os, "pwrite"):
            return os.pwrite(self._plain, data, offset)
        with self._lock:
            os.lseek(self._plain, offset, os.SEEK_SET)
            return os.write(self._plain, data)

    def publish(self) -> None:
        self._location.call("write", self._publish)

    def _publish(self) -> None:
        with self._lock:
            self._writing += 1
        try:
            if self._reserved > self._end:
                os.ftruncate(self._plain, self._end)
            _sync_file(self._plain)
        finally:
            with self._lock:
                self._writing -= 1
        self._close()
        raise_if_abandoned()
        os.replace(self.path, self._location.path)
        _sync_folder(self._location.parent.path)

    def discard(self) -> None:
        def drop() -> None:
            with contextlib.suppress(OSError):
                self._close()
            os.unlink(self.path)

        with contextlib.suppress(CheckpointError):
            self._location.call("remove", drop, clears_up=True)

    def _close(self) -> None:
        with self._lock:
            descriptors, self._open = self._open, []
            if self._writing:
                return  # A stuck write still uses the descriptors, so they must not be reused.
        with contextlib.ExitStack() as stack:
            for descriptor in descriptors:
                stack.callback(close_descriptor, descriptor)


def _take_over(spare: str, path: str) -> int | None:
    """Rename a file and open it for writing. None if it is not there, or has a reader."""
    import fcntl

    try:
        os.rename(spare, path)
    except FileNotFoundError:
        return None
    descriptor = open_descriptor(path, os.O_WRONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        if os.fstat(descriptor).st_nlink == 1:  # Another name may be somebody's backup.
            return descriptor
    close_descriptor(descriptor)
    os.unlink(path)
    return None


def _entry(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, stat.S_ISDIR(status.st_mode), status.st_mtime)


def _direct_part(buffer: memoryview, offset: int) -> int:
    """How many leading bytes of a transfer are aligned as direct I/O demands."""
    if not hasattr(os, "O_DIRECT") or buffer.readonly or len(buffer) < PAGE or offset % PAGE:
        return 0
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    return 0 if address % PAGE else len(buffer) - len(buffer) % PAGE


def _preallocate(descriptor: int, size: int) -> None:
    """Reserve the file's blocks if that is cheap, so that direct writes run side by side.

    `os.posix_fallocate` would instead touch every block where the file system lacks the call.
    """
    if sys.platform == "linux" and sys.maxsize > 1 << 32:
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _sync_file(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise


def _sync_folder(path: str) -> None:
    try:
        descriptor = open_descriptor(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            close_descriptor(descriptor)
    except OSError as error:  # Windows cannot open a folder, and some mounts cannot sync one.
        if error.errno not in _REFUSALS | {errno.EACCES, errno.EPERM, errno.EBADF, errno.EROFS}:
            raise


def make_folders(path: str, *, for_all_users: bool = False) -> None:
    """Make a folder and those above it. In a shared folder, a new one is shared in the same way.

    A folder such as /tmp, in which anyone may make files of their own, does not count as shared,
    unless the new folder is meant `for_all_users` as well.
    """
    parent = os.path.dirname(path)
    if parent == path or os.path.isdir(path):
        return
    make_folders(parent, for_all_users=for_all_users)
    raise_if_abandoned()
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
        with contextlib.suppress(OSError, AttributeError):  # Not all systems have owners and modes.
            _share_like(os.stat(parent), path, for_all_users=for_all_users)
    _sync_folder(parent)


def _share_like(parent: os.stat_result, path: str, *, for_all_users: bool) -> None:
    """Give a new folder its parent's group and mode, since the umask would lock the others out."""
    is_public = parent.st_mode & stat.S_ISVTX and parent.st_mode & stat.S_IWOTH
    if not parent.st_mode & stat.S_IWGRP or (is_public and not for_all_users):
        return
    # Another user could have put a link in the new folder's place.
    descriptor = open_descriptor(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not parent.st_mode & stat.S_IWOTH:  # If this fails, the wrong group gets no rights.
            os.fchown(descriptor, -1, parent.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(parent.st_mode) | stat.S_IRWXU)
    finally:
        close_descriptor(descriptor)
