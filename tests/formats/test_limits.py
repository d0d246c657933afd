"""Small files that ask for far too much are refused by name, and real ones are still read."""

import dataclasses
import json
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict

import pytest
import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

import shardkeep
from shardkeep import CheckpointWarning, CorruptCheckpointError, UnsupportedStateError
from shardkeep.formats import limits
from shardkeep.formats.unpickling import unpickler
from tests.formats import capped
from tests.formats.crafted import (
    dcp_files,
    legacy,
    pickled,
    put,
    safetensors,
    saved,
    torch_zip,
    unzipped,
    zipped,
)
from tests.formats.samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DEFLATED = zipfile.ZIP_DEFLATED
DEEP = b")" + b"\x85" * 300_000
WIDE = b")" + b"2\x86" * 60  # Each tuple holds the one before it twice.
ONE_HASH = b"".join(pickled(n * (2**61 - 1)) for n in range(1, 20_000))
MEGABYTE = "x" * 2**20
STATE = {"w": torch.ones(2), "x": 1}


def doubled(times, value=0):
    for _ in range(times):
        value = [value, value]
    return value


def nested(levels, value=0):
    for _ in range(levels):
        value = [value]
    return value


def repeated_call(name, argument, times=5000):
    """Calls a function many times on one shared argument."""
    shared = b"c" + name + b"\nq\xf0" + pickled((argument,)) + b"q\xf1"
    return torch_zip(shared + b"(" + b"h\xf0h\xf1R" * times + b"l")


def with_json(text, method=zipfile.ZIP_STORED, count=1):
    return torch_zip(b"}", method, {f"{n}.json": text for n in range(count)})


def declaring(code, width):
    return torch_zip(code + (800 << 20).to_bytes(width, "little"))


FILES = {
    "deep key": (limits.DEPTH, lambda: torch_zip(b"}" + DEEP + b"Ns")),
    "deep key in a batch": (limits.DEPTH, lambda: torch_zip(b"}(" + DEEP + b"Nu")),
    "deep key in a new dict": (limits.DEPTH, lambda: legacy(b"(" + DEEP + b"Nd")),
    "deep member": (limits.DEPTH, lambda: torch_zip(b"\x8f(" + DEEP + b"\x90")),
    "deep frozenset": (limits.DEPTH, lambda: torch_zip(b"(" + DEEP + b"\x91")),
    "deep set()": (limits.DEPTH, lambda: torch_zip(b"cbuiltins\nset\n" + DEEP + b"R")),
    "deep set by INST": (limits.DEPTH, lambda: torch_zip(b"(" + DEEP + b"ibuiltins\nset\n")),
    "deep OrderedDict()": (
        limits.DEPTH,
        lambda: torch_zip(b"ccollections\nOrderedDict\n" + DEEP + b"N\x86\x85\x85R"),
    ),
    "deep value": (limits.DEPTH, lambda: torch_zip(DEEP)),
    "deep by sharing": (limits.DEPTH, lambda: saved([x := nested(60), nested(60, x)])),
    "inside itself": (limits.DEPTH, lambda: torch_zip(b"]2a")),
    "deep .metadata": (limits.DEPTH, lambda: {".metadata": b"}" + DEEP + b"Ns."}),
    "deep JSON": (limits.DEPTH, lambda: with_json(b"[" * 100_000)),
    "deep UTF-16": (limits.DEPTH, lambda: with_json(('["\u2200",' + "[" * 9999).encode("utf-16"))),
    "deep header": (limits.DEPTH, lambda: safetensors(b'{"a\\"":' + b"[" * 100_000)),
    "deep notes": (
        limits.DEPTH,
        lambda: safetensors(json.dumps({"__metadata__": {"shardkeep": "[" * 9999}}).encode()),
    ),
    "deep index": (limits.DEPTH, lambda: b'{"weight_map":' + b"[" * 100_000),
    "doubled lists": (limits.VALUES, lambda: saved({"x": doubled(40)})),
    "doubled tuples": (limits.VALUES, lambda: legacy(WIDE)),
    "doubled _metadata": (
        limits.VALUES,
        lambda: torch_zip(
            pickled(OrderedDict()) + pickled({"_metadata": {"": doubled(40)}}) + b"b"
        ),
    ),
    "shared crowded dict": (
        limits.VALUES,
        lambda: saved([{n * (2**61 - 1): 0 for n in range(1000)}] * 200),
    ),
    "doubled key": (limits.KEY_VALUES, lambda: torch_zip(b"}" + WIDE + b"Ns")),
    "long int key": (limits.KEY_BITS, lambda: saved({1 << 20_000: 0})),
    "shared string": (limits.TEXT, lambda: saved([MEGABYTE] * 5000)),
    "shared int": (limits.TEXT, lambda: torch_zip(b"(" + pickled(1 << 2**23) + b"2" * 999 + b"l")),
    "long paths": (limits.TEXT, lambda: saved({MEGABYTE: dict.fromkeys(range(5000))})),
    "copied bytes": (limits.TEXT, lambda: repeated_call(b"builtins\nbytearray", MEGABYTE)),
    "copied names": (
        limits.TEXT,
        lambda: torch_zip(pickled(MEGABYTE) + b"22\x93" + b"h\x002\x93" * 5000),
    ),
    "indented JSON": (limits.TEXT, lambda: with_json(b"[" * 99 + b"0," * 10**6, DEFLATED)),
    "declared bytearray": (limits.TEXT, lambda: declaring(pickle.BYTEARRAY8, 8)),
    "declared bytes": (limits.TEXT, lambda: declaring(pickle.BINBYTES, 4)),
    "declared long bytes": (limits.TEXT, lambda: declaring(pickle.BINBYTES8, 8)),
    "declared str": (limits.TEXT, lambda: declaring(pickle.BINUNICODE, 4)),
    "declared long str": (limits.TEXT, lambda: declaring(pickle.BINUNICODE8, 8)),
    "declared old str": (limits.TEXT, lambda: declaring(pickle.BINSTRING, 4)),
    "declared int": (limits.TEXT, lambda: declaring(pickle.LONG4, 4)),
    "declared frame": (limits.TEXT, lambda: legacy(pickle.FRAME + struct.pack("<Q", 1 << 40))),
    "declared memo": (limits.STEPS, lambda: torch_zip(b"Nr\xff\xff\xff\x7f")),
    "one hash": (limits.STEPS, lambda: torch_zip(b"\x8f(" + ONE_HASH + b"\x90")),
    "copied sets": (limits.STEPS, lambda: repeated_call(b"builtins\nset", list(range(50_000)))),
    "copied arguments": (
        limits.STEPS,
        lambda: torch_zip(
            b"ctorch._utils\n_rebuild_parameter\nq\0(" + b"N" * 10**5 + b"tq\1" + b"h\0h\1R" * 999
        ),
    ),
    "empty sets": (limits.STEPS, lambda: torch_zip(b"\x8f" * 6_000_000)),
    "inflated lists": (limits.STEPS, lambda: torch_zip(b"]N" * 10**6, DEFLATED)),
    "digits": (limits.DIGITS, lambda: torch_zip(b"L" + b"9" * 10**6 + b"\n")),
    "JSON digits": (limits.DIGITS, lambda: with_json(b"9" * 10**6)),
    "expanded": (limits.TENSOR_BYTES, lambda: saved(torch.ones(1).expand(2**40))),
    "overlapping views": (
        limits.TENSOR_BYTES,
        lambda: saved([x[n:] for x in [torch.ones(2**18)] for n in range(2000)]),
    ),
    "scattered view": (
        limits.READS,
        lambda: saved(torch.ones(2**22).as_strided((2,) * 26, (150_000,) * 26)),
    ),
    "dimensions": (limits.DIMENSIONS, lambda: saved(torch.ones((1,) * 65))),
    "vast and empty": (
        limits.ELEMENTS,
        lambda: safetensors(
            json.dumps(
                {"x": {"dtype": "U8", "shape": [0, 2**61, 2**61], "data_offsets": [0, 0]}}
            ).encode()
        ),
    ),
    "inflated pickle": (limits.INFLATED, lambda: torch_zip(bytes(65 << 20), DEFLATED)),
    "inflated together": (limits.INFLATED, lambda: with_json(b"x" * 2**23, DEFLATED, 9)),
    "long JSON record": (limits.JSON_BYTES, lambda: with_json(b" " * (49 << 20), DEFLATED)),
    "long header": (limits.JSON_BYTES, lambda: safetensors(b"{}".ljust(60_000_000))),
    "long index": (limits.JSON_BYTES, lambda: b'{"weight_map": {}}'.ljust(60_000_000)),
    "dense header": (limits.JSON_VALUES, lambda: safetensors(b'{"a":[' + b"[]," * 15_000_000)),
    "dense together": (limits.JSON_VALUES, lambda: with_json(b"," * 4_000_000, DEFLATED, 2)),
}


def assert_refused(outcome, limit):
    kind, message = outcome
    assert kind is UnsupportedStateError, message
    assert limit.what in message and limit.remedy in message


@pytest.mark.parametrize("case", FILES)
def test_a_file_past_a_limit_is_refused_with_its_name(child, tmp_path, case):
    limit, make = FILES[case]
    assert_refused(child.run(capped.outcome, "load", put(make(), tmp_path / "a")), limit)


@pytest.mark.parametrize("call", capped.CALLS)
@pytest.mark.parametrize("case", ["deep key", "doubled lists", "declared bytearray", "expanded"])
def test_every_call_refuses_alike(child, tmp_path, call, case):
    limit, make = FILES[case]
    assert_refused(child.run(capped.outcome, call, put(make(), tmp_path / "a")), limit)


def set_tensor(size, chunks):
    def change(metadata):
        tensor = metadata.state_dict_metadata["w"]
        tensor.size = size
        tensor.chunks = [ChunkStorageMetadata(*chunk) for chunk in chunks]

    return change


def share_chunks(metadata):
    tensor = metadata.state_dict_metadata["w"]
    metadata.state_dict_metadata = dict.fromkeys(["w", *map(str, range(999))], tensor)
    empty = (0,) * 64
    tensor.size, tensor.chunks = empty, [ChunkStorageMetadata(empty, empty)] * 20_000


def pad_lists(metadata):
    metadata.planner_data["w"] = ("w", *[4000] * 99)
    tensor = dataclasses.replace(metadata.state_dict_metadata["w"], size=(0,), chunks=[])
    for name in map(str, range(999)):
        metadata.state_dict_metadata[name] = tensor
        metadata.planner_data[name] = (name, *[4000] * 99)


DIRECTORIES = {
    "doubled item": (limits.VALUES, {"x": (doubled(40),)}, None),
    "items together": (limits.VALUES, {str(n): (doubled(16),) for n in range(9)}, None),
    "padded lists": (limits.VALUES, STATE, pad_lists),
    "long path": (limits.DEPTH, STATE, lambda m: m.planner_data.update(w=("a",) * 5000)),
    "vast tensor": (limits.TENSOR_BYTES, STATE, set_tensor((2**40,), [((0,), (2**40,))])),
    "shared chunks": (limits.STEPS, STATE, share_chunks),
    "many cuts": (limits.CUTS, STATE, set_tensor((2,) * 9, [((0,) * 9, (1,) * 9)])),
    "many corners": (
        limits.STEPS,
        STATE,
        set_tensor(
            (5,) * 8, [(tuple(at), (1,) * 8) for at in torch.ones((3,) * 8).nonzero().tolist()]
        ),
    ),
}


@pytest.mark.parametrize("case", DIRECTORIES)
def test_a_dcp_directory_past_a_limit_is_refused_with_its_name(child, tmp_path, case):
    limit, state, change = DIRECTORIES[case]
    path = put(dcp_files(tmp_path / "a", state, change), tmp_path / "a")
    assert_refused(child.run(capped.outcome, "load", path), limit)


@pytest.mark.parametrize("name", ["ZIP_RECORDS", "ZIP_DIRECTORY"])
def test_a_large_zip_directory_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, name, getattr(limits, name)._replace(base=100))
    with pytest.raises(UnsupportedStateError, match=getattr(limits, name).what):
        shardkeep.load(put(saved([torch.ones(1) for _ in range(100)]), tmp_path / "a"))


def resized(data, name, field, size):
    """The zip with another compressed (20) or full (24) size for a record in its directory."""
    at = data.rindex(name) - 46 + field
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


def storage(dtype=b"ctorch\nFloatStorage\n", key=b"K\0"):
    return b"(N" + dtype + key + b"NK\1tQ"


DAMAGED = {
    "storage key": lambda: torch_zip(storage(key=WIDE)),
    "storage dtype": lambda: torch_zip(storage(dtype=DEEP)),
    "tensor dtype": lambda: torch_zip(
        b"ctorch._utils\n_rebuild_tensor_v3\n(" + storage() + b"K\0))NN" + WIDE + b"tR"
    ),
    "list of storages": lambda: legacy(b"}", DEEP),
    "rebuilt in a chain": lambda: torch_zip(
        b"ctorch._tensor\n_rebuild_from_type_v2\nq\0ctorch\nTensor\nq\1h\0"
        + b"(h\0h\1" * 5000
        + b")"
        + b"Nt" * 5000
        + b"R"
    ),
    "shard without names": lambda: {
        "pytorch_model.bin.index.json": b'{"weight_map": {"w": "a.bin"}}',
        "a.bin": saved({"w": 0, 2**61 - 1: 0}),
    },
    "counted bytearray": lambda: repeated_call(b"builtins\nbytearray", 800 << 20),
    "short bytearray": lambda: torch_zip(pickle.BYTEARRAY8 + struct.pack("<Q", 100 << 20)),
    "understated size": lambda: resized(with_json(b"1" + b" " * 999, DEFLATED), b"a/0.json", 24, 1),
    "overlapping records": lambda: resized(
        resized(with_json(b"", count=2), b"a/0.json", 20, 9), b"a/0.json", 24, 9
    ),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_what_no_tool_writes_is_damage_and_is_never_hashed_or_printed(child, tmp_path, case):
    kind, message = child.run(capped.outcome, "load", put(DAMAGED[case](), tmp_path / "a"))
    assert kind is CorruptCheckpointError, message


def test_dcp_names_must_be_strings(child, tmp_path):
    files = dcp_files(tmp_path / "a", STATE, lambda m: m.planner_data.update(w=("deep",)))
    files[".metadata"] = files[".metadata"].replace(b"X\4\0\0\0deep", DEEP)
    kind, message = child.run(capped.outcome, "load", put(files, tmp_path / "a"))
    assert kind is CorruptCheckpointError and "not a string" in message


def test_dcp_items_may_not_overlap(tmp_path):
    def change(metadata):
        first, second = metadata.storage_data
        metadata.storage_data[second] = metadata.storage_data[first]

    with pytest.raises(CorruptCheckpointError, match="overlap"):
        shardkeep.load(put(dcp_files(tmp_path, {"a": 1, "b": 2}, change), tmp_path))


def test_a_lack_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    def fail(self):
        raise MemoryError

    monkeypatch.setattr(unpickler.Unpickler, "load", fail)
    with pytest.raises(MemoryError):
        shardkeep.load(put(saved(STATE), tmp_path / "a"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_real_sharing_and_views_read_as_stock_reads_them(tmp_path, protocol):
    flat, config = torch.randn(2**21), {f"option{n}": n for n in range(20)}
    state = {
        "position_ids": torch.arange(512).expand(64, -1),
        "views": [*flat.split(2**14), *flat.view(-1, 8).T, flat[:9999].unfold(0, 64, 1)],
        "records": [(n, config, "prompt" * 100) for n in range(500)],
        "table": Counter({(a, b, 0.5): a for a in range(-9, 9) for b in range(-9, 9)}),
        "deep": nested(99),
        "large": [bytearray(5000), bytes(70_000), -(1 << 2000), {1 << 70: 1}],
    }
    path = put(saved(state, pickle_protocol=protocol), tmp_path / "a")
    assert_same(shardkeep.load(path), torch.load(path, weights_only=False))


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_long_int_is_restored_exactly_and_loaded_as_from_our_own_format(tmp_path, protocol):
    number = -(1 << 20_000)
    path = put(saved({"x": number}, pickle_protocol=protocol), tmp_path / "a")
    shardkeep.restore(path, state := {"x": 0})
    assert state["x"] == number
    with pytest.warns(CheckpointWarning, match="hexadecimal"):
        assert int(shardkeep.load(path)["x"], 16) == number


def test_limits_grow_with_what_a_file_holds(tmp_path, monkeypatch):
    for name in ("VALUES", "TEXT", "STEPS", "TENSOR_BYTES"):
        monkeypatch.setattr(limits, name, getattr(limits, name)._replace(base=2000))
    state = {
        "replay": [(n, [0.5] * 4, {"done": False}, bytes([n % 256]) * 99) for n in range(2000)],
        "model": {f"layers.{n}.weight": torch.randn(9, 9) for n in range(100)},
    }
    assert_same(shardkeep.load(put(saved(state), tmp_path / "a")), state)
    dcp_files(tmp_path / "b", state["model"])
    assert_same(shardkeep.load(tmp_path / "b"), state["model"])


@pytest.mark.parametrize("method", [DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compressed_values_and_json_are_read(tmp_path, method):
    notes = {"brackets": '\\"[' * 500, "deep": nested(99)}
    records = unzipped(saved({"step": 3})) | {"archive/metadata.json": json.dumps(notes)}
    path = put(zipped(records, method), tmp_path / "a")
    assert (shardkeep.load(path), shardkeep.verify(path).metadata) == ({"step": 3}, notes)


def test_an_export_warns_of_a_header_that_only_safetensors_would_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_BYTES", limits.JSON_BYTES._replace(base=10))
    with pytest.warns(CheckpointWarning, match="own limit"):
        shardkeep.export({"w": torch.ones(1)}, tmp_path / "a.safetensors")
