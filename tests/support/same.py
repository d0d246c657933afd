"""Equality as a checkpoint promises it: the same types, the same order and the same bits."""

import dataclasses
import struct
import warnings
from collections import deque
from contextlib import contextmanager

import numpy as np
import torch

from shardkeep import CheckpointWarning


def bits(tensor):
    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dense.itemsize == 1:  # torch 2.9 cannot copy a float4.
        dense = dense.view(torch.uint8)
    dense = dense.contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted, path="state"):
    assert type(got) is type(wanted), f"{path}: {type(got)} is not {type(wanted)}"
    if isinstance(got, torch.Tensor):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), path
        assert bits(got) == bits(wanted), f"{path}: {got} is not {wanted}"
    elif isinstance(got, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), path
        assert got.tobytes() == wanted.tobytes(), f"{path}: {got} is not {wanted}"
    elif isinstance(got, dict):
        assert_same(list(got), list(wanted), f"the keys of {path}")
        for key, one, two in zip(got, got.values(), wanted.values(), strict=True):
            assert_same(one, two, f"{path}/{key}")
    elif isinstance(got, list | tuple | deque):
        assert len(got) == len(wanted), f"{path}: {got} is not {wanted}"
        for i, (one, two) in enumerate(zip(got, wanted, strict=True)):
            assert_same(one, two, f"{path}/{i}")
    elif isinstance(got, float | complex):
        one, two = (struct.pack("2d", z.real, z.imag) for z in (got, wanted))
        assert one == two, f"{path}: {got} is not {wanted}"
    elif dataclasses.is_dataclass(got):
        for field in dataclasses.fields(got):
            name = field.name
            assert_same(getattr(got, name), getattr(wanted, name), f"{path}/{name}")
    else:
        assert got == wanted, f"{path}: {got!r} is not {wanted!r}"


def by_key(tree):
    """The tree with plain, sorted dicts, for where order means nothing."""
    if isinstance(tree, dict):
        return {key: by_key(tree[key]) for key in sorted(tree, key=str)}
    return [by_key(item) for item in tree] if isinstance(tree, list) else tree


@contextmanager
def warned():
    """Collects the text of Shardkeep's warnings, in a test or on a rank."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if w.category is CheckpointWarning]
