import shutil
from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep.shard_io.storage import remote
from shardkeep.shard_io.write import reuse
from tests.support import faults


def lora():
    frozen = {f"layer{i}": torch.randn(300, 333) for i in range(8)}
    return {"frozen": frozen, "adapter": torch.randn(8000), "step": 0}


def train_and_save(checkpointer, state, steps):
    for step in steps:
        state["adapter"] += 1
        state["step"] = step
        checkpoint = checkpointer.save(step, state).result()
    return checkpoint


def inodes(checkpoint):
    return {path.stat().st_ino: path.stat().st_size for path in Path(checkpoint.path).iterdir()}


def assert_holds(source, state, **options):
    torch.testing.assert_close(shardkeep.load(source, **options), state, rtol=0, atol=0)


def test_from_the_third_save_little_is_written_and_each_directory_stands_alone(tmp_path):
    state = lora()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        second = train_and_save(checkpointer, state, [1, 2])
        third = train_and_save(checkpointer, state, [3])
    new = sum(size for inode, size in inodes(third).items() if inode not in inodes(second))
    assert new < 0.05 * third.nbytes
    shutil.rmtree(second.path)
    shardkeep.verify(third.path)
    assert_holds(third.path, state)


def test_nothing_is_linked_by_default(tmp_path):
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        train_and_save(checkpointer, lora(), [1, 2, 3])
    assert {path.stat().st_nlink for path in tmp_path.rglob("*.shard")} == {1}


def test_a_change_that_autograd_cannot_see_is_saved_and_costs_only_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(reuse, "_BUNDLE_BYTES", 700_000)
    state = lora()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        third = train_and_save(checkpointer, state, [1, 2, 3])
        state["frozen"]["layer5"].numpy()[7, 7] += 1
        fourth = train_and_save(checkpointer, state, [4])
        assert len(inodes(third).keys() & inodes(fourth).keys()) == 3
        assert_holds(tmp_path, state)
        train_and_save(checkpointer, state, [5, 6])
    assert_holds(tmp_path, state)


@pytest.mark.parametrize("harm", ["removed", "truncated", "no links"])
def test_what_cannot_be_linked_is_written(tmp_path, monkeypatch, harm):
    def refuse(*_):
        raise PermissionError

    state = lora()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        second = Path(train_and_save(checkpointer, state, [1, 2]).path)
        if harm == "removed":
            shutil.rmtree(second)
        elif harm == "truncated":
            (second / "rank-00000-0.shard").write_bytes(b"")
        else:
            monkeypatch.setattr("os.link", refuse)
        train_and_save(checkpointer, state, [3])
    assert_holds(tmp_path, state)


def test_an_object_store_copies_on_the_server(bucket, monkeypatch):
    url, options = bucket
    state, uploaded, write = lora(), [], remote.RemotePath._write
    with shardkeep.Checkpointer(
        url, keep_last=1, reuse_unchanged=True, storage_options=options
    ) as checkpointer:
        train_and_save(checkpointer, state, [1, 2])
        monkeypatch.setattr(
            remote.RemotePath,
            "_write",
            lambda it, data: uploaded.append(len(data)) or write(it, data),
        )
        third = train_and_save(checkpointer, state, [3])
    assert 0 < sum(uploaded) < 0.05 * third.nbytes
    assert_holds(url, state, storage_options=options)


def test_ranks_link_their_shares_of_replicated_tensors(tmp_path, ranks):
    torch.manual_seed(0)
    state = lora()

    def job(rank):
        with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
            for step in range(3):
                state["adapter"] += 1
                checkpointer.save(step, state)
        return state

    saved = ranks.run(2, job)[0]
    assert_holds(tmp_path, saved)
    newest = Path(shardkeep.checkpoints(tmp_path)[-1].path)
    linked = sorted(p.name for p in newest.iterdir() if p.stat().st_nlink == 2)
    assert linked == ["rank-00000-0.shard", "rank-00001-0.shard"]


@pytest.mark.parametrize("healthy_saves", [2, 20])
def test_damage_to_a_linked_file_ends_within_the_stated_number_of_saves(tmp_path, healthy_saves):
    state = lora()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        last = train_and_save(checkpointer, state, range(healthy_saves))
        faults.flip(Path(last.path, "rank-00000-0.shard"))
        with pytest.warns(shardkeep.CheckpointWarning, match="rank-00000-0.shard") as caught:
            train_and_save(checkpointer, state, range(100, 117))
    assert len(caught) == 1
    assert_holds(tmp_path, state)


def test_nothing_is_linked_from_a_checkpoint_that_verify_has_found_damaged(tmp_path):
    state = lora()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        faults.flip(Path(train_and_save(checkpointer, state, range(3)).path, "rank-00000-0.shard"))
        assert isinstance(
            faults.outcome(shardkeep.verify, tmp_path), shardkeep.CorruptCheckpointError
        )
        train_and_save(checkpointer, state, [3])
    assert_holds(tmp_path, state)


@pytest.mark.parametrize("on_disk", [True, False])
def test_checks_are_spread_over_the_saves_and_write_nothing(tmp_path, monkeypatch, on_disk):
    def note(bundle):
        checks.append((state["step"], is_intact(bundle)))
        return checks[-1][1]

    state, checks, is_intact = lora(), [], reuse._is_intact
    monkeypatch.setattr(reuse, "_BUNDLE_BYTES", 700_000)
    monkeypatch.setattr(reuse, "_READ_BYTES", 300_000)
    monkeypatch.setattr(reuse, "_is_intact", note)
    root = tmp_path if on_disk else f"memory://{tmp_path.name}"
    with shardkeep.Checkpointer(root, keep_last=1, reuse_unchanged=True) as checkpointer:
        train_and_save(checkpointer, state, range(18))
    assert checks == [(step, True) for step in (13, 14, 15, 16)]


def test_a_job_that_falls_back_does_not_link_the_damaged_file_again(tmp_path):
    state = lora()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        last = train_and_save(checkpointer, state, [1, 2, 3])
        faults.flip(Path(last.path, "rank-00000-0.shard"))
        with pytest.warns(shardkeep.CheckpointWarning, match="Fell back to step 1"):
            checkpointer.resume(state)
        train_and_save(checkpointer, state, [2])
    assert_holds(tmp_path, state)
