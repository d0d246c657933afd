"""Population-based training with Ray Tune. A trial goes on from another's weights, at a new rate.

python examples/tune_pbt.py /shared/runs
"""

import argparse
import os
import tempfile

import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import shardkeep


def trial(config):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    loader = shardkeep.ElasticDataLoader(torch.randn(256, 8), global_batch_size=32, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint := tune.get_checkpoint():
        # Without `skip`, the rate that Tune has just chosen would become the saved one again.
        shardkeep.restore(checkpoint, state, skip=["optimizer/param_groups"])

    while True:  # Tune stops the trial.
        for inputs in loader:
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        metrics = {"loss": loss.item(), "epoch": loader.epoch}
        metrics["lr"] = optimizer.param_groups[0]["lr"]
        with tempfile.TemporaryDirectory() as folder:
            shardkeep.save(state, folder, step=loader.epoch)
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def main(argv=None):
    parser = argparse.ArgumentParser(description="Population-based training with Ray Tune.")
    parser.add_argument("storage_path", help="a directory that all nodes mount, or a URL")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(argv)

    scheduler = PopulationBasedTraining(
        time_attr="epoch",
        perturbation_interval=2,
        hyperparam_mutations={"lr": tune.loguniform(1e-4, 1e-2)},
        synch=True,
    )
    path = args.storage_path
    results = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search([1e-4, 1e-2])},
        tune_config=tune.TuneConfig(scheduler=scheduler, metric="loss", mode="min"),
        run_config=tune.RunConfig(
            name="pbt",
            storage_path=path if "://" in path else os.path.abspath(path),
            stop={"epoch": args.epochs},
        ),
    ).fit()
    best = results.get_best_result()
    print(f"loss {best.metrics['loss']:.4f} at a rate of {best.metrics['lr']:.2g}")
    return results


if __name__ == "__main__":
    main()
