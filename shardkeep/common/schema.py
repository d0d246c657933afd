"""The types that the layers share. Importing this module does not import torch."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Union

from shardkeep.errors import redacted

if TYPE_CHECKING:
    from numpy import int64, intp
    from numpy.typing import NDArray
    from torch import Tensor, device

FORMAT_VERSION = 3
"""The format that is written, and the newest that is read."""
MAX_DEPTH = 100
"""How deep containers may nest."""

ITEM_SIZES = {
    "bool": 1, "uint8": 1, "int8": 1, "uint16": 2, "int16": 2, "uint32": 4, "int32": 4,
    "uint64": 8, "int64": 8, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
    "complex32": 4, "complex64": 8, "complex128": 16, "float8_e4m3fn": 1, "float8_e4m3fnuz": 1,
    "float8_e5m2": 1, "float8_e5m2fnuz": 1, "float8_e8m0fnu": 1, "float4_e2m1fn_x2": 1,
}  # fmt: skip
"""Bytes for each element of every dtype that is stored, by its name in torch."""

Step = int | Literal["best"] | None
"""Which of a root's checkpoints to read. None stands for the newest."""
Shape = tuple[int, ...]
Key = str | int | bytes
"""A child's name in its container. `bytes` is the encoding of a key of any other type."""


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offset: Shape
    size: Shape

    @property
    def volume(self) -> int:
        return math.prod(self.size)


CONTAINER, VALUE, TENSOR = range(3)

PER_RANK = 1
"""Flag: the entry is a `PerRank`, or lies inside one."""
DIFFERS = 2
"""Flag: every rank that holds the leaf stored its own copy."""
SHARDED = 4
"""Flag: each rank held only a shard of the tensor."""
PARAMETER = 8
NUMPY = 16
ON_DEVICE = 32
"""Flag: the tensor lived on an accelerator."""
# 64 is reserved. Release 0.2.0 set it on the root entry, and readers ignore it.
PARTIAL = 128
"""Flag: a module's entries are those of a `Trainable`; or a tensor's boxes need not cover it."""
_ORDER_SHIFT = 8
_MOST_ORDERED_DIMENSIONS = 13
ORDER = -1 << _ORDER_SHIFT
"""The bits of the flags that give the order in which a tensor's dimensions lay in memory."""
TEXT_KEYS = 1 << _ORDER_SHIFT
"""Flag of a container or a value, which has no use for the bits of `ORDER`: the keys inside it were
stored as text, and its empty dicts were dropped. Only the reader of another format sets it."""


def order_flags(order: Shape) -> int:
    """`order` lists the dimensions from the outermost. It is empty for the usual order."""
    if len(order) > _MOST_ORDERED_DIMENSIONS:
        return 0
    return sum(d << _ORDER_SHIFT + 4 * at for at, d in enumerate(order))


def order_in(flags: int, dimensions: int) -> Shape:
    if not flags & ORDER:
        return ()
    order = tuple(flags >> _ORDER_SHIFT + 4 * at & 15 for at in range(dimensions))
    return order if sorted(order) == list(range(dimensions)) else ()


SUBCLASS, SPARSE, QUANTIZED, SHARDED_SUBCLASS = "subclass", "sparse", "quantized", "pieces"
TENSOR_TAGS = (SUBCLASS, SPARSE, QUANTIZED, SHARDED_SUBCLASS)
"""The tags of the containers that stand for one tensor that has several inner tensors."""
OWN_MEMORY = ".data"
"""The part that has the elements of a subclass which wraps no other tensor."""


class Entry(NamedTuple):
    """One container, tensor or value of a state. A list of entries has parents first.

    Where ranks disagree on what is at a path, several entries have the same parent and key, and
    no holder in common.
    """

    parent: int
    key: Key
    kind: int
    type: str
    """A container's tag, a tensor's dtype, or for a value "none", "scalar" or "container"."""
    detail: tuple[Any, ...] = ()
    """A tensor's shape, or what else it takes to rebuild a container."""
    flags: int = 0
    holders: int = 1
    """Bit `r` is set if rank `r` had this entry."""
    layout: int = -1
    """Index into the manifest's layouts; -1 if each holder stored the leaf whole."""
    tie: int = -1
    """The entry that stores this tensor's bytes, if another does."""


Layout = tuple[tuple[int, Box], ...]
"""Which rank wrote which box."""


@dataclass(frozen=True)
class Manifest:
    """The tree of a checkpoint, and who wrote which part of it."""

    world_size: int
    entries: Sequence[Entry]
    layouts: Sequence[Layout] = ()


WHOLE = -1
"""In `LocalShards.shard_of`: the rank has the whole leaf."""


class LocalShards(NamedTuple):
    """Which boxes of each tensor one rank has. Ranks mostly have the same entries otherwise."""

    distinct: Sequence[tuple[tuple[Box, ...], bool]]
    """Each local shard's boxes, and whether it is declared replicated and so not compared."""
    shard_of: bytes
    """For each entry, as an int32: an index into `distinct`, or `WHOLE`."""
    ties: tuple[tuple[int, int], ...]
    """Pairs of an entry and the earlier entry that has the same memory."""


class WriteItem(NamedTuple):
    """Boxes of one leaf that a rank is to write or to fingerprint."""

    local: int
    """The leaf's index among the rank's own entries."""
    entry: int
    """Its index in the manifest."""
    boxes: tuple[Box, ...] | None
    """None stands for all that the rank has."""


LARGE_BYTES = 4096
"""Bytes, bytearrays and arrays of this size stream. Smaller ones may be copied with their value."""


class Encoded(Protocol):
    """The encoding of a long plain value, which is read a segment at a time."""

    @property
    def nbytes(self) -> int: ...

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer with the bytes from `offset` on."""


Part = Union["Tensor", bytes, Encoded]


@dataclass(frozen=True)
class WriteBatch:
    """The memory behind a list of `WriteItem`s, with one array for each field."""

    entries: NDArray[int64]
    sizes: NDArray[int64]
    addresses: NDArray[int64]
    """Where the bytes lie, if they are contiguous in host memory; otherwise 0."""
    values: Sequence[int]
    """The positions of the items that are plain values."""
    devices: set[device]
    """Every device that an item may be on."""
    parts: Callable[[int], Sequence[Part]]
    """The item at a position, box by box. This works for any item, and is slower."""
    unsaved_buffers: BufferFingerprints = ()
    """What goes into the shard's index beside them."""
    top_level_ids: NDArray[intp] | None = None
    """From `arrangement.top_level_ids`. Items that are only fingerprinted have none."""
    optimizer_positions: Sequence[int] = ()
    """Under `overlap`, the positions of the items that are an optimizer's parameters or state."""
    path_of: Callable[[int], str] = str
    """The path of the item at a position, for a message."""


class Shard(NamedTuple):
    """One rank's files. They read as one stream of bytes, which ends with the index."""

    file_sizes: tuple[int, ...]
    index_size: int
    index_checksum: int
    parts: tuple[str, ...] = ()
    """After thinning: the part of each file's name that follows the rank. Otherwise its number."""
    holes: tuple[tuple[int, int], ...] = ()
    """The byte ranges of the saved stream that thinning has taken out."""

    def part(self, number: int) -> str:
        return self.parts[number] if self.parts else str(number)


BufferFingerprints = Sequence[tuple[str, int]]
"""The name and the fingerprint of each non-persistent buffer that a rank had."""


@dataclass(frozen=True)
class Index:
    """Where each leaf lies in a shard's stream, and the checksum of each block of the stream."""

    block_size: int
    checksums: Sequence[int]
    entries: Sequence[int]
    offsets: Sequence[int]
    lengths: Sequence[int]
    """These three are the columns of the leaves' extents, by rising offset."""
    unsaved_buffers: BufferFingerprints = ()
    section_offsets: Sequence[int] = ()
    """The offsets between its sections, at which a copy begins a new file."""


AbandonedRange = tuple[str | None, str]
"""The names of two attempts, between which none is in a lineage. None lies below all attempts."""
BranchPoint = tuple[int, tuple[AbandonedRange, ...]]
"""A job's first attempt after it opened or resumed, by number, and its abandoned ranges."""


class RecordedPolicy(NamedTuple):
    """A retention policy, as a commit record holds it."""

    keep_last: int | None
    keep_every: int | None
    keep_best: tuple[str, str, int] | None
    keep_only: tuple[str, ...] | None = None


def describe_policy(rules: RecordedPolicy) -> str:
    options = rules._asdict().items()
    return ", ".join(f"{name}={rule}" for name, rule in options if rule) or "no rule"


def score(best: tuple[str, str, int] | None, metrics: dict[str, Any]) -> float | None:
    """Under a `keep_best` rule, lower is better. None, as for NaN or no such metric, never wins."""
    value = metrics.get(best[0]) if best else None
    if best is None or not isinstance(value, int | float) or math.isnan(value):
        return None
    return value if best[1] == "min" else -value


@dataclass(frozen=True)
class Claim:
    """The record with which a job announces that it writes to a root."""

    host: str
    pid: int
    created: float
    one_shot: bool
    """True if made by `save`, whose path holds one checkpoint; False for a Checkpointer."""
    branch_points: tuple[BranchPoint, ...] = ()
    """The latest few. They give the lineage of a commit whose own record is damaged."""
    uses_nodes: bool | None = None
    """Whether the job may have fast commits that the root lacks. None if it has no `local`."""
    recovery: bool = False
    """Whether it was made only to flush a fast commit for the job that it directly follows."""
    copy: bool = False
    """Whether it was made by `copy`, which trains nothing."""


class LoggedSave(NamedTuple):
    name: str
    step: int
    time: float
    metrics: dict[str, float]
    is_durable: bool
    is_diverged: bool


class LoggedResume(NamedTuple):
    time: float
    source: LoggedSave
    reached: int = 0
    """The step of the last save that was begun before it, whether or not that committed."""


class JobLog(NamedTuple):
    """The record of a job's resumes and saves, for `shardkeep history`."""

    run: str = ""
    world_size: int = 0
    end: str = ""
    """Either "closed" or "failed". It is empty if the job still runs, or was killed."""
    written: float = 0.0
    save_count: int = 0
    failed_count: int = 0
    pause_seconds: float = 0.0
    longest_pause: float = 0.0
    resumes: tuple[LoggedResume, ...] = ()
    saves: tuple[LoggedSave, ...] = ()
    """Of very many, an evenly spaced sample and the last."""


class NamedResume(NamedTuple):
    """The `step=` with which a job began, so that its automatic restart does not go back again."""

    step: int | Literal["best"]
    launch: tuple[str, ...]
    """From `launcher.ids_of`."""


@dataclass(frozen=True)
class Commit:
    """The record that turns an attempt into a checkpoint."""

    name: str
    step: int
    run: str
    parent: str | None
    one_shot: bool
    created: float
    metrics: dict[str, Any]
    metadata: dict[str, Any]
    manifest_size: int
    manifest_checksum: int
    shards: tuple[Shard, ...]
    abandoned_ranges: tuple[AbandonedRange, ...] | None = None
    """The attempts that its lineage skips. This and `rules` are None in format 1."""
    rules: RecordedPolicy | None = None
    damaged: tuple[str, ...] = ()
    """The checkpoints that release 0.2.0 knew to be damaged. A job turns them into marks."""
    non_finite: tuple[str, ...] | None = None
    """The paths that were not finite in the last healthy checkpoint. None if nobody has looked."""
    diverged: tuple[str, ...] = ()
    """The paths that have turned non-finite since. It is empty in a healthy checkpoint."""
    named_resume: NamedResume | None = None
    must_flush: bool = False
    """In a fast commit: whether it must reach the root, even once a newer one continues it."""
    recovered_from: str | None = None
    """In a recovery job's checkpoint: the name of the fast commit that it is a copy of."""
    thinned: tuple[str, ...] = ()
    """The top-level entries that have been dropped. The manifest still lists them."""


BEST, PINNED, ABANDONED, DAMAGED, DIVERGED = "best", "pinned", "abandoned", "damaged", "diverged"
THINNED = "thinned"
MARKS = (BEST, PINNED, ABANDONED, DAMAGED, DIVERGED, THINNED)
"""What `Checkpoint.marks` may hold, in the order in which `ls` shows them."""


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint.

    `step` is None only for another tool's checkpoint that stores no step.
    `missing`, `unexpected` and `mismatched` are filled only by a restore with `strict=False`:
    the paths that the checkpoint lacks, that the state lacks, and that did not fit.
    `parent` is the directory name of the checkpoint that this one continues, if there is one.
    `marks` has those of "best", "pinned", "abandoned", "damaged", "diverged" and "thinned" that
    held when it was looked up, and `pinned` says whether it has that mark. `timings` is filled by a
    save or a restore: this rank's seconds for each phase, and the number of the slowest rank.

    It is a `PathLike` for its `path`, so it can be passed wherever a source is taken.
    """

    step: int
    path: str
    metrics: dict[str, Any] = field(hash=False)
    metadata: dict[str, Any] = field(hash=False)
    world_size: int
    nbytes: int
    created: datetime
    missing: tuple[str, ...] = field(default=(), compare=False)
    unexpected: tuple[str, ...] = field(default=(), compare=False)
    mismatched: tuple[str, ...] = field(default=(), compare=False)
    parent: str | None = field(default=None, compare=False)
    pinned: bool = field(default=False, compare=False)
    timings: dict[str, float] = field(default_factory=dict, compare=False, repr=False)
    marks: frozenset[str] = field(default=frozenset(), compare=False)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        values = vars(self) | {"path": redacted(self.path)}
        shown = (f"{it.name}={values[it.name]!r}" for it in fields(self) if it.repr)
        return f"Checkpoint({', '.join(shown)})"


class ReadItem(NamedTuple):
    """A request to copy one box of a stored tensor into `target`, which has the box's size.

    The target may have any dtype, strides and device.
    """

    handle: Any
    box: Box
    target: Tensor


Fill = Callable[[Sequence[ReadItem]], None]
"""Carries out reads, and returns when all are done. Several threads may call it at once."""


class BulkRead(NamedTuple):
    """Reads of the same box from many tensors of one dtype and shape, with no conversion."""

    entries: Sequence[int]
    rank: int
    """Whose copy to read where several ranks stored one."""
    box: Box
    targets: Sequence[Tensor]
    addresses: Sequence[int] | None
    """The targets' addresses, if each is contiguous in host memory."""


ProgressCallback = Callable[[int, int], None]
"""Is told the bytes done so far, and the total."""


OURS = "Shardkeep"
"""The `Source.format` of our own checkpoints."""


class Source(Protocol):
    """Anything that can be read like a checkpoint: a manifest, with its values and tensors.

    It may be our own checkpoint, another tool's files, a live state, or a view of other sources.
    A restore matches its manifest against the live state, and `load` builds a plain tree from it.
    A class that inherits from this one gets defaults for `unsaved_buffers` and `parameter_name`.
    """

    format: str
    checkpoint: Checkpoint
    manifest: Manifest

    @abstractmethod
    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        """The encoded value for each `(entry, rank)`: that rank's copy, if it stored one."""

    @abstractmethod
    def handle(self, entry: int, rank: int) -> Any:
        """An opaque reference to that rank's copy of a tensor, for use in a `ReadItem`."""

    @abstractmethod
    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        """Carry out the reads. Several threads may call this at once."""

    @abstractmethod
    def verify(self, progress: ProgressCallback | None) -> bool:
        """Read everything, and raise on damage. True if all that was read had a checksum."""

    @abstractmethod
    def close(self) -> None: ...

    def unsaved_buffers(self, rank: int | None) -> BufferFingerprints:
        """Fingerprints of the non-persistent buffers of that rank, and of every shard read."""
        return ()

    def parameter_name(self, name: str, *, is_path: bool) -> str | None:
        """A parameter's name in a stored optimizer, after `rename=`; None if it was dropped.

        Our optimizers store full paths. Other tools store names relative to the model.
        """
        return name


def ranks_in(holders: int) -> Iterator[int]:
    """The ranks of a holder mask, lowest first."""
    while holders:
        lowest = holders & -holders
        yield lowest.bit_length() - 1
        holders ^= lowest


def path_of(entries: Sequence[Entry], index: int) -> str:
    """An entry's path as messages give it, such as `model/lm_head.weight`."""
    keys = []
    while index > 0:
        keys.append(entries[index].key)
        index = entries[index].parent
    return join_path(keys[::-1])


def join_path(keys: Sequence[Key]) -> str:
    return "/".join(f"<{k.hex()}>" if isinstance(k, bytes) else str(k) for k in keys) or "state"
