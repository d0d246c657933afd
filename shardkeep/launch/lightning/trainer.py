"""The strategies' save and load under a Lightning Trainer."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

import shardkeep
from shardkeep.launch import _core
from shardkeep.launch.lightning import directories
from shardkeep.launch.lightning.directories import GENERATORS
from shardkeep.launch.lightning.packages import PortableStrategy

_MODEL, _OPTIMIZERS = "state_dict", "optimizer_states"
_FOR_CONSTRUCTORS = ("hyper_parameters", "hparams_type")
"""The suffixes of the keys that `load_from_checkpoint` reads, and a Trainer does not."""


class Replicated(PortableStrategy):
    """DDP. Every rank has the whole state, and writes a share of it."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save on every rank. It returns once the checkpoint has committed."""
        plugin, target = self.checkpoint_io, directories.target_of(self, filepath, storage_options)
        if target.must_be_file:
            arguments = checkpoint, target.path, storage_options
            directories.on_rank_0(self, lambda: plugin.save_checkpoint(*arguments))
            return
        metadata = self._plugin._metadata_of(checkpoint)
        mine = checkpoint if self.is_global_zero else self._replicated(checkpoint)
        directories.save_collectively(self, mine, target, metadata, storage_options)

    def _replicated(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Select the entries that DDP keeps equal. As in Lightning, rank 0 saves the others."""
        shared = {k: v for k, v in checkpoint.items() if k in (_MODEL, _OPTIMIZERS, "global_step")}
        if not any(shared.get(_OPTIMIZERS, ())):  # Lightning gathers ZeRO's on rank 0.
            shared.pop(_OPTIMIZERS, None)
        if _MODEL in shared:
            shared[_MODEL] = weights = copy.copy(shared[_MODEL])
            for name, _ in self.lightning_module.named_buffers(remove_duplicate=False):
                weights.pop(name, None)
        return shared


class Sharded(PortableStrategy):
    """FSDP2 and tensor parallelism. Each rank writes and reads only its own shards."""

    _issued: tuple[_IssuedStateDict, ...] = ()
    """The state dicts in the current checkpoint, which Lightning's hooks may change."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return the module's sharded tensors, under names without the wrappers' prefixes."""
        self._issued = (
            _IssuedStateDict(self.lightning_module, _weights_of(self.lightning_module)),
        )
        return self._issued[0].value

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Return torch's own state dict. Unlike DCP's function, this never steps the optimizer."""
        optimizer = getattr(optimizer, "_optimizer", optimizer)
        self._issued += (_IssuedStateDict(optimizer, optimizer.state_dict()),)
        return self._issued[-1].value

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save on every rank. It returns once the checkpoint has committed."""
        metadata = self._plugin._metadata_of(checkpoint)
        # As in Lightning, the entries that are not sharded are saved from rank 0.
        state = {
            key: entry
            for key, entry in checkpoint.items()
            if self.is_global_zero
            or key in (_MODEL, _OPTIMIZERS, "global_step")
            or _has_dtensors(entry)
        }
        if _MODEL in state:
            state[_MODEL] = self._owner_or_dict(state[_MODEL])
        if _OPTIMIZERS in state:
            state[_OPTIMIZERS] = [self._owner_or_dict(it) for it in state[_OPTIMIZERS]]
            state[GENERATORS] = shardkeep.RNG()
        self._issued = ()
        target = directories.target_of(self, filepath, storage_options)
        directories.save_collectively(self, state, target, metadata, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        """Fill the module and the optimizers in place, and return the rest. No pickle is run."""
        common, is_per_worker = directories.common_path(self, checkpoint_path)
        saved = directories.on_rank_0(self, lambda: _core.entries_of(common))
        module, live = self.lightning_module, self._live_entries(saved)
        rest = {key: None for key in saved.keys if _is_for_trainer(key, saved)}
        state = rest | self._receivers(saved.sharded & rest.keys()) | live
        source = checkpoint_path if is_per_worker else common
        shardkeep.restore(source, state, strict=module.strict_loading)
        checkpoint = {
            key: it.value if type(it) is _ShardedReceiver else it for key, it in state.items()
        }
        weights = self.lightning_module_state_dict()
        return {key: checkpoint[key] for key in rest} | {_MODEL: weights}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """The module is filled already, but `on_load_checkpoint` may have changed the entries."""
        module, weights = self.lightning_module, checkpoint.get(_MODEL)
        if weights is not None and self._owner_or_dict(weights) is not module:
            own = dict(zip(_weights_of(module), module.state_dict(), strict=True))
            module.load_state_dict({own.get(k, k): it for k, it in weights.items()}, strict=strict)
        self._issued = ()

    def _owner_or_dict(self, state_dict: Any) -> Any:
        """Return the module or optimizer itself, unless a hook has changed its state dict.

        Saving the object stores the names of its parameters, which a plain dict lacks.
        """
        return next((it.owner for it in self._issued if it.is_unchanged(state_dict)), state_dict)

    def _live_entries(self, saved: _core.Entries) -> dict[str, Any]:
        live: dict[str, Any] = {_MODEL: self.lightning_module}
        if self.lightning_module.trainer.state.fn != "fit":
            return live
        if _OPTIMIZERS in saved.keys:
            live[_OPTIMIZERS] = list(self.optimizers)
        elif "lr_schedulers" in saved.keys:  # Otherwise it has only weights, as Lightning will say.
            live |= {f"optimizer_{number}": it for number, it in enumerate(self.optimizers)}
        if GENERATORS in saved.keys:
            live[GENERATORS] = shardkeep.RNG()
        return live

    def _receivers(self, keys: set[Any]) -> dict[Any, _ShardedReceiver]:
        """Make a receiver for each entry to which a hook or callback adds sharded tensors."""
        connector = self.lightning_module.trainer._checkpoint_connector
        now = connector.dump_checkpoint(weights_only=False) if keys else {}
        return {key: _ShardedReceiver(now[key]) for key in keys if key in now}


class _IssuedStateDict:
    """A state dict that was returned to Lightning, with its leaves at that time."""

    def __init__(self, owner: Any, value: dict[str, Any]) -> None:
        self.owner, self.value = owner, value
        self._leaves = list(_core.leaves(value))

    def is_unchanged(self, value: Any) -> bool:
        now = list(_core.leaves(value)) if value is self.value else []
        return len(now) == len(self._leaves) and all(
            a[0] == b[0] and a[1] is b[1] for a, b in zip(now, self._leaves, strict=True)
        )


class _ShardedReceiver:
    """Receives a saved entry, in new tensors that are sharded like those of the live entry."""

    def __init__(self, like: Any) -> None:
        self.value = _core.map_leaves(like, _blank)

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, saved: Any) -> None:
        self.value = saved


def _blank(leaf: Any) -> Any:
    return torch.zeros_like(leaf) if isinstance(leaf, torch.Tensor) else None


def _has_dtensors(entry: Any) -> bool:
    return any(isinstance(leaf, DTensor) for _, leaf in _core.leaves(entry))


def _is_for_trainer(key: Any, saved: _core.Entries) -> bool:
    """Whether an entry is handed to Lightning, rather than read in place or left alone."""
    if key in (_MODEL, _OPTIMIZERS, GENERATORS):
        return False
    if str(key).startswith("optimizer_") and key in saved.optimizers:  # In a stock directory.
        return False
    return not (str(key).endswith(_FOR_CONSTRUCTORS) and key in saved.refused | saved.sharded)


def _weights_of(module: torch.nn.Module) -> dict[str, Any]:
    given = module.state_dict()
    # The prefix keeps a submodule that is called `module` from being taken for DDP's wrapper.
    weights = OrderedDict((_core.without_wrappers(f"_.{k}")[2:], it) for k, it in given.items())
    vars(weights).update(getattr(given, "__dict__", {}))
    return weights
