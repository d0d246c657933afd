"""Tensors that declare their shards by one of DCP's protocols."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import shardkeep
from shardkeep import PerRank, UnsupportedStateError
from tests.support import layouts
from tests.support.same import assert_same

SHAPE = (2, 6)


def whole():
    return torch.arange(12.0).view(SHAPE)


def own_columns():
    """Dealt out in turn, so that no placement describes them."""
    return range(dist.get_rank(), SHAPE[1], dist.get_world_size())


def wrapped(values):
    pieces = [values[:, at : at + 1].clone() for at in own_columns()]
    local = LocalShardsWrapper(pieces, [(0, at) for at in own_columns()])
    mesh = layouts.mesh(dist.get_world_size())
    return DTensor.from_local(local, mesh, [Shard(1)], shape=SHAPE, stride=(6, 1)), pieces


def annotate(local):
    """The local tensor has this rank's columns, after one of padding."""
    local.global_shape, local.global_offsets = SHAPE, tuple((0, at) for at in own_columns())
    local.local_offsets = tuple((0, 1 + n) for n in range(len(own_columns())))
    local.local_sizes = ((2, 1),) * len(own_columns())
    return local


def padded(values):
    return torch.cat([torch.zeros(2, 1), values[:, own_columns()]], 1)


def annotated(values):
    local = annotate(padded(values))
    return local, local[:, 1:].split(1, 1)


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


@pytest.mark.parametrize("saved", [wrapped, annotated])
@pytest.mark.parametrize("live", [wrapped, annotated])
def test_declared_shards_are_saved_whole_and_resharded(saved, live, ranks, tmp_path):
    def save(rank):
        shardkeep.save({"t": saved(whole())[0], "held": Holder(saved(whole())[0])}, tmp_path)

    def restore(rank):
        (tensor, pieces), (held, held_pieces) = (live(torch.zeros(SHAPE)) for _ in range(2))
        shardkeep.restore(tmp_path, {"t": tensor, "held": (holder := Holder(held))})
        assert holder.tensor is held
        assert_same([torch.cat(it, 1) for it in (pieces, held_pieces)], [whole()[:, rank::3]] * 2)

    ranks.run(2, save)
    assert_same(shardkeep.load(tmp_path, only="t"), whole())
    ranks.run(3, restore)


@pytest.mark.host
def test_wrapped_shards_restore_what_dcp_saved_of_them(ranks, tmp_path):
    def restore(rank):
        tensor, pieces = wrapped(torch.zeros(SHAPE))
        shardkeep.restore(tmp_path, {"t": tensor})
        assert_same(torch.cat(pieces, 1), whole()[:, rank::3])

    ranks.run(2, lambda _: dcp.save({"t": wrapped(whole())[0]}, checkpoint_id=tmp_path) and None)
    ranks.run(3, restore)


def test_an_annotated_parameter_trains_on_at_another_world_size(ranks, tmp_path):
    def job(parameter):
        model = nn.ParameterDict({"weight": parameter})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), foreach=False)}

    def train(state, steps):
        for _ in range(steps):
            state["model"].weight.square().sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        return state

    def save(rank):
        shardkeep.save(train(job(annotate(nn.Parameter(padded(whole())))), 2), tmp_path)

    def resume(rank):
        shardkeep.restore(tmp_path, state := job(annotate(nn.Parameter(padded(-whole())))))
        return train(state, 3)["model"].weight.detach()[:, 1:].clone()

    ranks.run(2, save)
    wanted = train(job(nn.Parameter(whole())), 5)["model"].weight.detach().cpu()
    torch.testing.assert_close(ranks.run(3, resume), [wanted[:, rank::3] for rank in range(3)])


def test_rows_that_merge_leading_dimensions_and_shards_that_do_not_fit(tmp_path):
    rows = torch.arange(12.0).view(6, 2)
    rows.global_shape, rows.local_sizes = (2, 3, 2), ((1, 3, 2),) * 2
    rows.global_offsets, rows.local_offsets = ((1, 0, 0), (0, 0, 0)), ((0, 0), (3, 0))
    shardkeep.save({"t": rows}, tmp_path / "a")
    assert_same(shardkeep.load(tmp_path / "a", only="t"), rows.view(2, 3, 2).flip(0))
    with pytest.raises(UnsupportedStateError, match="Leave out the PerRank"):
        shardkeep.save({"t": PerRank(rows)}, tmp_path / "b")
    rows.local_offsets = ((0, 0), (4, 0))
    with pytest.raises(UnsupportedStateError, match=r"t is a tensor of shape .* declares a shard"):
        shardkeep.save({"t": rows}, tmp_path / "b")
