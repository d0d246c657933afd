"""Other tools' files as people have them, and what an export must keep or say."""

import argparse
import collections
import dataclasses
import datetime as dt
import pickle
import zipfile
import zoneinfo

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import shardkeep
from harness import needs
from shardkeep import CheckpointWarning, StateMismatchError, UnsupportedStateError, UsageError
from tests.parity.zoo import Config, mlp
from tests.released import format_1
from tests.support.same import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def values():
    fields = [("at", "<i4"), ("name", "U3"), ("point", "f4", (2,))]
    return format_1.values() | {
        "more": [slice(1, None), torch.sparse_coo],
        "zoned": dt.datetime(2026, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC")),
        "arrays": [np.ones(2, fields), np.array(["2026-01-02"], "M8[D]"), np.ones(2, ">f4")],
        "large": np.asfortranarray(np.arange(6000.0).reshape(60, 100)),
        "odd keys": {np.int64(3): 1, format_1.Phase.WARM: 2, dt.date(2026, 1, 2): {np.float32(4)}},
        "config": Config(rate=np.float64(0.1), weight=torch.ones(2)),
    }


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_torch_file_gives_all_that_our_own_format_holds(protocol, legacy, tmp_path):
    saved = {"values": values(), "generators": format_1.generators(1)}
    if protocol == 1:  # It cannot pickle these at all.
        del saved["values"]["more"][0], saved["values"]["others"][1]
    if legacy:  # Nor can this format a generator's tensor.
        del saved["generators"][0]
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": not legacy}
    torch.save(saved, tmp_path / "a.pt", **options)
    shardkeep.save(saved, tmp_path / "ours")
    assert_same(shardkeep.load(tmp_path / "a.pt"), shardkeep.load(tmp_path / "ours"))

    state = {"values": None, "generators": None, "classes": values()}
    with pytest.warns(CheckpointWarning, match="Missing.*classes"):
        shardkeep.restore(tmp_path / "a.pt", state, strict=False)
    assert_same(state["values"], saved["values"])
    assert [it.random() for it in state["generators"][-3:]] == [
        it.random() for it in saved["generators"][-3:]
    ]


@pytest.mark.slow
def test_configs_in_a_torch_file_are_read_as_dicts(tmp_path):
    plain = {"model": {"sizes": [1, 2]}, "rate": 0.1}
    attributes = needs.module("lightning.fabric.utilities.data").AttributeDict(plain)
    saved = [
        attributes,
        needs.module("omegaconf").OmegaConf.create(plain),
        argparse.Namespace(**plain),
    ]
    torch.save(saved, tmp_path / "a.pt")
    assert_same(shardkeep.load(tmp_path / "a.pt"), [plain] * 3)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_pickled_module_is_its_state_dict(legacy, tmp_path):
    def model():
        made = nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.MultiheadAttention(8, 2))
        made.register_buffer("cache", torch.ones(2), persistent=False)
        made.activation = torch.relu
        return made

    old, new = model(), model()
    torch.save(old, tmp_path / "a.pt", _use_new_zipfile_serialization=not legacy)
    assert_same(shardkeep.load(tmp_path / "a.pt"), old.state_dict())
    torch.save({"ema": nn.DataParallel(old), "epoch": 1}, tmp_path / "a.pt")
    shardkeep.restore(tmp_path / "a.pt", {"ema": new})
    assert_same(new.state_dict(), old.state_dict())


def test_a_file_of_python_2_is_read(tmp_path):
    """Its strings are bytes, its modules have other names, and a storage may be a window."""

    def text(data):
        return b"U" + bytes([len(data)]) + data

    rate = b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\n" + text(b"f8") + b"K\0K\1\x87R"
    rate += b"(K\3" + text(b"<") + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    rate += text(np.float64(0.1).tobytes()) + b"\x86R"
    storage = (
        b"(" + text(b"storage") + b"ctorch.cuda\nFloatStorage\n" + text(b"1") + text(b"cuda:0")
    )
    storage += b"\x8a\x01\x04" + text(b"2") + b"K\1K\3\x87tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\1K\2\x85K\1\x85tR"
    weights = b"ccollections\nOrderedDict\n]](" + text(b"w") + tensor + b"ea\x85R"
    top = text(b"rate") + rate + text(b"note") + text(b"caf\xe9") + text(b"model") + weights
    head = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    parts = [
        *(pickle.dumps(it, 2) for it in head),
        b"\x80\x02}(" + top + b"u.",
        pickle.dumps(["1"], 2),
    ]
    data = (4).to_bytes(8, "little") + np.arange(4, dtype="f4").tobytes()
    (tmp_path / "a.pt").write_bytes(b"".join(parts) + data)
    stock = torch.load(tmp_path / "a.pt", "cpu", weights_only=False, encoding="latin1")
    expected = stock | {"rate": float(stock["rate"]), "note": b"caf\xe9"}
    assert_same(shardkeep.load(tmp_path / "a.pt"), expected)


class Running:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@dataclasses.dataclass
class Trainer:
    epoch: int
    owner: object = None


def test_an_object_that_is_no_data_costs_only_its_entry_and_never_runs(tmp_path):
    loop = Trainer(3)
    loop.owner = Trainer(4, loop)
    notes = {"rate": 0.1, "hooks": [Running(tmp_path / "ran"), torch.relu], "loop": loop}
    torch.save({"model": (old := mlp()).state_dict(), "notes": notes}, path := tmp_path / "a.pt")
    with pytest.raises(UnsupportedStateError, match=r"notes/hooks/0 \(.*open\).*only=.*rename="):
        shardkeep.load(path)
    assert shardkeep.load(path, only="notes/loop/epoch") == 3
    dropped = dict.fromkeys(["notes/hooks", "notes/loop"])
    assert shardkeep.load(path, rename=dropped)["notes"] == {"rate": 0.1}
    state = {"model": mlp(), "notes": None}
    with pytest.raises(
        UnsupportedStateError, match=r"notes/hooks/0 .*Nothing was changed.*rename="
    ):
        shardkeep.restore(path, state)
    shardkeep.restore(path, state, rename=dropped)
    assert_same(state["model"].state_dict(), old.state_dict())
    assert not (tmp_path / "ran").exists()


def test_the_live_state_gives_back_what_dcp_has_lost(tmp_path):
    def state(number):
        tensors = {1: torch.full((2,), number), 2: torch.ones(1)}
        nested = collections.OrderedDict(a={}, b=[{"c": number}, {}], d={4: number})
        return {"tensors": tensors, "nested": nested, "nothing": {}, "module": nn.Tanh()}

    dcp.save(state(1), checkpoint_id=tmp_path, no_dist=True)
    shardkeep.restore(tmp_path, found := state(2))
    assert_same(found["tensors"], state(1)["tensors"])
    assert type(found["nested"]) is collections.OrderedDict
    assert dict(found["nested"]) == dict(state(1)["nested"])


def test_the_file_beside_lightnings_dcp_directory_is_read_too(tmp_path):
    dcp.save({"state_dict": mlp().state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    torch.save(
        rest := {"global_step": 7, "lr_schedulers": [{"last_epoch": 7}]}, tmp_path / "meta.pt"
    )
    assert shardkeep.load(tmp_path, only=list(rest)) == rest
    shardkeep.restore(tmp_path, state := {"global_step": 0, "state_dict": mlp()})
    assert state["global_step"] == 7


def test_the_file_beside_lightnings_dcp_directory_keeps_its_own_keys(tmp_path):
    dcp.save({"distributed": {1: 7}}, checkpoint_id=tmp_path, no_dist=True)
    torch.save({"exact": {"1": 7}}, tmp_path / "meta.pt")
    shardkeep.restore(tmp_path, state := {"distributed": {1: 0, 2: {}}, "exact": {1: 0, 2: {}}})
    assert state == {"distributed": {1: 7, 2: {}}, "exact": {"1": 7}}


def test_dcp_keys_get_their_live_types_in_a_container_that_rename_makes(tmp_path):
    dcp.save({"1": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
    state = {"outer": {1: torch.zeros(2), "empty": {}}}
    shardkeep.restore(tmp_path, state, rename={"": "outer/"})
    assert_same(state, {"outer": {1: torch.ones(2), "empty": {}}})


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("bare", [True, False])
@pytest.mark.parametrize(
    ("entry", "prefix"), [("state_dict", ""), ("state_dict", "net."), ("model", "net.")]
)
def test_when_no_key_matches_the_error_gives_the_option_that_fits(
    entry, prefix, bare, strict, tmp_path
):
    old, new = mlp(), mlp()
    torch.save({entry: old.state_dict(prefix=prefix), "epoch": 1}, tmp_path / "a.pt")
    state = new if bare else {"model": new, "epoch": 0}
    with pytest.raises(StateMismatchError, match=rf"such as {entry}/{prefix}0\.weight") as error:
        shardkeep.restore(tmp_path / "a.pt", state, strict=strict)
    rename = eval(str(error.value).split("rename=")[1].split("}")[0] + "}")
    if bare:
        shardkeep.restore(
            tmp_path / "a.pt", state, only=str(error.value).split('only="')[1].split('"')[0]
        )
    else:
        shardkeep.restore(tmp_path / "a.pt", state, rename=rename)
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_rewriting_a_torch_file_keeps_the_records_that_someone_added(method, tmp_path):
    torch.save({"weight": torch.ones(3)}, path := tmp_path / "a.pt")
    added = {"a/größen.npy": np.arange(9000).tobytes(), "a/empty": b"", "a/card.json": b"{}"}
    with zipfile.ZipFile(path, "a", method) as archive:
        for name, data in added.items():
            archive.writestr(name, data)
    for number in range(2):
        shardkeep.export(path, path, metadata={"n": number})
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None and len(set(archive.namelist())) == len(archive.namelist())
        assert {name: archive.read(name) for name in added} == added
    assert_same(torch.load(path), {"weight": torch.ones(3)})
    assert shardkeep.verify(path).metadata["n"] == 1


def test_an_export_does_not_replace_the_only_copy_of_objects_with_plain_data(tmp_path):
    torch.save({"args": argparse.Namespace(a=1)}, path := tmp_path / "a.pt")
    before = path.read_bytes()
    with pytest.raises(UsageError, match=r"argparse\.Namespace.*another name"):
        shardkeep.export(path, path, metadata={"a": 1})
    assert path.read_bytes() == before


def test_a_cast_names_what_it_destroys_and_keys_can_be_spared(tmp_path):
    state = {
        "weight": torch.randn(99, 99).T,
        "running_var": torch.tensor([1e5, 1, torch.inf]),
        "scale": torch.full((2,), 1e-9),
    }
    shardkeep.save({"model": state}, tmp_path)
    losses = r"in model/running_var \(1 too large\), model/scale \(2 of 2 become 0\)\."
    with pytest.warns(CheckpointWarning, match=losses):
        shardkeep.export(tmp_path, tmp_path / "a.pt", only="model", dtype=torch.float16)
    assert_same(torch.load(tmp_path / "a.pt"), {key: it.half() for key, it in state.items()})
    with pytest.raises(CheckpointWarning):  # As an error, it comes before the file does.
        shardkeep.export(tmp_path, tmp_path / "b.pt", dtype="fp16")
    assert not (tmp_path / "b.pt").exists()
    chosen = {"model/weight": torch.float16, "model/scale": "bfloat16"}
    shardkeep.export(tmp_path, tmp_path / "a.pt", only="model", dtype=chosen.get)
    expected = state | {"weight": state["weight"].half(), "scale": state["scale"].bfloat16()}
    assert_same(torch.load(tmp_path / "a.pt"), expected)


def test_a_name_with_no_suffix_says_what_was_written(tmp_path):
    with pytest.warns(CheckpointWarning, match='one torch file.*"my-model/"'):
        shardkeep.export({"weight": torch.ones(2)}, tmp_path / "my-model/")
    assert_same(torch.load(tmp_path / "my-model"), {"weight": torch.ones(2)})


def test_a_vast_transposed_tensor_is_exported_contiguous_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("shardkeep.formats.plain_tree._MAX_TRANSPOSED_BYTES", 100)
    monkeypatch.setattr("shardkeep.formats.slabs.SLAB_BYTES", 256)
    last = torch.randn(5, 3, 4, 7).to(memory_format=torch.channels_last)
    shardkeep.save(state := {"turned": torch.randn(9, 7).T, "last": last}, tmp_path)
    with pytest.warns(CheckpointWarning, match="too large to be streamed so: turned. They"):
        shardkeep.export(tmp_path, tmp_path / "a.pt")
    assert_same(found := torch.load(tmp_path / "a.pt"), state)
    assert found["turned"].is_contiguous() and found["last"].stride() == last.stride()
