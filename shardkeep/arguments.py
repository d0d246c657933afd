"""Checks of what callers pass, each with a message that says what would be right."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

from shardkeep.errors import UsageError


def is_number(value: Any, least: float) -> bool:
    return isinstance(value, int | float) and least <= value < math.inf


def checked_timeout(timeout: Any) -> float:
    if not is_number(timeout, 1e-3):
        raise UsageError(f"`timeout` must be a number of seconds above 0, not {timeout!r}.")
    return timeout


def checked_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 1 << 63:
            return number
    except TypeError:
        pass
    shown = repr(step) if isinstance(step, int | float | str) else f"a {type(step).__name__}"
    raise UsageError(f"`step` must be an int of at least 0, not {shown}.")


def checked_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError(f"`metrics` must be a dict, not {type(metrics).__name__}.")
    checked = {}
    for name, value in (metrics or {}).items():
        if hasattr(value, "item") and all(n == 1 for n in getattr(value, "shape", ())):
            value = value.item()
        fits = type(value) in (float, bool, str, type(None))
        if type(name) is not str or not (fits or (type(value) is int and abs(value) < 1 << 63)):
            raise UsageError(
                f"The metric {name!r} is a {type(value).__name__}. `metrics` holds single numbers "
                "under str names; put anything else in `metadata` or in the state."
            )
        checked[name] = value
    return checked
