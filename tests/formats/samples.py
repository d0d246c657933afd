"""Trees to write, and an exact comparison of what comes back."""

import contextlib
import os
import struct
from collections import Counter, OrderedDict

import torch

import shardkeep
from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES
from shardkeep.formats import hub_layout, trees, writing
from shardkeep.formats.opening import open_foreign
from shardkeep.offline import sharded_folder
from shardkeep.offline.export_ranks import ExportRanks
from shardkeep.shard_io.storage.paths import locate


def noise(dtype, *shape):
    """Random bits, so NaN payloads too."""
    count = torch.Size(shape).numel() * ITEM_SIZES[dtype]
    bits = torch.randint(2 if dtype == "bool" else 256, (count,), dtype=torch.uint8)
    if not count:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return bits.view(getattr(torch, dtype)).view(shape)


def tensors(dtypes=ITEM_SIZES):
    shapes = [(3, 5), (), (0,), (2, 0, 3)]
    return {f"{dtype}{shape}": noise(dtype, *shape) for dtype in dtypes for shape in shapes}


def values():
    module = OrderedDict(weight=torch.ones(2))
    module._metadata = OrderedDict({"": {"version": 2}})
    return {
        "module": module,
        "bytes": [b"", b"\x00\xff", bytearray(), bytearray(b"\xfe")],
        "ints": [0, -1, 2**31, -(2**63), 2**2039 - 1, True],
        "floats": (float("nan"), -0.0, 1 + 2j),
        "text": ["", "\ud800", "naïve 🙂"],
        "keys": {1: 1, (2, "a"): 2, None: 3, 1.5: 4, b"": 5},
        "empty": [{}, [], (), set(), OrderedDict(), Counter()],
        "others": [{1, 2}, Counter({3: 1}), torch.bfloat16, torch.device("cpu"), torch.Size([2])],
    }


def bits(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def assert_same(got, want, path="state"):
    assert type(got) is type(want), path
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        assert torch.equal(bits(got), bits(want)), path
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), path
        assert getattr(got, "_metadata", None) == getattr(want, "_metadata", None), path
        for key in want:
            assert_same(got[key], want[key], f"{path}/{key!r}")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), path
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    elif isinstance(want, float):
        assert struct.pack("d", got) == struct.pack("d", want), path
    else:
        assert got == want, path


def placeholders(tree):
    """The tree with a `StoredTensor` for each tensor, which `fill` reads."""
    seen = {}

    def change(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return seen.setdefault(
            id(leaf), StoredTensor(trees.dtype_name(leaf), tuple(leaf.shape), leaf)
        )

    return trees.map_leaves(tree, change)


def fill(reads):
    for tensor, box, target in reads:
        bits(target).copy_(bits(tensor[boxes.slices(box)]))


def write(tree, path, options=None, metadata=None, fill=fill):
    location, metadata = locate(path, options), metadata or {}
    if os.path.isdir(path):
        location /= hub_layout.INDEX
    if location.name.endswith(hub_layout.INDEX_SUFFIX):
        alone = ExportRanks.alone(location.deadline)
        sharded_folder.write(alone, tree, fill, location, metadata=metadata)
    else:
        writing.write(tree, fill, location, metadata=metadata)


def opened(path, options=None):
    return contextlib.closing(open_foreign(locate(path, options)))


def read(path, options=None):
    return shardkeep.load(path, storage_options=options)


def flip(path, marker):
    """Change one bit in the middle of where `marker` lies in a file."""
    data = bytearray(path.read_bytes())
    data[data.index(marker) + len(marker) // 2] ^= 1
    path.write_bytes(data)
