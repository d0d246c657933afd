"""Real DeepSpeed runs, held against DeepSpeed's own converter and its own continued training."""

import os
import shutil
import sys

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import shardkeep
from harness import needs, other_tools, torchrun
from shardkeep.formats.files import File
from tests.cli.test_cli import run  # noqa: F401
from tests.formats.samples import flip
from tests.support import layouts, zero_runs
from tests.support.same import assert_same, bits, by_key
from tests.support.zero_runs import LAST, SAVED

pytestmark = pytest.mark.slow
TAG = f"global_step{SAVED}"


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """`made(size)` is the folder with all the cases at that world size."""
    if not (other_tools.FOLDER / "deepspeed").exists():
        needs.missing("DeepSpeed, which `make test-slow` installs")
    folders = {}

    def folder_of(size):
        if size not in folders:
            folder = tmp_path_factory.mktemp("zero")
            torchrun.run(size, "-m", zero_runs.__name__, folder)
            folders[size] = folder
        return folders[size]

    return folder_of


def copy(made, case, tmp_path):
    return shutil.copytree(made(3) / case, tmp_path / case)


def test_a_live_model_is_refused_if_its_weights_lie_in_deepspeeds_buffers(made):
    for case in zero_runs.CASES:
        ends = (made(2) / f"{case}-by-us.txt").read_text()
        assert ends.count("a model whose weights DeepSpeed manages") == (0 if case == "0" else 4)
        assert bool(shardkeep.checkpoints(made(2) / f"{case}-by-us")) == (case == "0")


@pytest.mark.parametrize("size", [2, 3])
def test_an_export_is_what_the_converter_gives(made, tmp_path, size):
    for case in zero_runs.CASES.keys() - {"0", "1-bf16"}:
        root = made(size) / case
        shardkeep.export(root, tmp_path / "model.pt", only="model")
        ours, theirs = torch.load(tmp_path / "model.pt"), torch.load(f"{root}.pt")
        assert_same(by_key({name: ours[name] for name in theirs}), by_key(theirs), case)
        assert ours["head.weight"] is ours["embedding.weight"]

        # The converter loses a layer's second name, and at stage 1 the frozen parameters.
        built = zero_runs.Model().state_dict()
        assert list(ours) == [it for it in built if not ("without" in case and "frozen" in it)]
        assert ours["twice.1.weight"] is ours["twice.0.weight"]
        if case == "1":
            assert_same(ours["frozen.weight"], built["frozen.weight"])
        assert shardkeep.verify(root / TAG).step == SAVED
    assert "deepspeed" not in sys.modules


def test_the_bfloat16_optimizer_that_the_converter_refuses(made):
    root = made(3) / "1-bf16"
    ours = shardkeep.load(root, only="model")
    module = shardkeep.load(root / TAG / "mp_rank_00_model_states.pt", only="module")
    assert ours["embedding.weight"].dtype == torch.float32
    assert_same({name: ours[name].to(it.dtype) for name, it in module.items()}, dict(module))


def continued(rank, root, is_sharded):
    model = zero_runs.Model(seed=1).float()
    if is_sharded:
        fully_shard(model, mesh=layouts.mesh(2), ignored_params={model.scale})
    optimizer = zero_runs.optimizer_of(model)
    state = {"model": model, "optimizer": optimizer, "scheduler": zero_runs.scheduler_of(optimizer)}
    for step in range(shardkeep.restore(root, state).step + 1, LAST + 1):
        model(zero_runs.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        state["scheduler"].step()
    return layouts.full(model.state_dict())


@pytest.mark.parametrize("size", [2, 3])
def test_a_run_goes_on_without_deepspeed(made, ranks, size):
    for case in ("1", "2", "3", "2-fused"):
        root = made(size) / case
        theirs = torch.load(f"{root}-last.pt")
        for ours in (continued(0, root, False), *ranks.run(2, continued, root, True)):
            torch.testing.assert_close({it: ours[it] for it in theirs}, theirs, rtol=0, atol=1e-6)


def after_a_third_step(rank, layout, root):
    job = layout(seed=1)
    if not job.takes_part:
        return None
    shardkeep.restore(root, job.state, **job.options)
    job.train(3)
    return job.whole()


def test_the_moments_restore_under_every_layout(made, ranks):
    unbroken = layouts.Single()
    for step in (1, 2, 3):
        unbroken.train(step)
    for name, (layout, size) in layouts.LAYOUTS.items():
        for ours in filter(None, ranks.run(size, after_a_third_step, layout, made(3) / "layouts")):
            torch.testing.assert_close(ours, unbroken.whole(), msg=f"{name}: {{}}".format)


def test_an_exported_optimizer_loads_with_stock_torch(made, tmp_path, run):  # noqa: F811
    root = made(3) / "2"
    shardkeep.export(root, tmp_path / "all.pt")
    exported, model = torch.load(tmp_path / "all.pt"), zero_runs.Model(seed=1)
    model.load_state_dict(exported["model"])
    optimizer = zero_runs.optimizer_of(model)
    optimizer.load_state_dict(exported["optimizer"])
    model(zero_runs.batch(1)).backward()
    optimizer.step()
    assert {int(it["step"]) for it in optimizer.state.values()} == {SAVED + 1}
    assert (exported["step"], exported["epoch"]) == (SAVED, 7)
    assert (exported["client_model"], exported["best"]) == ("gpt", None)
    assert "data_sampler" not in exported
    assert run("diff", root, tmp_path / "all.pt").code == 0
    assert run("diff", root, f"{root}-last").code == 1
    assert "sharded: flattened" in run("show", root).out


@pytest.mark.parametrize("case", ["2-bf16", "3"])
def test_each_missing_or_cut_file_is_named(made, tmp_path, case):
    root = copy(made, case, tmp_path)
    for file in sorted((root / TAG).iterdir()):
        data = file.read_bytes()
        os.truncate(file, len(data) - 100)
        with pytest.raises(shardkeep.CorruptCheckpointError, match=file.name):
            shardkeep.verify(root)
        file.unlink()
        with pytest.raises(shardkeep.CorruptCheckpointError, match=f"/{file.name} is missing"):
            shardkeep.load(root)
        file.write_bytes(data)


@pytest.mark.parametrize("case", ["2", "3"])
def test_a_changed_master_weight_is_found(made, tmp_path, case):
    root = copy(made, case, tmp_path)
    marker = bits(shardkeep.load(root, only="model")["embedding.weight"][0, :2])
    flip(root / TAG / "zero_pp_rank_0_mp_rank_00_optim_states.pt", marker)
    for call in (shardkeep.verify, shardkeep.load):
        with pytest.raises(shardkeep.CorruptCheckpointError, match=r"CRC.*model/embedding\.weight"):
            call(root)


def test_padding_leaves_no_partition_unchecked(made, tmp_path, monkeypatch):
    """With blocks this small, a read of the weights touches none of the padding."""
    root = copy(made, "3", tmp_path)
    marker = bits(shardkeep.load(root, only="model")["embedding.weight"][-1, -2:])
    flip(root / TAG / "zero_pp_rank_2_mp_rank_00_optim_states.pt", marker)
    monkeypatch.setattr(File, "block_size", property(lambda _: 4, lambda *_: None), raising=False)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="CRC"):
        shardkeep.export(root, tmp_path / "model.pt", only="model")


def test_a_lone_piece_is_refused(made, tmp_path):
    for file in [*(made(3) / "3" / TAG).iterdir(), *(made(3) / "2" / TAG).glob("*optim*")]:
        with pytest.raises(shardkeep.UnsupportedStateError, match="one rank's part"):
            shardkeep.export(file, tmp_path / "piece.pt")


def test_files_of_two_saves_are_refused(made, tmp_path):
    root, name = copy(made, "2", tmp_path), "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(made(3) / "2-last" / f"global_step{LAST}" / name, root / TAG)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="different steps"):
        shardkeep.load(root)
    shutil.copytree(made(2) / "2", root, dirs_exist_ok=True)
    with pytest.raises(shardkeep.UnsupportedStateError, match="smaller job saved over"):
        shardkeep.load(root)


def test_what_cannot_be_read_rightly_is_refused(made, tmp_path):
    sliced, first = copy(made, "1", tmp_path) / TAG, "mp_rank_00_model_states.pt"
    shutil.copy(sliced / first, sliced / "mp_rank_01_model_states.pt")
    roots = [made(3) / "experts", made(3) / "pipeline"]
    for source in (sliced, *roots, *(root / "tag" / first for root in roots)):
        with pytest.raises(shardkeep.UnsupportedStateError, match="tensor, pipeline or expert"):
            shardkeep.load(source)
    with pytest.raises(shardkeep.UnsupportedStateError, match="without its settings"):
        shardkeep.load(made(3) / "2-elastic")


def test_adams_mode_is_taken_from_the_config(made):
    groups = shardkeep.load(made(3) / "2-fused", only="optimizer/param_groups")
    assert [it["decoupled_weight_decay"] for it in groups] == [True, True]


def test_in_a_trainers_folder_the_masters_are_the_model(made, tmp_path):
    root = copy(made, "3-bf16", tmp_path)
    masters = shardkeep.load(root, only="model")
    shardkeep.export(masters, root / "model.safetensors", dtype="bfloat16")
    (root / "trainer_state.json").write_text(f'{{"global_step": {SAVED}}}')
    assert_same(shardkeep.load(root, only="model"), masters)
    os.truncate(root / "model.safetensors", 1000)
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"model\.safetensors"):
        shardkeep.verify(root)


def test_a_root_that_leads_to_no_zero_checkpoint_says_what_to_name(made, tmp_path):
    with pytest.raises(shardkeep.CorruptCheckpointError, match=r"without ZeRO.*mp_rank_00_model"):
        shardkeep.load(made(3) / "0")
    root = copy(made, "1", tmp_path)
    (root / "latest").write_text(f"../1/{TAG}")
    with pytest.raises(shardkeep.CorruptCheckpointError, match="which is no folder there"):
        shardkeep.load(root)


def test_a_bucket_is_read_too(made, bucket):
    import fsspec

    url, options = bucket
    fsspec.filesystem("s3", **options).put(str(made(3) / "3"), f"{url}/zero", recursive=True)
    assert_same(
        shardkeep.load(f"{url}/zero", storage_options=options), shardkeep.load(made(3) / "3")
    )
