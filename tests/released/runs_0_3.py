"""Writes `format-3/runs.zip`: the runs of `runs_0_2`, and a large one, as 0.3.0 stored them.

It was written by `python -m tests.released.runs_0_3`. Neither it nor these values may change.
"""

import pathlib
import shutil
import tempfile
from unittest import mock

import torch

import shardkeep
from shardkeep.local_tier.backend import LocalTierBackend
from tests.released import runs_0_2

ARCHIVE = pathlib.Path(__file__).parent / "format-3/runs.zip"


def large(step):
    """Both entries have files of their own."""
    return {key: torch.full((1 << 20,), step + it) for key, it in (("model", 0.5), ("moment", 1.0))}


def write_large(root):
    """Two jobs, of which the second has thinned the first one's checkpoint."""
    for step in (2, 3):
        with shardkeep.Checkpointer(root, keep_last=1, keep_every=2, keep_only="model") as job:
            job.resume(large(0))
            job.save(step, large(step), metrics={"loss": 1 / step})


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(LocalTierBackend, "flush_for_close"):  # As if it had been killed.
            runs_0_2.write_nodes(pathlib.Path(folder, "nodes"))
        runs_0_2.write_marked(pathlib.Path(folder, "marked"))
        write_large(pathlib.Path(folder, "large"))
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)
