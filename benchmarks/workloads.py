"""The states that are measured. Each is built on every rank of a running group."""

import functools
import math

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from examples.gpt import GPT

GPT2 = {"vocabulary": 50257, "context": 1024, "width": 768, "heads": 12, "layers": 12}


class Workload:
    """A state, the memory that it has on this rank, and a copy to check a restore against."""

    def __init__(self, state, tensors):
        self.state = state
        self.locals = [(t.to_local() if isinstance(t, DTensor) else t).detach() for t in tensors]
        self.copies = [tensor.clone() for tensor in self.locals]
        self.nbytes = sum(tensor.nbytes for tensor in self.locals)

    def change(self):
        for tensor, copy in zip(self.locals, self.copies, strict=True):
            copy.copy_(tensor.add_(1))
        self._finish()

    def forget(self):
        for tensor in self.locals:
            tensor.zero_()
        self._finish()

    def _finish(self):
        """Or the next timed call would pay for the queued work."""
        if self.locals[0].is_cuda:
            torch.cuda.synchronize()

    def check(self):
        if not all(map(torch.equal, self.locals, self.copies)):
            raise AssertionError("the restored state differs from the saved one")


@functools.cache
def mesh(device="cpu"):
    return dist.init_device_mesh(device, (dist.get_world_size(),))


def gpt2_shapes():
    with torch.device("meta"):
        return {name: tuple(p.shape) for name, p in GPT(**GPT2).named_parameters()}


def tensor(shape, seed, dim, device="cpu"):
    """Random values that depend on the seed alone: whole, or this rank's part along `dim`."""
    full = torch.empty(shape).uniform_(generator=torch.Generator().manual_seed(seed))
    if dim is None:
        return full.to(device)
    dim = min(dim, len(shape) - 1)
    size = -(-shape[dim] // dist.get_world_size())
    start = min(shape[dim], size * dist.get_rank())
    local = full.narrow(dim, start, min(size, shape[dim] - start)).contiguous().clone().to(device)
    return DTensor.from_local(
        local, mesh(device), [Shard(dim)], shape=full.shape, stride=full.stride(), run_check=False
    )


def of_shapes(entries, shapes, dim, device="cpu"):
    seeds = iter(range(1 << 30))
    state = {
        entry: {name: tensor(shape, next(seeds), dim, device) for name, shape in shapes.items()}
        for entry in entries
    }
    return Workload(state, [t for entry in state.values() for t in entry.values()])


def large(dim=0, device="cpu", size=1.0):
    """The shapes of GPT-2 124M and two AdamW moments: 444 tensors, 1.49 GB.

    With `size`, each tensor has that fraction of its rows.
    """
    shapes = {
        name: (math.ceil(size * rows), *rest) for name, (rows, *rest) in gpt2_shapes().items()
    }
    return of_shapes(("model", "exp_avg", "exp_avg_sq"), shapes, dim, device)


def weights():
    """The first third of Large: 0.5 GB."""
    return of_shapes(("model",), gpt2_shapes(), 0)


def many(device="cpu"):
    """10,002 tensors of 16 KiB."""
    shapes = {f"layers.{i}.weight": (64, 64) for i in range(3334)}
    return of_shapes(("model", "exp_avg", "exp_avg_sq"), shapes, 0, device)


def untrained(config, device="cpu"):
    """The model under FSDP2, and its AdamW."""
    torch.manual_seed(0)
    model = GPT(**config).to(device)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh(device))
    return model, torch.optim.AdamW(model.parameters())


def _live(config, device="cpu"):
    """The same after one real step."""
    model, optimizer = untrained(config, device)
    model(torch.zeros(1, 4, dtype=torch.long, device=device)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    moments = [s[key] for s in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return Workload({"model": model, "optimizer": optimizer}, [*model.parameters(), *moments])


def fsdp2(device="cpu"):
    """Large as live objects."""
    return _live(GPT2, device)


def small_fsdp2():
    """Live objects with 304 parameters of at most 64 KiB."""
    return _live({"vocabulary": 256, "context": 32, "width": 64, "heads": 4, "layers": 25})
