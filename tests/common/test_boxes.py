"""Box geometry, against counting the elements one by one."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkeep.common import boxes
from shardkeep.common.schema import Box
from tests.support.tilings import shapes, tilings

QUICK = settings(max_examples=150)


def coverage(found, shape):
    counts = np.zeros(shape, dtype=int)
    for offset, size in found:
        for index in np.ndindex(size):
            counts[tuple(map(sum, zip(offset, index, strict=True)))] += 1
    return counts


def boxes_in(shape):
    return tilings(shape, 6).flatmap(st.sampled_from)


@QUICK
@given(st.data(), shapes)
def test_boxes_tile_exactly_when_each_element_is_in_one(data, shape):
    found = data.draw(tilings(shape, 7))
    assert boxes.tiles(found, shape)
    dropped = data.draw(st.integers(0, 2))
    found = found[dropped:] + data.draw(st.lists(boxes_in(shape), max_size=2))
    assert boxes.tiles(found, shape) == (coverage(found, shape) == 1).all()


def test_a_pinwheel_tiles_and_boxes_outside_the_shape_do_not():
    corners = [((0, 0), (1, 2)), ((0, 2), (2, 1)), ((2, 1), (1, 2)), ((1, 0), (2, 1))]
    assert boxes.tiles([Box(*box) for box in [*corners, ((1, 1), (1, 1))]], (3, 3))
    assert not boxes.tiles([Box((1,), (3,))], (3,))
    assert not boxes.tiles([Box((0,), (3,))], (3, 1))


@QUICK
@given(st.data(), shapes)
def test_an_intersection_holds_the_elements_of_both(data, shape):
    a, b = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    both, common = coverage([a, b], shape) == 2, boxes.intersect(a, b)
    assert (common is not None) == both.any()
    if common:
        numbers = np.arange(math.prod(shape)).reshape(shape)
        taken = np.asarray(numbers[boxes.slices(a)])[boxes.slices(common, a)]
        assert taken.ravel().tolist() == numbers[both].tolist()


@QUICK
@given(st.data(), shapes, st.integers(1, 9))
def test_a_split_covers_the_box_in_no_more_parts_than_asked(data, shape, count):
    box = data.draw(boxes_in(shape))
    parts = boxes.split(box, count)
    assert len(parts) <= count
    assert (coverage(parts, shape) == coverage([box], shape)).all()


@QUICK
@given(st.data(), shapes)
def test_a_flat_range_lists_its_elements_in_order(data, shape):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    start, stop = sorted(data.draw(st.integers(0, numbers.size)) for _ in range(2))
    found = list(boxes.flat_range(shape, start, stop))
    listed = [n for box in found for n in numbers[boxes.slices(box)].ravel().tolist()]
    assert listed == list(range(start, stop))
    assert len(found) <= max(1, 2 * len(shape) - 1)


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, st.integers(1, 3)), max_size=4))
def test_a_box_is_one_run_exactly_if_its_elements_follow_one_another(sides):
    within = Box((5,) * len(sides), tuple(map(sum, sides)))
    box = Box(tuple(5 + before for before, _, _ in sides), tuple(n for _, _, n in sides))
    inside = np.arange(within.volume).reshape(within.size)[boxes.slices(box, within)].ravel()
    is_run = inside[-1] - inside[0] == len(inside) - 1
    assert boxes.run_start(box, within) == (inside[0] if is_run else None)
