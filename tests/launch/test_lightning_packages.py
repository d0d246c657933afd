"""The same three adapters under `pytorch_lightning`, under Fabric, and with Hydra's configs."""

import os
import pickle

import pytest
import torch

import shardkeep
from harness import needs

lightning = needs.module("lightning")
needs.module("pytorch_lightning")

from shardkeep.launch.lightning import (  # noqa: E402
    ShardkeepIO,
    ShardkeepModelParallelStrategy,
    ShardkeepStrategy,
)
from tests.support.lightning_runs import (  # noqa: E402
    Parallel,
    as_rank,
    fit,
    network,
    outcome,
    shard,
    whole,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::.*lightning")]
FSDP2 = {"data_parallel_size": 2, "tensor_parallel_size": 1}


@pytest.fixture
def two(lightning_ranks):
    return lightning_ranks


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def strategy_of(kind, strategies, **options):
    """One of ours, and the stock one of that package which it stands in for."""
    if kind == "plugin":
        return strategies.DDPStrategy(checkpoint_io=ShardkeepIO()), strategies.DDPStrategy()
    if kind == "ddp":
        return ShardkeepStrategy(), strategies.DDPStrategy()
    options |= FSDP2
    return ShardkeepModelParallelStrategy(**options), strategies.ModelParallelStrategy(**options)


@pytest.mark.parametrize("kind", ["plugin", "ddp", "fsdp2"])
def test_a_trainer_of_the_pytorch_lightning_package_resumes_exactly(two, tmp_path, kind):
    def job(rank):
        import pytorch_lightning as package

        class Model(Parallel, package.LightningModule):
            def __init__(self):
                super().__init__()
                self.build()

        def run(name, epochs, stock=False, resume=None):
            options = {"strategy": strategy_of(kind, package.strategies)[stock], "model": Model()}
            return outcome(fit(tmp_path / name, epochs, package=package, resume=resume, **options))

        run("ours", 1)
        return run("ours", 2, resume="last"), run("stock", 2, stock=True)

    assert_equal(*two.run(job)[0])
    last = tmp_path / "ours/last.ckpt"
    assert last.is_file() if kind == "plugin" else shardkeep.verify(last).world_size == 2


@pytest.mark.parametrize("kind", ["plugin", "ddp", "fsdp2"])
def test_fabric_resumes_exactly_from_our_checkpoint_and_from_its_own(two, tmp_path, kind):
    def run(stock, steps, load=None, save=None):
        strategy = strategy_of(kind, lightning.fabric.strategies, parallelize_fn=shard)[stock]
        fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, **as_rank())
        fabric.launch()
        model = fabric.setup_module(network())
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        state = {"model": model, "optimizer": optimizer, "step": 0}
        if load:
            assert fabric.load(tmp_path / load, state) == {"note": "kept"}
        for step in range(state["step"], steps):
            fabric.backward(model(torch.full((2, 256), step + fabric.global_rank / 2)).sum())
            optimizer.step()
            optimizer.zero_grad()
        if save:
            fabric.save(tmp_path / save, state | {"step": steps, "note": "kept"})
        if save and not stock:
            weights = {"model": lambda name, _: "weight" in name}
            fabric.save(tmp_path / "weights", {"model": model}, filter=weights)
        return whole(model.state_dict())

    def job(rank):
        run(False, 2, save="ours")
        run(True, 2, save="stock")
        return run(True, 4), run(False, 4, "ours"), run(False, 4, "stock")

    straight, from_ours, from_stock = two.run(job)[1]
    assert_equal(from_ours, straight)
    assert_equal(from_stock, straight)
    assert (tmp_path / "ours").is_file() == (kind == "plugin")
    assert list(shardkeep.load(tmp_path / "weights", only="model")) == ["1.weight", "3.weight"]


def test_fabric_loads_a_bare_state_dict_and_leaves_a_sharded_optimizer_unread(two, tmp_path):
    weights = {name: it + 1 for name, it in network().state_dict().items()}
    torch.save(weights, tmp_path / "bare.pt")

    def job(rank):
        strategy = ShardkeepModelParallelStrategy(parallelize_fn=shard, **FSDP2)
        fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, **as_rank())
        fabric.launch()
        model = fabric.setup_module(network())
        fabric.load_raw(tmp_path / "bare.pt", model)
        optimizer = torch.optim.AdamW(model.parameters())
        fabric.save(tmp_path / "run", {"model": model, "optimizer": optimizer, "step": 3})
        assert fabric.load(tmp_path / "run", {"model": model}) == {"step": 3}
        with pytest.raises(shardkeep.StateMismatchError, match="epoch"):
            fabric.load(tmp_path / "run", {"model": model, "epoch": 0})
        return whole(model.state_dict())

    assert_equal(two.run(job)[0], weights)


@pytest.mark.parametrize("kind", ["plugin", "ddp", "fsdp2"])
def test_a_hydra_config_serves_as_hyperparameters(two, tmp_path, kind):
    hydra = needs.module("hydra")
    (tmp_path / "train.yaml").write_text(
        "rate: 0.5\n"
        "model: {dropout: '${rate}', sizes: [1, {of: '${rate}'}], "
        "run: {name: '${hydra:job.name}', later: '???'}}"
    )

    class Model(Parallel, lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config, logger=False)
            self.build(config.dropout)

    def composed():
        with hydra.initialize_config_dir(str(tmp_path), version_base=None):
            return hydra.compose("train", ["rate=0.0"]).model

    def job(rank):
        def run(name, epochs, stock=False, resume=None):
            strategy = strategy_of(kind, lightning.pytorch.strategies)[stock]
            model = Model(composed())
            return outcome(
                fit(tmp_path / name, epochs, model=model, strategy=strategy, resume=resume)
            )

        if kind == "plugin" and rank == 0:
            with pytest.warns(shardkeep.CheckpointWarning, match="hyper_parameters .a DictConfig"):
                return run("ours", 1)
        trained = run("ours", 1)
        if kind != "plugin":
            assert_equal(run("again", 1, resume=tmp_path / "ours/last.ckpt"), trained)
        if kind == "fsdp2":  # The stock strategy pickles the config, and cannot resume from that.
            run("stock", 1, stock=True)
            assert_equal(run("again", 1, resume=tmp_path / "stock/last.ckpt"), trained)
        return trained

    trained, _ = two.run(job)
    if kind == "plugin":
        trusting = {"weights_only": False} if lightning.__version__ >= "2.6" else {}
        model = Model.load_from_checkpoint(tmp_path / "ours/last.ckpt", **trusting)
        assert type(model.hparams) is type(composed()) and model.hparams.dropout == 0.0
    else:
        shardkeep.export(tmp_path / "ours/last.ckpt", tmp_path / "model.ckpt")
        model = Model.load_from_checkpoint(tmp_path / "model.ckpt")
        unresolved = {"run": {"name": "${hydra:job.name}", "later": "???"}}
        assert model.hparams == {"dropout": 0.0, "sizes": [1, {"of": 0.0}], **unresolved}
    assert_equal(model.state_dict(), trained["weights"])


def test_a_strategy_that_has_followed_its_host_keeps_its_options_and_can_be_pickled():
    import pytorch_lightning

    for host, strategies in [
        (pytorch_lightning.Trainer, pytorch_lightning.strategies),
        (lightning.Fabric, lightning.fabric.strategies),
    ]:
        given = ShardkeepStrategy(start_method="spawn", process_group_backend="gloo")
        assert host(accelerator="cpu", devices=2, strategy=given).strategy is given
        twin = pickle.loads(pickle.dumps(given))
        assert isinstance(twin, ShardkeepStrategy) and strategies.DDPStrategy in type(twin).__mro__
        assert (twin.process_group_backend, twin.launcher._start_method) == ("gloo", "spawn")


def test_what_a_host_cannot_do_is_refused_before_training():
    import pytorch_lightning

    class Own(ShardkeepStrategy):
        pass

    assert type(lightning.Trainer(strategy=Own()).strategy) is Own
    with pytest.raises(shardkeep.UsageError, match="subclass"):
        pytorch_lightning.Trainer(strategy=Own())
    with pytest.raises(shardkeep.UsageError, match="parallelize_fn"):
        lightning.Fabric(strategy=ShardkeepModelParallelStrategy())
    with pytest.raises(shardkeep.UsageError, match="configure_model"):
        lightning.Trainer(strategy=ShardkeepModelParallelStrategy(parallelize_fn=shard))
    with pytest.raises(shardkeep.UsageError, match="never call"):
        strategy = pytorch_lightning.strategies.ModelParallelStrategy()
        pytorch_lightning.Trainer(strategy=strategy, plugins=ShardkeepIO())
    with pytest.raises(shardkeep.UsageError, match="needs a Trainer"):
        lightning.Fabric(strategy=ShardkeepStrategy(max_failures=1))
    with pytest.raises(shardkeep.UsageError, match="at least 0"):
        ShardkeepIO(max_failures=-1)


@pytest.mark.parametrize(
    ("kind", "save_last"), [("plugin", "link"), ("ddp", True), ("fsdp2", "link")]
)
def test_a_tolerated_failure_costs_no_checkpoint_and_the_last_one_is_an_error(
    two, tmp_path, kind, save_last
):
    def run(rank, name, epochs, failing):
        class Model(Parallel, lightning.LightningModule):
            def on_train_epoch_start(self):
                is_full = self.current_epoch in failing and rank == (kind != "plugin")
                patch.setattr(os, "fsync", full_disk if is_full else fsync)

        def full_disk(_):
            raise OSError(28, "No space left on device")

        strategy = {
            "plugin": lambda: lightning.pytorch.strategies.DDPStrategy(
                checkpoint_io=ShardkeepIO(max_failures=1)
            ),
            "ddp": lambda: ShardkeepStrategy(max_failures=1),
            "fsdp2": lambda: ShardkeepModelParallelStrategy(max_failures=1, **FSDP2),
        }[kind]()
        fsync, model = os.fsync, Model()
        model.build()
        warning = pytest.warns(shardkeep.CheckpointWarning, match="1 in a row.*No space")
        with pytest.MonkeyPatch.context() as patch, warning:
            options = {"strategy": strategy, "save_last": save_last}
            return fit(tmp_path / name, epochs, model=model, **options).checkpoint_callback

    def job(rank):
        best = run(rank, "goes on", 5, {1, 3})  # These have the best scores.
        for name, epochs, failing in [("last", 4, {3}), ("twice", 6, {2, 3})]:
            with pytest.raises(shardkeep.StorageError, match="No space"):
                run(rank, name, epochs, failing)
        return sorted(os.path.basename(path) for path in best.best_k_models)

    def found(name):
        return {it.name: shardkeep.load(it, only="epoch") for it in (tmp_path / name).iterdir()}

    kept = {"epoch=2-score=4.0.ckpt": 2, "epoch=4-score=3.0.ckpt": 4}
    assert two.run(job) == [list(kept)] * 2
    assert found("goes on") == kept | {"last.ckpt": 4}
    second = {"epoch=1-score=1.0.ckpt": 1}
    assert found("last") == second | {"epoch=2-score=4.0.ckpt": 2, "last.ckpt": 2}
    assert found("twice") == second | {"epoch=0-score=5.0.ckpt": 0, "last.ckpt": 1}
