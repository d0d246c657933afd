"""S3, GCS and Azure, through both clients: names, batches, missing buckets, faults and outages."""

import collections
import gc
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace

import fsspec
import pytest

import shardkeep
from harness import clouds, loopback
from shardkeep.common.deadline import Deadline
from shardkeep.shard_io.storage.paths import locate
from tests.support.faults import restored, run_job, steps_in

pytestmark = pytest.mark.slow


@pytest.fixture(params=clouds.CLIENTS)
def cloud(request):
    return clouds.Bucket.new(request.param, request)


def only(*clients):
    return pytest.mark.parametrize("cloud", clients, indirect=True)


def place(bucket, name, timeout=60):
    options = bucket.options
    arguments = options.get("storage_options"), options.get("filesystem"), Deadline(timeout)
    return locate(f"{bucket.url}/{name}", *arguments)


def objects(bucket):
    """Every file in the bucket, as pyarrow itself lists them."""
    from pyarrow.fs import FileSelector

    found = bucket.pyarrow().get_file_info(FileSelector(bucket.name, recursive=True))
    return sorted(info.path[len(bucket.name) + 1 :] for info in found if info.is_file)


def test_small_files_are_written_listed_read_and_removed(cloud):
    root, began = place(cloud, "run"), time.time()
    pins = root / "pins"
    assert pins.list() == {}
    (pins / "empty").write(b"")
    (pins / "one").write(b"longer at first")
    (pins / "one").write(b"abc")
    (root / "pins-too/other").write(b"x")
    assert {name: it.size for name, it in pins.list().items()} == {"empty": 0, "one": 3}
    assert {name: it.is_folder for name, it in root.list().items()} == {
        "pins": True,
        "pins-too": True,
    }
    assert began - 2 < pins.list()["one"].modified < time.time() + 2
    assert pins.stat().is_folder and (pins / "one").list() == {}
    reads = [(9, 0), (2, 0), (9, 1), (9, 3), (9, 5), (0, 0)]
    assert [(pins / "one").read(*read) for read in reads] == [b"abc", b"ab", b"bc", b"", b"", b""]
    assert (pins / "empty").read(9) == b""

    pins.remove_files(["one", "empty", "never there"])
    (pins / "one").remove()
    assert pins.list() == {} and objects(cloud) == ["run/pins-too/other"]
    for look in ((pins / "one").stat, lambda: (pins / "one").read(9), (root / "pi").stat):
        with pytest.raises(FileNotFoundError):
            look()


def test_a_bucket_that_does_not_exist_is_an_error_and_is_not_created(cloud):
    absent = replace(cloud, name="no-such-bucket")
    for root in (f"{absent.url}/run", absent.url):
        for use in (shardkeep.Checkpointer, shardkeep.checkpoints, shardkeep.load):
            with pytest.raises(shardkeep.StorageError, match="'no-such-bucket' does not exist"):
                use(root, **absent.options)
    with pytest.raises(shardkeep.StorageError):
        place(absent, "file").write(b"data")
    assert cloud.pyarrow().get_file_info(absent.name).type.name == "NotFound"


def test_every_character_of_a_name_stands_for_itself(cloud):
    names = ["run#2", "[a]", "a?versionId=1", "a?generation=1", "*a::b%2Fc+d e&f"]
    for name in names:
        (place(cloud, name) / "file").write(name.encode())
    assert objects(cloud) == sorted(f"{name}/file" for name in names)
    assert sorted(place(cloud, "").list()) == sorted(names)
    for name in names:
        assert list(place(cloud, name).list()) == ["file"]
        assert place(cloud, f"{name}/file").read(99) == name.encode()
    place(cloud, "").remove_files(f"{name}/file" for name in names[1:])
    assert objects(cloud) == ["run#2/file"]


@only("az", "pyarrow az")
@pytest.mark.parametrize("name", ["a\\b", "a/../b", "v1./run"])
def test_a_name_that_azure_would_change_is_refused(cloud, name):
    with pytest.raises(shardkeep.UsageError, match="Choose a path"):
        shardkeep.Checkpointer(f"{cloud.url}/{name}", **cloud.options)


def test_a_run_goes_on_through_the_other_client(cloud):
    other = replace(cloud, through_pyarrow=not cloud.through_pyarrow)
    run_job(f"{other.url}/run#2", [1], **other.options)
    assert restored(f"{cloud.url}/run#2", **cloud.options) == (1, 1)
    run_job(f"{cloud.url}/run#2", [2], 2, keep_last=1, **cloud.options)
    assert steps_in(f"{other.url}/run#2", **other.options) == [2]
    assert not [name for name in objects(cloud) if "step-00000001" in name]


@only("s3", "gs", "az", "pyarrow s3", "pyarrow az")  # pyarrow sends GCS no batches.
def test_a_folder_is_removed_in_batches(cloud):
    names, requests = [f"rank-{number}" for number in range(1303)], []
    cloud.fsspec().pipe({f"{cloud.name}/step/{name}": b"x" for name in names[::50]})
    place(cloud, "step-2/rank-0").write(b"x")
    with cloud.behind(lambda method, path: requests.append(method)) as counted:
        place(counted, "step").remove_folder(names)
    assert objects(cloud) == ["step-2/rank-0"]
    assert len(requests) <= {"s3": 12, "gs": 14, "az": 12}[cloud.protocol]


@only("s3", "gs", "az")
def test_a_store_that_refuses_batches_has_its_files_removed_one_by_one(cloud):
    cloud.fsspec().pipe({f"{cloud.name}/step/{name}": b"x" for name in "abc"})
    with cloud.behind(lambda method, path: 403 if method == "POST" else None) as strict:
        place(strict, "step").remove_files("ab")
    assert objects(cloud) == ["step/c"]
    with (
        cloud.behind(lambda method, path: 403 if method in ("POST", "DELETE") else None) as locked,
        pytest.raises(shardkeep.StorageError),
    ):
        place(locked, "step").remove_files("bc")


def test_removing_a_folder_spares_other_files_and_the_bucket(cloud):
    cloud.fsspec().pipe({f"{cloud.name}/step/{name}": b"x" for name in ("ours", "theirs")})
    place(cloud, "step").remove_folder(["ours"])
    assert objects(cloud) == ["step/theirs"]
    place(cloud, "step").remove_folder(["theirs"])
    place(cloud, "").remove_folder()
    assert place(cloud, "").list() == {}


@only("s3", "gs", "az")
def test_a_listing_or_a_record_takes_one_request(cloud):
    place(cloud, "run/step/record").write(b"data")
    requests = []
    with cloud.behind(lambda method, path: requests.append(path)) as counted:
        root = place(counted, "run")
        assert list(root.list()) == ["step"] and (root / "pins").list() == {}
        assert (root / "step/record").read(1 << 26) == b"data"
        with pytest.raises(FileNotFoundError):
            (root / "step/absent").read(1 << 26)
    assert len(requests) == 4


@only("s3", "az")  # The GCS emulator has no pages.
def test_a_listing_goes_on_to_its_last_page(cloud, monkeypatch):
    cloud.fsspec().pipe(
        {f"{cloud.name}/run/{name}": b"x" for name in ("a/1", "b", "c/1", "d", "e")}
    )
    root = place(cloud, "run")
    page = root._page
    monkeypatch.setattr(root, "_page", lambda prefix, token, most: page(prefix, token, 2))
    assert sorted(root.list()) == list("abcde")


def test_a_file_never_shows_before_it_is_whole(cloud):
    data, sizes, client = os.urandom(9 << 20), set(), cloud.pyarrow()

    def look(method, path):
        sizes.add(client.get_file_info(f"{cloud.name}/file").size)

    with cloud.behind(look) as watched:
        file = place(watched, "file")
        file.write(b"old")
        with pytest.raises(ZeroDivisionError), file.open_atomic(len(data)) as writer:
            writer.write_at(data, 0)
            raise ZeroDivisionError
        del writer
        gc.collect()
        assert objects(cloud) == ["file"] and file.read(9) == b"old"
        with file.open_atomic(len(data)) as writer:
            writer.write_at(data, 0)
        assert file.read(10 << 20) == data
        file.write(data[:-1])
        assert file.read(10 << 20) == data[:-1]
    assert sizes <= {None, 3, len(data), len(data) - 1} and objects(cloud) == ["file"]


@only("s3", "gs", "az")
@pytest.mark.parametrize("fault", [503, "lose"])
def test_each_part_of_an_export_is_tried_again(cloud, fault):
    data, requests = os.urandom(9 << 20), []

    def every_other(method, path):
        requests.append(path)
        return fault if len(requests) % 2 else None

    with cloud.behind(every_other) as flaky, place(flaky, "file").open_atomic(len(data)) as writer:
        writer.write_at(data, 0)
    assert len(requests) >= 5 and cloud.fsspec().cat_file(f"{cloud.name}/file") == data


def test_a_refusal_is_not_tried_again(cloud):
    requests = collections.Counter()
    with cloud.behind(lambda *request: requests.update([request]) or 403) as locked:
        root = place(locked, "run")
        for call in (root.list, lambda: (root / "a").read(9), lambda: (root / "b").write(b"data")):
            requests.clear()
            with pytest.raises(shardkeep.StorageError, match="Check the permissions"):
                call()
            assert max(requests.values()) == 1


@pytest.mark.parametrize("outage", ["drop", 503, "freeze"])
def test_an_outage_ends_in_an_error_and_then_the_store_works_again(cloud, outage):
    back = threading.Event()

    def fault(method, path):
        if back.is_set():
            return None
        return back.wait(60) and "drop" if outage == "freeze" else outage

    with cloud.behind(fault) as failing:
        root = place(failing, "run", timeout=0.5)
        try:
            with pytest.raises(shardkeep.StorageError):
                (root / "lost").write(b"data")
        finally:
            back.set()
        root.deadline = Deadline(60)
        (root / "file").write(b"data")
        assert (root / "file").read(9) == b"data"


def test_a_call_that_is_throttled_goes_through_in_the_end(cloud):
    left = [{"s3": 3, "gs": 1, "az": 4}[cloud.protocol]]

    def fault(method, path):
        left[0] -= 1
        return 429 if left[0] >= 0 else None

    with cloud.behind(fault) as throttled:
        place(throttled, "file").write(b"data")
    assert left[0] < 0 and objects(cloud) == ["file"]


@only("s3", "gs", "az")
def test_a_store_that_is_not_listening_is_waited_for_and_named(cloud):
    stopped = replace(cloud, port=loopback.free_port())
    with pytest.raises(shardkeep.StorageError, match=cloud.name):
        shardkeep.Checkpointer(f"{stopped.url}/run", timeout=1, **stopped.options)


@only("s3")
@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
def test_a_cache_is_bypassed(cloud, cache, tmp_path):
    root = f"{cache}::{cloud.url}/run"
    options = {"s3": cloud.storage_options, cache: {"cache_storage": str(tmp_path)}}
    run_job(root, [1], storage_options=options)
    run_job(f"{cloud.url}/run", [2], 2, **cloud.options)
    assert restored(root, storage_options=options) == (2, 2)
    wrapper = fsspec.filesystem(cache, fs=cloud.fsspec(), cache_storage=str(tmp_path))
    assert restored(f"{cloud.name}/run", filesystem=wrapper) == (2, 2)
    assert not os.listdir(tmp_path)


@only("s3")
def test_a_versioned_bucket_shows_only_what_retention_has_kept(cloud):
    enabled = {"Status": "Enabled"}
    client = cloud.fsspec()
    client.call_s3("put_bucket_versioning", Bucket=cloud.name, VersioningConfiguration=enabled)
    options = {"storage_options": cloud.storage_options | {"version_aware": True}}
    run_job(f"{cloud.url}/run", [1, 2], keep_last=1, **options)
    assert steps_in(f"{cloud.url}/run", **options) == [2]
    versions = client.call_s3("list_object_versions", Bucket=cloud.name)["Versions"]
    assert [it for it in versions if "step-00000001" in it["Key"] and ".shard" in it["Key"]]


@only("s3")
def test_a_client_that_is_version_aware_reads_the_version_in_a_url(cloud):
    client, enabled, versions = cloud.fsspec(), {"Status": "Enabled"}, []
    client.call_s3("put_bucket_versioning", Bucket=cloud.name, VersioningConfiguration=enabled)
    for data in (b"old", b"newer"):
        versions.append(client.call_s3("put_object", Bucket=cloud.name, Key="file", Body=data))
    url = f"{cloud.url}/file?versionId={versions[0]['VersionId']}"
    assert locate(url, cloud.storage_options | {"version_aware": True}).read(9) == b"old"


@only("s3")
def test_a_subclass_of_a_client_keeps_its_protocol_and_its_file_methods(cloud):
    class Renamed(type(cloud.fsspec())):
        protocol = "other"

    class Scrambled(type(cloud.fsspec())):
        async def _pipe_file(self, path, data, **options):
            await super()._pipe_file(path, data.swapcase(), **options)

        async def _cat_file(self, path, **options):
            return (await super()._cat_file(path, **options)).swapcase()

    for kind, protocol, stored in [(Renamed, "other", b"data"), (Scrambled, "s3", b"DATA")]:
        file = locate(f"{protocol}://{cloud.name}/file", None, kind(**cloud.storage_options))
        file.write(b"data")
        assert (file.read(9), cloud.fsspec().cat_file(f"{cloud.name}/file")) == (b"data", stored)


def test_a_scripts_last_save_is_uploaded_after_its_main_thread_has_ended(request):
    buckets = [clouds.Bucket.new(client, request) for client in ("s3", "gs", "az")]
    roots = [(bucket.url, bucket.options) for bucket in buckets]
    script = f"""
import shardkeep
from tests.support.faults import state_of
jobs = [shardkeep.Checkpointer(url, **options) for url, options in {roots}]
for job in jobs:
    job.save(1, state_of(1))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    assert [restored(bucket.url, **bucket.options) for bucket in buckets] == [(1, 1)] * 3


def test_a_checkpoint_is_thinned_in_place_and_another_removed(cloud):
    root, options = f"{cloud.url}/run", cloud.options
    run_job(root, [1, 2, 3], keep_last=2, keep_every=1, keep_only=["more", "stamp"], **options)
    assert shardkeep.thin(root, step=1, only="stamp", **options).marks == {"thinned"}
    assert shardkeep.load(root, step=1, **options) == {"stamp": "1/1"}
    shardkeep.remove(root, step=3, **options)
    assert steps_in(root, **options) == [1, 2] and restored(root, **options) == (1, 2)
    assert not [name for name in objects(cloud) if "thinning-" in name or "held-" in name]
