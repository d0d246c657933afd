"""The live tree: the caller's state, as `capture` builds it.

A save flattens this tree, and a restore matches it against the manifest. Each node's `value` is the
caller's own object.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Union

import torch

from shardkeep.common.schema import NUMPY, Encoded, Key, Shape
from shardkeep.common.torch_private import base_of, is_dtensor
from shardkeep.state.modules import ModuleState
from shardkeep.state.shards import LocalShard, declares_shards
from shardkeep.state.values.containers import Classes


@dataclass(slots=True, eq=False)
class ValueNode:
    """A value that holds no tensor and no object with state."""

    value: Any
    encoded: bytes | Encoded
    classes: Classes | None = None
    """The classes of the value's items, if it needs any to be rebuilt."""


@dataclass(slots=True, eq=False)
class TensorNode:
    """A tensor of any kind, or a numeric NumPy array."""

    value: Any
    number: int
    """Its row in the tensor table."""
    flags: int = 0
    parts: ContainerNode | None = None
    """For a tensor subclass, the container of inner tensors that is stored in its place."""


@dataclass(slots=True, eq=False)
class ContainerNode:
    """A container whose items are nodes of their own."""

    value: Any
    tag: str
    detail: tuple[Any, ...]
    children: dict[Key, LiveNode]
    flags: int = 0


@dataclass(slots=True, eq=False)
class ObjectNode:
    """An object with a state dict.

    `inner` is what `state_dict` returned, and `load` takes it back.
    """

    value: Any
    inner: LiveNode
    load: Callable[[Any], object] | None
    """None for a module, whose loading depends on the checkpoint; see `ModuleLoader`."""
    modules: tuple[ModuleState, ...] = ()
    """For a module, its `ModuleState`; for a `Stages` of modules, that of each stage."""
    schedules: tuple[Any, ...] = ()
    """For a scheduler, its optimizer; for a `Stages` of schedulers, that of each stage."""


@dataclass(slots=True, eq=False)
class PerRankNode:
    """State that each rank saves for itself, such as a `PerRank` or an `RNG`."""

    value: Any
    inner: LiveNode


@dataclass(slots=True, eq=False)
class NamedParameter:
    """One parameter of the unwrapped model. An FSDP1 flat parameter consists of several."""

    names: list[str]
    """Its paths in the state. The first is the one that it is stored under."""
    order: int
    shape: Shape
    """The global shape. It is empty for a lazy parameter too."""
    local_shape: Shape = ()
    cut: Callable[[torch.Tensor], LocalShard] | None = None
    """For sharding without DTensor: turns a state tensor of `local_shape` into its local shard."""
    is_held: bool = True
    """False if the optimizer on this rank has no element of it."""


@dataclass(slots=True, eq=False)
class StageOptimizer:
    """One optimizer and its stock, numbered state dict. A `Stages` has one for each stage."""

    optimizer: Any
    inner: Any
    """The optimizer that holds the state. That is `optimizer` itself, except under ZeRO."""
    numbered: dict[str, Any]
    groups: list[list[tuple[torch.Tensor, NamedParameter]]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class OptimizerNode:
    """An optimizer, or one for each pipeline stage. `by_name` is the form that is stored."""

    value: Any
    stages: list[StageOptimizer]
    by_name: ContainerNode | None = None
    unnamed: list[tuple[int, Shape]] = field(default_factory=list)
    """The position and shape of each trained parameter that is nowhere in the state."""


LiveNode = Union[ValueNode, TensorNode, ContainerNode, ObjectNode, PerRankNode, OptimizerNode]  # noqa: UP007


def is_state_dict(live: ContainerNode) -> bool:
    """Whether the container came from a module's `state_dict`, which attaches module versions."""
    return live.tag == "OrderedDict" and bool(live.detail)


def is_plain(live: LiveNode) -> bool:
    """Whether it holds no torch tensor and no object with state."""
    if isinstance(live, ContainerNode):
        return all(map(is_plain, live.children.values()))
    return isinstance(live, ValueNode) or (
        isinstance(live, TensorNode) and bool(live.flags & NUMPY)
    )


def _is_trained(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter or a view of one, and not a computed result such as a loss."""
    return tensor.requires_grad and (tensor.is_leaf or base_of(tensor) is not None)


def is_data(live: LiveNode, *, scalars: bool = False) -> bool:
    """Whether it holds no parameter, no sharded tensor and no object with state.

    An object's saved state may replace such data, or lack it. With `scalars`, a tensor counts
    only if it has no dimensions.
    """
    if isinstance(live, TensorNode):
        is_whole = type(live.value) is torch.Tensor or (
            live.parts is not None and not is_dtensor(live.value)
        )
        is_whole = is_whole and not declares_shards(live.value)
        plain = is_whole and not (_is_trained(live.value) or (live.parts and live.flags))
        return (plain or bool(live.flags & NUMPY)) and not (scalars and live.value.ndim)
    if isinstance(live, ContainerNode):
        return all(is_data(child, scalars=scalars) for child in live.children.values())
    return isinstance(live, ValueNode)
