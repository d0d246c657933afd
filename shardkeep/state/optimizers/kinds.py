"""Tells whether a saved optimizer or scheduler is of another kind than the live one.

A checkpoint stores each one's kind. Older ones and other tools' files do not, so there the keys
decide, as far as they can. They do not tell `LambdaLR` from `MultiplicativeLR`, for example, or the
state of AdamW and RAdam from that of Adam.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from shardkeep.common.lazy import torch
from shardkeep.errors import some

Difference = tuple[str, str]
"""A description of the saved one, and one of the live one."""

REMEDY = (
    "Build the optimizer or scheduler that was saved, or name it in `skip=` to go on with the new "
    "one. If its class was only renamed or extended, keep its state by restoring an export "
    "(`shardkeep.export`), which stores no class."
)

NESTED = "_schedulers"
"""The key of the inner schedulers in the state dict of a `SequentialLR` or `ChainedScheduler`."""

_ABSTRACT = {"Optimizer", "LRScheduler", "_LRScheduler"}
_SWITCHES = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}
_MOMENTS = {"exp_avg", "exp_avg_sq"}
_REQUIRED_STATE = {
    **dict.fromkeys(["Adam", "AdamW", "RAdam", "SparseAdam"], _MOMENTS),
    "NAdam": {*_MOMENTS, "mu_product"},
    "Adamax": {"exp_avg", "exp_inf"},
    "Adadelta": {"square_avg", "acc_delta"},
    "Adagrad": {"sum"},
    "ASGD": {"ax"},
    "RMSprop": {"square_avg"},
    "Rprop": {"prev"},
}
"""What the step of each of torch's optimizers looks up in a parameter's state, once it has any."""
_STATE_OF_OPTIONS = (
    ("amsgrad", "max_exp_avg_sq", "exp_avg_sq"),
    ("momentum", "momentum_buffer", "square_avg"),
    ("centered", "grad_avg", "square_avg"),
)
_DEFINING_SETTINGS = {"amsgrad", "momentum_decay"}
"""These tell apart optimizers of torch's that have the same state."""
_DEFINING_ATTRIBUTES = {
    "step_size", "milestones", "gamma", "T_max", "T_0", "factor", "start_factor", "power",
    "lr_lambdas", "total_steps", "total_size", "patience", "anneal_epochs", "_schedulers",
    "_milestones",
}  # fmt: skip
"""Each of torch's schedulers has had the same ones of these in every release."""


def kind_of(value: object) -> str:
    """The name of the class of `torch.optim` that it is or extends; or else of its own class."""
    for base in type(value).__mro__:
        if base.__module__.startswith("torch.optim.") and base.__name__ not in _ABSTRACT:
            return base.__name__
    return type(value).__name__


def is_scheduler(value: object) -> bool:
    return isinstance(value, torch.optim.lr_scheduler.LRScheduler) or hasattr(value, "last_epoch")


def of_names(saved: str, live: object) -> Difference | None:
    is_same = saved == kind_of(live) or _only_extends(type(live), saved)
    return None if is_same else (f"is of the class {saved}", kind_of(live))


def _only_extends(kind: type, name: str) -> bool:
    """Whether the class has a base of that name, and overrides no more than its constructor."""
    added: set[str] = set()
    for base in kind.__mro__:
        if base.__name__ == name:
            return not any(hasattr(base, it) for it in added if not it.startswith("__"))
        if base.__module__.startswith("torch.optim."):
            break
        added.update(vars(base))
    return False


def are_one_adam(
    saved: str, settings: Mapping[str, Any], live: object, live_settings: Mapping[str, Any]
) -> bool:
    """Whether one is Adam and the other AdamW, with settings under which they take equal steps."""
    is_decoupled = settings.get("decoupled_weight_decay")
    if (saved, kind_of(live)) == ("Adam", "AdamW"):
        return bool(is_decoupled or not settings.get("weight_decay"))
    is_adam = (saved, kind_of(live)) == ("AdamW", "Adam")
    return bool(is_adam and is_decoupled and live_settings.get("decoupled_weight_decay"))


def state_to_start(settings: Mapping[str, Any], state: Collection[Any]) -> dict[str, str]:
    """The state that a newly set option of torch's needs, each with the key that it is like."""
    return {
        key: like
        for option, key, like in _STATE_OF_OPTIONS
        if like in state and key not in state and settings.get(option)
    }


def of_optimizers(
    settings: Mapping[str, Any], state: Collection[Any], live: Any, live_settings: Mapping[str, Any]
) -> Difference | None:
    """Compare a saved group's settings, and the keys of one parameter's state, with a live group's.

    Settings on one side alone mean little, because a release of torch may add or drop one.
    """
    only_here = set(getattr(live, "defaults", ())) - _SWITCHES - settings.keys()
    only_there = settings.keys() - live_settings.keys() - _SWITCHES - SET_BY_SCHEDULERS
    if only_here and only_there:
        return f"has the settings {some(sorted(only_there, key=str))}", some(sorted(only_here))
    if not type(live).__module__.startswith("torch.optim."):
        return None
    kind = kind_of(live)
    if state and not _REQUIRED_STATE.get(kind, set()).issubset(state):
        return f"has the state {some(state)}", f"is of the class {kind}"
    if foreign := only_there & _DEFINING_SETTINGS:
        return f"has the settings {some(sorted(foreign))}", f"is of the class {kind}"
    is_coupled = settings.get("decoupled_weight_decay") is False and settings.get("weight_decay")
    if kind == "AdamW" and is_coupled:
        return "adds its weight decay to the gradient", "is of the class AdamW"
    return None


def schedulers_in(saved: Any, live: Any) -> list[tuple[Any, Any]]:
    """If the values are schedulers' state dicts, or lists of them, each saved and live pair."""
    if is_scheduler_state(saved) and is_scheduler_state(live):
        return [(saved, live)]
    if type(saved) is type(live) is list and all(map(is_scheduler_state, chain(saved, live))):
        return list(zip(saved, live, strict=False))
    return []


def of_schedulers(saved: Any, live: Any) -> Difference | None:
    """Compare the keys of two schedulers' state dicts, and those of the schedulers in them."""
    only_there, only_here = saved.keys() - live.keys(), live.keys() - saved.keys()
    are_public = _public(only_there) and _public(only_here)
    if are_public or not _DEFINING_ATTRIBUTES.isdisjoint(only_there | only_here):
        there, here = (
            some(sorted(it, key=str)) or "nothing else" for it in (only_there, only_here)
        )
        return f"is a scheduler with {there}", f"with {here}"
    return of_inner_schedulers(saved, live)


def of_objects(saved: Any, live: Any) -> Difference | None:
    """Compare two objects' states, of which one alone may be that of a scheduler of torch's."""
    if not (type(saved) is type(live) is dict and live):
        return None
    if is_scheduler_state(saved) == is_scheduler_state(live):
        return None
    there, here = (some(sorted(it, key=str)) or "no state" for it in (saved, live))
    return f"is an object with {there}", f"with {here}"


def of_inner_schedulers(saved: Any, live: Any) -> Difference | None:
    """Compare the phases of a `SequentialLR`, or the links of a `ChainedScheduler`."""
    there, here = saved.get(NESTED, ()), live.get(NESTED, ())
    if len(there) != len(here):
        return f"is made of {len(there)} schedulers", f"of {len(here)}"
    return next(filter(None, map(of_schedulers, there, here)), None)


def is_scheduler_state(value: Any) -> bool:
    if type(value) is not dict:
        return False
    return NESTED in value or (
        "last_epoch" in value and ("base_lrs" in value or "min_lrs" in value)
    )


def _public(keys: set[Any]) -> set[Any]:
    return {key for key in keys if not str(key).startswith("_")} - {"verbose"}
