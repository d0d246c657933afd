"""Fixtures that every test may use, and the settings that keep all tests on loopback."""

import uuid

import fsspec
import pytest

from tests.support import loopback, s3
from tests.support.ranks import Groups

loopback.apply()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture
def bucket(s3_server):
    """The URL of an empty bucket, and the `storage_options` that reach it."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3", **s3_server).mkdir(name)
    return f"s3://{name}", s3_server


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(size, function, *args)` calls `function(rank, *args)` in real processes."""
    groups = Groups()
    yield groups
    groups.close()
