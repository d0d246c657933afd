"""Train on several nodes, through restarts and preemption. Run this on each node:

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes 1:3 --nproc-per-node 2 \
        --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint HOST:29400 --rdzv-id demo \
        examples/train_nodes.py /shared/run

Nodes may join and die: the samples and the loss curve stay those of a run that never stopped.
Send SIGTERM to any worker, or to torchrun, and all ranks save the same step before they leave.
With `--local-dir DIR`, every step is saved to the nodes, so a lost node costs about one step.
"""

import argparse
import itertools
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

import shardkeep
from shardkeep.launch.preemption import Preemption


def main():
    parser = argparse.ArgumentParser(description="Train on several nodes.")
    parser.add_argument("root", help="a directory that all nodes mount, or a URL")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100, help="steps between durable saves")
    parser.add_argument("--local-dir", help="a directory on this node's own disk or tmpfs")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # A frozen rank leaves the others in a collective, which only the group's timeout ends.
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=5))
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    fully_shard(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    samples = torch.randn(1025, 32, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(samples, samples.sin().sum(1, keepdim=True))
    loader = shardkeep.ElasticDataLoader(dataset, global_batch_size=64, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "loader": loader}

    with (
        shardkeep.Checkpointer(args.root, local=args.local_dir, keep_last=3) as checkpointer,
        Preemption(checkpointer, every_steps=args.save_every) as preemption,
    ):
        resumed = checkpointer.resume(state)
        if resumed and rank == 0:
            print(f"resumed step {resumed.step}: saved by {resumed.world_size} ranks, now {size}")
        steps = range(resumed.step + 1 if resumed else 1, args.steps + 1)
        batches = (batch for _ in itertools.count() for batch in loader)  # Epoch after epoch.
        for step, (inputs, targets) in zip(steps, batches, strict=False):
            errors = model(inputs.to(device)) - targets.to(device)
            loss = errors.square().sum() * loader.sample_weight  # The ranks' shares may be uneven.
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total := loss.detach())
            if int(os.environ["LOCAL_RANK"]) == 0:
                print(f"step {step}: loss {total.item() / size:.6f}", flush=True)
            if args.local_dir:
                # The root gets a save every `--save-every` steps, on a signal, and at the end.
                preemption.check(step, state, save=True, durable=False)
            else:
                preemption.check(step, state, save=step == args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
