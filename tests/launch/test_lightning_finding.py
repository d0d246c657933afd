"""What "last", "hpc" and "best" stand for, on a disk and on a URL."""

import os
import pickle
import subprocess
import sys
import uuid

import fsspec
import pytest
import torch

import shardkeep
from harness import needs, torchrun

needs.module("lightning")

from lightning import Fabric, Trainer  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint  # noqa: E402

from shardkeep.launch.lightning import ShardkeepIO, ShardkeepStrategy  # noqa: E402
from tests.support.lightning_runs import Model, fit  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield str(tmp_path)
        return
    url, options = request.getfixturevalue("bucket")
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    yield f"{url}/run"
    fsspec.get_filesystem_class("s3").clear_instance_cache()


class Counting(Model):
    steps = 0

    def on_train_batch_end(self, *_):
        self.steps += 1


def train(root, epochs, resume=None, callback=None):
    """With no `dirpath`. Return the trainer, and the number of steps that this call made."""
    callback = callback or ModelCheckpoint(save_last=True)
    trainer = Trainer(
        default_root_dir=root, max_epochs=epochs, callbacks=callback, plugins=ShardkeepIO(), **QUIET
    )
    data = torch.utils.data.DataLoader(torch.ones(8, 8), 4)
    trainer.fit(model := Counting(width=8), data, ckpt_path=resume)
    return trainer, model.steps


def save_as_directory(trainer, path):
    shardkeep.save(trainer._checkpoint_connector.dump_checkpoint(), path)


def write(path):
    with fsspec.open(path, "wb") as file:
        file.write(b"unfinished")


def leave_unfinished(path):
    write(f"{path}/step-00000009-1-{uuid.uuid4().hex[:22]}-0/rank-00000-0.shard")


def test_last_is_the_newest_that_is_whole_whether_a_file_or_a_directory(root):
    assert train(root, 1, "last")[1] == 2
    trainer, steps = train(root, 2, "last")
    assert (trainer.ckpt_path, steps) == (f"{root}/checkpoints/last.ckpt", 2)
    save_as_directory(train(f"{root}/other", 3)[0], f"{root}/checkpoints/last-v1.ckpt")
    leave_unfinished(f"{root}/checkpoints/last-v2.ckpt")
    with pytest.warns(shardkeep.CheckpointWarning, match="last-v2.ckpt holds no checkpoint"):
        trainer, steps = train(root, 4, "last", ModelCheckpoint(save_top_k=0))
    assert (trainer.ckpt_path, steps) == (f"{root}/checkpoints/last-v1.ckpt", 2)


def test_hpc_is_the_highest_that_is_whole(root):
    for epochs, number in ((1, 9), (2, 10)):
        save_as_directory(train(f"{root}/other", epochs)[0], f"{root}/hpc_ckpt_{number}.ckpt")
    write(f"{root}/.hpc_ckpt_11.ckpt.0123.tmp")
    leave_unfinished(f"{root}/hpc_ckpt_12.ckpt")
    with pytest.warns(shardkeep.CheckpointWarning, match="hpc_ckpt_12.ckpt holds no checkpoint"):
        trainer, steps = train(root, 3, "hpc")
    assert (trainer.ckpt_path, steps) == (f"{root}/hpc_ckpt_10.ckpt", 2)


def test_a_checkpoint_that_was_saved_on_an_exception_is_resumed_unasked(root):
    save_as_directory(train(f"{root}/other", 1)[0], f"{root}/on_exception.ckpt")
    trainer, steps = train(root, 2, callback=OnExceptionCheckpoint(root))
    assert (trainer.ckpt_path, steps) == (f"{root}/on_exception.ckpt", 2)


def test_best_is_known_after_a_resume_from_last(root):
    fit(root, 3, plugins=ShardkeepIO())
    trainer = fit(root, 4, resume="last", plugins=ShardkeepIO())
    trainer.lightning_module.forward = lambda inputs: inputs
    trainer.predict(dataloaders=torch.utils.data.DataLoader(torch.ones(1, 1)), ckpt_path="best")
    assert trainer.ckpt_path == f"{root}/epoch=1-score=1.0.ckpt"


def test_a_storage_that_refuses_to_list_is_an_error_and_no_fresh_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    train(tmp_path, 1)
    monkeypatch.setattr(os, "scandir", refuse)
    with pytest.raises(shardkeep.StorageError, match="checkpoints"):
        train(tmp_path, 2, "last")


def test_a_spawned_rank_finds_last_too():
    code = """
import pickle, sys, fsspec
trainer = pickle.load(sys.stdin.buffer)
fsspec.filesystem("memory").pipe("/run/last.ckpt", b"x")
print(trainer._checkpoint_connector._select_ckpt_path("fit", "last", True, True))
"""
    callback = ModelCheckpoint("memory://run", save_last=True)
    trainer = Trainer(callbacks=callback, plugins=ShardkeepIO(), **QUIET)
    printed = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(trainer), env=torchrun.environment()
    )
    assert printed.strip() == b"memory://run/last.ckpt"


@pytest.mark.parametrize("option", ["plugins", "strategy"])
def test_fabric_loads_what_it_has_saved_and_raises_where_there_is_nothing(root, option):
    ours = ShardkeepIO() if option == "plugins" else ShardkeepStrategy()
    fabric = Fabric(accelerator="cpu", devices=1, **{option: ours})
    with pytest.raises((FileNotFoundError, shardkeep.CheckpointNotFoundError)):
        fabric.strategy.load_checkpoint(f"{root}/last.ckpt")
    fabric.strategy.save_checkpoint(f"{root}/last.ckpt", {"step": 7})
    assert fabric.strategy.load_checkpoint(f"{root}/last.ckpt") == {"step": 7}
