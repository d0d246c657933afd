"""Lightning with FSDP2 and with tensor parallelism, compared with its stock strategy."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardkeep
from harness import needs
from harness.ranks import Group

lightning = needs.module("lightning")

from lightning.pytorch.plugins import AsyncCheckpointIO  # noqa: E402
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy  # noqa: E402

from shardkeep.launch.lightning import (  # noqa: E402
    ShardkeepIO,
    ShardkeepModelParallelStrategy,
    ShardkeepStrategy,
)
from tests.support import lightning_runs  # noqa: E402
from tests.support.lightning_runs import ParallelModel, as_rank, outcome, whole  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.fixture
def two(lightning_ranks):
    return lightning_ranks


def fit(folder, epochs, kind=ShardkeepModelParallelStrategy, *, tp=1, single=False, **options):
    sizes = {"data_parallel_size": dist.get_world_size() // tp, "tensor_parallel_size": tp}
    strategy = kind(**sizes, save_distributed_checkpoint=not single)
    options.setdefault("model", ParallelModel())
    return lightning_runs.fit(folder, epochs, strategy=strategy, **options)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_no_draw_is_replayed_on_another_number_of_ranks(two, tmp_path):
    def job(rank, epochs, **options):
        draws = []

        class Drawing(ParallelModel):
            def on_train_batch_start(self, *_):
                draws.append(torch.rand((), dtype=torch.float64).item())

        fit(tmp_path, epochs, model=Drawing(), **options)
        return draws

    with Group(1) as one:
        (first,) = one.run(job, 2)
    second, _ = two.run(lambda rank: job(rank, 4, resume=tmp_path / "last.ckpt"))
    assert second and not set(first) & set(second)


def test_a_run_that_is_killed_in_a_save_ends_as_one_that_never_stopped(two, tmp_path):
    def job(rank, name, epochs, **options):
        return outcome(fit(tmp_path / name, epochs, model=ParallelModel(dropout=0.1), **options))

    def doomed(rank):
        fsync = os.fsync

        def die_in_the_fourth_last(descriptor):
            if list(tmp_path.glob("run/last.ckpt/step-00000012-*/rank-00001-*")):
                os.kill(os.getpid(), signal.SIGKILL)
            fsync(descriptor)

        os.fsync = die_in_the_fourth_last if rank == 1 else fsync
        job(rank, "run", 6)

    with Group(2) as victims:
        victims.start(doomed)
        straight, _ = two.run(job, "straight", 6)
        victims.processes[1].join(300)
        assert victims.processes[1].exitcode == -signal.SIGKILL
    assert [it.step for it in shardkeep.checkpoints(tmp_path / "run/last.ckpt")] == [9]
    assert len(list(tmp_path.glob("run/last.ckpt/step-*"))) == 2
    resumed, _ = two.run(lambda rank: job(rank, "run", 6, resume="last"))
    assert_equal(resumed, straight)

    last = tmp_path / "run/last.ckpt"
    assert_equal(two.run(lambda rank: job(rank, "tp", 6, tp=2, resume=last))[1], straight)
    with Group(3) as three:
        assert_equal(three.run(lambda rank: job(rank, "three", 6, resume=last))[2], straight)


@pytest.mark.parametrize("tp", [1, 2])
def test_an_export_is_the_single_file_of_the_stock_strategy(two, tmp_path, tp):
    def job(rank):
        fit(tmp_path / "stock", 2, ModelParallelStrategy, tp=tp, single=True)
        return outcome(fit(tmp_path / "ours", 2, tp=tp))["weights"]

    weights, _ = two.run(job)
    shardkeep.export(tmp_path / "ours/last.ckpt", tmp_path / "model.ckpt")
    ours, stock = torch.load(tmp_path / "model.ckpt"), torch.load(tmp_path / "stock/last.ckpt")
    assert ours.keys() - stock.keys() == {"shardkeep_rng"}
    assert_equal(ours["state_dict"], stock["state_dict"])
    assert_equal(*(it["optimizer_states"][0]["state"] for it in (ours, stock)))
    for key in stock.keys() - {"state_dict", "optimizer_states", "callbacks"}:
        assert ours[key] == stock[key]
    assert_equal(ParallelModel.load_from_checkpoint(tmp_path / "model.ckpt").state_dict(), weights)
    plain = lightning_runs.fit(tmp_path, 3, model=ParallelModel(), resume=tmp_path / "model.ckpt")
    assert plain.optimizers[0].state_dict()["state"][0]["step"] == plain.global_step == 6 * tp + 6


@pytest.mark.parametrize("single", [False, True])
def test_a_stock_run_is_continued_in_its_own_folder(two, tmp_path, single):
    def job(rank):
        straight = outcome(fit(tmp_path / "straight", 6, ModelParallelStrategy))
        fit(tmp_path / "run", 2, ModelParallelStrategy, single=single)
        if not single:
            return outcome(fit(tmp_path / "run", 6, resume="last")), straight
        with pytest.warns(shardkeep.CheckpointWarning, match="last.ckpt is a file"):
            return outcome(fit(tmp_path / "run", 6, resume="last")), straight

    (resumed, straight), _ = two.run(job)
    assert_equal(resumed, straight)
    assert sorted(os.listdir(tmp_path / "run")) == sorted(os.listdir(tmp_path / "straight"))
    last = tmp_path / "run/last.ckpt"
    assert last.is_file() if single else not list(last.glob("*.distcp"))
    assert_equal(shardkeep.load(last, only="state_dict"), straight["weights"])


def test_a_run_moves_from_ddp_to_fsdp2_and_on_to_one_device(two, tmp_path):
    last = tmp_path / "last.ckpt"

    def job(rank):
        ddp = lightning_runs.fit(tmp_path, 1, model=ParallelModel(), strategy=ShardkeepStrategy())
        assert_equal(outcome(fit(tmp_path, 1, resume=last)), outcome(ddp))
        return outcome(fit(tmp_path, 2, resume=last))

    sharded, _ = two.run(job)
    alone = lightning_runs.fit(
        tmp_path, 2, model=ParallelModel(), resume=last, plugins=ShardkeepIO()
    )
    assert_equal(outcome(alone), sharded)


def test_saving_over_a_link_leaves_the_checkpoint_that_it_led_to(two, tmp_path):
    def job(rank):
        fit(tmp_path, 1, save_last="link")
        with pytest.warns(shardkeep.CheckpointWarning, match="a file or a link"):
            fit(tmp_path, 2, resume="last").save_checkpoint(tmp_path / "last.ckpt")

    two.run(job)
    assert shardkeep.load(tmp_path / "epoch=0-score=5.0.ckpt", only="global_step") == 3
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 6


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of bytes")
@pytest.mark.parametrize("source", ["ours", "directory", "file"])
def test_nothing_is_gathered_and_a_rank_reads_only_its_part(two, tmp_path, source):
    from torch.distributed.tensor.debug import CommDebugMode

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def job(rank):
        kind = ShardkeepModelParallelStrategy if source == "ours" else ModelParallelStrategy
        fit(tmp_path, 1, kind, single=source == "file")
        trainer = fit(tmp_path / "again", 1, resume=tmp_path / "last.ckpt")
        with CommDebugMode() as calls:
            before = bytes_read()
            trainer.strategy.load_checkpoint(tmp_path / "last.ckpt")
            read = bytes_read() - before
            trainer.save_checkpoint(tmp_path / "more.ckpt")
        return read, [str(name) for name in calls.get_comm_counts()]

    size = 3 * 4 * sum(it.numel() for it in ParallelModel().parameters())
    for read, collectives in two.run(job):
        assert 0.45 * size < read < 0.65 * size
        assert collectives and not [name for name in collectives if "gather" in name]


def test_hooks_may_drop_add_and_change_entries_and_wrappers_do_not_show(two, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    class Hooked(ParallelModel):
        def configure_model(self):
            self.layers[3] = checkpoint_wrapper(self.layers[3])
            self.layers[1].bias.requires_grad = False
            super().configure_model()
            self.strict_loading, self.loaded = False, None

        def on_save_checkpoint(self, checkpoint):
            checkpoint["average"] = {"of": checkpoint["state_dict"]["layers.1.weight"] / 2, "n": 7}
            del checkpoint["state_dict"]["layers.1.bias"]

        def on_load_checkpoint(self, checkpoint):
            self.loaded = checkpoint["average"]
            checkpoint["state_dict"]["layers.3.bias"] = (
                checkpoint["state_dict"]["layers.3.bias"] * 0
            )

    def job(rank):
        saved = outcome(fit(tmp_path, 1, model=Hooked()))
        with pytest.warns(shardkeep.CheckpointWarning, match="Missing.*state_dict/layers.1.bias"):
            trainer = fit(tmp_path, 1, model=Hooked(), resume="last")
        loaded = trainer.lightning_module.loaded
        return saved, outcome(trainer), loaded["of"].to_local().shape, whole(loaded)

    (saved, resumed, shape, average), _ = two.run(job)
    assert shape == (512, 256)
    assert_equal(average, {"of": saved["weights"]["layers.1.weight"] / 2, "n": 7})
    saved["weights"]["layers.3.bias"].zero_()
    assert_equal(resumed, saved)


def test_weights_alone_serve_for_prediction_but_not_for_training(two, tmp_path):
    def job(rank):
        trained = fit(tmp_path, 1)
        trained.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
        with pytest.raises(KeyError, match="contains only the model"):
            fit(tmp_path, 2, resume=tmp_path / "weights.ckpt")
        with pytest.raises(shardkeep.CheckpointNotFoundError, match="absent"):
            fit(tmp_path, 2, resume=tmp_path / "absent.ckpt")
        for name in ("weights.ckpt", "last.ckpt"):
            strategy, model = ShardkeepModelParallelStrategy(), ParallelModel()
            model.forward = model.layers.forward
            trainer = lightning.Trainer(strategy=strategy, logger=False, **as_rank())
            trainer.predict(model, [torch.ones(1, 256)], ckpt_path=tmp_path / name)
            assert_equal(whole(model.state_dict()), outcome(trained)["weights"])

    two.run(job)


def test_the_plugin_is_refused_by_a_strategy_that_would_bypass_it():
    refused = r"never call.*ShardkeepModelParallelStrategy"
    for plugin in (ShardkeepIO(), AsyncCheckpointIO(ShardkeepIO())):
        with pytest.raises(shardkeep.UsageError, match=refused):
            lightning.Trainer(strategy=ModelParallelStrategy(), plugins=plugin)
    with pytest.raises(shardkeep.UsageError, match=refused):  # A Trainer would want a GPU for it.
        FSDPStrategy(state_dict_type="sharded").checkpoint_io = ShardkeepIO()


def test_strategies_that_gather_take_the_plugin_and_ours_never_gathers():
    plugin, gathers = ShardkeepIO(), ModelParallelStrategy(save_distributed_checkpoint=False)
    assert lightning.Trainer(strategy=gathers, plugins=plugin).strategy.checkpoint_io is plugin
    FSDPStrategy(state_dict_type="full").checkpoint_io = plugin
    with pytest.raises(shardkeep.UsageError, match=r"shardkeep\.export"):
        ShardkeepModelParallelStrategy(save_distributed_checkpoint=False)
