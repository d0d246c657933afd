"""Checkpoints that a release wrote open exactly, and `docs/format.md` is enough to read them."""

import math
import shutil

import msgpack
import numpy as np
import pytest
import torch
import xxhash

import shardkeep
from tests.released import format_1 as released

RANKS, VALUES = released.FOLDER / "ranks", released.FOLDER / "values"


def assert_trained(state):
    expected = released.training(sharded=False, steps=2)
    model = {key: it.state_dict() for key, it in state.items()}
    torch.testing.assert_close(model["model"], expected["model"].state_dict(), rtol=0, atol=0)
    optimizer = expected["optimizer"].state_dict()
    torch.testing.assert_close(model["optimizer"]["state"], optimizer["state"], rtol=0, atol=0)
    assert model["optimizer"]["param_groups"][0]["lr"] == 0.25
    assert (model["scheduler"]["last_epoch"], model["scheduler"]["milestones"]) == (2, {1: 1, 4: 1})


def test_format_1_restores_every_kind_of_value():
    classes = [released.Point(0, 0), released.Config(0, released.Phase.WARM)]
    state = {"values": {"classes": classes}, "generators": released.generators(0), "tensors": None}
    shardkeep.restore(VALUES, state)
    assert repr(state["values"]) == repr(released.values())
    for name, expected in released.tensors().items():
        found = state["tensors"][name]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert torch.equal(found.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))
    (ours, *others), (theirs, *expected) = state["generators"], released.generators(1)
    assert torch.equal(torch.rand(3, generator=ours), torch.rand(3, generator=theirs))
    assert [g.random() for g in others] == [g.random() for g in expected]


def test_format_1_resumes_in_one_process_and_the_run_goes_on(tmp_path):
    state = released.training(sharded=False, steps=0)
    with shardkeep.Checkpointer(shutil.copytree(RANKS, tmp_path / "run"), keep_last=1) as run:
        found = run.resume(state)
        run.save(3, state)
    assert (found.step, found.world_size, found.metrics) == (2, 2, {"loss": 0.25})
    assert found.metadata == {"note": ["é", 1]}
    assert_trained(state)
    assert [checkpoint.step for checkpoint in shardkeep.checkpoints(tmp_path / "run")] == [3]


def test_format_1_gives_each_rank_its_own(ranks):
    def restore(rank):
        state = {
            "columns": shardkeep.Sharded(torch.zeros(1, 6), (2, 6), (rank, 0)),
            "declared": shardkeep.PerRank(None),
            "differs": torch.full((2,), 7),
        }
        shardkeep.restore(RANKS, state)
        own = state["declared"].value
        tensors = (state["columns"].local[0], own["seen"], state["differs"])
        return own["position"], *(tensor.tolist() for tensor in tensors)

    assert ranks.run(2, restore) == [
        (10, [0, 1, 2, 3, 4, 5], [0], [0, 0]),
        (11, [6, 7, 8, 9, 10, 11], [0, 1], [1, 1]),
    ]


def test_format_1_verifies_and_exports(tmp_path):
    assert (shardkeep.verify(VALUES).step, shardkeep.verify(RANKS).step) == (0, 2)
    with pytest.warns(shardkeep.CheckpointWarning, match="differs"):
        shardkeep.export(RANKS, tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt", weights_only=True)
    state = released.training(sharded=False, steps=0)
    for key, it in state.items():
        it.load_state_dict(exported[key])
    assert_trained(state)
    assert exported["model"]["0.weight"].data_ptr() == exported["model"]["2.weight"].data_ptr()
    assert [own["position"] for own in exported["declared"]] == [10, 11]


def read_by_the_book(folder):
    """Every float32 tensor that all ranks share, by path. It uses nothing of Shardkeep's."""

    def record(data):
        assert data[-9:] == b"\xcf" + xxhash.xxh3_64_digest(data[:-9])
        return msgpack.unpackb(data[:-9])

    commit = record((folder / "commit.msgpack").read_bytes())
    manifest = record((folder / "manifest.msgpack").read_bytes())
    leaves = {}
    for rank, (sizes, index_size, _) in enumerate(commit["shards"]):
        files = (folder / f"rank-{rank:05d}-{n}.shard" for n in range(len(sizes)))
        stream = b"".join(file.read_bytes() for file in files)
        data, index = stream[:-index_size], record(stream[-index_size:])
        size = index["block_size"]
        sums = [xxhash.xxh3_64_intdigest(data[at : at + size]) for at in range(0, len(data), size)]
        assert np.frombuffer(index["checksums"], "<u8").tolist() == sums
        for node, offset, length in np.reshape(index["extents"], (-1, 3)).tolist():
            leaves[rank, node] = data[offset : offset + length]
    paths, tensors, nodes = [], {}, manifest["nodes"]
    for number, (parent, key, _, dtype, shape, flags, _, _, tie) in enumerate(nodes):
        paths.append(f"{paths[parent]}/{key}" if number else "")
        if dtype == "float32" and not flags & 2:
            stored = number if tie == -1 else tie
            tensor = tensors[paths[-1]] = np.empty(shape, "<f4")
            used = dict.fromkeys(range(manifest["world_size"]), 0)
            for rank, offset, size in manifest["layouts"][nodes[stored][7]]:
                box = tuple(slice(o, o + n) for o, n in zip(offset, size, strict=True))
                part = np.frombuffer(leaves[rank, stored], "<f4", math.prod(size), used[rank])
                tensor[box] = part.reshape(size)
                used[rank] += part.nbytes
    return tensors


@pytest.mark.parametrize("written", ["by the release", "now"])
def test_a_reader_written_from_the_docs_gets_the_tensors(tmp_path, ranks, written):
    def save(rank):
        shardkeep.save(released.training(sharded=True, steps=2) | released.own(rank), tmp_path)

    if written == "now":
        ranks.run(2, save)
    tensors = read_by_the_book(next((tmp_path if written == "now" else RANKS).glob("step-*")))
    assert tensors["/columns"].tolist() == np.arange(12).reshape(2, 6).tolist()
    for name, tensor in released.training(sharded=False, steps=2)["model"].state_dict().items():
        assert tensors[f"/model/{name}"].tolist() == tensor.tolist()
