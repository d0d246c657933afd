"""What the two strategies do under a Trainer."""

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
from shardkeep.launch.lightning.packages import Hosted

_MODEL, _OPTIMIZERS = "state_dict", "optimizer_states"
_FOR_CONSTRUCTORS = ("hyper_parameters", "hparams_type")
"""The ends of the keys that `load_from_checkpoint` reads, and a Trainer does not."""


class Replicated(Hosted):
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
        directories.save_together(self, mine, target, metadata, storage_options)

    def _replicated(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What DDP keeps equal on all ranks. Of the rest, as in Lightning, rank 0's is saved."""
        shared = {k: v for k, v in checkpoint.items() if k in (_MODEL, _OPTIMIZERS, "global_step")}
        if not any(shared.get(_OPTIMIZERS, ())):  # Lightning gathers ZeRO's on rank 0.
            shared.pop(_OPTIMIZERS, None)
        if _MODEL in shared:
            shared[_MODEL] = weights = copy.copy(shared[_MODEL])
            for name, _ in self.lightning_module.named_buffers(remove_duplicate=False):
                weights.pop(name, None)
        return shared


class Sharded(Hosted):
    """FSDP2 and tensor parallelism. A rank writes and reads only what it holds."""

    _handed: tuple[_Handed, ...] = ()
    """The state dicts in the checkpoint that Lightning's hooks are now working on."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The module's own sharded tensors, under names that show no wrapper."""
        self._handed = (_Handed(self.lightning_module, _weights_of(self.lightning_module)),)
        return self._handed[0].value

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """The stock state dict. Unlike DCP's, taking it never steps the optimizer."""
        optimizer = getattr(optimizer, "_optimizer", optimizer)
        self._handed += (_Handed(optimizer, optimizer.state_dict()),)
        return self._handed[-1].value

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save on every rank. It returns once the checkpoint has committed."""
        metadata = self._plugin._metadata_of(checkpoint)
        # Of what is not sharded, as in Lightning, rank 0's is saved.
        state = {
            key: entry
            for key, entry in checkpoint.items()
            if self.is_global_zero or key in (_MODEL, _OPTIMIZERS, "global_step") or _shards(entry)
        }
        if _MODEL in state:
            state[_MODEL] = self._live(state[_MODEL])
        if _OPTIMIZERS in state:
            state[_OPTIMIZERS] = [self._live(it) for it in state[_OPTIMIZERS]]
            state[GENERATORS] = shardkeep.RNG()
        self._handed = ()
        target = directories.target_of(self, filepath, storage_options)
        directories.save_together(self, state, target, metadata, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        """Fill the module and the optimizers in place, and return the rest. No pickle is run."""
        common, is_private = directories.agreed(self, checkpoint_path)
        saved = directories.on_rank_0(self, lambda: _core.entries_of(common))
        module, live = self.lightning_module, self._live_entries(saved)
        rest = {key: None for key in saved.keys if _is_for_trainer(key, saved)}
        state = rest | self._guides(saved.sharded & rest.keys()) | live
        source = checkpoint_path if is_private else common
        shardkeep.restore(source, state, strict=module.strict_loading)
        checkpoint = {key: it.value if type(it) is _Guide else it for key, it in state.items()}
        weights = self.lightning_module_state_dict()
        return {key: checkpoint[key] for key in rest} | {_MODEL: weights}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """The module is filled already, but `on_load_checkpoint` may have changed the entries."""
        module, weights = self.lightning_module, checkpoint.get(_MODEL)
        if weights is not None and self._live(weights) is not module:
            own = dict(zip(_weights_of(module), module.state_dict(), strict=True))
            module.load_state_dict({own.get(k, k): it for k, it in weights.items()}, strict=strict)
        self._handed = ()

    def _live(self, state_dict: Any) -> Any:
        """The object itself if no hook has changed its state dict, so that names are stored."""
        return next((it.owner for it in self._handed if it.is_still(state_dict)), state_dict)

    def _live_entries(self, saved: _core.Entries) -> dict[str, Any]:
        live: dict[str, Any] = {_MODEL: self.lightning_module}
        if self.lightning_module.trainer.state.fn != "fit":
            return live
        if _OPTIMIZERS in saved.keys:
            live[_OPTIMIZERS] = list(self.optimizers)
        elif "lr_schedulers" in saved.keys:  # Otherwise it has only weights, as Lightning will say.
            live |= {f"optimizer_{number}": it for number, it in enumerate(self.optimizers)}
        if GENERATORS in saved.keys and saved.ranks == self.world_size:
            live[GENERATORS] = shardkeep.RNG()
        return live

    def _guides(self, keys: set[Any]) -> dict[Any, _Guide]:
        """For entries to which a hook or a callback has added sharded tensors, today's layouts."""
        connector = self.lightning_module.trainer._checkpoint_connector
        now = connector.dump_checkpoint(weights_only=False) if keys else {}
        return {key: _Guide(now[key]) for key in keys if key in now}


class _Handed:
    """A state dict that was handed to Lightning, and what was in it then."""

    def __init__(self, owner: Any, value: dict[str, Any]) -> None:
        self.owner, self.value = owner, value
        self._leaves = list(_core.leaves(value))

    def is_still(self, value: Any) -> bool:
        now = list(_core.leaves(value)) if value is self.value else []
        return len(now) == len(self._leaves) and all(
            a[0] == b[0] and a[1] is b[1] for a, b in zip(now, self._leaves, strict=True)
        )


class _Guide:
    """Receives a saved entry, in new tensors that are laid out as those of a live one."""

    def __init__(self, like: Any) -> None:
        self.value = _core.mapped(like, _blank)

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, saved: Any) -> None:
        self.value = saved


def _blank(leaf: Any) -> Any:
    return torch.zeros_like(leaf) if isinstance(leaf, torch.Tensor) else None


def _shards(entry: Any) -> bool:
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
