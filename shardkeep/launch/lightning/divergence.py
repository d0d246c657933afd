"""Implements `check_finite`, under which a save with NaNs takes no healthy checkpoint's place.

`ModelCheckpoint` overwrites or deletes a checkpoint as part of each save, and a file has no older
version to fall back to. So the live state is checked before anything is written. Once it has
diverged, the callback's saves are passed over, and the state goes to one file of its own.
"""

from __future__ import annotations

import functools
import os
import posixpath
from typing import Any

import torch.distributed as dist

from shardkeep.errors import CorruptCheckpointError, some, warn
from shardkeep.launch import _core
from shardkeep.launch._core import health
from shardkeep.launch.lightning import directories
from shardkeep.launch.lightning.packages import Package

FILE_NAME = "shardkeep-diverged.ckpt"
MARK = "shardkeep_diverged"
"""The entry that only a diverged checkpoint has. It names the tensors and the last healthy one."""
SAVE_METHODS = ("_save_topk_checkpoint", "_save_last_checkpoint")
"""Those of `ModelCheckpoint`."""


def watch(strategy: Any, package: Package) -> None:
    """Route a strategy's saves, loads and removals through a guard."""
    guard: _FabricGuard | _TrainerGuard
    if package.is_fabric:
        guard = _FabricGuard(strategy)
    else:
        guard = _TrainerGuard(strategy, package)
        strategy.on_train_start = guard.on_train_start
    strategy._shardkeep_guard = guard
    strategy.save_checkpoint = guard.save_checkpoint
    strategy.load_checkpoint = guard.load_checkpoint
    strategy.remove_checkpoint = guard.remove_checkpoint


def unwatch(strategy: Any) -> None:
    guard = vars(strategy).pop("_shardkeep_guard", None)
    for name, value in list(vars(strategy).items()):
        if guard and getattr(value, "__self__", None) is guard:
            delattr(strategy, name)


def save_for_callback(callback: Any, method: str, trainer: Any, *arguments: Any) -> None:
    """Call one of a `ModelCheckpoint`'s `SAVE_METHODS`, unless the run has diverged."""
    save = functools.partial(getattr(type(callback), method), callback, trainer, *arguments)
    guard = getattr(trainer.strategy, "_shardkeep_guard", None)
    is_used = callback.save_last if method == "_save_last_checkpoint" else callback.save_top_k
    if not (guard and is_used):
        return save()
    guard.check(guard.live_state())
    guard.is_checked = True
    try:
        if not guard.diverged:
            save()
        elif guard.diverged_step != trainer.global_step:  # Several hooks may ask for one step.
            path = os.path.join(callback.dirpath or "", FILE_NAME)
            trainer.save_checkpoint(path, callback.save_weights_only)
            guard.diverged_step = trainer.global_step
    finally:
        guard.is_checked = False


class _Guard:
    """Every rank has one, and all come to the same result."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._save_of_instance = vars(strategy).get("save_checkpoint")
        self._check = health.DivergenceCheck(is_on=True)
        self._healthy_path: str | None = None
        """The last healthy checkpoint that was saved or loaded."""
        self.diverged: tuple[str, ...] = ()
        """The tensors that had turned non-finite at the last check."""

    def remove_checkpoint(self, filepath: Any) -> None:
        if not (self.diverged and os.fspath(filepath) == self._healthy_path):
            type(self._strategy).remove_checkpoint(self._strategy, filepath)

    def check(self, state: dict[str, Any]) -> None:
        """Collective. The first of a series of diverged states is a warning."""
        had_diverged = self.diverged
        self.diverged = self._check.judge_paths(self._non_finite(state)).diverged
        if self.diverged and not had_diverged:
            self._warn(
                f"The run has diverged: {some(self.diverged)} turned NaN or infinite. "
                f"{_where_healthy(self._healthy_path)} No save replaces a checkpoint while that "
                f"lasts: it goes to {FILE_NAME} instead. If such values are intended, pass "
                "`check_finite=False`."
            )

    def _begin_with(self, state: dict[str, Any]) -> None:
        """Collective. What is not finite now is taken to be so by design, as a mask is."""
        non_finite, self.diverged = self._non_finite(state), ()
        self._check.set_baseline(non_finite)
        if non_finite:
            self._warn(
                f"Training begins with NaN or infinity in {some(non_finite)}. That is taken to be "
                "intended, so those tensors will not count as diverged."
            )

    def _non_finite(self, state: dict[str, Any]) -> list[str]:
        strategy, own = self._strategy, health.non_finite_paths(state)
        is_alone = not dist.is_initialized() or getattr(strategy, "world_size", 1) == 1
        if is_alone or not strategy.reduce_boolean_decision(bool(own), all=False):
            return own
        by_rank = [own] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
        return list(dict.fromkeys(path for paths in by_rank for path in paths))

    def _destination(self, path: Any, options: Any) -> tuple[Any, dict[str, Any]]:
        """Where a diverged save goes, and its mark. It may take only a path that is free."""
        strategy = self._strategy
        kind = directories.on_rank_0(strategy, functools.partial(_core.kind_of, path, options))
        if kind is not None:
            path = posixpath.join(posixpath.dirname(os.fspath(path).rstrip("/")), FILE_NAME)
        healthy = strategy.broadcast(self._healthy_path)
        return path, {MARK: {"tensors": list(self.diverged), "last_healthy": healthy}}

    def _save(self, *arguments: Any, **options: Any) -> None:
        of_class = functools.partial(type(self._strategy).save_checkpoint, self._strategy)
        (self._save_of_instance or of_class)(*arguments, **options)

    def _note_loaded(self, path: Any, checkpoint: dict[str, Any]) -> None:
        if mark := checkpoint.get(MARK):
            raise CorruptCheckpointError(
                f"{path} has diverged: {some(mark['tensors'])} turned NaN or infinite. "
                f"{_where_healthy(mark['last_healthy'])} To load this one all the same, pass "
                "`check_finite=False` to Shardkeep's plugin or strategy."
            )
        self._healthy_path = os.fspath(path)

    def _warn(self, message: str) -> None:
        warn(message, speaks=self._strategy.is_global_zero)


class _TrainerGuard(_Guard):
    def __init__(self, strategy: Any, package: Package) -> None:
        super().__init__(strategy)
        self._package = package
        self.is_checked = False
        """True within a callback's save, for which the state has just been checked."""
        self.diverged_step: int | None = None

    def live_state(self) -> dict[str, Any]:
        """The checkpoint's own dicts do not tell parameters from buffers."""
        strategy = self._strategy
        return {"state_dict": strategy.lightning_module, "optimizer_states": strategy.optimizers}

    def on_train_start(self) -> None:
        """By now the Trainer has restored all that it resumes from."""
        strategy, self.diverged_step = self._strategy, None
        type(strategy).on_train_start(strategy)
        self._begin_with(self.live_state())
        for callback in strategy.lightning_module.trainer.callbacks:
            if isinstance(callback, self._package.get("callbacks.ModelCheckpoint")):
                for name in SAVE_METHODS:  # `max_failures` has wrappers that call ours.
                    save = functools.partial(save_for_callback, callback, name)
                    vars(callback).setdefault(name, save)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if not self.is_checked:
            self.check(self.live_state())
        if self.diverged:
            filepath, mark = self._destination(filepath, storage_options)
            checkpoint = checkpoint | mark
        self._save(checkpoint, filepath, storage_options=storage_options)
        if not self.diverged:
            self._healthy_path = os.fspath(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        strategy = self._strategy
        checkpoint = type(strategy).load_checkpoint(strategy, checkpoint_path, *args, **kwargs)
        self._note_loaded(checkpoint_path, checkpoint)
        return checkpoint


class _FabricGuard(_Guard):
    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        self.check(state)
        if self.diverged:
            path, mark = self._destination(path, storage_options)
            state = state | mark
        self._save(path, state, storage_options=storage_options, filter=filter)
        if not self.diverged:
            self._healthy_path = os.fspath(path)

    def load_checkpoint(
        self, path: Any, state: Any = None, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        rest = type(self._strategy).load_checkpoint(self._strategy, path, state, *args, **kwargs)
        self._note_loaded(path, rest)
        if state and isinstance(state, dict):
            self._begin_with(state)
        return rest


def _where_healthy(path: str | None) -> str:
    return f"The last healthy checkpoint is {path}." if path else "It has no healthy checkpoint."
