"""For Lightning: a plugin that streams one ordinary file, and a strategy that writes in shares."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep import adapters, checkpointer, reading
from shardkeep.adapters import checked_metadata
from shardkeep.errors import UnsupportedStateError, some, warn

try:
    from lightning.pytorch.plugins.io import TorchCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy
except ImportError as error:
    raise ImportError(
        "shardkeep.launch.lightning needs Lightning: pip install 'shardkeep[lightning]'"
    ) from error

_Metadata = dict[str, Any] | Callable[[dict[str, Any]], dict[str, Any]] | None

_REPLICATED = ("state_dict", "optimizer_states")

# What `torch.load` builds under `weights_only`.
_MAPPINGS = (dict, OrderedDict, Counter)
_LEAVES = (
    type(None), bool, int, float, complex, str, bytes, bytearray,
    torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device,
)  # fmt: skip


class ShardkeepIO(TorchCheckpointIO):
    """Writes the `.ckpt` that Lightning would, with no copy in memory, whole or not at all.

    It also reads and removes the directories that `ShardkeepStrategy` writes.

    Args:
        metadata: JSON to store inside each file, or a function from the checkpoint to that.
    """

    def __init__(self, metadata: _Metadata = None) -> None:
        super().__init__()
        self._metadata = metadata if callable(metadata) else checked_metadata(metadata)
        self._warned: set[str] = set()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Write the file. A link at `path` is replaced, as it may lead to the best checkpoint."""
        metadata = _resolved(self._metadata, checkpoint)
        if adapters.kind_of(path, storage_options) == "folder":
            # The strategy wrote it, and a file cannot take its place atomically.
            _save_shares(checkpoint, path, metadata, storage_options, collective=False)
            return
        adapters.write_torch_file(checkpoint, path, storage_options, metadata)
        if new := [key for key in _pickled(checkpoint, (), set()) if key not in self._warned]:
            self._warned.update(new)
            warn(
                f"{path} holds pickled objects, so loading it needs `weights_only=False`: "
                f"{some(new)}. Store plain values, or use `save_hyperparameters(ignore=...)`."
            )

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Read a file as Lightning does, or a directory that `ShardkeepStrategy` wrote."""
        on_web = str(path).startswith(("http://", "https://"))
        if on_web or adapters.kind_of(path, follow_link=True) != "folder":
            if not args:  # Lightning's default is a function, which torch refuses for a subclass.
                kwargs.setdefault("map_location", "cpu")
            return super().load_checkpoint(path, *args, **kwargs)
        source = found[-1].path if (found := reading.checkpoints(path)) else path
        where = args[0] if args else kwargs.get("map_location", "cpu")
        return adapters.load_with_types(source, _devices(where))

    def remove_checkpoint(self, path: Any) -> None:
        """Unlike fsspec's `rm`, never take the name for a pattern."""
        adapters.remove(path)


class ShardkeepStrategy(DDPStrategy):
    """DDP in which each `.ckpt` is a directory, and every rank writes a share of it.

    Args:
        metadata: JSON to store in each checkpoint, or a function from the checkpoint to that.
        **options: For `DDPStrategy`.
    """

    def __init__(self, *, metadata: _Metadata = None, **options: Any) -> None:
        super().__init__(checkpoint_io=ShardkeepIO(metadata), **options)
        self._metadata = metadata

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save on every rank. It returns once the checkpoint has committed."""
        taken = self.is_global_zero and adapters.kind_of(filepath, storage_options) == "file"
        # A name may hold a metric that ranks disagree on.
        filepath, taken = self.broadcast((filepath, taken))
        if taken:  # A directory cannot take the place of a file or a link atomically.
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        metadata = _resolved(self._metadata, checkpoint)
        mine = checkpoint if self.is_global_zero else self._replicated(checkpoint)
        collective = torch.distributed.is_initialized()
        _save_shares(mine, filepath, metadata, storage_options, collective=collective)

    def _replicated(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What DDP keeps equal on all ranks. Of the rest, as in Lightning, rank 0's is saved."""
        assert self.lightning_module is not None
        shared = {k: v for k, v in checkpoint.items() if k in (*_REPLICATED, "global_step")}
        if not any(shared.get("optimizer_states", ())):  # Lightning gathers ZeRO's on rank 0.
            shared.pop("optimizer_states", None)
        if "state_dict" in shared:
            shared["state_dict"] = weights = copy.copy(shared["state_dict"])
            for name, _ in self.lightning_module.named_buffers(remove_duplicate=False):
                weights.pop(name, None)
        return shared


def _devices(map_location: Any) -> tuple[torch.device | None, torch.device | None]:
    """A checkpoint has no device numbers, so a dict or function is asked about the current one."""
    current = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cuda:0"
    return _device(map_location, "cpu"), _device(map_location, current)


def _device(map_location: Any, saved_on: str) -> torch.device | None:
    if isinstance(map_location, dict):
        map_location = map_location.get(saved_on, map_location.get(saved_on.partition(":")[0]))
    elif callable(map_location):
        moved = map_location(torch.UntypedStorage(0, device="cpu"), saved_on)
        map_location = None if moved is None else moved.device
    return None if map_location is None else torch.device(map_location)


def _resolved(metadata: _Metadata, checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checked_metadata(metadata(checkpoint) if callable(metadata) else metadata)


def _save_shares(
    checkpoint: dict[str, Any],
    path: Any,
    metadata: dict[str, Any],
    storage_options: Any,
    *,
    collective: bool,
) -> None:
    try:
        checkpointer.save(
            checkpoint,
            path,
            step=checkpoint.get("global_step", 0),
            metadata=metadata,
            storage_options=storage_options,
            collective=collective,
        )
    except UnsupportedStateError as error:
        raise UnsupportedStateError(
            f"{error} Leave a hyperparameter out with `save_hyperparameters(ignore=...)`, or "
            "use the ShardkeepIO plugin with another strategy: it pickles as Lightning does."
        ) from error


def _pickled(value: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[str]:
    """Name what is in the tree beyond tensors and plain values."""
    kind = type(value)
    if kind in _LEAVES or id(value) in seen:
        return
    seen.add(id(value))
    if kind in _MAPPINGS:
        for key, item in value.items():
            yield from _pickled(key, path, seen)
            yield from _pickled(item, (*path, key), seen)
    elif kind in (list, tuple, set):
        for index, item in enumerate(value):
            yield from _pickled(item, (*path, index), seen)
    else:
        yield f"{adapters.spelled(path)} (a {kind.__name__})"
