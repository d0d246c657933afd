"""An FSDP2 job whose update turns NaN once, while its loss is still finite."""

import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shardkeep

STEPS, BAD_STEP, NOTICES_AT = 10, 4, 8


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 2))
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train_step(state, step, *, is_bad=False):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    inputs = torch.randn(4, 8, generator=generator)
    loss = (state["model"](inputs) - inputs[:, :2]).square().mean()
    loss.backward()
    if is_bad:
        assert loss.isfinite()
        if dist.get_rank() == 1:
            state["model"][2].weight.grad.to_local()[0, 0] = math.nan
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return loss.item()


def train_without_a_break():
    state = build()
    for step in range(1, STEPS + 1):
        train_step(state, step)
    return state


def whole(state):
    return {name: it.full_tensor() for name, it in state["model"].state_dict().items()}


def main(folder, tier, ending):
    dist.init_process_group("gloo")
    rank, is_first_life = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    state, local = build(), folder / f"node-{rank}" if tier == "fast" else None
    with shardkeep.Checkpointer(folder / "run", keep_last=2, local=local) as checkpointer:
        resumed = checkpointer.resume(state)
        print(f"rank {rank} resumed step {resumed and resumed.step}")
        for step in range(resumed.step + 1 if resumed else 1, STEPS + 1):
            loss = train_step(state, step, is_bad=is_first_life and step == BAD_STEP)
            if step == NOTICES_AT and math.isnan(loss):  # As a check of the logged loss would.
                checkpointer.wait()
                dist.barrier()
                if ending == "killed":
                    os._exit(1)
                raise FloatingPointError("The loss is NaN.")
            checkpointer.save(step, state, durable=local is None)
        # Before the close, since gloo may abort a process that exits right after a collective.
        results = {"restarted": whole(state), "unbroken": whole(train_without_a_break())}
        if rank == 0:
            torch.save(results, folder / "results.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
