"""Mutated files give only our own errors. FUZZ_ROUNDS and FUZZ_SEED vary the run."""

import os

import pytest
import torch

import shardkeep
from tests.shard_io.formats import mutations
from tests.shard_io.formats.crafted import dcp_files, saved
from tests.shard_io.formats.samples import values
from tests.support import needs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))


def weights():
    return {"x": torch.arange(6.0).view(2, 3), "b": torch.arange(2), "none": torch.ones(0, 2)}


def state():
    base = torch.arange(12.0).view(3, 4)
    views = [base.T, base[1:, ::2], base[0].expand(2, 4), torch.nn.Parameter(base)]
    return weights() | {"views": views, "values": values()}


def exported(folder, name):
    tied = weights()
    shardkeep.export(tied | {"tied": tied["x"]}, f"{folder}/{name}", metadata={"by": ["me", 1]})
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


SAMPLES = {
    "zip": lambda folder: saved(state()),
    "zip in protocol 5": lambda folder: saved(state(), pickle_protocol=5),
    "zip with metadata": lambda folder: exported(folder, "a.pt")["a.pt"],
    "legacy": lambda folder: saved(state(), _use_new_zipfile_serialization=False),
    "safetensors": lambda folder: needs.module("safetensors.torch").save(weights(), {"by": "me"}),
    "sharded safetensors": lambda folder: exported(folder, ""),
    "DCP": lambda folder: dcp_files(
        folder, weights() | {"o": {"state": {0: {"n": 1}}, "param_groups": [{"params": [0]}]}}
    ),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_mutated_file_gives_only_our_own_errors(child, tmp_path, kind):
    (tmp_path / "sample").mkdir()
    sample = SAMPLES[kind](tmp_path / "sample")
    seeds = range(SEED * ROUNDS, (SEED + 1) * ROUNDS)
    opened = sum(child.run(mutations.attempt, seed, tmp_path / "a", sample) for seed in seeds)
    assert 0 < opened < ROUNDS  # The mutations get past the checksums, and do harm.
