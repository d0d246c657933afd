"""Writes `format-3/`: a run of two ranks, whose first checkpoint retention has thinned."""

from pathlib import Path

import torch

import shardkeep
from harness.ranks import Group

FOLDER = Path(__file__).parent / "format-3"


def state(step):
    weights = torch.arange(6000.0) + step
    return {"optimizer": {"tied": weights, "moment": torch.arange(20_000.0)}, "model": weights}


def write(rank):
    with shardkeep.Checkpointer(
        FOLDER / "run", keep_last=1, keep_every=2, keep_only="model"
    ) as job:
        job.save(2, state(2))
        job.save(3, {"model": state(3)["model"]})


if __name__ == "__main__":
    from tests.released import format_3

    FOLDER.mkdir()
    with Group(2) as group:
        group.run(format_3.write)
