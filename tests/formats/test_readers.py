"""Files that torch, safetensors and DCP wrote, whole and damaged."""

import argparse
import json
import os
import pickle
import random
import zipfile
from collections import Counter

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat

import shardkeep
from harness import needs
from shardkeep import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    UnsupportedStateError,
)
from shardkeep.common.schema import Box, ReadItem
from shardkeep.formats.opening import open_foreign
from shardkeep.formats.safetensors.header import DTYPE_CODES, PACKED
from shardkeep.formats.unpickling.allow_list import STORAGE_CLASSES
from shardkeep.shard_io.storage.paths import locate
from tests.formats.samples import (
    assert_same,
    bits,
    flip,
    noise,
    opened,
    read,
    tensors,
    values,
    write,
)
from tests.support import reads, sweeps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_legacy(tree, path):
    torch.save(tree, path, _use_new_zipfile_serialization=False)


def save_safetensors(tree, path):
    needs.module("safetensors.torch").save_file(tree, path)


def save_dcp(tree, path):
    dcp.save(tree, checkpoint_id=path)


def data_file(path):
    return next(path.glob("*.distcp")) if path.is_dir() else path


every_format = pytest.mark.parametrize(
    "save", [torch.save, save_legacy, save_safetensors, save_dcp]
)


@pytest.mark.parametrize("save", [torch.save, save_legacy, write])
def test_a_torch_file_reads_back_exactly(tmp_path, save):
    base = torch.randn(6, 8)
    tree = values() | (tensors(STORAGE_CLASSES) if save is save_legacy else tensors())
    tree["views"] = [base, base.detach(), base.T, base[2:, 1::3], base[1, 1].expand(4, 4)]
    save(tree, tmp_path / "misnamed.json")
    loaded = read(tmp_path / "misnamed.json")
    assert_same(loaded, tree)
    assert loaded["views"][0] is loaded["views"][1]


def test_safetensors_reads_back_exactly_with_its_metadata(tmp_path):
    tree = tensors(set(DTYPE_CODES) - {PACKED})
    tree["packed"] = noise(PACKED, 3, 4)
    needs.module("safetensors.torch").save_file(tree, tmp_path / "a.pt", {"by": "me"})
    assert_same(read(tmp_path / "a.pt"), tree)
    with opened(tmp_path / "a.pt") as foreign:
        assert (foreign.format, foreign.checkpoint.metadata) == ("safetensors", {"by": "me"})


def test_exported_safetensors_keeps_ties_and_typed_metadata(tmp_path):
    weight = torch.randn(3)
    write({"a": weight, "b": weight}, tmp_path, metadata={"step": 3})
    loaded = read(tmp_path)
    assert loaded["a"] is loaded["b"]
    with opened(tmp_path) as foreign:
        assert foreign.checkpoint.metadata == {"step": 3}


def test_ties_in_a_copied_header_never_replace_a_tensor_of_the_file(tmp_path):
    weight, path = torch.randn(3), tmp_path / "a.safetensors"
    write({"a": weight, "b": weight}, path)
    with needs.module("safetensors").safe_open(path, "pt") as file:
        notes = file.metadata()
    for edited in ({"a": weight, "b": weight + 1}, {"renamed": weight}):
        needs.module("safetensors.torch").save_file(edited, path, notes)
        assert_same(read(path), edited)


def test_a_sharded_folder_of_torch_files_reads_as_one(tmp_path):
    tree = {"a": torch.randn(3), "b": torch.randn(4)}
    for key in tree:
        torch.save({key: tree[key]}, tmp_path / f"{key}.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}}))
    assert_same(read(tmp_path), tree)
    (tmp_path / "b.bin").unlink()
    with pytest.raises(CorruptCheckpointError, match=r"b\.bin is missing"):
        read(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": "../a.bin"}}))
    with pytest.raises(CorruptCheckpointError, match="outside its folder"):
        read(tmp_path)


def test_a_dcp_directory_reads_back_nested(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    tree = {
        "model": {"fc.weight": torch.randn(4, 3).T, "none": torch.ones(0, 2)},
        "optimizer": optimizer.state_dict(),
        "list": [{"pair": (1, torch.ones(2))}, {}, torch.tensor(3)],
    }
    save_dcp(tree, tmp_path)
    assert_same(read(tmp_path), tree)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(CorruptCheckpointError, match="did not finish"):
        read(tmp_path)


def test_a_compressed_torch_file_is_refused_with_a_remedy_that_works(tmp_path):
    tree, path = {"w": torch.randn(500)}, tmp_path / "packed.pt"
    torch.save(tree, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as plain,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    refusal = r"packed\.pt has been compressed.*torch\.load"
    with pytest.raises(UnsupportedStateError, match=refusal):
        read(path)
    with opened(path) as foreign, pytest.raises(UnsupportedStateError, match=refusal):
        foreign.verify(None)
    torch.save(torch.load(path), path)
    assert_same(read(path), tree)


class Unchanged(StreamTransformExtension):
    """Leaves the bytes readable, so that only the extension's mention can cause a refusal."""

    registry_name = staticmethod(lambda: "stream.unchanged")
    from_descriptor = staticmethod(lambda version: Unchanged())

    def get_descriptor(self):
        return "stream.unchanged/1"

    def transform_to(self, output):
        return output

    transform_from = transform_to


@pytest.mark.parametrize(
    "layout",
    [{"_extensions": [Unchanged()]}, {"serialization_format": SerializationFormat.SAFETENSORS}],
    ids=["extension", "safetensors"],
)
@pytest.mark.parametrize("others", [{}, {"step": 3}], ids=["tensors", "values"])
def test_a_dcp_layout_that_cannot_be_read_is_refused_not_called_damaged(tmp_path, layout, others):
    needs.module("safetensors")
    tree = {"w": torch.randn(50), "b": torch.randn(3)} | others
    dcp.save(tree, storage_writer=dcp.FileSystemWriter(tmp_path, **layout))
    with pytest.raises(UnsupportedStateError, match="save it with the default writer"):
        read(tmp_path)


@every_format
def test_a_file_that_is_replaced_between_reads_is_an_error_not_a_mixture(tmp_path, save):
    for name, value in (("a", 1.0), ("b", 2.0)):
        save({"w": torch.full((10_000,), value)}, tmp_path / name)
    os.utime(data_file(tmp_path / "a"), (1e9, 1e9))
    half = torch.empty(5000)
    with opened(tmp_path / "a") as foreign:
        foreign.fill([ReadItem(foreign.handle(1, 0), Box((0,), (5000,)), half)])
        os.replace(data_file(tmp_path / "b"), data_file(tmp_path / "a"))
        with pytest.raises(CorruptCheckpointError, match="while being read"):
            foreign.fill([ReadItem(foreign.handle(1, 0), Box((5000,), (5000,)), half)])
        with pytest.raises(CorruptCheckpointError, match="while being read"):
            foreign.verify(None)


@every_format
def test_a_box_is_read_without_the_rest(tmp_path, monkeypatch, save):
    weight = torch.randn(2000, 1000)
    save({"w": weight}, tmp_path / "a")
    sizes = reads.counted(monkeypatch)
    target = torch.empty(7, 100, dtype=torch.float64).T
    with opened(tmp_path / "a") as foreign:
        foreign.fill([ReadItem(foreign.handle(1, 0), Box((900, 5), (100, 7)), target)])
    assert torch.equal(target, weight[900:1000, 5:12].double())
    assert sum(sizes) < weight.nbytes / 10


@every_format
def test_every_format_reads_from_s3(tmp_path, bucket, save):
    url, options = bucket
    tree = {"w": torch.randn(1500, 1000), "b": torch.randn(3)}
    save(tree, tmp_path / "a")
    fsspec.filesystem("s3", **options).put(str(tmp_path / "a"), f"{url}/a", recursive=True)
    assert_same(read(f"{url}/a", options), tree)
    assert open_foreign(locate(f"{url}/b", options)) is None


@every_format
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.999])
def test_truncation_is_called_truncation(tmp_path, save, kept):
    save({"w": torch.randn(5000)}, tmp_path / "a")
    file = data_file(tmp_path / "a")
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(CorruptCheckpointError, match="is truncated"):
        read(tmp_path / "a")


@pytest.mark.parametrize("save", [torch.save, save_dcp, write])
@pytest.mark.parametrize("count", [16, 3_000_001])
def test_a_flipped_bit_is_found_and_its_tensor_named(tmp_path, save, count):
    tree = {"model": {"good": torch.randn(99), "bad": torch.randn(count)}}
    save(tree, tmp_path / "a")
    with opened(tmp_path / "a") as foreign:
        assert foreign.verify(None)
    flip(data_file(tmp_path / "a"), bits(tree["model"]["bad"][-16:]).numpy().tobytes())
    with pytest.raises(CorruptCheckpointError, match=r"CRC is wrong for model/bad\."):
        read(tmp_path / "a")
    with opened(tmp_path / "a") as foreign, pytest.raises(CorruptCheckpointError, match="bad"):
        foreign.verify(None)


def test_a_file_saved_without_crcs_is_not_called_damaged(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save([torch.ones(3)], tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    with opened(tmp_path / "a.pt") as foreign:
        assert not foreign.verify(None)


def test_verify_warns_of_the_zip64_form_that_old_torch_refuses(tmp_path):
    torch.save([torch.ones(3)], tmp_path / "small.pt")
    with (
        zipfile.ZipFile(tmp_path / "small.pt") as small,
        open(tmp_path / "big.pt", "wb") as file,
        zipfile.ZipFile(file, "w") as big,
    ):
        for name in small.namelist():
            big.writestr(name, small.read(name))
        big.start_dir = file.seek(3 << 30)  # A hole, where a large tensor would be.
        big.writestr("small/notes.json", '{"by": "hand"}')
    with opened(tmp_path / "big.pt") as foreign, pytest.warns(CheckpointWarning, match="ZIP64"):
        foreign.verify(None)
    assert foreign.checkpoint.metadata == {"notes.json": {"by": "hand"}}


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_dcp])
def test_a_pickle_never_runs_and_the_rest_stays_readable(tmp_path, save):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"w": torch.ones(2), "call": Call(), "args": argparse.Namespace(a=len)}, tmp_path / "a")
    assert_same(shardkeep.load(tmp_path / "a", only="w"), torch.ones(2))
    with pytest.raises(UnsupportedStateError, match=r"mkdir\).*args/a \(builtins\.len"):
        read(tmp_path / "a")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_cannot_change_an_allowed_class(tmp_path):
    state = pickle.dumps((None, {"changed": 1}), 2)[2:-1]
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02ccollections\nCounter\n" + state + b"b.")
    with pytest.raises(CorruptCheckpointError):
        read(tmp_path / "a.pt")
    assert not hasattr(Counter, "changed")


@every_format
@pytest.mark.parametrize("rounds", [50, sweeps.slow(300)])
def test_random_damage_gives_only_checkpoint_errors(tmp_path, save, rounds):
    save({"w": torch.ones(3, 2), "b": torch.arange(2)}, tmp_path / "a")
    files = sorted((tmp_path / "a").iterdir()) if save is save_dcp else [tmp_path / "a"]
    chance = random.Random(0)
    for _ in range(rounds):
        file = chance.choice(files)
        good = file.read_bytes()
        at = chance.randrange(len(good))
        file.write_bytes(good[:at] + chance.randbytes(1) + good[at + 1 :])
        try:
            with opened(tmp_path / "a") as foreign:
                foreign.verify(None)
            read(tmp_path / "a")
        except CheckpointError:
            pass
        file.write_bytes(good)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"architectures": ["GPT2LMHeadModel"]}', "not a torch file"),
    ],
)
def test_a_file_of_no_known_format_says_so(tmp_path, content, message):
    (tmp_path / "a.pt").write_bytes(content)
    with pytest.raises(CorruptCheckpointError, match=message):
        read(tmp_path / "a.pt")
    assert open_foreign(locate(tmp_path)) is None
