"""Hypothesis strategies for shapes, and for ways to cut them into boxes."""

from hypothesis import strategies as st

from shardkeep.common.schema import Box

shapes = st.lists(st.sampled_from([5, 3, 2, 7, 4, 6, 1, 0]), max_size=3).map(tuple)


def _with(values, d, value):
    return (*values[:d], value, *values[d + 1 :])


@st.composite
def tilings(draw, shape, count):
    """`count` boxes that cover the shape once, and may be empty; one if it has no dimensions."""
    found = [Box((0,) * len(shape), shape)]
    while shape and len(found) < count:
        offset, size = found.pop(draw(st.integers(0, len(found) - 1)))
        d = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(0, size[d]))
        found.append(Box(offset, _with(size, d, cut)))
        found.append(Box(_with(offset, d, offset[d] + cut), _with(size, d, size[d] - cut)))
    return found
