"""Train with Ray Train. Run it again with more steps, or other workers, and it continues.

python examples/train_ray.py /shared/runs --workers 2 --steps 100
"""

import argparse
import os

import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device, prepare_model

import shardkeep
from shardkeep.launch.ray_train import RayCheckpointer


def train(config):
    context = ray.train.get_context()
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Linear(256, 1)
    model = prepare_model(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    state = {"model": model, "optimizer": optimizer}

    with RayCheckpointer() as checkpointer:
        resumed = checkpointer.resume(state)
        for step in range(resumed.step + 1 if resumed else 1, config["steps"] + 1):
            batch = torch.randn(48, 32, generator=torch.Generator().manual_seed(step))
            inputs = batch[context.get_world_rank() :: context.get_world_size()].to(get_device())
            loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 20 == 0 or step == config["steps"]:
                checkpointer.save(step, state, metrics={"loss": loss})


def main(argv=None):
    parser = argparse.ArgumentParser(description="Train with Ray Train.")
    parser.add_argument("storage_path", help="a directory that all nodes mount, or a URL")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--export", default="model.pt", help="where the weights go")
    args = parser.parse_args(argv)

    path = args.storage_path
    result = TorchTrainer(
        train,
        train_loop_config={"steps": args.steps},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers),
        run_config=ray.train.RunConfig(
            name="demo",
            storage_path=path if "://" in path else os.path.abspath(path),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    ).fit()
    shardkeep.export(result.checkpoint, args.export, only="model")
    print(f"step {result.metrics['step']}: loss {result.metrics['loss']:.4f}, in {args.export}")


if __name__ == "__main__":
    main()
