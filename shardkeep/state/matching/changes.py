"""What a restore does to the caller's objects, once the tensors are filled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from shardkeep.errors import CheckpointError
from shardkeep.state.live import Stateful
from shardkeep.state.markers import RNG


class Changes:
    def __init__(self) -> None:
        self._queue: list[Callable[[], object]] = []
        self._last: list[Callable[[], object]] = []

    def add(self, change: Callable[..., object], *arguments: Any) -> None:
        self._queue.append(functools.partial(change, *arguments))

    def load(self, live: Stateful, state: Any, path: str) -> None:
        # Generators go last: another object's `load_state_dict` may draw from them.
        queue = self._last if isinstance(live.value, RNG) else self._queue
        queue.append(functools.partial(_load, live, state, path))

    def apply(self, contexts: Iterable[contextlib.AbstractContextManager[None]]) -> None:
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            for change in (*self._queue, *self._last):
                change()


def _load(live: Stateful, state: Any, path: str) -> None:
    try:
        live.load(state)
    except Exception as error:
        raise CheckpointError(
            f"`load_state_dict` of {path} raised {type(error).__name__}: {error}\nThe state is "
            "undefined. Build it again, with that entry as it was when saved, or without it."
        ) from error
