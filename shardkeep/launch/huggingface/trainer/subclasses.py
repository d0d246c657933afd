"""Wraps a Trainer subclass's `_save_checkpoint` and `_load_from_checkpoint`.

A subclass's override runs before any method of the mixin, so the mixin cannot set up the temporary
folder for it by overriding. Each class is therefore wrapped when it is defined.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import transformers


def wrap(cls: Any) -> None:
    cls._save_checkpoint = _in_shardkeep(_method(cls, "_save_checkpoint"))
    cls._load_from_checkpoint = _after_the_restore(_method(cls, "_load_from_checkpoint"))


def may_read_early(cls: Any) -> bool:
    """Whether the class could read the checkpoint's folder before the optimizer exists."""
    return cls._inner_training_loop is not transformers.Trainer._inner_training_loop


def saves_its_own_way(cls: Any) -> bool:
    """Whether the class overrides how the model's files are written, as sentence-transformers does.

    An override of `save_model` before the mixin does not count, since every save calls it anyway.
    """
    overrides_save_model = any("save_model" in vars(it) for it in after_mixin(cls))
    return overrides_save_model or cls._save is not transformers.Trainer._save


def after_mixin(cls: type) -> tuple[type, ...]:
    """The classes between the mixin and transformers' Trainer, whose overrides the mixin hides."""
    order = cls.__mro__
    mixin = [it.__name__ for it in order].index("ShardkeepTrainerMixin")
    return order[mixin + 1 : order.index(transformers.Trainer)]


def _method(cls: Any, name: str) -> Callable[..., None]:
    """Return the class's own method, or else a function that calls the inherited one.

    That function uses `super()` at each call, because a later subclass may change the MRO.
    """

    def inherited(self: Any, *args: Any, **kwargs: Any) -> None:
        getattr(super(cls, self), name)(*args, **kwargs)

    return vars(cls).get(name) or functools.wraps(getattr(cls, name))(inherited)


def _in_shardkeep(save: Callable[..., None]) -> Callable[..., None]:
    """Where several `_save_checkpoint` call each other, only the outermost starts a save."""

    @functools.wraps(save)
    def _save_checkpoint(self: Any, model: Any, trial: Any = None) -> None:
        if self._shardkeep and self._shardkeep.is_saving:
            return save(self, model, trial)
        with contextlib.nullcontext() if self._shardkeep else self._open_shardkeep(trial):
            self._save_to_shardkeep(lambda: save(self, model, trial))

    return _save_checkpoint


def _after_the_restore(load: Callable[..., None]) -> Callable[..., None]:
    """Skip the Trainer's first call, which comes before the weights and files are restored."""

    @functools.wraps(load)
    def _load_from_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        call = self._shardkeep
        if not (call and call.start) or call.is_restored:
            load(self, *args, **kwargs)

    return _load_from_checkpoint
