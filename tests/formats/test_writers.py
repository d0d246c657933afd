"""Written files, as torch, zip tools and the safetensors library see them."""

import argparse
import errno
import io
import json
import shutil
import subprocess
import threading
import zipfile

import fsspec
import pytest
import torch

from harness import needs
from shardkeep import CheckpointWarning, StorageError, UnsupportedStateError
from shardkeep.common.placeholders import StoredTensor
from shardkeep.formats import hub_layout, slabs
from shardkeep.formats.safetensors.header import DTYPE_CODES, PACKED
from shardkeep.formats.torch_file import writer as torch_writer
from shardkeep.offline import sharded_folder
from shardkeep.shard_io.storage.paths import locate
from tests.formats.samples import (
    assert_same,
    fill,
    noise,
    placeholders,
    read,
    tensors,
    values,
    write,
)


def assert_valid_zip(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    if not shutil.which("unzip"):
        needs.missing("unzip")
    subprocess.run(["unzip", "-tq", path], check=True, capture_output=True)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 4096)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("given", [placeholders, dict])
def test_every_dtype_and_value_opens_with_weights_only(tmp_path, small_slabs, given, mmap):
    tree = tensors() | values() | {"long": noise("complex128", 7, 11, 13)}
    write(given(tree), tmp_path / "new/folder/model.pth.tar")
    path = tmp_path / "new/folder/model.pth.tar"
    loaded = torch.load(path, weights_only=True, mmap=mmap)
    assert_same(loaded, tree)
    assert loaded["long"].data_ptr() % 64 == 0
    assert_valid_zip(path)


def test_views_are_written_as_their_values(tmp_path, small_slabs):
    base = torch.randn(40, 50, dtype=torch.complex64)
    tree = [base.T, base[3:, ::2], base.conj(), base.conj().imag, base[0, 0].expand(70, 30)]
    write(tree, tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), tree)


def test_tied_tensors_are_stored_once(tmp_path):
    weight = torch.randn(100_000)
    for tree in (placeholders([weight, weight]), [weight, weight.detach()]):
        write(tree, tmp_path / "a.pt")
        first, second = torch.load(tmp_path / "a.pt")
        assert first.data_ptr() == second.data_ptr()
        assert (tmp_path / "a.pt").stat().st_size < 1.1 * weight.nbytes


def test_an_int_too_long_for_weights_only_becomes_text_with_a_warning(tmp_path):
    with pytest.warns(CheckpointWarning, match="hexadecimal"):
        write([-(3**5000)], tmp_path / "a.pt")
    assert int(torch.load(tmp_path / "a.pt")[0], 16) == -(3**5000)


def test_metadata_is_a_json_record(tmp_path):
    write({}, tmp_path / "a.pt", metadata={"é": [1, None]})
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert json.loads(archive.read("archive/metadata.json")) == {"é": [1, None]}


def test_more_records_than_a_plain_zip_counts(tmp_path):
    write([StoredTensor("uint8", (0,), None) for _ in range(66_000)], tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert len(archive.namelist()) == 66_003
    assert torch.PyTorchFileReader(str(tmp_path / "a.pt")).has_record("data/65999")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_torch_writer_pickles_what_torch_save_would(tmp_path):
    tagged = torch.ones(2)
    tagged.note = "kept"
    quantized = torch.quantize_per_tensor(torch.randn(9), 0.1, 3, torch.qint32)
    tree = {
        "args": argparse.Namespace(rate=torch.tensor(0.5)),
        "layer": torch.nn.Linear(2, 3),
        "odd": [tagged, quantized, torch.eye(3).to_sparse(), 3**5000],
    }
    torch_writer.write(tree, fill, locate(tmp_path / "a.ckpt"), metadata={})
    loaded = torch.load(tmp_path / "a.ckpt", weights_only=False)
    assert loaded["args"].rate == 0.5
    assert_same(loaded["layer"].weight, tree["layer"].weight)
    assert loaded["layer"].weight.requires_grad
    assert loaded["odd"][0].note == "kept"
    assert torch.equal(loaded["odd"][1], quantized)
    assert torch.equal(loaded["odd"][2].to_dense(), torch.eye(3))
    assert loaded["odd"][3] == 3**5000
    with pytest.raises(UnsupportedStateError, match="lock"):
        torch_writer.write([threading.Lock()], fill, locate(tmp_path / "b"), metadata={})


def test_safetensors_opens_with_its_own_library(tmp_path, small_slabs):
    library = needs.module("safetensors.torch")
    tree = tensors(set(DTYPE_CODES) - {PACKED})
    tree |= {"long": noise("float64", 999, 3), "packed": noise(PACKED, 3, 4)}
    path = tmp_path / "a.safetensors"
    write(placeholders(tree), path, metadata={"title": "x", "format": "mine", "step": 3})
    assert_same(library.load_file(path), tree)
    with library.safe_open(path, "pt") as file:
        assert file.metadata().items() >= {"title": "x", "format": "pt"}.items()


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"model": {"w": torch.ones(1)}, "step": 3}, "also step"),
        ({"a": {"b": torch.ones(1)}, "a.b": torch.ones(1)}, "two tensors named a.b"),
        ({"z": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        ({"__metadata__": torch.ones(1)}, "that name"),
    ],
)
def test_safetensors_refuses_what_it_cannot_hold(tmp_path, tree, message):
    with pytest.raises(UnsupportedStateError, match=message):
        write(tree, tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())


def test_safetensors_leaves_out_extra_state_with_a_warning(tmp_path):
    with pytest.warns(CheckpointWarning, match="fc._extra_state"):
        write({"fc.w": torch.ones(1), "fc._extra_state": None}, tmp_path / "a.safetensors")
    assert list(read(tmp_path / "a.safetensors")) == ["fc.w"]


def test_a_folder_exported_again_holds_only_the_new_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sharded_folder, "FILE_BYTES", 100)
    (tmp_path / "config.json").write_text("{}")
    for _ in range(3):
        tree = {name: torch.randn(20) for name in "abc"}
        write(tree, tmp_path)
        homes = json.loads((tmp_path / hub_layout.INDEX).read_text())["weight_map"]
        names = {path.name for path in tmp_path.iterdir()}
        assert names == {"config.json", hub_layout.INDEX, *homes.values()} and len(names) == 5
        assert_same(read(tmp_path), tree)


def test_a_folder_export_removes_the_single_file_that_would_hide_it(tmp_path):
    write({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    write({"w": torch.zeros(1)}, tmp_path)
    assert_same(read(tmp_path), {"w": torch.zeros(1)})


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", hub_layout.INDEX])
@pytest.mark.parametrize("remote", [False, True])
def test_a_failed_write_leaves_the_older_export_alone(request, tmp_path, monkeypatch, name, remote):
    monkeypatch.setattr(sharded_folder, "FILE_BYTES", 100)
    folder, options = request.getfixturevalue("bucket") if remote else (str(tmp_path), None)
    older = {"a": torch.randn(30), "b": torch.randn(30)}
    write(older, f"{folder}/{name}", options)
    before = locate(folder, options).list()

    def failing(reads):
        if any(read.handle == "b" and read.box.offset[0] > 20 << 20 for read in reads):
            raise StorageError(errno.EIO, "no more")

    tree = {"a": StoredTensor("uint8", (99,), "a"), "b": StoredTensor("uint8", (60 << 20,), "b")}
    with pytest.raises(StorageError, match="no more"):
        write(tree, f"{folder}/{name}", options, fill=failing)
    assert locate(folder, options).list() == before
    assert_same(read(f"{folder}/{name}", options), older)


def test_a_file_of_several_slabs_reaches_s3(bucket):
    url, options = bucket
    tree = {"w": torch.randn(3000, 3001), "step": 4}
    write(placeholders(tree), f"{url}/run[1]/a.pt", options)
    data = fsspec.filesystem("s3", **options).cat_file(f"{url}/run[1]/a.pt")
    assert_same(torch.load(io.BytesIO(data)), tree)
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None


@pytest.mark.parametrize("rows", [3072, 4100], ids=["3 GiB", "over 4 GiB"])
@pytest.mark.slow
def test_zip64_is_used_from_4_gib_and_not_before(tmp_path, rows):
    row, path = torch.arange(1 << 17), tmp_path / "large.pt"
    try:
        write({"large": row.expand(rows, -1), "after": torch.arange(5)}, path)
        loaded = torch.load(path, mmap=True)
        assert loaded["large"].shape == (rows, len(row))
        assert torch.equal(loaded["large"][[0, 2048, -1]], row.expand(3, -1))
        assert torch.equal(loaded["after"], torch.arange(5))
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
            assert any(info.extra for info in archive.infolist()) == (rows > 4096)
    finally:
        path.unlink(missing_ok=True)
