"""The real Trainer and TRL's on two ranks: killed in a save, resumed, and held against stock."""

import shutil
from pathlib import Path

import pytest
import torch

import shardkeep
from harness import needs
from harness.ranks import Group, RankFailed

pytestmark = pytest.mark.slow
transformers = needs.module("transformers")
needs.module("trl")
runs = needs.module("tests.support.trainer_runs")

LAYOUTS = ("ddp", "fsdp2", "sft")


def never_stopped(rank, layout, folder, pretrained):
    trainer = runs.on_ranks(layout, folder, pretrained, stock=True, save_strategy="no")
    trainer.train()
    return runs.outcome(trainer)


def killed(rank, layout, folder, pretrained):
    if rank == 1:
        runs.die_in_the_save_of(6)
    runs.on_ranks(layout, folder, pretrained).train()


def resumed(rank, layout, folder, pretrained):
    trainer = runs.on_ranks(layout, folder, pretrained)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model(folder / "final")
    return runs.outcome(trainer)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    runs.base_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def groups():
    """The last is the live one. Starting one takes seconds, so each serves until a kill."""
    started = [Group(2)]
    yield started
    started[-1].close()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_killed_in_a_save_ends_as_one_of_stock_that_never_stopped(
    groups, pretrained, tmp_path, layout
):
    expected = groups[-1].run(never_stopped, layout, tmp_path / "stock", pretrained)
    folder = tmp_path / "ours"
    groups[-1].start(killed, layout, folder, pretrained)
    with pytest.raises(RankFailed, match="rank 1: the process died"):
        groups[-1].results(dead=[0])
    groups[-1].close()
    groups.append(Group(2))
    assert [it.step for it in shardkeep.checkpoints(folder)] == [2, 4]
    assert list(folder.glob("step-00000006-*"))

    actual = groups[-1].run(resumed, layout, folder, pretrained)
    runs.assert_equal(actual, expected)
    assert len(actual[0]["losses"]) == 8
    assert [it.step for it in shardkeep.checkpoints(folder)] == [2, 4, 6, 8]
    if layout == "sft":
        base = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
        final = needs.module("peft").PeftModel.from_pretrained(base, folder / "final")
        assert all("lora_" in name for name in shardkeep.load(folder, only="model"))
        assert (folder / "README.md").exists()  # TRL's own `_save_checkpoint` writes it.
    else:
        final = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    runs.assert_equal(runs.weights(final), expected[0]["weights"])


class Probe(transformers.TrainerCallback):
    """Takes the Trainer's outcome as training begins."""

    def __init__(self, trainer):
        self.trainer = trainer
        trainer.add_callback(self)

    def on_train_begin(self, *args, **_):
        self.outcome = runs.outcome(self.trainer)


def test_a_run_moves_between_fsdp2_and_one_process(groups, pretrained, tmp_path):
    def begin(rank):
        return runs.outcome(runs.train_until(2, runs.on_ranks("fsdp2", tmp_path, pretrained)))

    def end(rank):
        probe = Probe(runs.on_ranks("fsdp2", tmp_path, pretrained))
        probe.trainer.train(True)
        return probe.outcome, probe.trainer.state.global_step

    on_two, _ = groups[-1].run(begin)
    probe = Probe(runs.trainer(tmp_path))
    runs.train_until(4, probe.trainer, True)
    runs.assert_equal(probe.outcome, on_two)
    for began_with, step in groups[-1].run(end):
        runs.assert_equal(began_with, runs.outcome(probe.trainer))
        assert step == 8


def test_each_step_has_the_same_samples_and_new_draws_at_another_world_size(groups, tmp_path):
    def steps(rank, folder, until, resume, kind=runs.ShardkeepTrainer):
        """This rank's samples in each step, and the generator's state at each batch."""
        seen, states = {}, []

        class Recording(kind):
            def training_step(self, model, inputs, *args):
                seen.setdefault(self.state.global_step, []).extend(inputs["input_ids"].tolist())
                states.append(torch.get_rng_state().numpy().tobytes())
                return super().training_step(model, inputs, *args)

        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        if rank is not None:
            runs.as_under_torchrun()
            sizes["gradient_accumulation_steps"] = 1
        trainer = runs.trainer(tmp_path / folder, Recording, max_steps=12, **sizes)
        runs.train_until(until, trainer, resume)
        return seen, states

    parts = [
        *groups[-1].run(steps, "run", 2, None),
        steps(None, "run", 8, True),
        *groups[-1].run(steps, "run", 11, True),
    ]
    expected, _ = steps(None, "stock", 11, None, transformers.Trainer)
    for step, samples in expected.items():
        assert sorted(it for seen, _ in parts for it in seen.get(step, ())) == sorted(samples)
    of_rank_0 = [state for _, states in (parts[0], parts[2], parts[3]) for state in states]
    assert len(set(of_rank_0)) == len(of_rank_0)


def test_the_best_model_is_loaded_under_fsdp2(groups, pretrained, tmp_path):
    def run(rank):
        scores = {2: 0.1, 4: 0.9, 6: 0.5, 8: 0.2}
        best = runs.on_ranks("fsdp2", tmp_path, pretrained, scores=scores, save_total_limit=2)
        best.train()
        options = {"stock": True, "save_strategy": "no", "load_best_model_at_end": False}
        stock = runs.on_ranks("fsdp2", tmp_path / "stock", pretrained, scores=scores, **options)
        runs.assert_equal(runs.weights(best.model), runs.weights(runs.train_until(4, stock).model))
        return best.state.best_model_checkpoint

    paths = groups[-1].run(run)
    kept = shardkeep.checkpoints(tmp_path)
    assert [it.step for it in kept] == [4, 8]
    assert paths == [str(tmp_path / "checkpoint-4")] * 2


def test_a_tie_that_fsdp2_would_leave_stale_is_a_warning(groups, tmp_path):
    model = runs.base_model()
    model.resize_token_embeddings(runs.VOCABULARY + 1, mean_resizing=False)
    model.save_pretrained(tmp_path / "odd")

    def run(rank):
        with pytest.warns(shardkeep.CheckpointWarning, match="63 rows do not divide among 2"):
            runs.on_ranks("fsdp2", tmp_path, tmp_path / "odd")

    groups[-1].run(run)


def test_stock_folders_of_two_ranks_resume_under_ddp_and_fsdp2(groups, pretrained, tmp_path):
    folder = tmp_path / "ddp"

    def stock(rank):
        trainer = runs.on_ranks("ddp", folder, pretrained, stock=True)
        trainer.train()
        return runs.outcome(trainer)

    def ours(rank, layout):
        probe = Probe(runs.on_ranks(layout, tmp_path / layout, pretrained))
        with pytest.warns(shardkeep.CheckpointWarning, match="6, past.*generators of rank 1"):
            probe.trainer.train(True)
        return probe.outcome, runs.outcome(probe.trainer)

    expected = groups[-1].run(stock)
    (folder / "checkpoint-8" / "rng_state_1.pth").unlink()
    shutil.copytree(folder, tmp_path / "fsdp2")
    ddp, fsdp2 = groups[-1].run(ours, "ddp"), groups[-1].run(ours, "fsdp2")
    runs.assert_equal([end for _, end in ddp], expected)
    runs.assert_equal(fsdp2[0][0], ddp[0][0])


def test_every_rank_finds_the_files_that_a_subclass_wrote_on_any(groups, pretrained, tmp_path):
    def run(rank):
        class Noting(runs.ShardkeepTrainer):
            def _save_checkpoint(self, model, trial):
                super()._save_checkpoint(model, trial)
                folder = f"{self._get_output_dir(trial)}/checkpoint-{self.state.global_step}"
                with open(f"{folder}/note-{rank}", "w") as file:
                    file.write(f"{rank} at {self.state.global_step}")

            def _load_optimizer_and_scheduler(self, checkpoint):
                super()._load_optimizer_and_scheduler(checkpoint)
                self.notes = sorted(it.read_text() for it in Path(checkpoint).glob("n*"))

        runs.as_under_torchrun()
        runs.train_until(4, runs.trainer(tmp_path, Noting))
        trainer = runs.trainer(tmp_path, Noting)
        trainer.train(True)
        return trainer.notes

    assert groups[-1].run(run) == [["0 at 4", "1 at 4"]] * 2
