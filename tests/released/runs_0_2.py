"""What the folders in `format-2/runs.zip` hold. Neither they nor these values may change.

The archive was written by 0.2.0, with its package first on the path:

    git archive 6b13c744f729195088d59e0a4d5c61d91cc6fcd3 shardkeep | tar -x -C "$RELEASE"
    PYTHONPATH="$RELEASE:." python tests/released/runs_0_2.py
"""

import contextlib
import pathlib
import shutil
import tempfile

import pytest

import shardkeep
from tests.released.histories import BEST, blank, play, state_of
from tests.support import faults, nodes

ARCHIVE = pathlib.Path(__file__).parent / "format-2/runs.zip"
POLICY = {"keep_last": 4, "keep_best": BEST}


def share_of(step, rank, world_size):
    return nodes.share_of(step, rank, world_size, columns=4)


def write_nodes(folder):
    """A job on the nodes `a` and `b` that fails after step 3. Its `root` has only step 1."""

    def train(rank, group):
        options = {"local": folder / "ab"[rank], "process_group": group}
        with (
            contextlib.suppress(nodes.Crash),
            shardkeep.Checkpointer(folder / "root", **options) as job,
        ):
            for step in (1, 2, 3):
                job.save(step, share_of(step, rank, 2), durable=step == 1).result()
                job.wait()
            raise nodes.Crash

    faults.in_threads(2, train)


def write_marked(root):
    """Step 1 is pinned, 2 is the best, 3 is abandoned, and a job has found 5 to be damaged."""
    play(root, 1, (2, 1), 3, **POLICY)
    shardkeep.pin(root, step=1)
    play(root, -2, 4, 5, **POLICY)
    faults.flip(next(root.glob("step-00000005-*/rank-00000-0.shard")), 20)
    with shardkeep.Checkpointer(root, **POLICY) as job:
        with pytest.warns(shardkeep.CheckpointWarning, match="Fell back"):
            job.resume(blank())
        job.save(6, state_of(6), metrics={"loss": 9})


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    with tempfile.TemporaryDirectory() as folder:
        write_nodes(pathlib.Path(folder, "nodes"))
        write_marked(pathlib.Path(folder, "marked"))
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)
