"""A listed folder, and the files that have been read from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardkeep.formats import any_file
from shardkeep.formats.contents import Contents
from shardkeep.formats.files import FileSet
from shardkeep.shard_io.storage.base import StoragePath


class Folder:
    def __init__(self, files: FileSet, location: StoragePath) -> None:
        self.files = files
        self.location = location
        listing = sorted(location.list().items())
        self.names = {name: info.size for name, info in listing if not info.is_folder}
        """The size of each file, by its name."""
        self.subfolders = [name for name, info in listing if info.is_folder]
        self._parts: list[Contents] = []

    def __str__(self) -> str:
        return str(self.location)

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.files, self.location / name)

    def read(self, names: Sequence[str]) -> list[Any]:
        """The data in each of these files. One that is missing is an error that names it."""
        parts = self.files.map(lambda name: any_file.read(self.files, self.location / name), names)
        return [self.add(part) for part in parts]

    def add(self, part: Contents) -> Any:
        """Return the part's data. `verify` will check all its files, used or not."""
        self._parts.append(part)
        return part.tree

    def contents(
        self,
        format: str,
        tree: Any,
        *,
        verify_warnings: Sequence[str] = (),
        is_padded: bool = False,
        with_text_keys: frozenset[Any] | None = None,
    ) -> Contents:
        """A checkpoint that is made of all that has been read."""
        parts = self._parts
        return Contents(
            format,
            tree,
            metadata={key: it for part in parts for key, it in part.metadata.items()},
            other_extents=[find for part in parts for find in part.other_extents],
            verify_warnings=[*(it for p in parts for it in p.verify_warnings), *verify_warnings],
            is_padded=is_padded or any(part.is_padded for part in parts),
            with_text_keys=with_text_keys,
        )
