"""Real Trainers, compared with what stock Lightning writes and opens."""

import collections
import contextlib
import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import fsspec
import pytest
import torch

import shardkeep
from harness import needs, torchrun
from harness.ranks import Group

needs.module("lightning")

from lightning.fabric.utilities.cloud_io import get_filesystem  # noqa: E402
from lightning.pytorch import Trainer  # noqa: E402
from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy  # noqa: E402

from shardkeep.launch.lightning import ShardkeepIO, ShardkeepStrategy  # noqa: E402
from tests.support.lightning_runs import Model, Vocabulary, fit  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
KEPT = ["epoch=1-score=1.0.ckpt", "epoch=3-score=2.0.ckpt", "last.ckpt"]
CPU = torch.device("cpu")


@pytest.fixture
def two(lightning_ranks):
    return lightning_ranks


@pytest.fixture
def s3(bucket, monkeypatch):
    url, options = bucket
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    yield url, options
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    if isinstance(stock, torch.Tensor):
        assert ours.dtype == stock.dtype and torch.equal(ours, stock)
    elif isinstance(stock, dict):
        assert list(ours) == list(stock)
        assert getattr(ours, "_metadata", None) == getattr(stock, "_metadata", None)
        assert_same(list(ours.values()), list(stock.values()))
    elif isinstance(stock, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    else:
        assert ours == stock


def names(folder):
    return sorted(os.listdir(folder))


def test_the_plugin_writes_what_lightning_does_and_stock_lightning_resumes_it(tmp_path):
    run = tmp_path / "run"
    fit(run, 4)
    stock = run.rename(tmp_path / "stock")
    fit(run, 4, plugins=ShardkeepIO(lambda checkpoint: {"epoch": checkpoint["epoch"]}))
    assert names(run) == names(stock) == KEPT
    for name in KEPT:
        assert_same(torch.load(run / name), torch.load(stock / name))
    with zipfile.ZipFile(run / "last.ckpt") as archive:
        assert json.loads(archive.read("archive/metadata.json")) == {"epoch": 3}
    resumed = fit(run, 6, resume=run / "last.ckpt").model.state_dict()
    assert_same(resumed, fit(tmp_path / "straight", 6).model.state_dict())


def test_a_custom_hyperparameter_is_pickled_with_one_warning_that_names_it(tmp_path):
    with pytest.warns(shardkeep.CheckpointWarning, match="hyper_parameters/extra/0") as caught:
        fit(tmp_path, 2, model=Model(extra=[Vocabulary()]), plugins=ShardkeepIO())
    assert sum(w.category is shardkeep.CheckpointWarning for w in caught) == 1
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "last.ckpt")
    model = Model.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=False)
    assert model.hparams.extra[0].size == 7


def test_a_failed_write_leaves_the_file_that_was_there(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ShardkeepIO().save_checkpoint({"w": torch.ones(9)}, tmp_path / "last.ckpt")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(shardkeep.StorageError, match="ENOSPC"):
        ShardkeepIO().save_checkpoint({"w": torch.zeros(9)}, tmp_path / "last.ckpt")
    assert names(tmp_path) == ["last.ckpt"]
    assert torch.load(tmp_path / "last.ckpt")["w"].tolist() == [1] * 9


def test_removal_takes_no_name_for_a_pattern_and_follows_no_link(tmp_path):
    for name in ("a[1].ckpt", "a1.ckpt"):
        ShardkeepIO().save_checkpoint({}, tmp_path / name)
    shardkeep.save({"n": 1}, tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    for name in ("a[1].ckpt", "last.ckpt", "absent.ckpt"):
        ShardkeepIO().remove_checkpoint(tmp_path / name)
    assert names(tmp_path) == ["a1.ckpt", "best.ckpt"]
    assert ShardkeepIO().load_checkpoint(tmp_path / "best.ckpt") == {"n": 1}


def test_a_pinned_checkpoint_outlives_its_removal(tmp_path):
    shardkeep.save({"n": 1}, tmp_path / "best.ckpt")
    shardkeep.pin(tmp_path / "best.ckpt")
    ShardkeepIO().remove_checkpoint(tmp_path / "best.ckpt")
    assert ShardkeepIO().load_checkpoint(tmp_path / "best.ckpt") == {"n": 1}


def test_max_failures_outlives_a_store_that_refuses_even_to_say_what_exists(s3, monkeypatch):
    url, _ = s3

    class Locked(Model):
        def on_train_epoch_start(self):
            patch.undo()
            if self.current_epoch == 1:
                patch.setattr(fsspec.get_filesystem_class("s3"), "_call_s3", refuse)

    async def refuse(*_, **__):
        raise PermissionError("The token has expired")

    warning = pytest.warns(shardkeep.CheckpointWarning, match="step 12 failed.*expired")
    with monkeypatch.context() as patch, warning:
        fit(f"{url}/run", 3, model=Locked(), plugins=ShardkeepIO(max_failures=1))
    found = [name.rpartition("/")[2] for name in fsspec.filesystem("s3").find(url)]
    assert found == ["epoch=0-score=5.0.ckpt", "epoch=2-score=4.0.ckpt", "last.ckpt"]


def test_max_failures_outlives_a_removal_that_fails(tmp_path):
    class Sticky(ShardkeepIO):
        def remove_checkpoint(self, path):
            raise shardkeep.StorageError("The store is down.")

    with pytest.warns(shardkeep.CheckpointWarning, match="left behind.*down"):
        fit(tmp_path, 3, model=Model(), plugins=Sticky(max_failures=1))
    assert len(names(tmp_path)) == 4 and torch.load(tmp_path / "last.ckpt")["epoch"] == 2


def test_lightning_sees_what_is_saved_on_a_store_and_so_does_not_save_over_it(s3):
    url, _ = s3
    client, strategy = get_filesystem(url), ShardkeepStrategy(parallel_devices=[CPU])
    strategy.cluster_environment = LightningEnvironment()
    client.pipe(f"{url}/run/notes", b"x")
    changes = [
        ("a.ckpt", True, lambda path: ShardkeepIO().save_checkpoint({"n": 1}, path)),
        ("b.ckpt", True, lambda path: strategy.save_checkpoint({"n": 1}, path)),
        ("a.ckpt", False, ShardkeepIO().remove_checkpoint),
    ]
    for name, exists, change in changes:
        client.ls(f"{url}/run")  # As `ModelCheckpoint` does when it is set up.
        change(f"{url}/run/{name}")
        assert client.exists(f"{url}/run/{name}") == exists


def test_a_first_save_that_is_killed_does_not_keep_the_job_from_restarting(two, tmp_path):
    def job(rank):
        def copy_what_a_kill_would_leave(descriptor):
            if rank == 0 and not left.exists() and list(run.glob("*last.ckpt*/step-*/*")):
                ignored = shutil.ignore_patterns("*rank-*", "*manifest*")  # Still being renamed.
                with contextlib.suppress(FileExistsError):
                    shutil.copytree(run, left, ignore=ignored)
            fsync(descriptor)

        fsync, run, left = os.fsync, tmp_path / "run", tmp_path / "left"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", copy_what_a_kill_would_leave)
            fit(run, 1, strategy=ShardkeepStrategy())
        assert list(left.glob("*last.ckpt*/step-*")) and not list(left.glob("*last*/*/commit*"))
        torch.distributed.barrier()
        fit(left, 1, resume="last", strategy=ShardkeepStrategy())

    two.run(job)
    assert [name for name in names(tmp_path / "left") if "last" in name] == ["last.ckpt"]
    assert shardkeep.verify(tmp_path / "left/last.ckpt").step == 3


def test_a_mount_that_cannot_rename_a_directory_is_saved_to_in_place(tmp_path, monkeypatch):
    def rename(source, target):
        if os.path.isdir(source):
            refused.append(target)
            raise OSError(errno.EMFILE, "Too many open files")  # As gcsfuse answers.
        os.replace(source, target)

    refused, strategy = [], ShardkeepStrategy(parallel_devices=[CPU])
    strategy.cluster_environment = LightningEnvironment()
    monkeypatch.setattr(os, "rename", rename)
    for name in "ab":
        strategy.save_checkpoint({"name": name}, tmp_path / name)
    assert [shardkeep.load(tmp_path / it)["name"] for it in names(tmp_path)] == ["a", "b"]
    assert len(refused) == 1


def test_a_strategy_with_optimizers_saves_after_it_is_pickled(tmp_path):
    strategy = ShardkeepStrategy(metadata={"by": "us"}, parallel_devices=[CPU])
    strategy.cluster_environment = LightningEnvironment()
    strategy.optimizers = [torch.optim.AdamW([torch.ones(1)])]
    unpickled = pickle.loads(pickle.dumps(strategy))
    Trainer(accelerator="cpu", strategy=unpickled, logger=False)
    unpickled.save_checkpoint({"n": 1}, tmp_path / "last.ckpt")
    assert shardkeep.verify(tmp_path / "last.ckpt").metadata == {"by": "us"}


def test_a_plugin_that_the_strategy_would_ignore_gets_a_warning():
    with pytest.warns(shardkeep.CheckpointWarning, match="checkpoint_io"):
        ShardkeepStrategy(checkpoint_io=ShardkeepIO({"by": "us"}))


@pytest.mark.parametrize("typed", ["lr1..2", "other/../lr1..2"])
def test_a_link_is_replaced_and_what_it_leads_to_stays(tmp_path, typed):
    (tmp_path / "other").mkdir()
    ShardkeepIO().save_checkpoint({"n": 1}, tmp_path / "lr1..2/best.ckpt")
    for change in (
        lambda path: ShardkeepIO().save_checkpoint({"n": 2}, path),
        ShardkeepIO().remove_checkpoint,
    ):
        (last := tmp_path / "lr1..2/last.ckpt").unlink(missing_ok=True)
        last.symlink_to("best.ckpt")
        change(f"{tmp_path}/{typed}/last.ckpt")
        assert not last.is_symlink() and torch.load(tmp_path / "lr1..2/best.ckpt") == {"n": 1}


def test_metadata_that_json_cannot_hold_is_refused_before_training():
    with pytest.raises(shardkeep.UsageError, match="JSON"):
        ShardkeepStrategy(metadata={"when": object()})


def test_the_plugin_saves_prunes_and_resumes_on_s3(s3):
    url, _ = s3
    fit(f"{url}/run", 4, plugins=ShardkeepIO())
    trainer = fit(f"{url}/run", 6, plugins=ShardkeepIO(), resume="last")
    assert (trainer.ckpt_path, trainer.global_step) == (f"{url}/run/last.ckpt", 36)
    found = fsspec.filesystem("s3").find(url)
    assert [name.rpartition("/")[2] for name in found] == [
        KEPT[0],
        "epoch=5-score=0.5.ckpt",
        KEPT[2],
    ]


@pytest.mark.parametrize("zero", [False, True])
def test_the_strategy_stores_in_shares_what_stock_ddp_stores_on_rank_0(two, tmp_path, zero):
    run = tmp_path / "run"

    def job(rank, ours):
        strategy = ShardkeepStrategy(metadata={"by": "us"}) if ours else "ddp"
        fit(run, 4, model=Model(zero=zero), strategy=strategy)

    two.run(job, False)
    stock = run.rename(tmp_path / "stock")
    two.run(job, True)
    assert names(run) == names(stock) == KEPT
    for name in KEPT:
        shardkeep.export(run / name, tmp_path / "exported.ckpt")
        assert_same(torch.load(tmp_path / "exported.ckpt"), torch.load(stock / name))
    weights = Model.load_from_checkpoint(tmp_path / "exported.ckpt").state_dict()
    assert_same(weights, Model.load_from_checkpoint(stock / "last.ckpt").state_dict())
    (last,) = shardkeep.checkpoints(run / "last.ckpt")
    assert (last.step, last.world_size, last.metadata) == (12, 2, {"by": "us"})
    assert last.nbytes < 1.05 * (stock / "last.ckpt").stat().st_size
    shares = [sum(f.stat().st_size for f in run.glob(f"last.ckpt/*/rank-*{r}-*")) for r in (0, 1)]
    assert zero or min(shares) > 0.4 * last.nbytes


def test_the_strategy_resumes_exactly_and_on_another_number_of_devices(two, tmp_path):
    def job(rank, name, epochs, resume=None):
        trainer = fit(tmp_path / name, epochs, resume=resume, strategy=ShardkeepStrategy())
        return trainer.lightning_module.state_dict()

    straight, _ = two.run(job, "straight", 6)
    halfway, _ = two.run(job, "run", 4)
    last = tmp_path / "run/last.ckpt"
    assert_same(
        fit(tmp_path / "one", 4, resume=last, plugins=ShardkeepIO()).model.state_dict(), halfway
    )
    with Group(3) as three:
        assert_same(three.run(job, "three", 4, last)[2], halfway)
    assert_same(two.run(job, "run", 6, "last")[0], straight)
    assert names(tmp_path / "run") == [KEPT[0], "epoch=5-score=0.5.ckpt", "last.ckpt"]


def test_the_strategy_continues_a_stock_run_whose_last_checkpoint_is_a_file(two, tmp_path):
    two.run(lambda rank: fit(tmp_path, 4, strategy="ddp") and None)
    two.run(lambda rank: fit(tmp_path, 6, resume="last", strategy=ShardkeepStrategy()) and None)
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 5
    assert shardkeep.load(tmp_path / "epoch=5-score=0.5.ckpt")["epoch"] == 5


@pytest.mark.parametrize("shares", [False, True])
def test_saving_over_a_link_leaves_the_checkpoint_that_it_led_to(two, tmp_path, shares):
    def job(rank, epochs, **options):
        strategy = ShardkeepStrategy() if shares else DDPStrategy(checkpoint_io=ShardkeepIO())
        fit(tmp_path, epochs, strategy=strategy, **options)

    two.run(lambda rank: job(rank, 2, save_last="link"))
    two.run(lambda rank: job(rank, 3, resume="last"))
    assert shardkeep.load(tmp_path / KEPT[0])["epoch"] == 1
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 2


def test_the_plugin_continues_a_directory_and_gives_back_the_saved_types(tmp_path):
    shardkeep.save({"global_step": 1}, tmp_path / "last.ckpt")
    recent = collections.deque([1, 2], maxlen=2)
    checkpoint = {"global_step": 2, "state_dict": {"w": torch.ones(2)}, "own": {"recent": recent}}
    ShardkeepIO().save_checkpoint(checkpoint, tmp_path / "last.ckpt")
    loaded = ShardkeepIO().load_checkpoint(tmp_path / "last.ckpt")
    assert_same(loaded, checkpoint)
    assert loaded["own"]["recent"].maxlen == 2


def test_the_strategy_saves_prunes_and_resumes_on_s3(two, s3):
    url, options = s3

    def job(rank, epochs, resume):
        fsspec.config.conf["s3"] = options
        trainer = fit(f"{url}/run", epochs, resume=resume, strategy=ShardkeepStrategy())
        return trainer.ckpt_path, trainer.global_step

    assert two.run(job, 4, "last") == [(None, 12)] * 2
    assert two.run(job, 6, "last") == [(f"{url}/run/last.ckpt", 18)] * 2
    found = {name.split("/")[2] for name in fsspec.filesystem("s3").find(url)}
    assert sorted(found) == [KEPT[0], "epoch=5-score=0.5.ckpt", "last.ckpt"]


def test_a_failure_on_one_rank_is_raised_on_both_and_the_last_checkpoint_stands(two, tmp_path):
    def job(rank):
        def broken_disk(*_):
            raise OSError(errno.EIO, "Input/output error")

        trainer = fit(tmp_path, 1, strategy=ShardkeepStrategy(), save_last="link")
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(os, "fsync", broken_disk)
            with pytest.raises(shardkeep.StorageError, match="rank 1"):
                trainer.save_checkpoint(tmp_path / "epoch=0-score=5.0.ckpt", weights_only=True)
        trainer.lightning_module.hparams.extra = Vocabulary()
        with pytest.raises(shardkeep.UnsupportedStateError, match=r"parameters/extra.*ShardkeepIO"):
            trainer.save_checkpoint(tmp_path / "other.ckpt")

    two.run(job)
    assert names(tmp_path) == ["epoch=0-score=5.0.ckpt", "last.ckpt"]
    assert "optimizer_states" in shardkeep.load(tmp_path / "last.ckpt")


def test_the_example_trains_on_two_devices_and_exports(tmp_path):
    command = [sys.executable, torchrun.REPOSITORY / "examples/train_lightning.py", tmp_path]
    command += ["--fsdp2", "--epochs=2"]
    ran = subprocess.run(command, env=torchrun.environment(), capture_output=True, text=True)
    assert "exported.ckpt: width 256" in ran.stdout, ran.stderr
    assert shardkeep.verify(tmp_path / "last.ckpt").world_size == 2
