"""ShardkeepTrainer after a NaN, and under a launcher that restarts it."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import shardkeep
from harness import needs
from shardkeep.common import launcher

pytestmark = pytest.mark.slow
transformers = needs.module("transformers")
runs = needs.module("tests.support.trainer_runs")
get_last_checkpoint = transformers.trainer_utils.get_last_checkpoint


class Poison(transformers.TrainerCallback):
    """Makes the update of one step NaN, after a finite loss."""

    def __init__(self, step):
        self.step = step

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == self.step:
            model.model.norm.weight.grad[0] = torch.nan


def trained(*args, resume=None, poison=None, given=None, **options):
    given = {"callbacks": [Poison(poison)], **(given or {})}
    trainer = runs.trainer(*args, given=given, **options)
    trainer.train(resume)
    return trainer


def kept(folder):
    return [(it.step, "diverged" in it.marks) for it in shardkeep.checkpoints(folder)]


def folders(folder):
    return sorted(it.name for it in Path(folder).glob("checkpoint-*"))


@pytest.fixture(scope="module")
def never_diverged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return runs.outcome(trained(folder, transformers.Trainer, save_strategy="no"))


@pytest.mark.parametrize("by_folder", [False, True])
def test_the_last_healthy_step_is_kept_and_resumed(tmp_path, never_diverged, by_folder):
    with pytest.warns(shardkeep.CheckpointWarning, match="Step 6 has diverged: model/"):
        trained(tmp_path, poison=5, save_total_limit=1)
    assert kept(tmp_path) == [(4, False), (8, True)]
    assert folders(tmp_path) == ["checkpoint-4"]
    if by_folder:
        resumed = trained(tmp_path, resume=get_last_checkpoint(tmp_path), save_total_limit=1)
    else:
        with pytest.warns(shardkeep.CheckpointWarning, match="Fell back to step 4"):
            resumed = trained(tmp_path, resume=True, save_total_limit=1)
    runs.assert_equal(runs.outcome(resumed), never_diverged)
    assert kept(tmp_path) == [(8, False)]


def test_a_diverged_save_is_never_the_best(tmp_path):
    scores = {2: 0.5, 4: 0.1, 6: 0.9, 8: 0.2}
    with pytest.warns(shardkeep.CheckpointWarning, match="Step 6 has diverged"):
        trainer = trained(tmp_path, poison=5, scores=scores, save_total_limit=1)
    assert kept(tmp_path) == [(2, False), (4, False), (8, True)]
    state = trainer.state
    assert state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert (state.best_global_step, state.best_metric) == (2, 0.5)
    stock = runs.train_until(2, runs.trainer(tmp_path / "stock", transformers.Trainer))
    runs.assert_equal(runs.weights(trainer.model), runs.weights(stock.model))


@pytest.mark.filterwarnings("ignore:.*already holds step 8")
def test_a_first_save_that_has_diverged_gives_way_to_a_stock_folder(tmp_path, never_diverged):
    runs.train_until(2, runs.trainer(tmp_path, transformers.Trainer))
    with pytest.warns(shardkeep.CheckpointWarning, match="Step 4 has diverged"):
        trained(tmp_path, resume=True, poison=3)
    with pytest.warns(shardkeep.CheckpointWarning, match="checkpoint-2, since step 8 has diverged"):
        resumed = trained(tmp_path, resume=True)
    runs.assert_equal(runs.outcome(resumed), never_diverged)


def test_a_run_with_no_healthy_checkpoint_is_not_resumed(tmp_path):
    with pytest.warns(shardkeep.CheckpointWarning, match="Step 2 has diverged"):
        trained(tmp_path, poison=1, max_steps=2)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="No healthy checkpoint"):
        trained(tmp_path, resume="auto")


def test_the_check_can_be_turned_off(tmp_path):
    given = {"checkpointer_options": {"check_finite": False}}
    trained(tmp_path, poison=5, save_total_limit=1, given=given)
    assert (kept(tmp_path), folders(tmp_path)) == ([(8, False)], ["checkpoint-8"])


@pytest.mark.parametrize("source", ["folder", "path", "stock folder", "another run"])
def test_a_restart_does_not_go_back_to_the_named_checkpoint(
    tmp_path, monkeypatch, never_diverged, source
):
    def launch(restarts):
        monkeypatch.setattr(launcher, "_PROCESS", f"process {restarts}")
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        return runs.trainer(folder, save_total_limit=1)

    folder = tmp_path / "run"
    first = tmp_path / "other" if source == "another run" else folder
    kind = transformers.Trainer if source == "stock folder" else runs.ShardkeepTrainer
    runs.train_until(2, runs.trainer(first, kind))
    named = first if source == "another run" else first / "checkpoint-2"
    named = str(next(first.glob("step-*")) if source == "path" else named)
    runs.train_until(6, launch(0), named)
    assert kept(folder) == [(6, False)]
    restarted = launch(1)
    restarted.add_callback(runs.Stop(2))
    with pytest.warns(shardkeep.CheckpointWarning, match="does not go back again"):
        restarted.train(named)
    runs.assert_equal(runs.outcome(restarted), never_diverged)


def test_after_a_rollback_the_last_folder_is_that_of_the_run(tmp_path):
    trained(tmp_path)
    runs.train_until(4, runs.trainer(tmp_path), str(tmp_path / "checkpoint-2"))
    assert folders(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_no_folder_in_a_shared_one_follows_the_umask(tmp_path):
    class Preempt(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            callbacks = trainer.callback_handler.callbacks
            (manager,) = (it.jit_manager for it in callbacks if hasattr(it, "jit_manager"))
            manager.is_checkpoint_requested = state.global_step == 2

    tmp_path.chmod(0o775)
    umask = os.umask(0o022)
    try:
        given = {"callbacks": [Preempt()]}
        trainer = runs.trainer(tmp_path / "run", given=given, enable_jit_checkpoint=True)
        trainer.train()
    finally:
        os.umask(umask)
    assert folders(tmp_path / "run") == ["checkpoint-2", "checkpoint-3"]
    assert {stat.S_IMODE(it.stat().st_mode) for it in tmp_path.rglob("*") if it.is_dir()} == {0o775}


def test_a_stock_folder_without_this_ranks_generators_replays_no_draw(tmp_path):
    class Draws(transformers.TrainerCallback):
        def on_step_begin(self, *args, **_):
            draws.append(torch.rand(()).item())

    draws, given = [], {"callbacks": [Draws()]}
    runs.train_until(2, runs.trainer(tmp_path, transformers.Trainer, given=given))
    for rank in range(2):  # As two ranks would have left it.
        folder = tmp_path / "checkpoint-2"
        shutil.copy(folder / "rng_state.pth", folder / f"rng_state_{rank}.pth")
    (folder / "rng_state.pth").unlink()
    trained(tmp_path, resume=True, given=given)
    assert len(set(draws)) == len(draws)
