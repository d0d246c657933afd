"""Sweeps of which `make test` takes a sample, and `make test-all` the whole."""

import pytest


def slow(*values):
    """A case for `parametrize` that the quick run leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sampled(stride):
    """Give a test the argument `every`: the stride in the quick run, and 1 in the slow one."""
    return pytest.mark.parametrize("every", [slow(1), stride])
