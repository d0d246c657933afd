"""Restores per-rank state that this job's ranks did not save, through a `reshard` function."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from shardkeep.common import signals
from shardkeep.common.schema import NUMPY, Key, join_path
from shardkeep.errors import CheckpointError, StateMismatchError, UsageError
from shardkeep.state import generators, handlers, shards
from shardkeep.state.live import (
    ContainerNode,
    LiveNode,
    ObjectNode,
    PerRankNode,
    TensorNode,
    is_data,
    is_plain,
)
from shardkeep.state.markers import RESET, RNG, PerRank, Reshard, parts_of
from shardkeep.state.restore.changes import Changes
from shardkeep.state.restore.rebuild import Rebuilder
from shardkeep.state.restore.value_updates import ValueUpdater
from shardkeep.state.values import containers, encoding


def reshard_of(value: Any) -> Reshard:
    """What to do at another world size. A `PerRank` with no `reshard` asks what it wraps."""
    if isinstance(value, PerRank):
        return reshard_of(value.value) if value.reshard is None else value.reshard
    if isinstance(value, RNG):
        return generators.resharded
    function = handlers.of(value).reshard
    return function and functools.partial(function, value)


class Resharder:
    """Calls `reshard` during the match, so that nothing has changed if it raises."""

    def __init__(
        self,
        rebuilder: Rebuilder,
        changes: Changes,
        updater: ValueUpdater,
        rank: int,
        world_size: int,
    ) -> None:
        self._rebuilder, self._changes, self._updater = rebuilder, changes, updater
        self._tree, self._mismatches = rebuilder.tree, rebuilder.mismatches
        self._rank, self._world_size = rank, world_size
        self.leaves_out_entries = False
        self._generators: list[tuple[dict[str, Any], list[Any]]] = []
        """For each `RNG`, the state that it will be given, and the saved ones."""
        self.seeding: dict[str, int] = {}
        """If an `RNG` is resharded, a digest of each live generator, for the ranks to compare."""

    def share_streams(self, first_alike: Mapping[str, int]) -> None:
        """Derive the generators again, with what the ranks have found from `seeding`."""
        for state, saved in self._generators:
            state.update(generators.resharded(saved, self._rank, self._world_size, first_alike))

    def restore(self, live: PerRankNode, index: int, savers: int, *, is_rebuilt: bool) -> None:
        """Plan the restore of the entry, which that many ranks saved.

        `is_rebuilt` says that the result goes to loading code, and so must not be the live data.
        """
        reshard, path = reshard_of(live.value), self._tree.path(index)
        self._mismatches.taken.update(self._tree.variants(index))
        if reshard is None:
            self._rebuilder.note_other_ranks(index, savers)
        if reshard is None or reshard == RESET:
            self.leaves_out_entries = True
            return
        if self._rebuilder.skip.leads_into(path):
            raise UsageError(
                f"`skip=` names a part of {path}, whose `reshard` gives all of it at this world "
                "size. Nothing was changed. Skip all of it, or let `reshard` keep that part."
            )
        saved_by_rank = self._rebuilder.of_every_rank(index)
        if savers != len(saved_by_rank):  # An export has them as a list, from one process.
            saved_by_rank = saved_by_rank[0]
        try:
            with signals.interruptible():
                state = reshard(saved_by_rank, self._rank, self._world_size)
        except StateMismatchError as error:
            self._rebuilder.note_other_ranks(index, savers, remedy=str(error))
            return
        except Exception as error:
            raise CheckpointError(
                f"`reshard` of {path} raised {type(error).__name__}: {error}\nNothing was changed."
            ) from error
        if reshard is generators.resharded:
            self._generators.append((state, saved_by_rank))
            now = _innermost(live).value
            self.seeding = {name: generators.digest(it) for name, it in now.items()}
        if is_rebuilt and is_data(live.inner):
            self._changes.add(setattr, live.value, "value", state)
        else:
            self._load(live, state, path)

    def _load(self, live: LiveNode, state: Any, path: str) -> Any:
        """Plan to give a node what `reshard` returned for it. Returns what belongs in its place."""
        if isinstance(live, PerRankNode):
            new = self._load(live.inner, state, path)
            if isinstance(live.value, PerRank):
                self._changes.add(setattr, live.value, "value", new)
        elif isinstance(live, ObjectNode):
            load = live.load or functools.partial(_load_modules, parts_of(live.value))
            self._changes.load(live, state, path, load)
        elif isinstance(live, TensorNode) and not live.flags & NUMPY:
            local = shards.local_part(live.value)
            if not (isinstance(state, torch.Tensor) and state.shape == local.shape):
                raise _unfit(path, f"a tensor of shape {tuple(local.shape)}")
            self._changes.add(torch.no_grad()(local.copy_), state)
        elif isinstance(live, ContainerNode) and not is_plain(live):
            return self._updater.put(live, self._load_items(live, state, path))
        else:
            return self._updater.update(live.value, state)
        return live.value

    def _load_items(self, live: ContainerNode, state: Any, path: str) -> dict[Key, Any]:
        split = containers.split(state, {})
        items = {encoding.to_key(key, {}): item for key, item in (split.items if split else ())}
        if items.keys() != live.children.keys():
            raise _unfit(path, f"a container with the keys {list(live.children)}")
        loaded = {
            key: self._load(child, items[key], join_path([path, key]))
            for key, child in live.children.items()
        }
        return {key: new for key, new in loaded.items() if new is not live.children[key].value}


def _innermost(live: LiveNode) -> LiveNode:
    return _innermost(live.inner) if isinstance(live, PerRankNode | ObjectNode) else live


def _load_modules(modules: tuple[Any, ...], state: Any) -> None:
    for module in modules:
        module.load_state_dict(state)


def _unfit(path: str, wanted: str) -> StateMismatchError:
    return StateMismatchError(
        f"`reshard` must return {wanted} for {path}, as the state has there. Nothing was changed."
    )
