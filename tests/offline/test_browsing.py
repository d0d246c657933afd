"""`shardkeep.open`."""

import gc
import io
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardkeep
from shardkeep.common import tensor_bytes
from shardkeep.offline import browsing
from tests.formats.samples import bits, flip
from tests.support import reads
from tests.support.same import warned

pytestmark = pytest.mark.host

CUBE = torch.arange(7 * 9 * 2100, dtype=torch.float32).view(7, 9, 2100)


@pytest.fixture(scope="module", params=["root", "a.pt", "a.safetensors"])
def cube(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cube")
    shardkeep.save({"cube": CUBE}, folder / "root")
    torch.save({"cube": CUBE.permute(2, 0, 1).contiguous().permute(1, 2, 0)}, folder / "a.pt")
    shardkeep.export(folder / "root", folder / "a.safetensors")
    with shardkeep.open(folder / request.param) as opened:
        yield opened["cube"]


BOUND = st.none() | st.integers(-12, 12)
ITEM = st.integers(-7, 6) | st.builds(slice, BOUND, BOUND, st.none() | st.integers(1, 5))


@settings(max_examples=60)
@given(items=st.lists(ITEM, max_size=3), gap=st.integers(0, 5))
def test_an_index_gives_what_torch_gives(cube, items, gap):
    index = (*items[:gap], ..., *items[gap:]) if gap <= len(items) else tuple(items)
    part = cube[index]
    assert part.shape == CUBE[index].shape and torch.equal(part, CUBE[index])


@pytest.mark.parametrize("steps", [(1, 1, 1000), (2, 1, 7), (1, 4, 1), (3, 2, 2)])
def test_a_stepped_slice_is_read_in_bounded_parts(cube, steps, monkeypatch):
    def counted(*arguments):
        made.append(empty(*arguments))
        return made[-1]

    made, empty = [], tensor_bytes.empty
    monkeypatch.setattr(tensor_bytes, "empty", counted)
    monkeypatch.setattr(browsing, "_BATCH_BYTES", 5000)
    index = tuple(slice(1, None, step) for step in steps)
    assert torch.equal(cube[index], CUBE[index])
    result, *parts = made
    assert result.shape == CUBE[index].shape and max(it.nbytes for it in parts) <= 5000


def test_a_transposed_file_is_read_in_its_own_order(tmp_path, monkeypatch):
    weight = torch.randn(2048, 2048).t()
    torch.save({"weight": weight}, tmp_path / "a.pt")
    with shardkeep.open(tmp_path / "a.pt") as opened:
        fill, asked = opened._reader.fill, []
        monkeypatch.setattr(opened._reader, "fill", lambda it: (asked.extend(it), fill(it)))
        assert torch.equal(opened["weight"][::4, ::1000], weight[::4, ::1000])
    assert [it.box.size for it in asked] == [(2045, 1)] * 3


def test_a_tensor_that_differed_between_ranks_has_a_path_for_each(ranks, tmp_path):
    def save(rank):
        model = torch.nn.Linear(2, 1)
        model.weight.data.fill_(rank)
        model.bias.data.zero_()
        model.register_buffer("seen", torch.ones(rank + 1))
        with warned():
            shardkeep.save({"model": model}, tmp_path)

    ranks.run(2, save)
    with shardkeep.open(tmp_path) as opened:
        assert {path: it[...].tolist() for path, it in opened.items()} == {
            "model/weight/rank 0": [[0, 0]],
            "model/weight/rank 1": [[1, 1]],
            "model/bias": [0],
            "model/seen/rank 0": [1],
            "model/seen/rank 1": [1, 1],
        }
        with pytest.raises(KeyError, match="but there is model/weight/rank 0"):
            opened["model/weight"]


def test_iteration_and_truth_are_those_of_a_tensor(tmp_path):
    shardkeep.save({"no": torch.tensor(0), "yes": torch.ones(1), "rows": torch.eye(2)}, tmp_path)
    with shardkeep.open(tmp_path) as opened:
        assert opened["yes"] and not opened["no"]
        assert [it.tolist() for it in opened["rows"]] == [[1, 0], [0, 1]]
        with pytest.raises(TypeError, match="no dimension"):
            list(opened["no"])
        with pytest.raises(shardkeep.UsageError, match="no truth value"):
            bool(opened["rows"])


@pytest.mark.parametrize("index", [7, -8, (0, 0, 0, 0), (..., 2100)])
def test_an_index_out_of_range_names_the_shape(cube, index):
    with pytest.raises(IndexError, match=r"cube has the shape \[7, 9, 2100\]"):
        cube[index]


@pytest.mark.parametrize("index", [[0, 1], True, None, slice(None, None, -1), (..., ...), 1.0])
def test_other_indexes_are_refused(cube, index):
    with pytest.raises(shardkeep.UsageError, match="ints, rising slices"):
        cube[index]


def test_it_lists_paths_with_optimizer_state_by_name(tmp_path):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "losses": [1.0, 2.0], "empty": {}}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state, metrics={"loss": 3})
        checkpointer.save(2, {})
    with shardkeep.open(tmp_path, step=1) as opened:
        assert (opened.checkpoint.step, opened.checkpoint.metrics) == (1, {"loss": 3})
        assert [opened["losses"], opened["empty"]] == [[1.0, 2.0], {}]
        assert opened["optimizer/param_groups/0/lr"] == 0.5
        assert opened["optimizer/param_groups/0/params"] == ["model/weight"]
        assert torch.equal(opened["optimizer/state/model/weight/step"][...], torch.tensor(1.0))
        moment = opened["optimizer/state/model/weight/exp_avg"]
        assert (moment.shape, moment.dtype) == ((2, 3), torch.float32)
        assert torch.equal(moment[:], optimizer.state[model.weight]["exp_avg"])
        assert "model" not in opened and "model/weight" in list(opened)
        with pytest.raises(KeyError, match="model/weight"):
            opened["weight"]
    with pytest.raises(shardkeep.UsageError, match="is closed"):
        moment[0]
    with shardkeep.open(tmp_path) as opened:
        assert not opened


def test_listing_reads_no_weights_and_a_slice_little_more_than_itself(tmp_path, monkeypatch):
    weight = torch.randn(512, 1 << 14)
    shardkeep.save({"weight": weight, "step": 1}, tmp_path)
    sizes = reads.counted(monkeypatch)
    with shardkeep.open(tmp_path) as opened:
        assert opened["weight"].shape == weight.shape
        assert torch.equal(opened["weight"][100:102], weight[100:102])
        assert torch.equal(opened["weight"][::200], weight[::200])
    assert sum(sizes) < weight.nbytes / 8


def test_damage_is_an_error_and_is_marked(tmp_path):
    shardkeep.save({"cube": CUBE}, tmp_path)
    with shardkeep.open(tmp_path) as opened:
        flip(max(tmp_path.glob("*/*.shard")), bits(CUBE[3, 0]).numpy().tobytes())
        with pytest.raises(shardkeep.CorruptCheckpointError, match="cube"):
            opened["cube"][3]
    assert "damaged" in shardkeep.checkpoints(tmp_path)[0].marks


def test_a_torch_files_tensor_is_checked_in_full_after_a_slice_of_it(tmp_path):
    torch.save({"cube": CUBE}, file := tmp_path / "a.pt")
    flip(file, bits(CUBE[6, 0]).numpy().tobytes())
    with shardkeep.open(file) as opened:
        assert torch.equal(opened["cube"][:2], CUBE[:2])
        with pytest.raises(shardkeep.CorruptCheckpointError, match="CRC is wrong for cube"):
            opened["cube"][...]


def test_a_checkpoint_that_retention_has_deleted_is_not_called_damaged(tmp_path):
    shardkeep.save({"cube": CUBE}, tmp_path)
    with shardkeep.open(tmp_path) as opened:
        shardkeep.save({"cube": CUBE + 1}, tmp_path)
        with pytest.raises(shardkeep.CheckpointNotFoundError, match="deleted since it was opened"):
            opened["cube"][0]


def test_what_it_cannot_give_is_left_out_with_a_warning(tmp_path):
    torch.save({"a/b": 1, "a": {"b": 2, "c": 3}, "code": [print]}, tmp_path / "a.pt")
    with pytest.warns(shardkeep.CheckpointWarning) as caught:
        opened = shardkeep.open(tmp_path / "a.pt")
    with opened:
        assert dict(opened) == {"a/c": 3}
    assert "the path a/b" in str(caught[0].message) and "out: code" in str(caught[1].message)


def test_without_close_it_stays_open_for_as_long_as_a_tensor_is_held(tmp_path):
    shardkeep.save({"cube": CUBE}, tmp_path)
    before = set(threading.enumerate())
    lazy = shardkeep.open(tmp_path)["cube"]
    gc.collect()
    assert torch.equal(lazy[1], CUBE[1])
    del lazy
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_star_import_does_not_hide_the_built_in_open():
    names = {}
    exec("from shardkeep import *; found = open", names)
    assert names["found"] is io.open and "open" in dir(shardkeep)
