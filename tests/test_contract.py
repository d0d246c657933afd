"""The whole life of a checkpoint, the same on every kind of storage."""

import contextlib
import io
import logging
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

import shardkeep
from harness import clouds, needs, proxy
from shardkeep.shard_io.catalog import lost_records
from tests.support import faults
from tests.support.faults import blank, restored, run_job, state_of, steps_in, which

PLAIN = ["disk", "memory", "folders", "pyarrow disk"]
CLOUDS = [
    *("s3", "pyarrow s3"),
    *(pytest.param(f"{it} with faults", marks=pytest.mark.slow) for it in ("s3", "gs", "az")),
    *(pytest.param(f"pyarrow {it}", marks=pytest.mark.slow) for it in ("gs", "az")),
]


class Mounted(LocalFileSystem):
    """A file system with folders that Shardkeep knows nothing about, like SFTP or HDFS."""

    protocol = "mounted"


class Storage:
    """`url` and `options` are for Shardkeep. The test itself looks through a client of its own."""

    def __init__(self, url, options, client, path):
        self.url, self.options = url, options
        self._client, self._path = client, path

    def files(self):
        self._client.invalidate_cache()
        return sorted(name[len(self._path) + 1 :] for name in self._client.find(self._path))

    def folders(self, root):
        self._client.invalidate_cache()
        names = self._client.ls(f"{self._path}/{root}", detail=False)
        return [name for name in names if "step-" in name]

    def get(self, name):
        return self._client.cat_file(f"{self._path}/{name}")

    def put(self, name, data):
        proxy.wait_for_writes()  # A second copy of a slow one would undo this.
        self._client.pipe_file(f"{self._path}/{name}", data)

    def remove(self, name):
        proxy.wait_for_writes()
        self._client.rm_file(f"{self._path}/{name}")

    def newest(self, suffix):
        return max(name for name in self.files() if name.endswith(suffix))


def _plain_storage(kind, request, tmp_path):
    disk = LocalFileSystem(auto_mkdir=True), str(tmp_path)
    if kind == "disk":
        return Storage(str(tmp_path), {}, *disk)
    if kind == "folders":
        return Storage(str(tmp_path), {"filesystem": Mounted()}, *disk)
    if kind == "memory":
        name, client = uuid.uuid4().hex, fsspec.filesystem("memory")
        request.addfinalizer(lambda: [client.rm_file(path) for path in client.find(name)])
        return Storage(f"memory://{name}", {}, client, f"/{name}")
    arrow = needs.module("pyarrow.fs")
    below = arrow.SubTreeFileSystem(str(tmp_path.parent), arrow.LocalFileSystem())
    return Storage(tmp_path.name, {"filesystem": below}, *disk)


@pytest.fixture(params=[*PLAIN, *CLOUDS])
def storage(request, tmp_path):
    """fsspec's clients go through the proxy. The slow cases have its latency and faults too."""
    if request.param in PLAIN:
        yield _plain_storage(request.param, request, tmp_path)
        return
    bucket = clouds.Bucket.new(request.param.removesuffix(" with faults"), request)
    # adlfs by itself cannot write every name that is tried here.
    client = ArrowFSWrapper(bucket.pyarrow()) if bucket.protocol == "az" else bucket.fsspec()
    if bucket.through_pyarrow:
        yield Storage(bucket.url, bucket.options, client, bucket.name)
        return
    conditions = {"tls": True}
    if request.param.endswith("with faults"):
        request.getfixturevalue("resends")
        conditions = {
            **proxy.REAL,
            "latency": 0.005,
            "keeps_order": True,
            "fault": proxy.seeded(request.node.name, 0.03),
        }
    with bucket.behind(**conditions) as proxied:
        yield Storage(bucket.url, proxied.options, client, bucket.name)


def test_a_run_is_saved_pruned_resumed_read_and_exported(storage):
    root, options = f"{storage.url}/run", storage.options
    with shardkeep.Checkpointer(root, keep_last=2, **options) as checkpointer:
        assert checkpointer.resume(blank()) is None
        assert storage.files() == []
        for step in (1, 2, 3):
            future = checkpointer.save(step, state_of(step), metrics={"loss": 1 / step})
    assert future.result() == shardkeep.checkpoints(root, **options)[-1]
    assert future.result() == shardkeep.verify(future.result().path, **options)
    assert restored(root, step=2, **options) == (1, 2)

    run_job(root, [4], 2, keep_last=2, **options)
    assert steps_in(root, **options) == [3, 4]
    assert len(storage.folders("run")) == 2
    assert which(shardkeep.load(root, **options)) == (2, 4)
    shardkeep.export(root, f"{storage.url}/out/model.pt", **options)
    assert which(torch.load(io.BytesIO(storage.get("out/model.pt")), weights_only=True)) == (2, 4)
    assert not [name for name in storage.files() if "tmp" in name]


def test_a_state_many_times_the_staging_memory_comes_back(storage):
    root, size = f"{storage.url}/run", 400_001
    with shardkeep.Checkpointer(root, staging_bytes=1 << 20, **storage.options) as checkpointer:
        checkpointer.save(1, state_of(1, size=size))
    assert restored(root, size, **storage.options) == (1, 1)


def test_unchanged_tensors_outlive_the_checkpoint_they_were_first_in(storage):
    root, frozen = f"{storage.url}/run", torch.arange(100_000)
    options = {"keep_last": 1, "reuse_unchanged": True, **storage.options}
    with shardkeep.Checkpointer(root, **options) as checkpointer:
        for step in range(4):
            checkpointer.save(step, {"frozen": frozen, "step": step})
    loaded = shardkeep.load(root, **storage.options)
    assert loaded["step"] == 3 and torch.equal(loaded["frozen"], frozen)
    assert len(storage.folders("run")) == 1


def test_pins_and_holds_keep_checkpoints_and_a_copy_forks_the_run(storage):
    root, options = f"{storage.url}/run", storage.options
    with shardkeep.Checkpointer(root, keep_last=1, **options) as checkpointer:
        checkpointer.save(1, state_of(1)).result()
        shardkeep.pin(root, **options)
        checkpointer.save(2, state_of(2)).result()
        with contextlib.closing(shardkeep.follow(root, timeout=60, **options)) as followed:
            assert [next(followed).step, next(followed).step] == [1, 2]
            checkpointer.save(3, state_of(3))
            checkpointer.wait()
            assert steps_in(root, **options) == [1, 2, 3]
        shardkeep.copy(root, f"{storage.url}/fork", step=1, **options)
        shardkeep.unpin(root, step=1, **options)
        checkpointer.save(4, state_of(4))
    assert steps_in(root, **options) == [4] and len(storage.folders("run")) == 1
    assert restored(f"{storage.url}/fork", **options) == (1, 1)


def test_a_fixed_path_holds_only_its_latest_save(storage):
    for step in (5, 3):
        shardkeep.save(state_of(step), f"{storage.url}/best/", step=step, **storage.options)
    assert steps_in(f"{storage.url}/best", **storage.options) == [3]
    assert restored(f"{storage.url}/best", **storage.options) == (1, 3)


def test_a_later_job_supersedes_an_earlier_one(storage):
    root = f"{storage.url}/run"
    with shardkeep.Checkpointer(root, keep_last=1, **storage.options) as earlier:
        earlier.save(1, state_of(1)).result()
        run_job(root, [2], 2, **storage.options)
        earlier.save(50, state_of(50))
        with pytest.raises(shardkeep.SupersededError):
            earlier.wait()
    assert steps_in(root, **storage.options) == [1, 2]


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_resume_falls_back_past_damage_and_load_does_not(storage, harm):
    root = f"{storage.url}/run"
    run_job(root, [1, 2], **storage.options)
    name = storage.newest("-0.shard")
    data = storage.get(name)
    storage.put(name, data[:-1] if harm == "cut" else bytes([data[0] ^ 1]) + data[1:])
    if harm == "remove":
        storage.remove(name)
    with pytest.warns(shardkeep.CheckpointWarning, match="rank-00000-0.shard"):
        assert restored(root, **storage.options) == (1, 1)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="step-00000001"):
        shardkeep.load(root, **storage.options)


def test_an_attempt_without_a_commit_is_ignored_and_then_cleared(storage):
    root = f"{storage.url}/run"
    run_job(root, [1, 2], **storage.options)
    storage.remove(storage.newest("commit.msgpack"))
    storage.remove(max(name for name in storage.files() if name.endswith(".shard")))
    assert restored(root, **storage.options) == (1, 1)
    run_job(root, [3], 2, **storage.options)
    assert not [name for name in storage.files() if "step-00000002" in name]


def test_an_attempt_that_may_have_lost_its_record_is_reported_and_outlives_a_grace_period(
    storage, monkeypatch
):
    def stands():
        return any("step-00000002" in name for name in storage.files())

    root = f"{storage.url}/run"
    run_job(root, [1, 2], keep_last=2, **storage.options)
    storage.remove(storage.newest("commit.msgpack"))
    with shardkeep.Checkpointer(root, keep_last=2, **storage.options) as job:
        with pytest.warns(shardkeep.CheckpointWarning, match=f"step-00000002.* {faults.NO_RECORD}"):
            assert job.resume(faults.blank()).step == 1
        with pytest.warns(shardkeep.CheckpointWarning, match=faults.NO_RECORD):
            for step in (3, 4, 5):
                job.save(step, state_of(step))
            job.wait()
        assert stands()
        monkeypatch.setattr(lost_records, "GRACE_SECONDS", 0)
        job.save(6, state_of(6))
    assert not stands()


@pytest.mark.parametrize("name", ["run[1]", "r*n 1 + 模型 é%20#"])
def test_names_are_not_patterns_and_other_files_are_never_touched(storage, name, caplog):
    theirs = ["run1/data", f"{name}/log.txt", f"{name}/step-1/plot.png", f"{name}/writers/notes"]
    for file in theirs:
        storage.put(file, b"theirs")
    with caplog.at_level(logging.WARNING):
        run_job(f"{storage.url}/{name}", [1, 2], keep_last=1, **storage.options)
    assert restored(f"{storage.url}/{name}", **storage.options) == (1, 2)
    assert [storage.get(file) for file in theirs] == [b"theirs"] * 4
    assert not [file for file in storage.files() if "step-00000001" in file]
    assert not [it for it in caplog.records if it.name.startswith("shardkeep")]


def test_an_empty_source_is_not_found(storage):
    assert shardkeep.checkpoints(f"{storage.url}/nothing", **storage.options) == []
    with pytest.raises(shardkeep.CheckpointNotFoundError):
        shardkeep.restore(f"{storage.url}/nothing", blank(), **storage.options)
