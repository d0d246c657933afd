"""What the tests of the launchers share."""

import pytest

from harness.ranks import Group


@pytest.fixture(scope="session")
def lightning_ranks():
    """Lightning changes much that is global, so its two ranks are not shared with other tests."""
    with Group(2) as group:
        yield group
