"""`export` and `load`, from Shardkeep's checkpoints and from memory."""

import dataclasses
import io
import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import fsspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import shardkeep
from shardkeep import CorruptCheckpointError, UsageError
from shardkeep.common import records
from shardkeep.offline import casting
from shardkeep.shard_io import catalog
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.storage.local import LocalPath
from shardkeep.shard_io.storage.paths import locate
from tests.formats.samples import assert_same, bits, flip, tensors, values


def trained():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "notes": {"a/b": 1, "c": [2, torch.ones(1)]}}


@pytest.fixture(params=["checkpoint", "memory", "torch file"])
def source(request, tmp_path):
    """A source, and the plain state that it holds."""
    state = trained()
    plain = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    if request.param == "memory":
        return state, plain
    if request.param == "checkpoint":
        shardkeep.save(state, tmp_path / "source")
    else:
        torch.save(plain, tmp_path / "source")
    return tmp_path / "source", plain


def exported(source, tmp_path, **options):
    shardkeep.export(source, tmp_path / "out.pt", **options)
    return torch.load(tmp_path / "out.pt", weights_only=True)


def test_an_export_is_the_stock_state_with_its_ties(source, tmp_path):
    loaded = exported(source[0], tmp_path)
    assert_same(loaded, source[1])
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()


def test_one_path_is_unwrapped_and_several_keep_their_places(source, tmp_path):
    source, plain = source
    for only, want in [
        ("model", plain["model"]),
        ("model/", plain["model"]),
        ("model/2.bias", plain["model"]["2.bias"]),
        ("optimizer/state/1", plain["optimizer"]["state"][1]),
        ("notes/a/b", 1),
        (["model"], {"model": plain["model"]}),
        (("notes/c/1", "model"), {"model": plain["model"], "notes": {"c": {1: torch.ones(1)}}}),
        (["notes/c/0", "notes"], {"notes": plain["notes"]}),
    ]:
        assert_same(exported(source, tmp_path, only=only), want)
        if not isinstance(source, dict):
            assert_same(shardkeep.load(source, only=only), want)


def test_a_submodule_loads_into_its_own_class(source, tmp_path):
    norm = nn.BatchNorm1d(4)
    loaded = exported(source[0], tmp_path, only="model/1")
    norm.load_state_dict(loaded)
    assert_same(loaded, norm.state_dict())
    assert_same(norm.running_mean, source[1]["model"]["1.running_mean"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "modle"}, "no modle. The checkpoint has model, optimizer, notes"),
        ({"only": ["model", "notes/x"]}, "no notes/x. notes has a/b, c"),
        ({"only": []}, "`only` must be"),
        ({"dtype": torch.int8}, "floating dtype"),
        ({"dtype": "nn"}, "floating dtype"),
        ({"metadata": {"a": {1}}}, "JSON"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(source, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        exported(source[0], tmp_path, **options)
    assert not list(tmp_path.glob("*out.pt*"))


def test_dtype_casts_weights_but_not_counts(source, tmp_path):
    loaded = exported(source[0], tmp_path, dtype="bf16")
    for name, tensor in source[1]["model"].items():
        assert_same(loaded["model"][name], tensor.bfloat16() if "num_" not in name else tensor)
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    moments = loaded["optimizer"]["state"][0]
    assert (moments["step"].dtype, moments["exp_avg"].dtype) == (torch.float32, torch.bfloat16)


def test_every_dtype_and_value_survives_a_checkpoint_and_an_export(tmp_path):
    state = tensors() | values()
    shardkeep.save(state, tmp_path / "root")
    assert_same(exported(tmp_path / "root", tmp_path), state)
    assert_same(exported(state, tmp_path), state)


def test_what_weights_only_refuses_is_exported_as_plain_data(tmp_path):
    loaded = exported({"array": np.arange(3), "best": np.float64(0.5)}, tmp_path)
    assert_same(loaded, {"array": torch.arange(3), "best": 0.5})


def test_metadata_adds_to_the_checkpoints_own_and_to_a_file_in_place(tmp_path):
    shardkeep.save({"w": torch.ones(3)}, tmp_path / "root", metadata={"a": 1, "b": 1})
    exported(tmp_path / "root", tmp_path, metadata={"b": 2})
    assert_same(exported(tmp_path / "out.pt", tmp_path, metadata={"c": 3}), {"w": torch.ones(3)})
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        stored = json.loads(archive.read("archive/metadata.json"))
    assert stored == {"step": 0, "a": 1, "b": 2, "c": 3}


def test_column_shards_are_joined_and_cannot_be_exported_from_memory(tmp_path, ranks):
    def whole():
        return torch.arange(2100 * 2101, dtype=torch.float32).view(2100, 2101)

    def work(rank):
        state = {"w": distribute_tensor(whole(), init_device_mesh("cpu", (3,)), [Shard(1)])}
        shardkeep.save(state, tmp_path / "root")
        with pytest.raises(UsageError, match="w is sharded"):
            shardkeep.export(state, tmp_path / "never.pt")

    ranks.run(3, work)
    assert_same(exported(tmp_path / "root", tmp_path), {"w": whole()})


def test_either_end_may_be_remote(tmp_path, bucket):
    url, options = bucket
    state, fs = {"w": torch.randn(1000, 3000)}, fsspec.filesystem("s3", **options)
    shardkeep.save(state, f"{url}/root", storage_options=options)
    shardkeep.export(f"{url}/root", f"{url}/a.pt", storage_options=options)
    assert_same(torch.load(io.BytesIO(fs.cat_file(f"{url}/a.pt"))), state)
    assert_same(exported(f"{url}/a.pt", tmp_path, storage_options=options), state)
    shardkeep.export(f"file://{tmp_path}/out.pt", f"{url}/hub/", filesystem=fs)
    assert_same(shardkeep.load(f"{url}/hub", storage_options=options), state)


@pytest.mark.parametrize("save", [shardkeep.save, torch.save])
def test_damage_is_never_exported_under_a_fresh_checksum(tmp_path, save):
    weight = torch.randn(1000)
    save({"w": weight}, tmp_path / "source")
    file = next((tmp_path / "source").rglob("*.shard"), tmp_path / "source")
    flip(file, bits(weight).numpy().tobytes())
    with pytest.raises(CorruptCheckpointError, match=file.name):
        exported(tmp_path / "source", tmp_path)
    assert not list(tmp_path.glob("*out.pt*"))


def test_an_export_never_replaces_a_pipe_or_a_checkpoints_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", "commit.msgpack"):
        with pytest.raises(UsageError, match=name):
            shardkeep.export({}, tmp_path / name)
    assert (tmp_path / "pipe").is_fifo()


def test_a_killed_export_leaves_the_older_file(tmp_path):
    older = exported({"w": torch.randn(3)}, tmp_path)
    script = """
import os, signal, sys, torch, shardkeep
def kill(done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
shardkeep.export({"w": torch.ones(1).expand(30 << 20)}, sys.argv[1], progress=kill)
"""
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "out.pt"])
    assert process.returncode == -signal.SIGKILL
    assert_same(torch.load(tmp_path / "out.pt"), older)


def test_ctrl_c_while_the_file_is_being_created_leaves_no_file(tmp_path, monkeypatch):
    def create(location, size, real=LocalPath._open_atomic):
        writer = real(location, size)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        return writer

    monkeypatch.setattr(LocalPath, "_open_atomic", create)
    with pytest.raises(KeyboardInterrupt):
        shardkeep.export({"w": torch.ones(1)}, tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["progress", "rename", "dtype"])
def test_ctrl_c_interrupts_the_users_function_and_leaves_no_file(option, tmp_path):
    finished = []

    def function(*_):
        signal.raise_signal(signal.SIGINT)
        finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        shardkeep.export({"w": torch.ones(1)}, tmp_path / "a.pt", **{option: function})
    assert not finished and not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", [torch.float16, torch.float8_e5m2])
@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float32, torch.float64])
def test_a_cast_holds_and_counts_one_batch_at_a_time(tmp_path, monkeypatch, saved, target):
    monkeypatch.setattr(casting, "_BATCH_ELEMENTS", 7)
    monkeypatch.setattr(casting, "Buffer", lambda size: sizes.append(size) or Buffer(size))
    large = torch.tensor([-1e6, 1, torch.nan, -torch.inf, 0], dtype=saved).repeat(6, 1).T
    small = torch.tensor([-1e-9, -0.0, 1, torch.nan], dtype=saved).repeat(5, 1)
    sizes, state = [], {"large": large, "small": small}
    shardkeep.save(state, tmp_path)
    losses = r"large \(6 too large\), small \(5 of 10 become 0\)"
    with pytest.warns(shardkeep.CheckpointWarning, match=losses):
        shardkeep.export(tmp_path, tmp_path / "a.pt", dtype=target)
    for key, found in torch.load(tmp_path / "a.pt").items():
        expected = state[key].to(target).float()
        torch.testing.assert_close(found.float(), expected, rtol=0, atol=0, equal_nan=True)
    assert max(sizes) == 7 * 8


@pytest.mark.parametrize("later_jobs", [0, 1])
def test_a_reader_of_a_store_hears_of_steps_that_only_nodes_have(bucket, later_jobs):
    url, options = bucket
    shardkeep.save({"w": 1}, url, storage_options=options)
    assert shardkeep.load(url, storage_options=options) == {"w": 1}  # With no warning.
    root = locate(url, options)
    (job,) = catalog.claims(root)
    claim = catalog.read_claim(root, job)
    for number, uses_nodes in enumerate([True, *[False] * later_jobs], 2):
        data = records.encode_claim(dataclasses.replace(claim, uses_nodes=uses_nodes))
        (root / catalog.CLAIMS / str(catalog.JobId(number, job[1]))).write(data)
    with pytest.warns(shardkeep.CheckpointWarning, match="Steps may be lost"):
        shardkeep.load(url, storage_options=options)
