"""Folders with one `torch.save` for each rank, as verl and torch_checkpointing write them."""

import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import shardkeep
from harness import needs, other_tools
from harness.ranks import Group
from tests.cli.test_cli import run  # noqa: F401
from tests.support import layouts
from tests.support.same import assert_same, by_key


def trained(layout):
    job = layout()
    for step in (1, 2):
        job.train(step)
    return job


def save_as_verl(rank, layout, folder):
    job = trained(layout)
    torch.manual_seed(rank)
    items = {
        "model": job.model.state_dict(),
        "optim": job.optimizer.state_dict(),
        "extra_state": {
            "lr_scheduler": job.scheduler.state_dict(),
            "rng": {"cpu": torch.get_rng_state()},
        },
    }
    for name, item in items.items():
        torch.save(item, folder / f"{name}_world_size_{dist.get_world_size()}_rank_{rank}.pt")
    saved = job.whole()
    job.train(3)
    return saved, job.weights()


def restore_and_train(rank, layout, folder):
    job = layout(seed=1)
    shardkeep.restore(folder, job.state)
    restored = job.whole()
    job.train(3)
    return restored, job.weights()


@pytest.fixture(scope="module")
def verl(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("actor")
    return folder, ranks.run(3, save_as_verl, layouts.FSDP2, folder)[0][0]


@pytest.mark.parametrize("name", ["fsdp2-3", "hsdp-4", "fsdp2-tp-4", "ddp-2"])
def test_a_run_goes_on_under_other_layouts(ranks, tmp_path, name):
    layout, size = layouts.LAYOUTS[name]
    saved, trained_on = ranks.run(size, save_as_verl, layout, tmp_path)[0]
    sharded = ranks.run(2, restore_and_train, layouts.FSDP2, tmp_path)
    for restored, weights in (restore_and_train(0, layouts.Single, tmp_path), *sharded):
        assert_same(restored, saved)
        torch.testing.assert_close(weights, trained_on)


def test_files_of_different_steps_are_refused(verl, tmp_path):
    folder = shutil.copytree(verl[0], tmp_path / "mixed")
    file = folder / "optim_world_size_3_rank_1.pt"
    later = torch.load(file, weights_only=False)
    later["state"][0]["step"] += 1
    torch.save(later, file)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="of different saves"):
        shardkeep.verify(folder)


def test_it_is_a_source_like_any_other(verl, tmp_path, run):  # noqa: F811
    folder, saved = verl
    loaded = shardkeep.load(folder)
    assert loaded.keys() == {"model", "optimizer", "scheduler", "rng"}
    assert_same(loaded["rng"]["cpu"], [torch.manual_seed(it).get_state() for it in range(3)])
    shardkeep.export(folder, tmp_path / "all.pt")
    assert_same(by_key(torch.load(tmp_path / "all.pt")["model"]), saved["weights"])
    renamed = shardkeep.load(folder, rename={"model/head.": "model/out."}, only="model")
    assert_same(renamed["out.weight"], saved["weights"]["head.weight"])
    assert run("diff", folder, tmp_path / "all.pt").code == 0
    assert "sharded: dim 0 in 3" in run("show", folder).out
    shardkeep.verify(folder)


@pytest.mark.parametrize("name", ["model_{}_0", "model_{}_2", "optim_{}_1", "extra_state_{}_2"])
def test_a_missing_or_cut_file_is_named(verl, tmp_path, name):
    shutil.copytree(verl[0], tmp_path, dirs_exist_ok=True)
    file = tmp_path / f"{name.format('world_size_3_rank')}.pt"
    os.truncate(file, file.stat().st_size - 100)
    with pytest.raises(shardkeep.CorruptCheckpointError, match=file.name):
        shardkeep.verify(tmp_path)
    file.unlink()
    with pytest.raises(shardkeep.CorruptCheckpointError, match=f"{file.name} is missing"):
        shardkeep.load(tmp_path)


def test_the_mesh_shows_that_the_last_rank_is_missing(verl, tmp_path):
    for rank in (0, 1):
        shutil.copy(verl[0] / f"model_world_size_3_rank_{rank}.pt", tmp_path / f"model_{rank}.pt")
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"model_2\.pt is missing"):
        shardkeep.load(tmp_path)
    shutil.copy(tmp_path / "model_1.pt", tmp_path / "model_2.pt")
    with pytest.raises(shardkeep.UnsupportedStateError, match="shards do not add up"):
        shardkeep.load(tmp_path)


def test_a_lone_piece_is_refused(verl):
    with pytest.raises(shardkeep.UnsupportedStateError, match=r"one rank's shard.*Name the folder"):
        shardkeep.verify(verl[0] / "model_world_size_3_rank_0.pt")


def test_two_saves_in_one_folder_are_refused(verl, tmp_path):
    shutil.copytree(verl[0], tmp_path, dirs_exist_ok=True)
    torch.save({}, tmp_path / "model_world_size_1_rank_0.pt")
    with pytest.raises(shardkeep.UsageError, match="different saves"):
        shardkeep.load(tmp_path)


def test_the_folders_above_say_what_to_name(verl, tmp_path):
    shutil.copytree(verl[0], tmp_path / "global_step_2" / "actor")
    for folder, inner in ((tmp_path, "global_step_2/"), (tmp_path / "global_step_2", "actor/")):
        with pytest.raises(shardkeep.CheckpointNotFoundError, match=f"holds {inner}"):
            shardkeep.load(folder)


@pytest.mark.parametrize("name", ["model", "reranker"])
def test_numbered_epochs_are_not_taken_for_ranks(tmp_path, name):
    for epoch in range(2):
        torch.save(layouts.Net(epoch).state_dict(), tmp_path / f"{name}_{epoch}.pt")
    with pytest.raises(shardkeep.CheckpointNotFoundError, match="Name one file"):
        shardkeep.load(tmp_path)


def test_the_flat_optimizer_state_of_fsdp1_is_refused(ranks, tmp_path):
    saved, _ = ranks.run(2, save_as_verl, layouts.FSDP1, tmp_path)[0]
    assert_same(by_key(shardkeep.load(tmp_path, only="model")), saved["weights"])
    with pytest.raises(shardkeep.UnsupportedStateError, match="ranks' states differ"):
        shardkeep.load(tmp_path, only="optimizer")


def save_odd_tensors(rank, folder):
    mesh, inner = layouts.mesh(4), layouts.mesh(2, 2)["inner"]
    tied = distribute_tensor(torch.arange(15.0).view(3, 5), mesh, [Shard(1)])
    state = {
        "columns": tied,
        "tied": tied.detach(),
        "short": distribute_tensor(torch.ones(1, 2), mesh, [Shard(0)]),
        "buffer": torch.tensor(rank),
        "listed": [tied * 2, 7],
        f"stage{rank // 2}": DTensor.from_local(torch.tensor([rank]), inner, [Shard(0)]),
        "on each stage": DTensor.from_local(torch.tensor([rank]), inner, [Shard(0)]),
        "partial": DTensor.from_local(torch.ones(2), mesh, [Partial()]),
    }
    torch.save(state, folder / f"rank_{rank}.pt")


@pytest.mark.filterwarnings("ignore:buffer differed")
def test_what_differs_between_ranks_is_never_passed_off_as_whole(ranks, tmp_path):
    ranks.run(4, save_odd_tensors, tmp_path)
    for key, why in {"on each stage": "replicas differ", "partial": "placement Partial"}.items():
        with pytest.raises(shardkeep.UnsupportedStateError, match=why):
            shardkeep.load(tmp_path, only=key)
    with pytest.warns(shardkeep.CheckpointWarning, match="buffer differed"):
        loaded = shardkeep.load(tmp_path, rename={"on each stage": None, "partial": None})
    columns = torch.arange(15.0).view(3, 5)
    assert loaded.pop("tied") is loaded["columns"]
    expected = {"columns": columns, "short": torch.ones(1, 2), "buffer": torch.tensor(0)}
    expected |= {"listed": [columns * 2, 7], "stage0": torch.tensor([0, 1])}
    assert_same(loaded, expected | {"stage1": torch.tensor([2, 3])})


def save_with_torch_checkpointing(rank, folder, has_metadata):
    library = other_tools.import_torch_checkpointing()
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    job = trained(layouts.FSDP2)
    config = library.CheckpointManager.Config.with_sync_save()
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    if has_metadata:
        config.items = {"model": library.ItemSpec(resharder=DefaultResharder())}
    state = {key: it.state_dict() for key, it in job.state.items()} | {"step": 2}
    tensor = torch.tensor
    with (  # It gathers its metadata on a CUDA device.
        mock.patch("torch.tensor", lambda *args, device=None, **more: tensor(*args, **more)),
        mock.patch("torch.Tensor.cuda", lambda self: self),
    ):
        manager = config.build()
        manager.save(str(folder), state)
        manager.close()
    return job.whole()


@pytest.mark.slow
@pytest.mark.parametrize("has_metadata", [False, True])
def test_torch_checkpointing(tmp_path, has_metadata):
    if not (other_tools.FOLDER / "torch_checkpointing").exists():
        needs.missing("torch_checkpointing, which `make test-slow` installs")
    folder = tmp_path / "step-2"
    with Group(3) as group:
        saved = group.run(save_with_torch_checkpointing, folder, has_metadata)[0]
    assert (folder / "metadata.pkl").exists() == has_metadata
    assert_same(restore_and_train(0, layouts.Single, folder)[0], saved)
    assert shardkeep.verify(folder).step == 2
