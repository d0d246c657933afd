import gc

import pytest


@pytest.fixture(autouse=True)
def _no_garbage():
    """An earlier test's pool is unpinned when it is collected, which the counters would show."""
    gc.collect()
