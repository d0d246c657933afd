"""The folders of stock Trainer and of `Accelerator.save_state`, read whole."""

import os
import shutil
from inspect import signature

import pytest
import torch

import shardkeep
from harness import needs
from harness.ranks import Group
from tests.support import layouts
from tests.support.accelerate_ranks import as_under_torchrun
from tests.support.same import assert_same, by_key

pytestmark = pytest.mark.slow
transformers = needs.module("transformers")
accelerate = needs.module("accelerate")
peft = needs.module("peft")
runs = needs.module("tests.support.trainer_runs")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    output = tmp_path_factory.mktemp("output")
    trainer = runs.trainer(output, transformers.Trainer, max_steps=2)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return output / "checkpoint-2", trainer


@pytest.fixture
def folder(stock, tmp_path):
    return shutil.copytree(stock[0], tmp_path / "copy")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_trainers_folder_restores_and_exports(stock, folder, tmp_path, is_sharded):
    if is_sharded:
        (folder / "model.safetensors").unlink()
        stock[1].model.save_pretrained(folder, max_shard_size=4000)
        assert (folder / "model.safetensors.index.json").exists()
    fresh = runs.trainer(tmp_path, transformers.Trainer, model=runs.base_model(1), max_steps=2)
    fresh.create_optimizer_and_scheduler(2)
    state = {"model": fresh.model, "optimizer": fresh.optimizer, "scheduler": fresh.lr_scheduler}
    assert shardkeep.restore(folder, state).step == 2
    runs.assert_equal(runs.outcome(fresh) | {"losses": []}, runs.outcome(stock[1]) | {"losses": []})

    shardkeep.export(folder, tmp_path / "all.pt")
    exported = torch.load(tmp_path / "all.pt")
    assert list(exported) == ["model", "optimizer", "scheduler", "rng", "trainer_state"]
    assert_same(exported["optimizer"], torch.load(folder / "optimizer.pt"))


def test_a_folder_without_training_state_is_still_a_model(stock):
    assert (stock[0].parent / "trainer_state.json").exists()
    assert_same(shardkeep.load(stock[0].parent), shardkeep.load(stock[0], only="model"))


def test_verify_finds_any_file_that_is_cut_short(folder):
    files = [it for it in folder.iterdir() if not it.name.endswith("config.json")]
    assert len(files) == 6
    for file in files:
        shardkeep.verify(folder)
        data = file.read_bytes()
        os.truncate(file, len(data) // 2)
        with pytest.raises(shardkeep.CorruptCheckpointError, match=f"copy/{file.name}"):
            shardkeep.verify(folder)
        file.write_bytes(data)


def test_verify_finds_a_changed_moment(folder):
    data = (folder / "optimizer.pt").read_bytes()
    moment = torch.load(folder / "optimizer.pt")["state"][0]["exp_avg"].numpy().tobytes()
    (folder / "optimizer.pt").write_bytes(data.replace(moment, moment[::-1]))
    with pytest.raises(shardkeep.CorruptCheckpointError, match="optimizer/state/0/exp_avg"):
        shardkeep.verify(folder)


def test_missing_parts_are_named(folder):
    (folder / "optimizer.pt").unlink()
    with pytest.warns(shardkeep.CheckpointWarning, match="has no optimizer"):
        shardkeep.verify(folder)
    (folder / "rng_state.pth").rename(folder / "rng_state_0.pth")
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"rng_state_1\.pth is missing"):
        shardkeep.verify(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(shardkeep.CorruptCheckpointError, match="lacks the model's weights"):
        shardkeep.verify(folder)
    (folder / "checkpoint-is-incomplete.txt").touch()
    with pytest.raises(shardkeep.CorruptCheckpointError, match="marked as incomplete"):
        shardkeep.verify(folder)


def test_adapters(tmp_path):
    model = runs.with_lora(runs.base_model())
    model.add_adapter("second", peft.LoraConfig(r=3))
    runs.trainer(tmp_path, transformers.Trainer, model=model, max_steps=2).train()
    for entry, name in (("model", "default"), ("second", "second")):
        expected = peft.get_peft_model_state_dict(model, adapter_name=name)
        assert_same(by_key(shardkeep.load(tmp_path / "checkpoint-2", only=entry)), by_key(expected))


def save_state(rank, folder, is_safe):
    as_under_torchrun()
    accelerator, jobs = accelerate.Accelerator(cpu=True), [layouts.Single(seed) for seed in (0, 1)]
    for job in jobs:
        job.train(1)
        accelerator.prepare(job.model, job.optimizer, job.scheduler)
    accelerator.register_for_checkpointing(torch.nn.BatchNorm1d(2))
    accelerator.save_state(folder, safe_serialization=is_safe)
    return [job.whole() for job in jobs]


def save_as_fsdp_plugin(rank, folder, kind, uses_dcp):
    """The plugin does not train on a CPU, but its functions save a model that FSDP2 has sharded."""
    as_under_torchrun()
    accelerator, job = accelerate.Accelerator(cpu=True), layouts.FSDP2()
    job.train(1)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    common = {"output_dir": folder} | ({} if uses_dcp else {"use_dcp": False})
    accelerate.utils.save_fsdp_model(plugin, accelerator, job.model, **common)
    accelerate.utils.save_fsdp_optimizer(plugin, accelerator, job.optimizer, job.model, **common)
    accelerator.prepare_scheduler(job.scheduler)
    accelerator.save_state(folder)
    return job.whole()


@pytest.fixture(scope="module")
def group():
    with Group(2) as made:
        yield made


@pytest.mark.parametrize("is_safe", [True, False])
def test_accelerates_folder(group, tmp_path, is_safe):
    saved = group.run(save_state, tmp_path, is_safe)[0]
    first, second = layouts.Single(2), layouts.Single(3)
    shardkeep.restore(tmp_path, first.state | {f"{k}_1": it for k, it in second.state.items()})
    assert_same([first.whole(), second.whole()], saved)
    loaded = shardkeep.load(tmp_path)
    assert len(loaded["rng"]) == 2 and "running_mean" in loaded["custom"]
    shardkeep.verify(tmp_path)
    os.truncate(tmp_path / "optimizer_1.bin", 1000)
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"optimizer_1\.bin"):
        shardkeep.verify(tmp_path)


@pytest.mark.parametrize(
    ("kind", "uses_dcp"),
    [("FULL_STATE_DICT", True), ("SHARDED_STATE_DICT", True), ("SHARDED_STATE_DICT", False)],
)
def test_the_files_of_accelerates_fsdp_plugin(group, tmp_path, kind, uses_dcp):
    if not uses_dcp and "use_dcp" not in signature(accelerate.utils.save_fsdp_model).parameters:
        needs.missing("an Accelerate that can save one file for each rank")
    saved = group.run(save_as_fsdp_plugin, tmp_path, kind, uses_dcp)[0]
    job = layouts.Single(1)
    shardkeep.restore(tmp_path, job.state)
    assert_same(job.whole(), saved)
    job.train(2)
    shardkeep.verify(tmp_path)
    file = max(it for it in tmp_path.rglob("*") if "optimizer" in it.parts[-2] + it.name)
    os.truncate(file, 1000)
    with pytest.raises(shardkeep.CorruptCheckpointError, match=file.name):
        shardkeep.verify(tmp_path)
