"""Paths as people type them."""

import os
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import shardkeep
from harness import clouds, loopback
from shardkeep.shard_io.storage.paths import locate
from tests.support.faults import restored, run_job, state_of


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("~/run", "home/run"),
        ("{top}/run/", "run"),
        ("{top}//a/./run//", "a/run"),
        ("file://{top}/run", "run"),
        ("file://localhost{top}/run", "run"),
        ("file://{top}/my%20run/%C3%A9", "my run/é"),
        ("file://{top}/a%20b/run", "a%20b/run"),
        ("run", "work/run"),
        (".", "work"),
        ("../run", "run"),
        ("link/run", "far/away/run"),
        ("link/../run", "far/run"),
        ("v1..2/my run [1] (copy)", "work/v1..2/my run [1] (copy)"),
        ("実験/запуск/تشغيل", "work/実験/запуск/تشغيل"),
        ("lr=1e-3,time=12:30/*?#%20", "work/lr=1e-3,time=12:30/*?#%20"),
        ("a::b", "work/a::b"),
    ],
)
def test_a_path_means_what_a_shell_takes_it_for(tmp_path, monkeypatch, typed, meant):
    for name in ("home", "work", "far/away", "a%20b"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "work/link").symlink_to(tmp_path / "far/away")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    typed = typed.format(top=tmp_path)
    checkpoint = run_job(typed, [1, 2], keep_last=1)[-1]
    assert Path(checkpoint.path).parent.samefile(tmp_path / meant)
    assert len([name for name in os.listdir(tmp_path / meant) if "step-" in name]) == 1
    assert restored(typed) == restored(checkpoint.path + "/") == (1, 2)


def test_a_later_chdir_changes_nothing(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with shardkeep.Checkpointer(Path("run")) as checkpointer:
        monkeypatch.chdir("elsewhere")
        checkpoint = checkpointer.save(1, state_of(1)).result()
    assert restored(tmp_path / "run") == restored(checkpoint.path) == (1, 1)
    assert os.listdir() == []


def test_the_top_of_a_file_system_can_be_a_root():
    class Private(MemoryFileSystem):
        cachable, store, pseudo_dirs = False, {}, [""]

    store = Private()
    checkpoint = run_job("memory://", [1], filesystem=store)[0]
    assert restored(checkpoint.path, filesystem=store) == (1, 1)


def test_a_wrapped_file_system_keeps_its_prefix(tmp_path):
    below = fsspec.filesystem("dir", path=str(tmp_path), fs=fsspec.filesystem("file"))
    checkpoint = run_job("run", [1], filesystem=below)[0]
    assert restored(tmp_path / "run") == restored(checkpoint.path, filesystem=below) == (1, 1)


@pytest.mark.parametrize(
    ("path", "options", "remedy"),
    [
        ("", {}, "path"),
        (None, {}, "path"),
        (b"run", {}, "path"),
        ("a\0b", {}, "path"),
        (Path("s3://bucket/run"), {}, "as a str"),
        ("nosuchstore://run", {}, "nosuchstore"),
        ("run", {"filesystem": "s3"}, "fsspec or pyarrow"),
        ("run", {"filesystem": fsspec.filesystem("memory"), "storage_options": {"a": 1}}, "both"),
    ],
)
def test_what_is_no_path_is_refused(path, options, remedy):
    with pytest.raises(shardkeep.UsageError, match=remedy):
        shardkeep.checkpoints(path, **options)


@pytest.mark.parametrize(
    ("protocol", "library", "extra"), [("gs", "gcsfs", "gcs"), ("abfss", "adlfs", "azure")]
)
def test_a_missing_library_names_the_extra(monkeypatch, protocol, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    # fsspec remembers a client that an earlier test has used, and would not import it again.
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    on_loopback = clouds.Bucket(protocol, loopback.free_port(), "bucket")
    with pytest.raises(shardkeep.UsageError, match=f"`{extra}` extra"):
        locate(f"{protocol}://bucket/run", on_loopback.storage_options)


def test_a_root_that_is_a_file_or_a_broken_link_is_never_taken_for_a_new_one(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"weights")
    (tmp_path / "run").symlink_to(tmp_path / "unmounted/run")
    for name, remedy in (("model.pt", "shardkeep.restore"), ("run", "mount")):
        with pytest.raises(shardkeep.UsageError, match=remedy):
            shardkeep.Checkpointer(tmp_path / name)
