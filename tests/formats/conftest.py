import contextlib
import sys

import pytest

from tests.formats.capped import Child


@pytest.fixture(scope="session")
def child():
    if sys.platform != "linux":
        pytest.skip("Only Linux enforces the cap on memory.")
    with contextlib.closing(Child()) as process:
        yield process
