"""Norms and differences of tensors that arrive in chunks. The arithmetic is in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkeep.formats import trees
from shardkeep.formats.safetensors.header import PACKED

_DOT_ELEMENTS = 8192
"""For a longer `dot`, BLAS starts threads, which would compete with those that read."""
_SAFE_SQUARES = (1e-200, 1e200)
"""A sum of squares within these bounds has lost nothing to underflow or overflow."""


def can_measure(tensor: trees.AnyTensor) -> bool:
    """torch cannot convert packed pairs of float4 values."""
    return trees.dtype_name(tensor) != PACKED


def widened(chunk: torch.Tensor) -> NDArray[Any]:
    return chunk.to(torch.complex128 if chunk.is_complex() else torch.float64).numpy()


def _absolute_if_complex(values: NDArray[Any]) -> NDArray[Any]:
    return np.abs(values) if values.dtype.kind == "c" else values


@np.errstate(all="ignore")
def _norm(values: NDArray[Any]) -> float:
    """The 2-norm of the finite ones among real values."""
    parts = (values[at : at + _DOT_ELEMENTS] for at in range(0, len(values), _DOT_ELEMENTS))
    squares = sum(float(part.dot(part)) for part in parts)
    if _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1]:
        return math.sqrt(squares)
    if not values.any():
        return 0.0
    finite = values[np.isfinite(values)]
    largest = float(np.abs(finite).max(initial=0))
    return largest and largest * _norm(finite / largest)


def _largest(values: NDArray[Any]) -> float:
    """The largest absolute value, or NaN if there is one."""
    return abs(max(float(values.max(initial=0)), -float(values.min(initial=0))))


@dataclass
class Magnitude:
    """`norm` and `largest` are those of the finite values."""

    norm: float = 0.0
    largest: float = 0.0
    nans: int = 0
    infinities: int = 0

    def add(self, values: NDArray[Any], counted: NDArray[np.bool_] | bool = True) -> None:
        """A NaN or an infinity counts only where `counted` is true."""
        real = _absolute_if_complex(values)
        if not math.isfinite(largest := _largest(real)):
            is_nan, is_finite = np.isnan(values), np.isfinite(values)
            self.nans += int((is_nan & counted).sum())
            self.infinities += int((~is_finite & ~is_nan & counted).sum())
            largest = _largest(real := real[is_finite])
        self.norm, self.largest = math.hypot(self.norm, _norm(real)), max(self.largest, largest)


@dataclass
class Change:
    """From one tensor to another. Equal dtypes compare by bits, and others by value."""

    differing: int = 0
    _gaps: Magnitude = field(default_factory=Magnitude)
    _first_norm: float = 0.0

    @property
    def largest(self) -> float:
        if self._gaps.nans:
            return math.nan
        if self._gaps.infinities:
            return math.inf
        return self._gaps.largest

    @property
    def relative(self) -> float:
        """The norm of the difference, over that of the first tensor."""
        if not 0 < self.largest < math.inf:
            return self.largest
        return self._gaps.norm / self._first_norm if self._first_norm else math.inf

    def add(self, first: torch.Tensor, second: torch.Tensor) -> None:
        unequal = _unequal_bits(first, second) if first.dtype == second.dtype else None
        if not (can_measure(first) and can_measure(second)):
            count = len(first) if unequal is None else int(unequal.sum())
            self.differing, self._gaps.nans = self.differing + count, self._gaps.nans + count
            return
        old = widened(first)
        self._first_norm = math.hypot(self._first_norm, _norm(_absolute_if_complex(old)))
        if unequal is not None and not unequal.any():
            return
        new = widened(second)
        if unequal is None:
            unequal = (old != new) & ~(np.isnan(old) & np.isnan(new))
        self.differing += int(np.count_nonzero(unequal))
        with np.errstate(all="ignore"):
            self._gaps.add(new - old, unequal)  # Two equal NaNs or infinities have a gap of NaN.


def _unequal_bits(first: torch.Tensor, second: torch.Tensor) -> NDArray[np.bool_]:
    word = f"u{min(first.itemsize, 8)}"
    old, new = (it.view(torch.uint8).numpy().view(word) for it in (first, second))
    unequal: NDArray[np.bool_] = old != new
    return unequal if first.itemsize <= 8 else unequal[::2] | unequal[1::2]
