"""View expressions: tensors derived from stored ones, of which any box can be read by itself.

An expression maps a box of its result to boxes of its operands, down to reads from a source.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Box, Fill, ReadItem, Shape

STEP_BYTES = 32 << 20
"""How many bytes are evaluated at a time, which bounds the scratch memory."""


@dataclass
class ReadPlan:
    """What it takes to fill some targets: the reads, and then the copies, in order."""

    reader: Reader
    reads: dict[Fill, list[ReadItem]] = field(default_factory=dict)
    """By the source that they are from."""
    copies: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


class ViewExpression(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> Shape: ...

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        """Plan to fill `target`, which has this dtype and the size of `box`, which is not empty."""


def _scratch(size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device=devices.HOST)


@dataclass(frozen=True)
class AsStored:
    dtype: torch.dtype
    shape: Shape
    stored: StoredTensor
    fill: Fill

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        plan.reads.setdefault(self.fill, []).append(ReadItem(self.stored.handle, box, target))


@dataclass(frozen=True)
class Converted:
    dtype: torch.dtype
    shape: Shape
    inner: ViewExpression

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        values = _scratch(box.size, self.inner.dtype)
        self.inner.add_to(box, values, plan)
        plan.copies.append((target, values))


@dataclass(frozen=True)
class Sliced:
    dtype: torch.dtype
    shape: Shape
    inner: ViewExpression
    dim: int
    start: int

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        self.inner.add_to(_moved(box, self.dim, self.start), target, plan)


def _moved(box: Box, dim: int, by: int) -> Box:
    return Box(tuple(at + by * (d == dim) for d, at in enumerate(box.offset)), box.size)


@dataclass(frozen=True)
class Permuted:
    dtype: torch.dtype
    shape: Shape
    inner: ViewExpression
    dims: Shape

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        inverse = [self.dims.index(d) for d in range(len(self.dims))]
        inner_box = Box(tuple(box.offset[d] for d in inverse), tuple(box.size[d] for d in inverse))
        self.inner.add_to(inner_box, target.permute(inverse), plan)


@dataclass(frozen=True)
class Concatenated:
    dtype: torch.dtype
    shape: Shape
    parts: tuple[ViewExpression, ...]
    dim: int

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        start = 0
        for part in self.parts:
            held = _moved(boxes.whole(part.shape), self.dim, start)
            if common := boxes.intersect(held, box):
                part.add_to(
                    _moved(common, self.dim, -start), target[boxes.slices(common, box)], plan
                )
            start += part.shape[self.dim]


@dataclass(frozen=True)
class Reshaped:
    """A box of this is in general no box of the inner tensor, so a covering box is read instead."""

    dtype: torch.dtype
    shape: Shape
    inner: ViewExpression

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        cover: list[tuple[int, int]] = []
        strides: list[int] = []
        skip, unit = 0, 1
        for ours, theirs in reversed(_groups(self.shape, self.inner.shape)):
            steps = boxes.row_major_strides(self.shape[ours])
            first = sum(map(operator.mul, box.offset[ours], steps))
            last = first + sum((n - 1) * it for n, it in zip(box.size[ours], steps, strict=True))
            ranges, start = _covering(self.inner.shape[theirs], first, last)
            cover[:0], strides[:0] = ranges, [step * unit for step in steps]
            skip += (first - start) * unit
            unit *= math.prod(length for _, length in ranges)
        inner_box = Box(tuple(at for at, _ in cover), tuple(length for _, length in cover))
        direct = None
        if inner_box.volume == box.volume:
            with contextlib.suppress(RuntimeError):  # The target's strides may not allow the view.
                direct = target.view(inner_box.size)
        values = _scratch(inner_box.size, self.dtype) if direct is None else direct
        self.inner.add_to(inner_box, values, plan)
        if direct is None:
            plan.copies.append((target, values.as_strided(box.size, strides, skip)))


@functools.lru_cache(maxsize=256)
def _groups(one: Shape, two: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold the same elements in both shapes."""
    products = [list(itertools.accumulate(shape, operator.mul)) for shape in (one, two)]
    common = sorted({1, *products[0]} & {1, *products[1]})
    ends = [(0, 0), *(tuple(bisect.bisect_right(it, n) for it in products) for n in common)]
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in itertools.pairwise(ends)]


def _covering(shape: Shape, first: int, last: int) -> tuple[list[tuple[int, int]], int]:
    """The smallest contiguous box that covers two flat positions, and its own first position.

    The box is given as an offset and a length for each dimension.
    """
    ranges, start, is_split = [], 0, False
    for extent, step in zip(shape, boxes.row_major_strides(shape), strict=True):
        low, high = (0, extent - 1) if is_split else (first // step % extent, last // step % extent)
        ranges.append((low, high - low + 1))
        start, is_split = start + low * step, is_split or low != high
    return ranges, start


@dataclass(frozen=True)
class PlusProduct:
    """`inner + scale * left @ right`, in at least float32. A box reads only its own part."""

    dtype: torch.dtype
    shape: Shape
    inner: ViewExpression
    left: ViewExpression
    right: ViewExpression
    scale: float

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        (row, column), (height, width), rank = box.offset, box.size, self.left.shape[1]
        wide = torch.promote_types(self.dtype, torch.float32)
        left = plan.reader.read(self.left, Box((row, 0), (height, rank))).to(wide)
        right = plan.reader.read(self.right, Box((0, column), (rank, width))).to(wide)
        total = (left @ right).mul_(self.scale).add_(plan.reader.read(self.inner, box))
        tensor_bytes.copy(target, total)


@dataclass(frozen=True, eq=False)
class Computed:
    """The result of any other operation, which can only be computed whole."""

    dtype: torch.dtype
    shape: Shape
    compute: Callable[[], torch.Tensor]

    def add_to(self, box: Box, target: torch.Tensor, plan: ReadPlan) -> None:
        tensor_bytes.copy(target, plan.reader.computed(self)[boxes.slices(box)])


def _steps(box: Box, dtype: torch.dtype, nbytes: int) -> Iterator[Box]:
    """Split a box into parts of at most `nbytes`, with offsets relative to the box."""
    count = max(1, nbytes // dtype.itemsize)
    if 0 < box.volume <= count:
        yield boxes.whole(box.size)
        return
    for start in range(0, box.volume, count):
        yield from boxes.flat_range(box.size, start, min(box.volume, start + count))


class Reader:
    """Evaluates expressions. Several threads may use it at once."""

    def __init__(self, step_bytes: int = STEP_BYTES) -> None:
        self._step_bytes = step_bytes
        self._computing = threading.RLock()
        self._last: dict[Computed, torch.Tensor] = {}

    def fill(self, reads: Iterable[ReadItem]) -> None:
        """A `Fill` whose handles are expressions."""
        plan, size = ReadPlan(self), 0
        for expression, box, target in reads:
            for part in _steps(box, expression.dtype, self._step_bytes):
                inner_box = Box(tuple(map(operator.add, box.offset, part.offset)), part.size)
                expression.add_to(inner_box, target[boxes.slices(part)], plan)
                if (size := size + part.volume * expression.dtype.itemsize) >= self._step_bytes:
                    self._finish(plan)
                    plan, size = ReadPlan(self), 0
        self._finish(plan)

    def _finish(self, plan: ReadPlan) -> None:
        for fill, reads in plan.reads.items():
            fill(reads)
        for target, values in plan.copies:
            tensor_bytes.copy(target, values)

    def read(self, expression: ViewExpression, box: Box | None = None) -> torch.Tensor:
        box = box or boxes.whole(expression.shape)
        values = _scratch(box.size, expression.dtype)
        self.fill([ReadItem(expression, box, values)])
        return values

    def computed(self, expression: Computed) -> torch.Tensor:
        """The last result is kept, because its boxes are asked for one after another."""
        with self._computing:
            if expression not in self._last:
                self._last = {}
                with torch.no_grad():
                    self._last = {expression: expression.compute()}
            return self._last[expression]

    def are_equal(self, one: ViewExpression, two: ViewExpression) -> bool:
        """Whether they have the same bits."""
        if one == two or (one.dtype, one.shape) != (two.dtype, two.shape):
            return one == two
        return all(
            torch.equal(*(tensor_bytes.as_bytes(self.read(it, box)) for it in (one, two)))
            for box in _steps(boxes.whole(one.shape), one.dtype, self._step_bytes)
        )
