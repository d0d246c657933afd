"""Finds what `ckpt_path="last"` and `"hpc"` stand for.

Lightning drops the protocol of a URL as it looks for "last", and so starts afresh. It also takes
what a killed save has left for a checkpoint. It looks before it calls any plugin or strategy, so
its connector is patched. Trainers without Shardkeep's plugin get the stock behaviour.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from shardkeep.errors import warn
from shardkeep.launch._core.saved_times import saved_times
from shardkeep.launch.lightning.packages import Package


@functools.cache
def install(package: Package, is_ours: Callable[[Any], bool]) -> None:
    """`is_ours` is given a strategy."""
    kind = package.get("trainer.connectors.checkpoint_connector._CheckpointConnector")
    stock_parse, stock_hpc = kind._parse_ckpt_path, kind._hpc_resume_path.fget

    def parse(connector: Any, stage: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(connector.trainer.strategy) and _means_last(package, connector, stage, path):
            return _last(package, connector.trainer)
        return stock_parse(connector, stage, path, *args, **kwargs)

    def hpc(connector: Any) -> Any:
        trainer = connector.trainer
        return _hpc(trainer) if is_ours(trainer.strategy) else stock_hpc(connector)

    kind._parse_ckpt_path, kind._hpc_resume_path = parse, property(hpc)


def _means_last(package: Package, connector: Any, stage: Any, path: Any) -> bool:
    """As in Lightning, `OnExceptionCheckpoint` makes that the default, unless Slurm requeued."""
    if path is not None:
        return path == "last"
    if stage != "fit" or not _callbacks(package, connector.trainer, "OnExceptionCheckpoint"):
        return False
    slurm = package.get("plugins.environments.SLURMEnvironment")
    return not (slurm.detect() and connector._hpc_resume_path)


def _last(package: Package, trainer: Any) -> str | None:
    times: dict[str, float] = {}
    for callback in _callbacks(package, trainer, "OnExceptionCheckpoint"):
        folder, name = os.path.split(callback.ckpt_path)
        times |= _checkpoints_in(trainer, folder, re.escape(name))
    for callback in _callbacks(package, trainer, "ModelCheckpoint"):
        folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)
        start, end = map(re.escape, (callback.CHECKPOINT_NAME_LAST, callback.FILE_EXTENSION))
        times |= _checkpoints_in(trainer, folder, f"{start}.*{end}")
    if not times:
        package.get("utilities.rank_zero_warn")(
            '`ckpt_path="last"` has found no checkpoint, so none is loaded. `ModelCheckpoint` '
            "writes one if it has `save_last=True`."
        )
    # A store's times may be whole seconds. Then `last-v1.ckpt` is later than `last.ckpt`.
    return max(times, key=lambda path: (times[path], len(path), path), default=None)


def _hpc(trainer: Any) -> str | None:
    found = _checkpoints_in(trainer, trainer.default_root_dir, r"hpc_ckpt_[0-9]+\.ckpt")
    return max(found, key=lambda path: (len(path), path), default=None)


def _checkpoints_in(trainer: Any, folder: Any, pattern: str) -> dict[str, float]:
    """The time of each, by its path."""
    found = {}
    for name, time in saved_times(os.fspath(folder) or ".", pattern).items():
        path = os.path.join(folder, name)
        if time is None:
            warn(
                f"{path} holds no checkpoint, and is passed over. If a save to it was killed, "
                "remove it.",
                speaks=trainer.is_global_zero,
            )
        else:
            found[path] = time
    return found


def _callbacks(package: Package, trainer: Any, name: str) -> list[Any]:
    return [it for it in trainer.callbacks if isinstance(it, package.get(f"callbacks.{name}"))]
