"""Train a small GPT with FSDP2, and resume wherever the last run stopped, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/train_gpt.py runs/gpt

With `--local-dir /mnt/nvme/shardkeep`, every step is saved to the nodes as well, so a failure
costs about one step.
"""

import argparse
import itertools
import logging
import os

import torch
import torch.distributed as dist
from gpt import GPT, summed_loss, text
from torch.distributed.fsdp import fully_shard

import shardkeep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="a directory or URL for the checkpoints")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--save-every", type=int, default=100, help="steps between saves to the root")
parser.add_argument("--local-dir", help="a directory on this node's own disk or tmpfs")
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("shardkeep").setLevel(logging.INFO)

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)
model = GPT().to(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.998)
torch.manual_seed(1 + dist.get_rank())  # Each rank draws its own dropout.
passages = text().unfold(0, size=model.context + 1, step=model.context)
loader = shardkeep.ElasticDataLoader(passages, global_batch_size=32, shuffle=True)

state = {
    "model": model,
    "optimizer": optimizer,
    "scheduler": scheduler,
    "loader": loader,
    "rng": shardkeep.RNG(),
}

with shardkeep.Checkpointer(args.root, local=args.local_dir, keep_last=3) as checkpointer:
    resumed = checkpointer.resume(state)
    steps = range(resumed.step + 1 if resumed else 1, args.steps + 1)
    batches = (batch for _ in itertools.count() for batch in loader)  # Epoch after epoch.
    for step, batch in zip(steps, batches, strict=False):
        loss = summed_loss(model, batch.to(device)) * loader.sample_weight
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        durable = step % args.save_every == 0
        if durable or args.local_dir:
            checkpointer.save(step, state, metrics={"loss": loss}, durable=durable)

dist.destroy_process_group()
