"""What real stores do and emulators do not: stuck and late requests, and fussy credentials."""

import asyncio
import gc
import http.server
import itertools
import json
import os
import re
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from inspect import signature
from pathlib import Path

import aiohttp
import botocore.session
import fsspec.asyn
import pytest
import torch

import shardkeep
from harness import clouds, needs, s3
from harness.proxy import Proxy
from shardkeep.common.deadline import Deadline
from shardkeep.shard_io.storage import buckets, resending
from shardkeep.shard_io.storage import s3 as s3_path
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults
from tests.support.faults import restored, run_job, state_of, steps_in

SLOW = pytest.mark.slow


@pytest.fixture(params=["s3", pytest.param("gs", marks=SLOW), pytest.param("az", marks=SLOW)])
def cloud(request):
    return clouds.Bucket.new(request.param, request)


def place(bucket, name, timeout=200):
    return locate(f"{bucket.url}/{name}", bucket.storage_options, None, Deadline(timeout))


def first(count, fault, matches=lambda method, path: True):
    """A fault for the first so many requests that match. `seen` lists all that do."""

    def decide(method, path):
        if matches(method, path):
            decide.seen.append(path)
            return fault if len(decide.seen) <= count else None

    decide.seen = []
    return decide


class Late(threading.Event):
    """A fault that holds back the first request that matches, until this is set.

    The others wait until the proxy has all of that one, so that the client cannot take it back.
    """

    def __init__(self, matches):
        super().__init__()
        self._matches, self._count = matches, itertools.count()
        self._has_arrived = threading.Event()

    def __call__(self, method, path):
        if self._matches(method, path):
            if not next(self._count):
                return self
            self._has_arrived.wait()

    def wait(self, timeout=None):
        self._has_arrived.set()
        return super().wait(timeout)


@pytest.fixture
def patient(resends, monkeypatch):
    """With a `timeout` of 2000, a late request is waited for however busy the machine is."""
    monkeypatch.setattr(resending, "_LONGEST_WAIT", 200)
    monkeypatch.setattr(resending, "_WAIT_WITHOUT_HISTORY", 0)


def is_write(method, path):
    return method in ("PUT", "POST")


@pytest.mark.parametrize("fault", ["hang", "reset"])
def test_a_save_and_a_restore_outlive_a_request_that_stops_half_way(cloud, resends, fault):
    size, root = 3_000_000, f"{cloud.url}/run"
    upload = first(1, fault, lambda method, path: is_write(method, path) and "-3.shard" in path)
    with cloud.behind(upload, tls=True) as flaky:
        shardkeep.save(state_of(1, size=size), root, step=1, **flaky.options)
    download = first(1, fault, lambda method, path: method == "GET" and "-3.shard" in path)
    with cloud.behind(download, tls=True) as flaky:
        assert restored(root, size, **flaky.options) == (1, 1)
    assert len(upload.seen) > 1 and len(download.seen) > 1


def test_a_request_is_sent_again_if_it_is_far_behind_its_peers_and_not_if_all_are_slow(resends):
    def request(began, last_moved, nbytes=5):
        return types.SimpleNamespace(began=now - began, last_moved=now - last_moved, nbytes=nbytes)

    now, peers = resending.time.monotonic(), resending.LatencyHistory()
    for _ in range(8):
        peers.add("put", types.SimpleNamespace(began=0, last_moved=100, longest_pause=10, nbytes=9))
    assert peers.slow_at("put", request(150, 5), 1) > now
    assert peers.slow_at("put", request(250, 0), 1) < now  # It trickles.
    assert peers.slow_at("put", request(250, 0, nbytes=99), 1) > now  # It is only larger.
    assert peers.slow_at("put", request(30, 30), 1) < now  # It stands still.


def test_a_request_that_moves_counts_as_progress_before_it_ends(monkeypatch):
    async def trickle(meter):
        while len(noted) < 3:
            meter.moved(1)
            await asyncio.sleep(0.01)

    noted, deadline = [], Deadline(1)
    monkeypatch.setattr(resending, "note_progress", noted.append)
    request = resending.HedgedRequest(trickle, "get", (), lambda error: False)
    request.run(fsspec.asyn.get_loop(), resending.LatencyHistory(), deadline)
    assert noted[:3] == [deadline] * 3


def test_on_a_slow_link_few_copies_are_under_way(resends, monkeypatch):
    async def stand_still(meter):
        under_way.add(meter)
        counts.append(len([it for it in under_way if not it.is_over]))
        while len(counts) < 32 + 16:  # Enough for each of four requests to be sent five times.
            await asyncio.sleep(0.01)

    def run(_):
        request = resending.HedgedRequest(stand_still, "put", (), lambda error: False)
        request.run(fsspec.asyn.get_loop(), history, Deadline(100))

    monkeypatch.setattr(resending, "LEAST_WAIT", 0.01)
    monkeypatch.setattr(resending, "_LONGEST_WAIT", 0.01)
    under_way, counts, history = set(), [], resending.LatencyHistory()
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(run, range(32)))
    assert max(counts) <= 32 + 4


def test_a_retry_is_logged_without_the_headers_of_the_request(caplog):
    def refuse():
        if next(tries) < 4:
            headers = {"authorization": "Bearer SECRET"}
            sent = aiohttp.RequestInfo("http://127.0.0.1/", "GET", headers, "http://127.0.0.1/")
            raise aiohttp.ClientResponseError(sent, (), status=503)

    tries = itertools.count()
    locate("memory://bucket/file").call("read", refuse, idempotent=True)
    assert "503" in caplog.text and "SECRET" not in caplog.text


def test_every_try_sends_the_whole_body_and_the_client_adds_no_tries(cloud):
    throttled, data = first(3, 503, is_write), os.urandom(3 << 20)
    with cloud.behind(throttled, tls=True) as busy:
        place(busy, "file").write(data)
        assert place(busy, "file").read(4 << 20) == data
        assert len(throttled.seen) == 4 + (cloud.protocol == "az")  # That commits its block.


@pytest.mark.parametrize(
    ("earlier", "later"), [(b"old", b"new"), (b"old", None), (None, b"new")], ids=str
)
def test_a_late_request_undoes_no_later_one(cloud, patient, earlier, later):
    def change(content):
        file.remove() if content is None else file.write(content)

    place(cloud, "claim").write(b"first")
    with cloud.behind(late := Late(lambda method, _: method != "GET")) as store:
        file = place(store, "claim", timeout=2000)
        change(earlier)
        threading.Timer(0.5, late.set).start()
        change(later)
        assert late.is_set()
        resending.wait_for([file.path], file.deadline)
    stored = place(cloud, "").list()
    assert (place(cloud, "claim").read(9) if stored else None) == later


def test_a_late_commit_record_brings_back_no_deleted_checkpoint(bucket, patient):
    url, options = bucket
    late = Late(lambda method, path: method == "PUT" and "commit" in path)
    with Proxy(options, late, keeps_order=True) as proxy:
        with shardkeep.Checkpointer(
            url, keep_last=1, timeout=2000, storage_options=proxy.options
        ) as job:
            for step in (1, 2):
                job.save(step, state_of(step)).result()
            threading.Timer(1, late.set).start()
        assert late.is_set()
        resending._wait_for_all()
    assert steps_in(url, storage_options=options) == [2]


def test_a_late_shard_holds_its_own_bytes_and_the_next_job_removes_it(bucket, resends):
    url, options = bucket
    root = locate(url, options)
    late = Late(lambda method, path: method == "PUT" and "-0.shard" in path)
    with Proxy(options, late, keeps_order=True) as proxy:
        with shardkeep.Checkpointer(url, keep_last=1, storage_options=proxy.options) as job:
            name = job.save(1, state_of(1)).result().path.rpartition("/")[2]
            saved = (root / name / "rank-00000-0.shard").read(1 << 20)
            job.save(2, state_of(2))
        late.set()
        while "rank-00000-0.shard" not in (root / name).list():
            pass
    assert (root / name / "rank-00000-0.shard").read(1 << 20) == saved
    assert steps_in(url, storage_options=options) == [2]
    run_job(url, [3], 2, keep_last=1, storage_options=options)
    assert name not in root.list()


def test_a_request_that_has_ended_gets_no_more_of_the_callers_memory():
    body = resending.Body(memoryview(bytes(10)), meter := resending.Meter())
    assert len(body.read(5)) == 5
    meter.is_over = True
    with pytest.raises(OSError, match="has ended"):
        body.read()


@pytest.mark.parametrize("flaw", ["unknown", "for another name"])
def test_no_bytes_go_to_or_come_from_a_server_with_a_bad_certificate(bucket, flaw):
    url, options = bucket
    with Proxy(options, tls=True) as proxy:
        by_name = proxy.options | {"endpoint_url": proxy.url.replace("127.0.0.1", "localhost")}
        distrusting = options | {"endpoint_url": proxy.url}
        file = locate(f"{url}/file", distrusting if flaw == "unknown" else by_name)
        for call in (file.write_nonatomic, lambda data: file.read(4)):
            with pytest.raises(shardkeep.StorageError, match="CERTIFICATE_VERIFY_FAILED"):
                call(b"data")


def test_verify_false_still_takes_any_certificate(bucket):
    url, options = bucket
    with Proxy(options, tls=True) as proxy:
        unchecked = options | {"endpoint_url": proxy.url, "client_kwargs": {"verify": False}}
        (file := locate(f"{url}/file", unchecked)).write_nonatomic(b"data")
        assert file.read(4) == b"data"


def test_an_upload_completes_after_a_late_copy_has_changed_a_parts_tag(bucket):
    (url, options), data = bucket, os.urandom(6 << 20)
    with (file := locate(f"{url}/file", options)).open_atomic(len(data)) as writer:
        writer.write_at(data, 0)
        writer._parts[0]["ETag"] = '"' + "0" * 32 + '"'
    assert file.read(7 << 20) == data


def test_an_upload_completes_although_its_first_completion_gets_no_answer(bucket, resends):
    def fault(method, path):
        if method == "POST" and "uploadId" in path and not seen:
            seen.append(path)
            return "hang afterwards"

    (url, options), data, seen = bucket, os.urandom(6 << 20), []
    with Proxy(options, fault) as proxy:
        file = locate(f"{url}/file", proxy.options, None, Deadline(200))
        with file.open_atomic(len(data)) as writer:
            writer.write_at(data, 0)
    assert seen and locate(f"{url}/file", options).read(7 << 20) == data


class Crowd:
    """Holds the requests that match until so many are in flight, and fails them otherwise."""

    def __init__(self, count, pattern):
        self._count, self._pattern, self._seen = count, pattern, set()
        self.is_full = threading.Event()

    def __call__(self, method, path):
        if re.search(self._pattern, f"{method} {path}"):
            self._seen.add(threading.current_thread())
            if len(self._seen) >= self._count:
                self.is_full.set()
            return None if self.is_full.wait(120) else 403


@SLOW
def test_every_path_has_many_requests_in_flight(cloud, tmp_path):
    def through(pattern, call, *arguments):
        with cloud.behind(crowd := Crowd(12, pattern)) as store:
            call(*arguments, **store.options)
        assert crowd.is_full.is_set()

    state = {"weights": torch.randn(18_000_000)}
    blank = {"weights": torch.zeros(18_000_000)}
    root, disk = f"{cloud.url}/run", tmp_path / "run"
    writes, reads = r"^P.*(\.shard|model)(?!.*uploads$)", r"^GET.*-(\d|1[0-7])\.shard"
    through(writes, shardkeep.save, state, f"{cloud.url}/best")
    shardkeep.save(state, disk)
    through(writes, shardkeep.copy, disk, root)
    through(writes, shardkeep.export, disk, f"{cloud.url}/model.pt")
    through(reads, shardkeep.verify, root)
    through(reads, shardkeep.copy, root, tmp_path / "copy")
    through(reads, shardkeep.export, root, tmp_path / "out.pt")
    through(reads, shardkeep.restore, root, blank)
    assert torch.equal(torch.load(tmp_path / "out.pt")["weights"], state["weights"])
    exported = shardkeep.load(f"{cloud.url}/model.pt", **cloud.options)
    assert torch.equal(exported["weights"], state["weights"])
    assert sorted(place(cloud, "").list()) == ["best", "model.pt", "run"]


@SLOW
def test_gcs_joins_more_parts_than_one_request_can(request):
    cloud, data = clouds.Bucket.new("gs", request), os.urandom(70_000)
    with place(cloud, "file").open_atomic(1 << 30) as writer:
        writer.part_size = 1000
        writer.write_at(data, 0)
    assert place(cloud, "file").read(1 << 20) == data and list(place(cloud, "").list()) == ["file"]


def test_a_copy_within_a_bucket_uploads_no_shard_and_still_checks_every_byte(cloud, monkeypatch):
    def upload(self, data):
        assert not self.name.endswith(".shard")
        real(self, data)

    source = f"{cloud.url}/run"
    (saved,) = run_job(source, [1], **cloud.options)
    real = buckets.BucketPath.write_nonatomic
    monkeypatch.setattr(buckets.BucketPath, "write_nonatomic", upload)
    shardkeep.copy(source, f"{cloud.url}/fork", **cloud.options)
    assert restored(f"{cloud.url}/fork", **cloud.options) == (1, 1)
    shard = locate(saved.path, cloud.storage_options) / "rank-00000-0.shard"
    shard.write(shard.read(1 << 20)[:-1] + b"?")
    with pytest.raises(shardkeep.CorruptCheckpointError, match="checksum"):
        shardkeep.copy(source, f"{cloud.url}/other", **cloud.options)
    assert steps_in(f"{cloud.url}/other", **cloud.options) == []


def test_a_store_that_refuses_aws_chunked_works(bucket):
    url, options = bucket
    with Proxy(options, tls=True, by_header={"aws-chunked": 501}) as proxy:
        run_job(url, [1], storage_options=proxy.options)
        with locate(f"{url}/file", proxy.options).open_atomic(6 << 20) as writer:
            writer.write_at(bytes(6 << 20), 0)
    assert not proxy.injected and restored(url, storage_options=options) == (1, 1)


def test_a_store_that_refuses_checksums_is_told_the_option_that_works(bucket):
    url, options = bucket
    with Proxy(options, tls=True, by_header={"x-amz-checksum": 501}) as proxy:
        with pytest.raises(shardkeep.StorageError) as refusal:
            run_job(url, [1], storage_options=proxy.options)
        advised = json.loads("{" + re.search(r'`("config_kwargs.*?)`', str(refusal.value))[1] + "}")
        run_job(url, [1, 2], keep_last=1, storage_options=proxy.options | advised)
    assert steps_in(url, storage_options=options) == [2]


def test_the_store_checks_each_upload(bucket, monkeypatch):
    url, options = bucket
    if not s3.minio():
        needs.missing("MinIO")
    monkeypatch.setattr(s3_path, "zlib_ng", types.SimpleNamespace(crc32=lambda data: 1))
    with pytest.raises(shardkeep.StorageError):
        locate(f"{url}/file", options, None, Deadline(1)).write(b"data")
    assert locate(url, options).list() == {}


@pytest.fixture
def credential_service():
    """Refuses with the statuses in `refusals`, and then gives out credentials for S3 and GCS."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            keys = {"AccessKeyId": s3.KEY, "SecretAccessKey": s3.SECRET, "Token": None}
            keys |= {"Expiration": "2099-01-01T00:00:00Z", "access_token": "t", "expires_in": 3600}
            status = server.refusals.pop() if server.refusals else 200
            text = (
                json.dumps(keys).encode() if status == 200 else self.responses[status][0].encode()
            )
            self.send_response_only(status)
            self.send_header("Content-Length", len(text))
            self.end_headers()
            self.wfile.write(text)

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refusals, server.url = [], f"http://127.0.0.1:{server.server_port}/token"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def without_keys(bucket, monkeypatch, tmp_path):
    """The options of a new client, which must find its credentials by itself."""
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return {"endpoint_url": bucket[1]["endpoint_url"], "skip_instance_cache": True}


@SLOW
def test_a_throttled_credential_service_is_waited_for_on_s3(
    bucket, without_keys, credential_service, monkeypatch
):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", credential_service.url)
    credential_service.refusals += [429] * 7
    run_job(bucket[0], [1], storage_options=without_keys)
    assert not credential_service.refusals


@SLOW
def test_a_throttled_credential_service_is_waited_for_on_gcs(request, credential_service):
    cloud, kinds = clouds.Bucket.new("gs", request), needs.module("google.oauth2.credentials")
    token = kinds.Credentials(None, "refresh", None, credential_service.url, "client", "secret")
    credential_service.refusals += [429] * 7
    run_job(cloud.url, [1], storage_options=cloud.storage_options | {"token": token})
    assert not credential_service.refusals


@SLOW
def test_a_throttled_credential_service_is_waited_for_on_azure(request):
    errors, asked = needs.module("azure.core.exceptions"), []
    if (
        "account_host"
        not in signature(needs.module("adlfs").AzureBlobFileSystem.__init__).parameters
    ):
        needs.missing("an adlfs with `account_host`; an older one would ask the real Azure")

    class Credential:
        async def get_token(self, *scopes, **options):
            asked.append(scopes)
            if len(asked) < 5:
                raise errors.ClientAuthenticationError("Unexpected response: Too Many Requests")
            return needs.module("azure.core.credentials").AccessToken("token", 1 << 40)

        async def close(self):
            """adlfs calls this at exit."""

    with clouds.Bucket.new("az", request).behind(lambda *_: 404, tls=True) as store:
        where = {"account_name": "shardkeep", "account_host": f"127.0.0.1:{store.port}"}
        with pytest.raises(FileNotFoundError):
            locate(f"{store.url}/file", where | {"credential": Credential()}).read(9)
    assert len(asked) >= 5


@SLOW
def test_keys_that_are_rotated_are_found(bucket, without_keys):
    def store_keys(key):
        text = f"[default]\naws_access_key_id={key}\naws_secret_access_key={s3.SECRET}\n"
        Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(text)

    url, options = bucket
    store_keys("old-key")
    with Proxy(options, lambda *_: 204) as proxy:
        file = locate(f"{url}/file", without_keys | {"endpoint_url": proxy.url})
        file.remove()
        proxy.fault, proxy.by_header = lambda *_: None, {"old-key": "expired"}
        threading.Timer(0.5, store_keys, [s3.KEY]).start()  # The new ones come a little late.
        file.write(b"data")
    assert locate(f"{url}/file", options).read(9) == b"data"


def test_credentials_that_expire_for_a_while_are_waited_for(cloud):
    faults_left = []
    with cloud.behind(lambda *_: (faults_left and faults_left.pop()) or None) as store:
        (file := place(store, "file")).write(b"data")
        for call in (file.stat, lambda: file.read(9), lambda: file.write(b"more")):
            faults_left += ["expired"] * 3
            call()
    assert place(cloud, "file").read(9) == b"more"


def test_a_client_that_has_been_replaced_is_freed(cloud, monkeypatch):
    monkeypatch.setattr(buckets, "_RENEWAL_SECONDS", -1)
    file, clients = place(cloud, "file"), []
    for _ in range(3):
        file._current_client()
        file._client.is_stale = True
        file.write(b"data")
        clients.append(weakref.ref(file._current_client()))
    assert file.read(9) == b"data"
    gc.collect()
    assert clients[0]() is None and clients[-1]()


@pytest.mark.parametrize("keys", [{}, {"key": "mistyped", "secret": "mistyped"}])
def test_credentials_that_have_never_worked_are_not_waited_for(bucket, without_keys, keys):
    if keys and not s3.minio():
        needs.missing("MinIO")
    with pytest.raises(shardkeep.StorageError, match="Check the permissions or credentials"):
        shardkeep.Checkpointer(f"{bucket[0]}/run", storage_options=without_keys | keys)


def live_through(root, outside, options):
    with shardkeep.Checkpointer(root, keep_last=1, **options) as job:
        assert job.resume(faults.blank()) is None
        job.save(1, state_of(1, size=2_000_000))
    shardkeep.export(root, f"{root}/out/model.pt", **options)
    shardkeep.copy(root, f"{root}/fork", **options)
    assert restored(root, 2_000_000, **options) == (1, 1)
    with shardkeep.Checkpointer(root, keep_last=1, **options) as job:
        job.resume(faults.blank(2_000_000))
        job.save(2, state_of(2))
    assert steps_in(root, **options) == [2]
    with pytest.raises(shardkeep.StorageError, match="Check the permissions"):
        shardkeep.checkpoints(outside, **options)


@SLOW
@pytest.mark.parametrize("client", ["s3fs", "pyarrow"])
def test_the_documented_policy_is_enough(bucket, client):
    if not s3.minio():
        needs.missing("MinIO")
    (url, options), page = bucket, Path(__file__).parents[3] / "docs/storage.md"
    name, endpoint = url.removeprefix("s3://"), options["endpoint_url"]
    policy = re.search(r"```json\n(.*?)```", page.read_text(), re.DOTALL)[1]
    service = botocore.session.Session().create_client("sts", endpoint_url=endpoint)
    keys = service.assume_role(
        RoleArn="arn:aws:iam::0:role/tests",
        RoleSessionName="tests",
        Policy=policy.replace(":::bucket", f":::{name}"),
    )["Credentials"]
    key, secret, token = keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"]
    if client == "s3fs":
        limited = {"storage_options": options | {"key": key, "secret": secret, "token": token}}
    else:
        arrow = needs.module("pyarrow.fs").S3FileSystem(
            access_key=key,
            secret_key=secret,
            session_token=token,
            endpoint_override=endpoint,
            region="us-east-1",
        )
        limited = {"filesystem": arrow}
    live_through(f"{url}/team", f"{url}/others", limited)


@SLOW
def test_a_root_works_if_nothing_outside_it_may_be_named(cloud):
    def outside(method, path):
        return (
            None if "team/" in path or re.search("batch|delete|upload_id|resumable", path) else 403
        )

    with cloud.behind(outside) as limited:
        live_through(f"{cloud.url}/team", f"{cloud.url}/others", limited.options)


def test_a_file_that_may_not_be_read_is_not_taken_for_absent(cloud):
    place(cloud, "run/file").write(b"data")
    with cloud.behind(lambda _, path: None if "prefix=" in path else 403) as lists_only:
        for look in (lambda it: it.stat(), lambda it: it.read(9)):
            with pytest.raises(shardkeep.StorageError, match="Check the permissions"):
                look(place(lists_only, "run/file"))
            with pytest.raises(FileNotFoundError):
                look(place(lists_only, "run/fil"))
