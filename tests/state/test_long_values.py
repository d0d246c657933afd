"""Large bytes stream, and long buffers are cheap, with the same result as ever."""

import gc
import pickle
import random
import sys
import tracemalloc
import zipfile
from collections import deque, namedtuple

import msgpack
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import shardkeep
from shardkeep import CheckpointWarning, CorruptCheckpointError, UnsupportedStateError, cli
from shardkeep.formats.torch_file import pickle_stream
from shardkeep.shard_io.write import fingerprint
from shardkeep.state.values import buffer_list, encoding
from tests.state.test_values import CLASSES, VALUES, Holder
from tests.support.same import assert_same

Step = namedtuple("Step", "state action reward")
MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def peak(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def calls(call):
    """How many Python functions this thread enters."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "make",
    [
        lambda: noise(48 * MIB),
        lambda: {"in": [(1, bytearray(noise(48 * MIB)))]},
        lambda: [(i, noise(48 << 10, i)) for i in range(1024)],
        lambda: {i: noise(MIB // 2, i) for i in range(96)},
    ],
)
def test_large_bytes_are_never_copied_whole(make, tmp_path):
    value, saved, file = make(), tmp_path / "saved", tmp_path / "file.pt"
    held, little = Holder(None), 20 * MIB
    assert peak(lambda: shardkeep.save({"held": Holder(value)}, saved)) < little
    assert peak(lambda: shardkeep.restore(saved, {"held": held})) < 48 * MIB + little
    assert peak(lambda: shardkeep.load(saved)) < 48 * MIB + little
    assert peak(lambda: shardkeep.export(saved, file)) < little
    assert_same(held.value, value)
    assert_same(torch.load(file, weights_only=True), {"held": {"value": value}})
    assert zipfile.ZipFile(file).testzip() is None


def test_large_bytes_of_a_live_state_are_exported_with_no_copy(tmp_path):
    state = {"data": [noise(32 * MIB)]}
    assert peak(lambda: shardkeep.export(state, tmp_path / "file.pt")) < 12 * MIB
    assert_same(torch.load(tmp_path / "file.pt", weights_only=True), state)


ROWS = {
    "tuples": lambda i: (i, i / 3, None, i % 2 == 0, f"é{i}", 2**70 if i == 1100 else -i),
    "named": lambda i: Step([i, (i,)], np.int64(i), np.float32(i)),
    "dicts": lambda i: {"a": i, "b": {"c": bytes([i % 256])}},
    "keys of one value": lambda i: {(1, True, 1.0)[i % 3]: i},
    "ragged": lambda i: [i] * (i % 3),
    "arrays": lambda i: (np.full((2, 2), i, "f4").T, i, np.array(i % 2 == 0), np.zeros((0, 2))),
    "large": lambda i: {noise(5000): "x" * 70_000, 1: {noise(70_000)}} if i == 9 else i,
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_long_buffer_restores_loads_and_exports(row, tmp_path):
    rows = list(map(row, range(1200)))
    saved = {"rows": deque(rows, 2000), "by_key": dict(enumerate(rows[:9])), "kind": Step(0, 0, 0)}
    shardkeep.save(saved, tmp_path / "saved")
    state = saved | {"rows": None, "by_key": None}
    shardkeep.restore(tmp_path / "saved", state)
    assert_same(state, saved)
    assert state["rows"].maxlen == 2000
    shardkeep.export(tmp_path / "saved", tmp_path / "file.pt")
    exported = torch.load(tmp_path / "file.pt", weights_only=True)
    assert len(exported["rows"]) == len(rows)
    assert_same(shardkeep.load(tmp_path / "saved"), exported)


def test_a_column_of_every_kind_of_value_comes_back(tmp_path):
    saved = {"all": [[(value,)] * 9 for value in VALUES[:-2]], "classes": CLASSES}
    shardkeep.save(saved, tmp_path)
    state = saved | {"all": None}
    shardkeep.restore(tmp_path, state)
    assert_same(state, saved)


def test_a_long_value_is_the_msgpack_that_the_format_describes():
    rows = [(i, noise(4096 + i) if i % 500 == 0 else 0.5) for i in range(2048)]
    wanted = msgpack.packb(["list", [], [["tuple", [], list(row)] for row in rows]])
    encoded = encoding.Encoder({}).encode(rows)
    assert b"".join(encoded.segments) == wanted
    assert fingerprint.fingerprints([[encoded]]) == fingerprint.fingerprints([[wanted]])


@pytest.mark.parametrize(
    ("row", "calls_for_each"),
    [
        (lambda i: (i, i / 3, False), 0.5),
        (lambda i: Step(i, np.int64(i), 0.5), 1.5),
        (lambda i: {"state": i, "reward": i / 3}, 0.5),
        (lambda i: (np.full(4, i, "f4"), i), 5),
    ],
)
def test_a_buffer_takes_few_calls_and_little_memory_for_each_row(row, calls_for_each, tmp_path):
    count, saved = 20_000, tmp_path / "saved"
    state = {"rows": deque(map(row, range(count))), "kind": Step(0, 0, 0)}

    def resume():
        shardkeep.restore(saved, state | {"rows": deque()})

    shardkeep.save({}, tmp_path / "first")  # A process's first save also imports.
    assert calls(lambda: shardkeep.save(state, saved)) < calls_for_each * count
    assert calls(resume) < calls_for_each * count
    assert calls(lambda: shardkeep.export(saved, tmp_path / "a.pt")) < 2 * calls_for_each * count
    pickled = pickle.dumps(state)
    assert peak(resume) < 2 * peak(lambda: pickle.loads(pickled)) + 2 * MIB


def chain(start):
    """Transitions in which each one's next observation is the following one's first."""
    seen = [np.full(3, start + i) for i in range(301)]
    return deque((seen[i], seen[i + 1], [start]) for i in range(300))


def test_a_buffers_arrays_keep_their_identity_and_their_ties(tmp_path):
    shardkeep.save({"rows": chain(1000)}, tmp_path)
    fresh, rows = {"rows": None}, chain(0)
    first, _, log = rows[0]
    shardkeep.restore(tmp_path, fresh)
    shardkeep.restore(tmp_path, {"rows": rows})
    for restored in (fresh["rows"], rows):
        assert_same(restored, chain(1000))
        assert np.shares_memory(restored[0][1], restored[1][0]) and restored[0][0].flags.writeable
    assert rows[0][0] is first and rows[0][2] is log


def test_arrays_that_share_memory_only_here_are_not_mixed_up(tmp_path):
    saved = {"rows": [np.full(2, i) for i in range(300)], "last": np.full(2, -1)}
    saved["tensor"] = torch.full((2,), -2)
    shardkeep.save(saved, tmp_path)
    rows, wide = [np.zeros(2, int) for _ in range(300)], np.zeros(3, int)
    rows[:4] = wide[:2], wide[:0:-1], rows[4], np.broadcast_to(0, 2)
    state = {"rows": rows, "last": rows[9], "tensor": torch.from_numpy(rows[10])}
    shardkeep.restore(tmp_path, state)
    assert_same(state, saved)


def test_a_buffers_arrays_are_tensors_to_every_reader(tmp_path):
    rows, saved = [np.full(2, i, "f4") for i in range(300)], tmp_path / "saved"
    shardkeep.save({"rows": rows}, saved)
    halves = [torch.from_numpy(row).half() for row in rows]
    shardkeep.export(saved, tmp_path / "a.pt", dtype="float16")
    assert_same(torch.load(tmp_path / "a.pt", weights_only=True), {"rows": halves})
    shardkeep.export(saved, tmp_path / "a.safetensors", dtype="float16")
    assert_same(shardkeep.load(tmp_path / "a.safetensors")["rows.7"], halves[7])
    assert "300 tensors" in CliRunner().invoke(cli.app, ["show", str(saved)]).output


def test_a_refusal_in_a_long_buffer_names_its_row(tmp_path):
    rows = [{"at": (i, len if i == 1500 else 0)} for i in range(2000)]
    with pytest.raises(UnsupportedStateError, match="rows/1500/at/1 is a builtin"):
        shardkeep.save({"rows": rows}, tmp_path)
    rows[:] = [rows] * 10
    with pytest.raises(UnsupportedStateError, match="rows/0 is a list that contains itself"):
        shardkeep.save({"rows": rows}, tmp_path)


def test_bytes_beyond_what_a_format_holds_are_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(UnsupportedStateError, match=r"a/0 is 4,294,967,296 bytes.*uint8"):
        shardkeep.save({"a": [bytes(1 << 32)]}, tmp_path / "huge")  # Its pages are never touched.
    monkeypatch.setattr(pickle_stream, "_MAX_TEXT_BYTES", 150_000)
    shardkeep.save({"low": bytes(100_000), "high": [b"\xff" * 100_000]}, tmp_path / "saved")
    with pytest.raises(UnsupportedStateError, match=r"Cannot write high/0 .* 200,000"):
        shardkeep.export(tmp_path / "saved", tmp_path / "file.pt")
    assert not (tmp_path / "file.pt").exists()


def test_a_bytearray_that_changes_its_length_during_the_copy_is_an_error():
    data = bytearray(5000)
    encoded = buffer_list.encoded(buffer_list.large_bin(data))
    data.append(1)
    with pytest.raises(shardkeep.CheckpointError, match="changed its length"):
        encoded.read_into(memoryview(bytearray(5003)), 0)


def test_damage_in_streamed_bytes_is_found_and_spares_the_other_entries(tmp_path):
    saved = {"a": noise(5 * MIB), "b": noise(7 * MIB, 1)}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"a": b"", "b": b"older"})
        checkpointer.save(2, saved)
    (shard,) = tmp_path.glob("step-00000002*/*.shard")
    data = bytearray(shard.read_bytes())
    data[data.index(saved["b"][MIB : MIB + 64])] ^= 1
    shard.write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        shardkeep.export(tmp_path, tmp_path / "file.pt")
    state = {"b": None}
    with pytest.warns(CheckpointWarning, match="Fell back"):
        shardkeep.restore(tmp_path, state)
    with pytest.warns(CheckpointWarning, match="has been found damaged"):
        assert state == {"b": b"older"} and shardkeep.load(tmp_path, only="a") == saved["a"]


def grouped(count, rate):
    model = torch.nn.ParameterList(torch.nn.Parameter(torch.ones(1)) for _ in range(count))
    optimizer = torch.optim.SGD({"params": [p], "lr": rate(i)} for i, p in enumerate(model))
    return {"model": model, "optimizer": optimizer}


def scheduled(count):
    model = grouped(count, float)["model"]
    optimizers = [torch.optim.SGD([parameter]) for parameter in model]
    schedulers = [torch.optim.lr_scheduler.StepLR(it, 1) for it in optimizers]
    return {"model": model, "optimizers": optimizers, "schedulers": schedulers}


@pytest.mark.parametrize(
    "make", [lambda n: grouped(n, float), lambda n: grouped(n, lambda _: 0.1), scheduled]
)
def test_calls_grow_in_proportion_to_groups_optimizers_and_keys(make, tmp_path):
    def counts(size):
        state, saved = make(size), tmp_path / str(size)
        paths = [f"model/{i}" for i in range(size)]
        return np.array(
            [
                calls(lambda: shardkeep.save(state, saved)),
                calls(lambda: shardkeep.restore(saved, state)),
                calls(lambda: shardkeep.export(saved, tmp_path / "file.pt")),
                calls(lambda: shardkeep.load(saved, only=paths)),
            ]
        )

    assert max(counts(180) / counts(60)) < 3.3


def test_the_collector_is_paused_while_a_checkpoint_is_read(tmp_path):
    shardkeep.save({"a": torch.ones(1)}, tmp_path / "saved")
    seen = set()
    for source in (tmp_path / "saved", {"a": 1}):
        shardkeep.export(source, tmp_path / "a.pt", progress=lambda *_: seen.add(gc.isenabled()))
    assert seen == {False} and gc.isenabled()


A, B = (namedtuple(name, "x y") for name in "AB")
GRID = np.arange(4, dtype="i4").reshape(2, 2)


@pytest.mark.parametrize(
    "pair",
    [
        (A(1, 2), B(1, 2)),
        ({"x": 1, "y": 2}, {"y": 1, "x": 2}),
        (np.float32(1), np.int32(1)),
        (GRID[:], GRID.T),
        (GRID[:], GRID.view("f4")),
    ],
)
def test_rows_that_differ_only_in_class_keys_dtype_or_strides_stay_apart(tmp_path, pair):
    shardkeep.save({"rows": [*pair] * 150}, tmp_path / "saved")
    expected, live = list(map(repr, pair)) * 150, {"rows": [A(0, 0), B(0, 0)]}
    shardkeep.restore(tmp_path / "saved", live)
    assert list(map(repr, live["rows"])) == expected
