"""Implements `max_failures`, under which a `ModelCheckpoint` goes on after a failed save.

The callback records a checkpoint as its best before it saves. After the save it deletes the
previous one and moves the link `last.ckpt`. Hiding a failure from it would therefore lose a good
checkpoint. Instead the error interrupts the callback, and a wrapper around the callback catches it
and resets the callback's attributes. Every other caller of a save gets the error.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from shardkeep.errors import CheckpointError, OutcomeUnknownError, StorageError, warn
from shardkeep.launch import _core
from shardkeep.launch.lightning import directories, divergence
from shardkeep.launch.lightning.packages import Package, PortableStrategy


def tolerate(strategy: Any, package: Package, max_failures: int) -> None:
    """Make the `ModelCheckpoint`s of this strategy's Trainer tolerate failed saves."""
    stock = package.get("callbacks.ModelCheckpoint")
    strategy.setup = functools.partial(_setup, strategy, stock, max_failures)
    if not isinstance(strategy, PortableStrategy):
        strategy.save_checkpoint = functools.partial(_save_and_share_error, strategy)


def _setup(strategy: Any, stock: Any, max_failures: int, trainer: Any) -> None:
    type(strategy).setup(strategy, trainer)
    for callback in trainer.callbacks if trainer.state.fn == "fit" else ():
        if isinstance(callback, stock):
            counter = _FailureCounter(callback, max_failures)
            vars(callback).update(
                {name: functools.partial(counter.save, name) for name in divergence.SAVE_METHODS}
            )
            vars(callback)["on_train_end"] = counter.end
            if type(callback).file_exists is stock.file_exists:
                vars(callback)["file_exists"] = _exists


def _exists(filepath: Any, trainer: Any) -> bool:
    """Replace the callback's `file_exists`, which is the first call to fail in an outage."""
    kind = functools.partial(_core.kind_of, filepath, follow_link=True)
    return directories.on_rank_0(trainer.strategy, kind) is not None


def _save_and_share_error(strategy: Any, *arguments: Any, **options: Any) -> None:
    """A stock strategy calls the plugin only on rank 0, but every rank must see its error."""
    save = functools.partial(type(strategy).save_checkpoint, strategy, *arguments, **options)
    if not strategy.is_global_zero:
        save()
    directories.on_rank_0(strategy, save)


class _FailureCounter:
    """Wraps the saves of one callback, and counts those that have failed in a row."""

    def __init__(self, callback: Any, max_failures: int) -> None:
        self._callback, self._most = callback, max_failures
        self._count = 0
        self._last: tuple[int, CheckpointError] | None = None

    def save(self, method: str, trainer: Any, *arguments: Any) -> None:
        callback, step = self._callback, trainer.global_step
        if self._last and self._last[0] == step:
            return  # Several hooks may ask for the same step.
        before = vars(callback) | {"best_k_models": copy.copy(callback.best_k_models)}
        try:
            divergence.save_for_callback(callback, method, trainer, *arguments)
        except (StorageError, OutcomeUnknownError) as error:
            if self._is_saved(before):
                # Only the removal of an older checkpoint failed, which rank 0 performs alone.
                warn(f"Step {step} is saved, but an older checkpoint is left behind: {error}")
                self._count, self._last = 0, None
                return
            vars(callback).update(before)
            self._count, self._last = self._count + 1, (step, error)
            if self._count > self._most:
                raise
            warn(
                f"The save of step {step} failed, and training goes on with the checkpoints that "
                f"there are ({self._count} in a row, of `max_failures={self._most}`): {error}",
                speaks=trainer.is_global_zero,
            )
        else:
            if self._is_saved(before):
                self._count, self._last = 0, None

    def _is_saved(self, before: dict[str, Any]) -> bool:
        fields = ("_last_global_step_saved", "_last_checkpoint_saved")
        return any(getattr(self._callback, name) != before[name] for name in fields)

    def end(self, trainer: Any, module: Any) -> None:
        """Raise the last save's error at the end of training, as no later save makes up for it."""
        type(self._callback).on_train_end(self._callback, trainer, module)
        if self._last:
            raise self._last[1]
