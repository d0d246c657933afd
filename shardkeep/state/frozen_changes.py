"""Notices that a frozen parameter has changed since the run began, so that a `Trainable` saves it.

A teacher that follows its student is one, and so is a layer that was trained and then frozen. A
`Trainable` may be made anew for each save, so what is known belongs to the model.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardkeep.common import torch_private
from shardkeep.state import sampling

_SAMPLED_ELEMENTS = 256


@dataclass
class Baseline:
    """A parameter's local tensor as it was when the run began."""

    layout: Hashable
    content: tuple[int, int]
    """Its version counter, and a checksum of a sample for the changes that get past that."""
    is_saved: bool = False
    """Whether a checkpoint counts on this baseline."""
    has_changed: bool = False
    fingerprints: dict[Hashable, Any] = field(default_factory=dict)
    """A cache for `frozen_base`, which holds while the parameter has not changed."""


_by_module: WeakKeyDictionary[torch.nn.Module, dict[str, Baseline]] = WeakKeyDictionary()
"""By a parameter's module and name. A weak reference to the parameter itself would break the
`swap_tensors` by which torch moves a DTensor."""


def is_in_use() -> bool:
    return len(_by_module) > 0


class Baselines:
    """The baselines of the parameters that a model has now."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters: list[torch.Tensor] = []
        self._slots: dict[int, tuple[dict[str, Baseline], str]] = {}
        for module in model.modules():
            for name, parameter in torch_private.own_parameters(module).items():
                if parameter is not None and id(parameter) not in self._slots:
                    self._parameters.append(parameter)
                    self._slots[id(parameter)] = _by_module.setdefault(module, {}), name

    def of(self, parameter: torch.Tensor) -> Baseline | None:
        known, name = self._slots.get(id(parameter), ({}, ""))
        return known.get(name)

    def _set(self, parameter: torch.Tensor, baseline: Baseline) -> None:
        known, name = self._slots.get(id(parameter), ({}, ""))
        known[name] = baseline

    def reset(self, parameters: Iterable[torch.Tensor]) -> None:
        """Take the present values as those of the base."""
        for parameter, baseline in _measured(parameters):
            self._set(parameter, baseline)

    def begin(self) -> None:
        """`reset` the parameters that have no baseline."""
        self.reset(it for it in self._parameters if self.of(it) is None)

    def begin_again(self) -> None:
        """At a resume: the base may have been loaded since the baselines were taken."""
        self.reset(it for it in self._parameters if not ((old := self.of(it)) and old.is_saved))

    def mark_changed(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self._set(parameter, Baseline(None, (0, 0), is_saved=True, has_changed=True))

    def has_changed(self, parameter: torch.Tensor) -> bool:
        """Whether a change has been noticed. This does not look for one."""
        return bool((baseline := self.of(parameter)) and baseline.has_changed)

    def find_changes(self, frozen: Iterable[torch.Tensor]) -> set[int]:
        """At a save: mark the parameters that differ from their baselines, and return their `id`s.

        One that has been cast, moved or sharded cannot be compared, and gets a new baseline.
        """
        changed = []
        for parameter, now in _measured(it for it in frozen if not self.has_changed(it)):
            before = self.of(parameter)
            if before is None or before.layout != now.layout:
                self._set(parameter, before := now)
            before.is_saved = True
            if before.content != now.content:
                changed.append(parameter)
        self.mark_changed(changed)
        return set(map(id, changed))


def _local(parameter: Any) -> Any:
    return (
        torch_private.local_tensor(parameter) if torch_private.is_dtensor(parameter) else parameter
    )


def _measured(parameters: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, Baseline]]:
    """Quantized weights are left out, because their libraries repack them without changing them."""
    dense = [
        it for it in parameters if sampling.can_sample(_local(it)) and it.dtype.is_floating_point
    ]
    tensors = list(map(_local, dense))
    found = zip(dense, tensors, sampling.checksums(tensors, _SAMPLED_ELEMENTS), strict=True)
    return [
        (it, Baseline((local.dtype, local.shape, local.device), (_version(it), checksum)))
        for it, local, checksum in found
    ]


def _version(parameter: torch.Tensor) -> int:
    return 0 if parameter.is_inference() else torch_private.version(parameter)
