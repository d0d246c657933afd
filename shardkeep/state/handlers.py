"""Lets an integration say how to save and restore a type of another library.

The integration for a library is the module of the same name in `launch/_core/integrations/`. It is
a plugin: it is imported when one of the library's types is first met, and then calls `register`.
"""

from __future__ import annotations

import functools
import importlib
import pathlib
import pkgutil
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch.optim.swa_utils import SWALR

from shardkeep.state import frozen_changes, traversal
from shardkeep.state.markers import PerRank, Trainable, parts_of

_PLUGIN_PACKAGE = "shardkeep.launch._core.integrations"
_CHECKS_PACKAGE = "shardkeep.launch._core.parameter_checks"


@dataclass(frozen=True)
class Handler:
    """What differs for one type. Each function takes the instance first, and may be left out."""

    state_dict: Callable[[Any], Any] | None = None
    """Called at a save, in place of the object's own method."""
    template: Callable[[Any], Any] | None = None
    """Called at a restore, in place of `state_dict`, for the structure to match against."""
    load_state_dict: Callable[[Any, Any], object] | None = None
    before_restore: Callable[[Any], object] | None = None
    """Called when a restore begins, even if there is no checkpoint to restore."""
    settings: tuple[str, ...] = ()
    """Keys of the state dict that a restore cannot change. Another saved value is a mismatch."""
    check_skipped: Callable[[Any, Any, str], tuple[str, str, str] | None] | None = None
    """Takes no instance, but the saved state, what `skip=` has made of it, and the object's path.

    If that is no valid state, it returns a description of each side, and the remedy.
    """
    is_per_rank: bool = False
    """Whether the object is saved as if it were wrapped in `PerRank`."""
    reshard: Callable[[Any, list[Any], int, int], Any] | None = None
    """For a per-rank object: as `PerRank`'s `reshard`, unless the user gives one.

    It must change nothing. To refuse, it raises a `StateMismatchError` whose text is the remedy.
    """
    rejects_frozen_entries: bool = False
    """For a module: whether its loading code must not be given what a `Trainable` leaves out."""
    configs: Callable[[Any], str] | None = None
    """For a module: JSON that says how to build it, which is stored with its weights."""
    to_plain: str | None = None
    """For a type that is refused: an expression in `x` that converts it, for the error message."""


DEFAULT = Handler()
_registered: dict[tuple[str, str | None], Handler] = {}


def register(package: str, class_name: str | None, handler: Handler) -> None:
    """Use the handler for a class and its subclasses. None stands for every class of the package.

    The class is given by name, so that an integration need not import the library.
    """
    _registered[package, class_name] = handler


def of(value: object) -> Handler:
    """The handler of the value's nearest base class that has one, or else `DEFAULT`."""
    kind: type = type(value)
    return _for_type(kind)


@functools.lru_cache(maxsize=1024)
def _for_type(kind: type) -> Handler:
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in _plugins():
            importlib.import_module(f"{_PLUGIN_PACKAGE}.{package}")
        for name in (base.__name__, None):
            if (package, name) in _registered:
                return _registered[package, name]
    return DEFAULT


@functools.cache
def _plugins(package: str = _PLUGIN_PACKAGE) -> frozenset[str]:
    """The libraries that have a module in that package. Listing the folder imports nothing."""
    folder = pathlib.Path(__file__).parents[2].joinpath(*package.split("."))
    return frozenset(module.name for module in pkgutil.iter_modules([str(folder)]))


def check_parameters(parameters: Collection[Any]) -> None:
    """Refuse a module's parameters if some library has taken them over."""
    for library in _plugins(_CHECKS_PACKAGE):
        if library in sys.modules:
            importlib.import_module(f"{_CHECKS_PACKAGE}.{library}").check_parameters(parameters)


def is_stateful(value: Any) -> bool:
    return (
        not isinstance(value, type)
        and callable(getattr(value, "state_dict", None))
        and (
            callable(getattr(value, "load_state_dict", None))
            or of(value).load_state_dict is not None
        )
    )


def before_restore(state: Any) -> None:
    """Call `Handler.before_restore` for the objects in a state, and for their attributes.

    The frozen weights of a `Trainable` count as loaded by now.
    """
    if _plugins().isdisjoint(sys.modules) and not frozen_changes.is_in_use():
        return
    waiting, seen = [state], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, PerRank):
            waiting.append(value.value)
        elif isinstance(value, Trainable):
            for part in parts_of(value):
                frozen_changes.Baselines(part).begin_again()
        elif _notify(value):
            continue
        elif callable(getattr(type(value), "state_dict", None)):
            for attribute in list(getattr(value, "__dict__", {}).values()):
                _notify(attribute)
        else:
            waiting += traversal.items_with_objects(value)


def _notify(value: Any) -> bool:
    """Call the value's `before_restore` handler, and return whether it has one."""
    if function := of(value).before_restore:
        function(value)
    return function is not None


def call_state_dict(owner: Any) -> Any:
    """How an object without a handler is read. torch 2.9 leaves a function in `SWALR`'s state."""
    state = owner.state_dict()
    if isinstance(owner, SWALR):
        return {key: value for key, value in state.items() if key != "anneal_func"}
    return state
