"""Large top-level entries lie in files of their own, whichever way a checkpoint reaches a disk."""

from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep.shard_io.write import arrangement
from tests.support.faults import Objects
from tests.support.same import assert_same

MIB = 1 << 20


def tensors(mib):
    return {"large": torch.rand(mib * MIB // 4 + 5), "small": torch.rand(3), "value": mib}


def sizes(checkpoint):
    return [it.stat().st_size // MIB for it in sorted(Path(checkpoint).glob("*.shard"))]


@pytest.mark.filterwarnings("ignore:This job has one node")
@pytest.mark.parametrize("way", ["save", "small pool", "flush", "copy from a store"])
def test_each_large_entry_has_a_file_and_so_has_what_two_entries_share(tmp_path, way):
    shared = torch.rand(7 * MIB // 4)
    state = {"model": tensors(5) | {"w": shared}, "step": 1, "optimizer": tensors(9), "ema": shared}
    options = {
        "small pool": {"staging_bytes": MIB},
        "flush": {"local": tmp_path / "local"},
        "copy from a store": {"filesystem": Objects({})},
    }.get(way, {})
    root = "root" if "filesystem" in options else tmp_path / "root"
    with shardkeep.Checkpointer(root, **options) as checkpointer:
        saved = checkpointer.save(1, state).result()
    if "filesystem" in options:
        saved = shardkeep.copy(saved, f"file://{tmp_path}/root", **options)
    assert sizes(saved.path.removeprefix("file://")) == [9, 7, 5, 0]
    assert_same(shardkeep.load(saved), state)


def test_a_small_state_has_one_file_and_many_entries_have_few(tmp_path, monkeypatch):
    small = {"model": tensors(2), "optimizer": tensors(3)}
    assert sizes(shardkeep.save(small, tmp_path / "small")) == [5]
    monkeypatch.setattr(arrangement, "_LEAST_SECTION_BYTES", 1024)
    many = {number: torch.rand(300) for number in range(2000)}
    assert len(sizes(shardkeep.save(many, tmp_path / "many"))) == 17
    assert_same(shardkeep.load(tmp_path / "many"), many)


def test_a_section_adds_at_most_one_object_to_a_store():
    model, optimizer, counts = tensors(5), tensors(9), []
    for state in ({"model": model, "optimizer": optimizer}, {"all": [model, optimizer]}):
        shardkeep.save(state, "root", filesystem=(store := Objects({})))
        counts.append(len(store.objects))
    assert counts[1] <= counts[0] <= counts[1] + 1


def test_reuse_links_no_file_that_two_large_entries_share(tmp_path):
    state = {"model": tensors(5), "teacher": tensors(9)}
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        saved = [checkpointer.save(step, state).result() for step in range(3)]
    assert sizes(saved[-1]) == [9, 5, 0]
    assert_same(shardkeep.load(tmp_path), state)
