"""Object stores that fail, lose replies, cache listings or publish too early."""

import collections
import errno
import gc
import os
import threading
import types

import fsspec
import pytest
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

import shardkeep
from harness import needs, s3
from shardkeep.common.deadline import Deadline
from shardkeep.shard_io.storage import base
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults
from tests.support.faults import Objects, restored, run_job, state_of, steps_in


def uploads_begun(url, options):
    client = fsspec.filesystem("s3", **options)
    found = client.call_s3("list_multipart_uploads", Bucket=url[len("s3://") :]).get("Uploads", [])
    return [
        it for it in found if it["Key"].startswith(("run", "model"))
    ]  # MinIO lists all buckets.


def test_a_client_that_has_listed_sees_another_clients_commit(bucket):
    url, options = bucket
    first, second = (fsspec.filesystem("s3", skip_instance_cache=True, **options) for _ in "12")
    run_job(f"{url}/run", [1], filesystem=first)
    first.ls(f"{url}/run")
    run_job(f"{url}/run", [2], job=2, filesystem=second)
    assert restored(f"{url}/run", filesystem=first) == (2, 2)


@pytest.mark.parametrize("fault", [500, 503, "drop", "lose"])
def test_a_fault_on_the_first_try_of_every_request_is_not_noticed(bucket, fault):
    url, options = bucket
    tries = collections.Counter()

    def first_tries(method, path):
        tries[method, path] += 1
        return fault if tries[method, path] == 1 else None

    with s3.Proxy(options, first_tries) as proxy:
        run_job(f"{url}/run", [1, 2], keep_last=1, storage_options=proxy.options)
        assert restored(f"{url}/run", storage_options=proxy.options) == (1, 2)
    assert proxy.injected > 10 and steps_in(f"{url}/run", storage_options=options) == [2]


def test_a_refusal_is_an_error_at_once_and_never_an_empty_root(bucket):
    url, options = bucket
    with s3.Proxy(options, lambda *_: 403) as proxy, pytest.raises(shardkeep.StorageError):
        run_job(f"{url}/run", [], storage_options=proxy.options)
    assert proxy.injected <= 4


def test_a_mistyped_bucket_is_not_created(s3_server):
    with pytest.raises(shardkeep.StorageError, match="no-such-bucket"):
        run_job("s3://no-such-bucket/run", [1], storage_options=s3_server)
    assert not fsspec.filesystem("s3", skip_instance_cache=True, **s3_server).exists(
        "no-such-bucket"
    )


def test_two_ranks_save_to_s3_and_one_process_restores(ranks, bucket):
    url, options = bucket
    ranks.run(2, lambda rank: run_job(f"{url}/run", [1, 2], keep_last=1, storage_options=options))
    assert restored(f"{url}/run", storage_options=options) == (1, 2)
    assert uploads_begun(url, options) == []


def test_an_upload_that_fails_is_aborted_and_leaves_the_old_file(bucket):
    url, options = bucket
    file = locate(f"{url}/model.pt", options)
    file.write(b"old")
    with pytest.raises(ZeroDivisionError), file.open_atomic(20 << 20) as writer:
        writer.write_at(bytes(9 << 20), 0)
        assert uploads_begun(url, options)
        raise ZeroDivisionError
    del writer
    gc.collect()
    assert file.read(10) == b"old" and uploads_begun(url, options) == []


def test_pyarrow_publishes_nothing_of_an_upload_that_lacks_a_part(bucket):
    url, options = bucket
    with s3.Proxy(options, lambda _, path: 403 if "partNumber=2" in path else None) as proxy:
        arrow = needs.module("pyarrow.fs").S3FileSystem(
            access_key=options["key"],
            secret_key=options["secret"],
            endpoint_override=proxy.options["endpoint_url"],
            region="us-east-1",
        )
        with pytest.raises(shardkeep.StorageError):
            locate(f"{url[len('s3://') :]}/file", filesystem=arrow).write(os.urandom(12 << 20))
    assert proxy.injected and locate(url, options).list() == {}


def test_chunks_go_up_side_by_side_and_none_exceeds_the_staging_memory():
    together = threading.Barrier(2)

    def through(verb, path, act):
        if verb == "put" and path.endswith(("-0.shard", "-1.shard")):
            together.wait(60)
        return act()

    objects = {}
    with shardkeep.Checkpointer(
        "run", staging_bytes=1 << 20, filesystem=Objects(objects, through)
    ) as job:
        job.save(1, state_of(1, size=1 << 20))
    sizes = [len(data) for data in objects.values()]
    assert max(sizes) <= 1 << 20 < sum(sizes) / 5


def test_replies_with_fewer_bytes_than_asked_are_completed():
    objects = {}
    run_job("run", [1], filesystem=Objects(objects))
    short = Objects(objects, lambda verb, path, act: act()[:101] if verb == "get" else act())
    assert restored("run", filesystem=short) == (1, 1)


def refusal_by_s3(status, code):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(response, "PutObject"))


def error_with(**attributes):
    return type("HttpError", (Exception,), attributes)()


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (ConnectionResetError(errno.ECONNRESET, "reset"), True),
        (TimeoutError(), True),
        (error_with(code=503), True),
        (error_with(status_code=429), True),
        (error_with(code=401), False),
        (error_with(status_code=403), False),
        (OSError("Azure Error: [ServerBusy] 503 Service Unavailable"), True),
        (OSError("Azure Error: [LeaseAlreadyPresent] 409 Conflict"), True),
        (OSError("Azure Error: [BlobArchived] 409 Conflict"), False),
        (OSError("AWS Error SLOW_DOWN during PutObject operation"), True),
        (OSError("AWS Error UNKNOWN (HTTP status 400) during HeadObject operation"), False),
        (refusal_by_s3(400, "RequestTimeout"), True),
        (refusal_by_s3(400, "KMS.DisabledException"), False),
        (refusal_by_s3(301, "PermanentRedirect"), False),
        (OSError("[SSL: CERTIFICATE_VERIFY_FAILED] self-signed certificate"), False),
        (OSError("Forbidden: bucket/file"), False),
        (PermissionError("Access Denied"), False),
        (OSError(errno.ENOSPC, "full"), False),
    ],
)
def test_only_transient_errors_are_retried(error, passes):
    errors, objects = [error, error], {}

    def through(verb, path, act):
        if errors:
            raise errors.pop()
        return act()

    failure = faults.outcome(locate("file", filesystem=Objects(objects, through)).write, b"data")
    if passes:
        assert objects == {"file": b"data"}
    else:
        assert isinstance(failure, shardkeep.StorageError) and len(errors) == 1


def test_an_outage_fails_the_save_and_the_next_one_works():
    down = threading.Event()
    store = Objects(
        {}, lambda *call: faults.refuse(errno.ECONNREFUSED) if down.is_set() else call[2]()
    )
    with shardkeep.Checkpointer("run", timeout=2, filesystem=store) as checkpointer:
        checkpointer.save(1, state_of(1))
        checkpointer.wait()
        down.set()
        with pytest.raises(shardkeep.StorageError, match="ECONNREFUSED"):
            checkpointer.save(2, state_of(2))
            checkpointer.wait()
        down.clear()
        checkpointer.save(3, state_of(3))
    assert steps_in("run", filesystem=store) == [1, 3]


def test_throttling_is_waited_out_for_as_long_as_the_timeout(monkeypatch):
    """Ten minutes pass here, on a clock that only the pauses between tries move."""
    clock = types.SimpleNamespace(seconds=0.0)
    clock.now = lambda: clock.seconds

    def sleep(seconds):
        clock.seconds += seconds

    def throttled_until(end):
        def through(verb, path, act):
            return act() if clock.seconds >= end else faults.refuse(errno.EBUSY)

        return locate("file", None, Objects(objects, through), Deadline(600, clock))

    objects = {}
    monkeypatch.setattr(base, "time", types.SimpleNamespace(sleep=sleep))
    throttled_until(590).write(b"data")
    assert objects == {"file": b"data"} and clock.seconds < 595

    clock.seconds, file = 0.0, throttled_until(10_000)
    with pytest.raises(shardkeep.StorageError, match="EBUSY"):
        file.write(b"more")
    assert 595 < clock.seconds <= 600
    with pytest.raises(shardkeep.StorageError):
        file.remove()
    assert clock.seconds <= 660  # Clearing up after the failure is given a tenth.


def test_a_stall_in_the_middle_of_retries_names_their_cause():
    errors, released = [OSError(errno.EBUSY, "SlowDown")], threading.Event()

    def through(verb, path, act):
        if errors:
            raise errors.pop()
        released.wait(60)

    with pytest.raises(shardkeep.StorageError, match=r"No progress .*SlowDown"):
        locate("file", None, Objects({}, through), Deadline(1)).write(b"data")
    released.set()
