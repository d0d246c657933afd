"""ShardkeepTrainer in one process. Each option is held against what stock Trainer does with it."""

import errno
import gc
import json
import os
import runpy
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shardkeep
from harness import needs, torchrun
from tests.support import faults

pytestmark = pytest.mark.slow
transformers = needs.module("transformers")
runs = needs.module("tests.support.trainer_runs")
export_pretrained = needs.module("shardkeep.launch.huggingface").export_pretrained
load_file = needs.module("safetensors.torch").load_file

Stock, Ours = transformers.Trainer, runs.ShardkeepTrainer
BEST_EARLY = {2: 0.1, 4: 0.9, 6: 0.5, 8: 0.2}
BEST_LAST = {2: 0.1, 4: 0.2, 6: 0.5, 8: 0.9}


def trained(*args, resume=None, **options):
    trainer = runs.trainer(*args, **options)
    trainer.train(resume)
    return trainer


def named_steps(folder):
    return sorted(int(it.name.partition("-")[2]) for it in Path(folder).glob("checkpoint-*"))


def path_of(root, step):
    return Path([it.path for it in shardkeep.checkpoints(root) if it.step == step][-1])


@pytest.fixture(scope="module", autouse=True)
def quickly():
    """Otherwise tiny runs spend their time on waiting threads and on collecting garbage."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def never_stopped(tmp_path_factory):
    return runs.outcome(trained(tmp_path_factory.mktemp("stock"), Stock, save_strategy="no"))


@pytest.mark.parametrize(
    "options",
    [
        {"save_steps": 3},
        {"save_steps": 0.5},
        {"save_strategy": "no"},
        {"save_strategy": "epoch"},
        {"save_total_limit": 2},
        {"save_total_limit": 0},
        {"scores": BEST_EARLY},
        {"scores": BEST_EARLY, "save_total_limit": 1},
        {"scores": BEST_EARLY, "save_total_limit": 2},
        {"scores": BEST_EARLY, "save_total_limit": 3},
        {"scores": BEST_LAST, "save_total_limit": 1},
        {"scores": BEST_LAST, "save_total_limit": 3},
        {"scores": BEST_LAST, "save_total_limit": 3, "greater_is_better": False},
        {"scores": BEST_EARLY, "save_total_limit": 2, "load_best_model_at_end": False},
        {"scores": BEST_EARLY, "save_strategy": "best"},
        {"scores": BEST_EARLY, "save_only_model": True, "save_total_limit": 2},
        {"scores": {2: float("nan"), 4: 0.5, 6: 0.5, 8: 0.1}, "save_total_limit": 2},
        {"scores": {5: 1, 8: 0}, "eval_strategy": "epoch", "save_strategy": "epoch"},
        {"scores": BEST_LAST, "save_steps": 1, "save_total_limit": 1, "eval_steps": 4}
        | {"load_best_model_at_end": False},
    ],
    ids=str,
)
def test_the_options_keep_and_load_what_stock_does(tmp_path, options):
    stock, ours = (trained(tmp_path / it.__name__, it, **options) for it in (Stock, Ours))
    root = ours.args.output_dir
    assert faults.steps_in(root) == named_steps(root) == named_steps(stock.args.output_dir)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    assert ours.state.best_metric == stock.state.best_metric
    if best := stock.state.best_model_checkpoint:
        best = os.path.join(root, os.path.basename(best))
    assert ours.state.best_model_checkpoint == best


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (2, {}),
        (5, {"save_strategy": "epoch"}),
        (4, {"gradient_accumulation_steps": 2}),
        (6, {"gradient_accumulation_steps": 2}),
        (4, {"auto_find_batch_size": True, "neftune_noise_alpha": 5, "optim": "adafactor"}),
        (4, {"scores": BEST_EARLY, "save_total_limit": 2}),
        (6, {"scores": BEST_EARLY, "save_total_limit": 2}),
        (6, {"scores": BEST_EARLY, "lr_scheduler_type": "reduce_lr_on_plateau"}),
    ],
    ids=str,
)
def test_a_resumed_run_ends_as_stock_does_without_a_stop(tmp_path, stop, options):
    stock = trained(tmp_path / "stock", Stock, **options)
    runs.train_until(stop, runs.trainer(tmp_path / "first", **options))
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    ours = trained(folder, model=runs.base_model(seed=9), resume=True, **options)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    assert faults.steps_in(folder) == named_steps(tmp_path / "stock")
    assert ours.state.total_flos == stock.state.total_flos


def test_training_goes_on_while_a_save_is_written(tmp_path):
    went_on, objects = threading.Event(), {}

    def through(verb, path, act):
        assert "shard" not in path or went_on.wait(60)
        return act()

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                assert not any("commit" in name for name in objects)
                went_on.set()

    options = {"root": "run", "filesystem": faults.Objects(objects, through)}
    trained(tmp_path, given={"checkpointer_options": options, "callbacks": [Watcher()]})
    assert faults.steps_in("run", filesystem=options["filesystem"]) == [2, 4, 6, 8]


def test_a_resume_reads_the_data_once(tmp_path):
    objects, read = {}, []

    def through(verb, path, act):
        answer = act()
        if isinstance(answer, bytes) and path.endswith(".shard"):
            read.append(len(answer))
        return answer

    given = {
        "checkpointer_options": {"root": "run", "filesystem": faults.Objects(objects, through)}
    }
    wide = transformers.LlamaConfig.from_dict(runs.base_model().config.to_dict())
    wide.vocab_size = 200_000
    options = {"given": given | {"hub_files": False}, "max_steps": 1}
    trained(tmp_path, model=transformers.LlamaForCausalLM(wide), **options)
    stored = sum(len(data) for name, data in objects.items() if name.endswith(".shard"))
    trained(tmp_path, model=transformers.LlamaForCausalLM(wide), resume=True, **options)
    assert stored * 0.95 < sum(read) < stored * 1.3


@pytest.mark.parametrize("name", ["rank-00000-0.shard", "manifest.msgpack", "commit.msgpack"])
def test_every_part_comes_from_the_older_checkpoint_past_damage(tmp_path, never_stopped, name):
    runs.train_until(6, runs.trainer(tmp_path))
    damaged = path_of(tmp_path, 6) / name
    faults.flip(damaged, damaged.stat().st_size // 3)
    trainer = runs.trainer(tmp_path)
    with pytest.warns(shardkeep.CheckpointWarning, match="Fell back to step 4"):
        trainer.train(True)
    runs.assert_equal(runs.outcome(trainer), never_stopped)
    with pytest.raises(shardkeep.CorruptCheckpointError):
        trained(tmp_path, resume=damaged.parent)


@pytest.mark.parametrize("how", ["path", "folder", "last"])
def test_a_path_names_the_checkpoint_to_resume(tmp_path, never_stopped, how):
    runs.train_until(4 if how == "last" else 6, runs.trainer(tmp_path))
    path = {"path": path_of(tmp_path, 4)}.get(how, tmp_path / "checkpoint-4")
    if how == "last":
        path = transformers.trainer_utils.get_last_checkpoint(tmp_path)
    parent = path_of(tmp_path, 4).name
    runs.assert_equal(runs.outcome(trained(tmp_path, resume=path)), never_stopped)
    assert shardkeep.checkpoints(tmp_path)[-2].parent == parent


def test_a_run_forks_into_another_folder_and_keeps_its_best(tmp_path):
    stock = trained(tmp_path / "stock", Stock, scores=BEST_EARLY)
    runs.train_until(6, runs.trainer(tmp_path / "old", scores=BEST_EARLY))
    fork = trained(tmp_path / "new", scores=BEST_EARLY, resume=tmp_path / "old")
    runs.assert_equal(runs.outcome(fork), runs.outcome(stock))
    assert fork.state.best_model_checkpoint == str(tmp_path / "old" / "checkpoint-4")
    assert faults.steps_in(tmp_path / "new") == [8]


def test_the_best_of_an_abandoned_branch_does_not_count(tmp_path):
    runs.train_until(6, runs.trainer(tmp_path, scores=BEST_EARLY))
    worse = dict.fromkeys((4, 6, 8), 0.0)
    trainer = trained(tmp_path, scores=worse, resume=tmp_path / "checkpoint-2")
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")


def test_nothing_to_resume_is_a_value_error_as_in_stock(tmp_path):
    for kind, wanted in [(Stock, True), (Ours, True), (Ours, tmp_path / "checkpoint-7")]:
        with pytest.raises(ValueError, match="No valid checkpoint"):
            trained(tmp_path, kind, resume=wanted)
    faults.run_job(tmp_path, [1])
    with pytest.raises(shardkeep.UsageError, match="did not write"):
        trained(tmp_path, resume=True)


def flip_a_moment(path):
    moment = torch.load(path)["state"][0]["exp_avg"].numpy().tobytes()
    faults.flip(path, path.read_bytes().index(moment))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("trainer_state.json", Path.unlink),
        ("trainer_state.json", cut),
        ("model.safetensors", cut),
        ("model.safetensors", Path.unlink),
        ("optimizer.pt", Path.unlink),
        ("optimizer.pt", lambda path: path.write_bytes(b"")),
        ("optimizer.pt", flip_a_moment),
        ("rng_state.pth", cut),
        ("checkpoint-is-incomplete.txt", Path.touch),
    ],
)
def test_stock_folders_resume_from_the_newest_whole_one(tmp_path, never_stopped, name, harm):
    runs.train_until(4, runs.trainer(tmp_path, Stock))
    harm(tmp_path / "checkpoint-4" / name)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="checkpoint-4"):
        trained(tmp_path, resume=tmp_path / "checkpoint-4")
    with pytest.warns(shardkeep.CheckpointWarning, match="checkpoint-2, past damage"):
        runs.train_until(6, runs.trainer(tmp_path), True)
    assert faults.steps_in(tmp_path) == [4, 6]
    runs.assert_equal(runs.outcome(trained(tmp_path, resume=True)), never_stopped)


def test_a_best_stock_folder_is_loaded_and_none_is_deleted(tmp_path):
    options = {"scores": BEST_EARLY, "save_total_limit": 1}
    stock = trained(tmp_path / "stock", Stock, **options)
    runs.train_until(4, runs.trainer(tmp_path, Stock, scores=BEST_EARLY))
    runs.train_until(6, runs.trainer(tmp_path, **options), True)
    ours = trained(tmp_path, resume=True, **options)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    assert ours.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")
    assert (tmp_path / "checkpoint-2" / "optimizer.pt").exists()


def test_a_stock_folder_with_the_names_of_the_hub_resumes(tmp_path):
    def make(folder, kind):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": runs.VOCABULARY}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes, **counts))
        return runs.trainer(folder, kind, model=model, max_steps=4)

    (stock := make(tmp_path, Stock)).train()
    saved = shardkeep.load(tmp_path / "checkpoint-2")
    assert saved.keys() - stock.model.state_dict().keys()
    (ours := make(tmp_path / "ours", Ours)).train(tmp_path / "checkpoint-2")
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))


def test_a_later_stock_folder_goes_before_our_checkpoints(tmp_path):
    runs.train_until(2, runs.trainer(tmp_path))
    runs.train_until(6, runs.trainer(tmp_path, Stock, save_steps=6))
    with pytest.warns(shardkeep.CheckpointWarning, match="new run"):
        trained(tmp_path, resume=True)
    assert faults.steps_in(tmp_path) == [2, 8]


def test_save_only_model_resumes_as_in_stock_and_says_what_it_lacks(tmp_path):
    for kind in (Stock, Ours):
        runs.train_until(4, runs.trainer(tmp_path / kind.__name__, kind, save_only_model=True))
    assert set(shardkeep.load(tmp_path / Ours.__name__)) == {"model", "files"}
    stock = trained(tmp_path / Stock.__name__, Stock, resume=True)
    with pytest.warns(shardkeep.CheckpointWarning, match="without optimizer, scheduler, rng"):
        ours = trained(tmp_path / Ours.__name__, resume=True)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))


@pytest.mark.parametrize(("restores", "last"), [(True, 6), (False, 8)])
def test_early_stopping_keeps_its_count_as_in_stock(tmp_path, restores, last):
    def make(kind):
        given = {"callbacks": [transformers.EarlyStoppingCallback(2)]}
        options = {"restore_callback_states_from_checkpoint": restores, "max_steps": 10}
        scores = {2: 0.9, 4: 0.1, 6: 0.1, 8: 0.1, 10: 0.1}
        return runs.trainer(tmp_path / kind.__name__, kind, scores=scores, given=given, **options)

    for kind in (Stock, Ours):
        runs.train_until(4, make(kind))
        assert make(kind).train(True).global_step == last


def test_the_saved_trainer_state_is_that_of_stock(tmp_path):
    for kind in (Stock, Ours):
        trained(tmp_path / kind.__name__, kind, save_steps=8)
    ours = shardkeep.load(tmp_path / Ours.__name__, only="files")["trainer_state.json"]
    stock = (tmp_path / Stock.__name__ / "checkpoint-8" / "trainer_state.json").read_bytes()
    assert json.loads(ours) == json.loads(stock)
    (checkpoint,) = shardkeep.checkpoints(tmp_path / Ours.__name__)
    assert checkpoint.metrics["loss"] == json.loads(stock)["log_history"][-1]["loss"]


HALVES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    ("both", "change", "message"),
    [
        ({}, {"per_device_train_batch_size": 2}, "took 4 samples, and takes 2 now"),
        ({}, {"given": {"train_dataset": runs.rows(8)}}, "had 5 steps, and has 2 now"),
        ({"train_sampling_strategy": "group_by_length"}, HALVES, "1 ranks with batches of 4"),
    ],
)
def test_a_resume_that_would_lose_its_place_in_the_data_is_refused(tmp_path, both, change, message):
    runs.train_until(2, runs.trainer(tmp_path, **both))
    trainer = runs.trainer(tmp_path, **both, **change)
    with pytest.raises(shardkeep.StateMismatchError, match=f"{message}.*ignore_data_skip"):
        trainer.train(True)
    runs.assert_equal(runs.weights(trainer.model), runs.weights(runs.base_model()))
    resumed = trained(tmp_path, resume=True, ignore_data_skip=True, **both, **change)
    assert resumed.state.global_step == 8


def test_train_may_be_called_again(tmp_path):
    before = set(threading.enumerate())
    stock, ours = (trained(tmp_path / it.__name__, it, max_steps=4) for it in (Stock, Ours))
    for trainer in (stock, ours):
        trainer.args.max_steps = 6
        trainer.train(True)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    generator = torch.get_rng_state()
    stock.train()
    torch.set_rng_state(generator)
    with pytest.warns(shardkeep.CheckpointWarning, match="starts a new run"):
        ours.train()
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    assert not [it for it in set(threading.enumerate()) - before if it.name.startswith("shardkeep")]


def test_auto_resumes_whatever_there_is_and_otherwise_begins(tmp_path, never_stopped):
    runs.train_until(2, runs.trainer(tmp_path, Stock))
    runs.train_until(4, runs.trainer(tmp_path, model=runs.base_model(seed=9)), "auto")
    ours = trained(tmp_path, model=runs.base_model(seed=9), resume="auto")
    runs.assert_equal(runs.outcome(ours), never_stopped)
    runs.assert_equal(runs.outcome(trained(tmp_path / "new", resume="auto")), never_stopped)


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("options", [{}, {"target_modules": ["embed_tokens", "q_proj"]}], ids=str)
def test_frozen_weights_that_peft_stores_are_resumed_and_exported(tmp_path, options):
    peft = needs.module("peft")
    runs.base_model().save_pretrained(tmp_path / "base")

    def make(kind, seed):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(runs.VOCABULARY + 4, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
        model.add_adapter("reference", peft.LoraConfig(r=2, init_lora_weights=False))
        return runs.trainer(tmp_path / kind.__name__, kind, model=model, scores=BEST_EARLY)

    (stock := make(Stock, 0)).train()
    stock.save_model(tmp_path / "saved")
    runs.train_until(6, make(Ours, 0))
    (ours := make(Ours, 1)).train(True)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    export_pretrained(ours.state.best_model_checkpoint, tmp_path / "exported", ours.model)
    for name in ("adapter_model.safetensors", "reference/adapter_model.safetensors"):
        saved, exported = (load_file(tmp_path / it / name) for it in ("saved", "exported"))
        runs.assert_equal(exported, saved)


@pytest.mark.parametrize("freezes", [False, True])
def test_a_peft_model_saves_only_its_adapters(tmp_path, freezes):
    def make(folder, kind, seed=0):
        model = runs.with_lora(runs.base_model(), seed)
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= not (freezes and "lora_A" in name)
        return runs.trainer(folder, kind, model=model, scores=BEST_EARLY)

    (stock := make(tmp_path / "stock", Stock)).train()
    runs.train_until(6, make(tmp_path, Ours))
    (ours := make(tmp_path, Ours, seed=5)).train(True)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    adapters = {name for name, _ in ours.model.named_parameters() if "lora_" in name}
    assert set(shardkeep.load(tmp_path, only="model")) == adapters


def test_an_adapter_with_all_biases_and_a_new_head_is_exported(tmp_path):
    peft = needs.module("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": runs.VOCABULARY}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    lora = peft.LoraConfig(r=2, task_type="SEQ_CLS", bias="all")
    model = peft.get_peft_model(transformers.BertForSequenceClassification(config), lora)
    given = {"train_dataset": [it | {"labels": 1} for it in runs.rows()]}
    trained(tmp_path, model=model, given=given, max_steps=1).save_model(tmp_path / "saved")
    export_pretrained(tmp_path, tmp_path / "exported", model)
    files = (tmp_path / it / "adapter_model.safetensors" for it in ("exported", "saved"))
    runs.assert_equal(*map(load_file, files))

    trains = {name: it for name, it in model.named_parameters() if it.requires_grad}
    with pytest.warns(shardkeep.CheckpointWarning, match="would store.*original_module.bias"):
        export_pretrained({"model": trains}, tmp_path / "trains", model)


def test_a_tuned_prompt_is_saved_alone(tmp_path):
    peft = needs.module("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    trained(tmp_path, model=peft.get_peft_model(runs.base_model(), config), max_steps=1)
    assert set(shardkeep.load(tmp_path, only="model")) == {
        "prompt_encoder.default.embedding.weight"
    }


def test_a_pin_outlasts_the_limit_and_the_best_can_be_named(tmp_path):
    options = {"scores": BEST_EARLY, "save_total_limit": 1}
    runs.train_until(6, runs.trainer(tmp_path, **options))
    shardkeep.pin(tmp_path, step=6)
    trainer = trained(tmp_path, resume=shardkeep.checkpoints(tmp_path)[-1], **options)
    assert faults.steps_in(tmp_path) == [4, 6]
    best = shardkeep.load(tmp_path, step="best", only="model")
    runs.assert_equal(runs.weights(trainer.model), dict(best))


def test_a_root_on_s3(tmp_path, bucket):
    url, storage_options = bucket
    given = {"checkpointer_options": {"root": f"{url}/run", "storage_options": storage_options}}
    options = {"scores": BEST_EARLY, "save_total_limit": 1}
    stock = trained(tmp_path / "stock", Stock, **options)
    runs.train_until(6, runs.trainer(tmp_path / "one", given=given, **options))
    ours = trained(tmp_path / "two", given=given, resume=True, **options)
    runs.assert_equal(runs.outcome(ours), runs.outcome(stock))
    assert faults.steps_in(f"{url}/run", storage_options=storage_options) == [4]
    assert os.listdir(tmp_path / "two") == ["checkpoint-4"]
    best = transformers.AutoModelForCausalLM.from_pretrained(ours.state.best_model_checkpoint)
    runs.assert_equal(runs.weights(best), runs.weights(stock.model))


@pytest.mark.parametrize(("failing", "kept", "best"), [(4, [6, 8], 6), (6, [4, 8], 4)])
def test_a_save_that_failed_is_not_taken_for_saved(tmp_path, failing, kept, best):
    def through(verb, path, act):
        if f"step-{failing:08d}" in path and "shard" in path:
            faults.refuse(errno.EACCES)
        return act()

    store = faults.Objects({}, through)
    given = {"checkpointer_options": {"root": "run", "filesystem": store, "max_failures": 1}}
    with pytest.warns(shardkeep.CheckpointWarning) as caught:
        ours = trained(tmp_path, scores=BEST_EARLY, given=given, save_total_limit=2)
    said = " ".join(str(it.message) for it in caught)
    assert ("best at step 4, of which there is no checkpoint" in said) == (failing == 4)
    assert faults.steps_in("run", filesystem=store) == kept
    stock = runs.train_until(best, runs.trainer(tmp_path, Stock, scores=BEST_EARLY))
    runs.assert_equal(runs.weights(ours.model), runs.weights(stock.model))


def test_a_save_that_was_skipped_is_not_taken_for_saved(tmp_path):
    is_back = threading.Event()

    def through(verb, path, act):
        assert not ("step-00000002" in path and "shard" in path) or is_back.wait(60)
        return act()

    class Mend(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4:
                assert state.best_model_checkpoint is None
                is_back.set()
                while not state.best_model_checkpoint:
                    time.sleep(0.01)
                assert state.best_model_checkpoint.endswith("checkpoint-2")

    options = {"root": "run", "filesystem": faults.Objects({}, through), "max_failures": 1}
    given = {"checkpointer_options": options | {"timeout": 20}, "callbacks": [Mend()]}
    with pytest.warns(shardkeep.CheckpointWarning, match="Step 4 was not saved|best at step 4"):
        ours = trained(tmp_path, scores=BEST_EARLY, given=given)
    assert ours.state.best_model_checkpoint.endswith("checkpoint-6")


def test_under_max_failures_a_folder_that_waits_for_the_storage_holds_up_no_save(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("shardkeep.launch.huggingface.trainer.folder_writer._OUTAGE_SECONDS", 0.1)
    is_back, objects = threading.Event(), {}

    def through(verb, path, act):
        answer = act()
        if isinstance(answer, bytes) and "step-00000002" in path and path.endswith(".shard"):
            assert is_back.wait(60)
        return answer

    class Mend(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                trainer._shardkeep.run.checkpointer.wait()
            if state.global_step == 4:
                assert not named_steps(tmp_path)
                is_back.set()

    options = {"root": "run", "filesystem": faults.Objects(objects, through), "max_failures": 1}
    given = {"checkpointer_options": options, "callbacks": [Mend()]}
    (trainer := runs.trainer(tmp_path, given=given, max_steps=5)).train()
    assert named_steps(tmp_path) == [2, 4, 5]


def test_the_last_save_waits_out_a_hiccup_instead_of_being_skipped(tmp_path):
    def through(verb, path, act):
        time.sleep(2 * ("step-00000006" in path and "-0.shard" in path))
        return act()

    options = {"root": "run", "filesystem": faults.Objects({}, through), "max_failures": 1}
    trained(tmp_path, given={"checkpointer_options": options})
    assert faults.steps_in("run", filesystem=options["filesystem"])[-2:] == [6, 8]


def test_a_failure_of_the_last_save_is_raised_by_train(tmp_path):
    def through(verb, path, act):
        return faults.refuse(errno.EACCES) if "00008" in path and "shard" in path else act()

    options = {"root": "run", "filesystem": faults.Objects({}, through), "max_failures": 0}
    with pytest.raises(shardkeep.StorageError):
        trained(tmp_path, given={"checkpointer_options": options})


def test_each_trial_of_a_search_has_its_own_root(tmp_path):
    needs.module("optuna")
    trainer = runs.trainer(
        tmp_path, scores=BEST_EARLY, given={"model_init": lambda: runs.base_model()}, max_steps=4
    )
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-2)},
        compute_objective=lambda metrics: metrics["eval_loss"],
        n_trials=2,
        backend="optuna",
    )
    assert [faults.steps_in(tmp_path / f"run-{n}") for n in range(2)] == [[2, 4]] * 2


def test_a_just_in_time_checkpoint_is_kept_and_resumed(tmp_path):
    class Preempt(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            callbacks = trainer.callback_handler.callbacks
            (manager,) = (it.jit_manager for it in callbacks if hasattr(it, "jit_manager"))
            manager.is_checkpoint_requested = state.global_step == 4

    options = {"scores": BEST_EARLY, "save_total_limit": 1}
    stock = trained(tmp_path / "stock", Stock, **options)
    given = {"callbacks": [Preempt()]}
    trainer = runs.trainer(tmp_path, given=given, enable_jit_checkpoint=True, **options)
    trainer.train()
    assert faults.steps_in(tmp_path) == [4, 5]
    last = transformers.trainer_utils.get_last_checkpoint(tmp_path)
    ours = trained(tmp_path, resume=last, **options)
    runs.assert_equal(runs.outcome(ours)["optimizer"], runs.outcome(stock)["optimizer"])


class Hub:
    """Stands in for the Hub's client, and notes which files each upload would send."""

    def __init__(self):
        self.uploads = []

    def create_repo(self, name, **_):
        return SimpleNamespace(repo_id=name)

    def upload_folder(self, *, folder_path, ignore_patterns=None, **_):
        from huggingface_hub.utils import filter_repo_objects

        names = (it.relative_to(folder_path).as_posix() for it in Path(folder_path).rglob("*"))
        sent = filter_repo_objects(names, ignore_patterns=ignore_patterns)
        self.uploads.append({it for it in sent if Path(folder_path, it).is_file()})
        return SimpleNamespace(done=lambda: True)


@pytest.mark.parametrize("strategy", ["every_save", "end"])
def test_the_hub_gets_what_stock_sends_it(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hubs = {Stock: Hub(), Ours: Hub()}
    for kind, hub in hubs.items():
        monkeypatch.setattr(transformers.trainer, "hf_api", lambda hub=hub: hub)
        trained(
            tmp_path / kind.__name__, kind, push_to_hub=True, hub_strategy=strategy
        ).save_model()
    assert hubs[Ours].uploads == hubs[Stock].uploads
    assert "model.safetensors" in hubs[Ours].uploads[0]


@pytest.mark.parametrize(
    ("changes", "environment", "given", "message"),
    [
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, {}, {}, "DeepSpeed"),
        ({}, {"ACCELERATE_USE_DEEPSPEED": "true"}, {}, "DeepSpeed"),
        ({"push_to_hub": True}, {}, {"hub_files": False}, 'hub_strategy="end"'),
        (
            {"push_to_hub": True, "hub_strategy": "checkpoint"},
            {},
            {"checkpointer_options": {"root": "memory://run"}},
            "every_save",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(
    tmp_path, monkeypatch, changes, environment, given, message
):
    monkeypatch.setattr(transformers.trainer, "hf_api", Hub)
    args = runs.arguments(tmp_path)
    vars(args).update(changes)  # Its constructor would ask for DeepSpeed itself.
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(shardkeep.UsageError, match=message):
        Ours(runs.base_model(), args, **given)


@pytest.mark.parametrize("options", [{"keep_last": 2}, {"timeuot": 5}, "s3://bucket"])
def test_a_wrong_option_is_refused_at_the_start(tmp_path, options):
    with pytest.raises(shardkeep.UsageError, match="checkpointer_options"):
        runs.trainer(tmp_path, given={"checkpointer_options": options})


@pytest.mark.parametrize(
    ("name", "replacement", "moved"),
    [
        ("_load_rng_state", None, "_load_rng_state"),
        ("_save_checkpoint", lambda self, model, trial, metrics: None, "_save_checkpoint"),
        ("_maybe_log_save_evaluate", lambda self: self._checkpoint(), "_save_checkpoint"),
    ],
    ids=["gone", "other parameters", "no longer called"],
)
def test_a_transformers_that_has_moved_is_refused(tmp_path, monkeypatch, name, replacement, moved):
    monkeypatch.setattr(Stock, name, replacement)
    with pytest.raises(shardkeep.UsageError, match=f"has moved or changed {moved}"):
        runs.trainer(tmp_path)


def test_a_mixin_behind_the_trainer_is_refused():
    with pytest.raises(shardkeep.UsageError, match="mixin before"):
        type("Wrong", (Stock, runs.ShardkeepTrainerMixin), {})


def test_a_subclass_is_told_of_an_override_that_is_passed_over(tmp_path):
    theirs = type("Theirs", (Stock,), {"_save_scaler": lambda self, output_dir: None})
    with pytest.warns(shardkeep.CheckpointWarning, match=r"Theirs\._save_scaler"):
        runs.trainer(tmp_path, type("Mine", (runs.ShardkeepTrainerMixin, theirs), {}))


class Noting(Stock):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        step = self.state.global_step
        Path(self._get_output_dir(trial), f"checkpoint-{step}", "note").write_text(str(step))


def test_a_subclass_loads_its_file_once_the_weights_are_there(tmp_path):
    class Mine(Ours, Noting):
        def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            seen.append(
                (Path(resume_from_checkpoint, "note").read_text(), runs.weights(self.model))
            )

    seen = []
    first = runs.train_until(4, runs.trainer(tmp_path, Mine))
    trained(tmp_path, Mine, resume=True)
    ((note, weights),) = seen
    assert note == "4"
    runs.assert_equal(weights, runs.weights(first.model))


def test_a_subclass_reads_its_file_as_the_loop_begins_and_never_a_stale_one(tmp_path):
    class Mine(runs.ShardkeepTrainerMixin, Noting):
        def _inner_training_loop(self, **options):
            if folder := options["resume_from_checkpoint"]:
                self.note = Path(folder, "note").read_text()
            return super()._inner_training_loop(**options)

    def make():
        wide = runs.base_model()
        wide.register_buffer("wide", torch.zeros(2**21))  # The damage is then far from the note.
        return runs.trainer(tmp_path, Mine, model=wide)

    runs.train_until(2, make())
    assert runs.train_until(4, make(), True).note == "2"
    faults.flip(path_of(tmp_path, 4) / "rank-00000-0.shard", 2**22)
    with (
        pytest.warns(shardkeep.CheckpointWarning, match="Fell back to step 2"),
        pytest.raises(shardkeep.CorruptCheckpointError, match=r"read note.*step-00000002"),
    ):
        make().train(True)


def test_the_example_trains_and_goes_on(tmp_path, monkeypatch):
    for steps in ("10", "30"):
        monkeypatch.setattr(sys, "argv", ["example", str(tmp_path), "--steps", steps])
        runpy.run_path(str(torchrun.REPOSITORY / "examples/train_huggingface.py"), None, "__main__")
    older, newest = shardkeep.checkpoints(tmp_path)
    assert (older.step, newest.step) == (20, 30)
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best")
    runs.assert_equal(runs.weights(best), dict(shardkeep.load(tmp_path, only="model")))


@pytest.mark.parametrize("before", ["nothing", "ours, by path", "stock"])
def test_a_late_job_does_not_bury_a_run_that_has_gone_further(tmp_path, before):
    class MeanwhileAnotherJobSaves(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            ahead.save(1000, {"weight": torch.ones(1)}).result()

    if before != "nothing":
        runs.train_until(2, runs.trainer(tmp_path, Stock if before == "stock" else Ours))
    with shardkeep.Checkpointer(tmp_path) as ahead:
        ahead.resume({}, strict=False) if before == "ours, by path" else None
        late = runs.trainer(tmp_path, given={"callbacks": [MeanwhileAnotherJobSaves()]})
        with pytest.raises(shardkeep.SupersededError, match="has committed step 1000"):
            late.train(str(tmp_path / "checkpoint-2") if before == "ours, by path" else "auto")
    assert faults.steps_in(tmp_path)[-1] == 1000
