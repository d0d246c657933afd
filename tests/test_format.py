"""Checkpoints that a release wrote open exactly, and `docs/format.md` is enough to read them."""

import math
import pathlib
import shutil

import msgpack
import numpy as np
import pytest
import torch
import xxhash

import shardkeep
from tests.released import format_1 as released
from tests.released import format_2, format_3
from tests.support.same import assert_same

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


def assert_format_2(found):
    for name, expected in (("blocks", format_2.blocks()), ("wrapped", format_2.wrapped())):
        assert type(found[name]) is format_2.Blocks and found[name].shape == (4, 3)
        assert_same(vars(found[name]), vars(expected))
    for name, expected in format_2.tensors().items():
        tensor = found["tensors"][name]
        assert (tensor.layout, tensor.dtype) == (expected.layout, expected.dtype)
        assert torch.equal(*(it if it.is_quantized else it.to_dense() for it in (tensor, expected)))
    assert found["tensors"]["turned"].is_contiguous(memory_format=torch.channels_last)
    assert found["values"]["noted"]._metadata == format_2.values()["noted"]._metadata


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*quantize")
def test_format_2_restores_loads_and_exports(tmp_path):
    folder, model = format_2.FOLDER / "ranks", format_2.model()
    state = dict.fromkeys(["blocks", "wrapped", "tensors"])
    state |= {"values": {"config": format_2.Config()}, "model": shardkeep.Trainable(model)}
    model.bias.data.zero_(), model.unsaved.zero_()
    shardkeep.export(folder, tmp_path / "a.pt")
    with torch.serialization.safe_globals(format_2.CLASSES):
        with pytest.warns(shardkeep.CheckpointWarning, match="model/unsaved"):
            shardkeep.restore(folder, state)
        for found in (state, shardkeep.load(folder), torch.load(tmp_path / "a.pt")):
            assert_format_2(found)
    values, expected = state["values"], format_2.values()
    assert_same([values["config"], values["others"]], [expected["config"], expected["others"]])
    assert (values["buffer"].read(), model.bias.tolist()) == (b"bc", [2, 2])


def test_format_2_gives_each_rank_its_piece(ranks):
    def restore(rank):
        state = {
            it.__name__: format_2.sharded(it, 1 - rank)
            for it in (format_2.blocks, format_2.wrapped)
        }
        shardkeep.restore(format_2.FOLDER / "ranks", state)
        return [vars(it._local_tensor) for it in state.values()]

    for rank, found in enumerate(ranks.run(2, restore)):
        rows = slice(2 * rank, 2 * rank + 2)
        assert_same(found, [vars(format_2.blocks(rows)), vars(format_2.wrapped(rows))])


def test_every_record_is_stamped_with_the_newest_format(tmp_path):
    folder = pathlib.Path(shardkeep.save({"plain": torch.ones(3)}, tmp_path).path)
    files = [*tmp_path.glob("writers/*"), folder / "manifest.msgpack", folder / "commit.msgpack"]
    claim, manifest, commit = (record(file.read_bytes()) for file in files)
    index = record((folder / "rank-00000-0.shard").read_bytes()[-commit["shards"][0][1] :])
    assert [it["format"] for it in (claim, manifest, commit, index)] == [3, 3, 3, 3]


def test_a_manifest_whose_root_has_flag_64_opens():
    (folder,) = (format_2.FOLDER / "ranks").glob("step-*")
    assert record((folder / "manifest.msgpack").read_bytes())["nodes"][0][5] & 64
    assert shardkeep.load(folder, only="model")["bias"].tolist() == [2, 2]


def record(data):
    assert data[-9:] == b"\xcf" + xxhash.xxh3_64_digest(data[:-9])
    return msgpack.unpackb(data[:-9])


def read_by_the_book(folder):
    """Every float32 tensor that all ranks share, by path. It uses nothing of Shardkeep's."""
    commit = record((folder / "commit.msgpack").read_bytes())
    manifest = record((folder / "manifest.msgpack").read_bytes())
    leaves = {}
    for rank, (sizes, index_size, _, *thinned) in enumerate(commit["shards"]):
        parts, holes = thinned or ((), ())
        files = (folder / f"rank-{rank:05d}-{n}.shard" for n in parts or range(len(sizes)))
        stream = b"".join(file.read_bytes() for file in files)
        for start, stop in holes:
            stream = stream[:start] + bytes(stop - start) + stream[start:]
        data, index = stream[:-index_size], record(stream[-index_size:])
        size = index["block_size"]
        sums = [xxhash.xxh3_64_intdigest(data[at : at + size]) for at in range(0, len(data), size)]
        for block, stored in enumerate(np.frombuffer(index["checksums"], "<u8").tolist()):
            assert sums[block] == stored or any(a <= block * size < b for a, b in holes)
        for node, offset, length in np.reshape(index["extents"], (-1, 3)).tolist():
            leaves[rank, node] = data[offset : offset + length]
    paths, tensors, nodes = [], {}, manifest["nodes"]
    for number, (parent, key, _, dtype, shape, flags, _, _, tie) in enumerate(nodes):
        paths.append(f"{paths[parent]}/{key}" if number else "")
        is_dropped = number and paths[-1].split("/")[1] in commit.get("thinned", ())
        if dtype == "float32" and not (flags & 2 or is_dropped):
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


def test_that_reader_gets_the_parts_of_format_2s_composites():
    tensors = read_by_the_book(next((format_2.FOLDER / "ranks").glob("step-*")))
    assert tensors["/wrapped/codes"].tolist() == format_2.wrapped().codes.tolist()
    assert tensors["/tensors/csr/values"].tolist() == [1, 2, 3]
    assert tensors["/tensors/turned"].tolist() == format_2.tensors()["turned"].tolist()


def test_a_thinned_checkpoint_of_format_3_opens_and_that_reader_gets_it_too():
    thinned, _ = shardkeep.checkpoints(format_3.FOLDER / "run")
    expected = format_3.state(2)["model"]
    assert shardkeep.verify(thinned).marks == {"thinned"}
    assert_same(shardkeep.load(thinned), {"model": expected})
    found = read_by_the_book(pathlib.Path(thinned))
    assert {path: it.tolist() for path, it in found.items()} == {"/model": expected.tolist()}
