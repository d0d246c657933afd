"""What the checkpoints in `format-2/` hold. Neither they nor these values may change.

They were written by `python -m tests.released.format_2`.
"""

import collections
import dataclasses
import enum
import io
import pathlib

import torch
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import shardkeep
from harness.ranks import Group

FOLDER = pathlib.Path(__file__).parent / "format-2"


class Rounding(enum.Enum):
    NEAREST = "nearest"


@dataclasses.dataclass(frozen=True)
class Recipe:
    rounding: Rounding


class Blocks(torch.Tensor):
    """Codes, a scale for each row and a table for the whole; or with no scale, just the codes."""

    def __new__(cls, codes, scale=None, table=None):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale=None, table=None):
        self.codes, self.scale, self.table = codes, scale, table
        self.recipe = Recipe(Rounding.NEAREST)

    def __tensor_flatten__(self):
        return ["codes"] if self.scale is None else ["codes", "scale", "table"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        it = args[0]
        if func is not torch.ops.aten.slice.Tensor or args[1]:
            raise NotImplementedError(func)
        return Blocks(it.codes[args[2] : args[3]], it.scale[args[2] : args[3]], it.table)


CLASSES = [Blocks, Recipe, Rounding]


class Config(dict):
    pass


def blocks(rows=slice(None)):
    codes = torch.arange(12, dtype=torch.int8).view(4, 3)
    return Blocks(codes[rows], torch.arange(4.0)[rows] + 1, torch.ones(2))


def wrapped(rows=slice(None)):
    return Blocks(torch.arange(12.0).view(4, 3)[rows])


def tensors():
    dense = torch.eye(3) * torch.arange(1.0, 4)
    scales, zeros = torch.tensor([0.5, 0.25, 1]), torch.tensor([0, 1, 2])
    return {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "per tensor": torch.quantize_per_tensor(dense, 0.5, 1, torch.quint8),
        "per channel": torch.quantize_per_channel(dense, scales, zeros, 1, torch.qint8),
        "turned": torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
    }


def values():
    noted = collections.OrderedDict(a=1)
    noted._metadata = {"": {"version": 1}, "a": {"device": torch.device("cpu")}}
    buffer = io.BytesIO(b"abc")
    buffer.seek(1)
    return {
        "config": Config(a=1),
        "others": [slice(2), torch.sparse_coo],
        "noted": noted,
        "buffer": buffer,
    }


def model():
    made = torch.nn.Linear(2, 2)
    made.weight.data.fill_(1), made.bias.data.fill_(2), made.weight.requires_grad_(False)
    made.register_buffer("unsaved", torch.arange(3.0), persistent=False)
    return made


def sharded(make, rank):
    mesh = init_device_mesh("cpu", (2,))
    spec = DTensor.from_local(torch.empty(2, 3), mesh, [Shard(0)])._spec
    return DTensor(make(slice(2 * rank, 2 * rank + 2)), spec, requires_grad=False)


def write(rank):
    state = {"blocks": sharded(blocks, rank), "wrapped": sharded(wrapped, rank), "whole": blocks()}
    state |= {"tensors": tensors(), "values": values(), "model": shardkeep.Trainable(model())}
    shardkeep.save(state, FOLDER / "ranks")


if __name__ == "__main__":
    from tests.released import format_2

    FOLDER.mkdir()
    with Group(2) as group:
        group.run(format_2.write)
