"""Parses the JSON in other tools' files, once its size and nesting are known to be safe."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from shardkeep.formats import limits
from shardkeep.formats.limits import Budget

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGE = np.array([(c in b"[{") - (c in b"]}") for c in range(256)], np.int8)


def _structure(data: bytes) -> Any:
    """The brackets, commas and colons that lie outside strings, as an array of bytes."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    return marks[~(np.logical_xor.accumulate(quotes) | quotes)]


def parse(data: bytes, budget: Budget, *, inflated: bool = False, wrappers: int = 0) -> Any:
    """The value of a JSON text. The outermost `wrappers` levels do not count as nesting.

    Texts that were `inflated` take next to no room in the file, so they share one limit.
    """
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    changes = _DEPTH_CHANGE[_structure(data)]
    values = int(np.count_nonzero(changes >= 0))
    (budget.spend if inflated else budget.check)(limits.JSON_VALUES, values)
    # Valid JSON closes no more than it opens, and the parser stops where it is not valid.
    depths = np.cumsum(changes[: 2 * values], dtype=np.int32)
    budget.check(limits.DEPTH, int(depths.max(initial=0)) - wrappers)
    budget.spend(limits.TEXT, 2 * int(depths.clip(0).sum()))  # An export indents every value.

    def whole_number(digits: str) -> int:
        budget.check(limits.DIGITS, len(digits))
        return int(digits)

    return json.loads(data, parse_int=whole_number)
