"""Keeps a group's learning rate and its scheduler's state together when `skip=` names one of them.

Most schedulers compute the next rate from the present one, which their constructor has already
scaled. So a rate means something only beside the scheduler's state that it was computed with.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from shardkeep.state.optimizers.kinds import NESTED, SET_BY_SCHEDULERS

Settings = Mapping[str, Any]
"""Those of one parameter group."""

_RATE = re.compile(r"(\w+_)?lrs?|(base|max)_momentums?|eta_min")
_CURRENT = {"lr", "_last_lr"}


def _momentum_key(settings: Settings) -> str:
    return "betas" if "betas" in settings else "momentum"


def _with_momentum_of(source: Settings, live: Settings) -> dict[str, Any]:
    """The live group's setting that a scheduler cycles, with the momentum that `source` has."""
    if "betas" in live:
        return {"betas": (source["betas"][0], *live["betas"][1:])}
    return {"momentum": source["momentum"]} if "momentum" in live else {}


def as_built(live: Settings, saved: Settings) -> dict[str, Any]:
    """A copy of the live settings that a scheduler, live or saved, has written."""
    settings = {key: live[key] for key in ("lr", *SET_BY_SCHEDULERS) if key in live}
    if "max_momentum" in live or "max_momentum" in saved:
        settings |= _with_momentum_of(live, live)
    return copy.deepcopy(settings)


def nested_states(state: Settings, path: str = "") -> Iterator[tuple[str, Any]]:
    """A scheduler's state and those of the schedulers in it, each after its path."""
    yield path, state
    for number, inner in enumerate(state.get(NESTED, ())):
        yield from nested_states(inner, f"{path}/{NESTED}/{number}")


def _bounds(
    saved: Settings, live: Settings, state: Settings, live_state: Settings, source: int, at: int
) -> Iterator[tuple[str, Any, Any]]:
    """Each rate or momentum that shapes the schedule: its key, its saved value and its new one."""
    for key in SET_BY_SCHEDULERS & live.keys() & saved.keys():
        yield key, saved[key], live[key]
    for (_, old), (_, own) in zip(nested_states(state), nested_states(live_state), strict=False):
        for key, value in old.items():
            if key == "base_lrs" or key in _CURRENT or not _RATE.fullmatch(str(key)):
                continue
            if type(value) is list and type(own.get(key)) is list:
                yield key, value[source], own[key][at]
            elif isinstance(value, float):  # All groups share it, so it is restored.
                yield key, value, value


def at_saved_point(
    saved: Settings, live: Settings, state: Settings, live_state: Settings, source: int, at: int
) -> dict[str, Any] | None:
    """The settings that put the live group `at` where the saved group `source` was in its schedule.

    That is the saved rate times the ratio of their base rates. The result is None unless the whole
    schedule scales by that ratio, which one with a fixed floor does not.
    """
    if "initial_lr" not in saved or "initial_lr" not in live:
        return None
    old, new = float(saved["initial_lr"]), float(live["initial_lr"])
    if old != new and not old:
        return None
    ratio = 1.0 if old == new else new / old
    for key, was, now in _bounds(saved, live, state, live_state, source, at):
        if not math.isclose(float(was) * (1 if "momentum" in key else ratio), now, rel_tol=1e-6):
            return None
    settings = {key: live[key] for key in SET_BY_SCHEDULERS & live.keys()}
    if "max_momentum" in live:
        if _momentum_key(saved) != _momentum_key(live):
            return None
        settings |= _with_momentum_of(saved, live)
    return copy.deepcopy(settings) | {"lr": float(saved["lr"]) * ratio}


def have_one_function(scheduler: Any, one: int, other: int) -> bool:
    """False if two groups have rate functions of their own, as `LambdaLR` allows."""
    functions = getattr(scheduler, "lr_lambdas", None)
    if functions and functions[one] is not functions[other]:
        return False
    return all(have_one_function(it, one, other) for it in getattr(scheduler, NESTED, ()))


def keep_items(state: Settings, live_state: Settings, at: int, rate: float) -> None:
    """In the state that a scheduler will load, give the group `at` its live rates and this one."""
    for (_, new), (_, own) in zip(nested_states(state), nested_states(live_state), strict=False):
        for key, items in new.items():
            if type(items) is type(own.get(key)) is list and _RATE.fullmatch(str(key)):
                new[key] = [
                    *items[:at],
                    rate if key in _CURRENT else own[key][at],
                    *items[at + 1 :],
                ]


def put(optimizer: Any, number: int, settings: Settings, dropped: Sequence[str] = ()) -> None:
    """Change a live group. A rate that is a tensor stays one."""
    group = optimizer.param_groups[number]
    for key in dropped:
        group.pop(key, None)
    for key, value in settings.items():
        if isinstance(group.get(key), torch.Tensor) and isinstance(value, float):
            group[key].fill_(value)
        else:
            group[key] = value
