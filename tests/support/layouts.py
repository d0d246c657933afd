"""One small model that really trains under every parallel layout.

Every rank sees the same batches, so each layout follows the unsharded run up to rounding.
`whole()` gathers a layout's state with torch's own means, and never with Shardkeep's.
"""

import copy
import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

import shardkeep
from harness.gpu import DEVICE, KIND
from tests.support.same import by_key

LAYERS = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5, bias=False)
        self.register_buffer("gain", torch.ones(5))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.gain


class Net(nn.Module):
    """Its 9, 5 and 2 rows leave uneven pieces on 2 ranks, and empty ones on 3 and 4."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__()
        self.embed = nn.Embedding(9, 5)
        self.layers = nn.ModuleDict({str(i): Block() for i in range(LAYERS)})
        self.head = nn.Linear(5, 2)
        for block in self.layers.values():
            block.gain.uniform_(0.5, 1)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.layers.values():
            x = block(x)
        return self.head(x) if self.head else x

    def stage(self, index, count):
        part = copy.deepcopy(self)
        for i in range(LAYERS):
            if i * count // LAYERS != index:
                del part.layers[str(i)]
        part.embed = part.embed if index == 0 else None
        part.head = part.head if index == count - 1 else None
        return part


def batch(step):
    drawn = {"generator": torch.Generator().manual_seed(step), "device": "cpu"}
    return torch.randint(9, (8,), **drawn).to(DEVICE), torch.randn(8, 2, **drawn).to(DEVICE)


def groups(model):
    named = list(model.named_parameters())
    both = [
        {"params": [p for name, p in named if "layers" not in name], "lr": 0.01},
        {"params": [p for name, p in named if "layers" in name], "lr": 0.03, "weight_decay": 0.2},
    ]
    return [group for group in both if group["params"]]


def adamw(parameters):
    return torch.optim.AdamW(parameters, eps=1e-3, foreach=False)


def decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 + 0.5 / (1 + step))


@functools.cache
def mesh(*shape):
    return init_device_mesh(DEVICE, shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def gathered(value, group=None):
    found = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, value, group)
    return found


def unsharded(tensor):
    """torch 2.9's `full_tensor` misplaces uneven strided rows, so there join FSDP's, then TP's."""
    if torch.__version__ >= "2.13" or not hasattr(tensor.placements[0], "split_factor"):
        return tensor.full_tensor()
    rows = [None] * 4
    dist.all_gather_object(rows, tensor.to_local().detach())
    return torch.cat([rows[rank] for rank in (0, 2, 1, 3)])


def full(tree):
    if isinstance(tree, dict):
        return {key: full(value) for key, value in tree.items()}
    if isinstance(tree, torch.Tensor):
        return (unsharded(tree) if isinstance(tree, DTensor) else tree).detach().clone()
    return tree


class Single:
    """`options` is what Shardkeep's collective calls are given."""

    takes_part = True

    def __init__(self, seed=0):
        self.options = {}
        self.net = Net(seed)
        self.model = self.spread(self.net)
        self.optimizer = self.make_optimizer()
        self.scheduler = decay(self.optimizer)

    def spread(self, net):
        return net

    def make_optimizer(self):
        return adamw(groups(self.model))

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def backward(self, x, y):
        mse_loss(self.model(x), y).backward()

    def train(self, step):
        self.backward(*batch(step))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def weights(self):
        return full(self.net.state_dict())

    def moments(self):
        return {n: full(self.optimizer.state.get(p, {})) for n, p in self.net.named_parameters()}

    def rates(self):
        """Of this rank's groups, which their weight decay tells apart."""
        optimizers = getattr(self, "optimizers", None) or [self.optimizer]
        return {g["weight_decay"]: g["lr"] for one in optimizers for g in one.param_groups}

    def whole(self):
        return by_key({"weights": self.weights(), "moments": self.moments()})


class DDP(Single):
    def spread(self, net):
        return nn.parallel.DistributedDataParallel(net)


class Zero(DDP):
    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(groups(self.model), torch.optim.AdamW, eps=1e-3)

    def moments(self):
        state = self.optimizer.optim.state
        own = {n: full(state[p]) for n, p in self.net.named_parameters() if p in state}
        return {name: entry for found in gathered(own) for name, entry in found.items()}


class FSDP2(Single):
    def mesh(self):
        return mesh(dist.get_world_size())

    def spread(self, net):
        for module in (*net.layers.values(), net):
            fully_shard(module, mesh=self.mesh())
        return net


class HSDP(FSDP2):
    def mesh(self):
        return mesh(2, 2)


class FSDP2TP(FSDP2):
    """The blocks are on the 2 x 2 mesh, some strided; the rest is on a submesh."""

    def mesh(self):
        return mesh(2, 2)["outer"]

    def spread(self, net):
        for block in net.layers.values():
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh(2, 2)["inner"], plan)
        return super().spread(net)


@functools.cache
def _last_two():
    return dist.new_group(list(range(dist.get_world_size()))[-2:])


class Subgroup(FSDP2):
    """A job of the last two ranks. The others never call Shardkeep."""

    def __init__(self, seed=0):
        group = _last_two()
        self.takes_part = dist.get_rank() >= dist.get_world_size() - 2
        if self.takes_part:
            super().__init__(seed)
            self.options = {"process_group": group}

    def mesh(self):
        return dist.DeviceMesh.from_group(_last_two(), DEVICE)


class FSDP1(Single):
    original = False
    strategy = ShardingStrategy.FULL_SHARD

    def spread(self, net):
        warnings.filterwarnings("ignore", module="torch.distributed.fsdp")
        self.originals = [(name, p.detach()) for name, p in net.named_parameters()]
        return FSDP(
            net,
            auto_wrap_policy=ModuleWrapPolicy({Block}),
            device_id=next(net.parameters()).device,
            use_orig_params=self.original,
            sharding_strategy=self.strategy,
        )

    def weights(self):
        return full(self.model.state_dict())

    def moments(self):
        """`FSDP.optim_state_dict` gives wrong values on the CPU, so the shards are joined here."""
        shapes = {name: p.shape for name, p in self.originals}
        own = {
            name.replace("_fsdp_wrapped_module.", ""): self.optimizer.state.get(p, {})
            for name, p in self.model.named_parameters()
        }
        parts, found = gathered(own), {}
        for name in own:
            entries = [part[name] for part in parts if part[name]]
            unit = name.removesuffix("_flat_param")
            inside = [n for n in shapes if n.startswith(unit) and (unit or "layers" not in n)]
            start = 0
            for original in inside:
                stop = start + shapes[original].numel()
                found[original] = {"step": entries[0]["step"].clone()}
                for key in ("exp_avg", "exp_avg_sq"):
                    flat = torch.cat([entry[key].flatten() for entry in entries])
                    found[original][key] = flat[start:stop].view(shapes[original])
                start = stop
        return found


class FSDP1Original(FSDP1):
    original = True


class FSDP1GradOp(FSDP1Original):
    strategy = ShardingStrategy.SHARD_GRAD_OP


class Pipeline(Single):
    """Odd stages list their groups in the other order, and inner ones have only one."""

    per_rank = 1

    def __init__(self, seed=0):
        from torch.distributed import pipelining

        self.options = {}
        rank, size = dist.get_rank(), dist.get_world_size()
        count = size * self.per_rank
        indexes = range(rank, count, size)
        self.parts = [Net(seed).stage(index, count) for index in indexes]
        self.optimizers = [
            adamw(groups(part)[:: -1 if index % 2 else 1])
            for index, part in zip(indexes, self.parts, strict=True)
        ]
        self.schedulers = [decay(optimizer) for optimizer in self.optimizers]
        stages = [
            pipelining.PipelineStage(part, index, count, torch.device("cpu"))
            for index, part in zip(indexes, self.parts, strict=True)
        ]
        for stage in stages if torch.__version__ < "2.10" else ():
            stage._get_init_p2p_neighbors_ops = list  # This warm-up for NCCL makes gloo abort.
        if self.per_rank == 1:
            self.schedule = pipelining.ScheduleGPipe(stages[0], size, loss_fn=mse_loss)
        else:
            self.schedule = pipelining.ScheduleLoopedBFS(stages, size, loss_fn=mse_loss)

    @property
    def state(self):
        everything = {"model": self.parts, "optimizer": self.optimizers}
        everything["scheduler"] = self.schedulers
        return {
            key: parts[0] if len(parts) == 1 else shardkeep.Stages(*parts)
            for key, parts in everything.items()
        }

    def train(self, step):
        x, y = batch(step)
        rank, last = dist.get_rank(), dist.get_world_size() - 1
        self.schedule.step(*([x] if rank == 0 else []), target=y if rank == last else None)
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    def weights(self):
        own = {name: t for part in self.parts for name, t in part.state_dict().items()}
        return {name: t for found in gathered(own) for name, t in found.items()}

    def moments(self):
        own = {
            name: optimizer.state[parameter]
            for part, optimizer in zip(self.parts, self.optimizers, strict=True)
            for name, parameter in part.named_parameters()
        }
        return {name: entry for found in gathered(own) for name, entry in found.items()}


class Interleaved(Pipeline):
    per_rank = 2


class _Rows(Net):
    """Keeps some of the rows of each parameter, and says which."""

    def cut(self):
        rank, size = dist.get_rank(), dist.get_world_size()
        self.places = {}
        for name, parameter in self.named_parameters():
            start, stop = (len(parameter) * r // size for r in (rank, rank + 1))
            self.places[name] = (parameter.shape, (start, *[0] * (parameter.ndim - 1)))
            parameter.data = parameter.data[start:stop].clone()
        return self

    def state_dict(self):
        state = super().state_dict()
        state.update({n: shardkeep.Sharded(state[n], *at) for n, at in self.places.items()})
        return state


class ByHand(Single):
    def __init__(self, seed=0):
        self.options = {}
        self.model = self.net = _Rows(seed).cut()
        self.optimizer = self.make_optimizer()
        self.scheduler = decay(self.optimizer)

    def backward(self, x, y):
        whole = Net()
        whole.load_state_dict(self.weights())
        mse_loss(whole(x), y).backward()
        for name, parameter in self.net.named_parameters():
            start = self.net.places[name][1][0]
            parameter.grad = whole.get_parameter(name).grad[start : start + len(parameter)]

    def weights(self):
        parts = gathered({name: p.detach() for name, p in self.net.named_parameters()})
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return joined | full(dict(self.net.named_buffers()))

    def moments(self):
        parts = gathered(super().moments())
        return {
            name: {
                key: torch.cat([part[name][key] for part in parts]) if value.ndim else value
                for key, value in entry.items()
            }
            for name, entry in parts[0].items()
        }


LAYOUTS = {
    "single": (Single, 1),
    "ddp-2": (DDP, 2),
    "zero-2": (Zero, 2),
    "zero-3": (Zero, 3),
    "fsdp2-3": (FSDP2, 3),
    "hsdp-4": (HSDP, 4),
    "fsdp2-tp-4": (FSDP2TP, 4),
    "fsdp1-2": (FSDP1, 2),
    "fsdp1-original-1": (FSDP1Original, 1),
    "fsdp1-original-3": (FSDP1Original, 3),
    "pipeline-4": (Pipeline, 4),
    "interleaved-2": (Interleaved, 2),
    "by-hand-3": (ByHand, 3),
    "subgroup-2-of-3": (Subgroup, 3),
}
if KIND == "real":  # gloo cannot send from a device, so stages that share one cannot be run.
    LAYOUTS = {name: it for name, it in LAYOUTS.items() if not issubclass(it[0], Pipeline)}
elif KIND:  # A few, so that the run on the simulated GPU is short.
    LAYOUTS = {name: LAYOUTS[name] for name in ("single", "ddp-2", "zero-2")} | {
        "fsdp2-2": (FSDP2, 2)
    }
"""Each layout with the number of processes that run it."""
