"""Lets a module's own loading code rename or convert what was saved, as in `load_state_dict`.

That code is first tried on a hollow copy of the module. So a state dict that it does not accept
changes nothing, and a tensor that it only renames is still read straight into its place.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardkeep.common import tensor_bytes
from shardkeep.common.schema import TENSOR, Key
from shardkeep.errors import StorageError
from shardkeep.state.live import Branch, Dense, Stateful
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.restore import keys
from shardkeep.state.subclasses.saved import shape_at
from shardkeep.state.trial import Tried
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder


class Migration(NamedTuple):
    """How a module takes a saved state dict that is not simply its own."""

    given: keys.Keys
    """The saved entries that it takes."""
    moves: dict[str, Key]
    """For each of its tensors that gets a saved one as it is, that one's key."""
    missing: list[str]
    resized: dict[str, tuple[int, ...]]
    """The parameters that it gives another shape, with that shape."""


def _misfits(
    live: Branch, entries: keys.Keys, tree: ManifestTree, resizable: set[str]
) -> list[Key]:
    """The live keys that the checkpoint lacks, or has with another shape."""
    return [
        key
        for key, child in live.children.items()
        if key not in entries
        or (
            type(child) is Dense
            and isinstance(child.value, torch.Tensor)
            and (entry := tree.entries[entries[key]]).kind == TENSOR
            and not torch.nn.parameter.is_lazy(child.value)
            and entry.detail != child.value.shape
            and not (key in resizable and min(math.prod(entry.detail), child.value.numel()) <= 1)
        )
    ]


def _stand_in(tree: ManifestTree, index: int, *, real: bool) -> Any:
    entry = tree.entries[index]
    if tree.is_composite(index):
        return torch.empty(shape_at(tree, index), device="meta")
    if entry.kind != TENSOR:
        return tree.build(index, Decoder({}), lambda child: _stand_in(tree, child, real=real))
    if real:
        return tree.read_now(index, Decoder())
    return torch.empty(entry.detail, dtype=tensor_bytes.dtype_of(entry.type), device="meta")


def migration(
    live: Stateful, saved_entries: keys.Keys, tree: ManifestTree, index: int
) -> Migration | None:
    """None if the keys are simply to be matched: they fit, or the module would not take them."""
    entries, module, entry = live.inner, live.modules[0], tree.entries[index]
    assert isinstance(entries, Branch)
    if (
        len(live.modules) > 1
        or not module.can_be_tried
        or not module.left_out.isdisjoint(saved_entries)
    ):
        return None
    versions = entry.detail if entry.type == "OrderedDict" else ()
    if module.loads_by_copying and entries.children.keys() <= saved_entries.keys():
        scalars = (key for key in module.scalars() if key in saved_entries)
        if not any(tree.entries[saved_entries[key]].detail == (1,) for key in scalars):
            return None
    saved_entries = {key: at for key, at in saved_entries.items() if not module.is_elsewhere(key)}
    misfits = _misfits(entries, saved_entries, tree, module.resizable)
    others = saved_entries.keys() - entries.children.keys()
    if not (misfits or others or keys.other_versions(versions, entries.detail)):
        return None
    if module.takes_only_its_tensors and not any(key in saved_entries for key in misfits):
        return None
    if (tried := _tried(live, saved_entries, tree, versions)) is None:
        return None
    is_plain = all(name == key for name, key in tried.moves.items()) and not tried.computed
    if is_plain and (set(tried.missing), set(tried.unexpected)) == (set(misfits), others):
        return None
    is_sharded = any(isinstance(module.entries.get(name), DTensor) for name in tried.computed)
    if is_sharded or not saved_entries.keys() >= set(tried.unexpected):
        return None
    left = set(tried.unexpected)
    resized = {
        name: shape
        for name, shape in tried.shapes.items()
        if type(it := module.parameters.get(name)) is torch.nn.Parameter and it.shape != shape
    }
    given = {key: at for key, at in saved_entries.items() if key not in left}
    return Migration(given, tried.moves, tried.missing, resized)


def _tried(live: Stateful, entries: keys.Keys, tree: ManifestTree, versions: Any) -> Tried | None:
    """With tensors that have no memory; and if the code needs their values, with those."""
    quiet = tree.quiet()
    for real in (False, True):
        try:
            items = [(key, _stand_in(quiet, at, real=real)) for key, at in entries.items()]
            given: OrderedDict[Any, Any] = containers.plain("OrderedDict", versions, items)
            return live.modules[0].try_loading(given)
        except StorageError:
            raise
        except Exception as error:  # The module's own code may refuse in any way.
            if "meta" not in str(error).lower():
                break
    return None
