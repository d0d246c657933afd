"""Geometry of boxes: pure functions."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from shardkeep.common.schema import Box, Shape

MAX_CUT_DIMENSIONS = 8


def whole(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def inside(box: Box, shape: Shape) -> bool:
    return len(box.offset) == len(box.size) == len(shape) and all(
        o >= 0 and 0 <= s <= n - o for o, s, n in zip(*box, shape, strict=True)
    )


def intersect(a: Box, b: Box) -> Box | None:
    """The part that two boxes share, or None if that is empty."""
    offset = tuple(map(max, a.offset, b.offset))
    size = tuple(
        min(ao + an, bo + bn) - o for ao, an, bo, bn, o in zip(*a, *b, offset, strict=True)
    )
    return Box(offset, size) if all(n > 0 for n in size) else None


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The index that takes `box` out of the whole tensor, or out of one that holds `within`."""
    origin = within.offset if within else (0,) * len(box.offset)
    return tuple(slice(o - w, o - w + n) for o, n, w in zip(*box, origin, strict=True))


def row_major_strides(size: Shape) -> Shape:
    return tuple(math.prod(size[d + 1 :]) for d in range(len(size)))


def order_of(shape: Shape, strides: Shape) -> Shape:
    """The dimensions from the outermost in memory. It is empty if they lie in the usual order."""
    real = [stride for n, stride in zip(shape, strides, strict=True) if n > 1]
    if 0 in shape or 0 in real or real == sorted(real, reverse=True):
        return ()
    return tuple(sorted(range(len(shape)), key=lambda d: (-strides[d], shape[d] == 1)))


def strides_in(order: Shape, size: Shape) -> Shape:
    """The strides of a tensor without gaps, whose dimensions lie in that order."""
    order = order or tuple(range(len(size)))
    strides = row_major_strides(tuple(size[d] or 1 for d in order))
    return tuple(strides[order.index(d)] for d in range(len(size)))


def run_start(box: Box, within: Box) -> int | None:
    """Where `box` begins among the row-major elements of `within`; None unless it is one run."""
    spanned = next((d for d, n in enumerate(box.size) if n != 1), len(box.size))
    if box.size[spanned + 1 :] != within.size[spanned + 1 :]:
        return None
    steps = zip(box.offset, within.offset, row_major_strides(within.size), strict=True)
    return sum((at - origin) * stride for at, origin, stride in steps)


def tiles(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether the boxes cover every element of `shape` exactly once.

    Differencing a box's indicator function along each dimension leaves +1 or -1 at its corners
    and nothing else. Differencing loses no information, so the boxes add up to the whole if and
    only if their signed corners do. This takes time linear in the number of boxes.
    """
    if not all(inside(box, shape) for box in boxes):
        return False
    boxes = [box for box in boxes if 0 not in box.size]
    if 0 in shape:
        return True
    cut = [d for d, n in enumerate(shape) if any(box.size[d] != n for box in boxes)]
    if len(cut) > MAX_CUT_DIMENSIONS:
        return False
    signs = [math.prod(s) for s in itertools.product((1, -1), repeat=len(cut))]
    corners: Counter[Shape] = Counter()
    for weight, (offset, size) in [(-1, whole(shape)), *((1, box) for box in boxes)]:
        ends = [(offset[d], offset[d] + size[d]) for d in cut]
        for sign, corner in zip(signs, itertools.product(*ends), strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())


def split(box: Box, count: int) -> list[Box]:
    """Cut a box into at most `count` nearly equal ones, along the first dimension that allows."""
    if count == 1 or not box.size:
        return [box]
    longest = box.size.index(max(box.size))
    d = next((d for d, n in enumerate(box.size) if n % count == 0 or n >= 16 * count), longest)
    edges = [box.size[d] * i // count for i in range(count + 1)]
    return [
        Box(
            (*box.offset[:d], box.offset[d] + start, *box.offset[d + 1 :]),
            (*box.size[:d], stop - start, *box.size[d + 1 :]),
        )
        for start, stop in itertools.pairwise(edges)
        if stop > start
    ]


def flat_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that hold elements `start` to `stop` of the flattened tensor, in that order."""
    if not shape and start < stop:
        yield whole(shape)
        return
    strides = row_major_strides(shape)
    while start < stop:
        d = next(d for d, n in enumerate(strides) if start % n == 0 and n <= stop - start)
        offset = tuple(start // n % extent for n, extent in zip(strides, shape, strict=True))
        count = min((stop - start) // strides[d], shape[d] - offset[d])
        yield Box(offset, (1,) * d + (count, *shape[d + 1 :]))
        start += count * strides[d]
