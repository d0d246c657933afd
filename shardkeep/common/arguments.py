"""Checks of what callers pass, each with a message that says what would be right."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from shardkeep.common.schema import Step
from shardkeep.errors import UsageError


def is_number(value: Any, least: float) -> bool:
    return isinstance(value, int | float) and least <= value < math.inf


def checked_timeout(timeout: Any) -> float:
    if not is_number(timeout, 1e-3):
        raise UsageError(f"`timeout` must be a number of seconds above 0, not {timeout!r}.")
    return timeout


def checked_count(name: str, value: Any, otherwise: str = "", *, least: int = 0) -> int:
    try:
        if not isinstance(value, bool) and least <= (number := operator.index(value)) < 1 << 63:
            return number
    except TypeError:
        pass
    shown = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
    raise UsageError(f"`{name}` must be an int of at least {least}{otherwise}, not {shown}.")


def checked_flag(name: str, value: Any) -> bool:
    """A NumPy bool or a tensor of one will do, as `step % 100 == 0` may give."""
    flag = value.item() if hasattr(value, "item") and not getattr(value, "shape", ()) else value
    if not isinstance(flag, int) or flag not in (0, 1):
        raise UsageError(f"`{name}` must be True or False, not {value!r}.")
    return bool(flag)


def checked_step(step: Any) -> int:
    return checked_count("step", step)


def wanted_step(step: Any) -> Step:
    """The `step` of a call that reads."""
    if isinstance(step, str) and step == "best":
        return "best"
    return None if step is None else checked_count("step", step, ', or "best"')


def checked_keys(name: str, value: Any) -> tuple[str, ...]:
    """Top-level entries of a state, as paths give them."""
    keys = (
        list(value)
        if isinstance(value, Iterable) and not isinstance(value, str | bytes)
        else [value]
    )
    if not (keys and all(type(key) in (str, int) for key in keys)):
        raise UsageError(
            f'`{name}` must be a top-level key of the state, such as "model", or several, not '
            f"{value!r}."
        )
    return tuple(sorted(set(map(str, keys))))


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
