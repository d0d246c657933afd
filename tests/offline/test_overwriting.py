"""An export destroys nothing that the caller may want, unless `overwrite` is passed."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardkeep
from shardkeep import UsageError
from tests.formats.samples import assert_same

OLD = {"a": torch.tensor([1 / 3]), "b": torch.tensor([2 / 3])}
NEW = {"c": torch.ones(2)}


def write_stock_model(folder, form):
    if form == "single":
        save_file(OLD, folder / "model.safetensors", {"format": "pt"})
    elif form == "pickle":
        torch.save(OLD, folder / "pytorch_model.bin")
    else:
        homes = {key: f"model-0000{n}-of-00002.safetensors" for n, key in enumerate(OLD, 1)}
        for key, name in homes.items():
            save_file({key: OLD[key]}, folder / name, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def assert_refused(folder, message, source, destination, **options):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(UsageError, match=f"{message}.*overwrite=True"):
        shardkeep.export(source, destination, **options)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["", "model.safetensors"])
@pytest.mark.parametrize("form", ["single", "sharded", "pickle"])
def test_another_tools_model_is_replaced_only_with_overwrite(tmp_path, form, name):
    write_stock_model(tmp_path, form)
    assert_refused(tmp_path, "did not write", NEW, tmp_path / name)
    shardkeep.export(NEW, tmp_path / name, overwrite=True)
    assert_same(shardkeep.load(tmp_path), NEW)


@pytest.mark.parametrize("storage", ["file", "memory"])
@pytest.mark.parametrize("name", ["", "model.safetensors", "a.safetensors", "pytorch_model.bin"])
def test_a_program_exports_to_one_path_again_and_again(tmp_path, storage, name):
    for state in (OLD, NEW, OLD):
        shardkeep.export(state, f"{storage}://{tmp_path}/{name}")
        assert_same(shardkeep.load(f"{storage}://{tmp_path}/{name}"), state)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", ""])
@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({"only": ["a"]}, {"a": OLD["a"]}),
        ({"rename": {"a": None}}, {"b": OLD["b"]}),
        ({"dtype": "bf16"}, {key: it.bfloat16() for key, it in OLD.items()}),
    ],
)
def test_a_lossy_export_replaces_its_source_only_with_overwrite(tmp_path, name, options, result):
    shardkeep.export(OLD, path := tmp_path / name)
    assert_refused(tmp_path, "its source", path, path, **options)
    shardkeep.export(path, path, overwrite=True, **options)
    assert_same(shardkeep.load(path), result)


def test_the_source_is_known_under_another_name(tmp_path):
    shardkeep.export(OLD, file := tmp_path / "model.safetensors")
    (tmp_path / "link.safetensors").symlink_to(file)
    for destination in (tmp_path, tmp_path / "link.safetensors"):
        assert_refused(tmp_path, "its source", file, destination, only=["a"])


@pytest.mark.parametrize("form", ["single", "sharded"])
def test_metadata_is_added_to_another_tools_model_in_place(tmp_path, form):
    write_stock_model(tmp_path, form)
    shardkeep.export(tmp_path, tmp_path, metadata={"license": "MIT"})
    assert_same(shardkeep.load(tmp_path), OLD)


def test_one_file_of_a_model_and_the_whole_do_not_replace_each_other(tmp_path):
    write_stock_model(tmp_path, "sharded")
    part = tmp_path / "model-00001-of-00002.safetensors"
    assert_refused(tmp_path, "one of the files", tmp_path, part)
    assert_refused(tmp_path, "did not write", part, tmp_path)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", ""])
def test_a_read_only_file_is_replaced_only_with_overwrite(tmp_path, name):
    shardkeep.export(OLD, tmp_path / name)
    min(tmp_path.iterdir()).chmod(0o444)
    assert_refused(tmp_path, "read-only", NEW, tmp_path / name)
    shardkeep.export(NEW, tmp_path / name, overwrite=True)
    assert_same(shardkeep.load(tmp_path / name), NEW)


def test_metadata_that_another_tool_adds_to_an_export_is_read(tmp_path):
    notes = {"shardkeep": '{"metadata": {}, "ties": {}}', "author": "them"}
    save_file(OLD, tmp_path / "a.safetensors", notes)
    shardkeep.export(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert_same(load_file(tmp_path / "b.safetensors"), OLD)
    assert b'"author":"them"' in (tmp_path / "b.safetensors").read_bytes()
