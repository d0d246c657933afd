"""A small Lightning run, in this process or as one rank of a group that is already there."""

import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.distributed.optim import ZeroRedundancyOptimizer

SCORES = [5.0, 1.0, 4.0, 2.0, 3.0, 0.5]


class Vocabulary:
    """A hyperparameter that only pickle can store."""

    size = 7


class Model(lightning.LightningModule):
    def __init__(self, width=256, zero=False, extra=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        square = [torch.nn.Linear(width, width) for _ in range(4)]
        square[3].weight = square[2].weight
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(width), *square)

    def training_step(self, inputs):
        # Not synchronised, so that each rank would give the checkpoint another name.
        score = SCORES[self.current_epoch] + self.global_rank / 10
        self.log("score", score)
        return self.layers(inputs).square().mean()

    def configure_optimizers(self):
        if self.hparams.zero:
            optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW)
        else:
            optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])]


def fit(folder, epochs, *, model=None, resume=None, save_last=True, **options):
    """Train, keeping the two best and the last, and return the trainer."""
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        options |= {"devices": int(size), "plugins": TorchElasticEnvironment()}
    best = ModelCheckpoint(
        folder, "{epoch}-{score:.1f}", "score", save_top_k=2, save_last=save_last
    )
    data = torch.randn(24, 256, generator=torch.Generator().manual_seed(1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=best,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model or Model(), torch.utils.data.DataLoader(data, 4), ckpt_path=resume)
    return trainer
