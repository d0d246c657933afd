"""The calls that a restore makes on the caller's objects once the tensors are filled."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardkeep.common import signals
from shardkeep.errors import CheckpointError
from shardkeep.state.live import ObjectNode
from shardkeep.state.markers import RNG


class Changes:
    def __init__(self) -> None:
        self._queue: list[tuple[str | None, Callable[[], object]]] = []
        """The changes in order. Each has the object's path if it calls a `load_state_dict`."""
        self._last: list[Callable[[], object]] = []

    def add(self, change: Callable[..., object], *arguments: Any) -> None:
        self._queue.append((None, functools.partial(change, *arguments)))

    def add_last(self, change: Callable[..., object], *arguments: Any) -> None:
        """Queue a change that must follow the loads, as one to a generator that they draw from."""
        self._last.append(functools.partial(change, *arguments))

    def load(
        self, live: ObjectNode, state: Any, path: str, load: Callable[[Any], object] | None
    ) -> None:
        """Queue `load(state)`, the call that gives the object at `path` its state."""
        assert load is not None
        change = functools.partial(_load, load, state, path)
        if isinstance(live.value, RNG):
            self.add_last(change)
        else:
            self._queue.append((path, change))

    @property
    def loads(self) -> list[str]:
        """The paths of the objects that will be loaded, in order."""
        return [path for path, _ in self._queue if path is not None]

    def follow(self, order: Sequence[str]) -> None:
        """Sort the loads into the order that the ranks have agreed on, as one may run a collective.

        An object is still loaded after everything inside it.
        """
        first: dict[str, int] = {}
        for position, path in enumerate(order):
            for prefix in _prefixes(path):
                first.setdefault(prefix, position)

        self._queue.sort(key=lambda change: _position(change[0], first))

    def apply(self, contexts: Iterable[contextlib.AbstractContextManager[None]]) -> None:
        with contextlib.ExitStack() as stack:
            # From 2.16 torch warns of the casts in a load. A restore has judged those itself.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings(
                "ignore", "(?s).*(cast|dtype)", FutureWarning, r"(torch|shardkeep)\."
            )
            for context in contexts:
                stack.enter_context(context)
            for change in (*(change for _, change in self._queue), *self._last):
                change()


def _prefixes(path: str) -> list[str]:
    keys = path.split("/")
    return ["/".join(keys[: count + 1]) for count in range(len(keys))]


def _position(path: str | None, first: dict[str, int]) -> list[float]:
    """A sort key that puts plain changes first, and an object after everything inside it."""
    return [] if path is None else [*(first[prefix] for prefix in _prefixes(path)), math.inf]


def _load(load: Callable[[Any], object], state: Any, path: str) -> None:
    try:
        with signals.interruptible():
            load(state)
    except Exception as error:
        raise CheckpointError(
            f"`load_state_dict` of {path} raised {type(error).__name__}: {error}\nThe state is "
            "undefined. Build it again, with that entry as it was when saved, or without it."
        ) from error
