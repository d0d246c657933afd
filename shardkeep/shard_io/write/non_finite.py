"""Finds NaNs and infinities in a shard's chunks, by looking at their bits as integers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class _Format(NamedTuple):
    """The lowest bit patterns, without the sign, that are not finite and that are NaN."""

    width: int
    least_non_finite: int
    least_nan: int


_HALF = _Format(2, 0x7C00, 0x7C01)
_SINGLE = _Format(4, 0x7F80_0000, 0x7F80_0001)
_DOUBLE = _Format(8, 0x7FF << 52, (0x7FF << 52) + 1)
_FORMATS = {
    "float8_e4m3fn": _Format(1, 0x7F, 0x7F),
    "float8_e5m2": _Format(1, 0x7C, 0x7D),
    "bfloat16": _Format(2, 0x7F80, 0x7F81),
    **dict.fromkeys(("float16", "complex32"), _HALF),
    **dict.fromkeys(("float32", "complex64"), _SINGLE),
    **dict.fromkeys(("float64", "complex128"), _DOUBLE),
}
_ONLY_NAN = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}
"""The types that have no infinity, and a single byte that stands for NaN."""
FLOAT_TYPES = frozenset({*_FORMATS, *_ONLY_NAN})


class Check(NamedTuple):
    """What to look for in one tensor. A NaN always counts."""

    dtype: str
    counts_infinity: bool

    def fails(self, data: NDArray[np.uint8]) -> bool:
        """Whether these bytes, which are whole elements, hold such a value."""
        if self.dtype in _ONLY_NAN:
            return bool((data == _ONLY_NAN[self.dtype]).any())
        width, least_non_finite, least_nan = _FORMATS[self.dtype]
        least = least_non_finite if self.counts_infinity else least_nan
        # As signed integers the positive floats come last, and as unsigned ones the negative.
        return (
            int(data.view(f"i{width}").max()) >= least
            or int(data.view(f"u{width}").max()) >= least | 1 << 8 * width - 1
        )


class Watched(Protocol):
    @property
    def checks(self) -> Mapping[int, Check]:
        """By entry."""

    @property
    def entries_by_dtype(self) -> Mapping[str, NDArray[np.int64]]:
        """The keys of `checks`."""


class Scanner:
    """Checks the tensors of one shard. Several threads may call `scan` at once.

    It does all its work there, and none in the pause.
    """

    def __init__(
        self,
        watched: Watched,
        extents: tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]],
    ) -> None:
        """`extents` has each item's entry, offset and size, in order."""
        self._watched, self._extents = watched, extents

    @functools.cached_property
    def _by_type(self) -> dict[str, NDArray[np.int64]]:
        """For each dtype, the rows `entry`, `start` and `stop` of the tensors to be checked."""
        entries, starts, sizes = self._extents
        rows = np.stack((entries, starts, starts + sizes))
        return {
            dtype: rows.compress(np.isin(entries, watched) & (sizes > 0), axis=1)
            for dtype, watched in self._watched.entries_by_dtype.items()
        }

    def scan(self, data: memoryview, offset: int) -> list[int]:
        """The entries that fail their check in these bytes, which lie at `offset` in the shard."""
        memory, failed = np.frombuffer(data, np.uint8), []
        for dtype, rows in self._by_type.items():
            _, starts, stops = rows
            first = stops.searchsorted(offset, side="right")
            last = starts.searchsorted(offset + len(data))
            if first == last:
                continue
            # One look at all the tensors of this type, and what lies between them, mostly suffices.
            span = memory[max(0, starts[first] - offset) : stops[last - 1] - offset]
            if Check(dtype, counts_infinity=True).fails(span):
                for entry, start, stop in rows[:, first:last].T.tolist():
                    own = memory[max(0, start - offset) : stop - offset]
                    if self._watched.checks[entry].fails(own):
                        failed.append(entry)
        return failed
