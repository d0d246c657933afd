"""Shards of any geometry add up to the tensor, and can be cut again in any other way."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardkeep
from shardkeep import Sharded, StateMismatchError, UnsupportedStateError, UsageError
from shardkeep.common import boxes
from tests.support.layouts import mesh
from tests.support.same import assert_same
from tests.support.tilings import shapes, tilings


def ascending(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape) + 1


@settings(max_examples=25)
@given(data=st.data(), shape=shapes, sizes=st.tuples(st.integers(1, 4), st.integers(1, 4)))
def test_any_tiling_restores_into_any_other(data, shape, sizes, ranks, tmp_path_factory):
    path, whole = tmp_path_factory.mktemp("tiles"), ascending(*shape)

    def held(size):
        """Every box is on some rank, and may be on several."""
        tiling = data.draw(st.integers(1, size).flatmap(lambda count: tilings(shape, count)))
        spare = size - len(tiling)
        copies = data.draw(st.lists(st.sampled_from(tiling), min_size=spare, max_size=spare))
        return data.draw(st.permutations(tiling + copies))

    def save(rank, own):
        shard = Sharded(whole[boxes.slices(own[rank])], shape, own[rank].offset)
        shardkeep.save({"x": shard}, path)

    def restore(rank, own):
        local = torch.zeros(own[rank].size)
        shardkeep.restore(path, {"x": Sharded(local, shape, own[rank].offset)})
        assert_same(local, whole[boxes.slices(own[rank])])

    ranks.run(sizes[0], save, held(sizes[0]))
    ranks.run(sizes[1], restore, held(sizes[1]))
    assert_same(shardkeep.load(path)["x"], whole)


def test_2_and_5_rows_and_a_scalar_move_from_4_ranks_to_3(ranks, tmp_path):
    whole = {"two": ascending(2, 3), "five": ascending(5), "scalar": ascending()}

    def spread(size, factor):
        return {
            key: distribute_tensor(t * factor, mesh(size), [Shard(0) if t.ndim else Replicate()])
            for key, t in whole.items()
        }

    def restore(rank):
        state = spread(3, 0)
        shardkeep.restore(tmp_path, state)
        return {key: tensor.full_tensor() for key, tensor in state.items()}

    ranks.run(4, lambda rank: shardkeep.save(spread(4, 1), tmp_path))
    assert_same(ranks.run(3, restore), [whole] * 3)


def test_every_placement_on_a_2_by_2_mesh_is_saved_and_filled(ranks, tmp_path):
    choices = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
    whole = {i: ascending(5, 3) + i for i in range(len(choices))}

    def run(rank):
        def spread(factor, placements):
            pairs = zip(whole.items(), placements, strict=True)
            return {i: distribute_tensor(t * factor, mesh(2, 2), p) for (i, t), p in pairs}

        shardkeep.save(spread(1, choices), tmp_path)
        state = spread(0, choices[4:] + choices[:4])
        shardkeep.restore(tmp_path, state)
        assert_same({i: tensor.full_tensor() for i, tensor in state.items()}, whole)

    ranks.run(4, run)
    assert_same(shardkeep.load(tmp_path), whole)


def test_strided_and_several_box_shards_equal_the_unsharded_tensor(ranks, tmp_path):
    whole = {str(n): ascending(n) for n in (5, 6, 7)}
    can_flatten = torch.__version__ >= "2.13"

    def make(factor):
        inner = mesh(2, 2)["inner"]
        model = nn.Module()
        for key, tensor in whole.items():
            spread = distribute_tensor(tensor * factor, inner, [Shard(0)])
            model.register_parameter(key, nn.Parameter(spread))
        columns = distribute_tensor(ascending(3, 8) * factor, mesh(4), [Shard(1)])
        flat = (
            columns.flatten() if can_flatten else distribute_tensor(ascending(24) * factor, mesh(4))
        )
        return {"model": fully_shard(model, mesh=mesh(2, 2)["outer"]), "flat": flat}

    def run(rank):
        def local(state):
            return [t.to_local().detach() for t in (*state["model"].parameters(), state["flat"])]

        first, second = make(1), make(0)
        assert type(first["flat"].placements[0]).__name__ == "_StridedShard" or not can_flatten
        shardkeep.save(first, tmp_path)
        shardkeep.restore(tmp_path, second)
        assert_same(local(second), local(first))

    ranks.run(4, run)
    loaded = shardkeep.load(tmp_path)
    assert_same([dict(loaded["model"]), loaded["flat"]], [whole, ascending(24)])


def test_submeshes_that_hold_different_values_each_get_their_own_back(ranks, tmp_path):
    def run(rank):
        inner = mesh(2, 2)["inner"]
        saved, live = (
            distribute_tensor(t, inner, [Shard(0)])
            for t in (ascending(3) + rank // 2, ascending(3))
        )
        shardkeep.save({"expert": saved}, tmp_path)
        shardkeep.restore(tmp_path, {"expert": live})
        return live.full_tensor()[0].item()

    assert ranks.run(4, run) == [1, 1, 2, 2]


def test_partial_and_mislabelled_dtensors_are_refused_by_name(ranks, tmp_path):
    def run(rank):
        partial = DTensor.from_local(torch.ones(2), mesh(2), [Partial()])
        with pytest.raises(UnsupportedStateError, match=r"sum is a DTensor .* Partial"):
            shardkeep.save({"sum": partial}, tmp_path)
        uneven = DTensor.from_local(torch.ones(1 + rank), mesh(2), [Shard(0)])
        with pytest.raises(StateMismatchError, match="rows is a sharded float32 tensor of shape"):
            shardkeep.save({"rows": uneven}, tmp_path)

    ranks.run(2, run)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("offsets", [(0, 0), (0, 1)])
def test_shards_that_leave_a_gap_or_overlap_are_refused(offsets, ranks, tmp_path):
    def run(rank):
        with pytest.raises(StateMismatchError, match="The shards of x do not cover"):
            shardkeep.save({"x": Sharded(torch.ones(2), [3], [offsets[rank]])}, tmp_path)

    ranks.run(2, run)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("shape", "offset"), [([3], [2]), ([3], [-1]), ([3, 1], [0]), ([3], [])])
def test_a_shard_must_lie_inside_its_tensor(shape, offset):
    with pytest.raises(UsageError, match="does not lie inside"):
        Sharded(torch.ones(2), shape, offset)


def test_a_sharded_tensor_as_fsdp1_gives_them_is_saved_and_filled(ranks, tmp_path):
    from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

    def make(rank, factor):
        rows = ascending(4, 3)[2 * rank : 2 * rank + 2] * factor
        shard = Shard.from_tensor_and_offsets(rows, [2 * rank, 0], rank)
        return rows, {"x": init_from_local_shards([shard], 4, 3)}

    def run(rank):
        (wanted, saved), (rows, live) = make(rank, 1), make(rank, 0)
        shardkeep.save(saved, tmp_path)
        shardkeep.restore(tmp_path, live)
        assert_same(rows, wanted)

    ranks.run(2, run)
    assert_same(shardkeep.load(tmp_path)["x"], ascending(4, 3))
