"""The plugin, which streams one ordinary file from rank 0."""

from __future__ import annotations

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep.common.arguments import checked_count, checked_flag
from shardkeep.errors import UsageError, some, warn
from shardkeep.launch import _core
from shardkeep.launch._core import checked_metadata
from shardkeep.launch.lightning import directories, divergence, failures, finding, packages
from shardkeep.launch.lightning.packages import TorchCheckpointIO
from shardkeep.offline import loading

Metadata = dict[str, Any] | Callable[[dict[str, Any]], dict[str, Any]] | None

# The types that `torch.load` accepts under `weights_only`.
_MAPPINGS = (dict, OrderedDict, Counter)
_LEAVES = (
    type(None), bool, int, float, complex, str, bytes, bytearray,
    torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device,
)  # fmt: skip


class ShardkeepIO(TorchCheckpointIO):
    """Writes the `.ckpt` that Lightning would, with no copy in memory, whole or not at all.

    It also reads and removes the directories that Shardkeep's strategies write. A strategy that
    would save without it is refused when the Trainer or the Fabric is made.

    Args:
        metadata: JSON to store inside each file, or a function from the checkpoint to that.
        max_failures: So many saves of a `ModelCheckpoint` in a row may fail on storage with a
            warning instead of an error. It then goes on as if it had not tried them.
        check_finite: Once a parameter or an optimizer's state has turned NaN, let no save replace
            a healthy checkpoint, and refuse to load one that was saved in that state.
    """

    _package = packages.DEFAULT
    """That of the Trainer or the Fabric, once one has been given this plugin."""

    def __init__(
        self, metadata: Metadata = None, *, max_failures: int = 0, check_finite: bool = True
    ) -> None:
        super().__init__()
        self._metadata = metadata if callable(metadata) else checked_metadata(metadata)
        self._max_failures = checked_count("max_failures", max_failures)
        self._check_finite = checked_flag("check_finite", check_finite)
        self._warned: set[str] = set()
        _patch_packages()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A rank that Lightning has spawned gets its plugin by pickle."""
        vars(self).update(state)
        _patch_packages()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Write the file. A link at `path` is replaced, as it may lead to the best checkpoint."""
        metadata = self._metadata_of(checkpoint)
        if _core.kind_of(path, storage_options) == "folder":
            # A file cannot replace a directory atomically, so save into the directory.
            directories.save(checkpoint, path, metadata, storage_options, collective=False)
            _core.remove_dcp(path, storage_options)
            return
        _core.write_torch_file(checkpoint, path, storage_options, metadata)
        _core.forget_listings(path, storage_options)
        if new := [
            key for key in _pickled_objects(checkpoint, (), set()) if key not in self._warned
        ]:
            self._warned.update(new)
            warn(
                f"{path} holds pickled objects, so loading it needs `weights_only=False`: "
                f"{some(new)}. Store plain values, or use `save_hyperparameters(ignore=...)`."
            )

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Read a file as Lightning does, or a directory that a strategy wrote."""
        if not directories.is_directory(path):
            if not args:  # Lightning's default is a function, which torch refuses for a subclass.
                kwargs.setdefault("map_location", "cpu")
            # The packages may be of different releases, and so take different arguments.
            stock = self._package.get("plugins.TorchCheckpointIO")
            return stock.load_checkpoint(self, path, *args, **kwargs)
        source = found[-1].path if (found := loading.checkpoints(path)) else path
        where = args[0] if args else kwargs.get("map_location", "cpu")
        return _core.load_with_types(source, _devices(where), without=directories.GENERATORS)

    def remove_checkpoint(self, path: Any) -> None:
        """Remove a checkpoint. Unlike fsspec's `rm`, this never treats the name as a glob."""
        _core.remove(path)
        _core.forget_listings(path)

    def _metadata_of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        given = self._metadata
        return checked_metadata(given(checkpoint) if callable(given) else given)


def _patch_packages() -> None:
    for package in packages.imported():
        package.check_version()
        package.get("plugins.CheckpointIO").register(ShardkeepIO)
        _watch_strategies(package)
        if not package.is_fabric:
            finding.install(package, _has_our_plugin)


def _ours_in(given: Any) -> ShardkeepIO | None:
    """Shardkeep's plugin, if that is what was given or what it wraps."""
    plugin = given if isinstance(given, ShardkeepIO) else getattr(given, "checkpoint_io", None)
    return plugin if isinstance(plugin, ShardkeepIO) else None


def _has_our_plugin(strategy: Any) -> bool:
    return _ours_in(strategy._checkpoint_io) is not None


@functools.cache
def _watch_strategies(package: packages.Package) -> None:
    """Patch the setter of `checkpoint_io`, since nothing else tells a plugin its strategy."""
    base = package.get("strategies.Strategy")
    stock = base.checkpoint_io

    def set_plugin(strategy: Any, plugin: Any) -> None:
        _attach(plugin, strategy, package)
        stock.fset(strategy, plugin)

    base.checkpoint_io = stock.setter(set_plugin)


def _attach(given: Any, strategy: Any, package: packages.Package) -> None:
    if not (plugin := _ours_in(given)):
        return
    plugin._package = package
    if remedy := _remedy_for_bypass(strategy):
        raise UsageError(
            f"{type(strategy).__name__} writes its checkpoints itself, and would never call "
            f"ShardkeepIO. {remedy}"
        )
    if plugin._max_failures and (package.is_fabric or plugin is not given):
        raise UsageError(
            "`max_failures` needs a Trainer, and a plugin that no other wraps. With Fabric, "
            "catch `shardkeep.StorageError` from `fabric.save`, or use a `shardkeep.Checkpointer`."
        )
    if not package.is_fabric and (plugin._max_failures or plugin._check_finite):
        _check_callback_methods(package)
    divergence.unwatch(strategy)  # A strategy may be given a plugin again.
    if plugin._max_failures:
        failures.tolerate(strategy, package, plugin._max_failures)
    if plugin._check_finite and plugin is given:
        divergence.watch(strategy, package)
    elif plugin._check_finite:
        warn(
            f"Inside {type(given).__name__}, ShardkeepIO cannot keep a save with NaNs from "
            "replacing a healthy checkpoint. Use the plugin alone, or pass it `check_finite=False`."
        )


def _check_callback_methods(package: packages.Package) -> None:
    stock = package.get("callbacks.ModelCheckpoint")
    if moved := [name for name in divergence.SAVE_METHODS if not hasattr(stock, name)]:
        raise UsageError(
            f"`max_failures` and `check_finite` do not work with this release of {package.name}, "
            f"whose ModelCheckpoint has no `{moved[0]}`. Turn them off, or install Lightning 2.6."
        )


def _remedy_for_bypass(strategy: Any) -> str | None:
    """Return advice for a strategy that would save without its plugin, or else None."""
    if isinstance(strategy, packages.PortableStrategy):
        return None
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if "ModelParallelStrategy" in kinds and strategy._save_distributed_checkpoint:
        return "Use ShardkeepModelParallelStrategy in place of both."
    if "FSDPStrategy" in kinds and strategy._state_dict_type != "full":
        return 'Pass `state_dict_type="full"`, or use FSDP2 with ShardkeepModelParallelStrategy.'
    return "Leave the plugin out." if "DeepSpeedStrategy" in kinds else None


def _devices(map_location: Any) -> tuple[torch.device | None, torch.device | None]:
    """Return the devices for tensors that were saved from the host and from a GPU.

    A checkpoint stores no device index, so `map_location` is asked about the current GPU.
    """
    current = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cuda:0"
    return _device(map_location, "cpu"), _device(map_location, current)


def _device(map_location: Any, saved_on: str) -> torch.device | None:
    if isinstance(map_location, dict):
        map_location = map_location.get(saved_on, map_location.get(saved_on.partition(":")[0]))
    elif callable(map_location):
        moved = map_location(torch.UntypedStorage(0, device="cpu"), saved_on)
        map_location = None if moved is None else moved.device
    return None if map_location is None else torch.device(map_location)


def _pickled_objects(value: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[str]:
    """Yield the path and type of each object that is neither a tensor nor a plain value."""
    kind = type(value)
    if kind in _LEAVES or id(value) in seen:
        return
    seen.add(id(value))
    if kind in _MAPPINGS:
        for key, item in value.items():
            yield from _pickled_objects(key, path, seen)
            yield from _pickled_objects(item, (*path, key), seen)
    elif kind in (list, tuple, set):
        for index, item in enumerate(value):
            yield from _pickled_objects(item, (*path, index), seen)
    else:
        yield f"{_core.format_path(path)} (a {kind.__name__})"
