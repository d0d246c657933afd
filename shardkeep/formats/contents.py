"""What the reader of an external format returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardkeep.formats.files import Extent
from shardkeep.formats.slabs import Streamed


class ZipRecord(NamedTuple):
    """A record of a zip archive, to be copied into another archive without decompressing it."""

    name: str
    content: Streamed
    method: int
    crc: int
    uncompressed_size: int


class ZipExtras(NamedTuple):
    """What rewriting a torch file must preserve besides its data."""

    folder: str
    """The top folder inside the archive, with its slash."""
    records: Callable[[], list[ZipRecord]]
    """Returns the records that someone added to the archive after torch wrote it."""


@dataclass(frozen=True)
class Contents:
    """Everything in another tool's checkpoint except the bytes of its tensors."""

    format: str
    tree: Any
    """The input of `manifest_builder`: Python data, with the stand-ins of `common.placeholders`.

    The handle of each `StoredTensor` is a list of `files.StoredBox`.
    """
    metadata: dict[str, Any] = field(default_factory=dict)
    other_extents: Sequence[Callable[[], Extent]] = ()
    """Functions that find the byte ranges which `verify` checks in addition to the tensors."""
    verify_warnings: Sequence[str] = ()
    simplified: Sequence[str] = ()
    """The names of the objects in the file that an export would replace with plain data."""
    zip_extras: ZipExtras | None = None
    is_padded: bool = False
    """Whether a storage may have some bytes that belong to no tensor, and so are never wanted."""
    with_text_keys: frozenset[Any] | None = None
    """If the format stores keys as text and drops empty dicts, the top-level keys it did so for."""
