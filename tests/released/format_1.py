"""What the checkpoints in `format-1/` hold. Neither they nor these values may change.

They were written by `python -m tests.released.format_1`.
"""

import argparse
import dataclasses
import datetime as dt
import enum
import pathlib
import random
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard

import shardkeep
from harness.ranks import Group

FOLDER = pathlib.Path(__file__).parent / "format-1"
Point = namedtuple("Point", "x y")
DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)


class Phase(enum.Enum):
    WARM = 1
    COLD = "cold"


@dataclasses.dataclass
class Config:
    rate: float
    phase: Phase


def values():
    return {
        "scalars": [
            None,
            True,
            -5,
            2**64 - 1,
            -(2**100),
            0.1,
            float("nan"),
            1 - 2j,
            "é\ud800",
            b"\0",
        ],
        "containers": [(), {1}, frozenset({"a"}), deque([1], 3), Counter("aab"), bytearray(b"x")],
        "mappings": [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), {(1, 2): 3, None: {}}],
        "keys": {1: "int", "1": "str", 2.5: "float"},
        "classes": [Point(1, 2), Config(0.5, Phase.COLD), argparse.Namespace(a=1)],
        "namespace": types.SimpleNamespace(a=1),
        "numpy": [np.arange(6).reshape(2, 3), np.float32(1.5), np.array(["ab", "c"])],
        "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])],
        "times": [
            dt.date(2026, 1, 2),
            dt.datetime(2026, 1, 2, 3, 4, tzinfo=dt.timezone.utc),
            dt.time(3, 4),
            dt.timedelta(1, 2, 3),
        ],
        "others": [pathlib.PurePosixPath("a/b"), range(1, 9, 2), Decimal("1.10"), Fraction(1, 3)],
        "identifier": uuid.UUID(int=7),
    }


def generators(seed):
    return [
        torch.Generator().manual_seed(seed),
        random.Random(seed),
        np.random.default_rng(seed),
        np.random.RandomState(seed),
    ]


def tensors():
    dense = {name: torch.arange(6.0).to(getattr(torch, name)) for name in DTYPES.split()}
    return dense | {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}


def training(sharded, steps):
    """A model with tied weights, whose few steps are exact in floating point on any machine."""
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 5, bias=False)
    )
    model[2].weight = model[0].weight
    for parameter in model.parameters():
        parameter.data = steps * torch.arange(float(parameter.numel())).view_as(parameter)
    if sharded:
        size = torch.distributed.get_world_size()
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4], gamma=0.5)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = parameter.detach() + 1
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def own(rank):
    columns = torch.arange(12.0).view(2, 6)[:, 3 * rank : 3 * rank + 3]
    return {
        "columns": shardkeep.Sharded(columns, (2, 6), (0, 3 * rank)),
        "declared": shardkeep.PerRank({"position": 10 + rank, "seen": torch.arange(rank + 1)}),
        "differs": torch.full((2,), rank),
    }


def write(rank):
    state = training(sharded=True, steps=2) | own(rank)
    with shardkeep.Checkpointer(FOLDER / "ranks") as checkpointer:
        checkpointer.save(2, state, metrics={"loss": 0.25}, metadata={"note": ["é", 1]})
    if rank == 0:
        everything = {"values": values(), "generators": generators(1), "tensors": tensors()}
        shardkeep.save(everything, FOLDER / "values", collective=False)


if __name__ == "__main__":
    from tests.released import format_1

    FOLDER.mkdir()
    with Group(2) as group:
        group.run(format_1.write)
