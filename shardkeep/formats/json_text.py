"""Parses the JSON in other tools' files, once its size and nesting are known to be safe."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from shardkeep.formats import limits
from shardkeep.formats.limits import Budget

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGE = np.array([(c in b"[{") - (c in b"]}") for c in range(256)], np.int8)


def parse(
    data: bytes | str, budget: Budget, *, compressed: bool = False, outer_levels: int = 0
) -> Any:
    """The value of a JSON text. The `outer_levels` do not count as nesting.

    A text that was `compressed` takes almost no room in its file, so all such texts of a checkpoint
    share one limit on their number of values.
    """
    return json.loads(
        data, cls=_LimitedDecoder, budget=budget, compressed=compressed, outer_levels=outer_levels
    )


class _LimitedDecoder(json.JSONDecoder):
    """Checks the limits after `json.loads` has decoded the bytes, and before it parses the text."""

    def __init__(self, *, budget: Budget, compressed: bool, outer_levels: int) -> None:
        super().__init__(parse_int=self._parse_int)
        self._budget = budget
        self._compressed = compressed
        self._outer_levels = outer_levels

    def decode(self, s: str, *args: Any) -> Any:
        changes = _DEPTH_CHANGE[_structure(s)]
        values = int(np.count_nonzero(changes >= 0))
        if self._compressed:
            self._budget.spend(limits.JSON_VALUES, values)
        else:
            self._budget.check(limits.JSON_VALUES, values)
        # Valid JSON closes no more brackets than it opens, and parsing stops at the first error.
        depths = np.cumsum(changes[: 2 * values], dtype=np.int32)
        self._budget.check(limits.DEPTH, int(depths.max(initial=0)) - self._outer_levels)
        # An export writes the metadata again, with every value indented by its depth.
        self._budget.spend(limits.TEXT, 2 * int(depths.clip(0).sum()))
        return super().decode(s, *args)

    def _parse_int(self, digits: str) -> int:
        if len(digits) > limits.DIGITS.base:  # Converting them takes quadratic time.
            raise self._budget.refusal(limits.DIGITS)
        return int(digits)


def _structure(text: str) -> Any:
    """The brackets, commas and colons that lie outside strings, as an array of bytes."""
    unescaped = text.encode("ascii", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    return marks[~(np.logical_xor.accumulate(quotes) | quotes)]
