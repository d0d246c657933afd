"""What the roots in `format-1/runs.zip` hold. Neither they nor these values may change.

The archive was written by 0.1.0, with its package first on the path:

    git archive fb7fed16bd01c7becab7be1749e666b941b8c201 shardkeep | tar -x -C "$RELEASE"
    PYTHONPATH="$RELEASE:." python tests/released/runs_0_1.py
"""

import collections
import pathlib
import shutil
import tempfile

import numpy as np
import torch

import shardkeep
from tests.released import format_1

ARCHIVE = format_1.FOLDER / "runs.zip"
Transition = collections.namedtuple("Transition", "state action reward")


def frozen():
    """Large enough that `reuse_unchanged` gives it a file of its own."""
    return (torch.arange(300 * 602.0).view(300, 602) % 7)[:, ::2]


def write_reused(root):
    with shardkeep.Checkpointer(root, reuse_unchanged=True) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"frozen": frozen(), "odd": torch.arange(13) > step})


def buffers():
    """Replay buffers that are long enough to be decoded column by column."""
    steps = range(1200)
    return {
        "tuples": collections.deque(((i, i / 4, None, f"é{i}") for i in steps), 2000),
        "named": [Transition([i, (i,)], np.int64(i), np.float32(i)) for i in steps],
        "dicts": [{"a": i, "b": {"c": bytes([i % 256])}} for i in steps],
        "arrays": [(np.full((2, 2), i, "f4").T, np.zeros((0, 2))) for i in steps],
    }


def write_fabric(root):
    """0.1.0 kept the prefixes that Fabric's wrapper adds to the names of parameters."""
    import lightning

    state = format_1.training(sharded=False, steps=2)
    fabric = lightning.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(state["model"], state["optimizer"])
    shardkeep.save({"model": model, "optimizer": optimizer}, root)


if __name__ == "__main__":
    assert not ARCHIVE.exists()
    from tests.released import runs_0_1

    with tempfile.TemporaryDirectory() as folder:
        write_reused(pathlib.Path(folder, "reused"))
        shardkeep.save(runs_0_1.buffers(), pathlib.Path(folder, "buffers"))
        write_fabric(pathlib.Path(folder, "fabric"))
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)
