import struct
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkeep import StateMismatchError, UsageError
from shardkeep.common import records
from shardkeep.common.schema import (
    CONTAINER,
    DIFFERS,
    PER_RANK,
    SHARDED,
    TENSOR,
    VALUE,
    Box,
    Entry,
    order_flags,
)
from shardkeep.coordinator import plan
from shardkeep.coordinator.planner import Digests, Planner, SaveRequest, StateDescription
from shardkeep.coordinator.replicas import Groups

ROOT = Entry(-1, "", CONTAINER, "dict")


def holding(pieces, structure=0, ties=(), is_declared=True):
    """`pieces` has, for each tensor, its boxes on this rank or None if it is whole."""
    distinct = list(dict.fromkeys(piece for piece in pieces if piece is not None))
    numbers = [-1] + [-1 if piece is None else distinct.index(piece) for piece in pieces]
    packed = struct.pack(f"<{len(numbers)}i", *numbers)
    return plan.RankState(structure, [(piece, is_declared) for piece in distinct], packed, ties)


def tensors(shapes, flags=0):
    return [ROOT] + [Entry(0, f"t{i}", TENSOR, "float32", s, flags) for i, s in enumerate(shapes)]


def rows(shape, index, count):
    size = -(-shape[0] // count)
    start, stop = min(shape[0], size * index), min(shape[0], size * (index + 1))
    return (Box((start, 0), (stop - start, shape[1])),) if stop > start else ()


def hybrid(shapes, shards, replicas):
    ranks = range(shards * replicas)
    held = [holding([rows(shape, rank % shards, shards) for shape in shapes]) for rank in ranks]
    return plan.assign_writers(plan.merge([tensors(shapes, SHARDED)], held), frozenset())


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 200)), min_size=1, max_size=5),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_every_element_is_written_once_by_a_rank_that_holds_it(shapes, shards, replicas):
    manifest = hybrid(shapes, shards, replicas)
    counts = [np.zeros(shape, int) for shape in shapes]
    ids = np.arange(len(shapes) + 1)
    layouts = plan.placement(manifest, ids).layouts
    for rank, own in enumerate(plan.boxes_by_rank(manifest)):
        for local, _, boxes in plan.write_items(tensors(shapes, SHARDED), ids, layouts, own):
            ((first, _), (height, _)) = rows(shapes[local - 1], rank % shards, shards)[0]
            for (row, column), (down, across) in boxes:
                assert first <= row <= row + down <= first + height
                counts[local - 1][row : row + down, column : column + across] += 1
    assert all((count == 1).all() for count in counts)


@pytest.mark.parametrize("size", [2, 3, 4, 7])
@pytest.mark.parametrize(
    "shapes",
    [[(50_000, 768)], [(512, 512)] * 9, [(3, 1_000_003)], [(50_000, 768)] + [(768, 768)] * 40],
)
def test_replicated_bytes_are_spread_evenly(shapes, size):
    merged = plan.merge([tensors(shapes)], [holding([None] * len(shapes))] * size)
    manifest, shares = plan.assign_writers(merged, frozenset()), Counter()
    for node in manifest.entries[1:]:
        for rank, box in manifest.layouts[node.layout]:
            shares[rank] += box.volume
    assert sum(shares.values()) == sum(a * b for a, b in shapes)
    assert len(shares) == size
    assert max(shares.values()) <= 1.1 * min(shares.values())


def test_the_manifest_grows_with_tensors_plus_ranks_not_their_product():
    def size(count, ranks):
        return len(records.encode_manifest(hybrid([(4096, 64)] * count, ranks, 1)))

    assert size(400, 256) < size(400, 2) + size(2, 256) + 1000


@pytest.mark.parametrize("second", [Box((3, 0), (1, 2)), Box((1, 0), (3, 2))])
def test_a_gap_or_an_overlap_is_refused_by_name(second):
    held = [holding([(Box((0, 0), (2, 2)),)]), holding([(second,)])]
    with pytest.raises(StateMismatchError, match=r"t0 do not cover its shape \(4, 2\)"):
        plan.merge([tensors([(4, 2)], SHARDED)], held)


def test_a_path_that_is_of_another_kind_on_another_rank_is_refused():
    structures = [tensors([(2,)]), [ROOT, Entry(0, "t0", VALUE, "scalar")]]
    with pytest.raises(StateMismatchError, match="t0 is a tensor on rank 0 but a plain value on"):
        plan.merge(structures, [holding([None], 0), holding([None], 1)])


def test_only_ranks_with_the_same_piece_are_compared():
    held = [holding([rows((4, 2), rank % 2, 2)] * 2, is_declared=False) for rank in range(4)]
    merged = plan.merge([tensors([(4, 2)] * 2, SHARDED)], held)
    (grouping,) = (groups := Groups(merged, singles=[1, 2])).groupings()
    differ = groups.differing([*map(grouping.digests, [(1, 5), (2, 6), (1, 5), (2, 7)])])
    first, second = plan.assign_writers(merged, differ).entries[1:]
    assert (first.flags & DIFFERS, second.flags & DIFFERS) == (0, DIFFERS)


def test_what_one_rank_alone_holds_needs_no_fingerprint():
    structures = [tensors([(2,), (2,)]), tensors([(2,)])]
    merged = plan.merge(structures, [holding([None, None], 0), holding([None], 1)])
    assert [it.compared.tolist() for it in Groups(merged).groupings()] == [[1], [1]]


@pytest.mark.parametrize(("second_rank", "tie"), [(((2, 1),), 1), ((), -1)])
def test_a_tie_stands_only_if_every_holder_sees_it(second_rank, tie):
    held = [holding([None, None], ties=((2, 1),)), holding([None, None], ties=second_rank)]
    assert plan.merge([tensors([(2,), (2,)])], held).entries[2].tie == tie


def requests(step, fingerprints, size=3):
    return [SaveRequest(step, Digests(b"entries", b"shards"), fingerprints)] * size


@settings(max_examples=30)
@given(st.lists(st.sets(st.integers(0, 199), max_size=3), min_size=1, max_size=4), st.booleans())
def test_just_the_leaves_that_differ_are_found_from_few_digests(saves, is_swapped):
    planner, held = Planner(), holding([None] * 200)[1:]
    assert planner.check_requests(requests(1, None)) == [0]
    structure = records.pack(tensors([(2,)] * 200))
    grouping, _ = planner.describe([StateDescription(it, held) for it in (structure, None, None)])[
        0
    ]
    last = None
    for changed in saves:
        prints = [list(range(200)) for _ in range(3)]
        leaves = sorted(changed)
        trades = is_swapped and len(leaves) > 1
        for leaf, other in zip(leaves, leaves[1:] + leaves[:1], strict=True):
            prints[2][leaf] = other if trades else 1000
        assert len(grouping.digests(prints[0])) <= 8 * 7
        while answers := planner.compare([*map(grouping.digests, prints)]):
            grouping, placement = answers[0]
            if placement:
                break
        assert (answers is None) == (changed == last)
        entries = records.decode_manifest(planner.manifest, "", 3).entries[1:]
        assert {leaf for leaf, it in enumerate(entries) if it.flags & DIFFERS} == changed
        assert planner.check_requests(requests(2, b"")) == []
        last = changed


def test_replicas_whose_leaves_come_in_another_order_are_equal():
    one, (root, *others) = tensors([(2,)] * 3), tensors([(2,)] * 3)
    held = [holding([None] * 3, structure) for structure in (0, 1)]
    first, second = (groups := Groups(plan.merge([one, [root, *others[::-1]]], held))).groupings()
    assert not groups.differing([first.digests([5, 6, 7]), second.digests([7, 6, 5])])
    assert groups.differing([first.digests([5, 6, 7]), second.digests([5, 6, 7])])


def test_ranks_that_save_different_steps_are_refused():
    with pytest.raises(UsageError, match="rank 0 passed 4 and rank 2 passed 5"):
        Planner().check_requests(requests(4, b"", 2) + requests(5, b"", 1))


@given(
    st.lists(st.tuples(st.integers(0, 90), st.integers(1, 90)), max_size=8),
    st.sampled_from([0, PER_RANK | DIFFERS, order_flags((1, 0))]),
    st.integers(2, 5),
)
@settings(max_examples=40)
def test_ranks_with_one_structure_get_the_plan_that_merging_their_trees_gives(shapes, flags, size):
    def manifest(structures):
        held = [holding([None] * len(shapes), rank % structures) for rank in range(size)]
        merged = plan.merge([tensors(shapes, flags)] * structures, held)
        return plan.assign_writers(merged, frozenset())

    assert manifest(1) == manifest(size)
