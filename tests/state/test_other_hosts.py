"""What this host cannot build from an intact checkpoint is not damage."""

import dataclasses
import datetime as dt
import enum
import zoneinfo

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import CheckpointError, CorruptCheckpointError
from shardkeep.common.records import pack
from shardkeep.state.values import decoding, long_values


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def save_twice(root, value):
    with shardkeep.Checkpointer(root) as checkpointer:
        checkpointer.save(1, {"weights": torch.ones(2), "run": {"it": None}})
        checkpointer.save(2, {"weights": torch.ones(2), "run": {"it": value}})


def assert_refused(root, message, live=None):
    """The older checkpoint would restore, so an error shows that there was no fallback."""
    state = {"weights": torch.zeros(2), "run": {"it": live}}
    with pytest.raises(CheckpointError, match=message) as caught:
        shardkeep.restore(root, state)
    assert not isinstance(caught.value, CorruptCheckpointError)
    assert "run/it" in str(caught.value) and "othing was changed" in str(caught.value)
    assert not state["weights"].any() and state["run"]["it"] is live


@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_time_zone_that_this_host_lacks(padding, tmp_path, monkeypatch):
    if "Europe/Paris" not in zoneinfo.available_timezones():
        pytest.skip("This host has no time zone data to save with.")
    moment = dt.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    save_twice(tmp_path, [bytes(padding), moment])
    monkeypatch.setattr(zoneinfo, "ZoneInfo", raising(zoneinfo.ZoneInfoNotFoundError("none")))
    assert_refused(tmp_path, "Europe/Paris.*tzdata")
    with pytest.raises(shardkeep.UnsupportedStateError, match=r"run/it.*tzdata"):
        shardkeep.load(tmp_path)


def fields(*items):
    return "tuple", (), items


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (("device", "npu:0"), "npu:0.*Import the package"),
        (("dtype", "float3_e1m1"), "float3_e1m1.*version of torch"),
        (("scalar", fields("<f32", fields(), bytes(32))), "f32.*version of NumPy"),
        (("numpy.Generator", ("dict", (), ("bit_generator", "Newer"))), "Newer.*version of NumPy"),
        (("Generator", fields("cpu", bytes(3))), "generator on cpu.*version of torch"),
        (("Random", fields(9, fields(), None)), "version 9.*version of Python"),
    ],
)
def test_a_value_from_other_software(data, message):
    with pytest.raises(shardkeep.UnsupportedStateError, match=f"key is intact.*{message}"):
        decoding.loads(pack(data), decoding.Decoder({}), lambda: "key")


@pytest.mark.parametrize("field", [1, torch.ones(1)])
def test_a_default_factory_that_raises(field, tmp_path):
    save_twice(tmp_path, dataclasses.make_dataclass("Config", ["a"])(field))
    added = ("b", int, dataclasses.field(default_factory=raising(KeyError("HOME"))))
    live = dataclasses.make_dataclass("Config", ["a", added])(None, 0)
    assert_refused(tmp_path, r"default_factory of Config\.b raised KeyError", live)


def test_an_enum_that_raises(tmp_path):
    save_twice(tmp_path, enum.Enum("Phase", {"OLD": 1}).OLD)
    newer = enum.Enum("Phase", {"NEW": 2})
    newer._missing_ = raising(KeyError(1))
    assert_refused(tmp_path, "enum Phase raised KeyError", newer.NEW)


def test_a_key_whose_class_is_no_longer_hashable(tmp_path):
    save_twice(tmp_path, {dataclasses.make_dataclass("Key", ["a"], frozen=True)(1)})
    assert_refused(tmp_path, "hashing a Key", dataclasses.make_dataclass("Key", ["a"])(1))


@pytest.mark.parametrize(
    ("error", "message"), [(MemoryError, "memory ran out"), (RecursionError, "setrecursionlimit")]
)
def test_memory_or_stack_that_runs_out(error, message, tmp_path, monkeypatch):
    save_twice(tmp_path, np.float32(1))
    monkeypatch.setattr(np.lib.format, "descr_to_dtype", raising(error))
    assert_refused(tmp_path, message)


def test_bytes_that_do_not_fit_in_memory(tmp_path, monkeypatch):
    save_twice(tmp_path, bytes(100_000))
    monkeypatch.setattr(long_values, "io", type("io", (), {"BytesIO": raising(MemoryError)}))
    assert_refused(tmp_path, "no memory for its 100,000 bytes")


def test_a_tensor_that_does_not_fit_in_memory(tmp_path, monkeypatch):
    save_twice(tmp_path, torch.ones(1000))
    empty, fail = torch.empty, raising(RuntimeError("DefaultCPUAllocator: can't allocate memory"))
    monkeypatch.setattr(torch, "empty", lambda s, **k: (fail if s == (1000,) else empty)(s, **k))
    assert_refused(tmp_path, "Cannot allocate 4,000 bytes")
    with pytest.raises(CheckpointError, match="Cannot allocate 4,000 bytes for run/it"):
        shardkeep.load(tmp_path)


def test_an_optimizers_state_that_does_not_fit_in_memory(tmp_path, monkeypatch):
    model = torch.nn.Linear(5, 2, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    shardkeep.save({"model": model, "optimizer": optimizer}, tmp_path)
    optimizer.state.clear()
    monkeypatch.setattr(torch, "empty_like", raising(torch.OutOfMemoryError()))
    with pytest.raises(CheckpointError, match="40 bytes for optimizer/state/model/weight/exp_avg"):
        shardkeep.restore(tmp_path, {"model": model, "optimizer": optimizer})


def test_a_tensor_of_a_dtype_that_this_torch_lacks(tmp_path, monkeypatch):
    save_twice(tmp_path, torch.zeros(2, dtype=torch.float8_e5m2))
    monkeypatch.delattr(torch, "float8_e5m2")
    assert_refused(tmp_path, "lacks its dtype, float8_e5m2")


@pytest.mark.parametrize(
    "end", [b"", b"\xc0\xc0", b"\xc6\xff\xff\xff\xff", b"\xc1", b"\x81\x01\x01"]
)
def test_a_long_value_that_means_nothing_is_damage(end):
    data = pack(("list", (), [bytes(100_000), None]))[:-1] + end
    with pytest.raises(CorruptCheckpointError, match="key is damaged"):
        long_values.loads(data, decoding.Decoder({}), lambda: "key")
