"""Subclasses, `Trainable` and names, under real layouts."""

import collections
import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import shardkeep
from harness import needs
from harness.ranks import RankFailed
from shardkeep import CheckpointWarning, StateMismatchError, Trainable
from tests.parity.zoo import mlp
from tests.support.same import assert_same, by_key, warned


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def train(model, optimizer, width, steps=2):
    for step in range(steps):
        optimizer.zero_grad()
        inputs = torch.randn(16, width, generator=torch.Generator().manual_seed(step))
        model(inputs).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()


def local(tensor):
    """A rank's elements, through the subclass's own code."""
    mine = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    mine = getattr(mine, "_tensor", mine).detach()
    return mine.clone() if type(mine) is torch.Tensor else mine.dequantize()


def held(model, optimizer):
    moments = [optimizer.state[p][k] for p in model.parameters() for k in ("exp_avg", "exp_avg_sq")]
    return [local(it) for it in (*model.parameters(), *moments)]


def joined(by_rank):
    return [torch.cat(shards) for shards in zip(*by_rank, strict=True)]


def low_bit(kind, rows, seed, *, sharded=True):
    torch.manual_seed(seed)
    model = nn.Linear(128, rows, bias=False)
    model = shard(model) if sharded else model
    return model, getattr(needs.module("torchao.optim"), kind)(model.parameters())


@pytest.mark.slow
def test_low_bit_state_of_a_shard_that_is_sharded_by_hand_is_refused_with_a_remedy(tmp_path):
    model, optimizer = low_bit("AdamW8bit", 64, 1, sharded=False)
    train(model, optimizer, 128)
    state = {"weight": shardkeep.Sharded(model.weight, (64, 128), (0, 0)), "optimizer": optimizer}
    with pytest.raises(shardkeep.UnsupportedStateError, match=r"OptimState8bit.*fully_shard"):
        shardkeep.save(state, tmp_path)


def float8(seed, *, sharded=True):
    from tests.parity.libraries import float8_model

    torch.manual_seed(seed)
    model = shard(float8_model()) if sharded else float8_model()
    return model, torch.optim.AdamW(model.parameters())


BUILDS = {
    "8 bits": (functools.partial(low_bit, "AdamW8bit", 192), 128),
    "4 bits": (functools.partial(low_bit, "AdamW4bit", 192), 128),
    "float8 training": (float8, 32),
}


def saved_run(build, width, folder, tool="ours"):
    def save(rank):
        train(*(run := build(1)), width)
        if tool == "ours":
            shardkeep.save(dict(zip(("model", "optimizer"), run, strict=True)), folder)
        else:
            dcp.save(
                {"model": run[0].state_dict(), "optimizer": run[1].state_dict()},
                checkpoint_id=folder,
            )
        before = held(*run)
        train(*run, width)
        return before, held(*run)

    return save


def resumed_run(build, width, folder):
    def resume(rank):
        run = build(2)
        shardkeep.restore(folder, dict(zip(("model", "optimizer"), run, strict=True)))
        before = held(*run)
        train(*run, width)
        return before, held(*run)

    return resume


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["ours", "DCP"])
@pytest.mark.parametrize("name", BUILDS)
def test_sharded_subclasses_resume_in_any_layout_and_export(name, tool, ranks, tmp_path):
    build, width = BUILDS[name]
    saved = ranks.run(2, saved_run(build, width, tmp_path, tool))
    assert_same(ranks.run(2, resumed_run(build, width, tmp_path)), saved)

    whole = joined(before for before, _ in saved)
    if name != "float8 training":  # Its kernels need more rows than a third has.
        found = ranks.run(3, resumed_run(build, width, tmp_path))
        assert_same(joined(before for before, _ in found), whole)
    alone = functools.partial(build, sharded=False)
    assert_same(resumed_run(alone, width, tmp_path)(0)[0], whole)

    shardkeep.export(tmp_path, tmp_path / "a.pt")
    exported, (model, optimizer) = torch.load(tmp_path / "a.pt", weights_only=True), alone(3)
    model.load_state_dict(exported["model"])
    optimizer.load_state_dict(exported["optimizer"])
    assert_same(held(model, optimizer), whole)
    found = ranks.run(2, resumed_run(build, width, tmp_path / "a.pt"))
    assert_same(found, saved)


@pytest.mark.slow
def test_float8_training_moves_to_a_plain_model_and_back(ranks, tmp_path):
    def plain(seed):
        return (model := shard(mlp(32))), torch.optim.AdamW(model.parameters())

    saved = ranks.run(2, saved_run(float8, 32, tmp_path / "a"))
    found = ranks.run(3, resumed_run(plain, 32, tmp_path / "a"))
    assert_same(joined(it for it, _ in found), whole := joined(it for it, _ in saved))
    shardkeep.export(tmp_path / "a", tmp_path / "a.safetensors", only="model", dtype="bfloat16")
    weights = needs.module("safetensors.torch").load_file(tmp_path / "a.safetensors")
    assert_same(weights["0.weight"], whole[0].bfloat16())

    saved = ranks.run(3, saved_run(plain, 32, tmp_path / "b"))
    found = ranks.run(2, resumed_run(float8, 32, tmp_path / "b"))
    assert_same(joined(it for it, _ in found), joined(it for it, _ in saved))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "why"), [(68, "cannot slice"), (67, "not all of one")])
def test_blocks_that_cannot_be_cut_are_exact_in_their_layout_alone(rows, why, ranks, tmp_path):
    """With 67 rows, torchao gives one rank 8-bit state and the other plain state."""

    def refused(rank):
        model, optimizer = build(2)
        before = local(model.weight)
        with pytest.raises(StateMismatchError, match=f"exp_avg.*{why}.*Nothing was changed"):
            shardkeep.restore(tmp_path, {"model": model, "optimizer": optimizer})
        return torch.equal(local(model.weight), before) and not optimizer.state

    build = functools.partial(low_bit, "AdamW8bit", rows)
    saved = ranks.run(2, saved_run(build, 128, tmp_path))
    assert_same(ranks.run(2, resumed_run(build, 128, tmp_path)), saved)
    assert all(ranks.run(3, refused))
    assert_same(shardkeep.load(tmp_path, only="model/weight"), joined(it for it, _ in saved)[0])


def lora(seed, wrap):
    peft, transformers = needs.module("peft"), needs.module("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 99}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    )
    torch.manual_seed(seed)
    model = wrap(peft.get_peft_model(base, peft.LoraConfig(r=16)))
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, shard])
def test_a_lora_checkpoint_is_as_large_as_what_trains_and_resumes_elsewhere(wrap, ranks, tmp_path):
    def whole(model, optimizer):
        trained = [it for it in model.parameters() if it.requires_grad]
        tensors = [
            *trained,
            *(optimizer.state[p][k] for p in trained for k in ("exp_avg", "exp_avg_sq")),
        ]
        return [it.full_tensor().detach() if isinstance(it, DTensor) else it.data for it in tensors]

    def save(rank):
        model, optimizer = lora(1, wrap)
        model(input_ids=torch.arange(8)[None]).logits.square().mean().backward()
        optimizer.step()
        state = {"model": Trainable(model), "optimizer": optimizer}
        return shardkeep.save(state, tmp_path).nbytes, whole(model, optimizer)

    def resume(rank):
        model, optimizer = lora(2, shard)
        shardkeep.restore(tmp_path, {"model": Trainable(model), "optimizer": optimizer})
        return whole(model, optimizer)

    size, saved = ranks.run(2, save)[0]
    assert size <= 1.1 * sum(it.nbytes for it in saved)
    assert_same(ranks.run(3, resume)[0], saved)


@pytest.mark.parametrize("take", [lambda it: it, torch.Tensor.detach])
def test_parameters_taken_after_a_forward_pass_stand_for_the_sharded_ones(take, ranks, tmp_path):
    def job(rank):
        torch.manual_seed(0)
        old, new = shard(mlp()), shard(mlp())
        shardkeep.save({"model": old}, tmp_path)
        with torch.no_grad():
            new(torch.ones(8))
        taken = {name: take(it) for name, it in new.named_parameters()}
        assert not isinstance(taken["0.weight"], DTensor)
        shardkeep.restore(tmp_path, {"model": taken})
        with torch.no_grad():
            return [model(torch.ones(8)) for model in (old, new) for _ in range(2)]

    first, *others = ranks.run(2, job)[0]
    assert_same(others, [first] * 3)


class Layers:
    """An object that has a model's DTensors in its state, as torchtitan's wrapper does."""

    def __init__(self, model):
        self.model, self.given = model, None

    def state_dict(self):
        return get_model_state_dict(self.model)

    def load_state_dict(self, state):
        self.given = {key: type(it) for key, it in state.items()}
        set_model_state_dict(self.model, state)


@pytest.mark.parametrize("tool", ["ours", "DCP"])
def test_an_object_with_one_stage_is_handed_only_its_own_layers(tool, ranks, tmp_path):
    def layers(names):
        return nn.ModuleDict({name: nn.Linear(4, 4) for name in names})

    def job(rank):
        torch.manual_seed(0)
        whole = layers("ab")
        if tool == "ours":
            shardkeep.save({"model": whole}, tmp_path)
        else:
            dcp.save({"model": whole.state_dict()}, checkpoint_id=tmp_path)
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stages", "data"))["data"]
        stage = Layers(layers(name := "ab"[rank]))
        fully_shard(stage.model[name], mesh=mesh)
        shardkeep.restore(tmp_path, {"model": stage})
        assert_same(local(stage.model[name].weight), whole[name].weight.data)
        return stage.given

    assert ranks.run(2, job) == [{f"{it}.weight": DTensor, f"{it}.bias": DTensor} for it in "ab"]


class ByName:
    def __init__(self, model, optimizer, flat):
        self._pair = model, optimizer
        self._options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        return get_optimizer_state_dict(*self._pair, options=self._options)

    def load_state_dict(self, state):
        set_optimizer_state_dict(*self._pair, state, options=self._options)


def grouped(seed):
    torch.manual_seed(seed)
    model = shard(mlp())
    groups = [{"params": model[2].parameters(), "lr": seed / 10}, {"params": model[0].parameters()}]
    return model, torch.optim.AdamW(groups)


@pytest.mark.parametrize(
    ("writer", "saved_as", "restored_as"),
    [
        (dcp, "flat", "live"),
        (dcp, "flat", "flat"),
        (dcp, "flat", "nested"),
        (dcp, "nested", "flat"),
        (shardkeep, "live", "nested"),
        (shardkeep, "live", "flat"),
        (shardkeep, "flat", "live"),
    ],
)
def test_an_optimizer_moves_between_dcps_forms_and_ours(
    writer, saved_as, restored_as, ranks, tmp_path
):
    def state(model, optimizer, form):
        wrapped = optimizer if form == "live" else ByName(model, optimizer, form == "flat")
        return {"model": model, "optimizer": wrapped}

    def job(rank):
        old, new = grouped(1), grouped(2)
        train(*old, 8)
        if is_ours:
            shardkeep.save(state(*old, saved_as), tmp_path)
        else:  # torchtitan has the model's keys at the top.
            saved = old[0].state_dict() | {"optimizer": state(*old, saved_as)["optimizer"]}
            dcp.save(saved, checkpoint_id=tmp_path)
        shardkeep.restore(tmp_path, state(*new, restored_as))
        for run in (old, new):
            train(*run, 8)
        assert_same(held(*new), held(*old))

    is_ours = writer is shardkeep
    ranks.run(2, job)


def test_a_run_moves_to_dcp_as_the_docs_say(ranks, tmp_path):
    def move(rank):
        old, (model, optimizer) = grouped(1), grouped(2)
        train(*old, 8)
        shardkeep.save(dict(zip(("model", "optimizer"), old, strict=True)), tmp_path / "run")
        names = {"model": model, "optimizer": optimizer, "shardkeep": shardkeep}
        exec(
            recipe.replace('"run"', repr(str(tmp_path / "run"))).replace(
                '"dcp"', repr(str(tmp_path / "dcp"))
            ),
            names,
        )

        model, optimizer = new = grouped(3)
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "dcp")
        set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for run in (old, new):
            train(*run, 8)
        assert_same(held(*new), held(*old))

    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    recipe = page.split("## Back to DCP")[1].split("```python")[1].split("```")[0]
    ranks.run(2, move)


class Summing:
    """Its `state_dict` and its `load_state_dict` each run a collective."""

    def __init__(self, value):
        self.value = value

    def _sum(self, value):
        dist.all_reduce(total := torch.tensor(value))
        return int(total)

    def state_dict(self):
        return {"total": self._sum(self.value)}

    def load_state_dict(self, state):
        self.value = self._sum(state["total"])


def test_ranks_that_list_their_entries_in_different_orders_call_them_in_one(ranks, tmp_path):
    def job(rank):
        def state(one, two):
            inner = dict([("x", Summing(one)), ("y", Summing(two))][:: 1 - 2 * rank])
            return dict([("a", Summing(3 * one)), ("inner", inner)][:: 1 - 2 * rank])

        shardkeep.save(state(1, 100), tmp_path)
        shardkeep.restore(tmp_path, new := state(0, 0))
        return new["a"].value, new["inner"]["x"].value, new["inner"]["y"].value

    assert ranks.run(2, job) == [(12, 4, 400)] * 2


def test_ranks_with_different_entries_restore_from_one_torch_file(ranks, tmp_path):
    def job(rank, strict):
        model = nn.Sequential(nn.Linear(2, 2)) if rank else nn.Linear(3, 3)
        state = {"ab"[rank]: model} | ({} if rank else {"step": 0})
        with warned():
            found = shardkeep.restore(tmp_path / "a.pt", state, strict=strict)
        return by_key(model.state_dict()), found.unexpected

    first, second = nn.Linear(3, 3), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    torch.save({"a": first.state_dict(), "b": second.state_dict(), "step": 3}, tmp_path / "a.pt")
    expected = [by_key(it.state_dict()) for it in (first, second[:1])]
    assert_same(ranks.run(2, job, False), [(it, ("b/1.weight",)) for it in expected])
    with pytest.raises(RankFailed, match=r"Unexpected in .*b/1.weight"):
        ranks.run(2, job, True)


def test_a_sharded_run_is_renamed_with_its_optimizer_and_by_each_stage(ranks, tmp_path):
    def named(name, seed):
        torch.manual_seed(seed)
        model = shard(nn.Sequential(collections.OrderedDict({name: mlp()})))
        return model, torch.optim.AdamW(model.parameters())

    def save(rank):
        train(*(run := named("old", 1)), 8)
        shardkeep.save({"model": run[0], "optimizer": run[1]}, tmp_path)
        return held(*run)

    def resume(rank):
        model, optimizer = named("new", 2)
        rename = {"model/old.": "net/new."}
        shardkeep.restore(tmp_path, {"optimizer": optimizer, "net": model}, rename=rename)
        return held(model, optimizer)

    def stage(rank):
        layer = nn.Linear(16, 8) if rank else nn.Linear(8, 16)
        shardkeep.restore(tmp_path, {"model": layer}, rename={f"model/old.{2 * rank}.": "model/"})
        return layer.weight.data

    whole = joined(ranks.run(2, save))
    assert_same(joined(ranks.run(3, resume)), whole)
    assert_same(ranks.run(2, stage), [whole[0], whole[2]])


def test_buffers_that_no_checkpoint_holds_are_compared_on_each_rank(ranks, tmp_path):
    def job(rank):
        def model(number):
            made = nn.Linear(2, 2)
            made.register_buffer("experts", torch.tensor([number]), persistent=False)
            return made

        shardkeep.save({"model": shard(model(rank))}, tmp_path)
        shardkeep.restore(tmp_path, {"model": shard(model(rank))})
        with pytest.warns(CheckpointWarning, match="model/experts"):
            shardkeep.restore(tmp_path, {"model": shard(model(7))})

    ranks.run(2, job)
