"""Fixtures that every test may use, and the settings that keep all tests on loopback."""

import gc
import re
import signal
import uuid

import fsspec
import hypothesis
import pytest

from harness import clouds, gpu, loopback, s3
from harness.ranks import Groups
from shardkeep.shard_io.storage import resending

loopback.apply()
# Property tests are seeded, and a busy machine does not fail them.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` makes Python ignore it.

_ALL_SLOW = re.compile(r"^pytestmark = \[?\s*pytest\.mark\.slow\b", re.MULTILINE)


def pytest_ignore_collect(collection_path, config):
    """The quick run does not import a file whose tests are all slow, nor so its frameworks."""
    is_quick_run = config.option.markexpr == "not slow"
    if is_quick_run and collection_path.match("test_*.py"):
        return bool(_ALL_SLOW.search(collection_path.read_text("utf-8"))) or None
    return None


def pytest_collection_finish():
    """What has been imported stays, so the garbage collector need not walk it again and again."""
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    """`tests/devices` needs a GPU of either kind. With one, tests marked `host` are left out."""

    def is_wanted(item):
        if not gpu.KIND:
            return item.path.parent.name != "devices"
        return not (
            item.get_closest_marker("host")
            or (not gpu.IS_SIMULATED and item.get_closest_marker("simulated"))
        )

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True, scope="module")
def default_device(request):
    """With a GPU, the tensors of the tests outside `tests/devices` are made on it."""
    with gpu.by_default(request.path.parent.name != "devices"):
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture(scope="session")
def gs_server():
    with clouds.serve_gcs() as port:
        yield port


@pytest.fixture(scope="session")
def az_server():
    with clouds.serve_azure() as port:
        yield port


@pytest.fixture
def bucket(s3_server):
    """The URL of an empty bucket, and the `storage_options` that reach it."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3", **s3_server).mkdir(name)
    return f"s3://{name}", s3_server


@pytest.fixture(autouse=True, scope="session")
def _usual_wait_to_resend():
    """On a busy machine a slow request would be sent twice, and its copy could land at any time."""
    usual, resending.LEAST_WAIT = resending.LEAST_WAIT, 200
    return usual


@pytest.fixture
def resends(_usual_wait_to_resend, monkeypatch):
    """Slow requests are sent again, as they are outside the tests."""
    monkeypatch.setattr(resending, "LEAST_WAIT", _usual_wait_to_resend)


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(size, function, *args)` calls `function(rank, *args)` in real processes."""
    groups = Groups()
    yield groups
    groups.close()
