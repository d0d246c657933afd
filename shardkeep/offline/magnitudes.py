"""Norms and differences of tensors that arrive in chunks. The arithmetic is in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkeep.formats import trees
from shardkeep.formats.safetensors.header import PACKED

_LONG_INTEGERS = (torch.int64, torch.uint64)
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
def _squares(values: NDArray[Any]) -> Decimal:
    """The sum of the finite real values' squares, which may be beyond the range of a float."""
    parts = (values[at : at + _DOT_ELEMENTS] for at in range(0, len(values), _DOT_ELEMENTS))
    squares = sum(float(part.dot(part)) for part in parts)
    if _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1]:
        return Decimal(squares)
    if not values.any():
        return Decimal(0)
    finite = values[np.isfinite(values)]
    largest = float(np.abs(finite).max(initial=0))
    return Decimal(largest) ** 2 * _squares(finite / largest) if largest else Decimal(0)


def _largest(values: NDArray[Any]) -> float:
    """The largest absolute value, or NaN if there is one."""
    return abs(max(float(values.max(initial=0)), -float(values.min(initial=0))))


@dataclass
class Magnitude:
    """`squares` and `largest` are those of the finite values."""

    squares: Decimal = Decimal(0)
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
        self.squares += _squares(real)
        self.largest = max(self.largest, largest)


@dataclass
class Change:
    """From one tensor to another. Equal dtypes compare by bits, and others by value."""

    differing: int = 0
    _gaps: Magnitude = field(default_factory=Magnitude)
    _first_squares: Decimal = Decimal(0)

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
        if not self._first_squares:
            return math.inf
        return float((self._gaps.squares / self._first_squares).sqrt())

    def add(self, first: torch.Tensor, second: torch.Tensor) -> None:
        unequal = _unequal_bits(first, second) if first.dtype == second.dtype else None
        if not (can_measure(first) and can_measure(second)):
            count = len(first) if unequal is None else int(unequal.sum())
            self.differing, self._gaps.nans = self.differing + count, self._gaps.nans + count
            return
        old = widened(first)
        self._first_squares += _squares(_absolute_if_complex(old))
        if unequal is not None and not unequal.any():
            return
        new = widened(second)
        with np.errstate(all="ignore"):
            gaps = new - old  # Two equal NaNs or infinities have a gap of NaN.
        if first.dtype in _LONG_INTEGERS or second.dtype in _LONG_INTEGERS:
            gaps += _rounded_off(second, new) - _rounded_off(first, old)
        if unequal is None:
            unequal = ((old != new) | (abs(gaps) > 0)) & ~(np.isnan(old) & np.isnan(new))
        self.differing += int(np.count_nonzero(unequal))
        self._gaps.add(gaps, unequal)


def _rounded_off(chunk: torch.Tensor, wide: NDArray[Any]) -> NDArray[Any] | float:
    """What `widened` has lost of integers above 2**53. Each half of their bits fits a float64."""
    if chunk.dtype not in _LONG_INTEGERS:
        return 0.0
    high, low = np.divmod(chunk.numpy(), 1 << 32)
    lost: NDArray[Any] = (high * float(1 << 32) - wide) + low
    return lost


def _unequal_bits(first: torch.Tensor, second: torch.Tensor) -> NDArray[np.bool_]:
    word = f"u{min(first.itemsize, 8)}"
    old, new = (it.view(torch.uint8).numpy().view(word) for it in (first, second))
    unequal: NDArray[np.bool_] = old != new
    return unequal if first.itemsize <= 8 else unequal[::2] | unequal[1::2]
