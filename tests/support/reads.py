"""Counts what is read from files on a disk."""

from shardkeep.shard_io.storage.local import LocalPath


def counted(monkeypatch):
    """A list that gets the size of each read, whether the disk or the page cache serves it."""
    sizes, read_into, read_cached = [], LocalPath._read_into, LocalPath.read_cached

    def from_disk(path, buffer, offset):
        sizes.append(len(buffer))
        return read_into(path, buffer, offset)

    def from_cache(path, buffer, offset):
        if is_read := read_cached(path, buffer, offset):
            sizes.append(len(buffer))
        return is_read

    monkeypatch.setattr(LocalPath, "_read_into", from_disk)
    monkeypatch.setattr(LocalPath, "read_cached", from_cache)
    return sizes
