import pytest

from tests.support.nodes import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
