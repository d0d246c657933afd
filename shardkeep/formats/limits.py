"""Limits on the time and memory that reading another tool's checkpoint may take.

Shared references, compression and strides let a few bytes stand for any amount of data. So each
cost has a limit. The limits that honest files can approach grow with the size of the files.

Below the limits the cost is linear, with two exceptions: int keys that are crafted to crowd a hash
table, and an export of DCP, which compares each 16 MiB of a tensor with all its pieces.
"""

from __future__ import annotations

import math
import threading
from collections import Counter
from typing import Any, NamedTuple

from shardkeep.common.boxes import MAX_CUT_DIMENSIONS
from shardkeep.common.schema import MAX_DEPTH, Shape
from shardkeep.errors import UnsupportedStateError

_MIB = 1 << 20


class Limit(NamedTuple):
    """At most `base` of `what`, plus an allowance for each pickle instruction and file byte."""

    what: str
    base: int
    remedy: str
    per_instruction: int = 0
    per_byte: float = 0


_FLATTEN = "save it again with less nesting, and with no container inside itself"
_UNSHARE = "save it again with fewer references to the same values"
_CLONE = "save it again with a clone() of each expanded or overlapping view, or without it"
_SPLIT = "save it again as several smaller files"
_PLAINER = "save it again with plainer keys and values"

DEPTH = Limit("levels of nesting", MAX_DEPTH, _FLATTEN)
VALUES = Limit("values (a shared one counts at each place)", 1_000_000, _UNSHARE, per_instruction=4)
TEXT = Limit("bytes of strings and paths (declared or repeated)", 128 * _MIB, _UNSHARE, per_byte=16)
STEPS = Limit("steps to build its containers", 4_000_000, _PLAINER, per_instruction=8)
KEY_VALUES = Limit("values in one key", 100_000, _PLAINER)
KEY_BITS = Limit("bits in an int that is a key", 8192, _PLAINER)
DIGITS = Limit("digits in a number written as text", 4300, _PLAINER)
TENSOR_BYTES = Limit("bytes of tensors", 512 * _MIB, _CLONE, per_byte=16)
READS = Limit("separate reads of strided tensors", 250_000, _CLONE, per_byte=1 / 4096)
DIMENSIONS = Limit("dimensions in a tensor", 64, "save it again with that tensor reshaped")
ELEMENTS = Limit("elements in a shape, zeros aside", 1 << 58, _CLONE)
CUTS = Limit("sharded dimensions in a tensor", MAX_CUT_DIMENSIONS, "save it again with fewer")
INFLATED = Limit("bytes in compressed zip records", 64 * _MIB, "save it again uncompressed")
ZIP_RECORDS = Limit("records in a zip archive", 1_000_000, _SPLIT)
ZIP_DIRECTORY = Limit("bytes in a zip directory", 128 * _MIB, _SPLIT)
JSON_BYTES = Limit("bytes in a header, an index or a JSON record", 48 * _MIB, _SPLIT)
JSON_VALUES = Limit("keys and values in JSON", 6_000_000, _SPLIT)


class Budget:
    """What one opened checkpoint has cost so far, in all its files. Threads may share it."""

    def __init__(self, where: object) -> None:
        self._where = where
        self._instructions = 0
        self._bytes = 0
        self._spent: Counter[str] = Counter()
        self._lock = threading.Lock()

    def earn(self, *, instructions: int = 0, nbytes: int = 0) -> None:
        """Raise the limits for content that is really in the files."""
        with self._lock:
            self._instructions += instructions
            self._bytes += nbytes

    def maximum(self, limit: Limit) -> int:
        earned = limit.per_instruction * self._instructions + limit.per_byte * self._bytes
        return limit.base + int(earned)

    def check(self, limit: Limit, amount: int) -> None:
        """Raise if this one amount exceeds the limit. It is not added to the total."""
        if amount > limit.base and amount > self.maximum(limit):
            raise self.refusal(limit)

    def spend(self, limit: Limit, amount: int) -> None:
        """Add to the checkpoint's total, and raise if that exceeds the limit. Call this first."""
        with self._lock:
            total = self._spent[limit.what] = self._spent[limit.what] + amount
        self.check(limit, total)

    def refusal(self, limit: Limit) -> UnsupportedStateError:
        scaled = " for a checkpoint of its size" if limit.per_instruction or limit.per_byte else ""
        return UnsupportedStateError(
            f"{self._where} is past the limit of {self.maximum(limit):,} {limit.what}{scaled}. "
            f"If you trust it, open it with the tool that wrote it, and {limit.remedy}."
        )

    def counts(self, values: Any) -> Shape:
        """Validate a list of sizes, strides or offsets from a file."""
        if len(values) > DIMENSIONS.base:
            raise self.refusal(DIMENSIONS)
        for n in values:
            if type(n) is not int or not 0 <= n < 1 << 63:
                raise ValueError("a size or an offset is out of range")
        return tuple(values)

    def shape(self, values: Any) -> Shape:
        """Validate a shape. Even an empty tensor needs strides that fit in 64 bits."""
        shape = self.counts(values)
        self.check(ELEMENTS, math.prod(filter(None, shape)))
        return shape
