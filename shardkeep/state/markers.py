"""What a user wraps around state to say how it is spread over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, Generic, Literal, TypeVar

import torch
from torch.optim import Optimizer

from shardkeep.common import boxes, devices
from shardkeep.common.schema import Box
from shardkeep.errors import UsageError
from shardkeep.state import frozen_changes, generators

T = TypeVar("T")
RESET: Final = "reset"
Reshard = Callable[[list[Any], int, int], Any] | Literal["reset"] | None


class PerRank(Generic[T]):
    """State that is each rank's own, such as a data loader's position.

    Each rank gets its own back. At another world size, `reshard` decides.

    Args:
        x: Anything that a state may hold. After a restore, read a plain value from `.value`.
        reshard: A function `(saved_by_rank, rank, world_size)` that returns this rank's state, or
            `"reset"` to leave `x` as it is. With None, another world size is a mismatch, unless
            `x` has a rule of its own, as `RNG` does.
            `saved_by_rank` has each saving rank's value or state dict, in host memory.

    Raises:
        UsageError: `reshard` is none of these.
    """

    def __init__(self, x: T, reshard: Reshard = None) -> None:
        if not (reshard is None or callable(reshard) or str(reshard) == RESET):
            raise UsageError(f'`reshard` must be a function, "reset" or None, not {reshard!r}.')
        self.value = x
        self.reshard = reshard

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class RNG:
    """This rank's global random generators: Python's, NumPy's, torch's and the devices'.

    The devices are those that the state's tensors are on, and the current one if it is in use.
    Each rank gets its own back. At another world size, a generator that was equal on all ranks is
    restored, and any other starts a new stream that is derived from the saved ones.
    """

    def state_dict(self) -> dict[str, Any]:
        """The generators of every device in use. A direct call cannot see which the state is on."""
        return generators.state_of([it for it in devices.in_use() if it != devices.current()])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        generators.load((), state)


class Sharded:
    """This rank's shard of a tensor that is sharded by hand. It is restored in place.

    Over all ranks the shards must cover the tensor. Ranks may hold the same shard, and a shard may
    be empty.

    Args:
        local: This rank's shard.
        shape: The shape of the whole tensor.
        offset: Where `local` begins in it, with one number for each dimension.

    Raises:
        UsageError: `local` is not a tensor, or does not lie inside the whole.
    """

    def __init__(self, local: torch.Tensor, shape: Sequence[int], offset: Sequence[int]) -> None:
        if not isinstance(local, torch.Tensor):
            raise UsageError(f"Sharded takes a tensor, not {type(local).__name__}.")
        self.local = local
        self.shape = tuple(int(n) for n in shape)
        self.offset = tuple(int(n) for n in offset)
        box = Box(self.offset, tuple(local.shape))
        if not boxes.inside(box, self.shape) and (local.numel() or len(offset) != len(shape)):
            raise UsageError(
                f"A shard of shape {box.size} at offset {self.offset} does not lie inside a tensor "
                f"of shape {self.shape}. Give one offset for each dimension."
            )

    def __repr__(self) -> str:
        return f"Sharded({tuple(self.local.shape)} at {self.offset} of {self.shape})"


class Trainable:
    """Of a module, all but the frozen weights: what trains, the buffers and any other state.

    A frozen weight that changes after this is made, or after a resume, is saved too. A restore onto
    other frozen weights is a mismatch. It also restores from a checkpoint of the whole model, and
    then reads nothing else.

    Args:
        model: A module, wrapped or sharded in any way; or a `Stages` of modules.

    Raises:
        UsageError: `model` is something else.
    """

    def __init__(self, model: torch.nn.Module | Stages) -> None:
        parts = model.parts if isinstance(model, Stages) else (model,)
        if not isinstance(parts[0], torch.nn.Module):
            raise UsageError(f"Trainable takes a module, not {type(parts[0]).__name__}.")
        self._parts = parts
        self._kept: frozenset[str] = frozenset()
        for part in parts:
            frozen_changes.Baselines(part).begin()


def trainable_with(model: torch.nn.Module, kept: Iterable[str]) -> Trainable:
    """A `Trainable` that also saves the frozen weights with these plain names."""
    trainable = Trainable(model)
    trainable._kept = frozenset(kept)
    return trainable


def kept_by(value: Any) -> frozenset[str] | None:
    """The names of the frozen weights that a `Trainable` holds. None for any other value."""
    return value._kept if isinstance(value, Trainable) else None


class Stages:
    """Several pipeline stages of one model on this rank, saved as one.

    Args:
        *parts: The stages' modules, their optimizers, or their schedulers. Each stage must name
            its parameters as the whole model does.

    Raises:
        UsageError: There are no parts, or they are not all of one of those kinds.
    """

    def __init__(self, *parts: Any) -> None:
        schedulers = all(isinstance(getattr(p, "optimizer", None), Optimizer) for p in parts)
        kinds = (torch.nn.Module, Optimizer)
        if not parts or not (
            schedulers or any(all(isinstance(p, k) for p in parts) for k in kinds)
        ):
            raise UsageError(
                "Stages takes one or more modules, or optimizers, or schedulers. For what trains "
                "alone, write `Trainable(Stages(...))`."
            )
        self.parts = parts


def parts_of(value: Any) -> tuple[Any, ...]:
    """The parts of a `Stages` or a `Trainable`. Any other value is its own only part."""
    if isinstance(value, Trainable):
        return value._parts
    return value.parts if isinstance(value, Stages) else (value,)
