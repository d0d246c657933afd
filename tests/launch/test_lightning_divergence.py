"""Each of the Lightning adapters after a NaN. The reference is the run that never diverged."""

import os
import warnings

import pytest
import torch
from torch.distributed.tensor import DTensor

import shardkeep
from harness import needs

lightning = needs.module("lightning")

from lightning.fabric.plugins.environments import TorchElasticEnvironment  # noqa: E402
from lightning.pytorch.callbacks import Callback, ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins import AsyncCheckpointIO  # noqa: E402

from shardkeep.launch.lightning import (  # noqa: E402
    ShardkeepIO,
    ShardkeepModelParallelStrategy,
    ShardkeepStrategy,
)
from tests.support import lightning_runs  # noqa: E402
from tests.support.lightning_runs import ParallelModel, as_rank, outcome, whole  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
DIVERGED = "shardkeep-diverged.ckpt"
SHARDED = {"data_parallel_size": 2, "tensor_parallel_size": 1}


def poison(layers, rank=0):
    """Only the last rank's copy or shard of one weight."""
    if not torch.distributed.is_initialized() or rank == 1:
        weight = layers[3].weight.detach()
        (weight.to_local() if isinstance(weight, DTensor) else weight)[0, 0] = torch.nan


class Poison(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.current_epoch == self.epoch and trainer.is_last_batch:
            poison(module.layers, trainer.global_rank)


def fit(folder, adapter, *, bad_epoch=None, resume=None, model=None, saves=None, **ours):
    options = as_rank()
    if adapter == "plugin":
        options["plugins"] = [*filter(None, [options.get("plugins")]), ShardkeepIO(**ours)]
    elif adapter == "ddp":
        options["strategy"] = ShardkeepStrategy(**ours)
    else:
        options["strategy"] = ShardkeepModelParallelStrategy(**SHARDED, **ours)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=5,
        callbacks=[
            Poison(bad_epoch),
            ModelCheckpoint(folder, **{"save_last": True} | (saves or {})),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    data = torch.randn(8, 256, generator=torch.Generator().manual_seed(1))
    trainer.fit(model or ParallelModel(), torch.utils.data.DataLoader(data, 4), ckpt_path=resume)
    return trainer


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize(
    ("adapter", "options"),
    [
        ("plugin", {}),
        ("plugin", {"saves": {"save_last": "link"}, "max_failures": 1}),
        ("ddp", {}),
        ("sharded", {}),
    ],
    ids=str,
)
def test_last_is_the_last_healthy_checkpoint(lightning_ranks, tmp_path, adapter, options):
    def run(rank):
        folder = tmp_path / "run"
        with pytest.warns(shardkeep.CheckpointWarning, match="state_dict/layers.3.weight") as said:
            trainer = fit(folder, adapter, bad_epoch=2, **options)
        assert sum("has diverged" in str(it.message) for it in said) == 1
        assert names(folder) == ["epoch=1-step=2.ckpt", "last.ckpt", DIVERGED]
        assert trainer.checkpoint_callback.best_model_path == str(folder / "epoch=1-step=2.ckpt")
        assert shardkeep.load(folder / DIVERGED, only="global_step") == 5
        with pytest.raises(shardkeep.CorruptCheckpointError, match=r"healthy.*(last|step=2)\.ckpt"):
            fit(folder, adapter, resume=folder / DIVERGED, **options)
        resumed = fit(folder, adapter, resume="last", **options)
        assert_equal(outcome(resumed), outcome(fit(tmp_path / "straight", adapter)))

    lightning_ranks.run(run)


def test_a_diverged_save_is_never_the_best(tmp_path):
    with pytest.warns(shardkeep.CheckpointWarning, match="has diverged"):
        trainer = fit(tmp_path, "plugin", bad_epoch=1, saves={"monitor": "score"})
    assert trainer.checkpoint_callback.best_model_score == lightning_runs.SCORES[0]
    assert names(tmp_path) == ["epoch=0-step=2.ckpt", "last.ckpt", DIVERGED]


def test_a_first_save_can_have_diverged(tmp_path):
    with pytest.warns(shardkeep.CheckpointWarning, match="It has no healthy checkpoint"):
        fit(tmp_path, "plugin", bad_epoch=0)
    assert names(tmp_path) == [DIVERGED]


def test_a_save_of_the_users_own_replaces_and_removes_nothing_healthy(tmp_path):
    trainer = fit(tmp_path, "plugin", saves={"save_top_k": 0, "save_last": False})
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer.optimizers[0].state[trainer.model.layers[1].bias]["exp_avg"][0] = torch.nan
    with pytest.warns(shardkeep.CheckpointWarning, match="optimizer_states/0/state/1/exp_avg"):
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer.save_checkpoint(tmp_path / "b.ckpt")
    trainer.strategy.remove_checkpoint(tmp_path / "a.ckpt")
    assert names(tmp_path) == ["a.ckpt", "b.ckpt", DIVERGED]
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"healthy checkpoint is .*a\.ckpt"):
        fit(tmp_path, "plugin", resume=tmp_path / "b.ckpt")
    saved = torch.load(tmp_path / "a.ckpt")["optimizer_states"][0]["state"]
    assert saved[1]["exp_avg"].isfinite().all()


def test_what_training_survives_raises_no_alarm(tmp_path):
    class Odd(ParallelModel):
        def on_train_batch_end(self, *_):
            self.lowest.fill_(torch.nan)
            self.large.data.fill_(60_000)  # Its sum overflows.
            self.optimizers().state[self.layers[1].bias]["exp_avg_sq"][0] = torch.inf

    model = Odd()
    model.mask = torch.nn.Parameter(torch.full((2,), -torch.inf), requires_grad=False)
    model.large = torch.nn.Parameter(torch.zeros(9, dtype=torch.half), requires_grad=False)
    model.register_buffer("lowest", torch.zeros(()))
    with pytest.warns(shardkeep.CheckpointWarning, match="begins with.*state_dict/mask"):
        fit(tmp_path, "plugin", model=model)
    assert names(tmp_path) == ["epoch=4-step=10.ckpt", "last.ckpt"]


def test_the_check_can_be_turned_off(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", shardkeep.CheckpointWarning)
        fit(tmp_path, "plugin", bad_epoch=2, check_finite=False)
    assert names(tmp_path) == ["epoch=4-step=10.ckpt", "last.ckpt"]


def test_a_plugin_that_writes_in_the_background_says_that_it_cannot_check():
    with pytest.warns(shardkeep.CheckpointWarning, match="Inside AsyncCheckpointIO"):
        lightning.Trainer(accelerator="cpu", plugins=AsyncCheckpointIO(ShardkeepIO()), logger=False)


@pytest.mark.parametrize("adapter", ["plugin", "ddp", "sharded"])
def test_fabric_keeps_the_healthy_checkpoint_across_a_restart(lightning_ranks, tmp_path, adapter):
    def start():
        options = as_rank(TorchElasticEnvironment)
        if adapter == "plugin":
            options |= {"plugins": [options["plugins"], ShardkeepIO()], "strategy": "ddp"}
        elif adapter == "ddp":
            options["strategy"] = ShardkeepStrategy()
        else:
            shard = lightning_runs.shard
            options["strategy"] = ShardkeepModelParallelStrategy(parallelize_fn=shard, **SHARDED)
        fabric = lightning.Fabric(accelerator="cpu", **options)
        fabric.launch()
        return fabric, fabric.setup_module(lightning_runs.network())

    def run(rank):
        path, expected = tmp_path / "last.ckpt", lightning_runs.network().state_dict()
        fabric, model = start()
        fabric.save(path, {"model": model, "step": 1})
        fabric, model = start()
        fabric.load(path, state := {"model": model, "step": 0})
        poison(model.module, 1 if adapter == "ddp" else rank)  # Replicas must stay equal.
        with pytest.warns(shardkeep.CheckpointWarning, match=r"model/3\.weight.*last\.ckpt"):
            fabric.save(path, state | {"step": 2})
        fabric.save(path, state | {"step": 3})
        assert names(tmp_path) == ["last.ckpt", DIVERGED]
        with pytest.raises(shardkeep.CorruptCheckpointError, match=r"healthy.*last\.ckpt"):
            fabric.load(tmp_path / DIVERGED, state)
        fabric.load(path, state)
        assert state["step"] == 1
        assert_equal(whole(model.state_dict()), dict(expected))

    lightning_ranks.run(run)
