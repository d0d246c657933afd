"""What people do with `checkpoint-N`. Each workflow runs on stock Trainer's output and on ours."""

import itertools
import json
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shardkeep
from harness import needs
from harness.ranks import Group, RankFailed
from shardkeep.offline import sharded_folder
from tests.support import faults

pytestmark = pytest.mark.slow
transformers = needs.module("transformers")
peft = needs.module("peft")
runs = needs.module("tests.support.trainer_runs")
huggingface = needs.module("shardkeep.launch.huggingface")

Stock, Ours = transformers.Trainer, runs.ShardkeepTrainer
AutoModel = transformers.AutoModelForCausalLM
SCORES = {2: 0.1, 4: 0.9, 6: 0.5, 8: 0.2}
TO_RESUME = ("optimizer", "scheduler", "rng_state", "step-", "shardkeep.json")


class Uploader(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        name = f"checkpoint-{state.global_step}"
        if state.is_world_process_zero:
            shutil.copytree(Path(args.output_dir, name), Path(f"{args.output_dir}-uploads", name))


def make(folder, kind, setup, *, callbacks=(), **changes):
    """The Trainer of this process, which may be one of two ranks."""
    sharding = {}
    if torch.distributed.is_initialized() and setup.ranks == 2:
        from transformers.distributed import DistributedConfig

        runs.as_under_torchrun()
        sharding["distributed_config"] = DistributedConfig(fsdp_size=2)
    if kind is Stock:  # It cannot save an optimizer under FSDP2.
        sharding = {}
    model = AutoModel.from_pretrained(setup.pretrained, **sharding)
    model = runs.with_lora(model) if setup.has_lora else model
    given = {"processing_class": runs.tokenizer(), "callbacks": list(callbacks)}
    return runs.trainer(folder, kind, model=model, given=given, **changes)


def train_both(rank, setup):
    weights = {}
    if setup.ranks == 2:  # So that they share even these few bytes.
        sharded_folder.MIN_SHARE_BYTES = 1

    class Notes(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, **_):
            weights[Path(args.output_dir).name, state.global_step] = runs.weights(model)

    for name, kind in {"stock": Stock, "ours": Ours}.items():
        options = {"scores": SCORES, "save_total_limit": 3, "load_best_model_at_end": False}
        callbacks = [Uploader(), Notes()]
        trainer = make(setup.folder / name, kind, setup, callbacks=callbacks, **options)
        trainer.train()
    return weights, runs.outcome(trainer)


@pytest.fixture(scope="module")
def two_ranks():
    with Group(2) as group:
        yield group


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    runs.base_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["full", "lora", "full, fsdp2", "lora, fsdp2"])
def run(request, tmp_path_factory, pretrained):
    """A finished run of each Trainer, in `folder / "stock"` and `folder / "ours"`."""
    setup = SimpleNamespace(
        folder=tmp_path_factory.mktemp("run"),
        pretrained=pretrained,
        has_lora="lora" in request.param,
        ranks=2 if "fsdp2" in request.param else 1,
    )
    if setup.has_lora and setup.ranks == 2 and peft.__version__.startswith("0.20."):
        pytest.skip("this PEFT sizes an adapter by the rank's shard of the weight")
    group = request.getfixturevalue("two_ranks") if setup.ranks == 2 else None

    def on_each_rank(job, *args):
        return group.run(job, setup, *args)[0] if group else job(0, setup, *args)

    weights, outcome = on_each_rank(train_both)
    return SimpleNamespace(
        **vars(setup), weights=weights, outcome=outcome, on_each_rank=on_each_rank
    )


def opened(run, folder):
    if run.has_lora:
        model = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(run.pretrained), folder)
    else:
        model, info = AutoModel.from_pretrained(folder, output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"]
    return runs.weights(model)


def steps_of(output_dir):
    return sorted(int(it.name.split("-")[-1]) for it in Path(output_dir).glob("*checkpoint-*"))


@pytest.mark.parametrize("trainer", ["stock", "ours"])
def test_each_folder_and_each_upload_opens_as_the_model_of_its_step(run, trainer):
    kept, uploads = run.folder / trainer, run.folder / f"{trainer}-uploads"
    assert (steps_of(kept), steps_of(uploads)) == ([4, 6, 8], [2, 4, 6, 8])
    for folder in (*kept.glob("checkpoint-*"), *uploads.iterdir()):
        state = json.loads((folder / "trainer_state.json").read_bytes())
        assert folder.name == f"checkpoint-{state['global_step']}"
        runs.assert_equal(opened(run, folder), run.weights[trainer, state["global_step"]])
        assert transformers.AutoTokenizer.from_pretrained(folder)("w7")["input_ids"] == [7]


@pytest.mark.parametrize("trainer", ["stock", "ours"])
def test_the_last_and_the_best_folder_are_found_and_generate(run, trainer):
    last = transformers.trainer_utils.get_last_checkpoint(run.folder / trainer)
    best = json.loads(Path(last, "trainer_state.json").read_bytes())["best_model_checkpoint"]
    assert [int(it.split("-")[-1]) for it in (last, best)] == [8, 4]
    generate = transformers.pipeline("text-generation", best, tokenizer=best, device="cpu")
    assert generate("w7", max_new_tokens=2)[0]["generated_text"].startswith("w7")


def test_the_small_files_are_those_of_stock(run):
    def files(trainer):
        found = (run.folder / trainer / "checkpoint-8").iterdir()
        small = (it for it in found if ".safetensors" not in it.name)
        return {it.name: it for it in small if not it.name.startswith(TO_RESUME)}

    stock, ours = files("stock"), files("ours")
    assert ours.keys() == stock.keys()
    for name in stock.keys() - {"trainer_state.json", "training_args.bin"}:
        read = json.loads if name.endswith(".json") else bytes
        expected, actual = (read(it[name].read_bytes()) for it in (stock, ours))
        if name == "adapter_config.json":  # PEFT writes a set, in any order.
            for it in (expected, actual):
                it["target_modules"].sort()
        assert actual == expected, name
    arguments = torch.load(ours["training_args.bin"], weights_only=False)
    assert arguments.learning_rate == 1e-2


def resume(rank, setup, folder, kind, wanted=True):
    trainer = make(folder, kind, setup, scores=SCORES, load_best_model_at_end=False)
    trainer.add_callback(runs.Stop(2))  # It must not begin again.
    trainer.train(wanted)
    return runs.outcome(trainer)


def test_one_folder_that_is_copied_to_a_new_output_dir_resumes(run, tmp_path):
    shutil.copytree(run.folder / "ours" / "checkpoint-4", tmp_path / "checkpoint-4")
    runs.assert_equal(run.on_each_rank(resume, tmp_path, Ours), run.outcome)
    assert steps_of(tmp_path) == [4, 6, 8]


def test_deleting_a_folder_discards_its_step_and_frees_its_room(run, tmp_path):
    output_dir = shutil.copytree(run.folder / "ours", tmp_path / "run", symlinks=True)
    shutil.rmtree(output_dir / "checkpoint-8")
    assert not [it for it in output_dir.glob("step-00000008-*/*") if it.exists()]
    assert faults.steps_in(output_dir) == [4, 6]
    runs.assert_equal(run.on_each_rank(resume, output_dir, Ours), run.outcome)
    assert shardkeep.checkpoints(output_dir)[-1].parent.startswith("step-00000006")
    assert len(list(output_dir.glob("step-*"))) == 3


def test_stock_trainer_fails_on_our_folder_and_resumes_its_export(run, tmp_path):
    def fail(rank, setup):
        with pytest.raises(pickle.UnpicklingError, match="with_ShardkeepTrainer"):
            resume(rank, setup, tmp_path / "fails", Stock, str(ours))

    ours = run.folder / "ours" / "checkpoint-4"
    run.on_each_rank(fail)
    huggingface.export_stock_checkpoint(ours, tmp_path / "back" / "checkpoint-4")
    assert os.listdir(tmp_path / "back") == ["checkpoint-4"]
    actual = run.on_each_rank(resume, tmp_path / "back", Stock)
    tolerance = 1e-5 * (run.ranks - 1)  # DDP and FSDP2 sum the gradients' norm in other orders.
    torch.testing.assert_close(actual, run.outcome, rtol=0, atol=tolerance)


def test_the_ranks_share_the_weights(run):
    files = list((run.folder / "ours" / "checkpoint-8").glob("*.safetensors"))
    assert len(files) == (1 if run.has_lora else run.ranks)


# What only ours has, in one process.


def train(folder, kind=Ours, resume=None, *, given=None, **changes):
    trainer = runs.trainer(folder, kind, given=given, **changes)
    trainer.train(resume)
    return trainer


def test_a_folder_appears_whole_while_training_goes_on(tmp_path, monkeypatch):
    from shardkeep.launch._core import model_folder

    steps, write = threading.Semaphore(0), model_folder.write

    def write_late(*args):
        write(*args)
        assert steps.acquire(timeout=60)

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                assert not list(tmp_path.glob("checkpoint-*"))
                steps.release(2)

    monkeypatch.setattr(model_folder, "write", write_late)
    train(tmp_path, given={"callbacks": [Watcher()]}, max_steps=4)
    assert steps_of(tmp_path) == [2, 4]


def test_a_folder_that_fails_costs_no_checkpoint_and_is_written_at_the_resume(
    tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("shardkeep.launch._core.model_folder.write", lambda *_: faults.refuse(28))
        with pytest.warns(shardkeep.CheckpointWarning, match="checkpoint-2` could not be written"):
            first = runs.train_until(2, runs.trainer(tmp_path))
        with pytest.raises(OSError, match="No space"), pytest.warns(shardkeep.CheckpointWarning):
            train(tmp_path / "read", given={"callbacks": [Uploader()]})
    assert (faults.steps_in(tmp_path), steps_of(tmp_path)) == ([2], [])
    train(tmp_path, resume=True, max_steps=4)
    saved = AutoModel.from_pretrained(tmp_path / "checkpoint-2")
    runs.assert_equal(runs.weights(saved), runs.weights(first.model))


def test_without_hub_files_a_folder_has_all_but_the_weights(tmp_path):
    train(tmp_path, given={"hub_files": False}, max_steps=2)
    folder = tmp_path / "checkpoint-2"
    assert (folder / "config.json").exists() and not list(folder.glob("*.safetensors"))
    with pytest.raises(shardkeep.UsageError, match="export_pretrained"):
        huggingface.export_stock_checkpoint(folder, tmp_path / "stock")
    huggingface.export_pretrained(folder, folder)
    huggingface.export_stock_checkpoint(folder, tmp_path / "stock")
    assert train(tmp_path / "on", Stock, str(tmp_path / "stock")).state.global_step == 8


def test_with_another_root_a_folder_names_its_checkpoint(tmp_path):
    given, folder = {"checkpointer_options": {"root": tmp_path / "root"}}, tmp_path / "out"
    whole = train(folder, given=given)
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="only the files for inference"):
        shardkeep.load(folder / "checkpoint-4")
    with pytest.raises(shardkeep.CorruptCheckpointError, match="root/step-00000004"):
        train(tmp_path / "fork", resume=folder / "checkpoint-4")
    with pytest.raises(shardkeep.UsageError, match="Pass `root="):
        huggingface.export_stock_checkpoint(folder / "checkpoint-4", tmp_path / "stock")
    huggingface.export_stock_checkpoint(
        folder / "checkpoint-4", tmp_path / "stock", root=tmp_path / "root"
    )
    stock = train(tmp_path / "on", Stock, str(tmp_path / "stock"))
    ours = train(folder, resume=folder / "checkpoint-4", given=given)
    runs.assert_equal([runs.outcome(stock), runs.outcome(ours)], [runs.outcome(whole)] * 2)


def test_the_links_of_release_0_2_resume_and_go_with_their_checkpoints(tmp_path):
    given = {"checkpointer_options": {"root": tmp_path / "run"}}
    runs.train_until(4, runs.trainer(tmp_path / "elsewhere", given=given))
    for it in shardkeep.checkpoints(tmp_path / "run"):
        (tmp_path / "run" / f"checkpoint-{it.step}").symlink_to(Path(it.path).name)
    ours = train(tmp_path / "run", resume=tmp_path / "run" / "checkpoint-4", save_total_limit=3)
    runs.assert_equal(runs.outcome(ours), runs.outcome(train(tmp_path / "stock", Stock)))
    assert steps_of(tmp_path / "run") == faults.steps_in(tmp_path / "run") == [4, 6, 8]


def test_a_folder_of_another_run_is_set_aside_and_not_deleted(tmp_path):
    stock = train(tmp_path, Stock, max_steps=2, learning_rate=0.5)
    train(tmp_path, save_total_limit=1)
    (aside,) = tmp_path.glob("_old-checkpoint-2-*")
    runs.assert_equal(runs.weights(AutoModel.from_pretrained(aside)), runs.weights(stock.model))


def test_a_subclass_that_saves_its_own_way_fills_the_folder(tmp_path):
    class Mine(Ours):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(self.model.state_dict(), Path(output_dir, "mine.pt"))

    with pytest.warns(shardkeep.CheckpointWarning, match=r"resume does not go through Mine\._save"):
        trainer = train(tmp_path, Mine, max_steps=2)
    saved = torch.load(tmp_path / "checkpoint-2" / "mine.pt")
    runs.assert_equal(dict(saved), runs.weights(trainer.model))


def test_a_plain_module_gets_the_weights_that_stock_writes(tmp_path):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = torch.nn.Embedding(runs.VOCABULARY, 4)

        def forward(self, input_ids, labels):
            return {"loss": self.table(input_ids).square().mean()}

    load_file = needs.module("safetensors.torch").load_file
    for kind in (Stock, Ours):
        train(tmp_path / kind.__name__, kind, model=Plain(), max_steps=2)
    runs.assert_equal(*map(load_file, tmp_path.glob("*/checkpoint-2/model.safetensors")))


def test_a_limit_of_one_needs_no_save(tmp_path):
    train(tmp_path, save_strategy="no", save_total_limit=1)
    assert faults.steps_in(tmp_path) == steps_of(tmp_path) == []


def test_keep_every_needs_no_limit(tmp_path):
    given = {"checkpointer_options": {"keep_every": 4}}
    train(tmp_path, given=given, scores={2: 0.9, 4: 0.1, 6: 0.1, 8: 0.1})
    assert faults.steps_in(tmp_path) == steps_of(tmp_path) == [2, 4, 8]


def test_writing_a_folder_runs_no_hook_of_the_model_beside_training(tmp_path):
    """FSDP2's hook would shard the weights in the middle of a forward pass."""
    model, threads = runs.base_model(), set()
    model.lm_head.register_state_dict_pre_hook(lambda *_: threads.add(threading.current_thread()))
    train(tmp_path, model=model, max_steps=2)
    assert threads == {threading.current_thread()}


def test_a_folder_that_stock_trainer_has_saved_into_is_stocks(tmp_path):
    train(tmp_path / "out", max_steps=4)
    stock = runs.train_until(4, runs.trainer(tmp_path / "out", Stock, learning_rate=0.5))
    folder = tmp_path / "out" / "checkpoint-4"
    loaded = shardkeep.load(folder, only="model")["model.norm.weight"]
    assert torch.equal(loaded, stock.model.model.norm.weight)
    expected = runs.outcome(train(tmp_path / "whole", Stock, learning_rate=0.5))
    by_path = train(tmp_path / "fork", resume=folder, learning_rate=0.5)
    with pytest.warns(shardkeep.CheckpointWarning, match="new run"):
        newest = train(tmp_path / "out", resume=True, learning_rate=0.5, save_total_limit=1)
    runs.assert_equal([runs.outcome(by_path), runs.outcome(newest)], [expected] * 2)
    assert (folder / "model.safetensors").exists()


def test_steps_that_a_rollback_has_left_do_not_come_back(tmp_path):
    train(tmp_path)
    runs.train_until(6, runs.trainer(tmp_path), str(tmp_path / "checkpoint-4"))
    assert [it.step for it in shardkeep.checkpoints(tmp_path, all=True)] == [2, 4, 6, 8, 6]
    shutil.rmtree(tmp_path / "checkpoint-6")
    assert runs.train_until(4, runs.trainer(tmp_path), True).state.global_step == 4
    (aside,) = tmp_path.glob("_old-checkpoint-8-*")
    assert shardkeep.verify(aside).step == 8
    for folder in list(tmp_path.glob("*checkpoint-*")):
        shutil.rmtree(folder)
    runs.train_until(0, runs.trainer(tmp_path), "auto")


class WithEma(Ours):
    """Writes straight into `output_dir`, and not into `_get_output_dir`."""

    files = ("ema.txt", "ema/state.txt", "model-ema.safetensors")

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        for name in self.files:
            file = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{self.state.global_step} {self.args.learning_rate}")
        os.utime(file, (0, 0))  # As after `shutil.copy2`.

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        (self.ema,) = {Path(resume_from_checkpoint, it).read_text() for it in WithEma.files}


def die_at_a_rename(rank, folder, count):
    def hook(event, details):
        is_of_folder = event == "os.rename" and f"{folder}/checkpoint-2" in str(details[:2])
        if is_of_folder and next(renames) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    renames = itertools.count()
    sys.addaudithook(hook)
    train(folder, WithEma, max_steps=2)


@pytest.mark.parametrize("count", [1, 2])
def test_what_a_subclass_writes_into_the_real_folder_survives_a_kill(tmp_path, count):
    with Group(1) as group, pytest.raises(RankFailed):
        group.run(die_at_a_rename, tmp_path, count)
    assert not (tmp_path / "checkpoint-2/config.json").exists()
    assert train(tmp_path, WithEma, True, max_steps=4).ema == "2 0.01"


@pytest.mark.filterwarnings("ignore:.*It starts a new run")
@pytest.mark.parametrize("first", [Stock, WithEma])
def test_it_also_leaves_the_folder_of_an_earlier_save_of_that_step(tmp_path, first):
    train(tmp_path, first, max_steps=2, learning_rate=0.5)
    (tmp_path / "checkpoint-2/notes.txt").write_text("of the first run")
    train(tmp_path, WithEma, max_steps=2)
    assert train(tmp_path, WithEma, True, max_steps=4).ema == "2 0.01"
    (notes,) = tmp_path.glob("*/notes.txt")
    assert notes.parent.name.startswith("_old-checkpoint-2-")


def test_a_name_that_the_folder_has_too_costs_no_other_file_and_no_room_for_good(tmp_path):
    class Mine(WithEma):
        files = (*WithEma.files, "config.json", "model-00001-of-00001.safetensors")

    train(tmp_path, Mine, max_steps=2)
    assert set(os.listdir(tmp_path / "checkpoint-2/_displaced")) == set(Mine.files[-2:])
    assert train(tmp_path, Mine, True, max_steps=4, save_total_limit=1).ema == "2 0.01"
    assert [it.name for it in tmp_path.glob("*checkpoint-*")] == ["checkpoint-4"]


@pytest.mark.parametrize("hub_files", [True, False])
def test_what_had_the_name_of_a_folder_before_the_job_outlasts_retention(tmp_path, hub_files):
    runs.base_model().save_pretrained(folder := tmp_path / "checkpoint-2")
    (folder / "ema").mkdir()
    (folder / "ema/notes.txt").write_text("The job writes into this directory too.")
    before = {it.relative_to(folder) for it in folder.rglob("*")}
    train(tmp_path, WithEma, max_steps=4, save_total_limit=1, given={"hub_files": hub_files})
    (aside,) = tmp_path.glob("_old-checkpoint-2-*")
    assert {it.relative_to(aside) for it in aside.rglob("*")} == before


def test_what_a_subclass_writes_into_the_real_folder_stays_and_is_there_at_the_resume(tmp_path):
    runs.train_until(4, runs.trainer(tmp_path, WithEma))
    assert train(tmp_path, WithEma, True, save_total_limit=1).ema == "4 0.01"
    assert steps_of(tmp_path) == [8]
    assert {"ema.txt", "config.json"} < set(os.listdir(tmp_path / "checkpoint-8"))


def test_folders_that_are_copied_to_a_new_output_dir_keep_their_best_and_are_pruned(tmp_path):
    options = {"scores": SCORES, "save_total_limit": 2}
    runs.train_until(6, runs.trainer(tmp_path / "old", **options))
    for folder in (tmp_path / "old").glob("checkpoint-*"):
        shutil.copytree(folder, tmp_path / "new" / folder.name)
    shutil.rmtree(tmp_path / "old")
    ours = train(tmp_path / "new", resume=True, **options)
    runs.assert_equal(runs.outcome(ours), runs.outcome(train(tmp_path / "stock", Stock, **options)))
    assert steps_of(tmp_path / "new") == [4, 8]


def test_a_backup_is_read_instead_of_the_original_and_is_never_pruned(tmp_path):
    train(tmp_path, max_steps=2)
    backup = shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-20")
    faults.flip(next(tmp_path.glob("checkpoint-2/step-*/*.shard")), 100)
    shardkeep.verify(backup)
    with pytest.warns(shardkeep.CheckpointWarning, match="new run"):
        train(tmp_path, resume=backup, save_total_limit=1)
    assert shardkeep.verify(backup).step == 2


def test_a_pin_by_way_of_the_folder_is_the_roots(tmp_path):
    train(tmp_path, max_steps=4)
    shardkeep.pin(tmp_path / "checkpoint-2")
    shardkeep.pin(tmp_path, step=4)
    shardkeep.unpin(tmp_path / "checkpoint-4")
    train(tmp_path, resume=True, save_total_limit=1)
    assert faults.steps_in(tmp_path) == steps_of(tmp_path) == [2, 8]
    model = runs.base_model(seed=9)
    assert shardkeep.restore(tmp_path / "checkpoint-2", model, only="model").step == 2


def test_verify_also_finds_hub_weights_that_are_cut_short(tmp_path):
    train(tmp_path, max_steps=2)
    weights = tmp_path / "checkpoint-2" / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 4)
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"model\.safetensors"):
        shardkeep.verify(weights.parent)
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"model\.safetensors"):
        huggingface.export_stock_checkpoint(weights.parent, tmp_path / "stock")


def test_a_folders_checkpoint_is_thinned_and_removed_and_the_run_goes_on(tmp_path):
    def trainer(folder, **options):
        given = {"checkpointer_options": options}
        return runs.trainer(folder, scores=SCORES, save_total_limit=3, given=given)

    def shard_bytes(folder):
        return sum(it.stat().st_size for it in folder.rglob("*.shard"))

    (steady := trainer(tmp_path / "steady")).train()
    root = tmp_path / "run"
    runs.train_until(7, trainer(root))
    whole = shard_bytes(root / "checkpoint-4")
    thinned = shardkeep.thin(root / "checkpoint-4", only="model")
    assert shard_bytes(root / "checkpoint-4") == shard_bytes(Path(thinned)) < whole / 2
    assert all(it.is_symlink() and it.exists() for it in Path(thinned).iterdir())
    copied = shutil.copytree(root / "checkpoint-4", tmp_path / "elsewhere/checkpoint-4")
    assert shardkeep.verify(copied).marks == {"thinned"}
    shardkeep.remove(copied)
    shardkeep.remove(root, step=6)
    assert not copied.exists() and steps_of(root) == [2, 4]

    with pytest.raises(shardkeep.UsageError, match=r"was thinned.*Resume from a checkpoint that"):
        trainer(root).train(resume_from_checkpoint=str(root / "checkpoint-4"))
    with pytest.warns(shardkeep.CheckpointWarning, match="step 4 has been thinned"):
        (resumed := trainer(root)).train(resume_from_checkpoint=True)
    runs.assert_equal(runs.outcome(resumed), runs.outcome(steady))


@pytest.mark.parametrize("deleter", ["remove", "save_total_limit"])
def test_a_run_or_a_pin_inside_a_folder_outlives_the_folder(tmp_path, deleter):
    runs.train_until(7, runs.trainer(tmp_path))
    folder, state = tmp_path / "checkpoint-2", {"a": 1}
    with shardkeep.Checkpointer(folder / "more/finetune") as job:
        job.save(1, state)
    shardkeep.pin(shardkeep.save(state, folder / "pinned"))
    shardkeep.save(state, folder / "ema")
    if deleter == "remove":
        shardkeep.remove(tmp_path, step=2)
    limit = None if deleter == "remove" else 1
    runs.trainer(tmp_path, save_total_limit=limit).train(resume_from_checkpoint=True)
    assert 2 not in [it.step for it in shardkeep.checkpoints(tmp_path)]
    assert sorted(it.name for it in folder.iterdir()) == ["more", "pinned"]
    assert shardkeep.load(folder / "more/finetune") == shardkeep.load(folder / "pinned") == state


def test_keep_only_thins_the_milestones_and_the_best_which_is_still_loaded_at_the_end(tmp_path):
    given = {"checkpointer_options": {"keep_every": 2, "keep_only": "model"}}
    trainer = runs.trainer(tmp_path, scores=SCORES, save_total_limit=1, given=given)
    trainer.train()
    found = {it.step: "thinned" in it.marks for it in shardkeep.checkpoints(tmp_path)}
    assert found == {2: True, 4: True, 6: True, 8: False}
    best = AutoModel.from_pretrained(tmp_path / "checkpoint-4")
    runs.assert_equal(runs.weights(trainer.model), runs.weights(best))
