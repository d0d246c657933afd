"""The strategies' save and load under Fabric, whose `save` and `load` are given live objects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import shardkeep
from shardkeep.launch import _core
from shardkeep.launch.lightning import directories
from shardkeep.launch.lightning.packages import PortableStrategy

Filters = Mapping[str, Callable[[str, Any], bool]] | None


class FabricSharded(PortableStrategy):
    """FSDP2 and tensor parallelism. Each rank writes and reads only its own shards."""

    @property
    def checkpoint_io(self) -> Any:
        """Return the plugin. Fabric's own model-parallel strategy raises an error here."""
        return self._plugin

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        base = next(kind for kind in type(self).__mro__ if kind.__name__ == "Strategy")
        vars(base)["checkpoint_io"].fset(self, plugin)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Filters = None
    ) -> None:
        """Save on every rank. It returns once the checkpoint has committed."""
        target = directories.target_of(self, path, storage_options)
        self._save(target, state, storage_options, filter)

    def _save(
        self, target: directories.Target, state: dict[str, Any], options: Any, filters: Filters
    ) -> None:
        if filters:
            filtered = self._convert_stateful_objects_in_state(
                {k: state[k] for k in filters}, filters
            )
            state = {
                key: filtered.get(key, {}) if key in filters else it for key, it in state.items()
            }
        directories.save_collectively(
            self, state, target, self._plugin._metadata_of(state), options
        )

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, **options: Any
    ) -> dict[str, Any]:
        """Restore `state` in place, and return the other entries that are not sharded."""
        source = self.broadcast(path)
        if state is not None and not isinstance(state, dict):
            shardkeep.restore(source, state, strict=strict)
            return {}
        saved = directories.on_rank_0(self, lambda: _core.entries_of(source))
        rest = [key for key in saved.keys if key not in (state or {})]
        if state and self._base_name == "ModelParallelStrategy":
            rest = [key for key in rest if key not in saved.sharded | saved.optimizers]
        everything = dict.fromkeys(rest) | (state or {})
        shardkeep.restore(source, everything, strict=strict)
        if state:
            state.update({key: everything[key] for key in state})
        return {key: everything[key] for key in rest}


class FabricReplicated(FabricSharded):
    """DDP. Every rank has the whole state, so a file is written and read as in Fabric."""

    def _save(
        self, target: directories.Target, state: dict[str, Any], options: Any, filters: Filters
    ) -> None:
        if not target.must_be_file:
            return super()._save(target, state, options, filters)
        whole = self._convert_stateful_objects_in_state(state, filter=filters or {})
        arguments = whole, target.path, options
        directories.on_rank_0(self, lambda: self._plugin.save_checkpoint(*arguments))

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, **options: Any
    ) -> dict[str, Any]:
        reader: Any = super() if directories.is_directory(path) else super(FabricSharded, self)
        return reader.load_checkpoint(path, state, strict=strict, **options)
