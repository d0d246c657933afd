"""Another tool's checkpoint as a `Source`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, cast

from shardkeep.common.schema import (
    BulkRead,
    Checkpoint,
    Encoded,
    ProgressCallback,
    ReadItem,
    Source,
    path_of,
)
from shardkeep.errors import CorruptCheckpointError, some, warn
from shardkeep.formats import handles
from shardkeep.formats.contents import Contents
from shardkeep.formats.files import COPY_AGAIN, Extent, FileSet, PartCrc, StoredBox, parsing
from shardkeep.formats.manifest_builder import build_manifest

_STEP_PATHS = (
    ("step",), ("global_step",), ("train_state", "step"), ("trainer_state", "global_step"),
)  # fmt: skip
"""Where training loops, Lightning, torchtitan and the Trainer keep the step."""
_MAX_PADDING_BYTES = 1 << 20


class ForeignSource(Source):
    """It looks like a checkpoint that one rank saved. Closing it closes `files`."""

    def __init__(self, files: FileSet, contents: Contents) -> None:
        self.files = files
        self.format = contents.format
        self.simplified = contents.simplified
        self.zip_extras = contents.zip_extras
        self.checkpoint = Checkpoint(
            step=cast(int, _stored_step(contents)),
            path=files.location.url,
            metrics={},
            metadata=contents.metadata,
            world_size=1,
            nbytes=files.nbytes,
            created=datetime.fromtimestamp(files.modified, timezone.utc),
        )
        self._read: set[Extent] = set()
        self._is_padded = contents.is_padded
        self._other_extents = contents.other_extents
        self._verify_warnings = contents.verify_warnings
        with parsing(files.location):
            built = build_manifest(contents.tree, with_text_keys=contents.with_text_keys)
        self.manifest, self._values, self._handles = built

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return [self._values[entry] for entry, _ in leaves]

    def handle(self, entry: int, rank: int) -> Any:
        return self._handles[entry]

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        if remaining := handles.read_from_memory([*reads, *handles.unbatched(self, bulk)]):
            self._read.update(extents := self.files.read_boxes(remaining))
            if self._is_padded:
                self.files.map(_check_if_nearly_read, list(extents))
            self._require_intact(extents)

    def partly_read(self) -> list[Extent]:
        """The extents whose CRC is still unchecked, because `fill` has wanted only some bytes."""
        return [it for it in self._read if it.crc is not None and not it.is_checked]

    def forget_partial_reads(self) -> None:
        """Begin the CRCs again, so that a whole extent is checked whatever was read before."""
        for file in self.files.opened:
            file.reset_crcs()

    def check_parts(self, parts: Mapping[Extent, Sequence[PartCrc]]) -> None:
        """Raise if the CRC of one of those is wrong, given what all ranks have read of it."""
        self.files.map(lambda extent: extent.check_parts(parts[extent]), list(parts))
        self._require_intact(parts)

    def verify(self, progress: ProgressCallback | None) -> bool:
        located = self.files.locate([box for _, box in self._stored_boxes()])
        others = self.files.map(lambda find: find(), self._other_extents)
        extents = list(dict.fromkeys([*(location.extent for location in located), *others]))
        self.files.read_extents(extents, progress)
        self._require_intact(extents)
        for message in self._verify_warnings:
            warn(message)
        return all(extent.crc is not None for extent in extents)

    def close(self) -> None:
        self.files.close()

    def _stored_boxes(self) -> Iterator[tuple[int, StoredBox]]:
        """Every box that lies in a file, with the index of its tensor's entry."""
        for index, handle in self._handles.items():
            if type(handle) is list:
                yield from ((index, box) for box in handle)

    def _require_intact(self, extents: Collection[Extent]) -> None:
        """Raise if one of the extents that were just read has a wrong CRC, and name its tensors."""
        paths: dict[Extent, list[str]] = {extent: [] for extent in extents if extent.damaged}
        if not paths:
            return
        for index, box in self._stored_boxes():
            if box.location and box.location.extent in paths:
                paths[box.location.extent].append(path_of(self.manifest.entries, index))
        by_file: dict[str, list[str]] = {}
        for extent in sorted(paths, key=lambda extent: (extent.file.location.url, extent.start)):
            by_file.setdefault(str(extent.file.location), []).extend(paths[extent] or [extent.name])
        problems = "\n".join(
            f"{file} is damaged: the CRC is wrong for {some(names, 20)}."
            for file, names in by_file.items()
        )
        raise CorruptCheckpointError(
            f"{problems} torch.load would not notice, and return wrong values. {COPY_AGAIN}"
        )


def _check_if_nearly_read(extent: Extent) -> None:
    """Read the little that is left of an extent, so that padding does not leave it unchecked."""
    if extent.crc is None or extent.is_checked:
        return
    with extent.file.lock:
        parts = extent.parts()
    if sum(part.size for part in parts) + _MAX_PADDING_BYTES >= extent.stop - extent.start:
        extent.check_parts(parts)


def _stored_step(contents: Contents) -> int | None:
    """None if the checkpoint has no step as a plain int, or several that differ."""
    found = [contents.metadata.get("step")]
    for path in _STEP_PATHS:
        value = contents.tree
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        found.append(value)
    steps = {step for step in found if type(step) is int}
    return steps.pop() if len(steps) == 1 else None
