"""Other tools' checkpoints as the source of a restore."""

import argparse
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import shardkeep
from harness import needs
from shardkeep import CheckpointNotFoundError, UnsupportedStateError
from shardkeep.offline import sharded_folder
from tests.formats.samples import assert_same
from tests.support import reads


def network(seed, sharded_over=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 2))
    if sharded_over:
        fully_shard(model, mesh=init_device_mesh("cpu", (sharded_over,)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))


def train(model, optimizer):
    model(torch.linspace(-1, 1, 7)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: model])
def test_a_run_saved_by_torch_save_goes_on_exactly(tmp_path, legacy, wrap):
    model, optimizer = network(0)
    train(model, optimizer)
    saved = {"model": wrap(model).state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=not legacy)
    other, its_optimizer = network(1)
    state = {"model": other, "optimizer": its_optimizer, "epoch": 0}
    shardkeep.restore(tmp_path / "a.pt", state)
    train(model, optimizer)
    train(other, its_optimizer)
    assert state["epoch"] == 3
    assert_same(other.state_dict(), model.state_dict())


def test_entries_beside_an_unreadable_object_can_be_used(tmp_path):
    model, other = network(0)[0], network(1)[0]
    torch.save({"model": model.state_dict(), "args": argparse.Namespace(f=len)}, tmp_path / "a.pt")
    shardkeep.verify(tmp_path / "a.pt")
    shardkeep.restore(tmp_path / "a.pt", {"model": other})
    assert_same(other.state_dict(), model.state_dict())
    assert_same(shardkeep.load(tmp_path / "a.pt", only="model"), model.state_dict())
    with pytest.raises(UnsupportedStateError, match=r"args/f \(builtins.len\)"):
        shardkeep.load(tmp_path / "a.pt")


def test_a_file_that_holds_no_dict_loads_and_an_ordinary_folder_is_nothing(tmp_path):
    torch.save([torch.ones(2)], tmp_path / "a.pt")
    assert_same(shardkeep.load(tmp_path / "a.pt"), [torch.ones(2)])
    with pytest.raises(CheckpointNotFoundError):
        shardkeep.load(tmp_path)


def test_a_dcp_run_on_two_ranks_moves_to_three_with_its_optimizer(tmp_path, ranks):
    def whole(model, optimizer):
        moments = [optimizer.state[p] for p in model.parameters()]
        return [
            [p.full_tensor().detach() for p in model.parameters()],
            [
                (m["step"], m["exp_avg"].full_tensor(), m["exp_avg_sq"].full_tensor())
                for m in moments
            ],
            optimizer.param_groups[0]["lr"],
        ]

    def before(rank):
        model, optimizer = network(0, 2)
        train(model, optimizer)
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path)
        return whole(model, optimizer)

    def after(rank):
        model, optimizer = network(1, 3)
        shardkeep.restore(tmp_path, {"model": model, "optimizer": optimizer})
        return whole(model, optimizer)

    want = ranks.run(2, before)[0]
    assert_same(ranks.run(3, after), [want] * 3)
    assert_same(list(shardkeep.load(tmp_path, only="model").values()), want[0])


@pytest.mark.slow
def test_distilgpt2_goes_from_the_hub_through_fsdp2_and_back(tmp_path, ranks, monkeypatch):
    transformers = needs.module("transformers")
    weights = needs.hub_file("distilbert/distilgpt2", "model.safetensors")
    config = needs.hub_file("distilbert/distilgpt2", "config.json")

    def work(rank):
        from transformers import GPT2Config, GPT2LMHeadModel

        with torch.device("meta"):
            model = GPT2LMHeadModel(GPT2Config.from_json_file(config))
        mesh = init_device_mesh("cpu", (3,))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
        model.to_empty(device="cpu")
        with pytest.MonkeyPatch.context() as patch:
            sizes = reads.counted(patch)
            # The hub's file still has the causal masks, which the model no longer keeps.
            with pytest.warns(shardkeep.CheckpointWarning, match="attn.bias"):
                restored = shardkeep.restore(weights, {"model": model}, strict=False)
        assert not restored.missing and not restored.mismatched
        shardkeep.save({"model": model}, tmp_path / "root")
        return sum(sizes)

    assert max(ranks.run(3, work)) < 0.35 * Path(weights).stat().st_size
    monkeypatch.setattr(sharded_folder, "FILE_BYTES", 100 << 20)
    want = transformers.GPT2LMHeadModel.from_pretrained(Path(weights).parent)
    for name in ("model.safetensors", ""):
        shardkeep.export(tmp_path / "root", f"{tmp_path}/out/{name}", only="model")
        shutil.copy(config, tmp_path / "out/config.json")
        got, report = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "out", output_loading_info=True
        )
        assert not any(report.values())
        assert got.lm_head.weight is got.transformer.wte.weight
        assert_same(got.state_dict(), want.state_dict())
        shutil.rmtree(tmp_path / "out")
    shutil.rmtree(tmp_path / "root")


@pytest.mark.parametrize("held", [[torch.ones(2)], [1, 2], torch.ones(2), 3])
def test_only_a_dict_can_be_restored_or_renamed(held, tmp_path):
    torch.save(held, path := tmp_path / "a.pt")
    assert_same(shardkeep.load(path), held)
    with pytest.raises(shardkeep.UsageError, match="holds no dict"):
        shardkeep.restore(path, {"x": None})
    with pytest.raises(shardkeep.UsageError, match="holds no dict"):
        shardkeep.load(path, rename={"0": "1"})
