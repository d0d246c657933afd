"""`max_failures`: a `ModelCheckpoint` whose save fails goes on as if it had not tried it.

The callback notes a checkpoint as its best before it saves, and afterwards deletes the one before
and moves the link `last.ckpt`. So a failure is never hidden from it. The error stops it half-way,
and is caught outside, where its notes are put back. Every other caller gets the error.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from shardkeep.errors import CheckpointError, OutcomeUnknownError, StorageError, UsageError, warn
from shardkeep.launch import _core
from shardkeep.launch.lightning import directories
from shardkeep.launch.lightning.packages import Host, Hosted

_SAVES = ("_save_topk_checkpoint", "_save_last_checkpoint")


def tolerate(strategy: Any, host: Host, most: int) -> None:
    """Let the callbacks of the Trainer that will use this strategy outlive `most` failures."""
    stock = host.part("callbacks.ModelCheckpoint")
    if moved := [name for name in _SAVES if not hasattr(stock, name)]:
        raise UsageError(
            f"`max_failures` does not work with this release of {host.package}, whose "
            f"ModelCheckpoint has no `{moved[0]}`. Leave it out, or install Lightning 2.6."
        )
    strategy.setup = functools.partial(_setup, strategy, stock, most)
    if not isinstance(strategy, Hosted):
        strategy.save_checkpoint = functools.partial(_save_or_tell_all, strategy)


def _setup(strategy: Any, stock: Any, most: int, trainer: Any) -> None:
    type(strategy).setup(strategy, trainer)
    for callback in trainer.callbacks if trainer.state.fn == "fit" else ():
        if isinstance(callback, stock):
            streak = _Streak(callback, most)
            vars(callback).update({name: functools.partial(streak.save, name) for name in _SAVES})
            vars(callback)["on_train_end"] = streak.end
            if type(callback).file_exists is stock.file_exists:
                vars(callback)["file_exists"] = _exists


def _exists(filepath: Any, trainer: Any) -> bool:
    """The callback asks this before a save, so in an outage it is the first call to fail."""
    kind = functools.partial(_core.kind_of, filepath, follow_link=True)
    return directories.on_rank_0(trainer.strategy, kind) is not None


def _save_or_tell_all(strategy: Any, *arguments: Any, **options: Any) -> None:
    """A stock strategy calls the plugin on rank 0 alone, but all ranks must go back alike."""
    save = functools.partial(type(strategy).save_checkpoint, strategy, *arguments, **options)
    if not strategy.is_global_zero:
        save()
    directories.on_rank_0(strategy, save)


class _Streak:
    """The saves of one callback that have failed in a row."""

    def __init__(self, callback: Any, most: int) -> None:
        self._callback, self._most = callback, most
        self._count = 0
        self._last: tuple[int, CheckpointError] | None = None

    def save(self, method: str, trainer: Any, *arguments: Any) -> None:
        callback, step = self._callback, trainer.global_step
        if self._last and self._last[0] == step:
            return  # Several hooks may ask for the same step.
        before = vars(callback) | {"best_k_models": copy.copy(callback.best_k_models)}
        try:
            getattr(type(callback), method)(callback, trainer, *arguments)
        except (StorageError, OutcomeUnknownError) as error:
            if self._is_saved(before):
                # What failed is the callback's last step, the removal, which rank 0 takes alone.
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
        notes = ("_last_global_step_saved", "_last_checkpoint_saved")
        return any(getattr(self._callback, name) != before[name] for name in notes)

    def end(self, trainer: Any, module: Any) -> None:
        """No later save will make up for the last one."""
        type(self._callback).on_train_end(self._callback, trainer, module)
        if self._last:
            raise self._last[1]
