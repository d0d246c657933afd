"""Mutated files give only our own errors. FUZZ_ROUNDS and FUZZ_SEED vary the run."""

import argparse
import collections
import datetime as dt
import fractions
import io
import os
import pathlib
import uuid
import zipfile

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import shardkeep
from harness import needs
from tests.formats import mutations
from tests.formats.crafted import dcp_files, saved, unzipped, zipped
from tests.formats.samples import values
from tests.released import format_1
from tests.support import sweeps

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is",
    "ignore:Sparse",
    "ignore:torch.quantize_per",
    "ignore:TypedStorage",
)

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))


def weights():
    return {"x": torch.arange(6.0).view(2, 3), "b": torch.arange(2), "none": torch.ones(0, 2)}


def state():
    base = torch.arange(12.0).view(3, 4)
    views = [base.T, base[1:, ::2], base[0].expand(2, 4), torch.nn.Parameter(base)]
    return weights() | {"views": views, "values": values()}


class Settings(dict):
    pass


class Tagged(torch.Tensor):
    pass


Point = collections.namedtuple("Point", "x y")


def objects():
    return {
        "x": [argparse.Namespace(a=torch.ones(1)), Settings(a=1), Point(1, 2), format_1.Phase.WARM],
        "held": [collections.deque([1], 2), collections.defaultdict(list, a=[]), frozenset([1])],
        "keys": {Point(1, 2): 1, format_1.Phase.WARM: 2, dt.date(2026, 1, 2): 3},
        "times": [dt.datetime(2026, 1, 2, tzinfo=dt.timezone.utc), dt.timedelta(1), dt.time(1)],
        "others": [range(3), slice(1), fractions.Fraction(1, 3), uuid.UUID(int=1)],
        "files": [pathlib.PurePosixPath("a"), io.BytesIO(b"a")],
    }


def numpy_values():
    fields = [("at", "<i4"), ("point", "f4", (2,))]
    arrays = [np.ones((2, 3)).T, np.ones((2, 1, 2)).swapaxes(0, 1), np.ones(1, fields)]
    scalars = [np.float32(1), np.str_("a"), np.datetime64("2026-01-02")]
    return {"x": [*arrays, *scalars, np.random.default_rng(0)], np.int64(1): 1}


def composites():
    eye, scales, zeros = torch.eye(2), torch.ones(2), torch.zeros(2, dtype=torch.int64)
    quantized = [
        torch.quantize_per_tensor(eye, 0.1, 0, torch.qint8),
        torch.quantize_per_channel(eye, scales, zeros, 0, torch.quint8),
    ]
    return {"x": [eye.to_sparse(), eye.to_sparse_csr(), *quantized]}


def subclasses():
    return {"x": TwoTensor(torch.ones(2), torch.zeros(2)), "y": torch.ones(2).as_subclass(Tagged)}


def with_records():
    records = unzipped(saved(weights())) | {"archive/a.npy": b"1234", "card.json": b'{"a": [1]}'}
    return zipped(records, zipfile.ZIP_STORED)


def exported(folder, name):
    tied = weights()
    shardkeep.export(tied | {"tied": tied["x"]}, f"{folder}/{name}", metadata={"by": ["me", 1]})
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


SAMPLES = {
    "zip": lambda folder: saved(state()),
    "zip in protocol 5": lambda folder: saved(state(), pickle_protocol=5),
    "zip with metadata": lambda folder: exported(folder, "a.pt")["a.pt"],
    "zip with added records": lambda folder: with_records(),
    "objects": lambda folder: saved(objects()),
    "objects in protocol 4": lambda folder: saved(objects(), pickle_protocol=4),
    "NumPy": lambda folder: saved(numpy_values()),
    "NumPy in protocol 5": lambda folder: saved(numpy_values(), pickle_protocol=5),
    "module": lambda folder: saved({"x": torch.nn.Sequential(torch.nn.BatchNorm1d(1))}),
    "sparse and quantized": lambda folder: saved(composites()),
    "subclasses": lambda folder: saved(subclasses()),
    "DCP with a subclass": lambda folder: dcp_files(folder, {"x": subclasses()["x"]}),
    "legacy": lambda folder: saved(state(), _use_new_zipfile_serialization=False),
    "safetensors": lambda folder: needs.module("safetensors.torch").save(weights(), {"by": "me"}),
    "sharded safetensors": lambda folder: exported(folder, ""),
    "DCP": lambda folder: dcp_files(
        folder, weights() | {"o": {"state": {0: {"n": 1}}, "param_groups": [{"params": [0]}]}}
    ),
}
QUICK = ("zip", "objects", "safetensors", "DCP")


@pytest.mark.parametrize("kind", [it if it in QUICK else sweeps.slow(it) for it in SAMPLES])
def test_a_mutated_file_gives_only_our_own_errors(child, tmp_path, kind):
    (tmp_path / "sample").mkdir()
    sample = SAMPLES[kind](tmp_path / "sample")
    seeds = range(SEED * ROUNDS, (SEED + 1) * ROUNDS)
    opened = sum(child.run(mutations.attempt, seed, tmp_path / "a", sample) for seed in seeds)
    assert 0 < opened < ROUNDS  # The mutations get past the checksums, and do harm.
