"""A live optimizer's state by parameter name, so that it means the same under any layout."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from shardkeep.common import torch_private
from shardkeep.common.records import pack
from shardkeep.common.schema import Key
from shardkeep.common.tensor_bytes import DTYPE_NAMES
from shardkeep.state.live import (
    ContainerNode,
    LiveNode,
    NamedParameter,
    OptimizerNode,
    TensorNode,
    ValueNode,
)
from shardkeep.state.names import without_wrappers
from shardkeep.state.optimizers.discovery import numbers, options
from shardkeep.state.optimizers.kinds import kind_of
from shardkeep.state.optimizers.parameters import ParameterNames
from shardkeep.state.optimizers.saved import LAYERS
from shardkeep.state.pending_tensors import Modules
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import LocalShard
from shardkeep.state.values import containers

SCALAR_STATE = {"step", "mu_product", "eta", "mu"}
"""State with these keys is a scalar of its own, even if the parameter has no dimensions."""


def branch(
    optim: OptimizerNode,
    names: ParameterNames,
    expand: Callable[[list[Any], Any], LiveNode],
    cut: Callable[[TensorNode, LocalShard], None] | None,
    modules: Modules,
) -> ContainerNode:
    """Build the container that is stored for the optimizer.

    This also fills `optim.unnamed` and each stage's `groups`. `expand` captures a value that lies
    at some keys below the optimizer. `cut` records that a state tensor is a shard of a larger one;
    it is None for per-rank state.
    """
    state: dict[Key, LiveNode] = {}
    groups: dict[Key, LiveNode] = {}
    rest: dict[Key, LiveNode] = {}
    position = itertools.count()
    for stage in optim.stages:
        number_of, entries = numbers(stage), stage.numbered["state"]
        for g, live in enumerate(stage.optimizer.param_groups):
            pairs = [(p, named) for p in live["params"] for named in names.of(p)]
            if any(map(torch_private.is_flat_parameter, live["params"])):
                pairs.sort(key=lambda pair: pair[1].order)
            stage.groups.append(pairs)
            listed = []
            for (parameter, named), at in zip(pairs, position, strict=False):
                name = named.names[0] if named.names else at
                if name is at and parameter.requires_grad:
                    optim.unnamed.append((at, named.shape))
                listed.append((name, named.shape, DTYPE_NAMES.get(parameter.dtype)))
                entry = entries.get(number_of.get(id(parameter), ()))
                if entry is not None and named.is_held:
                    if torch_private.is_flat_parameter(parameter):
                        entry = _with_own_scalars(entry)
                    state[name] = expand(["state", name], entry)
                    if cut and named.cut:
                        _cut_like(named, state[name], cut)
            settings = options(stage, g)
            if len(given := settings.pop("param_names", ())) == len(listed) and given:
                settings["param_names"] = [without_wrappers(name) for name in given]
            # Ranks share a group's entry exactly when they have the same parameters in it.
            packed = pack(listed)
            key = f"{g}-{len(groups)}-{xxhash.xxh3_64_hexdigest(packed)}-{kind_of(stage.inner)}"
            children: dict[Key, LiveNode] = {
                k: expand(["param_groups", g, k], v) for k, v in settings.items()
            }
            children["params"] = ValueNode(None, pack(packed))
            if layers := _layers(modules, listed):
                children[LAYERS] = ValueNode(None, pack(layers))
            groups[key] = ContainerNode(None, "dict", (), children)
        known = set(number_of.values())
        others = {k: v for k, v in stage.numbered.items() if k not in ("state", "param_groups")}
        if loose := {key: entry for key, entry in entries.items() if key not in known}:
            others["other_state"] = loose
        if others and len(optim.stages) > 1:
            raise Refusal("a Stages of optimizers with state of their own", "Pass a list instead.")
        rest.update({key: expand([key], value) for key, value in others.items()})
    parts: dict[Key, LiveNode] = {
        "state": ContainerNode(None, "dict", (), state),
        "param_groups": ContainerNode(None, "dict", (), groups),
    }
    return ContainerNode(None, containers.OPTIMIZER, containers.EXACT_TIES, {**parts, **rest})


def _layers(modules: Modules, listed: list[Any]) -> bytes | None:
    """What `stage_order` needs to know of a group's modules; None if there is nothing to know."""
    paths = [path for path, _ in modules]
    has_stages = len(set(paths)) < len(paths)
    siblings: dict[tuple[str, tuple[str, ...]], None] = {}
    for path, state in modules:
        for prefix, module in state.with_absent_children.items():
            start = "".join(f"{key!s}/" for key in path) + prefix
            if any(str(name).startswith(start) for name, _, _ in listed):
                names = (*torch_private.own_parameters(module), *torch_private.children(module))
                siblings[start, names] = None
    return pack((has_stages, list(siblings))) if has_stages or siblings else None


def _with_own_scalars(entry: Any) -> Any:
    """Copy a flat parameter's step counter for one of its parts, so that it is not stored tied.

    Under any other layout, each part would advance a shared counter once in every step.
    """
    if not isinstance(entry, dict):
        return entry
    own = copy.copy(entry)
    for key, value in entry.items():
        if isinstance(value, torch.Tensor) and value.dim() == 0:
            own[key] = value.clone()
    return own


def _cut_like(
    named: NamedParameter, entry: LiveNode, cut: Callable[[TensorNode, LocalShard], None]
) -> None:
    """Mark as sharded each state tensor that has the shape of the parameter's local shard."""
    for key, child in entry.children.items() if isinstance(entry, ContainerNode) else ():
        is_tensor = isinstance(child, TensorNode) and key not in SCALAR_STATE
        if is_tensor and named.cut and tuple(child.value.shape) == named.local_shape:
            assert isinstance(child, TensorNode)
            if torch_private.overrides_dispatch(kind := type(child.value)):
                raise Refusal(
                    f"an optimizer with {kind.__name__} state for a parameter that is sharded "
                    "outside DTensor",
                    "Use `fully_shard`, or an optimizer with dense state.",
                )
            cut(child, named.cut(child.value))
